"""A process's single connection to an index's LMDB file."""

import errno
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import lmdb

from imgindex.core import limits, system
from imgindex.core.errors import DamagedError, Error, ReadOnlyError, StorageError
from imgindex.core.forking import hold_during_fork
from imgindex.storage.environments import (
    COMMIT_NUMBER_OFFSET,
    DATA_FILE,
    MAP_SIZE,
    READERS_FILE,
    connect_environment,
    get_map_size,
)
from imgindex.storage.lmdb_internals import allow_reopening_after_fork
from imgindex.storage.write_lock import LOCK_FILE, WriteLock

RESTORE_HINT = "restore the index from a backup, or run 'imgindex check --repair' to recover its signatures"

STORAGE_EXCEPTIONS = (OSError, lmdb.Error)
_CORRUPTION_ERRORS = (
    *(lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.VersionMismatchError),
    *(lmdb.BadTxnError, lmdb.CursorFullError, lmdb.IncompatibleError, lmdb.PageFullError),
)


def translate_error(error: Exception, directory: Path) -> Error:
    """Convert `error`, one of `STORAGE_EXCEPTIONS`, to a library error for the index in `directory`."""
    is_too_large = isinstance(error, lmdb.MapResizedError) and get_map_size() == MAP_SIZE  # for any map
    if isinstance(error, _CORRUPTION_ERRORS) or is_too_large:
        return _make_damaged_error(directory, f"is damaged ({error})")
    if isinstance(error, lmdb.MapFullError) and system.IS_WINDOWS:
        return StorageError(f"the change is too large for one commit to {directory}: make it in parts")
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError | lmdb.MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return StorageError(f"the index at {directory} does not fit in the address space: raise 'ulimit -v'")
    if message := limits.find_limit_message(error):
        return StorageError(f"cannot use the index at {directory}: {message}")
    reason = error.strerror if isinstance(error, OSError) else error
    return StorageError(
        f"cannot use the index at {directory} ({reason}): check that the disk is not full, and its "
        "permissions. Everything committed is safe"
    )


def _make_damaged_error(directory: Path, description: str) -> DamagedError:
    """Return a `DamagedError` for the data file in `directory`, with `description` of the damage."""
    return DamagedError(f"{directory / DATA_FILE} {description}: {RESTORE_HINT}")


