"""The names that `imgindex` exports."""

import inspect
import subprocess
import sys
from typing import get_args

import pytest
from PIL import Image

import imgindex
from imgindex.search.measures import MEASURES


def test_find_images_yields_images_and_errors_but_no_other_files(photo_directory):
    (photo_directory / "notes.txt").write_text("not an image")
    expected = [
        imgindex.ImageFile(str(photo_directory / f"{number:02}.png"), False, None) for number in range(12)
    ]
    assert list(imgindex.find_images(photo_directory)) == expected
    assert list(imgindex.find_images(photo_directory / "01.png")) == [
        imgindex.ImageFile(expected[1].path, True, None)
    ]
    [missing] = imgindex.find_images(photo_directory / "absent.png")
    assert missing.named and missing.error.startswith("no such file")


def test_get_file_key_gives_the_key_that_add_stores(index, photo_directory, monkeypatch):
    monkeypatch.chdir(photo_directory)
    index.add("03.png")
    assert index.keys() == [imgindex.get_file_key("03.png")] == [str(photo_directory / "03.png")]


def test_parse_path_list_splits_lines():
    assert imgindex.parse_path_list(b"a.jpg\nb c.jpg\n") == ["a.jpg", "b c.jpg"]


@pytest.mark.parametrize("owner", [imgindex, imgindex.Index], ids=["module", "Index"])
def test_public_signatures_can_be_inspected(owner):
    """An annotation that is imported only under TYPE_CHECKING would raise NameError."""
    functions = [value for name, value in inspect.getmembers(owner, inspect.isfunction) if name[0] != "_"]
    assert all(
        inspect.signature(function).return_annotation is not inspect.Signature.empty for function in functions
    )


def test_type_aliases_have_values_at_run_time():
    assert Image.Image in [
        getattr(member, "__value__", None) for member in get_args(imgindex.ImageLike.__value__)
    ]
    assert set(get_args(imgindex.MeasureName)) == MEASURES.keys()


def test_importing_the_types_loads_no_slow_library():
    script = "from imgindex import ImageLike, Where; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"PIL", "numba", "h5py", "scipy", "concurrent.futures"}.isdisjoint(modules)
