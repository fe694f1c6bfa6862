"""Distinct marks: pairs of content ids that the user has declared not to be duplicates.

A mark names no key or row, so it outlives moves, removal and compaction.
"""

import zlib
from collections.abc import Iterator

from imgindex.core.errors import DamagedError
from imgindex.storage import keyspace
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import Snapshot, Transaction


def are_distinct(snapshot: Snapshot, content_id: bytes, other_content_id: bytes) -> bool:
    """Return whether `snapshot` marks `content_id` and `other_content_id`, which may be equal, distinct.

    Raises `DamagedError` if any mark is damaged, since it may have been this pair's.
    """
    if not snapshot.manifest.distinct_mark_count:
        return False
    record_keys = snapshot.get_pinned(keyspace.DISTINCT_MARKS, _load_record_keys)
    return _make_record_key(content_id, other_content_id) in record_keys


def set_distinct(
    transaction: Transaction, content_id: bytes, other_content_id: bytes, is_distinct: bool
) -> bool:
    """Store (if `is_distinct`) or delete the mark of `content_id` and `other_content_id`.

    Returns whether `transaction` was changed.
    """
    record_key = _make_record_key(content_id, other_content_id)
    if (transaction.get(record_key) is not None) == is_distinct:
        return False
    if is_distinct:
        _put_record(transaction, record_key)
    else:
        transaction.delete(record_key)
        transaction.manifest.distinct_mark_count -= 1
    return True


def verify_marks(snapshot: Snapshot) -> None:
    """Raise `DamagedError` if a mark's checksum or the number of marks in `snapshot` is wrong."""
    if problem := next(find_problems(snapshot), None):
        raise DamagedError(
            f"the distinct marks in {snapshot.directory} are damaged ({problem}): {REPAIR_HINT}"
        )


def find_problems(snapshot: Snapshot) -> Iterator[str]:
    """Yield a message if marks in `snapshot` fail their checksums, and one if their count is wrong."""
    is_intact = [
        value == _compute_checksum(key) for key, value in snapshot.scan_prefix(keyspace.DISTINCT_MARKS)
    ]
    if not all(is_intact):
        yield f"{is_intact.count(False):,} of {len(is_intact):,} fail their checksums"
    if len(is_intact) != snapshot.manifest.distinct_mark_count:
        yield f"found {len(is_intact):,}, expected {snapshot.manifest.distinct_mark_count:,}"


def copy_marks(source: Snapshot, target: Transaction) -> None:
    """Copy every mark in `source` to `target`, which has none, with new checksums.

    A damaged mark is copied too: its key may be intact, and a wrong mark can only keep a file.
    """
    for record_key, _ in source.scan_prefix(keyspace.DISTINCT_MARKS):
        _put_record(target, record_key)


def _load_record_keys(snapshot: Snapshot) -> frozenset[bytes]:
    """Verify the marks in `snapshot`, and return their LMDB keys."""
    verify_marks(snapshot)
    return frozenset(record_key for record_key, _ in snapshot.scan_prefix(keyspace.DISTINCT_MARKS))


def _put_record(transaction: Transaction, record_key: bytes) -> None:
    """Store the mark `record_key` in `transaction`, and count it in the manifest."""
    transaction.put(record_key, _compute_checksum(record_key))
    transaction.manifest.distinct_mark_count += 1


def _make_record_key(content_id: bytes, other_content_id: bytes) -> bytes:
    """Return the LMDB key of the mark for `content_id` and `other_content_id`, in either order."""
    return keyspace.DISTINCT_MARKS + b"".join(sorted((content_id, other_content_id)))


def _compute_checksum(record_key: bytes) -> bytes:
    """Return the CRC-32 of `record_key` as 4 little-endian bytes."""
    return zlib.crc32(record_key).to_bytes(4, "little")
