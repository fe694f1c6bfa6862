"""Distinct marks: what they cover, what they survive, and the format version that protects them."""

import itertools
import shutil

import lmdb
import pytest

import imgindex
from imgindex.maintenance.mark_distinct import MAX_KEYS_PER_CALL, get_content_id
from imgindex.storage import distinct_marks


@pytest.fixture
def keys(index, photo_directory):
    index.add(photo_directory)
    return index.keys()


def get_marked_pairs(index):
    """Return each pair of keys whose contents are marked distinct."""
    with index._store.open_snapshot() as snapshot:
        content_ids = {key: get_content_id(snapshot, key) for key in index.keys()}  # noqa: SIM118
        return {
            (key, other_key)
            for key, other_key in itertools.combinations(content_ids, 2)
            if distinct_marks.are_distinct(snapshot, content_ids[key], content_ids[other_key])
        }


def read_records(index_path):
    with lmdb.open(str(index_path)) as environment, environment.begin() as transaction:
        return dict(transaction.cursor())


def test_marks_cover_each_pair_and_undo_deletes_only_the_named_pairs(index, keys):
    assert index.mark_distinct(keys[:3]) == 3
    assert index.mark_distinct([keys[1], keys[0]]) == 0
    assert get_marked_pairs(index) == set(itertools.combinations(keys[:3], 2))
    assert index.mark_distinct([keys[2], keys[0], keys[5]], undo=True) == 1
    assert get_marked_pairs(index) == {(keys[0], keys[1]), (keys[1], keys[2])}
    assert index.check().ok


def test_a_mark_applies_to_identical_copies(index, photo_directory, keys):
    copy_path = str(shutil.copy(keys[0], photo_directory / "copy.png"))
    index.mark_distinct(keys[:2])
    index.add(copy_path)
    assert get_marked_pairs(index) == {(keys[0], keys[1]), (keys[1], copy_path)}
    index.mark_distinct([keys[0], copy_path])
    assert (keys[0], copy_path) in get_marked_pairs(index)


def test_marks_survive_removal_compaction_relocation_and_backup(index, photo_directory, keys, tmp_path):
    index.mark_distinct(keys[3:5])
    index.remove(keys[:4])
    index.compact()
    index.add(photo_directory)
    index.relocate(photo_directory, "/moved")
    index.backup(tmp_path / "backup")
    with imgindex.open(tmp_path / "backup") as backup:
        for opened in (index, backup):
            assert get_marked_pairs(opened) == {("/moved/03.png", "/moved/04.png")}
            assert (opened.check().ok, opened.info().format_version) == (True, 2)


@pytest.mark.parametrize("damaged_part", ["value", "key", "record"])
def test_a_damaged_mark_is_detected_and_repair_keeps_the_others(index, keys, tmp_path, damaged_part):
    index.mark_distinct(keys[:3])
    index.remove(keys[-1:])
    index.close()
    record_key, value = next(item for item in read_records(index.path).items() if item[0].startswith(b"D"))
    with lmdb.open(str(index.path)) as environment, environment.begin(write=True) as transaction:
        transaction.delete(record_key)
        if damaged_part == "value":
            transaction.put(record_key, bytes(4))
        elif damaged_part == "key":
            transaction.put(record_key[:-1] + bytes([record_key[-1] ^ 1]), value)
    with imgindex.open(index.path, "r+") as damaged:
        for operation in (
            damaged.compact,
            lambda: damaged.backup(tmp_path / "backup"),
            lambda: get_marked_pairs(damaged),
        ):
            with pytest.raises(imgindex.DamagedError, match="distinct marks"):
                operation()
        (problem,) = damaged.check(repair=True).problems
        assert problem.startswith("distinct marks: ")
        assert damaged.check().ok
        assert len(get_marked_pairs(damaged)) == (3 if damaged_part == "value" else 2)


def test_invalid_keys_store_nothing(index, keys):
    for invalid_keys in (keys[0], [keys[0], keys[0]], map(str, range(MAX_KEYS_PER_CALL + 1))):
        with pytest.raises(imgindex.UsageError, match=f"2 to {MAX_KEYS_PER_CALL} different keys"):
            index.mark_distinct(invalid_keys)
    with pytest.raises(imgindex.UnknownKeyError, match="absent"):
        index.mark_distinct([*keys[:2], "absent"])
    assert get_marked_pairs(index) == set()
