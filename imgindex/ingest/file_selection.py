"""Which files an add walks, and the metadata that it gives each: from its arguments, or from earlier adds."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from imgindex.core import system
from imgindex.core.errors import UsageError
from imgindex.core.metadata import Metadata
from imgindex.core.paths import make_absolute
from imgindex.ingest import walk
from imgindex.storage import source_directories
from imgindex.storage.filters import EntryFilter
from imgindex.storage.source_directories import SourceChanges, SourceDirectory
from imgindex.storage.store import Store


@dataclass
class FileSelection:
    """The files at or under `paths`, with the other arguments of `Index.add`."""

    paths: list[str]
    exclude: Sequence[str] = ()
    metadata: Metadata = field(default_factory=dict)
    label_field: str | None = None
    metadata_by_path: dict[str, Metadata] = field(default_factory=dict)  # from a manifest
    source_changes: SourceChanges = field(default_factory=dict)  # to store with the first commit

    def walk_files(self) -> Iterator[walk.WalkResult]:
        """Lazily yield a result for each selected file."""
        return walk.walk_paths(self.paths, self.exclude)

    def get_metadata(self, path: str, is_indexed: bool) -> Metadata:
        """Return the fields to merge into the metadata of the file `path`, a key already if `is_indexed`."""
        metadata = _add_label(self.metadata, self.label_field, path)
        return metadata | self.metadata_by_path[path] if path in self.metadata_by_path else metadata


@dataclass
class _Rescan(FileSelection):
    """The directories of earlier adds, each with its own options."""

    source_by_path: dict[str, SourceDirectory] = field(default_factory=dict)

    @cached_property
    def _has_metadata(self) -> bool:
        """Whether any directory gives its files metadata."""
        return any(source.metadata or source.label_field for source in self.source_by_path.values())

    def walk_files(self) -> Iterator[walk.WalkResult]:
        """Lazily yield a result for each file, once, under the excludes of its innermost directory."""
        listed_directories = {path for path, source in self.source_by_path.items() if source.is_removed}
        for path in sorted(self.paths, key=lambda path: -path.count(os.sep)):
            for result in walk.walk_paths([path], self.source_by_path[path].exclude, listed_directories):
                if isinstance(result, walk.WalkFailure) and result.named:
                    hint = "mount it, or run 'imgindex relocate' or 'imgindex remove --under'"
                    yield result._replace(reason=f"{result.reason}: {hint}")
                else:
                    yield result

    def get_metadata(self, path: str, is_indexed: bool) -> Metadata:
        """Return the fields of the directories that contain `path`; those of inner ones take precedence.

        There are none if `is_indexed`, so that a rescan never reverts `update_metadata`.
        """
        metadata: Metadata = {}
        child = path
        while self._has_metadata and not is_indexed and (directory := os.path.dirname(child)) != child:
            if source := self.source_by_path.get(directory):
                metadata = _add_label(source.metadata, source.label_field, path) | metadata
            child = directory
        return metadata


def select_files(
    store: Store,
    path_or_paths: Any,
    exclude: Sequence[str],
    metadata: Metadata,
    label_field: str | None,
    manifest: str | os.PathLike[str] | None,
) -> FileSelection:
    """Return the files to add to `store`, or raise `UsageError`.

    `path_or_paths`, `exclude`, `metadata`, `label_field` and `manifest` are the arguments of `Index.add`.
    """
    if label_field is not None and not (isinstance(label_field, str) and label_field):
        raise UsageError(f"label_field must be a non-empty string, got {label_field!r:.80}")
    if path_or_paths is None and manifest is None:
        if exclude or metadata or label_field:
            raise UsageError(
                "exclude, metadata and label_field need paths: a rescan uses each directory's stored options"
            )
        return _select_sources(store)
    paths = [] if path_or_paths is None else _list_paths(path_or_paths)
    globs = [walk.resolve_glob(glob) for glob in ([exclude] if isinstance(exclude, str) else exclude)]
    sources = [
        SourceDirectory(make_absolute(path), globs, metadata, label_field)
        for path in paths
        if os.path.isdir(path)
    ]
    with store.open_snapshot() as snapshot:
        source_changes = source_directories.plan_additions(snapshot, sources)
    metadata_by_path = {}
    if manifest is not None:
        from imgindex.ingest.csv_manifest import read_manifest

        metadata_by_path = read_manifest(os.fsdecode(manifest))
    return FileSelection(
        [*paths, *metadata_by_path], globs, metadata, label_field, metadata_by_path, source_changes
    )


def _list_paths(path_or_paths: Any) -> list[str]:
    """Return `path_or_paths`, one path or an iterable of them, as a list of strings."""
    is_collection = isinstance(path_or_paths, Iterable) and not isinstance(path_or_paths, str | bytes)
    paths = list(path_or_paths) if is_collection else [path_or_paths]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError("add takes paths, as strings or Path objects: use add_images for images in memory")
    return [match for path in paths for match in system.expand_wildcards(os.fsdecode(path))]


def _select_sources(store: Store) -> FileSelection:
    """Return the rescan of the directories in `store`, without missing ones that hold no indexed file."""
    with store.open_snapshot() as snapshot:
        source_by_path = source_directories.load_sources(snapshot)
        paths = sorted(path for path, source in source_by_path.items() if not source.is_removed)
        if not paths:
            raise UsageError("the index has no directories to rescan: name the files or directories to add")
        paths = [
            path
            for path in paths
            if os.path.isdir(path) or any(EntryFilter.from_arguments(path).select_entries(snapshot))
        ]
    return _Rescan(paths, source_by_path=source_by_path)


def _add_label(metadata: Metadata, label_field: str | None, path: str) -> Metadata:
    """Return `metadata` with `label_field`, unless it is None, set to the parent directory name of `path`."""
    return metadata | {label_field: os.path.basename(os.path.dirname(path))} if label_field else metadata
