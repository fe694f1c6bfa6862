"""The files of a row: whether each is still there, which are aliases, and which are protected."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

from imgindex.core.errors import ImageError
from imgindex.core.paths import is_under_directory
from imgindex.core.reports import Skipped
from imgindex.core.trash_directories import is_in_trash
from imgindex.storage.catalog import CatalogEntry, FileStat

# What file managers, browsers and sync clients add to a name: "a (1)", "a 2", "Copy of a", "a - Kopie".
_COPY_MARKER = re.compile(
    r"\(\d+\)| \d(?=\.\w+$)|(?<![^\W_])(cop(y|ie|ia)|cópia|kopie|копия|backup)(?![^\W_])|コピー|副本",
    re.IGNORECASE,
)
_DISPOSABLE_DIRECTORY = re.compile(
    r"/(node_modules|site-packages|\.git|\.?caches?|\.thumbnails|backups\.backupdb|[^/]+\.(app|lrdata))/",
    re.IGNORECASE,
)


class DistinctFile(NamedTuple):
    """One file, or one application's image, under the key that stands for all its aliases."""

    entry: CatalogEntry
    protection_reason: str | None  # why it must never be redundant, if so
    is_disposable: bool  # whether it is in a trash, cache or package directory, which may be emptied

    @property
    def sort_key(self) -> tuple[object, ...]:
        """Sorts first the best file to keep, among files with equivalent content."""
        key, file_stat = self.entry.key, self.entry.file_stat
        if file_stat is None:
            return (1, key)
        return (
            0,
            self.is_disposable,
            not self.protection_reason,
            len(_COPY_MARKER.findall(key)),
            file_stat.mtime_ns,
            key,
        )


class FileInspector:
    """Turns a row's catalog entries into `DistinctFile`s. It caches directory entries for one scan."""

    def __init__(
        self,
        offline: bool,
        keep_under: tuple[str, ...],
        redundant_under: tuple[str, ...],
        on_left_out: Callable[[Skipped], None],
    ) -> None:
        from imgindex.search.duplicates.dependents import DependentFinder

        self._offline, self._on_left_out = offline, on_left_out
        self._keep_under, self._redundant_under = keep_under, redundant_under
        self._dependents = DependentFinder()

    def inspect_entries(self, entries: list[CatalogEntry], digest: bytes) -> list[DistinctFile]:
        """Return the distinct files among `entries` that still hash to `digest`, by preference."""
        aliases: defaultdict[object, list[CatalogEntry]] = defaultdict(list)
        identities: dict[object, tuple[int, int]] = {}
        for entry in entries:
            if entry.file_stat is None:
                aliases[entry.key].append(entry)
            elif self._offline:  # stored numbers may be from different drives, so compare the times too
                aliases[entry.file_stat].append(entry)
            elif file_stat := self._verify_content(entry.key, digest):
                # One file that is mounted twice, as over NFS and SMB, differs only in its device and inode.
                name_and_times = (
                    os.path.basename(entry.key),
                    file_stat.mtime_ns // 1000,
                    file_stat.ctime_ns // 1000,
                )
                identity = identities.setdefault(name_and_times, (file_stat.device, file_stat.inode))
                if identity[0] == file_stat.device:
                    identity = file_stat.device, file_stat.inode
                aliases[identity].append(entry._replace(file_stat=file_stat))
        return sorted(map(self._merge_aliases, aliases.values()), key=lambda file: file.sort_key)

    def _verify_content(self, path: str, digest: bytes) -> FileStat | None:
        """Return the `FileStat` of `path` if it hashes to `digest`. Times alone would miss bit rot."""
        from imgindex.imaging import source

        try:
            data, stat_result = source.read_file(path)
            if source.compute_digest(data) == digest:
                return FileStat.from_stat(stat_result)
            reason = "changed since it was indexed"
        except ImageError as error:
            reason = "missing" if isinstance(error.__cause__, FileNotFoundError) else str(error)
        self._on_left_out(Skipped(path, reason))
        return None

    def _merge_aliases(self, aliases: list[CatalogEntry]) -> DistinctFile:
        """Represent `aliases`, the links to one file, by its real path, with the protection of any alias."""
        is_on_disk = aliases[0].file_stat is not None and not self._offline
        aliases.sort(key=lambda alias: (is_on_disk and os.path.realpath(alias.key) != alias.key, alias.key))
        protections = (self._find_protection(alias.key, is_on_disk) for alias in aliases)
        protection = next(filter(None, protections), None)
        key = aliases[0].key
        is_disposable = is_on_disk and (is_in_trash(key) or _DISPOSABLE_DIRECTORY.search(key) is not None)
        if is_on_disk and not protection:
            if os.path.islink(key):
                protection = "is a symbolic link"
            elif len(aliases) > 1:
                protection = f"is the same file as {aliases[1].key}"
            elif is_in_trash(key):
                protection = "is already in the trash"
        return DistinctFile(aliases[0], protection, is_disposable)

    def _find_protection(self, path: str, is_on_disk: bool) -> str | None:
        """Return why `path` must never be redundant, or None. It is inspected only if `is_on_disk`."""

        def contains_path(directory: str) -> bool:
            return is_under_directory(path, directory) or (is_on_disk and _is_inside(path, directory))

        if directory := next(filter(contains_path, self._keep_under), None):
            return f"is under {directory}"
        if self._redundant_under and not any(map(contains_path, self._redundant_under)):
            return "is outside the directories that may hold redundant files"
        return self._dependents.find_dependency(path) if is_on_disk else None


def _is_inside(path: str, directory: str) -> bool:
    """Return whether `path` is in `directory`, through any symbolic link or bind mount."""
    try:
        return any(os.path.samefile(parent, directory) for parent in PurePath(os.path.realpath(path)).parents)
    except OSError:
        return False
