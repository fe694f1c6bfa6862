"""Reading rows through memory maps of the segments."""

import bisect
import math
import mmap
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.core import system
from imgindex.core.errors import DamagedError
from imgindex.features.record import Records, get_record_dtype
from imgindex.native.paging import PAGE_SHIFT
from imgindex.storage.manifest import Manifest, Segment
from imgindex.storage.segments import compute_metadata_checksum, split_by_segment

REPAIR_HINT = "run 'imgindex check --repair', or restore the index from a backup"


class MappedFile:
    def __init__(self, path: Path, size: int) -> None:
        """Map `path` read-only. Raises `DamagedError` unless it is intact and `size` bytes long."""
        self.path, self.size = path, size
        try:
            with open(path, "rb", opener=system.open_deletable) as file:
                self._stat_result = os.fstat(file.fileno())
                if self._stat_result.st_size != size or not self._is_intact(file.fileno()):
                    raise DamagedError(f"{path} was truncated, repacked or overwritten: {REPAIR_HINT}")
                self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing: {REPAIR_HINT}") from None
        system.disable_readahead(self.mapping)  # or a cold query reads megabytes around each row

    def _is_intact(self, descriptor: int) -> bool:
        """Return whether the file open at `descriptor` is valid. Subclasses override this."""
        return True

    def is_current(self) -> bool:
        """Return whether the path still names the mapped file, and not a replacement with other rows."""
        try:
            return os.path.samestat(os.stat(self.path), self._stat_result)
        except FileNotFoundError:
            return False

    def verify_size(self) -> None:
        """Raise `DamagedError` if the file's size has changed: reading past its end kills the process."""
        if self.mapping.size() != self.size:
            raise DamagedError(f"{self.path} was truncated or repacked: {REPAIR_HINT}")


class MappedSegment(MappedFile):
    def __init__(self, directory: Path, segment: Segment, dtype: np.dtype[np.void]) -> None:
        """Map the file of `segment` in `directory`, whose records have `dtype`."""
        self.segment, self.dtype = segment, dtype
        super().__init__(directory / segment.name, segment.size)
        self.byte_columns = {  # each column as uint8 (capacity, item size)
            name: np.ndarray((segment.capacity, dtype[name].itemsize), np.uint8, self.mapping, offset)
            for name, offset in segment.offsets.items()
        }

    def _is_intact(self, descriptor: int) -> bool:
        """Return whether the HDF5 metadata of the file open at `descriptor` passes its checksum."""
        return compute_metadata_checksum(descriptor, self.segment, self.dtype) == self.segment.checksum

    def read_column_bytes(self, name: str, start: int, stop: int) -> NDArray[np.uint8]:
        """Return a uint8 view of column `name` for rows [`start`, `stop`), and prefetch it from disk."""
        values = self.byte_columns[name][start - self.segment.first_row : stop - self.segment.first_row]
        offset = self.segment.offsets[name] + (start - self.segment.first_row) * values.shape[1]
        system.prefetch_range(self.mapping, offset, values.size)
        return values

    def read_records(self, start: int, stop: int) -> Records:
        """Return a copy of the records of rows [`start`, `stop`)."""
        return np.hstack([self.read_column_bytes(name, start, stop) for name in self.byte_columns]).view(
            self.dtype
        )[:, 0]


