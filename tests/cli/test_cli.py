import os
import pty
import shutil
import subprocess
import sys

import pytest
from synthetic_images import encode_image, make_test_image

SPECIAL_NAMES = [
    "two words",
    "new\nline",
    "tab\tand\\slash",
    "été",
    "[bold]markup[]",
    "\x1b[31mred",
    "\u202eflip",
    "\udcff",
]


@pytest.fixture
def populated_index(run_cli, photo_directory):
    assert run_cli("add", photo_directory, "--workers", 0).status == 0


def run_subprocess(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "imgindex", *map(str, arguments)], check=False, **options)


def run_on_terminal(*arguments):
    controller, terminal = pty.openpty()
    environment = os.environ | {"COLUMNS": "200", "NO_COLOR": "1", "TERM": "dumb"}
    with subprocess.Popen(
        [sys.executable, "-m", "imgindex", *map(str, arguments)],
        stdout=terminal,
        stderr=terminal,
        env=environment,
    ):
        os.close(terminal)
        terminal_output = b""
        with pytest.raises(OSError):  # a pty raises EIO once the child closes it
            while True:
                terminal_output += os.read(controller, 65536)
    os.close(controller)
    return terminal_output.decode()


def test_add_then_query_in_another_process(tmp_path, photo_directory):
    first = run_subprocess("add", photo_directory, "-i", tmp_path / "index", capture_output=True, text=True)
    assert (first.returncode, first.stdout.splitlines()[0]) == (0, "added\t12")
    assert str(tmp_path / "index") in first.stderr
    second = run_subprocess(
        "query", photo_directory / "03.png", "-k", 2, "-i", tmp_path / "index", capture_output=True, text=True
    )
    lines = [line.split("\t") for line in second.stdout.splitlines()]
    assert lines[0] == [
        str(photo_directory / "03.png"),
        "1",
        str(photo_directory / "03.png"),
        "0.0",
        "identical",
    ]
    assert (len(lines), lines[1][1], lines[1][4]) == (2, "2", "similar")


def test_json_has_the_documented_fields(run_cli, photo_directory):
    shutil.copy(photo_directory / "00.png", photo_directory / "copy.png")
    (photo_directory / "broken.jpg").write_bytes(b"")
    (report,) = run_cli(
        "add", photo_directory, "--json", "--workers", 0, "--meta", "year=2020", "--meta", "who=Ann"
    ).json
    assert [report[name] for name in ("added", "unchanged", "updated", "moved")] == [13, 0, 0, 0]
    assert [(skipped["path"], bool(skipped["reason"])) for skipped in report["skipped"]] == [
        (str(photo_directory / "broken.jpg"), True)
    ]
    path, metadata = str(photo_directory / "01.png"), {"year": 2020, "who": "Ann"}
    dimensions = {"width": 96, "height": 64}
    file_metadata = {
        "format": "png",
        "frame_count": 1,
        "bytes": (photo_directory / "01.png").stat().st_size,
    } | dimensions
    assert run_cli("query", path, "-k", 1, "--json").json == [
        {"query": path, "rank": 1, "key": path, "distance": 0, "relation": "identical", "metadata": metadata}
        | dimensions
        | {"rectangle": [0, 0, 96, 64], "file_metadata": file_metadata}
    ]
    assert (
        run_cli("list", "--json").json[1].items()
        >= {"key": path, "width": 96, "height": 64, "metadata": metadata}.items()
    )
    (info,) = run_cli("info", "--json").json
    assert (info["images"], info["format_version"], info["settings"]["size"], info["bytes"] > 0) == (
        13,
        2,
        32,
        True,
    )
    (group,) = run_cli("duplicates", "--json").json
    assert group["keys"] == [str(photo_directory / "00.png"), str(photo_directory / "copy.png")]
    assert group["members"][1].keys() >= {"relation", "width", "height", "bytes"}
    clusters = run_cli("clusters", "-n", 3, "--json").json
    assert [cluster.keys() for cluster in clusters] == [{"cluster", "size", "representative", "keys"}] * 3


