"""Advisory locks that serialize concurrent runs. The kernel releases them when a process is killed."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from imgindex.core import system
from imgindex.core.errors import BusyError
from imgindex.storage.write_lock import POLL_SECONDS


def acquire_lock(descriptor: int, path: str | os.PathLike[str], timeout: float) -> None:
    """Lock `descriptor`, which is open on `path`, until it closes. Waits for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not system.try_lock_file(descriptor):
        if time.monotonic() > deadline:
            raise BusyError(f"another process has locked {path} for over {timeout:g} s: try again later")
        time.sleep(POLL_SECONDS)


@contextmanager
def lock_directories(directories: Iterable[str], timeout: float) -> Iterator[None]:
    """Lock `directories` against runs on any index, waiting up to `timeout` seconds for each.

    They are locked in inode order to avoid deadlock. Files are not locked, because NFS requires write access
    for that and SMB then blocks reads.
    """
    with ExitStack() as stack:
        by_inode = {}
        for directory in directories:
            descriptor = system.open_directory_lock(directory)
            stack.callback(os.close, descriptor)
            stat_result = os.fstat(descriptor)
            by_inode[stat_result.st_dev, stat_result.st_ino] = descriptor, directory
        for inode in sorted(by_inode):
            acquire_lock(*by_inode[inode], timeout)
        yield
