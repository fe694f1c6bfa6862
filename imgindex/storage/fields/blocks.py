"""Storing the field index: immutable blocks of columns, and a log of the rows that have changed since.

A small commit only logs its rows, and filters evaluate logged rows on their entries. When the log is full,
the blocks with the most logged rows are rebuilt. Every block and logged row has a random version, by which a
cached result finds what has changed.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from imgindex.core.metadata import encode_key
from imgindex.storage import catalog, keyspace
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.fields import names
from imgindex.storage.fields.columns import Column, Positions, pack_arrays, pack_column
from imgindex.storage.fields.names import Field
from imgindex.storage.transactions import Snapshot, Transaction, append_crc

BLOCK_ROWS = 4096  # a rebuild takes tens of milliseconds, and a million rows are scanned in 245 steps
# The log's capacity grows with the index, so that scattered updates rarely rebuild a block.
MIN_LOG_CAPACITY, LOG_ROWS_PER_BLOCK = 256, 4


class FieldIndexState(NamedTuple):
    version_by_block: dict[int, int]  # a block that was never built is absent, and all its rows are logged
    version_by_row: dict[int, int]  # the log


def read_state(snapshot: Snapshot) -> FieldIndexState | None:
    """Return the state of the field index in `snapshot`, or None if it has no field index."""
    value = snapshot.get(keyspace.FIELD_INDEX)
    if value is None:
        return None
    state = FieldIndexState(*msgpack.unpackb(snapshot.strip_crc(value), strict_map_key=False))
    if isinstance(snapshot, Transaction):
        state.version_by_row.update(dict.fromkeys(snapshot.changed_rows, _make_version()))
    return state


def count_blocks(snapshot: Snapshot) -> int:
    """Return the number of blocks that cover the rows of `snapshot`."""
    return -(-snapshot.manifest.row_count // BLOCK_ROWS)


def get_block_rows(snapshot: Snapshot, block_number: int) -> range:
    """Return the rows of `snapshot` in the block `block_number`."""
    return range(snapshot.manifest.row_count)[block_number * BLOCK_ROWS : (block_number + 1) * BLOCK_ROWS]


def _make_block_key(block_number: int, field: Field | None = None) -> bytes:
    """Return the LMDB key of the column `field` in block `block_number` or, for None, of the block's rows."""
    key = keyspace.make_key(keyspace.FIELD_INDEX, block_number)
    return key + hashlib.blake2b(encode_key("".join(field)), digest_size=16).digest() if field else key


class Block:
    """One stored block. `rows` has the row of the entry at each position."""

    def __init__(self, snapshot: Snapshot, block_number: int, logged_rows: Container[int]) -> None:
        """Read the block `block_number` of `snapshot`. What it holds for `logged_rows` is outdated."""
        self.snapshot, self._number, self._logged_rows = snapshot, block_number, logged_rows
        content = snapshot.strip_crc(snapshot.get_required(_make_block_key(block_number)), block_number)
        self.rows = np.frombuffer(content, "<u4")

    def read_column(self, field: Field) -> Column | None:
        """Return the column of `field`, or None if no entry of the block has that field."""

        def read_values(positions: Positions) -> Iterator[Any]:
            """Yield the values of `field` at those of `positions` whose rows are not logged."""
            for position in positions:
                if (row := int(self.rows[position])) not in self._logged_rows:
                    entries = catalog.get_row_entries(self.snapshot, row)
                    yield field.get_value(self.snapshot, entries[position - self.rows.searchsorted(row)])

        value = self.snapshot.get(_make_block_key(self._number, field))
        return None if value is None else Column(self.snapshot.strip_crc(value, self._number), read_values)

    def find_position(self, entry: CatalogEntry) -> int | None:
        """Return the position of `entry`, or None if its row is logged or in another block."""
        if entry.row // BLOCK_ROWS != self._number or entry.row in self._logged_rows:
            return None
        return int(self.rows.searchsorted(entry.row)) + catalog.get_row_entries(
            self.snapshot, entry.row
        ).index(entry)


def update_field_index(transaction: Transaction) -> None:
    """Apply the `changed_rows` of `transaction` to the field index, or build it if there is none."""
    state = read_state(transaction)
    if state is None:
        transaction.delete_prefix(keyspace.METADATA_HASHES)
        state, stale_blocks = FieldIndexState({}, {}), set(range(count_blocks(transaction)))
    elif not transaction.changed_rows:
        return
    else:
        stale_blocks = _choose_stale_blocks(transaction, state)
    for block_number in sorted(stale_blocks):
        transaction.delete_prefix(_make_block_key(block_number))
        for key, value in _build_block(transaction, block_number).items():
            transaction.put(key, value)
        state.version_by_block[block_number] = _make_version()
    log = {
        row: version for row, version in state.version_by_row.items() if row // BLOCK_ROWS not in stale_blocks
    }
    transaction.put(keyspace.FIELD_INDEX, append_crc(msgpack.packb([state.version_by_block, log])))


