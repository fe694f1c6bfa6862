"""Records that a repair found in the segments of an index whose `data.mdb` was lost.

They have no key, so they are not rows of the new index. They stay in their old segments, and LMDB maps each
content id to their positions. An add of that content copies them into the index.
"""

import functools
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgpack

from imgindex.core.errors import DamagedError
from imgindex.features.record import Records, compute_checksums
from imgindex.storage import keyspace, segments
from imgindex.storage.manifest import Segment, StoredGroup
from imgindex.storage.transactions import Snapshot, append_crc

BASE_RECORDS = ""  # in place of a column group's name
_POSITION_STRUCT = struct.Struct(">II")  # a file number, and a record id
_BASE_KEY_BYTES = 41  # the prefix and a content id


class RecoveredFile(NamedTuple):
    """One old segment."""

    group_name: str
    group: StoredGroup  # its only segment's name is relative to the index directory
    has_format_1_rows: bool

    @property
    def segment(self) -> Segment:
        """The file's name and layout."""
        return self.group.segments[0]

    def read_records(self, directory: Path, start: int, stop: int) -> Records:
        """Return the unverified records [`start`, `stop`), given the index's `directory`."""
        return segments.read_at_offsets(directory, self.segment, start, stop, self.group.dtype)

    def to_bytes(self) -> bytes:
        """Return the stored bytes, which end with their CRC-32."""
        return append_crc(msgpack.packb([self.group_name, self.group.to_fields(), self.has_format_1_rows]))

    @classmethod
    @functools.lru_cache(maxsize=256)
    def from_bytes(cls, content: bytes) -> Self:
        """Return the instance for `content`, which `to_bytes` produced, without its CRC-32."""
        group_name, fields, has_format_1_rows = msgpack.unpackb(content)
        return cls(group_name, StoredGroup.from_fields(fields), has_format_1_rows)


def make_key(content_id: bytes, group_name: str = BASE_RECORDS) -> bytes:
    """Return the LMDB key of the position of the record that `content_id` has in `group_name`."""
    return keyspace.RECOVERED_RECORDS + content_id + group_name.encode()


def put_position(
    lmdb_transaction: Any, content_id: bytes, group_name: str, file_number: int, record_id: int
) -> bool:
    """Map `content_id` in `group_name` to `record_id` of `file_number`, through `lmdb_transaction`.

    Returns False if that replaces an earlier position.
    """
    key = make_key(content_id, group_name)
    return lmdb_transaction.replace(key, append_crc(_POSITION_STRUCT.pack(file_number, record_id))) is None


def find_record(
    snapshot: Snapshot, content_id: bytes, group_name: str = BASE_RECORDS
) -> tuple[RecoveredFile, Records] | None:
    """Return the file and the record that `content_id` has in `group_name` of `snapshot`.

    Returns None if it has none, or if the record has since been damaged or its file deleted.
    """
    if (position := snapshot.get(make_key(content_id, group_name))) is not None:
        with suppress(DamagedError):
            file_number, record_id = _POSITION_STRUCT.unpack(snapshot.strip_crc(position))
            packed_file = snapshot.get_required(keyspace.make_key(keyspace.RECOVERED_FILES, file_number))
            file = RecoveredFile.from_bytes(snapshot.strip_crc(packed_file))
            record = file.read_records(snapshot.directory, record_id, record_id + 1)
            if compute_checksums(record)[0] == record["checksum"][0]:
                return file, record
    return None


def has_records(snapshot: Snapshot, size: int | None = None) -> bool:
    """Return whether `snapshot` has a recovered record or, if given, one for content of `size` bytes."""
    return any(snapshot.scan_prefix(make_key(b"" if size is None else size.to_bytes(8))))


def count_images(snapshot: Snapshot) -> int:
    """Return the number of recovered images in `snapshot` that have not been added again."""
    return sum(len(key) == _BASE_KEY_BYTES for key, _ in snapshot.scan_prefix(keyspace.RECOVERED_RECORDS))
