"""File systems that lack a feature, or that cannot hold an index."""

import os
import shutil
import subprocess

import psutil
import pytest
from volumes import run_or_skip

import imgindex
from imgindex.core import system


@pytest.fixture
def ramfs_directory(tmp_path):
    """The mount point of a file system without `fallocate`."""
    directory = tmp_path / "ramfs"
    directory.mkdir()
    run_or_skip("mount", "-t", "ramfs", "ramfs", directory)
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def test_an_index_and_a_backup_work_without_fallocate(ramfs_directory, photo_directory):
    with imgindex.open(ramfs_directory / "index", "a", workers=0) as index:
        index.add(photo_directory)
        index.backup(ramfs_directory / "backup")
    with imgindex.open(ramfs_directory / "backup") as backup:
        assert len(backup) == 12 and backup.check().ok


@pytest.mark.parametrize("file_system_type", ["nfs4", "cifs", "fuse.sshfs", "virtiofs", "vboxsf", "gpfs"])
def test_a_network_file_system_holds_backups_but_is_refused_for_writing(
    index, photo_directory, tmp_path, monkeypatch, file_system_type
):
    type_by_directory = {"/": "ext4", tmp_path / "nas": file_system_type, tmp_path / "nas/ssd": "xfs"}
    mounts = {str(directory): system.Mount("", name, "/") for directory, name in type_by_directory.items()}
    monkeypatch.setattr(system, "read_mounts", lambda path: mounts)
    (tmp_path / "nas").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "nas")
    index.add(photo_directory)
    index.backup(tmp_path / "nas/backup")
    for directory, mode in (
        ("nas/deep/new", "a"),
        ("link/new", "a"),
        ("nas/backup", "a"),
        ("link/backup", "r+"),
    ):
        with pytest.raises(imgindex.RefusedError, match=f"network file system .{file_system_type}"):
            imgindex.open(tmp_path / directory, mode)
    assert os.listdir(tmp_path / "nas") == ["backup"]
    assert all(imgindex.open(tmp_path / directory, "a").created for directory in ("nas2", "nas/ssd/index"))
    with imgindex.open(tmp_path / "nas/backup") as backup:
        assert backup.check().ok
        backup.backup(tmp_path / "restored")
    shutil.copytree(tmp_path / "nas/backup", tmp_path / "copied")
    assert all(len(imgindex.open(tmp_path / name, "r+")) == 12 for name in ("restored", "copied"))


def test_a_backup_has_no_open_file_when_its_directory_is_renamed(
    index, photo_directory, tmp_path, monkeypatch
):
    def record_open_files(source, destination, replace=os.replace):
        if destination == tmp_path / "backup":
            open_paths.append(
                [file.path for file in psutil.Process().open_files() if file.path.startswith(str(source))]
            )
        replace(source, destination)

    open_paths = []
    index.add(photo_directory)
    monkeypatch.setattr(os, "replace", record_open_files)
    index.backup(tmp_path / "backup")
    assert open_paths == [[]]