def _make_version() -> int:
    """Return a random version. A counter could repeat in two copies of an index that then diverge."""
    return int.from_bytes(os.urandom(7))


def _choose_stale_blocks(snapshot: Snapshot, state: FieldIndexState) -> set[int]:
    """Return the fewest blocks of `snapshot` whose rebuild brings the log of `state` within its capacity."""
    excess_count = len(state.version_by_row) - max(
        MIN_LOG_CAPACITY, LOG_ROWS_PER_BLOCK * count_blocks(snapshot)
    )
    stale_blocks = set()
    if excess_count > 0:
        for block_number, row_count in Counter(
            row // BLOCK_ROWS for row in state.version_by_row
        ).most_common():
            if excess_count > 0:
                stale_blocks.add(block_number)
                excess_count -= row_count
    return stale_blocks


def _build_block(snapshot: Snapshot, block_number: int) -> dict[bytes, bytes]:
    """Return the LMDB records of the block `block_number`, computed from the entries of `snapshot`."""
    block_rows = get_block_rows(snapshot, block_number)
    entry_rows, keys, metadata, file_metadata = catalog.read_entry_fields(snapshot, block_rows)
    rows = np.array(entry_rows, "<u4")
    content_by_field: dict[Field | None, bytes] = {None: rows.tobytes()}
    for namespace, mappings in (
        (names.METADATA, metadata),
        (names.FILE_METADATA, [fields or {} for fields in file_metadata]),
    ):
        positions_by_name = defaultdict(list)
        for position, mapping in enumerate(mappings):
            for name in mapping:
                positions_by_name[name].append(position)
        for name, positions in positions_by_name.items():
            values = [mappings[position][name] for position in positions]
            content_by_field[Field(namespace, name)] = pack_column(positions, values)
    content_by_field[names.DIRECTORY_FIELD] = pack_column(
        range(len(keys)), map(names.get_key_directory, keys)
    )
    if pending_positions := [position for position, fields in enumerate(file_metadata) if fields is None]:
        content_by_field[names.PENDING_FIELD] = pack_arrays([], [], {b"jtrue": pending_positions})
    sources = snapshot.row_reader.read_range("source", block_rows.start, block_rows.stop)
    for name in names.SOURCE_FIELD_NAMES:
        numbers = sources[name][rows - block_rows.start]
        if len(nonzero := np.flatnonzero(numbers)):  # 0 means absent
            content_by_field[Field(names.FILE_METADATA, name)] = pack_arrays(numbers[nonzero], nonzero, {})
    return {
        _make_block_key(block_number, field): append_crc(content, block_number)
        for field, content in content_by_field.items()
    }


def find_problems(snapshot: Snapshot) -> Iterator[str]:
    """Yield a message for each block of the field index that differs from the entries of `snapshot`."""
    state = read_state(snapshot)
    if state is None:
        if snapshot.manifest.format_version > 1 and snapshot.manifest.row_count:
            yield "its state record is missing"
        return
    for block_number in range(count_blocks(snapshot)):
        stored = {key: bytes(value) for key, value in snapshot.scan_prefix(_make_block_key(block_number))}
        expected = _build_block(snapshot, block_number)
        if bool(stored) != (block_number in state.version_by_block) or (
            stored != expected
            and _list_cells(snapshot, block_number, stored, state)
            != _list_cells(snapshot, block_number, expected, state)
        ):
            yield f"block {block_number} differs from its entries"


def _list_cells(
    snapshot: Snapshot, block_number: int, records: dict[bytes, bytes], state: FieldIndexState
) -> set[tuple[Any, ...]]:
    """Return (record key, row, index within the row, value) for each value in `records`.

    They are those of block `block_number` in `snapshot`. The rows that `state` has logged are omitted.
    """
    contents = {key: snapshot.strip_crc(memoryview(value), block_number) for key, value in records.items()}
    rows = np.frombuffer(contents.pop(_make_block_key(block_number), b""), "<u4")
    addresses = list(
        zip(rows.tolist(), (np.arange(len(rows)) - rows.searchsorted(rows)).tolist(), strict=True)
    )
    return {
        (key, *addresses[position], value)
        for key, content in contents.items()
        for position, value in Column(content, iter).list_items()
        if addresses[position][0] not in state.version_by_row
    }
