"""The hidden directory in which a backup is written, and the removal of those that a kill left."""

import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from imgindex.core import system

COPY_DIRECTORY = "index"


@contextmanager
def reserve_copy_directory(target: Path) -> Iterator[Path]:
    """Yield a new, hidden path for the copy that will become `target`, and delete what remains there.

    First deletes the partial copies beside `target`, of any name, whose backups are no longer running.
    """
    # A network file system may keep locks local to each machine, so only this machine's can be tested.
    lock_name = f"imgindex-backup-{quote(platform.node(), safe='')}.lock"
    for directory in target.parent.glob(".*.partial"):
        # Its backup takes the lock before it creates the copy.
        with suppress(OSError):
            if not directory.is_symlink() and (directory / COPY_DIRECTORY).exists():
                with open(directory / lock_name, "r+b") as lock_file:
                    is_stale = system.try_lock_file(lock_file.fileno())
                if is_stale:
                    _delete_partial_directory(directory)
    directory = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
    try:
        with open(directory / lock_name, "wb") as lock_file:
            system.try_lock_file(lock_file.fileno())
            yield directory / COPY_DIRECTORY
    finally:
        _delete_partial_directory(directory)


def _delete_partial_directory(directory: Path) -> None:
    """Delete `directory`, with its lock file last, so that a later backup can finish an interrupted run."""
    for path in (directory / COPY_DIRECTORY, directory):
        shutil.rmtree(path, ignore_errors=True)
