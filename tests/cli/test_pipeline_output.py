"""`--csv`, `--matched` and `--unmatched`."""

import csv
import io
import json

import pytest
from PIL import Image, ImageOps
from synthetic_images import make_test_image

from imgindex.plots import sheet


def parse_csv(result):
    assert result.stdout.startswith("\ufeff")
    return list(csv.DictReader(io.StringIO(result.stdout[1:], newline=""), strict=True))


@pytest.fixture
def query_paths(index, tmp_path):
    """The paths of an unrelated image, of an unreadable file, and of a copy of an indexed image."""
    index.add_images((str(seed), make_test_image(seed, (384, 256))) for seed in range(3))
    (tmp_path / "queries").mkdir()
    paths = [tmp_path / "queries" / name for name in ("a.png", "b.png", "c.png")]
    make_test_image(50, (384, 256)).save(paths[0])
    paths[1].write_bytes(paths[0].read_bytes()[:40])
    ImageOps.mirror(make_test_image(1, (384, 256))).save(paths[2])
    return paths


def test_similar_images_are_not_matches_and_unreadable_queries_are_in_neither_list(run_cli, query_paths):
    unrelated, unreadable, copy = query_paths
    result = run_cli("query", copy.parent, "--matched")
    assert (result.status, result.stdout) == (0, f"{copy}\n") and str(unreadable) in result.stderr
    assert run_cli("query", copy.parent, "--unmatched", "-0").stdout == f"{unrelated}\0"
    assert run_cli("query", *query_paths, "--unmatched").status == 1
    assert parse_csv(run_cli("query", copy.parent, "--matched", "--csv")) == [{"query": str(copy)}]


def test_max_distance_defines_a_match(run_cli, query_paths):
    unrelated = query_paths[0]
    assert run_cli("query", unrelated, "--matched", "--max-distance", 999, "--json").json == [
        {"query": str(unrelated)}
    ]
    assert run_cli("query", unrelated, "--matched", "--by", "layout", "--max-distance", 0).stdout == ""
    assert run_cli("query", unrelated, "--matched", "--by", "layout").status == 2
    assert run_cli("query", unrelated, "--matched", "--unmatched").status == 2


def test_a_full_sheet_shows_the_queries_that_matched(run_cli, query_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_SHEET_ROWS", 1)
    result = run_cli("query", query_paths[0].parent, "--sheet", tmp_path / "all.png")
    run_cli("query", query_paths[2], "--sheet", tmp_path / "expected.png")
    with Image.open(tmp_path / "all.png") as actual, Image.open(tmp_path / "expected.png") as expected:
        assert actual.tobytes() == expected.tobytes()
    assert result.stdout.startswith(str(query_paths[0]))


@pytest.mark.parametrize(
    ("command", "header"),
    [
        ("add empty", "name,count"),
        ("query empty", "query,rank,key,"),
        ("query empty --matched", "query\r"),
        ("duplicates", "group,rank,key,"),
        ("trash-duplicates --dry-run", "key,primary,"),
        ("clusters", "cluster,key,"),
        ("list", "key,width,"),
        ("info", "name,value"),
        ("remove absent", "key\r"),
        ("prune", "key\r"),
        ("relocate a b", "old,new"),
        ("check", "key\r"),
    ],
)
def test_csv_has_a_header_without_rows(run_cli, index, tmp_path, monkeypatch, command, header):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert run_cli(*command.split(), "--csv").stdout.startswith(f"\ufeff{header}")
    assert run_cli(*command.split(), "--csv", "--json").status == 2


def test_csv_rows_have_the_json_fields(run_cli, index, photo_directory):
    (photo_directory / "same.png").write_bytes((photo_directory / "00.png").read_bytes())
    index.add(photo_directory, metadata={"tags": ["猫"]})
    for command in [("list",), ("query", photo_directory / "00.png"), ("trash-duplicates", "--dry-run")]:
        rows, records = parse_csv(run_cli(*command, "--csv")), run_cli(*command, "--json").json
        assert rows and [row.keys() for row in rows] == [record.keys() for record in records]
        assert [row["key"] for row in rows] == [record["key"] for record in records]
    rows = parse_csv(run_cli("duplicates", "--csv"))
    assert [(row["group"], row["status"]) for row in rows] == [("1", "keep"), ("1", "redundant")]
    assert json.loads(rows[0]["metadata"]) == {"tags": ["猫"]}


def test_csv_text_stays_text(run_cli, index):
    unchanged = ['a,"b"', "café 猫", "line\nbreak", "back\\slash", "-", "'quoted"]
    formulas = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "'=1"]
    expected = {key: key for key in unchanged} | {key: f"'{key}" for key in formulas}
    expected |= {"caf\udce9": r"caf\xe9", "\x1b[2J\r": r"\x1b[2J\r"}
    index.add_images((key, make_test_image(0), {"key": key}) for key in expected)
    rows = parse_csv(run_cli("list", "--csv"))
    assert {json.loads(row["metadata"])["key"]: row["key"] for row in rows} == expected
