"""The catalog: each key's row, metadata and file stat. Several keys may share a row.

A slot is an entry's 8-byte address: its row, then its ordinal among that row's keys.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple
from zlib import crc32

from imgindex.core.errors import DamagedError, UnknownKeyError
from imgindex.core.metadata import (
    Metadata,
    decode_key,
    decode_metadata,
    encode_key,
    encode_metadata,
)
from imgindex.core.paths import get_inode
from imgindex.features.record import get_content_ids
from imgindex.storage import keyspace
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import CRC_RESIDUE, Snapshot, Transaction, append_crc

MAX_UNHASHED_KEY_BYTES = 480  # LMDB limits keys to 511 bytes, so a longer key is truncated and hashed

SOLE_ORDINAL = 0  # reserved for a row's only key, so that one lookup usually finds all of a row's keys

make_sole_entry_key = partial(struct.Struct(">cI4x").pack, keyspace.ENTRIES)
_FILE_STAT_STRUCT = struct.Struct("<QqqQQ")
_FILE_METADATA_SEPARATOR = b"\1"  # JSON never contains it; format 1 entries lack it


class FileStat(NamedTuple):
    """A file's size, timestamps and identity at the time it was read."""

    size: int
    mtime_ns: int
    ctime_ns: int  # unlike `mtime_ns`, no tool can set this back after an edit
    device: int  # with `inode`, identifies a file only among stats read while both files exist
    inode: int

    @classmethod
    def from_stat(cls, stat_result: os.stat_result) -> FileStat:
        """Return the stored fields of `stat_result`, with the modification time clamped to int64."""
        max_ns = (1 << 63) - 1
        mtime_ns = max(-max_ns, min(stat_result.st_mtime_ns, max_ns))
        return cls(
            stat_result.st_size, mtime_ns, stat_result.st_ctime_ns, stat_result.st_dev, get_inode(stat_result)
        )

    def matches_stat(self, stat_result: os.stat_result) -> bool:
        """Return whether `stat_result` has the same size and timestamps.

        Device and inode numbers are ignored, because a remount changes them.
        """
        return self[:3] == (stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)


class CatalogEntry(NamedTuple):
    key: str
    row: int
    metadata: Metadata
    file_stat: FileStat | None  # None for an application's entry
    file_metadata: Metadata | None = None  # None if pending. Width, height and bytes are in the row instead
    sidecar_digest: bytes = b""  # of the file stats of the sidecars that were read; empty if there were none


def make_lookup_key(key: str) -> bytes:
    """Return the LMDB key of the record that maps `key` to its slot."""
    encoded = encode_key(key)
    if len(encoded) > MAX_UNHASHED_KEY_BYTES:
        encoded = encoded[:MAX_UNHASHED_KEY_BYTES] + hashlib.blake2b(encoded, digest_size=16).digest()
    return keyspace.KEYS + encoded


def find_entry(snapshot: Snapshot, key: str) -> CatalogEntry | None:
    """Return the entry for `key` in `snapshot`, or None if there is none."""
    slot = snapshot.get(make_lookup_key(key))
    entry = None if slot is None else get_entry_at_slot(snapshot, slot.tobytes())
    if entry and entry.key != key:
        raise DamagedError(f"in {snapshot.directory}, the key {key} maps to another entry: {REPAIR_HINT}")
    return entry


def require_entry(snapshot: Snapshot, key: str) -> CatalogEntry:
    """Return the entry for `key` in `snapshot`, or raise `UnknownKeyError`."""
    entry = find_entry(snapshot, key)
    if entry is None:
        raise UnknownKeyError(f"the index has no key {key!r}: 'imgindex list' shows its keys")
    return entry


def get_entry_at_slot(snapshot: Snapshot, slot: bytes) -> CatalogEntry:
    """Return the entry at the address `slot` in `snapshot`, or raise `DamagedError`."""
    return unpack_entry(snapshot, slot, snapshot.get_required(keyspace.ENTRIES + slot))


def get_row_entries(snapshot: Snapshot, row: int) -> list[CatalogEntry]:
    """Return the entries in `snapshot` that refer to `row`."""
    return list(scan_row_range(snapshot, row, row + 1))


def get_row_keys(snapshot: Snapshot, rows: Iterable[int]) -> list[tuple[int, str, Metadata]]:
    """Return (row, key, metadata) for every key of each of `rows` in `snapshot`."""
    return [fields[:3] for fields in get_match_fields(snapshot, rows)]


