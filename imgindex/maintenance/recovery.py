"""Replacing a lost or damaged `data.mdb` with one that lists the intact records of the segments.

The old files are only renamed, into `recovered-N`. Every step can be run again, and the new `data.mdb`
appears last, so after an interruption the index still needs, and accepts, a repair.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from imgindex.core.errors import DamagedError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import CheckReport
from imgindex.core.settings import Settings
from imgindex.features.record import Records, compute_checksums, get_content_ids
from imgindex.maintenance import integrity, scanning
from imgindex.storage import disk, keyspace, recovered, segment_headers
from imgindex.storage.connection import STORAGE_EXCEPTIONS, translate_error
from imgindex.storage.environments import DATA_FILE, READERS_FILE
from imgindex.storage.manifest import Manifest, StoredGroup
from imgindex.storage.recovered import BASE_RECORDS, RecoveredFile
from imgindex.storage.store import Store, create_data_file
from imgindex.storage.write_lock import WriteLock

STAGING_DIRECTORY = "recovered.partial"
LOST_WITH_DATA_FILE = (
    "keys, metadata, distinct marks, and the directories to rescan with their excludes, which were only in "
    f"{DATA_FILE}"
)
MAX_COLOR_SAMPLE_COUNT = 1024
MAP_BYTES_PER_RECORD = 256  # a position takes about 70, and LMDB's pages may be half empty

type _Generation = tuple[int, int]  # the number of a `recovered-N` directory, and a generation in it


def recover_index(directory: Path, timeout: float, progress: ProgressCallback) -> CheckReport | None:
    """Replace the `data.mdb` in `directory`, and return the report, or None if that file is intact.

    Waits up to `timeout` seconds for other writers, and reports to `progress`.
    """
    try:
        identity = _find_data_file_identity(directory)
        if (problem := _find_data_file_problem(directory, timeout)) is None:
            return None
        with WriteLock().acquire(directory, timeout):
            if _find_data_file_identity(directory) not in (identity, None):  # by a concurrent repair
                return None
            _move_old_files(directory)
            recovery = _Recovery(directory, progress)
            with create_data_file(
                directory, recovery.manifest, recovery.estimate_map_bytes()
            ) as lmdb_transaction:
                recovery.write_positions(lmdb_transaction)
    except STORAGE_EXCEPTIONS as error:
        raise translate_error(error, directory) from error
    return CheckReport([problem], [], True, dict(recovery.count_by_name), recovery.losses)


def _find_data_file_identity(directory: Path) -> int | None:
    """Return the inode number of the `data.mdb` in `directory`, or None if there is no such file."""
    try:
        return (directory / DATA_FILE).stat().st_ino
    except FileNotFoundError:
        return None


def _find_data_file_problem(directory: Path, timeout: float) -> str | None:
    """Return why the `data.mdb` in `directory` is unusable, or None. `timeout` is as for `Store`."""
    try:
        integrity.verify_data_file(Store(directory, True, timeout))
    except DamagedError as error:
        return integrity.format_error(error)
    return None


def _move_old_files(directory: Path) -> None:
    """Move the `data.mdb` and the segments in `directory` to a new `recovered-N` directory inside it."""
    staging_directory = directory / STAGING_DIRECTORY
    # `data.mdb` moves first, so that no writer can use it once a segment has moved.
    for path in [*directory.glob(DATA_FILE), *sorted(directory.glob("segment-*.h5"))]:
        staging_directory.mkdir(exist_ok=True)
        if (staging_directory / path.name).exists():  # restored since an interrupted repair
            _rename_staging_directory(directory)
            staging_directory.mkdir()
        os.rename(path, staging_directory / path.name)
    if staging_directory.exists():
        _rename_staging_directory(directory)
    (directory / READERS_FILE).unlink(missing_ok=True)  # other processes may still map it for the old file


def _rename_staging_directory(directory: Path) -> None:
    """Durably rename the staging directory in `directory` to the next `recovered-N`."""
    number = max(_list_recovery_directories(directory), default=0) + 1
    disk.rename_atomically(directory / STAGING_DIRECTORY, directory / f"recovered-{number}")


def _list_recovery_directories(directory: Path) -> dict[int, Path]:
    """Return the `recovered-N` directories in `directory` by N, from the oldest."""
    matches = filter(None, (re.fullmatch(r"recovered-(\d+)", name) for name in os.listdir(directory)))
    return dict(sorted((int(match[1]), directory / match[0]) for match in matches))


class _Recovery:
    """One scan of all old segments. It gives the new `manifest`, `count_by_name` and `losses`."""

    def __init__(self, directory: Path, progress: ProgressCallback) -> None:
        """Read the headers of the old segments in `directory`. The scan reports to `progress`."""
        self._directory, self._progress = directory, progress
        self.count_by_name: Counter[str] = Counter(signatures=0)
        self.losses = [LOST_WITH_DATA_FILE]
        self._files: list[tuple[_Generation, RecoveredFile]] = []
        parameters_by_name: dict[str, dict[str, Any]] = {}
        dtype_by_name: dict[str, np.dtype[np.void]] = {}
        # The latest directory decides each group's parameters. Within it the earliest group does, since a
        # later one is the uncommitted part of a replacement or a compaction.
        for directory_number, old_directory in reversed(_list_recovery_directories(directory).items()):
            for generation, file in self._read_headers(old_directory):
                parameters = parameters_by_name.setdefault(file.group_name, {})
                dtype = dtype_by_name.setdefault(file.group_name, file.group.dtype)
                # A format 1 segment has only some of the parameters.
                if (
                    dtype == file.group.dtype
                    and parameters.items() <= (parameters | file.group.parameters).items()
                ):
                    parameters |= file.group.parameters
                    self._files.append(((directory_number, generation), file))
                else:
                    self.losses.append(
                        f"{file.segment.name}, which has {file.group.parameters}, not {parameters}"
                    )
        self._files.sort(key=lambda item: (item[0], item[1].group_name, item[1].segment.first_row))
        settings = self._complete_settings(parameters_by_name.pop(BASE_RECORDS, {}))
        groups = {
            name: StoredGroup(number, parameters, dtype_by_name[name])
            for number, (name, parameters) in enumerate(parameters_by_name.items(), 1)
        }
        self.manifest = Manifest(settings, groups=groups, last_group_number=len(groups))

    def _read_headers(self, old_directory: Path) -> Iterator[tuple[int, RecoveredFile]]:
        """Yield (generation, header) for the segments in `old_directory`, by generation and group number."""
        matches = (
            re.fullmatch(r"segment-(\d+)-\d+(?:-(\d+))?\.h5", name) for name in os.listdir(old_directory)
        )
        for generation, _, name in sorted(
            (int(match[1]), int(match[2] or 0), match[0]) for match in matches if match
        ):
            if file := segment_headers.read_header(self._directory, old_directory / name):
                yield generation, file
            else:
                self.losses.append(f"{old_directory.name}/{name}, which is truncated or has a damaged header")

    def _complete_settings(self, known_settings: dict[str, Any]) -> Settings:
        """Return `known_settings`, completed from an old manifest, or else from the rows and the defaults."""
        if "color_space" in known_settings:
            return Settings(**known_settings)
        for old_directory in reversed(_list_recovery_directories(self._directory).values()):
            for data_file in old_directory.glob(DATA_FILE):
                stored_settings = segment_headers.find_stored_settings(data_file)
                if stored_settings and known_settings.items() <= stored_settings.items():
                    return Settings(**stored_settings)
        batches = (
            records[is_intact][:MAX_COLOR_SAMPLE_COUNT]
            for _, file in self._files
            if file.group_name == BASE_RECORDS
            for _, records, is_intact in self._scan_file(file)
            if is_intact.any()
        )
        if (sample := next(batches, None)) is not None:
            known_settings = known_settings | {"color_space": segment_headers.infer_color_space(sample)}
        settings = Settings(**known_settings)
        defaults = [
            f"{name} {value}" for name, value in settings.to_json().items() if name not in known_settings
        ]
        self.losses.append(f"some settings, which now have their defaults: {', '.join(defaults)}")
        return settings

    def _scan_file(self, file: RecoveredFile) -> Iterator[tuple[int, Records, np.ndarray]]:
        """Yield (first id, records, which are intact) batches for `file`, up to its last written record."""
        segment, dtype = file.segment, file.group.dtype
        checksums = np.fromfile(
            self._directory / segment.name, "<u4", segment.capacity, offset=segment.offsets["checksum"]
        )
        stop = segment.first_row + len(np.trim_zeros(checksums, "b"))
        batch_size = scanning.compute_batch_size(dtype)
        for start in range(segment.first_row, stop, batch_size):
            records = file.read_records(self._directory, start, min(start + batch_size, stop))
            yield start, records, compute_checksums(records) == records["checksum"]

    def estimate_map_bytes(self) -> int:
        """Return an upper bound of the LMDB space that `write_positions` needs."""
        return MAP_BYTES_PER_RECORD * sum(file.segment.capacity for _, file in self._files)

    def write_positions(self, lmdb_transaction: Any) -> None:
        """Write the position of each intact record to `lmdb_transaction`. The last for an image is kept."""
        scanned_count = 0
        for _, numbered_files in itertools.groupby(enumerate(self._files), lambda item: item[1][0]):
            content_id_by_row: dict[int, bytes] = {}  # row numbers are valid only within one generation
            for file_number, (_, file) in numbered_files:
                lmdb_transaction.put(
                    keyspace.make_key(keyspace.RECOVERED_FILES, file_number), file.to_bytes()
                )
                damaged_count = unmatched_count = 0
                for start, records, is_intact in self._scan_file(file):
                    self._progress(Progress("recovering", scanned_count))
                    scanned_count += len(records)
                    damaged_count += int(np.count_nonzero(~is_intact))
                    record_ids = (np.flatnonzero(is_intact) + start).tolist()
                    if file.group_name == BASE_RECORDS:
                        rows = record_ids
                        content_ids = get_content_ids(records["source"][is_intact])
                        content_id_by_row.update(zip(rows, content_ids, strict=True))
                    else:
                        rows = records["row"][is_intact].tolist()
                    for record_id, row in zip(record_ids, rows, strict=True):
                        if content_id := content_id_by_row.get(row):
                            self.count_by_name[file.group_name or "signatures"] += recovered.put_position(
                                lmdb_transaction, content_id, file.group_name, file_number, record_id
                            )
                        else:
                            unmatched_count += 1
                subject = f"{file.group_name or 'signatures'} in {file.segment.name}"
                if damaged_count:
                    self.losses.append(f"{damaged_count:,} {subject}, which fail their checksums")
                if unmatched_count:
                    self.losses.append(f"{unmatched_count:,} {subject}, whose signatures are lost")
