"""Plans, builds and loads the stored descriptor tables.

Tables are immutable. Their sizes follow the base-8 digits of the row count, so an add builds only small ones,
occasionally merging eight into one, and a query searches a few dozen at most.
"""

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError
from imgindex.features.copies import descriptor_table
from imgindex.storage.rows import REPAIR_HINT, MappedFile
from imgindex.storage.transactions import Snapshot, Transaction

TABLE_ROW_COUNTS = (262144, 32768, 4096, 512)


def plan_table_ranges(row_count: int) -> list[range]:
    """Return the row range of each table for `row_count` rows.

    A remainder below the smallest size has none.
    """
    row_ranges, start = [], 0
    for size in TABLE_ROW_COUNTS:
        while start + size <= row_count:
            row_ranges.append(range(start, start + size))
            start += size
    return row_ranges


def build_table_for_rows(snapshot: Snapshot, row_range: range) -> bytes:
    """Return the serialized descriptor table of the rows of `snapshot` in `row_range`."""
    return descriptor_table.build_table(
        snapshot.row_reader.read_range("anchors", row_range.start, row_range.stop)["words"], row_range.start
    )


def update_tables(transaction: Transaction) -> None:
    """Write the tables that the row count of `transaction` requires, reusing existing ones."""
    table_by_range = {entry.row_range: entry for entry in transaction.manifest.tables}
    transaction.manifest.tables = [
        table_by_range.get(row_range)
        or transaction.write_table(row_range, build_table_for_rows(transaction, row_range))
        for row_range in plan_table_ranges(transaction.manifest.row_count)
    ]


def load_tables(snapshot: Snapshot) -> list[NDArray[np.uint8]]:
    """Return tables that cover every row of `snapshot`, cached per commit.

    Raises `DamagedError` if a file's size or header is invalid.
    """
    for file in snapshot.row_reader.tables:
        file.verify_size()
    return snapshot.get_pinned("copy tables", _build_table_list)


def _build_table_list(snapshot: Snapshot) -> list[NDArray[np.uint8]]:
    """Return the mapped tables of `snapshot`, and one built in memory for the remaining rows."""
    stored_tables = snapshot.manifest.tables
    remaining_rows = range(
        stored_tables[-1].row_range.stop if stored_tables else 0, snapshot.manifest.row_count
    )
    tables = [
        _get_verified_table(file, entry.first_row)
        for file, entry in zip(snapshot.row_reader.tables, stored_tables, strict=True)
    ]
    return [*tables, np.frombuffer(build_table_for_rows(snapshot, remaining_rows), np.uint8)]


def _get_verified_table(file: MappedFile, first_row: int) -> NDArray[np.uint8]:
    """Return the bytes of `file`, or raise `DamagedError` unless its header is valid for `first_row`."""
    content = np.frombuffer(file.mapping, np.uint8)
    if not descriptor_table.has_valid_header(content, first_row):
        raise DamagedError(f"{file.path} is damaged: {REPAIR_HINT}")
    return content
