"""Writing HDF5 segments.

h5py creates a file's layout once. Rows are then added with plain writes, so a crash cannot corrupt it.
"""

import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from imgindex.core import system
from imgindex.core.errors import RefusedError
from imgindex.features.record import Records
from imgindex.native.paging import PAGE_SHIFT
from imgindex.storage import disk
from imgindex.storage.manifest import Manifest, Segment, StoredGroup

DESCRIPTION_ATTRIBUTE = "description"  # JSON, from which a repair can read a segment without `data.mdb`
FIRST_CAPACITY = 1024
MAX_SEGMENT_BYTES = 1 << 30  # every call checks each file's size, so there should be few
MAX_ROWS = 16_000_000  # a tree's 32-bit sums of bytes overflow a little past this


def write_records(
    directory: Path,
    segments: list[Segment],
    start: int,
    records: Records,
    generation: int,
    description: dict[str, Any],
    suffix: str = "",
) -> list[Segment]:
    """Write and sync `records` from position `start` of `segments`, which are in `directory`.

    Returns `segments` followed by any new ones, whose names include `generation` and `suffix`, and which
    store `description`.
    """
    stop = start + len(records)
    if stop > MAX_ROWS:
        raise RefusedError(f"an index holds at most {MAX_ROWS:,} images: compact it, or start another")
    while (capacity := sum(segment.capacity for segment in segments)) < stop:
        path = directory / f"segment-{generation:04}-{capacity:08}{suffix}.h5"
        segments = [*segments, _create_segment(path, capacity, records.dtype, description)]
    for segment, first, last in split_by_segment(segments, start, stop):
        with open(directory / segment.name, "r+b", buffering=0) as file:
            for name, offset in segment.offsets.items():
                values = np.ascontiguousarray(records[name][first - start : last - start])
                position = offset + (first - segment.first_row) * records.dtype[name].itemsize
                disk.write_at(file.fileno(), values.reshape(-1).view(np.uint8).data, position)
            system.sync_file(file.fileno())
    return segments


def split_by_segment(segments: list[Segment], start: int, stop: int) -> Iterator[tuple[Segment, int, int]]:
    """Yield (segment, start row, stop row) for each of `segments` that overlaps rows [`start`, `stop`)."""
    for segment in segments:
        first, last = max(start, segment.first_row), min(stop, segment.first_row + segment.capacity)
        if first < last:
            yield segment, first, last


def compute_metadata_checksum(descriptor: int, segment: Segment, dtype: np.dtype[np.void]) -> int:
    """Return the CRC-32 of the bytes outside the datasets of `segment`, which never change.

    `descriptor` is open on its file, and `dtype` is that of its records.
    """
    checksum = position = 0
    for name, offset in [*sorted(segment.offsets.items(), key=lambda item: item[1]), ("", segment.size)]:
        checksum = zlib.crc32(system.read_at(descriptor, offset - position, position), checksum)
        position = offset + (segment.capacity * dtype[name].itemsize if name else 0)
    return checksum


def delete_orphan_files(directory: Path, manifest: Manifest) -> None:
    """Delete the segments and tables in `directory` that `manifest` omits: replaced or uncommitted ones."""
    referenced_names = manifest.get_file_names()
    for name in os.listdir(directory):
        if re.fullmatch(r"(segment|table)-[-\d]+\.(h5|bin|tmp)", name) and name not in referenced_names:
            system.delete_mapped_file(directory / name)


def recover_rows(
    directory: Path, segment: Segment, start: int, stop: int, dtype: np.dtype[np.void]
) -> Records:
    """Return rows [`start`, `stop`) of the damaged or repacked `segment` in `directory`, as `dtype`.

    Unreadable values are zero, so the caller must verify each record's checksum.
    """
    import h5py

    records = np.zeros(stop - start, dtype)
    try:
        with h5py.File(directory / segment.name, locking=False) as file:
            for name in segment.offsets:
                records[name] = file[name][start - segment.first_row : stop - segment.first_row]
    except OSError, KeyError, ValueError, TypeError, RuntimeError:
        return read_at_offsets(directory, segment, start, stop, dtype)
    return records


