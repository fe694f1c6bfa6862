"""Windows' paths and Recycle Bin. tools/run_wine_tests.py runs these on Linux."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from synthetic_images import encode_image, make_test_image

import imgindex

if sys.platform != "win32":
    pytest.skip("system limit: these need Windows or Wine", allow_module_level=True)

import winreg


def get_share_path(path):
    """Return the local `path` through this machine's administrative share."""
    return rf"\\localhost\{path.drive[0].lower()}$" + str(path)[2:]


def test_every_spelling_of_a_path_gives_one_key(index, photo_directory, run_cli):
    path = str(photo_directory)
    for spelling in (path.upper(), path.lower().replace("\\", "/"), "\\\\?\\" + path, path + r"\*.PNG"):
        assert not index.add(spelling).skipped
    assert index.keys(under=path.swapcase()) == index.keys() == sorted(map(str, photo_directory.iterdir()))
    assert run_cli("remove", path.upper() + r"\00.PNG").status == 0
    assert run_cli("list").stdout.startswith(path + r"\01.png")


def test_a_rename_that_changes_only_case_is_a_move(index, photo_directory):
    index.add(photo_directory, metadata={"album": "trip"})
    renamed_directory = photo_directory.with_name("PHOTOS")
    photo_directory.rename(photo_directory.with_name("other")).rename(
        renamed_directory
    )  # in two steps for Wine
    assert index.add(renamed_directory).moved == len(index) == 12
    assert index.get(str(renamed_directory / "00.png")).metadata == {"album": "trip"}


def test_excludes_ignore_case_and_accept_either_separator(index, photo_directory):
    index.add(
        photo_directory, exclude=["0[0-4].PNG", r"Photos\05.png", "photos/06.png", f"{photo_directory}\\1*"]
    )
    assert list(map(os.path.basename, index.keys())) == ["07.png", "08.png", "09.png"]


def test_a_path_list_in_a_code_page_is_refused():
    with pytest.raises(imgindex.UsageError, match="not UTF-8"):
        imgindex.parse_path_list("caf\u00e9.jpg\r\n".encode("cp850"))


def test_a_share_holds_images_and_backups_but_no_writable_index(index, photo_directory, tmp_path):
    share = get_share_path(tmp_path)
    shutil.copy(photo_directory / "00.png", photo_directory / "00 copy.png")
    assert index.add(share.upper() + r"\photos").added == 13
    assert index.query(photo_directory / "01.png")[0].key == share + r"\photos\01.png"
    [failed] = index.trash_duplicates().failed
    assert "no Recycle Bin" in failed.reason and len(os.listdir(photo_directory)) == 13
    index.backup(share + r"\backup")
    with imgindex.open(share + r"\backup") as backup:
        assert backup.check().ok
    with pytest.raises(imgindex.RefusedError, match="network file system"):
        imgindex.open(share + r"\backup", "r+")


def test_files_on_a_missing_drive_are_not_pruned(index, photo_directory):
    index.add(photo_directory)
    index.relocate(
        photo_directory, next(f"{name}:\\" for name in "QRSTUV" if not os.path.exists(f"{name}:\\"))
    )
    with pytest.raises(imgindex.RefusedError, match="unmounted"):
        index.prune()


@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="system limit: it changes the user's settings")
def test_a_duplicate_goes_to_the_recycle_bin_only_if_that_keeps_it(index, photo_directory):
    content = encode_image(make_test_image(99)) + os.urandom(8)
    duplicate = photo_directory / "a copy.png"
    for path in (photo_directory / "a.png", duplicate):
        path.write_bytes(content)
    index.add(photo_directory)
    policy_path = r"Software\Microsoft\Windows\CurrentVersion\Policies\Explorer"
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, policy_path) as key:
        winreg.SetValueEx(key, "NoRecycleFiles", 0, winreg.REG_DWORD, 1)
        try:
            assert "is disabled" in index.trash_duplicates().failed[0].reason and duplicate.exists()
        finally:
            winreg.DeleteValue(key, "NoRecycleFiles")
    assert [file.key for file in index.trash_duplicates().moved] == [str(duplicate)]
    recycled_paths = Path("Z:" + os.environ["WINEPREFIX"], "data", "Trash", "files").iterdir()  # Wine's bin
    assert content in map(Path.read_bytes, recycled_paths) and not duplicate.exists()
