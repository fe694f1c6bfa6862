"""`--from-file` takes exactly the listed paths, or refuses the whole list."""

import itertools
import os
import subprocess

import pytest

from imgindex import UsageError
from imgindex.ingest.path_list import parse_path_list


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Has the one-character directories `a` and `b`, so that fragments of a path can exist."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("a")
    os.mkdir("b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "layout",
    ["{}\n{}\n", "{} \r\n{}", "{}\r{}\r", '"{}"\r\n"{}"\r\n', "\r\n{}\r\n \r\n{}\r\n\r\n", "{}\0{}\0"],
)
def test_lists_are_parsed_in_the_encoding_of_their_byte_order_mark(layout, encoding):
    paths = ["/photos/été 1.jpg", "写真/it's\u2028#2.png"]
    text = layout.format(*paths)
    assert parse_path_list(f"\ufeff{text}".encode(encoding)) == parse_path_list(text.encode()) == paths


def test_concatenated_lists_lose_their_byte_order_marks():
    assert parse_path_list("x.jpg\n".encode("utf-8-sig") * 2) == ["x.jpg", "x.jpg"]


@pytest.mark.parametrize("arguments", [["."], [".", "-depth"], ["a", "b", "."], [".", "-type", "f"]])
def test_the_output_of_find_keeps_every_byte(arguments):
    for name in ("line\nbreak\r", '"quoted" ', "a/c"):
        os.mkdir(name)
    data = subprocess.check_output(["find", *arguments, "-print0"]) + b"vanished/caf\xe9 \0"
    assert [os.fsencode(path) for path in parse_path_list(data)] == data.split(b"\0")[:-1]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (b"\0", []),
        (b"caf\xe9 \n", [b"caf\xe9 "]),
        (b"/\0/photos\0", [b"/", b"/photos"]),
        (b".\0./a", [b".", b"./a"]),
    ],
)
def test_unusual_lists_are_accepted(data, expected):
    assert [os.fsencode(path) for path in parse_path_list(data)] == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "utf-32"])
def test_utf16_and_utf32_are_never_split_at_nuls(encoding):
    paths = ["Фото.jpg", "b.jpg", "./a", "/a", "a/b", "./写真", "/写真", "../写真", "写真/猫.png"]
    for prefix, path, terminator in itertools.product([b"", b"x.jpg\n"], paths, ["", "\n", "\r\n", "\0"]):
        with pytest.raises(UsageError, match=r"UTF-16.*save the list as UTF-8"):
            parse_path_list(prefix + (path + terminator).encode(encoding))


@pytest.mark.parametrize(
    "data",
    [
        "x.jpg\r\n".encode("utf-16") + b"y.jpg\n",
        "x.jpg\r\n".encode("utf-16") + b"yy.jpg\n",
        b"x.jpg\r\n" + "y.jpg\r\n".encode("utf-16"),
        b"x.jpg\ny.jpg\0z.jpg\0",
    ],
)
def test_mixed_formats_are_refused(data):
    with pytest.raises(UsageError, match="save the list as UTF-8"):
        parse_path_list(data)


def test_a_refused_list_creates_no_index(run_cli, photo_directory, tmp_path):
    result = run_cli("add", photo_directory, "--from-file", "-", stdin="Ф.jpg\r\n".encode("utf-16-le"))
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert "UTF-16 without a byte order mark" in result.stderr
    assert not (tmp_path / "index").exists()
