"""Distinguishes a deleted file from one whose file system is unavailable."""

import os
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from imgindex.core import system
from imgindex.core.paths import get_inode, get_separator
from imgindex.storage import locations
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.filters import EntryFilter
from imgindex.storage.locations import UNKNOWN_LOCATION, Location
from imgindex.storage.mounts import MountTable, find_existing_ancestor
from imgindex.storage.store import Store


def is_path_missing(path: str) -> bool:
    """Return whether the file system reports that `path` does not exist. Other errors give False.

    On Windows, so does a path whose file now has its name in another letter case.
    """
    try:
        os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return True
    except OSError:
        return False
    stored_path = system.normalize_path(path)
    return stored_path != path and stored_path.lower() == path.lower()


def is_file_replaced(entry: CatalogEntry) -> bool:
    """Return whether a different file now has the path of `entry`."""
    with suppress(OSError):
        stat_result = os.stat(entry.key)
        return (
            entry.file_stat is not None
            and entry.file_stat.inode != get_inode(stat_result)
            and not entry.file_stat.matches_stat(stat_result)
        )
    return False


def resolve_file_link(path: str) -> str:
    """Return the target of `path` if its last component is a symbolic link, or else `path`."""
    return os.path.realpath(path) if os.path.islink(path) else path


class _DirectoryState(NamedTuple):
    ancestor: str  # the directory itself if it exists, or else its nearest ancestor that does
    device: int | None = None  # of `ancestor`; None if it is unreadable or a dangling link
    digest: bytes = b""  # of the directory's current location
    is_empty: bool = False  # whether `ancestor` contains only hidden files
    is_recreated: bool = False  # whether `ancestor` has another inode than when `add` last saw it


class MountChecker:
    """Caches the directories that it has inspected, so use one instance for one operation.

    A device number identifies a file system only while it stays mounted. Stored device numbers are therefore
    used only for entries that have no location record.
    """

    def __init__(self, store: Store) -> None:
        """Check entries against the locations recorded in `store`."""
        self._store, self._mounts = store, MountTable()
        self._get_state = lru_cache(maxsize=4096)(self._inspect_directory)
        self._is_renumbered = lru_cache(maxsize=4096)(self._detect_renumbering)

    def find_unmounted_directory(
        self, missing_entry: CatalogEntry, populated_directories: Container[str] | None = None
    ) -> str | None:
        """Return the nearest existing ancestor of `missing_entry` if it looks unmounted, or else None.

        `populated_directories`, if known, are those that still contain an indexed file.
        """
        assert missing_entry.file_stat is not None
        if not os.path.isabs(missing_entry.key):  # a path of another operating system, not yet relocated
            return missing_entry.key.rpartition(get_separator(missing_entry.key))[0] or missing_entry.key
        parent, state, location = self._inspect_entry(missing_entry)
        if state.device is None:
            return state.ancestor
        if location != UNKNOWN_LOCATION:
            # Behind a network or FUSE mount, an unmounted volume is an empty directory with a new inode.
            is_mounted = location.digest == state.digest and not (state.is_empty and state.is_recreated)
        else:
            is_populated = populated_directories is None or parent in populated_directories
            is_mounted = not state.is_empty and (
                state.device == missing_entry.file_stat.device
                or (state.ancestor == parent and is_populated)
                or self._is_renumbered(state.ancestor, missing_entry.file_stat.device, state.device)
            )
        return None if is_mounted else state.ancestor

    def get_current_device(self, entry: CatalogEntry) -> int | None:
        """Return the current device number of the file system of `entry`, or None if it is unmounted."""
        assert entry.file_stat is not None
        _, state, location = self._inspect_entry(entry)
        if location == UNKNOWN_LOCATION:
            return state.device if state.device == entry.file_stat.device else None
        return state.device if location.digest == state.digest else None

    def _inspect_entry(self, entry: CatalogEntry) -> tuple[str, _DirectoryState, Location]:
        """Return the directory of the file of `entry`, its current state, and its recorded location."""
        assert entry.file_stat is not None
        path = resolve_file_link(entry.key)
        with self._store.open_snapshot() as snapshot:
            location = locations.read_file_location(snapshot, path, entry.file_stat)
        parent = os.path.dirname(path)
        return parent, self._get_state(parent), location

    def _inspect_directory(self, directory: str) -> _DirectoryState:
        """Return the current state of `directory`, or of its nearest existing ancestor."""
        ancestor = find_existing_ancestor(directory)
        with self._store.open_snapshot() as snapshot:
            recorded = locations.read_location(snapshot, locations.make_directory_key(ancestor))
        try:
            is_empty = _is_empty_directory(ancestor)  # first, because listing it triggers an automount
            current = Location.from_path(self._mounts.resolve_path(ancestor))
            return _DirectoryState(
                ancestor,
                os.stat(ancestor).st_dev,
                Location.from_path(self._mounts.resolve_path(directory)).digest,
                is_empty,
                recorded is not None and recorded.digest == current.digest and recorded != current,
            )
        except OSError:
            return _DirectoryState(ancestor)

    def _detect_renumbering(self, directory: str, old_device: int, device: int) -> bool:
        """Return whether a file under `directory` that was indexed on `old_device` is now on `device`."""
        with self._store.open_snapshot() as snapshot:
            for entry in EntryFilter.from_arguments(directory).select_entries(snapshot):
                if entry.file_stat and entry.file_stat.device == old_device:
                    with suppress(OSError):
                        return os.stat(entry.key).st_dev == device
        return False


def _is_empty_directory(path: str) -> bool:
    """Return whether `path` is a directory with nothing but hidden files."""
    with suppress(NotADirectoryError), os.scandir(path) as entries:
        return all(entry.name.startswith(".") for entry in entries)
    return False
