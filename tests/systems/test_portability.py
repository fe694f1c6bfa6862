"""Behavior that is the same on every system, but has a different implementation on each."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic_images import make_test_image

import imgindex
from imgindex.storage import environments

FOREIGN_PREFIXES = (
    ["/mnt/photos", "/"] if sys.platform == "win32" else [r"D:\Photos", "D:\\", r"\\localhost\a"]
)


@pytest.mark.parametrize("prefix", FOREIGN_PREFIXES)
def test_relocate_converts_paths_to_and_from_another_system(index, photo_directory, run_cli, prefix):
    (photo_directory / "trip").mkdir()
    (photo_directory / "00.png").rename(photo_directory / "trip" / "00.png")
    index.add(photo_directory, exclude=[str(photo_directory / "01.png")])
    native_keys, separator = index.keys(), "/" if sys.platform == "win32" else "\\"
    index.relocate(photo_directory, prefix)
    assert index.keys(under=prefix)[-1] == separator.join([prefix.rstrip(separator), "trip", "00.png"])
    assert run_cli("prune").status == 1 and len(index) == 11
    index.relocate(prefix, photo_directory)
    assert index.keys() == native_keys and index.add().unchanged == len(index) == 11


def test_compaction_succeeds_while_a_reader_holds_the_old_files(index, photo_directory):
    index.add(photo_directory)
    index.remove([photo_directory / "00.png"])
    with index._store.open_snapshot() as snapshot:
        expected_record = snapshot.row_reader.read_record(5)
        index.compact()
        assert snapshot.row_reader.read_record(5).tobytes() == expected_record.tobytes()
        assert index.query(photo_directory / "05.png")[0].relation == "identical" and index.info().bytes > 0
    del snapshot
    index.remove([photo_directory / "01.png"])
    assert [path.name[:12] for path in index.path.glob("segment-*")] == ["segment-0001"] and index.check().ok


def test_a_reader_follows_a_writer_past_its_map_and_the_closed_file_is_small(tmp_path):
    script = """if True:
        import sys, imgindex
        from imgindex.storage import environments
        environments.MAP_HEADROOM_BYTES = 1 << 20
        store = imgindex.open(sys.argv[1], "r+")._store
        for number in range(40):
            with store.open_transaction() as transaction:
                transaction.put(b"\\xff%d" % number, bytes([number]) * 500_000)
    """
    imgindex.open(tmp_path, "a").close()
    with imgindex.open(tmp_path) as index, index._store.open_snapshot() as old_snapshot:
        subprocess.run([sys.executable, "-c", script, tmp_path], check=True, stdin=subprocess.DEVNULL)
        with index._store.open_snapshot() as snapshot:
            assert snapshot.get(b"\xff39") == bytes([39]) * 500_000
        assert old_snapshot.count_records(b"") < 10
    assert 20_000_000 < (tmp_path / environments.DATA_FILE).stat().st_size < 21_000_000


def test_a_truncated_data_file_is_reported_unchanged_and_can_be_repaired(index, photo_directory, run_cli):
    index.add(photo_directory)
    index.close()
    data_path = index.path / environments.DATA_FILE
    os.truncate(data_path, size := data_path.stat().st_size // 2)
    assert "truncated" in run_cli("add").stderr and data_path.stat().st_size == size
    run_cli("check", "--repair")
    assert run_cli("add", photo_directory).status == run_cli("check").status == 0


def test_paths_longer_than_260_characters_work(tmp_path):
    directory = tmp_path.joinpath(*["long \u00e9\u65e5 " + "x" * 60] * 4)
    directory.mkdir(parents=True)
    make_test_image(0).save(directory / "a.png")
    with imgindex.open(directory / "index", "a", workers=0) as index:
        index.add(directory)
        assert index.query(directory / "a.png")[0].key == str(directory / "a.png")


def test_a_read_only_duplicate_moves_to_a_directory_under_its_full_path(index, photo_directory, tmp_path):
    duplicate = Path(shutil.copy(photo_directory / "00.png", photo_directory / "00 copy.png"))
    duplicate.chmod(0o444)
    index.add(photo_directory)
    [moved] = index.trash_duplicates(to=tmp_path / "trash").moved
    assert Path(moved.destination) == tmp_path / "trash" / str(duplicate).replace(":", "").lstrip("/")
    assert Path(moved.destination).exists() and not duplicate.exists()