def get_match_fields(snapshot: Snapshot, rows: Iterable[int]) -> list[tuple[int, str, Metadata, bytes]]:
    """Return (row, key, metadata, encoded file metadata) for every key of each of `rows` in `snapshot`.

    The last is JSON, or empty if pending. This is on every query's hot path, so it builds no `CatalogEntry`.
    """
    match_fields, get = [], snapshot.get
    for row in rows:
        sole_value = get(make_sole_entry_key(row))
        if sole_value is not None and crc32(sole_value, row) == CRC_RESIDUE:
            key, mappings, _ = sole_value.tobytes().split(b"\0", 2)
            metadata, _, file_metadata = mappings.partition(_FILE_METADATA_SEPARATOR)
            match_fields.append(
                (row, decode_key(key), decode_metadata(metadata) if metadata else {}, file_metadata)
            )
        else:  # several keys, or a damaged entry, for which this raises
            match_fields += [
                (row, entry.key, entry.metadata, _encode_file_metadata(entry))
                for entry in get_row_entries(snapshot, row)
            ]
    return match_fields


def scan_row_range(snapshot: Snapshot, start: int, stop: int) -> Iterator[CatalogEntry]:
    """Yield the entries of rows [`start`, `stop`) in `snapshot`."""
    end = keyspace.make_key(keyspace.ENTRIES, stop)
    for key, value in snapshot.scan_prefix(keyspace.ENTRIES, keyspace.make_key(keyspace.ENTRIES, start)):
        if key >= end:
            return
        yield unpack_entry(snapshot, key[1:], value)


def read_entry_fields(
    snapshot: Snapshot, rows: range
) -> tuple[list[int], list[str], list[Metadata], list[Metadata | None]]:
    """Return the rows, keys, metadata and file metadata of the entries of `rows` in `snapshot`, by slot.

    It parses all their JSON in two calls, which is several times as fast as `scan_row_range`.
    """
    entry_rows, keys, encoded_metadata, encoded_file_metadata = [], [], [], []
    for key, value in snapshot.scan_prefix(keyspace.ENTRIES, keyspace.make_key(keyspace.ENTRIES, rows.start)):
        if (row := int.from_bytes(key[1:5])) >= rows.stop:
            break
        entry_key, mappings, _ = snapshot.strip_crc(value, row).split(b"\0", 2)
        metadata, _, file_metadata = mappings.partition(_FILE_METADATA_SEPARATOR)
        entry_rows.append(row)
        keys.append(decode_key(entry_key))
        encoded_metadata.append(metadata or b"{}")
        encoded_file_metadata.append(file_metadata or b"null")
    metadata_list, file_metadata_list = (
        json.loads(decode_key(b"[%b]" % b",".join(parts)))
        for parts in (encoded_metadata, encoded_file_metadata)
    )
    return entry_rows, keys, metadata_list, file_metadata_list


def list_directory(snapshot: Snapshot, directory: str) -> Iterator[CatalogEntry]:
    """Yield the entries of `snapshot` directly in `directory`, seeking past its subdirectories."""
    start = prefix = keyspace.KEYS + encode_key(os.path.join(directory, ""))[:MAX_UNHASHED_KEY_BYTES]
    while record := next(snapshot.scan_prefix(prefix, start), None):
        key, slot = record
        separator_index = key.find(os.sep.encode(), len(prefix), len(keyspace.KEYS) + MAX_UNHASHED_KEY_BYTES)
        if separator_index >= 0:
            start = key[:separator_index] + bytes([key[separator_index] + 1])
            continue
        start, entry = key + b"\0", get_entry_at_slot(snapshot, slot.tobytes())
        if os.path.dirname(entry.key) == directory:  # a hashed key may be in another directory
            yield entry


def find_row_by_content(snapshot: Snapshot, content_id: bytes) -> int | None:
    """Return the live row with `content_id` in `snapshot`, or None."""
    row = snapshot.get(keyspace.CONTENT_IDS + content_id)
    return None if row is None else int.from_bytes(snapshot.strip_crc(row))


def verify_content_is_absent(snapshot: Snapshot, content_id: bytes, rows: Iterable[int]) -> None:
    """Raise `DamagedError` if one of `rows` has `content_id`, which `find_row_by_content` did not find.

    No checksum covers the keys of `snapshot`, so a flipped bit in one looks like absent content.
    """
    for row in rows:
        if get_content_ids(snapshot.row_reader.read_value("source", row)) == [content_id]:
            raise DamagedError(
                f"in {snapshot.directory}, row {row} cannot be found by its content: {REPAIR_HINT}"
            )


