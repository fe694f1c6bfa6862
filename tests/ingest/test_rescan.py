"""`add` with no paths, and `label_field`."""

import shutil
from pathlib import Path

import pytest
from synthetic_images import make_test_image

import imgindex
from imgindex.storage import keyspace


@pytest.fixture
def root(tmp_path):
    save_images(tmp_path / "root", "cat/0.png", "dog/1.png")
    return tmp_path / "root"


def save_images(directory, *names):
    for name in names:
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_test_image(int(path.stem)).save(path)


def get_metadata_by_name(index):
    return {Path(entry.key).name: entry.metadata for entry in index.list()}


def test_a_rescan_uses_each_directorys_options(index, root, monkeypatch):
    monkeypatch.chdir(root)
    index.add(root, exclude=["./drafts"], metadata={"a": 1, "b": 1}, label_field="label")
    index.add(root / "dog", exclude=["*.gif"], metadata={"b": 2})
    index.update_metadata(str(root / "cat/0.png"), {"a": "edited"})
    monkeypatch.chdir("/")
    save_images(root, "007/2.png", "dog/3.png", "dog/4.gif", "drafts/5.png")
    report = index.add()
    assert (report.added, report.unchanged) == (2, 2)
    assert get_metadata_by_name(index) == {
        "0.png": {"a": "edited", "b": 1, "label": "cat"},
        "1.png": {"a": 1, "b": 2, "label": "dog"},
        "2.png": {"a": 1, "b": 1, "label": "007"},
        "3.png": {"a": 1, "b": 2, "label": "dog"},
    }


def test_a_moved_file_is_relabeled(index, root):
    index.add(root, label_field="label")
    (root / "cat/0.png").rename(root / "dog/0.png")
    assert index.add().moved == 1
    assert get_metadata_by_name(index)["0.png"] == {"label": "dog"}


def test_directories_survive_maintenance_and_follow_relocation(index, root, tmp_path):
    index.add(root, exclude=[str(root / "drafts")])
    index.remove(under=root / "dog")
    index.compact()
    index.relocate(root, moved := root.rename(tmp_path / "moved"))
    index.backup(tmp_path / "backup")
    save_images(moved, "2.png", "drafts/3.png")
    with imgindex.open(tmp_path / "backup", "r+", workers=0) as backup:
        assert not backup.add().skipped
        assert get_metadata_by_name(backup).keys() == {"0.png", "2.png"}


def test_removed_directories_stay_out_until_they_are_named(index, root):
    index.add(root)
    index.remove(under=root / "dog")
    index.remove(under=root / "cat", where={"a": 1})
    index.remove(under=root, dry_run=True)
    report = index.add()
    assert (report.added, report.unchanged) == (0, 1)
    index.add(root)
    save_images(root, "dog/2.png")
    assert index.add().added == 1
    index.remove(under=root)
    with pytest.raises(imgindex.UsageError, match="no directories to rescan"):
        index.add()


def test_an_offline_directory_is_reported_and_kept(index, root, tmp_path):
    index.add([root / "cat", root / "dog"])
    shutil.move(root / "cat", tmp_path / "offline")
    save_images(root, "dog/2.png")
    report = index.add()
    assert (report.added, [skipped.path for skipped in report.skipped]) == (1, [str(root / "cat")])
    shutil.move(tmp_path / "offline", root / "cat")
    assert index.add().unchanged == 3


def test_repair_drops_only_a_damaged_directory_record(index, root):
    index.add([root / "cat", root / "dog"])
    with index._store.open_transaction() as transaction:
        key, value = next(transaction.scan_prefix(keyspace.SOURCE_DIRECTORIES))
        transaction.put(key, b"!" + bytes(value[1:]))
    assert not index.check().ok
    with pytest.raises(imgindex.DamagedError):
        index.add()
    index.check(repair=True)
    assert index.check().ok
    assert index.add().unchanged == 1


def test_the_command_rescans(run_cli, root, tmp_path):
    assert run_cli("add").status == 2
    assert not (tmp_path / "index").exists()
    run_cli("add", root, "--label-field", "label", "--workers", 0)
    save_images(root, "dog/2.png")
    assert run_cli("add", "--json", "--workers", 0).json[0]["added"] == 1
    assert run_cli("list", "--json").json[-1]["metadata"] == {"label": "dog"}
    assert run_cli("add", "--meta", "a=1").status == 2
