"""Run the kill and concurrency tests on Linux, with LMDB built to use POSIX semaphores as it does on macOS.

.venv/bin/python tools/run_semaphore_tests.py [PYTEST_ARGUMENT ...]
"""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from environment import ROOT

DEFAULT_TESTS = ["tests/systems/test_kills.py", "tests/storage/test_concurrency.py"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(
            [
                *(sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-deps"),
                *("--no-binary", "lmdb", "--target", directory, f"lmdb=={version('lmdb')}"),
            ],
            env=os.environ | {"CFLAGS": "-DMDB_USE_POSIX_SEM=1"},
            check=True,
        )
        Path(directory, "sitecustomize.py").write_text(  # so that it applies to child processes too
            "from imgindex.core import system\nsystem.LMDB_USES_SEMAPHORES = True\n"
        )
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([directory, str(ROOT)])}
        command = [sys.executable, "-m", "pytest", *(sys.argv[1:] or DEFAULT_TESTS)]
        sys.exit(subprocess.run(command, cwd=ROOT, env=environment).returncode)
