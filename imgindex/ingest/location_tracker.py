"""Collects the location records that an add must write."""

import os

from imgindex.storage import catalog, locations
from imgindex.storage.catalog import FileStat
from imgindex.storage.file_presence import is_path_missing, resolve_file_link
from imgindex.storage.locations import UNKNOWN_LOCATION, Location
from imgindex.storage.mounts import MountTable, ResolvedPath
from imgindex.storage.transactions import Snapshot


class LocationTracker:
    """Records the file system of each added directory, so that an unmounted volume is recognized."""

    def __init__(self) -> None:
        self.pending_records: dict[bytes, Location] = {}  # commit these no later than the files' entries
        self._mounts = MountTable()
        self._resolved_by_directory: dict[str, ResolvedPath | None] = {}

    def track_file(self, snapshot: Snapshot, path: str, file_stat: FileStat) -> bool:
        """Track the parents of the file `path`, or of its target if it is a link, against `snapshot`.

        `file_stat` identifies a link's target. Returns whether the file is on a network file system.
        """
        target = resolve_file_link(path)
        directory = self.track_parent(snapshot, target)
        if directory and target != path:
            self.pending_records[locations.make_file_key(target, file_stat)] = Location.from_path(directory)
        return directory is not None and directory.is_remote

    def track_parent(self, snapshot: Snapshot, path: str) -> ResolvedPath | None:
        """Queue a record for each ancestor of `path` whose location differs from that in `snapshot`.

        Returns the resolved parent directory, or None if it is unreachable.
        """
        parent = directory = path.rpartition(os.sep)[0]
        if parent not in self._resolved_by_directory:  # `dirname` is slower, but keeps a root's separator
            parent = directory = os.path.dirname(path)
        while directory not in self._resolved_by_directory:
            try:
                self._resolved_by_directory[directory] = self._track_directory(snapshot, directory)
            except OSError:  # it became unreachable after the walk listed it
                self._resolved_by_directory[directory] = None
            directory = os.path.dirname(directory)
        return self._resolved_by_directory[parent]

    def _track_directory(self, snapshot: Snapshot, directory: str) -> ResolvedPath:
        """Resolve and return `directory`, and queue its location if that differs from `snapshot`'s."""
        resolved = self._mounts.resolve_path(directory)
        record_key, current = locations.make_directory_key(directory), Location.from_path(resolved)
        previous = locations.read_location(snapshot, record_key) or UNKNOWN_LOCATION
        if previous.digest != current.digest:
            self._preserve_missing_files(snapshot, directory, previous)
        if previous != current:
            self.pending_records[record_key] = current
        return resolved

    def _preserve_missing_files(self, snapshot: Snapshot, directory: str, previous: Location) -> None:
        """Keep the `previous` location for the files of `directory` in `snapshot` that are now missing."""
        device = os.stat(directory).st_dev
        for entry in catalog.list_directory(snapshot, directory):
            if entry.file_stat is None or (previous == UNKNOWN_LOCATION and entry.file_stat.device == device):
                continue
            if is_path_missing(entry.key):
                record_key = locations.make_file_key(resolve_file_link(entry.key), entry.file_stat)
                if locations.read_location(snapshot, record_key) is None:
                    self.pending_records[record_key] = previous
