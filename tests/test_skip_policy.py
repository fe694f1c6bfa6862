import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS_SOURCE = """
import pytest

def test_missing_tool():
    pytest.skip("chromium is not on the PATH")

def test_missing_privilege():
    pytest.skip("system limit: mounting is not allowed")
"""


@pytest.mark.parametrize(("ci", "expected"), [("", "3 skipped in"), ("1", "1 failed, 1 skipped, 1 error in")])
def test_only_a_system_limit_may_skip_in_ci(tmp_path, ci, expected):
    (tmp_path / "test_tools.py").write_text(TESTS_SOURCE)
    (tmp_path / "test_import.py").write_text("import pytest\npytest.importorskip('absent_library')")
    environment = os.environ | {
        "CI": ci,
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "skip_policy", "--continue-on-collection-errors"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(expected)