def test_exit_status_reflects_named_inputs_and_usage_errors(run_cli, photo_directory):
    assert run_cli("info").status == 1
    (photo_directory / "broken.jpg").write_bytes(b"no image")
    assert run_cli("add", photo_directory, "--workers", 0).status == 0
    assert run_cli("add", photo_directory, "--workers", 0, "--strict").status == 1
    assert run_cli("add", photo_directory / "broken.jpg").status == 1
    assert run_cli("query", photo_directory, "--workers", 0).status == 0
    failed = run_cli("query", photo_directory / "broken.jpg", photo_directory / "01.png", "-k", 1, "--json")
    assert (failed.status, ["error" in line for line in failed.json]) == (1, [True, False])
    assert run_cli("query", "-", "--by", "copy", stdin=encode_image(make_test_image(99))).status == 0
    assert run_cli("add", photo_directory, "--size", 64).status == 1
    assert run_cli("remove", "absent").status == 1
    for invalid_arguments in (
        ["add", "--meta", "a=1"],
        ["query"],
        ["remove"],
        ["query", "x", "-k", 0],
        ["query", "x", "--by", "x"],
        ["list", "--where", "x"],
    ):
        assert run_cli(*invalid_arguments).status == 2


@pytest.mark.parametrize("name", ["list", "info", "prune", "compact", "check", "clusters", "duplicates"])
def test_only_add_creates_an_index(run_cli, tmp_path, name):
    result = run_cli(name)
    assert (result.status, len(result.stderr.splitlines()), (tmp_path / "index").exists()) == (1, 1, False)


def test_add_refuses_a_directory_of_other_files(run_cli, photo_directory):
    assert run_cli("add", photo_directory, "-i", photo_directory).status == 1
    assert len(list(photo_directory.iterdir())) == 12


