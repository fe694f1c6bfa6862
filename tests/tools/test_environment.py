"""The scripts that set up .venv, started by a Python other than the required one."""

import shutil
import subprocess
import sys
from pathlib import Path

import environment
import pytest

ROOT = Path(__file__).parents[2]


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """The only directory on the PATH. The running interpreter is its python3, which reports 3.15."""
    write_script(tmp_path / "python3", "echo Python 3.15.1")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python3"))
    return tmp_path


def test_the_required_interpreter_is_taken_from_the_path(bin_directory):
    write_script(bin_directory / "python3.14", "echo Python 3.14.2")
    assert environment.find_interpreter() == "python3.14"


def test_uv_is_used_when_the_interpreter_on_the_path_does_not_run(bin_directory):
    write_script(bin_directory / "python3.14", "exit 127")  # a version manager's inactive shim
    write_script(bin_directory / "uv", "echo /managed/python3.14")
    assert environment.find_interpreter() == "/managed/python3.14"


@pytest.mark.parametrize("script", ["demo.py", "run_tests.py"])
def test_a_missing_interpreter_is_reported_before_anything_is_installed(tmp_path, script):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / ".python-version").write_text("3.99\n")
    result = subprocess.run(
        [sys.executable, tmp_path / "tools" / script], env={"PATH": ""}, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("imgindex needs Python 3.99")
    assert not (tmp_path / ".venv").exists()
