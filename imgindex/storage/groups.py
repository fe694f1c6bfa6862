"""The stored records of column groups.

A record's id is its position in its group's segments. Replacing a value appends a record and tombstones the
old one, so no committed byte changes. Write through `IndexEditor`, which updates the secondary indexes.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError
from imgindex.features.column_groups import SUPPLIED_VERSION, Parameters, State
from imgindex.features.record import Records, compute_checksums
from imgindex.storage import keyspace, segments
from imgindex.storage.manifest import StoredGroup
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import Snapshot, Transaction, append_crc

IdArray = NDArray[np.uint32]

_TRAILING_COLUMNS = [("row", "<u4"), ("version", "<u2"), ("state", "u1"), ("checksum", "<u4")]


def make_record_dtype(columns: np.dtype[np.void]) -> np.dtype[np.void]:
    """Return the dtype of the stored records of a group with `columns`."""
    return np.dtype([*((name, columns[name]) for name in columns.names or ()), *_TRAILING_COLUMNS])


def make_records(group: StoredGroup, rows: Iterable[int], version: int = SUPPLIED_VERSION) -> Records:
    """Return a `State.PRESENT` record of `group` with `version` for each of `rows`, its columns zeroed."""
    row_array = np.fromiter(rows, np.uint32)
    records = np.zeros(len(row_array), group.dtype)
    records["row"], records["version"], records["state"] = row_array, version, State.PRESENT
    return records


def make_group_key(prefix: bytes, group: StoredGroup, number: int | None = None) -> bytes:
    """Return the LMDB key under `prefix` for the row or record id `number` of `group`.

    Without `number`, returns the prefix that all such keys share.
    """
    return keyspace.make_key(prefix, group.number) + (b"" if number is None else number.to_bytes(4))


def find_record_id(snapshot: Snapshot, name: str, row: int) -> int | None:
    """Return the id of the record of `row` in the group `name` of `snapshot`, or None if it is pending."""
    group = snapshot.manifest.groups.get(name)
    value = snapshot.get(make_group_key(keyspace.RECORD_IDS, group, row)) if group else None
    return None if value is None else int.from_bytes(snapshot.strip_crc(value, row))


def find_record(snapshot: Snapshot, name: str, row: int) -> Records | None:
    """Return the verified record of `row` in the group `name` of `snapshot`, or None if it is pending.

    The array has length 1. Its columns are meaningful only if its "state" is `State.PRESENT`.
    """
    record_id = find_record_id(snapshot, name, row)
    if record_id is None:
        return None
    record = snapshot.get_group_reader(name).read_record(record_id)
    if record["row"][0] != row:
        raise DamagedError(f"in {snapshot.directory}, row {row} maps to another {name} record: {REPAIR_HINT}")
    return record


def needs_computation(snapshot: Snapshot, name: str, row: int, version: int) -> bool:
    """Return whether `row` is pending in the group `name` of `snapshot`, or computed before `version`."""
    record_id = find_record_id(snapshot, name, row)
    if record_id is None:
        return True
    return bool(_is_outdated(snapshot.get_group_reader(name).read_value("version", record_id), version)[0])


def get_present_ids(snapshot: Snapshot, name: str) -> IdArray:
    """Return the ascending ids of the live `State.PRESENT` records of the group `name` in `snapshot`."""
    is_present = _read_column(snapshot, name, "state") == State.PRESENT
    return np.flatnonzero(is_present & _compute_live_mask(snapshot, name)).astype(np.uint32)


def count_states(snapshot: Snapshot, name: str, version: int) -> Counter[State]:
    """Return the number of live rows of `snapshot` in each state, for the group `name`.

    A record that was computed before `version` counts as pending.
    """
    counts: Counter[State] = Counter()
    if name in snapshot.manifest.groups:
        is_outdated = _is_outdated(_read_column(snapshot, name, "version"), version)
        states = _read_column(snapshot, name, "state")[_compute_live_mask(snapshot, name) & ~is_outdated]
        counts.update({state: int(np.count_nonzero(states == state)) for state in State})
    counts[State.PENDING] = snapshot.manifest.live_row_count - counts.total()
    return counts


def _is_outdated(stored_versions: NDArray[Any], version: int) -> NDArray[np.bool_]:
    """Return which of `stored_versions` are of records that were computed before `version`."""
    return (stored_versions != SUPPLIED_VERSION) & (stored_versions < version)


def _read_column(snapshot: Snapshot, name: str, column: str) -> NDArray[Any]:
    """Return `column` for all records of the group `name` in `snapshot`, tombstoned ones included."""
    return snapshot.get_group_reader(name).read_range(column, 0, snapshot.manifest.groups[name].record_count)


def _compute_live_mask(snapshot: Snapshot, name: str) -> NDArray[np.bool_]:
    """Return, by id, whether each record of the group `name` in `snapshot` has no tombstone."""
    group = snapshot.manifest.groups[name]
    tombstones = snapshot.scan_prefix(make_group_key(keyspace.RECORD_TOMBSTONES, group))
    is_live = np.ones(group.record_count, bool)
    is_live[[int.from_bytes(key[-4:]) for key, _ in tombstones]] = False
    return is_live


def create_group(
    transaction: Transaction, name: str, dtype: np.dtype[np.void], parameters: Parameters
) -> None:
    """Add the new, empty group `name` to `transaction`, with `parameters` and records of `dtype`."""
    manifest = transaction.manifest
    manifest.last_group_number += 1
    manifest.groups[name] = StoredGroup(manifest.last_group_number, dict(parameters), dtype)
    transaction.remap_files()


def drop_group(transaction: Transaction, name: str) -> None:
    """Remove the group `name` from `transaction`. Its files are deleted after the commit."""
    group = transaction.manifest.groups.pop(name)
    for prefix in (keyspace.RECORD_IDS, keyspace.RECORD_TOMBSTONES):
        transaction.delete_prefix(make_group_key(prefix, group))
    transaction.remap_files()


def append_records(transaction: Transaction, name: str, records: Records) -> list[int]:
    """Append `records` to the group `name` in `transaction`, after setting their checksums in place.

    Returns the ids of the records that they replace, which are tombstoned.
    """
    group, replaced_ids = transaction.manifest.groups[name], []
    for record_id, row in enumerate(records["row"].tolist(), group.record_count):
        replaced_ids += delete_records(transaction, name, [row])
        transaction.put(
            make_group_key(keyspace.RECORD_IDS, group, row), append_crc(record_id.to_bytes(4), row)
        )
    records["checksum"] = compute_checksums(records)
    new_segments = segments.write_records(
        transaction.directory,
        group.segments,
        group.record_count,
        records,
        transaction.manifest.generation,
        {"group": name, "parameters": group.parameters, "columns": group.dtype.names},
        f"-{group.number}",
    )
    transaction.manifest.groups[name] = replace(
        group, segments=new_segments, record_count=group.record_count + len(records)
    )
    transaction.remap_files()
    return replaced_ids


def delete_records(transaction: Transaction, name: str, rows: Iterable[int]) -> list[int]:
    """Tombstone the records that `rows` have in the group `name` of `transaction`, and return their ids."""
    group, deleted_ids = transaction.manifest.groups[name], []
    for row in rows:
        if (record_id := find_record_id(transaction, name, row)) is not None:
            transaction.delete(make_group_key(keyspace.RECORD_IDS, group, row))
            transaction.put(make_group_key(keyspace.RECORD_TOMBSTONES, group, record_id), b"")
            deleted_ids.append(record_id)
    return deleted_ids
