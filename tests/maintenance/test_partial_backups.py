"""An interrupted backup leaves nothing behind, or nothing that the next backup keeps."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from imgindex.storage import disk

# Runs the command, and pauses it once the rows are copied.
PAUSED_BACKUP_SCRIPT = """
import time, imgindex.cli
from imgindex.indexes.editor import IndexEditor
IndexEditor.finish = lambda *_: (print(flush=True), time.sleep(100))
imgindex.cli.main()
"""


@contextmanager
def start_paused_backup(index, target):
    command = [sys.executable, "-c", PAUSED_BACKUP_SCRIPT, "backup", "-i", index.path, target]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture
def backups(index, photo_directory, tmp_path):
    index.add(photo_directory)
    return tmp_path / "backups"


def test_sigterm_cleans_up_like_ctrl_c(index, backups):
    with start_paused_backup(index, backups / "first") as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130 and b"Traceback" not in process.stderr.read()
    assert os.listdir(backups) == []


def test_a_later_backup_removes_only_the_partial_copy_of_a_killed_one(index, backups):
    (backups / ".other.partial" / "index").mkdir(parents=True)
    with start_paused_backup(index, backups / "first"):
        index.backup(backups / "second")
        assert list(backups.glob(".first.*.partial/index/segment-*"))
    index.backup(backups / "third")
    assert sorted(os.listdir(backups)) == [".other.partial", "second", "third"]


def test_no_file_is_open_when_the_copy_is_renamed(index, backups, monkeypatch):
    def rename_if_closed(path, final_path, rename=disk.rename_atomically):
        process = psutil.Process()
        files = process.open_files() + process.memory_maps()
        assert not [file.path for file in files if file.path.startswith(f"{path}/")]
        rename(path, final_path)

    monkeypatch.setattr(disk, "rename_atomically", rename_if_closed)
    index.backup(backups / "copy")
    assert os.listdir(backups) == ["copy"]
