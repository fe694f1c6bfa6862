"""The lock that serializes an index's writers."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from imgindex.core import system
from imgindex.core.errors import BusyError
from imgindex.core.paths import INDEX_MARKER_FILE

LOCK_FILE = INDEX_MARKER_FILE  # directory scans skip a directory that contains it
POLL_SECONDS = 0.002


class WriteLock:
    """Admits one writer at a time, among threads and processes. Unlike LMDB's lock, it can time out.

    It is two one-byte locks. A waiter holds `TURNSTILE` until it acquires `WRITER`, so a writer that commits
    in a tight loop cannot starve the others.
    """

    TURNSTILE, WRITER = 0, 1

    def __init__(self) -> None:
        self._thread_lock = threading.Lock()

    @contextmanager
    def acquire(self, directory: Path, timeout: float) -> Iterator[None]:
        """Hold the write lock of the index in `directory`. Raises `BusyError` after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        if not self._thread_lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise _make_busy_error(directory, timeout)
        try:
            with open(directory / LOCK_FILE, "ab") as file:  # closing it releases the locks
                for offset in (self.TURNSTILE, self.WRITER):
                    while not system.try_lock_byte(file.fileno(), offset):
                        if time.monotonic() > deadline:
                            raise _make_busy_error(directory, timeout)
                        time.sleep(POLL_SECONDS)
                system.unlock_byte(file.fileno(), self.TURNSTILE)
                yield
        finally:
            self._thread_lock.release()


def _make_busy_error(directory: Path, timeout: float) -> BusyError:
    """Return the error for waiting over `timeout` seconds for the write lock of `directory`."""
    return BusyError(f"another writer has held {directory} for over {timeout:g} s: try again later")
