"""Run the core tests with Windows' Python under Wine, then move an index from Linux to Windows and back.

    .venv/bin/python tools/run_wine_tests.py [PYTEST_ARGUMENT ...]

It needs `wine`, `micromamba` and GNU `ld` on the PATH, and installs everything else into .wine.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from crash_trial import make_seeded_image
from environment import PYTHON_VERSION, ROOT

import imgindex

WINE_DIRECTORY = ROOT / ".wine"
PYTHON_DIRECTORY, PACKAGE_DIRECTORY, PREFIX = (WINE_DIRECTORY / name for name in ("python", "site", "prefix"))
CORE_TESTS = [
    *(f"tests/systems/test_{name}.py" for name in ("windows", "portability", "commands", "kills")),
    "tests/storage/test_lmdb_internals.py",
    "tests/ingest/test_rescan.py",
]
WINE_ENVIRONMENT = os.environ | {
    "WINEPREFIX": str(PREFIX),
    # Wine's own C runtime is incomplete, and its installers and debugger would wait for a user.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",  # the encoding of Linux's file names
    "XDG_DATA_HOME": str(PREFIX / "data"),  # which holds the Recycle Bin
    "PYTHONPATH": f"Z:{ROOT};Z:{PACKAGE_DIRECTORY};Z:{ROOT / 'tools' / 'wine'}",
    "NUMBA_CACHE_DIR": f"Z:{WINE_DIRECTORY / 'kernels'}",
    "OPENBLAS_NUM_THREADS": "1",
}


def list_requirements() -> list[str]:
    """Return the packages that the core tests need. pip would evaluate markers for Linux, hence colorama."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    test_packages = ["colorama", "httpx", "hypothesis", "pytest"]
    return [*project["dependencies"], *extras["web"], *extras["plot"], *test_packages]


def install_windows_python() -> None:
    """Install Python, the requirements and a Wine prefix in `WINE_DIRECTORY`, unless it is up to date."""
    marker_path, requirements = WINE_DIRECTORY / "installed", list_requirements()
    if marker_path.exists() and marker_path.read_text() == repr((PYTHON_VERSION, requirements)):
        return
    shutil.rmtree(WINE_DIRECTORY, ignore_errors=True)
    WINE_DIRECTORY.mkdir()
    conda_command = [
        *("micromamba", "create", "--quiet", "--yes", "--prefix", PYTHON_DIRECTORY),
        *("--channel", "conda-forge", "--platform", "win-64", f"python={PYTHON_VERSION}"),
    ]
    pip_command = [
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"),
        *("--target", PACKAGE_DIRECTORY, "--platform", "win_amd64", "--only-binary", ":all:", *requirements),
    ]
    # Only for the package's metadata: the sources in `ROOT` come first on the path.
    project_command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "-t",
        PACKAGE_DIRECTORY,
        ROOT,
    ]
    for command in (conda_command, pip_command, project_command):
        subprocess.run(command, check=True)
    (PYTHON_DIRECTORY / "DLLs" / "_wmi.pyd").unlink()  # optional, and it calls a function that Wine 8 lacks
    # Rust extensions such as pydantic's import this function, which Wine 8 has only under its older name.
    exports_path = WINE_DIRECTORY / "exports.def"
    exports_path.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    library_path = PYTHON_DIRECTORY / "bcryptprimitives.dll"
    subprocess.run(
        ["ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library_path, exports_path], check=True
    )
    run_wine("winecfg", "-v", "win10")
    (PREFIX / "data").mkdir()
    share = PREFIX / "dosdevices" / "unc" / "localhost" / "c$"  # Wine serves it from this link
    share.parent.mkdir(parents=True)
    share.symlink_to(PREFIX / "drive_c")
    marker_path.write_text(repr((PYTHON_VERSION, requirements)))


def run_wine(*arguments: str | Path) -> None:
    """Run the Windows command `arguments`, and exit if it fails. Its streams must be pipes."""
    with subprocess.Popen(
        ["wine", *arguments],
        cwd=ROOT,
        env=WINE_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        process.stdin.close()
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    if process.returncode:
        sys.exit(f"wine {' '.join(map(str, arguments))} failed with status {process.returncode}")


def run_python(*arguments: str) -> None:
    """Run Windows' Python with `arguments`, and exit if it fails."""
    run_wine(PYTHON_DIRECTORY / "python.exe", *arguments)


def verify_round_trip(directory: Path) -> None:
    """Build an index in `directory`, which is on drive C, extend it on Windows, and use it on Linux again."""
    (photo_directory := directory / "photos" / "trip").mkdir(parents=True)
    windows_directory = f"C:\\{directory.name}"
    for seed in range(5):
        make_seeded_image(seed).save(photo_directory / f"{seed}.png")
    with imgindex.open(directory / "index", "a", workers=0) as index:
        index.add(photo_directory.parent, metadata={"album": "trip"})
    make_seeded_image(5).save(photo_directory / "5.png")
    for arguments in (["relocate", str(directory), windows_directory], ["add"], ["check"]):
        run_python("-m", "imgindex", *arguments, "--index", windows_directory + r"\index")
    with imgindex.open(directory / "index", "r+", workers=0) as index:
        assert len(index.relocate(windows_directory, directory)) == 6 and index.check().ok
        assert not index.add().added and len(index.keys(where={"album": "trip"})) == len(index) == 6
        assert index.query(photo_directory / "5.png")[0].key == str(photo_directory / "5.png")
    print("An index moved from Linux to Windows and back.")


if __name__ == "__main__":
    install_windows_python()
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", *(sys.argv[1:] or CORE_TESTS))
    with tempfile.TemporaryDirectory(dir=PREFIX / "drive_c") as temporary_directory:
        verify_round_trip(Path(temporary_directory))