class Connection:
    """The one LMDB environment that a process may have for an index. Closed with its last reference."""

    def __init__(self, directory: Path) -> None:
        """Open the environment in `directory`, read-only if its files are not writable."""
        self.directory, self.pid = directory, os.getpid()
        self.write_lock = WriteLock()
        self._data_file = open(directory / DATA_FILE, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._data_file.close)
        self._data_file_stat = os.fstat(self._data_file.fileno())
        self._min_file_size = 1  # LMDB would take an empty file for a new database
        self.verify_size()
        # Without write access, a reader cannot tell LMDB which pages it is using.
        readers_path = directory / READERS_FILE
        self.is_writable = system.can_write(directory / DATA_FILE) and system.can_write(
            readers_path if readers_path.exists() else directory
        )
        self.environment = connect_environment(directory, self.is_writable)
        self._page_size = self.environment.current.stat()["psize"]
        self._unregistered_reader_count, self._shared_lock = 0, ExitStack()
        self._reader_count_lock = threading.RLock()
        self._liveness_file: Any = None
        if self.is_writable and system.HAS_OFD_LOCKS:
            self._acquire_liveness_locks(readers_path)

    def _acquire_liveness_locks(self, readers_path: Path) -> None:
        """Replace LMDB's POSIX locks on `readers_path` with open file description (OFD) locks.

        LMDB marks a process as alive by locks on byte 0 and on the byte at its pid. POSIX locks are released
        when the process closes any descriptor of the file, as copying the directory does, and other processes
        then reuse pages that are being read. OFD locks are not.
        """
        self.environment.begin_read().abort()  # LMDB takes its second lock at the first read, and never again
        self._liveness_file = open(readers_path, "rb")  # noqa: SIM115
        system.set_ofd_lock(self._liveness_file.fileno(), 0, True)
        system.unlock_byte(self._liveness_file.fileno(), self.pid)
        system.set_ofd_lock(self._liveness_file.fileno(), self.pid, True)

    def close(self) -> None:
        """Close the environment and release the liveness locks."""
        # First, since LMDB removes its semaphores only if byte 0 is unlocked. Closing the descriptor would
        # not do: a child that was forked just now may still share it.
        for offset in (0, self.pid) if self._liveness_file else ():
            system.set_ofd_lock(self._liveness_file.fileno(), offset, False)
        self.environment.close()
        self.close_liveness_file()
        self._data_file.close()

    def close_liveness_file(self) -> None:
        """Close this process's descriptor for the liveness locks, without unlocking them."""
        if self._liveness_file:
            self._liveness_file.close()

    def verify_file_identity(self, directory: Path) -> None:
        """Raise `DamagedError` unless the data file in `directory` is the one that was opened.

        If another index has replaced this one, its segments must be neither read nor written.
        """
        try:
            if os.path.samestat(os.stat(directory / DATA_FILE), self._data_file_stat):
                return
        except FileNotFoundError:
            pass
        raise DamagedError(
            f"{directory / DATA_FILE} was moved, deleted or replaced while it was open: open the index again"
        )

    def verify_size(self) -> None:
        """Raise `DamagedError` if the data file has shrunk: reading past its end would kill the process."""
        # The minimum is read first, since another thread may raise it concurrently.
        if self._min_file_size > self._get_file_size():
            raise _make_damaged_error(self.directory, "is truncated")

    def verify_pages(self) -> None:
        """Raise `DamagedError` unless the data file holds every page of the latest commit."""
        self._verify_commit_numbers()
        required_size = self.environment.get_used_bytes()
        # LMDB does not write trailing pages that are free. `pad_data_file` adds them a moment later.
        if (
            self._get_file_size() < required_size
            and self.find_structural_problems()
            and self._get_file_size() < required_size
        ):
            raise _make_damaged_error(self.directory, "is truncated")
        self._min_file_size = self._get_file_size()

    def _verify_commit_numbers(self) -> None:
        """Raise `DamagedError` unless the two meta pages have consecutive commit numbers.

        LMDB uses the larger, so one flipped bit in either would silently undo the last commit.
        """
        previous_numbers = None
        while True:
            even, odd = numbers = [
                int.from_bytes(
                    system.read_at(self._data_file.fileno(), 8, start + COMMIT_NUMBER_OFFSET), sys.byteorder
                )
                for start in (0, self._page_size)
            ]
            if abs(even - odd) == 1:
                return
            if numbers == previous_numbers:  # so no concurrent commit explains the difference
                raise _make_damaged_error(self.directory, "has a damaged header")
            previous_numbers = numbers

    def pad_data_file(self) -> None:
        """Extend the data file to the size that `verify_pages` expects. Requires the write lock."""
        if self._get_file_size() < self.environment.get_used_bytes():
            os.truncate(self.directory / DATA_FILE, self.environment.get_used_bytes())

    def find_structural_problems(self) -> list[str]:
        """Validate every LMDB page, and return a message for each problem. Requires no concurrent writer."""
        from lmdb.verify import VerifyError, verify

        try:
            return list(verify(str(self.directory)))
        except VerifyError as error:
            return [str(error)]

    def begin_read(self) -> Any:
        """Begin and return an LMDB read transaction, which must be passed to `end_read`."""
        self.verify_size()
        if self.is_writable:
            return self.environment.begin_read()
        try:
            self._update_shared_lock(1)
            return self.environment.begin_read()
        except BaseException:
            self._update_shared_lock(-1)
            raise

    def end_read(self, lmdb_transaction: Any) -> None:
        """End `lmdb_transaction`, which `begin_read` returned."""
        if self.pid == os.getpid():  # a forked child must not end its parent's transaction
            lmdb_transaction.abort()
            if not self.is_writable:
                self._update_shared_lock(-1)

    def begin_write(self) -> AbstractContextManager[Any]:
        """Verify the data file, and return a context manager for an LMDB write transaction."""
        self.verify_size()
        self.verify_pages()
        return self.environment.begin_write()

    def require_writable(self) -> None:
        """Raise `ReadOnlyError` if the index's files are not writable."""
        if not self.is_writable:
            raise ReadOnlyError(
                f"{self.directory} is read-only: copy it to a writable disk, or fix its permissions"
            )

    def _update_shared_lock(self, reader_delta: int) -> None:
        """Add `reader_delta` (1 or -1) to the reader count, and share the write lock while it is positive.

        Readers without write access cannot register with LMDB, so they must block other users' writers.
        """
        with self._reader_count_lock:
            self._unregistered_reader_count += reader_delta
            if self._unregistered_reader_count == 0:
                self._shared_lock.close()
            elif self._unregistered_reader_count == reader_delta:
                with suppress(FileNotFoundError):  # writers create the file, so none has run
                    file = self._shared_lock.enter_context(open(self.directory / LOCK_FILE, "rb"))  # noqa: SIM115
                    for offset in (WriteLock.TURNSTILE, WriteLock.WRITER):
                        system.lock_byte(file.fileno(), offset, is_shared=True)
                    system.unlock_byte(file.fileno(), WriteLock.TURNSTILE)

    def _get_file_size(self) -> int:
        """Return the current size of the data file in bytes."""
        return self._data_file.seek(0, os.SEEK_END)


class _ConnectionRegistry:
    """The open connections, by the device and inode of their data file, with reference counts."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._connections: dict[tuple[int, int], Connection] = {}
        self._reference_counts: dict[Connection, int] = {}
        self._inherited: list[Connection] = []

    def connect(self, directory: Path) -> Connection:
        """Return the connection to the index in `directory`, opening it if needed, and count a reference."""
        with self.lock:
            stat_result = os.stat(directory / DATA_FILE)
            identity = stat_result.st_dev, stat_result.st_ino
            if identity not in self._connections:
                self._connections[identity] = Connection(directory)
            connection = self._connections[identity]
            connection.directory = connection.environment.directory = directory
            self._reference_counts[connection] = self._reference_counts.get(connection, 0) + 1
            return connection

    def release(self, connection: Connection) -> None:
        """Drop one reference to `connection`, and close it if that was the last."""
        with self.lock:
            if connection in self._reference_counts:
                self._reference_counts[connection] -= 1
                if not self._reference_counts[connection]:
                    del self._reference_counts[connection]
                    self._connections = {
                        identity: other
                        for identity, other in self._connections.items()
                        if other is not connection
                    }
                    connection.close()

    def reset_after_fork(self) -> None:
        """Empty the registry in a forked child, so that it opens its own environments.

        Inherited environments stay open and unused, because closing one would erase the parent's reader
        slots. py-lmdb must then be told to allow opening the same files again.
        """
        if self._connections:
            allow_reopening_after_fork()
        for connection in self._connections.values():
            connection.close_liveness_file()  # or the parent would appear alive until this process exits
        self._inherited += self._connections.values()
        self._connections, self._reference_counts = {}, {}


connection_registry = _ConnectionRegistry()
hold_during_fork(connection_registry.lock)  # held while a connection is opened or closed
system.register_at_fork(after_in_child=connection_registry.reset_after_fork)
