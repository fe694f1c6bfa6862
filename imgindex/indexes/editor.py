"""One commit's changes to keys and rows, and the matching updates to all derived data."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from imgindex.core.metadata import Metadata, decode_metadata
from imgindex.features.column_groups import SUPPLIED_VERSION, ColumnGroup, Parameters, State
from imgindex.features.record import Records, get_content_ids
from imgindex.storage import catalog, groups, keyspace
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.store import Store
from imgindex.storage.transactions import Transaction, append_crc


class IndexEditor:
    def __init__(self, transaction: Transaction) -> None:
        """Make all changes in `transaction`."""
        self.transaction = transaction
        self._first_new_row = transaction.manifest.row_count
        self._dereferenced_rows: set[int] = set()  # rows that lost a key
        # By group number: the record count before this commit, and the ids that it has tombstoned.
        self._first_new_ids = {
            group.number: group.record_count for group in transaction.manifest.groups.values()
        }
        self._deleted_ids: defaultdict[int, list[int]] = defaultdict(list)
        self._has_orphans = any(transaction.scan_prefix(keyspace.ORPHANED_METADATA))

    def append_records(self, records: Records) -> None:
        """Store `records`, whose content must be new to the index. Give each a key before the commit."""
        transaction = self.transaction
        for row, content_id in enumerate(get_content_ids(records["source"]), transaction.manifest.row_count):
            transaction.put(keyspace.CONTENT_IDS + content_id, append_crc(row.to_bytes(4)))
        transaction.manifest.live_row_count += len(records)
        transaction.append_records(records)

    def insert_entry(self, entry: CatalogEntry) -> None:
        """Insert `entry`, whose key must be new, and delete any orphaned metadata of that key."""
        catalog.insert_entry(self.transaction, entry)
        if self._has_orphans:
            self.transaction.delete(make_orphan_key(entry.key))

    def delete_entry(self, entry: CatalogEntry) -> None:
        """Delete `entry`. `finish` tombstones its row if no key then refers to it."""
        catalog.delete_entry(self.transaction, entry)
        self._dereferenced_rows.add(entry.row)

    def replace_rows(self, rows: list[int], records: Records) -> None:
        """Move the entries of the distinct, live `rows` to new rows with `records`, of the same content.

        Records that the user supplied move too. In the other column groups, the new rows are pending.
        """
        transaction = self.transaction
        new_row_by_old = {row: new_row for new_row, row in enumerate(rows, transaction.manifest.row_count)}
        self.append_records(records)
        for row, new_row in new_row_by_old.items():
            for entry in catalog.get_row_entries(transaction, row):
                self.delete_entry(entry)
                self.insert_entry(entry._replace(row=new_row))
        for name in list(transaction.manifest.groups):
            old_records = [groups.find_record(transaction, name, row) for row in rows]
            supplied = [
                old for old in old_records if old is not None and old["version"][0] == SUPPLIED_VERSION
            ]
            if supplied:
                moved_records = np.concatenate(supplied)
                moved_records["row"] = [new_row_by_old[row] for row in moved_records["row"].tolist()]
                self.put_records(name, moved_records)

    def create_group(self, group: ColumnGroup, parameters: Parameters) -> None:
        """Add `group` with `parameters`, replacing any stored group of that name. Every row is pending."""
        if group.name in self.transaction.manifest.groups:
            self.drop_group(group.name)
        dtype = groups.make_record_dtype(group.make_dtype(parameters))
        groups.create_group(self.transaction, group.name, dtype, parameters)

    def drop_group(self, name: str) -> None:
        """Delete the column group `name` and its secondary indexes."""
        from imgindex.indexes import secondary

        groups.drop_group(self.transaction, name)
        for index in secondary.get_indexes(name):
            self.transaction.manifest.trees.pop(index.name, None)
            for prefix in index.prefixes:
                self.transaction.delete_prefix(prefix)

    def put_records(self, name: str, records: Records) -> None:
        """Store `records`, from `groups.make_records`, in the group `name`, replacing their rows' values.

        Each row must be live or have been appended in this commit. Of several for one row, the last is kept.
        """
        if len(records):
            number = self.transaction.manifest.groups[name].number
            self._deleted_ids[number] += groups.append_records(self.transaction, name, records)

    def delete_records(self, name: str, rows: Iterable[int]) -> None:
        """Make `rows` pending in the group `name`."""
        number = self.transaction.manifest.groups[name].number
        self._deleted_ids[number] += groups.delete_records(self.transaction, name, rows)

    def get_orphaned_metadata(self, key: str) -> Metadata:
        """Return the metadata that a repair kept when it dropped the row of `key`, or an empty dict."""
        return (
            decode_metadata(bytes(self.transaction.get(make_orphan_key(key)) or b""))
            if self._has_orphans
            else {}
        )

    def finish(self, recluster: bool, rebuild: bool) -> None:
        """Tombstone the rows that have no key, and update the secondary indexes.

        With `recluster`, stale subtrees are reclustered. With `rebuild`, every index is rebuilt.
        """
        transaction = self.transaction
        deleted_rows = sorted(
            row for row in self._dereferenced_rows if not catalog.get_row_entries(transaction, row)
        )
        row_prefixes = keyspace.get_prefixes(keyspace.Role.KEYED_BY_ROW)
        for row in deleted_rows:
            content_key = (
                keyspace.CONTENT_IDS + get_content_ids(transaction.row_reader.read_value("source", row))[0]
            )
            if int.from_bytes((transaction.get(content_key) or b"")[:4]) == row:  # unless it was replaced
                transaction.delete(content_key)
            transaction.put(keyspace.make_key(keyspace.TOMBSTONES, row), b"")
            for prefix in row_prefixes:
                transaction.delete_prefix(keyspace.make_key(prefix, row))
        transaction.manifest.live_row_count -= len(deleted_rows)
        new_rows = range(self._first_new_row, transaction.manifest.row_count)
        self._update_indexes(None, new_rows, deleted_rows, recluster, rebuild)
        for name, group in transaction.manifest.groups.items():
            self.delete_records(name, deleted_rows)
            new_ids = range(self._first_new_ids.get(group.number, 0), group.record_count)
            self._update_indexes(name, new_ids, self._deleted_ids[group.number], recluster, rebuild)

    def _update_indexes(
        self, group_name: str | None, new_ids: range, deleted_ids: list[int], recluster: bool, rebuild: bool
    ) -> None:
        """Apply `new_ids` and `deleted_ids` to the indexes over `group_name`, or over the rows for None.

        `recluster` and `rebuild` are as for `finish`.
        """
        if not (new_ids or deleted_ids or rebuild):
            return
        from imgindex.indexes import secondary

        added = np.arange(new_ids.start, new_ids.stop, dtype=np.uint32)
        deleted = np.array(sorted(deleted_ids), np.uint32)
        added, removed = added[~np.isin(added, deleted)], deleted[deleted < new_ids.start]
        for index in secondary.get_indexes(group_name):
            if rebuild:
                index.rebuild(self.transaction)
            else:
                added_ids, removed_ids = (self._select_present(group_name, ids) for ids in (added, removed))
                index.update(self.transaction, secondary.RecordChanges(added_ids, removed_ids, recluster))

    def _select_present(self, group_name: str | None, ids: groups.IdArray) -> groups.IdArray:
        """Return those of `ids` that are `State.PRESENT` in `group_name`. For None, that is all of them."""
        if group_name is None:
            return ids
        return ids[self.transaction.get_group_reader(group_name).read_column("state", ids) == State.PRESENT]


def make_orphan_key(key: str) -> bytes:
    """Return the LMDB key under which a repair keeps the metadata of `key`."""
    return keyspace.ORPHANED_METADATA + catalog.make_lookup_key(key)[1:]


@contextmanager
def edit_index(
    store: Store, *, recluster: bool = True, rebuild: bool = False, from_empty: bool = False
) -> Iterator[IndexEditor]:
    """Yield an editor for `store`, and commit when the block ends normally.

    Without `recluster`, stale subtrees are left for a later commit. With `rebuild`, every secondary index
    is rebuilt. With `from_empty`, the editor starts from an empty index.
    """
    with store.open_transaction(from_empty) as transaction:
        editor = IndexEditor(transaction)
        yield editor
        editor.finish(recluster, rebuild)
