"""Reads TIFF and EXIF directories. Pillow's reader loads every tag, and warns about malformed ones."""

import struct
from collections.abc import Container
from typing import Any

# Each tag's value is bytes for the byte and text types, and otherwise a tuple of numbers. It is never empty.
type TiffDirectory = dict[int, Any]

INTEGER_TYPES = {1, 3, 4, 13, 16, 18}

_SUBDIRECTORIES = 330
_TYPE_CODES = {1: "s", 2: "s", 3: "H", 4: "I", 5: "II", 6: "b", 7: "s", 8: "h", 9: "i", 10: "ii", 11: "f"}
_TYPE_CODES |= {12: "d", 13: "I", 16: "Q", 17: "q", 18: "Q", 129: "s"}
_TYPE_SIZES = {type_id: struct.calcsize("<" + code) for type_id, code in _TYPE_CODES.items()}
_MAKER_NOTE_HEADER_SIZES = 0, 6, 8, 12  # Canon; Pentax; Olympus; Panasonic and Sony
_MAX_NUMBER_COUNT = 1_000_000  # in one tag: a strip for each row of the tallest supported image
_MAX_DIRECTORY_COUNT = 65_536  # TIFF's page numbers have 16 bits
_MAX_READ_RATIO = 8  # bytes read per byte of data; only entries that overlap can exceed 1


class TiffReader:
    """Skips malformed entries and sets `is_malformed`. `end_offset` is the highest offset read."""

    def __init__(self, data: bytes) -> None:
        if data[:2] not in (b"II", b"MM"):
            raise ValueError(f"a TIFF header must start with II or MM, got {data[:2]!r}")
        self._data, self.is_malformed, self.end_offset = data, False, 0
        self._remaining_bytes = _MAX_READ_RATIO * len(data)
        self.byte_order = "<" if data[:2] == b"II" else ">"
        is_bigtiff = b"+" in data[2:4]
        self._count_size, self._offset_size = (8, 8) if is_bigtiff else (2, 4)
        self._entry = struct.Struct(self.byte_order + ("HHQQ" if is_bigtiff else "HHII"))
        self.first_offset = self._read_integer(self._offset_size, self._offset_size)

    def read_directories(
        self, tags: set[int] | None, limit: int = _MAX_DIRECTORY_COUNT, types: Container[int] = _TYPE_CODES
    ) -> list[TiffDirectory]:
        """Return up to `limit` directories, subdirectories too, filtered by `tags` and value `types`."""
        directories: dict[int, TiffDirectory] = {}
        offsets = [self.first_offset]
        while offsets and len(directories) < limit:
            if (offset := offsets.pop()) and isinstance(offset, int) and offset not in directories:
                directory, next_offset = self.read_directory(offset, tags and tags | {_SUBDIRECTORIES}, types)
                directories[offset] = directory
                offsets += [next_offset, *directory.get(_SUBDIRECTORIES, ())]
        self.is_malformed |= any(offsets) and len(directories) == limit
        return list(directories.values())

    def read_directory(
        self, offset: int, tags: set[int] | None = None, types: Container[int] = _TYPE_CODES
    ) -> tuple[TiffDirectory, int]:
        """Return the entries at `offset` that match `tags` (None: all) and `types`, and the next offset."""
        directory: TiffDirectory = {}
        start, entry_size = offset + self._count_size, self._entry.size
        declared_count = self._read_integer(offset, self._count_size)
        end = start + entry_size * max(min(declared_count, (len(self._data) - start) // entry_size), 0)
        position = start - self._offset_size  # of the current entry's value field
        for tag, type_id, count, pointer in self._entry.iter_unpack(self._read_bytes(start, end - start)):
            position += entry_size
            if (tags is not None and tag not in tags) or not count:
                continue
            size = count * _TYPE_SIZES.get(type_id, 0)
            value_offset = position if size <= self._offset_size else pointer
            value = type_id in types and self._decode_value(self._read_bytes(value_offset, size), type_id)
            if not value or directory.setdefault(tag, value) != value:
                self.is_malformed = True
        if end - start < declared_count * entry_size:
            self.is_malformed = True
            return directory, 0
        self.end_offset = max(self.end_offset, end + self._offset_size)
        return directory, self._read_integer(end, self._offset_size)

    def normalize_maker_note(self, note: bytes) -> Any:
        """Return the entries of `note`, whose offsets change when a tag editor moves it, or else `note`."""
        start = self._data.find(note)
        for header_size in _MAKER_NOTE_HEADER_SIZES:
            reader = TiffReader(self._data)
            entries, _ = reader.read_directory(start + header_size)
            read_size = _MAX_READ_RATIO * len(self._data) - reader._remaining_bytes
            # The entries must be large enough to account for every byte but padding.
            if not reader.is_malformed and len(note) - note.count(0) <= read_size:
                return note[:header_size], *entries.items()
        return note

    def _read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes at `offset`, or no bytes if they are out of range."""
        if offset < 0 or offset + size > len(self._data) or size > self._remaining_bytes:
            self.is_malformed = True
            return b""
        self._remaining_bytes -= size
        self.end_offset = max(self.end_offset, offset + size)
        return self._data[offset : offset + size]

    def _read_integer(self, offset: int, size: int) -> int:
        """Return the unsigned integer of `size` bytes at `offset`, in the file's byte order."""
        return int.from_bytes(
            self._data[offset : offset + size], "little" if self.byte_order == "<" else "big"
        )

    def _decode_value(self, data: bytes, type_id: int) -> Any:
        """Decode `data` of TIFF type `type_id` to bytes or a tuple of numbers; None if there are too many."""
        code, count = _TYPE_CODES[type_id], len(data) // _TYPE_SIZES[type_id]
        if code == "s":
            return data
        if count > _MAX_NUMBER_COUNT:
            return None
        numbers = struct.unpack(f"{self.byte_order}{count * len(code)}{code[0]}", data)
        if len(code) == 1:
            return numbers
        # Cameras write a zero denominator for "unknown".
        return tuple(a / b if b else 0.0 for a, b in zip(numbers[::2], numbers[1::2], strict=True))
