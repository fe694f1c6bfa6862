"""Compaction, backup, check and repair cover a column group and its index without naming them."""

import lmdb
import numpy as np
import pytest
import sample_group
from sample_group import NAME, read_values, supply_values

import imgindex
from imgindex.features.column_groups import State
from imgindex.indexes.editor import edit_index
from imgindex.search import measures
from imgindex.storage import catalog, commit_cache, groups, keyspace

pytestmark = pytest.mark.usefixtures("keys")


@pytest.fixture
def keys(index, photo_directory):
    """The keys of `index`, of which number n has the value n, except that the last two are pending."""
    with sample_group.register_group():
        index.add(photo_directory)
        sample_group.create_group(index)
        supply_values(index, dict.fromkeys(index.keys()[:3], -1))
        supply_values(index, {key: number for number, key in enumerate(index.keys()[:10])})
        yield index.keys()


def get_group(index):
    with index._store.open_snapshot() as snapshot:
        return snapshot.manifest.groups[NAME]


def change_lmdb_record(index, key, value):
    """Close `index`, set or (for None) delete the LMDB record `key`, and return the reopened index."""
    index.close()
    with lmdb.open(str(index.path)) as environment, environment.begin(write=True) as transaction:
        assert transaction.delete(key) if value is None else transaction.put(key, value)
    return imgindex.open(index.path, "r+", workers=0)


def test_values_and_row_keyed_records_follow_their_rows(index, keys, tmp_path, monkeypatch):
    monkeypatch.setitem(keyspace.ROLE_BY_PREFIX, b"\xfd", keyspace.Role.KEYED_BY_ROW)
    with edit_index(index._store) as editor:
        for key in keys:
            row = catalog.find_entry(editor.transaction, key).row
            editor.transaction.put(keyspace.make_key(b"\xfd", row) + b"suffix", key.encode())
    expected = {key: value for key, value in read_values(index).items() if key not in keys[1:4]}
    index.remove(keys[1:4])
    assert index.check().ok
    index.backup(tmp_path / "backup")
    index.compact()
    with imgindex.open(tmp_path / "backup") as backup:
        for opened in (index, backup):
            assert (read_values(opened), opened.check().problems) == (expected, [])
            assert (get_group(opened).record_count, get_group(opened).parameters) == (7, {"width": 2})
            with opened._store.open_snapshot() as snapshot:
                assert {key: bytes(value).decode() for key, value in snapshot.scan_prefix(b"\xfd")} == {
                    keyspace.make_key(b"\xfd", catalog.find_entry(snapshot, key).row) + b"suffix": key
                    for key in expected
                }


def test_compaction_reclaims_replaced_records_when_no_row_is_removed(index):
    assert get_group(index).record_count == 13
    index.compact()
    assert get_group(index).record_count == 10


def test_an_open_snapshot_keeps_its_values_when_the_group_is_replaced(index, keys):
    (old_segment,) = get_group(index).segments
    with index._store.open_snapshot() as snapshot:
        sample_group.create_group(index, width=4096)
        supply_values(index, {keys[0]: 9})
        row = catalog.find_entry(snapshot, keys[5]).row
        assert groups.find_record(snapshot, NAME, row)["values"].tolist() == [[5, 5]]
    assert [values for _, values in read_values(index).values() if values] == [[9] * 4096]
    assert index.check().ok and not (index.path / old_segment.name).exists()


def test_records_span_segments(index, keys):
    with edit_index(index._store) as editor:
        records = groups.make_records(editor.transaction.manifest.groups[NAME], [0] * 2100)
        records["values"] = np.arange(2100)[:, None]
        editor.put_records(NAME, records)
        (entry,) = catalog.get_row_entries(editor.transaction, 0)
    assert len(get_group(index).segments) == 3 and index.check().ok
    assert read_values(index)[entry.key] == (State.PRESENT, [2099, 2099])


def test_a_damaged_record_is_named_and_becomes_pending(index, keys, tmp_path):
    expected = read_values(index) | {keys[4]: (State.PENDING, None)}
    (segment,) = get_group(index).segments
    with open(index.path / segment.name, "r+b") as file:
        file.seek(segment.offsets["values"] + 8 * (3 + 4))
        file.write(b"\xff")
    for operation in (index.compact, lambda: index.backup(tmp_path / "backup"), lambda: read_values(index)):
        with pytest.raises(imgindex.DamagedError, match="checksum"):
            operation()
    report = index.check(repair=True)
    assert f"sample columns: the record of {keys[4]} fails its checksum" in report.problems
    assert (report.lost, read_values(index), index.check().ok) == ([], expected, True)


def test_a_missing_segment_loses_only_the_group(index, keys):
    (index.path / get_group(index).segments[0].name).unlink()
    assert "is missing" in index.check(repair=True).problems[0]
    assert (index.keys(), index.info().pending[NAME], index.check().ok) == (keys, 12, True)


@pytest.mark.parametrize(
    ("prefix", "number", "value"),
    [
        (keyspace.RECORD_IDS, 0, None),
        (keyspace.RECORD_IDS, 0, bytes(8)),
        (keyspace.RECORD_TOMBSTONES, 0, None),
        (keyspace.RECORD_TOMBSTONES, 5, b""),
        (sample_group.PREFIX, 0, b"wrong"),
        (b"\xfc", 0, b"undeclared"),
    ],
)
def test_repair_restores_damaged_lookup_records_without_loss(index, prefix, number, value):
    expected, key = read_values(index), groups.make_group_key(prefix, get_group(index), number)
    with change_lmdb_record(index, key, value) as damaged:
        assert damaged.check(repair=True).repaired
        assert (read_values(damaged), damaged.check().ok) == (expected, True)


def test_a_measure_is_listed_only_with_its_groups(index, keys, monkeypatch):
    measure = measures.Measure("last", "Last", "Row 11", lambda _: {11: 5.0}, (), group_names=(NAME,))
    monkeypatch.setitem(measures.MEASURES, "last", measure)
    assert measure in index.list_measures()
    assert [match.distance for match in index.query(key=keys[0], by="last")] == [5.0]
    with edit_index(index._store) as editor:
        editor.drop_group(NAME)
    assert measure not in index.list_measures() and index.check().ok


def test_the_commit_cache_is_bounded_by_bytes_and_keeps_pinned_values(index, monkeypatch):
    monkeypatch.setattr(commit_cache, "MAX_CACHED_BYTES", 1 << 20)
    with index._store.open_snapshot() as snapshot:
        pinned = snapshot.get_pinned("reader", lambda _: object())
        for number in range(100):
            snapshot.get_cached(number, lambda _: np.zeros(100))
        assert len(snapshot._cache.values) == 100
        for number in range(100, 200):
            snapshot.get_cached(number, lambda _: np.zeros(300_000, np.uint8))
        assert list(snapshot._cache.values) == [197, 198, 199]
        assert snapshot.get_pinned("reader", None) is pinned
