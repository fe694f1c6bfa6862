"""A column group and a secondary index over it, which the tests and crash trials register."""

from contextlib import contextmanager

import numpy as np

from imgindex.core.errors import ImageError
from imgindex.features.column_groups import COLUMN_GROUPS, ColumnGroup, State
from imgindex.indexes.editor import edit_index
from imgindex.indexes.secondary import SECONDARY_INDEXES
from imgindex.storage import catalog, groups, keyspace

NAME = "sample"
PREFIX = b"\xfe"


def get_expected_value(width, height, column_width=2):
    """Return the (state, values) that the group computes for an image of `width` x `height`."""
    state = {0: State.FAILED, 1: State.ABSENT}.get(width % 7, State.PRESENT)
    return state, ([width, height] * column_width)[:column_width] if state == State.PRESENT else None


def compute_columns(image, parameters):
    state, values = get_expected_value(image.decoded.width, image.decoded.height, parameters["width"])
    if state == State.FAILED:
        raise ImageError("the width is a multiple of 7")
    return values and {"values": values}


def make_dtype(parameters):
    return np.dtype([("values", "<i4", (parameters["width"],))])


GROUP = ColumnGroup(NAME, 1, make_dtype, compute_columns)


class SampleIndex:
    """Stores the row of each present record, by record id."""

    name, group_name, prefixes = NAME, NAME, (PREFIX,)

    def update(self, transaction, changes):
        for record_id in changes.removed_ids.tolist():
            transaction.get_required(keyspace.make_key(PREFIX, record_id))
            transaction.delete(keyspace.make_key(PREFIX, record_id))
        for key, value in self.make_items(transaction, changes.added_ids):
            transaction.put(key, value)

    def rebuild(self, transaction):
        transaction.delete_prefix(PREFIX)
        for key, value in self.make_items(transaction, groups.get_present_ids(transaction, NAME)):
            transaction.put(key, value)

    def find_problems(self, snapshot):
        items = [(key, bytes(value)) for key, value in snapshot.scan_prefix(PREFIX)]
        if items != self.make_items(snapshot, groups.get_present_ids(snapshot, NAME)):
            yield "it differs from the records"

    def make_items(self, snapshot, record_ids):
        rows = snapshot.get_group_reader(NAME).read_column("row", record_ids).tolist()
        return [
            (keyspace.make_key(PREFIX, record_id), row.to_bytes(4))
            for record_id, row in zip(record_ids.tolist(), rows, strict=True)
        ]


@contextmanager
def register_group(group=GROUP):
    """Add `group`, `SampleIndex` and its prefix to the package's tables for the duration of the block."""
    COLUMN_GROUPS.append(group)
    SECONDARY_INDEXES.append(SampleIndex())
    keyspace.ROLE_BY_PREFIX[PREFIX] = keyspace.Role.DERIVED
    try:
        yield
    finally:
        del COLUMN_GROUPS[-1], SECONDARY_INDEXES[-1], keyspace.ROLE_BY_PREFIX[PREFIX]


def create_group(index, width=2):
    """Give `index` an empty group with `width` values in each record."""
    with edit_index(index._store) as editor:
        editor.create_group(GROUP, {"width": width})


def supply_values(index, value_by_key):
    """Store, in one commit, a user's record filled with each value of `value_by_key`."""
    with edit_index(index._store) as editor:
        rows = [catalog.find_entry(editor.transaction, key).row for key in value_by_key]
        records = groups.make_records(editor.transaction.manifest.groups[NAME], rows)
        records["values"] = np.array(list(value_by_key.values()))[:, None]
        editor.put_records(NAME, records)


def read_values(index):
    """Return the (state, values) of each key of `index`. The values are None unless they are present."""
    value_by_key = {}
    with index._store.open_snapshot() as snapshot:
        for key in index.keys():  # noqa: SIM118
            record = groups.find_record(snapshot, NAME, catalog.find_entry(snapshot, key).row)
            state = State.PENDING if record is None else State(record["state"][0])
            value_by_key[key] = state, record["values"][0].tolist() if state == State.PRESENT else None
    return value_by_key
