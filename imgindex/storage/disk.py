"""Durable writes."""

import os
from pathlib import Path

from imgindex.core import system
from imgindex.core.paths import make_absolute
from imgindex.core.system import sync_path


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path, with a leading `~` expanded."""
    return Path(make_absolute(os.path.expanduser(path)))


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    """Write all of `content` to `descriptor` at the byte `offset`.

    A nearly full disk accepts a partial write, and fails only on the next one.
    """
    while content:
        written = system.write_at(descriptor, content, offset)
        content, offset = content[written:], offset + written


def rename_atomically(temporary_path: Path, final_path: Path) -> None:
    """Sync the file or directory at `temporary_path`, and rename it durably to `final_path`."""
    sync_path(temporary_path)
    os.replace(temporary_path, final_path)
    sync_path(final_path.parent)
