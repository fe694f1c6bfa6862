"""Damaged files give a named error, `check` names the damage, and `repair` and `backup` recover from it."""

import os
import random
import shutil
import struct
import threading

import h5py
import lmdb
import pytest
from crash_trial import add_seeded_images, make_seeded_image
from fastapi.testclient import TestClient
from fault_injection import mount_tmpfs

import imgindex
from imgindex import DamagedError
from imgindex.indexes import descriptor_tables
from imgindex.storage import catalog, keyspace
from imgindex.web import create_app

IMAGE_COUNT = 40
CONTENTS = {f"key {seed:02}": seed for seed in range(IMAGE_COUNT)}
SEGMENT = "segment-0000-00000000.h5"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with imgindex.open(tmp_path_factory.mktemp("original"), "a", workers=0, leaf_size=4) as index:
        add_seeded_images(index, CONTENTS)
        return index.path, run_queries(index)


@pytest.fixture
def index_directory(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "index")


@pytest.fixture
def expected(original):
    return original[1]


def run_queries(index):
    return [
        index.query(make_seeded_image(seed), 5, by)
        for seed in (7, 999)
        for by in ("auto", "layout", "regions")
    ]


def open_writable(index_directory):
    return imgindex.open(index_directory, "r+", workers=0)


def flip_bit(path, offset, bit=0):
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1 << bit]), offset)


def get_row_offset(path, field, row):
    with h5py.File(path) as file:
        return file[field].id.get_offset() + row * file[field][0].nbytes


def write_repacked_copy(path):
    """Return a copy of `path` with the same datasets at other offsets, as h5repack writes."""
    with h5py.File(path) as old, h5py.File(path.with_name("repacked"), "w") as new:
        for name in reversed(list(old)):
            old.copy(name, new)
    return path.with_name("repacked")


def zero_last_rows(path):
    """Simulate copying the segment at `path` before an add, and data.mdb after it."""
    start, stop = (get_row_offset(path, "pyramid/5", row) for row in (IMAGE_COUNT - 5, IMAGE_COUNT))
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes(stop - start), start)


