"""A low `ulimit` gives one line that names it."""

import subprocess
import sys

import pytest

from imgindex.core import system
from imgindex.core.errors import ImageError
from imgindex.imaging.pillow_plugins import translate_decoder_errors


@pytest.mark.parametrize(
    ("limit", "command"),
    [("-n 8", "add"), ("-n 8", "query"), ("-n 8", "check"), ("-n 20", "add"), ("-v 500000", "query")],
)
def test_a_low_limit_is_named_in_one_line(index, photo_directory, limit, command):
    index.add(photo_directory / "00.png")
    arguments = {"add": [photo_directory], "query": [photo_directory / "01.png"], "check": ["--repair"]}
    program = [sys.executable, "-m", "imgindex", command, "-i", index.path, *arguments[command]]
    result = subprocess.run(
        ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *program],
        capture_output=True,
        text=True,
        timeout=100,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"raise 'ulimit {limit[:2]}'" in line
    assert len(index) == 1 and index.check().ok


@pytest.mark.parametrize(
    "error", [MemoryError(), ImportError("failed to map segment from shared object"), OSError("broken data")]
)
def test_a_decoder_error_under_a_memory_limit_does_not_call_the_file_corrupt(monkeypatch, error):
    monkeypatch.setattr(system, "get_address_space_limit", lambda: 2 << 30)
    with (
        pytest.raises(ImageError, match="raise 'ulimit -v', which is 2097152") as raised,
        translate_decoder_errors("file"),
    ):
        raise error
    assert "corrupt" not in str(raised.value)
