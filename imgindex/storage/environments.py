"""LMDB environments, with the workarounds that LMDB needs on macOS and on Windows."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import lmdb

from imgindex.core import system
from imgindex.storage.lmdb_internals import allow_reopening
from imgindex.storage.write_lock import LOCK_FILE

DATA_FILE = "data.mdb"
READERS_FILE = "lock.mdb"
MAP_SIZE = 128 << 30  # address space, not memory or disk; resizing would end open transactions
MAP_HEADROOM_BYTES = 1 << 30  # for one commit on Windows; the records of a million images take 1.2 GiB
MAX_READERS = 4096  # calls in progress at one instant, across all processes
READERS_BYTES = 64 * MAX_READERS + 4096  # a slot each, after a header
LAST_PAGE_OFFSET, COMMIT_NUMBER_OFFSET = 136, 144  # in each of the two pages that commits write in turn
SEMAPHORE_NAME_OFFSET, SEMAPHORE_NAME_BYTES = 8, 32  # in the readers file

_reopening_lock = threading.RLock()


def get_map_size() -> int:
    """Return LMDB's map size in bytes: `MAP_SIZE`, or at most an eighth of `ulimit -v`, in whole MiB."""
    limit = system.get_address_space_limit()
    return MAP_SIZE if limit is None else min(MAP_SIZE, limit >> 23 << 20)


def open_environment(path: Path, map_size: int = 1 << 20, **options: Any) -> Any:
    """Open and return the LMDB environment at `path` with `map_size` bytes. `options` go to `lmdb.open`."""
    return lmdb.open(os.fsencode(path), map_size=map_size, lib_version=0, mode=0o666, create=False, **options)


def connect_environment(directory: Path, is_writable: bool) -> Environment:
    """Open this system's `Environment` in `directory`. Unless it `is_writable`, LMDB takes no locks."""
    if system.IS_WINDOWS:
        return GrowingEnvironment(directory, is_writable)
    if system.LMDB_USES_SEMAPHORES and is_writable:
        return SemaphoreEnvironment(directory, is_writable)
    return Environment(directory, is_writable)


