"""Scans of an index that continue past damage, for `check` and for rewriting."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from imgindex.core.errors import DamagedError
from imgindex.core.metadata import decode_key
from imgindex.features.record import Records, compute_checksums, get_record_dtype
from imgindex.storage import catalog, groups, keyspace, segments
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.rows import MappedSegment
from imgindex.storage.transactions import Snapshot

BATCH_BYTES = 8 << 20  # a rewrite holds about four copies of a batch
MAX_BATCH_RECORDS = 65536  # small records cost more as Python objects than as bytes


def compute_batch_size(dtype: np.dtype[np.void]) -> int:
    """Return the number of records of `dtype` to read at once."""
    return max(1, min(BATCH_BYTES // dtype.itemsize, MAX_BATCH_RECORDS))


def scan_records(snapshot: Snapshot, group_name: str | None = None) -> Iterator[tuple[int, Records]]:
    """Yield (first id, records) batches for all records in `snapshot`, recovering from damaged segments.

    They are those of the column group `group_name`, or for None the base records.
    """
    manifest, row_reader = snapshot.manifest, snapshot.row_reader
    if group_name is None:
        files, dtype, record_count = (
            manifest.segments,
            get_record_dtype(manifest.settings),
            manifest.row_count,
        )
    else:
        group = manifest.groups[group_name]
        files, dtype, record_count = group.segments, group.dtype, group.record_count
    mapped_files = [file for reader in (row_reader, *row_reader.groups.values()) for file in reader.segments]
    batch_size = compute_batch_size(dtype)
    for segment, first, last in segments.split_by_segment(files, 0, record_count):
        try:
            mapped = next((file for file in mapped_files if file.segment == segment), None)
            mapped = mapped or MappedSegment(snapshot.directory, segment, dtype)
            mapped.verify_size()
        except DamagedError:
            mapped = None
        for start in range(first, last, batch_size):
            stop = min(start + batch_size, last)
            yield (
                start,
                mapped.read_records(start, stop)
                if mapped
                else segments.recover_rows(snapshot.directory, segment, start, stop, dtype),
            )


def scan_group_records(snapshot: Snapshot, name: str, on_problem: Callable[[str], None]) -> Iterator[Records]:
    """Yield batches of the intact, live records of the column group `name` in `snapshot`.

    Calls `on_problem` with a message for each damaged record, and each whose lookup record and tombstone
    disagree. An intact lookup record then decides whether it is live.
    """
    group = snapshot.manifest.groups[name]
    damaged_ids, live_count = set(), 0
    for start, records in scan_records(snapshot, name):
        is_intact, live_indices = (compute_checksums(records) == records["checksum"]).tolist(), []
        for index, row in enumerate(records["row"].tolist()):
            record_id, current_id = start + index, None
            is_live = (
                snapshot.get(groups.make_group_key(keyspace.RECORD_TOMBSTONES, group, record_id)) is None
            )
            live_count += is_live
            if not is_intact[index]:
                if is_live:
                    damaged_ids.add(record_id)
                continue
            with suppress(DamagedError):
                current_id = groups.find_record_id(snapshot, name, row)
            if is_live != (current_id == record_id):
                on_problem(f"record {record_id} disagrees with the lookup record of row {row}")
            if current_id == record_id or (current_id is None and is_live):
                live_indices.append(index)
        yield select_records(records, live_indices)
    lookup_count = 0
    for key, value in snapshot.scan_prefix(groups.make_group_key(keyspace.RECORD_IDS, group)):
        lookup_count += 1
        if damaged_ids and int.from_bytes(value[:4]) in damaged_ids:
            row = int.from_bytes(key[-4:])
            for entry in filter(None, scan_entries(snapshot, row, row + 1)):
                on_problem(f"the record of {entry.key} fails its checksum")
    if damaged_ids:
        on_problem(f"{len(damaged_ids):,} records fail their checksums")
    tombstone_count = snapshot.count_records(groups.make_group_key(keyspace.RECORD_TOMBSTONES, group))
    if (lookup_count, tombstone_count) != (live_count, group.record_count - live_count):
        on_problem(
            f"its {lookup_count:,} lookup records and {tombstone_count:,} tombstones do not match its records"
        )


def select_records(records: Records, indices: list[int]) -> Records:
    """Return a copy of `records[indices]`. NumPy copies opaque records faster than structured ones."""
    return records.view((np.void, records.itemsize))[indices].view(records.dtype)


def scan_entries(snapshot: Snapshot, start: int, stop: int) -> Iterator[CatalogEntry | None]:
    """Yield the entries of rows [`start`, `stop`) in `snapshot`, with None for each damaged one."""
    first, end = (keyspace.make_key(keyspace.ENTRIES, row) for row in (start, stop))
    for key, value in snapshot.scan_prefix(keyspace.ENTRIES, first):
        if key >= end and stop < snapshot.manifest.row_count:  # an entry past the last row is a damaged one
            return
        try:
            yield catalog.unpack_entry(snapshot, key[1:], value)
        except DamagedError:
            yield None


def find_dangling_keys(snapshot: Snapshot) -> list[str]:
    """Return the keys of the damaged entries in `snapshot`, from the lookup records.

    Long keys are truncated to `MAX_UNHASHED_KEY_BYTES`.
    """
    keys = []
    for key, slot in snapshot.scan_prefix(keyspace.KEYS):
        try:
            catalog.get_entry_at_slot(snapshot, slot.tobytes())
        except DamagedError:
            with suppress(UnicodeDecodeError):
                keys.append(decode_key(key[1 : 1 + catalog.MAX_UNHASHED_KEY_BYTES]))
    return keys


def find_keyspace_problems(snapshot: Snapshot) -> Iterator[str]:
    """Yield a message for each undeclared prefix in `snapshot`, and each record keyed by a deleted row."""
    for prefix in (bytes([byte]) for byte in range(256)):
        if prefix not in keyspace.ROLE_BY_PREFIX and any(snapshot.scan_prefix(prefix)):
            yield f"found records of the unknown type {prefix.hex()}"
    for prefix in keyspace.get_prefixes(keyspace.Role.KEYED_BY_ROW):
        for key, _ in snapshot.scan_prefix(prefix):
            row = int.from_bytes(key[1:5])
            if row >= snapshot.manifest.row_count or not catalog.is_row_live(snapshot, row):
                yield f"row {row} is removed, but its record of type {prefix.decode()} is not"
