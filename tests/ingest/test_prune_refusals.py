"""Pruning refuses when files are probably unreachable rather than deleted."""

import os
import shutil

import pytest
from fault_injection import mount_tmpfs
from synthetic_images import make_test_image

import imgindex


@pytest.fixture
def mount_empty_volume(tmp_path):
    """`with mount_empty_volume(directory)` mounts an empty file system there."""
    with mount_tmpfs(tmp_path / "trial", 1 << 20) as can_mount:
        if not can_mount:
            pytest.skip("system limit: mounting a file system is not allowed here")
    return lambda directory: mount_tmpfs(directory, 1 << 20)


@pytest.mark.parametrize("mount_point_state", ["nothing", "a stray file", "no mount point"])
@pytest.mark.parametrize("subdirectory", [".", "2019/may"])
def test_prune_refuses_an_unmounted_drive(
    index, photo_directory, tmp_path, mount_empty_volume, mount_point_state, subdirectory
):
    with mount_empty_volume(tmp_path / "nas"):
        index.add(shutil.copytree(photo_directory, tmp_path / "nas" / subdirectory, dirs_exist_ok=True))
    if mount_point_state == "a stray file":
        (tmp_path / "nas" / "NOT MOUNTED").touch()
    elif mount_point_state == "no mount point":
        (tmp_path / "nas").rmdir()
    with pytest.raises(imgindex.RefusedError, match="unmounted"):
        index.prune()
    assert len(index.prune(force=True)) == 12


def test_prune_refuses_links_into_an_unmounted_drive(index, photo_directory, tmp_path):
    (tmp_path / "album").mkdir()
    for name in ("01.png", "02.png"):
        (tmp_path / "album" / name).symlink_to(photo_directory / name)
    index.add(tmp_path / "album")
    photo_directory.rename(tmp_path / "away")
    photo_directory.mkdir()
    with pytest.raises(imgindex.RefusedError, match="unmounted"):
        index.prune()


@pytest.mark.parametrize(
    ("file_count", "missing_count", "is_refused"),
    [(150, 100, False), (150, 101, True), (1010, 101, False), (1009, 101, True)],
)
def test_prune_refuses_when_over_10_percent_and_over_100_files_are_missing(
    index, tmp_path, file_count, missing_count, is_refused
):
    directory = tmp_path / "many"
    directory.mkdir()
    make_test_image(0, (8, 8)).save(directory / "0.png")
    for number in range(1, file_count):
        os.link(directory / "0.png", directory / f"{number}.png")
    index.add(directory / "0.png")
    index.add(directory)
    for number in range(missing_count):
        (directory / f"{number}.png").unlink()
    if is_refused:
        with pytest.raises(imgindex.RefusedError, match=f"{missing_count} of {file_count:,} files"):
            index.add([directory, directory], prune=True)
    assert len(index.prune(force=is_refused)) == missing_count
