import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory],
        cwd=ROOT,
        check=True,
    )
    return next(output_directory.glob("*.whl"))


def test_the_wheel_contains_exactly_the_package_files(wheel):
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source_files = (
        path for path in (ROOT / "imgindex").rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    assert wheel_files == {str(path.relative_to(ROOT)) for path in source_files}
    assert "imgindex/py.typed" in wheel_files


def test_a_new_installation_reports_compilation_once_and_answers_queries(wheel, tmp_path, photo_directory):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "IMGINDEX_INDEX": str(tmp_path / "index"),
    }

    def run_installed_cli(*arguments):
        command = [sys.executable, "-m", "imgindex", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )

    assert "Compiling" in run_installed_cli("add", photo_directory).stderr
    assert (
        run_installed_cli("query", photo_directory / "05.png", "--by", "layout")
        .stdout.splitlines()[0]
        .endswith("identical")
    )
    assert run_installed_cli("query", photo_directory / "06.png", "--by", "layout").stderr == ""
