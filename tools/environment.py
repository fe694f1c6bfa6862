"""Create the virtual environment in .venv that the demo, the tests and CI use.

Any Python 3 may start these scripts, so this module and its importers avoid new syntax.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / "bin"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def has_required_version(interpreter):
    """Return whether `interpreter`, a path or a command name, runs and is Python `PYTHON_VERSION`."""
    if not shutil.which(interpreter):
        return False
    result = subprocess.run([interpreter, "--version"], cwd=ROOT, capture_output=True, text=True)
    return result.stdout.startswith(f"Python {PYTHON_VERSION}.")


def find_interpreter():
    """Return a Python `PYTHON_VERSION` from the PATH or through uv. Exit with the remedy if there is none."""
    for interpreter in (sys.executable, f"python{PYTHON_VERSION}", "python3"):
        if has_required_version(interpreter):
            return interpreter
    if shutil.which("uv"):  # it downloads an interpreter if none is installed
        command = ["uv", "run", "--no-project", "--python", PYTHON_VERSION, "python", "-c"]
        result = subprocess.run(
            [*command, "import sys; print(sys._base_executable)"], stdout=subprocess.PIPE, text=True
        )
        if result.returncode == 0:
            return result.stdout.strip()
    sys.exit(
        f"imgindex needs Python {PYTHON_VERSION}, because h5py has no build for later versions yet. "
        f"Put python{PYTHON_VERSION} on the PATH, or install uv, which can download it."
    )


def install_project(extra):
    """Install the project with `extra` into .venv, unless it is up to date. Return its bin directory."""
    if not has_required_version(BIN_DIRECTORY / "python"):
        subprocess.run([find_interpreter(), "-m", "venv", "--clear", VENV_DIRECTORY], cwd=ROOT, check=True)
    marker_path, requirements = VENV_DIRECTORY / f"installed-{extra}", (ROOT / "pyproject.toml").read_text()
    if not marker_path.exists() or marker_path.read_text() != requirements:
        print(f"Installing into {VENV_DIRECTORY}", file=sys.stderr)
        command = [BIN_DIRECTORY / "python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]"]
        subprocess.run(command, cwd=ROOT, check=True)
        marker_path.write_text(requirements)
    return BIN_DIRECTORY
