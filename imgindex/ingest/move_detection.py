"""Detects moved files: indexed content at a new path, whose entry's own path no longer has it."""

import os
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from pathlib import PurePath

from imgindex.core.paths import make_absolute
from imgindex.ingest.pending_images import PendingImage
from imgindex.storage import catalog
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.file_presence import MountChecker, is_file_replaced, is_path_missing
from imgindex.storage.store import Store

# The first element of a match key: how an entry's file left its path.
RENAMED, DELETED, UNMOUNTED = "renamed", "deleted", "unmounted"


class MoveDetector:
    """Matches the pending images of one add to entries whose files have left their paths."""

    def __init__(self, store: Store, paths: list[str]) -> None:
        """Detect moves in `store`. `paths` are the files and directories that are being added."""
        self._store, self._mount_checker = store, MountChecker(store)
        self._named_directories = {make_absolute(path) for path in paths if os.path.isdir(path)}
        self._get_candidates = lru_cache(maxsize=4096)(self._index_candidates)
        self._moved_keys: set[str] = set()

    def detect_move(self, pending_image: PendingImage) -> None:
        """Set `previous_entry` and `is_moved` on `pending_image`, if its indexed content changed path."""
        assert pending_image.file_stat is not None
        candidates = self._get_candidates(pending_image.content_id)
        if not candidates:
            return
        with self._store.open_snapshot() as snapshot:
            existing_entry = catalog.find_entry(snapshot, pending_image.key)
            if existing_entry and existing_entry.row == catalog.find_row_by_content(
                snapshot, pending_image.content_id
            ):
                return  # same path and content: only its file stat changed
        name, file_stat = os.path.basename(pending_image.key), pending_image.file_stat
        for match_key in (
            (RENAMED, file_stat.device, file_stat.inode),
            (DELETED, name),
            (DELETED,),
            (UNMOUNTED, name),
            (UNMOUNTED,),
        ):
            entries = candidates.get(match_key)
            while entries and entries[-1].key in self._moved_keys:
                entries.pop()
            if entries:
                pending_image.previous_entry, pending_image.is_moved = entries[-1], match_key[0] != UNMOUNTED
                if pending_image.is_moved:
                    self._moved_keys.add(entries[-1].key)
                return

    def _index_candidates(self, content_id: bytes) -> dict[Hashable, list[CatalogEntry]]:
        """Return the entries with `content_id` whose files have left their paths, by match key.

        There may be thousands. Each list is in reverse catalog order.
        """
        with self._store.open_snapshot() as snapshot:
            row = catalog.find_row_by_content(snapshot, content_id)
            entries = [] if row is None else catalog.get_row_entries(snapshot, row)
        candidates = defaultdict(list)
        for entry in reversed(entries):
            for match_key in self._list_match_keys(entry):
                candidates[match_key].append(entry)
        return candidates

    def _list_match_keys(self, entry: CatalogEntry) -> list[Hashable]:
        """Return the keys by which a moved file can match `entry`: none if its file is still in place."""
        if entry.file_stat is None or not (
            (is_missing := is_path_missing(entry.key)) or is_file_replaced(entry)
        ):
            return []
        match_keys: list[Hashable] = []
        device = self._mount_checker.get_current_device(entry)
        if device is not None:  # otherwise an equal inode number may belong to another drive
            # Both numbers count because, on overlayfs, a file's device differs from its directory's.
            match_keys += [
                (RENAMED, device_number, entry.file_stat.inode)
                for device_number in {device, entry.file_stat.device}
            ]
        if is_missing:
            is_deleted = not self._mount_checker.find_unmounted_directory(entry) or (
                device is not None and self._is_in_named_subdirectory(entry.key)
            )
            state = DELETED if is_deleted else UNMOUNTED
            match_keys += [(state, os.path.basename(entry.key)), (state,)]
        return match_keys

    def _is_in_named_subdirectory(self, path: str) -> bool:
        """Return whether the parent of `path` exists, strictly inside a directory that is being added."""
        parent = PurePath(path).parent
        return not self._named_directories.isdisjoint(map(str, parent.parents)) and os.path.isdir(parent)