# Each function that damages a segment, with the number of images lost.
SEGMENT_DAMAGE = {
    "emptied": (lambda path: os.truncate(path, 0), IMAGE_COUNT),
    "halved": (lambda path: os.truncate(path, path.stat().st_size // 2), IMAGE_COUNT),
    "cut among the rows": (lambda path: os.truncate(path, get_row_offset(path, "checksum", 30)), 10),
    "a byte short": (lambda path: os.truncate(path, path.stat().st_size - 1), 0),
    "missing": (os.unlink, IMAGE_COUNT),
    "replaced by a repacked file": (lambda path: write_repacked_copy(path).replace(path), 0),
    "overwritten by a repacked file": (
        lambda path: path.write_bytes(write_repacked_copy(path).read_bytes()),
        0,
    ),
    "flipped in its header": (lambda path: flip_bit(path, 3), 0),
    "copied too early": (zero_last_rows, 5),
}


def assert_repairs(index, lost_count, expected):
    check_report = index.check()
    assert not check_report.ok and len(check_report.lost) == lost_count
    report = index.check(repair=True)
    assert report.repaired and report.lost == check_report.lost and index.check().ok
    assert sorted(index.keys() + report.lost) == list(CONTENTS)
    index.add_images((key, make_seeded_image(CONTENTS[key])) for key in report.lost)
    assert {entry.key: entry.metadata["seed"] for entry in index.list()} == CONTENTS
    assert run_queries(index) == expected


@pytest.mark.parametrize("case", SEGMENT_DAMAGE)
def test_a_damaged_segment_is_named_and_repaired(index_directory, expected, case):
    damage, lost_count = SEGMENT_DAMAGE[case]
    damage(index_directory / SEGMENT)
    with open_writable(index_directory) as index:
        for call in (
            run_queries,
            len,
            imgindex.Index.compact,
            lambda index: add_seeded_images(index, {"new": 100}),
        ):
            with pytest.raises(DamagedError, match=f"{SEGMENT}.*--repair"):
                call(index)
        assert SEGMENT in index.check().problems[0]
        assert_repairs(index, lost_count, expected)


@pytest.mark.parametrize("case", [case for case in SEGMENT_DAMAGE if case != "copied too early"])
def test_a_segment_damaged_while_open_gives_an_error_or_the_right_matches(index_directory, expected, case):
    damage, lost_count = SEGMENT_DAMAGE[case]
    with open_writable(index_directory) as index:
        assert run_queries(index) == expected
        damage(index_directory / SEGMENT)
        assert try_queries(index) in (expected, DamagedError)
        assert SEGMENT in index.check().problems[0]
        assert_repairs(index, lost_count, expected)


def try_queries(index):
    try:
        return run_queries(index)
    except DamagedError:
        return DamagedError


@pytest.mark.parametrize("case", ["missing", "replaced by a repacked file"])
def test_nothing_is_written_to_a_segment_that_was_replaced_while_open(index_directory, case):
    with open_writable(index_directory) as index:
        run_queries(index)
        SEGMENT_DAMAGE[case][0](index_directory / SEGMENT)
        with pytest.raises(DamagedError, match=SEGMENT):
            add_seeded_images(index, {"new": 100})


def test_a_segment_restored_while_open_shows_new_rows(index_directory):
    with open_writable(index_directory) as index, imgindex.open(index_directory) as reader:
        run_queries(index), run_queries(reader)
        os.replace(
            shutil.copy(index_directory / SEGMENT, index_directory / "restored"), index_directory / SEGMENT
        )
        add_seeded_images(index, {"new": 100})
        assert reader.query(key="new") == index.query(make_seeded_image(100), 11)[1:]
        assert index.check().ok


@pytest.mark.parametrize("field", ["pyramid/0", "pyramid/5", "mixture", "appearance", "detail", "source"])
def test_a_flipped_bit_loses_only_its_row_and_is_never_copied(index_directory, expected, tmp_path, field):
    flip_bit(index_directory / SEGMENT, get_row_offset(index_directory / SEGMENT, field, 7))
    with open_writable(index_directory) as index:
        index.update_metadata("key 07", {})
        index.remove(["key 39"])
        for call in (
            lambda: index.query(key="key 07"),
            index.compact,
            lambda: index.backup(tmp_path / "copy"),
        ):
            with pytest.raises(DamagedError, match="checksum"):
                call()
        assert os.listdir(tmp_path) == ["index"]
        add_seeded_images(index, {"key 39": 39})
        assert index.check().lost == ["key 07"]
        assert_repairs(index, 1, expected)


@pytest.mark.parametrize("field", ["pyramid/5", "appearance", "detail"])
@pytest.mark.parametrize("by", ["auto", "copy", "regions"])
def test_a_query_never_returns_a_damaged_row(index_directory, field, by):
    with imgindex.open(index_directory, workers=0) as index:
        signature = index.signature("key 07")
        unaffected = index.query(key="key 08", k=1, by=by, where={"seed": 9})
    flip_bit(index_directory / SEGMENT, get_row_offset(index_directory / SEGMENT, field, 7))
    with imgindex.open(index_directory, workers=0) as index:
        with pytest.raises(DamagedError, match=r"row 7 .* checksum.*--repair"):
            index.query(signature, by=by)
        with pytest.raises(DamagedError, match="row 7 "):
            list(index.query_many([signature], by=by))
        assert index.query(key="key 08", k=1, by=by, where={"seed": 9}) == unaffected


def test_a_damaged_match_fails_the_command_and_the_http_request(run_cli, index, photo_directory):
    index.add(photo_directory)
    segment = index.path / SEGMENT
    flip_bit(segment, get_row_offset(segment, "appearance", 3))
    result = run_cli(
        "query", photo_directory / "00.png", photo_directory / "01.png", "-k", 12, "--workers", 0
    )
    assert (result.status, result.stdout) == (1, "") and "row 3 " in result.stderr
    client = TestClient(create_app(index, public=True), base_url="http://localhost")
    response = client.post("/api/matches?k=12", content=(photo_directory / "00.png").read_bytes())
    assert response.status_code == 500 and "row 3 " in response.json()["detail"]


def test_the_command_lists_the_lost_files_and_an_add_restores_them(run_cli, photo_directory, tmp_path):
    run_cli("add", photo_directory, "--workers", 0, "--meta", "album=1")
    segment = tmp_path / "index" / SEGMENT
    flip_bit(segment, get_row_offset(segment, "mixture", 3))
    assert run_cli("check").status == 1
    repaired = run_cli("check", "--repair")
    assert (repaired.status, repaired.stdout) == (0, f"{photo_directory / '03.png'}\n")
    run_cli("remove", photo_directory / "00.png"), run_cli("compact"), run_cli("backup", tmp_path / "copy")
    assert run_cli("add", photo_directory / "03.png", "--json", "-i", tmp_path / "copy").json[0]["added"] == 1
    assert len(run_cli("list", "--where", "album=1", "-i", tmp_path / "copy").stdout.splitlines()) == 11


def rewrite_record(index_directory, prefix, change):
    """Apply `change` to the eighth record with `prefix`, or the last if fewer. None deletes it."""
    with (
        lmdb.open(str(index_directory), lib_version=0, map_size=1 << 30) as environment,
        environment.begin(write=True) as transaction,
    ):
        key, value = [item for item in transaction.cursor() if item[0].startswith(prefix)][:8][-1]
        transaction.delete(key) if change is None else transaction.put(key, change(value))


def corrupt_byte(value, offset=3):
    return value[:offset] + bytes([value[offset] ^ 0x41]) + value[offset + 1 :] if value else b"?"


@pytest.mark.parametrize("change", [corrupt_byte, None], ids=["flipped", "deleted"])
@pytest.mark.parametrize(
    "case", ["KEYS", "CONTENT_IDS", "FIELD_INDEX", "LAYOUT_NODES", "APPEARANCE_NODES", "MERGES", "MODELS"]
)
def test_a_damaged_derived_record_is_rebuilt_with_no_loss(index_directory, expected, case, change):
    rewrite_record(index_directory, getattr(keyspace, case), change)
    with open_writable(index_directory) as index:
        if change or case == "CONTENT_IDS":
            assert try_queries(index) in (expected, DamagedError)
        assert_repairs(index, 0, expected)


@pytest.mark.parametrize("change", [corrupt_byte, None], ids=["flipped", "deleted"])
def test_a_damaged_entry_is_reported_under_its_true_key(index_directory, change):
    rewrite_record(index_directory, keyspace.ENTRIES, change)
    with open_writable(index_directory) as index:
        with pytest.raises(DamagedError):
            index.query(key="key 07")
        assert index.check().lost == index.check(repair=True).lost == ["key 07"]
        assert index.keys() == [key for key in CONTENTS if key != "key 07"] and index.check().ok


@pytest.mark.parametrize("offset", [2, 4, 7, 8, "truncated", "missing"])
def test_a_damaged_copy_table_is_an_error_and_is_rebuilt(index_directory, expected, monkeypatch, offset):
    monkeypatch.setattr(descriptor_tables, "TABLE_ROW_COUNTS", (32,))
    with open_writable(index_directory) as index:
        index.check(repair=True)  # which builds the table
    (table,) = index_directory.glob("table-*")
    if offset == "missing":
        table.unlink()
    else:
        table.write_bytes(b"" if offset == "truncated" else corrupt_byte(table.read_bytes(), offset))
    with open_writable(index_directory) as index:
        assert try_queries(index) is DamagedError
        assert_repairs(index, 0, expected)


def test_a_copy_table_truncated_while_open_is_an_error(index_directory, expected, monkeypatch):
    monkeypatch.setattr(descriptor_tables, "TABLE_ROW_COUNTS", (32,))
    with open_writable(index_directory) as index:
        index.check(repair=True)
        assert try_queries(index) == expected
        os.truncate(next(index_directory.glob("table-*")), 0)
        assert try_queries(index) is DamagedError


def test_a_lookup_record_that_points_to_another_entry_is_an_error(index_directory):
    rewrite_record(
        index_directory, catalog.make_lookup_key("key 07"), lambda slot: (8).to_bytes(4) + slot[4:]
    )
    with open_writable(index_directory) as index, pytest.raises(DamagedError):
        index.remove(["key 07"])


DATA_DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut in its header": lambda path: os.truncate(path, 5000),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": os.unlink,
    "overwritten": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "flipped in its first commit number": lambda path: flip_bit(path, 146),
    "flipped in its second commit number": lambda path: flip_bit(path, os.sysconf("SC_PAGESIZE") + 146),
}


@pytest.mark.parametrize("case", DATA_DAMAGE)
@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_damaged_catalog_file_is_named_and_nothing_is_deleted(index_directory, case, mode):
    DATA_DAMAGE[case](index_directory / "data.mdb")
    with pytest.raises(DamagedError, match=r"data\.mdb.*backup"):
        imgindex.open(index_directory, mode)
    assert (index_directory / SEGMENT).exists()


@pytest.mark.parametrize("case", DATA_DAMAGE)
def test_a_catalog_file_damaged_while_open_refuses_writes(index_directory, expected, case):
    with open_writable(index_directory) as index:
        run_queries(index)
        DATA_DAMAGE[case](index_directory / "data.mdb")
        assert try_queries(index) in (expected, DamagedError)
        for call in (lambda: index.remove(["key 00"]), index.check):
            with pytest.raises(DamagedError, match=r"data\.mdb"):
                call()


def test_flipped_bits_in_the_catalog_file_never_give_wrong_matches(index_directory, expected):
    path, rng, detected_count = index_directory / "data.mdb", random.Random(0), 0
    content, size = path.read_bytes(), os.sysconf("SC_PAGESIZE")
    leaves = [
        n for n in range(len(content) // size) if struct.unpack_from("Q2xH", content, n * size) == (n, 2)
    ]
    for _ in range(40):
        offset = rng.choice(leaves) * size + rng.choice([rng.randrange(64), size - rng.randrange(1, 999)])
        flip_bit(path, offset, bit := rng.randrange(8))
        try:
            with imgindex.open(index_directory) as index:
                assert try_queries(index) in (expected, DamagedError)
                detected_count += not index.check().ok
        except DamagedError:
            detected_count += 1
        flip_bit(path, offset, bit)
    assert detected_count > 10


def test_a_newer_format_is_refused(index_directory):
    rewrite_record(index_directory, keyspace.VERSION, lambda _: b"99")
    with pytest.raises(imgindex.FormatError, match="version 99"):
        imgindex.open(index_directory)


def test_a_handle_on_a_deleted_index_cannot_corrupt_its_replacement(index_directory):
    with open_writable(index_directory) as stale:
        stale.remove(["key 00"])
        stale.compact()
        shutil.rmtree(index_directory)
        with imgindex.open(index_directory, "a", workers=0) as replacement:
            add_seeded_images(replacement, {"new": 100})
            with pytest.raises(DamagedError, match="open the index again"):
                add_seeded_images(stale, {"other": 101})
            assert replacement.check().ok and replacement.keys() == ["new"]


def test_a_backup_holds_one_commit_though_others_write_and_compact(index_directory, expected, tmp_path):
    def remove_compact_and_add():
        index.remove(list(CONTENTS)[:20])
        index.compact()
        add_seeded_images(index, {"new": 100})

    def write_during_copy(progress):
        if progress.stage == "copying":
            (writer := threading.Thread(target=remove_compact_and_add)).start()
            writer.join()

    with open_writable(index_directory) as index:
        index.backup(tmp_path / "copy", progress=write_during_copy)
        assert len(index) == 21
    with imgindex.open(tmp_path / "copy") as copy:
        assert copy.check().ok and run_queries(copy) == expected and copy.settings == index.settings


def test_a_backup_overwrites_nothing(index_directory, photo_directory):
    with imgindex.open(index_directory) as index:
        for target in (
            photo_directory,
            photo_directory / "00.png",
            index_directory,
            index_directory / "inside",
        ):
            with pytest.raises(imgindex.RefusedError):
                index.backup(target)
    assert len(os.listdir(photo_directory)) == 12


def test_a_backup_that_does_not_fit_leaves_nothing(index_directory, tmp_path):
    with mount_tmpfs(tmp_path / "disk", 400 << 10) as is_mounted, imgindex.open(index_directory) as index:
        if not is_mounted:
            pytest.skip("system limit: mounting a file system is not allowed here")
        with pytest.raises(imgindex.StorageError, match="full"):
            index.backup(tmp_path / "disk" / "copy")
        with pytest.raises(imgindex.RefusedError, match="inside it"):
            index.backup(tmp_path / "disk")
        assert os.listdir(tmp_path / "disk") == []
