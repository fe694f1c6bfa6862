"""Real file systems for tests. Each helper skips the test where the machine does not permit it."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest


def run_or_skip(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on the PATH")
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"system limit: {command[0]} is not permitted here")


def make_ext4_image(path, *, source_directory=None, inode_size=256):
    """Create an ext4 image at `path`. With an `inode_size` of 128, timestamps have 1 s resolution."""
    contents = ["-d", source_directory] if source_directory else []
    run_or_skip("mkfs.ext4", "-q", "-O", "^has_journal", "-I", str(inode_size), *contents, path, "4M")
    return path


@contextmanager
def mount_volume(source, mount_point, *, remove_mount_point=False):
    """Mount the image file, or bind the directory, `source`. udisks behaves as `remove_mount_point` does."""
    mount_point.mkdir(parents=True, exist_ok=True)
    run_or_skip("mount", "-o", "bind" if source.is_dir() else "loop", source, mount_point)
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", mount_point], check=True)
        if remove_mount_point:
            mount_point.rmdir()
