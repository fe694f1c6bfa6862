"""Install what the tests need, and run them. Arguments go to pytest."""

import subprocess
import sys

from environment import ROOT, install_project

if __name__ == "__main__":
    sys.exit(
        subprocess.run([install_project("test") / "pytest", *sys.argv[1:]], cwd=ROOT, check=False).returncode
    )