class RecordReader:
    """One commit's records of one column group. A record that has been committed never changes.

    In the methods, a `row` is a record's id. For base records, that is the row number.
    """

    def __init__(
        self,
        directory: Path,
        segments: list[Segment],
        dtype: np.dtype[np.void],
        previous: RecordReader | None,
    ) -> None:
        """Map `segments` of `dtype` in `directory`, reusing the valid mappings of `previous`."""
        self.dtype = dtype
        mapped_by_name = _select_current_files(previous.segments if previous else [])
        self.segments: list[MappedSegment] = [
            mapped_by_name.get(segment.name) or MappedSegment(directory, segment, dtype)
            for segment in segments
        ]
        self._first_rows = [segment.first_row for segment in segments]
        has_same_segments = previous is not None and previous.segments == self.segments
        self._addresses: dict[str, NDArray[np.int64]] = (
            previous._addresses if previous and has_same_segments else {}
        )

    def verify_sizes(self) -> None:
        """Raise `DamagedError` if any segment's size has changed since it was mapped."""
        for mapped in self.segments:
            mapped.verify_size()

    def read_column(self, name: str, rows: NDArray[np.integer]) -> NDArray[Any]:
        """Return a copy of column `name` for `rows`, gathered by a kernel."""
        from imgindex.native.memory import gather_rows

        values = np.empty(len(rows), self.dtype[name])
        gather_rows(self.get_page_addresses(name), rows.astype(np.uint32), _view_as_bytes(values))
        return values

    def read_value(self, name: str, row: int) -> NDArray[Any]:
        """Return a copy of column `name` for `row`, in an array of length 1."""
        mapped = self._get_segment(row)
        return np.frombuffer(
            bytearray(mapped.byte_columns[name][row - mapped.segment.first_row]), self.dtype[name]
        )

    def read_range(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """Return a copy of column `name` for rows [`start`, `stop`)."""
        values = np.empty(stop - start, self.dtype[name])
        for mapped in self.segments:
            for _, first, last in split_by_segment([mapped.segment], start, stop):
                _view_as_bytes(values)[first - start : last - start] = mapped.read_column_bytes(
                    name, first, last
                )
        return values

    def read_record(self, row: int) -> Records:
        """Return a copy of the record of `row`, in an array of length 1, after verifying its checksum."""
        mapped = self._get_segment(row)
        fields = (column[row - mapped.segment.first_row] for column in mapped.byte_columns.values())
        content = bytearray().join(fields)
        if zlib.crc32(content[:-4]) != int.from_bytes(content[-4:], "little"):
            raise DamagedError(f"row {row} in {mapped.path} fails its checksum: {REPAIR_HINT}")
        return np.frombuffer(content, self.dtype)

    def get_page_addresses(self, name: str) -> NDArray[np.int64]:
        """Return, for kernels, the memory address of each page of 2**PAGE_SHIFT rows of column `name`."""
        if name not in self._addresses:
            step = self.dtype[name].itemsize << PAGE_SHIFT
            columns = [mapped.byte_columns[name] for mapped in self.segments]
            starts = [column.ctypes.data + np.arange(0, column.size, step) for column in columns]
            self._addresses[name] = np.concatenate([np.empty(0, np.int64), *starts])
        return self._addresses[name]

    def _get_segment(self, row: int) -> MappedSegment:
        """Return the mapped segment that contains `row`."""
        return self.segments[bisect.bisect(self._first_rows, row) - 1]


class RowReader(RecordReader):
    """The base records of one commit, by row number, and the mappings of its other files."""

    def __init__(self, directory: Path, manifest: Manifest, previous: RowReader | None = None) -> None:
        """Map the files of `manifest` in `directory`, reusing the valid mappings of `previous`."""
        super().__init__(directory, manifest.segments, get_record_dtype(manifest.settings), previous)
        mapped_by_name = _select_current_files(previous.tables if previous else [])
        self.tables: list[MappedFile] = [
            mapped_by_name.get(table.name) or MappedFile(directory / table.name, table.size)
            for table in manifest.tables
        ]
        self.groups: dict[str, RecordReader] = {
            name: RecordReader(
                directory, group.segments, group.dtype, previous.groups.get(name) if previous else None
            )
            for name, group in manifest.groups.items()
        }


def _select_current_files[File: MappedFile](files: list[File]) -> dict[str, File]:
    """Return, by name, those of `files` that have not been replaced or deleted."""
    return {file.path.name: file for file in files if file.is_current()}


def _view_as_bytes(column: NDArray[Any]) -> NDArray[np.uint8]:
    """Return `column` as a uint8 (rows, bytes) view, which NumPy copies faster than structured records."""
    return np.ndarray((len(column), column.itemsize * math.prod(column.shape[1:])), np.uint8, column)
