"""CSV manifests, clean and as spreadsheets save them."""

import pytest

import imgindex
from imgindex.ingest.csv_manifest import read_manifest

CLEAN = 'path,id,price,sold,title\n00.png,007,9.5,true,"café, large"\n01.png,12,10,false,\n'
EXPECTED = [
    {"id": "007", "price": 9.5, "sold": True, "title": "café, large"},
    {"id": "12", "price": 10, "sold": False},
]


def read_content(directory, content):
    (path := directory / "manifest.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_manifest(str(path))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Export,,\n\n" + CLEAN.replace("path", " Path ") + ",,,,\n",
        "sep=;\npath;id;price;sold;title;\n00.png;007;9,50;TRUE;café, large;\n.\\01.png;12;10,00;FALSE;;\n",
        ',path,id,price,sold,title\n0,00.png,007,9.5,True,"café, large"\n1,01.png,12,10.0,False,\n',
    ],
)
def test_spreadsheet_forms_give_the_same_result(tmp_path, content):
    paths = [str(tmp_path / "00.png"), str(tmp_path / "01.png")]
    assert read_content(tmp_path, content) == dict(zip(paths, EXPECTED, strict=True))


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("a", ["1", "NA"], [1, None]),
        ("a", ["1.2345E+03", "1"], [1234.5, 1]),
        ("a", ["DE", "NA"], ["DE", "NA"]),
        ("a", ["12345678901234567890", "1"], ["12345678901234567890", "1"]),
        ("a", ["2024-01-02", "1.2.3"], ["2024-01-02", "1.2.3"]),
        ("a:text", ["1.10", "1/2/2024"], ["1.10", "1/2/2024"]),
    ],
)
def test_a_column_has_one_type(tmp_path, name, cells, expected):
    metadata_by_path = read_content(tmp_path, f"path,{name}\nx,{cells[0]}\ny,{cells[1]}\n")
    assert [metadata.get("a") for metadata in metadata_by_path.values()] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,a\nx,1\n", "no column is named 'path'"),
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("path,a,a\nx,1,2\n", "two columns named 'a'"),
        ("path,a\nx,1,2\n", "line 2 has '2' in column 3"),
        ("path,a\nx,1\n,1\n", "line 3 has values but no path"),
        ("path,a\nx,1\n./x,2\n", "line 3 repeats"),
        ('path,a\nx,"1\ny,2\n', "not valid CSV"),
        ("path,a\nx,1.5\ny,#DIV/0!\nz,2\n", "line 3 has the ambiguous"),
        ("path\n.\n", "names the directory"),
        *(
            (f"path;a\nx;{cell}\n", "line 2 has the ambiguous")
            for cell in ["1,234", "$5", "1E+15", "1/2/2024"]
        ),
    ],
)
def test_an_ambiguous_manifest_names_the_cause(tmp_path, content, cause):
    with pytest.raises(imgindex.UsageError, match=cause):
        read_content(tmp_path, content)


def test_a_point_that_may_separate_thousands_is_ambiguous_with_semicolons(tmp_path):
    with pytest.raises(imgindex.UsageError, match=r"line 3 has the ambiguous value '1\.200'"):
        read_content(tmp_path, "path;a\nx;15\ny;1.200\n")
    for content, expected in [
        ("path,a\nx,1.200\n", 1.2),
        ("path;a\nx;1.200\ny;0.125\n", 1.2),
        ("path;a:text\nx;1.200\n", "1.200"),
    ]:
        assert read_content(tmp_path, content)[str(tmp_path / "x")] == {"a": expected}


def test_the_command_adds_the_listed_files(run_cli, photo_directory):
    (manifest := photo_directory / "manifest.csv").write_text(CLEAN + "missing.png\n")
    result = run_cli("add", "--manifest", manifest, "--meta", "price=0", "--workers", 0)
    assert result.status == 1
    assert "missing.png: no such file" in result.stderr
    assert [entry["metadata"] for entry in run_cli("list", "--json").json] == EXPECTED
