"""Removing and renaming keys, and updating their metadata. None of this changes the user's files."""

import heapq
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from imgindex.core.arguments import format_value
from imgindex.core.errors import RefusedError, UnknownKeyError, UsageError
from imgindex.core.metadata import check_key, check_metadata
from imgindex.core.paths import is_under_directory, replace_prefix
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.indexes.editor import edit_index
from imgindex.storage import catalog, source_directories
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.file_presence import MountChecker, is_path_missing
from imgindex.storage.filters import EntryFilter
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

# If the missing files exceed both limits, an unmounted volume is likelier than a deletion.
MAX_MISSING_FRACTION, MAX_MISSING_COUNT = 0.1, 100


def remove_entries(
    store: Store,
    keys: Iterable[str] | None,
    entry_filter: EntryFilter,
    dry_run: bool,
    directories: Iterable[str] = (),
) -> list[str]:
    """Remove from `store` the entries that match `entry_filter` and, unless None, are among `keys`.

    Returns their keys. Rescans then skip `directories`. With `dry_run`, nothing is changed.
    """
    if keys is None and not entry_filter:
        raise UsageError("say what to remove: keys, a directory or a metadata filter")
    entry_filter.check_not_nested()
    if isinstance(keys, str | os.PathLike):
        keys = [keys]
    unique_keys = None if keys is None else list(dict.fromkeys(map(os.fsdecode, keys)))

    def select_entries(snapshot: Snapshot) -> list[CatalogEntry]:
        """Return the entries of `snapshot` to remove."""
        entry_filter.log_warnings(snapshot)
        candidates = (
            entry_filter.select_entries(snapshot)
            if unique_keys is None
            else (catalog.find_entry(snapshot, key) for key in unique_keys)
        )
        return [entry for entry in candidates if entry and entry_filter.matches_entry(snapshot, entry)]

    if dry_run:
        with store.open_snapshot() as snapshot:
            return [entry.key for entry in select_entries(snapshot)]
    with edit_index(store) as editor:
        entries = select_entries(editor.transaction)
        if directories:
            source_directories.remove_sources(editor.transaction, directories)
        for entry in entries:
            editor.delete_entry(entry)
    return [entry.key for entry in entries]


def prune_entries(
    store: Store, entry_filters: list[EntryFilter], dry_run: bool, force: bool, progress: ProgressCallback
) -> list[str]:
    """Remove from `store`, and return, the keys of missing files that match any of `entry_filters`.

    The scan reports to `progress` and takes no write lock. `force` skips the checks for an unmounted volume.
    With `dry_run`, nothing is changed.
    """
    if not dry_run:
        store.require_writable()
    missing_by_key: dict[str, CatalogEntry] = {}
    populated_directories: set[str] = set()
    file_count = 0
    with store.open_snapshot() as snapshot:
        merged = heapq.merge(
            *(entry_filter.select_entries(snapshot) for entry_filter in entry_filters), key=attrgetter("key")
        )
        for entry, _ in itertools.groupby(merged):  # filters may overlap
            if entry.file_stat:
                file_count += 1
                if is_path_missing(entry.key):
                    missing_by_key[entry.key] = entry
                else:
                    populated_directories.add(os.path.dirname(entry.key))
                if file_count % 1024 == 0:
                    progress(Progress("looking for files", file_count))
    if not force:
        _check_prune_is_safe(
            MountChecker(store), list(missing_by_key.values()), file_count, populated_directories
        )
    if dry_run or not missing_by_key:
        return list(missing_by_key)
    with edit_index(store) as editor:
        candidates = (catalog.find_entry(editor.transaction, key) for key in missing_by_key)
        # An entry with a new file stat was restored and added again since the scan.
        pruned_entries = [
            entry for entry in candidates if entry and entry.file_stat == missing_by_key[entry.key].file_stat
        ]
        for entry in pruned_entries:
            editor.delete_entry(entry)
    return [entry.key for entry in pruned_entries]


def _check_prune_is_safe(
    mount_checker: MountChecker,
    missing_entries: list[CatalogEntry],
    file_count: int,
    populated_directories: set[str],
) -> None:
    """Raise `RefusedError` if `mount_checker` finds any of `missing_entries` on an unmounted volume.

    Also raises if they are too many of the `file_count` files. `populated_directories` are those that still
    contain an indexed file.
    """
    for entry in missing_entries:
        if directory := mount_checker.find_unmounted_directory(entry, populated_directories):
            raise RefusedError(
                f"{directory} looks unmounted or replaced, so nothing was pruned: mount the drive that held "
                f"{entry.key}, or run 'imgindex prune --force'"
            )
    if len(missing_entries) > max(MAX_MISSING_COUNT, MAX_MISSING_FRACTION * file_count):
        raise RefusedError(
            f"{len(missing_entries):,} of {file_count:,} files are missing, so nothing was pruned: "
            "if they moved, run 'imgindex relocate'; if they are gone, 'imgindex prune --force'"
        )


def relocate_entries(store: Store, old_prefix: str, new_prefix: str, dry_run: bool) -> list[tuple[str, str]]:
    """Replace the directory `old_prefix` with `new_prefix` in the file keys of `store`.

    Returns (old key, new key) pairs. An application's keys are not changed, nor is any with `dry_run`.
    """

    def plan_moves(snapshot: Snapshot) -> list[tuple[CatalogEntry, str]]:
        """Return (entry, new key) pairs for `snapshot`. Raises `RefusedError` if a new key exists."""
        moves = [
            (entry, check_key(replace_prefix(entry.key, old_prefix, new_prefix)))
            for entry in EntryFilter.from_arguments(old_prefix).select_entries(snapshot)
            if entry.file_stat and is_under_directory(entry.key, old_prefix)
        ]
        old_keys = {entry.key for entry, _ in moves}
        for key, count in Counter(key for _, key in moves).items():  # a backslash in a name can merge two
            if count > 1 or (key not in old_keys and catalog.find_entry(snapshot, key)):
                raise RefusedError(
                    f"{key} is already in the index, so nothing was relocated: remove it first"
                )
        return moves

    if dry_run:
        with store.open_snapshot() as snapshot:
            moves = plan_moves(snapshot)
    else:
        with edit_index(store) as editor:
            moves = plan_moves(editor.transaction)
            source_directories.relocate_sources(editor.transaction, old_prefix, new_prefix)
            for entry, _ in moves:
                editor.delete_entry(entry)
            for entry, key in moves:
                editor.insert_entry(entry._replace(key=key))
    return [(entry.key, key) for entry, key in moves]


def update_metadata(
    store: Store, metadata_by_key: Mapping[str, Mapping[str, Any] | None], replace: bool
) -> None:
    """Merge `metadata_by_key` into each key's metadata in `store` or, with `replace`, overwrite that.

    It is one commit, so an unknown key or invalid metadata changes nothing.
    """
    with edit_index(store) as editor:
        for key, metadata in metadata_by_key.items():
            entry = catalog.find_entry(editor.transaction, os.fspath(key))
            if entry is None:
                raise UnknownKeyError(f"the index has no key {key!r}: add the image first")
            try:
                fields = check_metadata(metadata)
                editor.delete_entry(entry)
                editor.insert_entry(entry._replace(metadata=fields if replace else entry.metadata | fields))
            except UsageError as error:
                raise UsageError(f"cannot update the key {format_value(entry.key)}: {error}") from None