def test_the_index_defaults_to_the_users_data_directory(run_cli, photo_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("IMGINDEX_INDEX")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    run_cli("add", photo_directory / "00.png")
    assert run_cli("info", "--json").json[0]["path"].startswith(str(tmp_path / "home"))


def test_path_lists_and_images_are_read_from_stdin(run_cli, photo_directory):
    path_list = b"".join(os.fsencode(photo_directory / name) + b"\0" for name in ("01.png", "02.png"))
    assert run_cli("add", "--from-file", "-", "--workers", 0, "--json", stdin=path_list).json[0]["added"] == 2
    assert (
        run_cli("query", "-", "-k", 1, "-0", stdin=encode_image(make_test_image(2), "JPEG")).stdout
        == f"{photo_directory / '02.png'}\0"
    )
    assert run_cli("query", "--from-file", "-", "-k", 1, "-0", stdin=path_list).stdout == path_list.decode()


def test_where_parses_json_with_a_string_fallback(run_cli, photo_directory):
    for name, value in [
        ("00.png", "7"),
        ("01.png", '"7"'),
        ("02.png", "007"),
        ("03.png", "NaN"),
        ("04.png", "a=b"),
    ]:
        run_cli("add", photo_directory / name, "--meta", f"code={value}")
    for name, value in [
        ("00.png", "7.0"),
        ("01.png", '"7"'),
        ("02.png", "007"),
        ("03.png", "NaN"),
        ("04.png", "a=b"),
    ]:
        assert run_cli("list", "--where", f"code={value}").stdout == f"{photo_directory / name}\n"
    assert run_cli("list", "--where", "code=7", "--where", "code=007").stdout == ""


def test_keys_may_be_given_as_relative_paths(run_cli, photo_directory, populated_index, monkeypatch):
    monkeypatch.chdir(photo_directory)
    assert len(run_cli("query", "--key", "01.png", "-k", 20, "--json").json) == 11
    assert (
        run_cli("remove", "01.png", "--dry-run").stdout
        == run_cli("remove", "01.png").stdout
        == f"{photo_directory / '01.png'}\n"
    )
    assert len(run_cli("list", "--under", ".").stdout.splitlines()) == 11


def test_special_names_round_trip_and_are_escaped(run_cli, tmp_path):
    directory = tmp_path / "odd"
    directory.mkdir()
    paths = sorted(str(directory / f"{name}.png") for name in SPECIAL_NAMES)
    for seed, path in enumerate(paths):
        make_test_image(seed).save(path)
    run_cli("add", directory, "--workers", 0)
    assert [entry["key"] for entry in run_cli("list", "--json").json] == paths
    assert run_cli("list", "-0").stdout.split("\0")[:-1] == paths
    unescaped = subprocess.run(
        ["bash", "-c", r'printf "%b\0" "$@"', "-", *run_cli("list").stdout.splitlines()],
        capture_output=True,
        check=True,
    )
    assert os.fsdecode(unescaped.stdout).split("\0")[:-1] == paths
    terminal_output = run_on_terminal("query", paths[0], directory / "\x1b[2Jabsent", "--by", "layout")
    assert (
        "rank" in terminal_output
        and "[bold]markup[]" in terminal_output
        and r"\x1b[31mred" in terminal_output
    )
    assert "\x1b" not in terminal_output and "\u202e" not in terminal_output


def test_a_key_is_never_a_spreadsheet_formula(run_cli, index):
    index.add_images([("=1+1", make_test_image(0))])
    assert run_cli("list").stdout == "\\x3d1+1\n"


def test_info_shows_clusters_by_level_on_a_terminal(run_cli, photo_directory):
    run_cli("add", photo_directory, "--workers", 0, "--leaf-size", 1, "--size", 8)
    assert ["3", "8x8", "12"] in [line.split() for line in run_on_terminal("info").splitlines()]


def test_a_broken_pipe_prints_no_traceback(populated_index):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    assert run_subprocess("list", stdout=write_fd, stderr=subprocess.PIPE).stderr == b""
    os.close(write_fd)


@pytest.mark.parametrize("arguments", [["--help"], ["info"], ["list"], ["add", "PHOTOS"]])
def test_basic_commands_skip_slow_imports(populated_index, photo_directory, arguments):
    arguments = [photo_directory if argument == "PHOTOS" else argument for argument in arguments]
    traced = run_subprocess(
        *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in traced.stderr.splitlines()}
    assert "numpy" in imported and imported.isdisjoint({"numba", "scipy", "h5py", "matplotlib", "fastapi"})


def test_a_working_directory_behind_a_symlink_gives_the_same_keys(
    run_cli, photo_directory, tmp_path, monkeypatch
):
    (tmp_path / "link").symlink_to(photo_directory)
    run_cli("add", tmp_path / "link", "--workers", 0)
    monkeypatch.chdir(tmp_path / "link")
    monkeypatch.setenv("PWD", str(tmp_path / "link"))
    assert (
        run_cli("add", ".", "--json").json[0]["unchanged"]
        == len(run_cli("list", "--under", ".").stdout.splitlines())
        == 12
    )


def test_an_empty_path_never_means_the_working_directory(
    run_cli, photo_directory, populated_index, monkeypatch
):
    monkeypatch.chdir(photo_directory)
    assert run_cli("remove", "--under", "").status == run_cli("relocate", "", "/elsewhere").status == 2
    assert run_cli("relocate", "/mistyped", "/elsewhere").status == 1
    assert len(run_cli("list", "--under", photo_directory).stdout.splitlines()) == 12


def test_a_refused_prune_still_reports_the_add(run_cli, photo_directory, populated_index, tmp_path):
    photo_directory.rename(tmp_path / "away")
    photo_directory.mkdir()
    make_test_image(50).save(tmp_path / "new.png")
    result = run_cli("add", photo_directory, tmp_path / "new.png", "--prune", "--json", "--workers", 0)
    assert (result.status, result.json[0]["added"], "unmounted" in result.stderr) == (1, 1, True)


def test_an_unknown_key_does_not_stop_other_queries(run_cli, photo_directory, populated_index):
    result = run_cli("query", "--key", "absent", photo_directory / "01.png", "-k", 1, "--json")
    assert (result.status, ["error" in line for line in result.json]) == (1, [True, False])
