"""The output, prompts and exit statuses of `duplicates`, `mark-distinct` and `trash-duplicates`."""

import os
import pty
import subprocess
import sys

import pytest
from PIL import Image
from synthetic_images import encode_image, make_test_image

from imgindex.cli import output

IMAGE_BYTES = encode_image(make_test_image(0))


@pytest.fixture
def paths(index, tmp_path, monkeypatch):
    """Two indexed files with the same bytes, in the directories a and b of the working directory."""
    monkeypatch.chdir(tmp_path)
    paths = [tmp_path / name / "[bold]photo.png" for name in "ab"]
    for path in paths:
        path.parent.mkdir()
        path.write_bytes(IMAGE_BYTES)
    index.add(paths)
    return paths


def parse_rows(result):
    return [line.split("\t") for line in result.stdout.splitlines()]


@pytest.mark.parametrize("option", [("--keep-under", "b"), ("--redundant-under", "a")])
def test_a_directory_option_selects_the_redundant_file(run_cli, paths, option):
    result = run_cli("duplicates", *option)
    dimensions = [*map(str, Image.open(paths[0]).size), str(len(IMAGE_BYTES))]
    assert [row[:8] for row in parse_rows(result)] == [
        ["1", "1", str(paths[1]), "primary", *dimensions, "keep"],
        ["1", "2", str(paths[0]), "identical", *dimensions, "redundant"],
    ]
    assert f"1 group; 1 file ({output.format_size(len(IMAGE_BYTES))}) redundant" in result.stderr
    assert run_cli("duplicates", *option, "--redundant-only", "-0").stdout == f"{paths[0]}\0"


@pytest.mark.parametrize("command", [("duplicates",), ("trash-duplicates", "--yes", "--to", "target")])
@pytest.mark.parametrize("option", ["--keep-under", "--redundant-under"])
@pytest.mark.parametrize("directory", ["absent", ""])
def test_a_directory_that_does_not_exist_is_an_error(run_cli, paths, command, option, directory):
    assert run_cli(*command, option, directory).status == 2
    assert all(path.exists() for path in paths)


def test_an_offline_summary_counts_the_unverified_files(run_cli, paths):
    assert "unverified" in run_cli("duplicates", "--offline").stderr
    assert run_cli("duplicates", "--offline", "--redundant-only").status == 2


@pytest.mark.parametrize("column_count", [80, 120])
def test_the_table_shows_untruncated_keys_within_the_terminal_width(
    run_cli, paths, monkeypatch, column_count
):
    monkeypatch.setattr(output, "is_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", str(column_count))
    table = run_cli("duplicates", "--keep-under", "a").stdout
    assert max(map(len, table.splitlines())) <= column_count
    assert f"redundant{paths[1]}" in "".join(table.split())


def test_a_sheet_is_drawn_and_the_output_is_unchanged(run_cli, paths):
    assert run_cli("duplicates", "--sheet", "sheet.png") == run_cli("duplicates")
    width, height = Image.open("sheet.png").size
    assert width > 400 > height > 200  # one row of two 200-pixel tiles


def test_a_mark_takes_relative_paths_and_can_be_undone(run_cli, paths):
    relative_paths = list(map(os.path.relpath, paths))
    assert run_cli("mark-distinct", *relative_paths, "--json").json == [{"changed_pairs": 1}]
    assert run_cli("duplicates", "--redundant-only").stdout == ""
    assert run_cli("mark-distinct", *relative_paths, "--undo").status == 0
    assert len(parse_rows(run_cli("duplicates", "--redundant-only"))) == 1


def test_a_move_without_a_terminal_requires_yes(run_cli, paths):
    arguments = "trash-duplicates", "--to", "target", "--keep-under", "a"
    result = run_cli(*arguments, stdin=b"y\n")
    assert (result.status, "--yes" in result.stderr) == (2, True)
    assert run_cli(*arguments, "--dry-run", "-0").stdout == f"{paths[1]}\0"
    assert paths[1].exists()
    (moved,) = run_cli(*arguments, "--yes", "--json").json
    assert (moved["key"], moved["primary"]) == (str(paths[1]), str(paths[0]))
    assert moved["destination"] == os.path.abspath(f"target{paths[1]}")
    assert [path.exists() for path in paths] == [True, False]


@pytest.mark.parametrize(("answer", "exit_status"), [(b"y\n", 0), (b"\n", 1), (b"no\n", 1)])
def test_only_a_yes_at_the_prompt_moves_files(index, paths, answer, exit_status):
    controller, terminal = pty.openpty()
    os.write(controller, answer)
    command = [sys.executable, "-m", "imgindex", "trash-duplicates", "--identical", "--to", "target"]
    result = subprocess.run([*command, "-i", index.path], stdin=terminal, capture_output=True, text=True)
    os.close(controller)
    os.close(terminal)
    assert (result.returncode, "[y/N]" in result.stderr) == (exit_status, True)
    assert sum(path.exists() for path in paths) == len(index) == 1 + exit_status


def test_a_named_key_that_is_not_redundant_is_reported_and_not_moved(run_cli, paths):
    result = run_cli("trash-duplicates", *paths, "absent.png", "--keep-under", "a", "--to", "target", "--yes")
    assert result.status == 1
    assert f"did not move {paths[0]}: its status is keep" in result.stderr
    assert "did not move absent.png: not in the index" in result.stderr
    assert [path.exists() for path in paths] == [True, False]