class Environment:
    """An environment whose map is larger than its data will ever be. `current` is py-lmdb's object."""

    def __init__(self, directory: Path, is_writable: bool) -> None:
        """Open the environment in `directory`, without locks unless it `is_writable`."""
        self.directory, self._is_writable = directory, is_writable
        if is_writable:  # LMDB writes to it through a memory map, which kills the process if the disk is full
            system.preallocate_file(directory / READERS_FILE, READERS_BYTES)
        map_size = get_map_size()
        try:
            self.current = self._open_map(map_size, is_read_only=not is_writable)
        except lmdb.MemoryError:  # many ARM kernels give a process only 512 GiB of addresses
            self.current = self._open_map(map_size // 8, is_read_only=not is_writable)

    def _open_map(self, map_size: int, is_read_only: bool) -> Any:
        """Return a new py-lmdb environment of `map_size` bytes, which cannot write if it `is_read_only`."""
        return open_environment(
            self.directory,
            map_size,
            readonly=is_read_only,
            lock=self._is_writable,
            max_readers=MAX_READERS,
            max_spare_txns=0,
            readahead=False,
        )

    def get_used_bytes(self) -> int:
        """Return the data file size, in bytes, that covers the last page of the latest commit."""
        return int((self.current.info()["last_pgno"] + 1) * self.current.stat()["psize"])

    def reserve_space(self, size: int) -> None:
        """Make the map large enough for `size` more bytes. Requires the write lock."""

    def begin_read(self) -> Any:
        """Begin a read transaction, freeing the slots of dead readers if the reader table is full."""
        try:
            return self.current.begin(buffers=True)
        except lmdb.ReadersFullError:
            self.current.reader_check()
            return self.current.begin(buffers=True)

    def begin_write(self) -> AbstractContextManager[Any]:
        """Return a context manager for a write transaction. Requires the write lock."""
        self.current.reader_check()  # a killed reader's slot would stop pages from being reused
        return self.current.begin(write=True, buffers=True)

    def close(self) -> None:
        """Close the environment."""
        self.current.close()


class SemaphoreEnvironment(Environment):
    """For macOS and BSD, where LMDB's two locks are POSIX semaphores, which a killed process leaves locked.

    Each is taken only under a file lock, which the kernel does release. So the holder of the file lock knows
    that a locked semaphore is abandoned. The directory guards the reader table's, and the data file the
    writer's.
    """

    def __init__(self, directory: Path, is_writable: bool) -> None:
        """Open the environment in `directory`, which `is_writable`."""
        from imgindex.core.system.semaphores import release_semaphore

        self._release_semaphore = release_semaphore
        with system.hold_file_lock(directory):  # opening reads, so it takes the reader table's semaphore
            # Closing the descriptor drops this process's locks on the file, so it stays open.
            self._readers_descriptor = os.open(directory / READERS_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                # Unless another process has the file open, its names are stale, and LMDB replaces them.
                if not system.try_lock_byte(self._readers_descriptor, 0):
                    release_semaphore(self._read_semaphore_name())
                super().__init__(directory, is_writable)
            except BaseException:
                os.close(self._readers_descriptor)
                raise
            self._reader_name = self._read_semaphore_name()

    def _read_semaphore_name(self) -> bytes:
        """Return the name of the reader table's semaphore, which starts with "/MDBr"."""
        field = system.read_at(self._readers_descriptor, SEMAPHORE_NAME_BYTES, SEMAPHORE_NAME_OFFSET)
        return field.partition(b"\0")[0]

    def begin_read(self) -> Any:
        """Begin a read transaction, after recovering the reader table's semaphore."""
        with system.hold_file_lock(self.directory):
            self._release_semaphore(self._reader_name)
            return super().begin_read()

    @contextmanager
    def begin_write(self) -> Iterator[Any]:
        """Yield a write transaction, after recovering both semaphores. Requires the write lock."""
        with system.hold_file_lock(self.directory / DATA_FILE):
            self._release_semaphore(self._reader_name.replace(b"/MDBr", b"/MDBw"))
            with system.hold_file_lock(self.directory):
                self._release_semaphore(self._reader_name)
                transaction_context = super().begin_write()
            with transaction_context as lmdb_transaction:
                yield lmdb_transaction

    def close(self) -> None:
        """Close the environment and the readers file."""
        super().close()
        os.close(self._readers_descriptor)


class GrowingEnvironment(Environment):
    """For Windows, where the data file is as long as its map, so the map starts small and grows.

    Resizing a map would end its transactions and move the pages that readers have cached. So a larger map is
    opened beside the old ones, and all are closed together. The last process to close trims the file.
    """

    OPEN_LOCK_OFFSET = 2  # of the byte in the lock file that serializes opening and trimming

    def __init__(self, directory: Path, is_writable: bool) -> None:
        """Map the data file in `directory` for reading, without locks unless it `is_writable`."""
        self.directory, self._is_writable = directory, is_writable
        self._maps: list[Any] = []
        self._writable_bytes = 0  # the size of the current map, if it is writable
        self._add_map()

    @contextmanager
    def _hold_open_lock(self) -> Iterator[None]:
        """Stop other processes from changing the data file's length, if this one may take locks."""
        if not self._is_writable:
            yield
            return
        with open(self.directory / LOCK_FILE, "ab") as file:
            system.lock_byte(file.fileno(), self.OPEN_LOCK_OFFSET, is_shared=False)
            yield

    def _add_map(self, writable_bytes: int = 0) -> None:
        """Map the whole data file: read-only, or for writing after extending it to `writable_bytes`."""
        with _reopening_lock, self._hold_open_lock(), allow_reopening():
            map_size = max(writable_bytes, (self.directory / DATA_FILE).stat().st_size)
            self.current = self._open_map(map_size, is_read_only=not writable_bytes)
            self._writable_bytes = map_size if writable_bytes else 0
            self._maps.append(self.current)

    def reserve_space(self, size: int) -> None:
        """Make the map large enough for `size` more bytes. Requires the write lock."""
        required_bytes = self.get_used_bytes() + size + MAP_HEADROOM_BYTES
        with _reopening_lock:
            if self._writable_bytes < required_bytes:  # a quarter more, in whole MiB, so that maps are few
                self._add_map((required_bytes * 5 // 4 >> 20) + 1 << 20)

    def begin_read(self) -> Any:
        """Begin a read transaction, in a new map if another process has committed past the current one."""
        while True:
            current = self.current
            try:
                return super().begin_read()
            except lmdb.MapResizedError:
                with _reopening_lock:
                    if self.current is current:
                        self._add_map()

    def begin_write(self) -> AbstractContextManager[Any]:
        """Return a context manager for a write transaction. Requires the write lock."""
        self.reserve_space(2 * self.get_used_bytes())  # a transaction may rewrite every record
        return super().begin_write()

    def close(self) -> None:
        """Close every map, and trim the data file to its last page if no other process has it open."""
        page_size = self.current.stat()["psize"]
        try:
            with suppress(OSError), self._hold_open_lock():
                self._close_maps()
                if self._is_writable:
                    self._trim_data_file(page_size)
        finally:
            self._close_maps()

    def _close_maps(self) -> None:
        """Close the maps that are still open."""
        while self._maps:
            self._maps.pop().close()

    def _trim_data_file(self, page_size: int) -> None:
        """Truncate the data file after its last page of `page_size` bytes. Requires the open lock."""
        with open(self.directory / READERS_FILE, "rb") as readers_file:
            if not system.try_lock_byte(readers_file.fileno(), 0):  # LMDB shares it while it is open
                return
        with open(self.directory / DATA_FILE, "r+b", buffering=0) as file:
            last_page = max(
                int.from_bytes(system.read_at(file.fileno(), 8, start + LAST_PAGE_OFFSET), sys.byteorder)
                for start in (0, page_size)
            )
            if os.fstat(file.fileno()).st_size > (last_page + 1) * page_size:
                file.truncate((last_page + 1) * page_size)
