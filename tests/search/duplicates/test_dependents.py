import os

import pytest

from imgindex.search.duplicates.dependents import DependentFinder


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def find_dependency(path):
    return DependentFinder().find_dependency(str(path))


@pytest.mark.parametrize(
    ("image", "companion"),
    [
        *(("a.jpg", name) for name in ["a.jpg.xmp", "A.XMP", "a.jpg.pp3", "a.jgw", "a.jpg.aux.xml", "a.txt"]),
        *(
            ("a.jpg", name)
            for name in ["a.MOV", "a.CR3", "RAW/a.nef", "a_01.jpg.xmp", "a.jpg.supplemental-me.json"]
        ),
        ("a.dng", "a.xmp"),
        ("a(1).jpg", "a.jpg.supplemental-metadata(1).json"),
        ("a" * 50 + ".jpg", "a" * 46 + ".json"),
        ("IMG_0001.HEIC", "IMG_O0001.AAE"),
        ("caf\u00e9.jpg", "cafe\u0301.xmp"),
        ("a.jpg", "CaptureOne/Settings153/a.jpg.cos"),
        ("images/train/a.jpg", "labels/train/a.txt"),
        ("JPEGImages/a.jpg", "Annotations/a.xml"),
        ("images/a.jpg", "masks/a.png"),
        ("masks/a.png", "images/a.jpg"),
        ("Page_files/a.jpg", "Page.html"),
    ],
)
def test_reason_names_the_companion(tmp_path, image, companion):
    create_files(tmp_path, image)
    assert find_dependency(tmp_path / image) is None
    create_files(tmp_path, companion)
    assert find_dependency(tmp_path / image).endswith(companion)


def test_unrelated_files_are_no_dependency(tmp_path):
    create_files(
        tmp_path, "a.jpg", "a.png", "a.png.xmp", "a.b.txt", "ab.xmp", "a/b.txt", "a.jpg.bak", "raw/a.jpg"
    )
    assert find_dependency(tmp_path / "a.jpg") is None


def test_manifest_protects_only_the_files_that_it_lists(tmp_path):
    create_files(tmp_path, "my cat.jpg", "b.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,label\nmy cat.jpg,cat\n")
    assert find_dependency(tmp_path / "my cat.jpg") == "is listed in metadata.csv"
    assert find_dependency(tmp_path / "b.jpg") is None


def test_managed_library_is_detected_through_a_symbolic_link(tmp_path):
    create_files(tmp_path, "My.photoslibrary/originals/a.jpg")
    (tmp_path / "link").symlink_to(tmp_path / "My.photoslibrary/originals")
    assert find_dependency(tmp_path / "link/a.jpg") == "is inside My.photoslibrary"


def test_unreadable_directory_gives_a_reason(tmp_path):
    assert f"cannot read {tmp_path / 'missing'}" in find_dependency(tmp_path / "missing/a.jpg")


def test_each_directory_is_listed_once(tmp_path, monkeypatch):
    create_files(tmp_path, "a.jpg", "b.jpg")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    finder = DependentFinder()
    assert [finder.find_dependency(str(tmp_path / name)) for name in ("a.jpg", "b.jpg")] == [None, None]
    assert listed.count(tmp_path) == 1