def read_at_offsets(
    directory: Path, segment: Segment, start: int, stop: int, dtype: np.dtype[np.void]
) -> Records:
    """Return rows [`start`, `stop`) of `segment` in `directory` as `dtype`, ignoring its HDF5 metadata.

    Missing values are zero, so the caller must verify each record's checksum.
    """
    columns = [np.zeros((stop - start, dtype[name].itemsize), np.uint8) for name in segment.offsets]
    with suppress(FileNotFoundError), open(directory / segment.name, "rb") as file:
        for column, offset in zip(columns, segment.offsets.values(), strict=True):
            file.seek(offset + (start - segment.first_row) * column.shape[1])
            file.readinto(column.data)
    return np.hstack(columns).view(dtype)[:, 0]


def erase_uncommitted_records(directory: Path, group: StoredGroup) -> None:
    """Zero the checksums of any records that an interrupted write left after those of `group` in `directory`.

    Their row numbers will be reused, so a recovery would attach them to other images.
    """
    for segment, first, last in split_by_segment(group.segments, group.record_count, MAX_ROWS):
        offset = segment.offsets["checksum"] + 4 * (first - segment.first_row)
        with open(directory / segment.name, "r+b", buffering=0) as file:
            file.seek(offset)
            if any(file.read(4)):
                disk.write_at(file.fileno(), memoryview(bytes(4 * (last - first))), offset)
                system.sync_file(file.fileno())


def _create_segment(
    path: Path, first_row: int, dtype: np.dtype[np.void], description: dict[str, Any]
) -> Segment:
    """Create at `path`, and return, an empty segment with `description`, for `dtype` from `first_row`."""
    max_capacity = max(1, MAX_SEGMENT_BYTES // dtype.itemsize >> PAGE_SHIFT) << PAGE_SHIFT
    capacity = min(max(FIRST_CAPACITY, first_row), max_capacity)
    recorder = _WriteRecorder()
    offsets = _write_hdf5_layout(recorder, dtype, capacity, first_row, description)
    with open(path.with_suffix(".tmp"), "w+b", buffering=0) as file:
        system.resize_sparse_file(file.fileno(), recorder.size)  # rows use disk space only once written
        for position, content in recorder.writes:
            disk.write_at(file.fileno(), memoryview(content), position)
        segment = Segment(path.name, first_row, capacity, recorder.size, offsets, 0)
        segment = replace(segment, checksum=compute_metadata_checksum(file.fileno(), segment, dtype))
    disk.rename_atomically(path.with_suffix(".tmp"), path)
    return segment


def _write_hdf5_layout(
    recorder: _WriteRecorder,
    dtype: np.dtype[np.void],
    capacity: int,
    first_row: int,
    description: dict[str, Any],
) -> dict[str, int]:
    """Write to `recorder` an HDF5 file with a contiguous, unfilled dataset for each column of `dtype`.

    It holds `capacity` rows from `first_row`, and `description`. Returns each dataset's byte offset, by name.
    """
    import h5py

    offsets = {}
    with h5py.File(recorder, "w", alignment_interval=4096, alignment_threshold=4096) as file:
        file.attrs["first_row"] = first_row
        file.attrs[DESCRIPTION_ATTRIBUTE] = json.dumps(description)
        for name in dtype.names or ():
            properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            shape = (capacity, *dtype[name].shape)
            dataset = file.create_dataset(name, shape, dtype[name].base, dcpl=properties, fill_time="never")
            offsets[name] = dataset.id.get_offset()
    return offsets


class _WriteRecorder(io.BytesIO):
    """A file object that only records its writes. h5py crashes on a full disk, so it writes here."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = 0

    def write(self, content: Any) -> int:
        """Record `content` with the current offset, and return its length."""
        self.writes.append((self.tell(), bytes(content)))
        self.seek(self.tell() + len(content))
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        """Record `size` as the file's size in bytes, and return it."""
        self.size = size or 0
        return self.size