def has_content_of_size(snapshot: Snapshot, size: int) -> bool:
    """Return whether `snapshot` has a live row whose content is `size` bytes long."""
    return any(snapshot.scan_prefix(keyspace.CONTENT_IDS + size.to_bytes(8)))


def is_row_live(snapshot: Snapshot, row: int) -> bool:
    """Return whether `row` has no tombstone in `snapshot`."""
    return snapshot.get(keyspace.make_key(keyspace.TOMBSTONES, row)) is None


def insert_entry(transaction: Transaction, entry: CatalogEntry) -> None:
    """Insert `entry`, whose key must be new, at the next free slot of its row in `transaction`."""
    previous_key = transaction.find_previous_key(keyspace.make_key(keyspace.ENTRIES, entry.row + 1))
    ordinal = SOLE_ORDINAL
    if previous_key.startswith(keyspace.make_key(keyspace.ENTRIES, entry.row)):
        ordinal = int.from_bytes(previous_key[5:]) + 1
        if ordinal == SOLE_ORDINAL + 1:  # the row's existing key must give up SOLE_ORDINAL
            sole_entry = get_entry_at_slot(transaction, previous_key[1:])
            delete_entry(transaction, sole_entry)
            _put_entry(transaction, sole_entry, ordinal)
            ordinal += 1
    _put_entry(transaction, entry, ordinal)


def _put_entry(transaction: Transaction, entry: CatalogEntry, ordinal: int) -> None:
    """Write `entry` and its lookup record to `transaction`, at `ordinal` within its row."""
    slot = entry.row.to_bytes(4) + ordinal.to_bytes(4)
    transaction.put(keyspace.ENTRIES + slot, pack_entry(entry))
    transaction.put(make_lookup_key(entry.key), slot)
    transaction.changed_rows.add(entry.row)
    transaction.manifest.key_count += 1
    transaction.manifest.file_metadata_count += entry.file_metadata is not None


def delete_entry(transaction: Transaction, entry: CatalogEntry) -> None:
    """Delete `entry` and its lookup record in `transaction`."""
    slot = transaction.get_required(make_lookup_key(entry.key)).tobytes()
    transaction.delete(keyspace.ENTRIES + slot)
    transaction.delete(make_lookup_key(entry.key))
    transaction.changed_rows.add(entry.row)
    transaction.manifest.key_count -= 1
    transaction.manifest.file_metadata_count -= entry.file_metadata is not None


def pack_file_stat(file_stat: FileStat) -> bytes:
    """Return the 40 stored bytes of `file_stat`."""
    return _FILE_STAT_STRUCT.pack(*file_stat)


def _encode_file_metadata(entry: CatalogEntry) -> bytes:
    """Return the file metadata of `entry` as JSON, or empty bytes if it is pending."""
    return b"" if entry.file_metadata is None else encode_metadata(entry.file_metadata) or b"{}"


def pack_entry(entry: CatalogEntry) -> bytes:
    """Return the stored bytes of `entry`, which end with a CRC-32 seeded by its row."""
    packed_stat = pack_file_stat(entry.file_stat) + entry.sidecar_digest if entry.file_stat else b""
    mappings = encode_metadata(entry.metadata)
    if file_metadata := _encode_file_metadata(entry):
        mappings += _FILE_METADATA_SEPARATOR + file_metadata
    return append_crc(b"\0".join([encode_key(entry.key), mappings, packed_stat]), entry.row)


def unpack_entry(snapshot: Snapshot, slot: bytes, value: memoryview) -> CatalogEntry:
    """Decode `value`, stored at `slot` in `snapshot`, or raise `DamagedError` for a bad checksum."""
    row = int.from_bytes(slot[:4])
    key, mappings, packed_stat = snapshot.strip_crc(value, row).split(b"\0", 2)
    metadata, _, file_metadata = mappings.partition(_FILE_METADATA_SEPARATOR)
    return CatalogEntry(
        decode_key(key),
        row,
        decode_metadata(metadata),
        FileStat._make(_FILE_STAT_STRUCT.unpack_from(packed_stat)) if packed_stat else None,
        decode_metadata(file_metadata) if file_metadata else None,
        packed_stat[_FILE_STAT_STRUCT.size :],
    )
