import itertools
import os
import subprocess
import sys

import pytest
from synthetic_images import encode_image, make_test_image

from imgindex.ingest.walk import FoundFile, IgnoredFile, WalkFailure, walk_paths

IMAGE_BYTES = encode_image(make_test_image(0, (8, 8)))


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """`write_files(*names)` writes files in the working directory, which is initially empty."""
    monkeypatch.chdir(tmp_path)

    def write(*names, data=IMAGE_BYTES):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)

    return write


def get_relative_paths(entries, result_type=FoundFile):
    return [entry.path.removeprefix(os.getcwd() + "/") for entry in entries if isinstance(entry, result_type)]


def test_images_are_detected_by_extension_or_header(write_files):
    write_files("b/none", "b/wrong.txt", "a/z.png")
    write_files("UPPER.JPG", "camera.Nef", "note.xmp", "jpg", data=b"BMW service history, 2019 to 2024")
    write_files("clip.mp4", data=b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom")
    entries = list(walk_paths(["."]))
    assert get_relative_paths(entries) == ["UPPER.JPG", "camera.Nef", "a/z.png", "b/none", "b/wrong.txt"]
    assert get_relative_paths(entries, IgnoredFile) == ["clip.mp4", "jpg", "note.xmp"]
    assert all(
        entry.stat_result == os.stat(entry.path) and not entry.named
        for entry in entries
        if isinstance(entry, FoundFile)
    )


def test_images_in_unsupported_formats_are_reported_with_a_hint(write_files):
    write_files("drawing.SVG", "svg", data=b"<!-- a comment -->")
    write_files("IM0001", data=bytes(128) + b"DICM")
    write_files("renamed.exr")
    write_files("table.bin", data=encode_image(make_test_image(0), "TGA"))
    entries = list(walk_paths([".", "drawing.SVG"]))
    failures = [
        (entry.reason.split()[0], entry.named)
        for entry in entries
        if "convert" in getattr(entry, "reason", "")
    ]
    assert failures == [("DICOM", False), ("SVG", False), ("SVG", True)]
    assert get_relative_paths(entries) == ["renamed.exr"]
    assert get_relative_paths(entries, IgnoredFile) == ["svg", "table.bin"]


def test_unusual_file_names_are_preserved(write_files):
    unusual_names = ["a b.png", "line\nbreak.png", "[bold]é\x1b[2J.png", "/".join(["long" * 50] * 4)]
    if sys.platform == "linux":
        unusual_names.append(os.fsdecode(b"caf\xe9.png"))
    write_files(*unusual_names)
    assert sorted(get_relative_paths(walk_paths(["."]))) == sorted(unusual_names)


def test_hidden_and_system_directories_are_skipped_unless_named(write_files):
    directories = [".git", "@eaDir", "#recycle", "#snapshot", "@Recycle", "$RECYCLE.BIN", "$Recycle.Bin"]
    write_files("a.png", "._a.png", *(f"{directory}/a.png" for directory in directories))
    assert get_relative_paths(walk_paths(["."]), tuple) == ["a.png"]
    entries = list(walk_paths(["._a.png", "#snapshot"]))
    assert (get_relative_paths(entries), [entry.named for entry in entries]) == (
        ["._a.png", "#snapshot/a.png"],
        [True, False],
    )


def test_index_files_are_ignored_through_any_path(write_files):
    write_files("index/imgindex.lock", "index/lock.mdb", "index/segments/0.h5", "photos/a.png")
    os.symlink("../index", "photos/folder")
    os.symlink("../index/segments", "photos/inner")
    os.symlink("../index/lock.mdb", "photos/file.png")
    paths = ["index", "index/lock.mdb", "index/segments", "photos/file.png", "photos/folder/lock.mdb", "."]
    assert get_relative_paths(walk_paths(paths)) == ["photos/a.png"]


def test_links_are_followed_once_and_real_paths_take_precedence(write_files):
    write_files("photos/real/a.png", "elsewhere/b.png", "private/c.png")
    links = {"alias": "real", "away": "../elsewhere", "real/loop": "..", "up": "..", "z.png": "real/a.png"}
    for link, target in links.items():
        os.symlink(target, f"photos/{link}")
    os.symlink("../photos", "elsewhere/back")
    assert get_relative_paths(walk_paths(["photos"]), tuple) == [
        "photos/z.png",
        "photos/real/a.png",
        "photos/away/b.png",
    ]


def test_a_parent_component_after_a_link_resolves_as_in_the_os(write_files):
    write_files("far/inner/a.png", "far/b.png", "b.png")
    os.symlink("far/inner", "link")
    assert get_relative_paths(walk_paths(["link/../b.png", "far/../b.png", "link/./a.png"])) == [
        "far/b.png",
        "b.png",
        "link/a.png",
    ]


def test_overlapping_directories_are_listed_once(write_files):
    write_files("a/1.png", "a/b/2.png")
    assert get_relative_paths(walk_paths(["a/b", "a", "a/"])) == ["a/b/2.png", "a/1.png"]


def test_errors_are_reported_and_the_walk_continues(write_files):
    write_files("z.png")
    os.mkfifo("fifo.jpg")
    os.mkfifo("pipe")
    os.symlink("nowhere", "broken.jpg")
    os.symlink("loop.jpg", "loop.jpg")
    entries = list(walk_paths(["missing", "", "pipe", "."]))
    assert [
        (os.path.basename(entry.path), entry.reason, entry.named)
        for entry in entries
        if isinstance(entry, WalkFailure)
    ] == [
        ("missing", "no such file or directory", True),
        ("", "not a valid path", True),
        ("pipe", "not a regular file", True),
        ("broken.jpg", "a broken link", False),
        ("fifo.jpg", "not a regular file", False),
        ("loop.jpg", "a loop of symbolic links", False),
    ]
    assert (get_relative_paths(entries), get_relative_paths(entries, IgnoredFile)) == (["z.png"], ["pipe"])


@pytest.mark.skipif(os.geteuid() == 0, reason="system limit: root can read any directory")
def test_an_unreadable_directory_is_reported(write_files):
    write_files("locked/a.png", "open/b.png")
    os.chmod("locked", 0)
    entries = list(walk_paths(["."]))
    os.chmod("locked", 0o700)
    assert (get_relative_paths(entries, WalkFailure), get_relative_paths(entries)) == (
        ["locked"],
        ["open/b.png"],
    )


def test_a_directory_removed_during_the_walk_is_reported(write_files):
    write_files("a.png", "b/c.png")
    entries = walk_paths(["."])
    next(entries)
    os.rename("b", ".b")
    assert get_relative_paths(entries, WalkFailure) == ["b"]


@pytest.mark.skipif(sys.platform != "linux", reason="system limit: paths are too short elsewhere")
def test_a_tree_deeper_than_the_recursion_limit_is_walked(write_files):
    deepest_directory = "d/" * (sys.getrecursionlimit() + 50)
    subprocess.run(["mkdir", "-p", deepest_directory], check=True)
    try:
        write_files(deepest_directory + "a.png")
        assert get_relative_paths(walk_paths(["."])) == [deepest_directory + "a.png"]
    finally:
        subprocess.run(["rm", "-r", "d"], check=True)  # too deep for pytest's own cleanup


def test_paths_are_consumed_lazily(write_files):
    write_files("a.png")
    assert get_relative_paths(itertools.islice(walk_paths(itertools.repeat("a.png")), 2)) == ["a.png"] * 2


@pytest.mark.parametrize(
    ("glob", "expected_excluded"),
    [
        ("*.gif", {"a.gif", "2020/raw/c.gif"}),
        ("raw", {"raw/b.png", "2020/raw/c.gif", "2020/x/raw"}),
        ("raw/", {"raw/b.png", "2020/raw/c.gif"}),
        ("./raw", {"raw/b.png"}),
        ("{root}/raw", {"raw/b.png"}),
        ("2020/raw", {"2020/raw/c.gif"}),
        ("*/raw/*", {"raw/b.png", "2020/raw/c.gif"}),
        ("**/raw/**", {"raw/b.png", "2020/raw/c.gif"}),
        ("2020/**/raw", {"2020/raw/c.gif", "2020/x/raw"}),
        ("[old] draw", {"[old] draw/d.png"}),
        ("[ab].*", {"a.gif", "raw/b.png"}),
    ],
)
def test_exclude_globs_match_names_and_path_suffixes(write_files, glob, expected_excluded):
    files = {"a.gif", "raw/b.png", "2020/raw/c.gif", "2020/x/raw", "[old] draw/d.png"}
    write_files(*files)
    assert (
        files - set(get_relative_paths(walk_paths(["."], [glob.format(root=os.getcwd())])))
        == expected_excluded
    )


def test_excludes_apply_to_named_files(write_files):
    write_files("a.gif", "b.png")
    assert get_relative_paths(walk_paths(["a.gif", "b.png"], ["*.gif"]), tuple) == ["b.png"]
