"""An index's directory: creating it, and opening snapshots and transactions on it."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from imgindex.core import system
from imgindex.core.errors import DamagedError, FormatError, NotFoundError, ReadOnlyError, UsageError
from imgindex.core.settings import Settings
from imgindex.storage import disk, keyspace, segments
from imgindex.storage.commit_cache import CommitCache
from imgindex.storage.connection import (
    RESTORE_HINT,
    STORAGE_EXCEPTIONS,
    Connection,
    connection_registry,
    translate_error,
)
from imgindex.storage.environments import DATA_FILE, open_environment
from imgindex.storage.fields.blocks import update_field_index
from imgindex.storage.manifest import FORMAT_VERSION, Manifest
from imgindex.storage.rows import RowReader
from imgindex.storage.transactions import Snapshot, Transaction, read_manifest
from imgindex.storage.write_lock import LOCK_FILE, WriteLock

TEMPORARY_DATA_FILE = "data.tmp"


def create_store(directory: Path, settings: Settings, timeout: float) -> bool:
    """Create an empty index with `settings` in `directory`. Returns False if one already exists.

    Waits up to `timeout` seconds for a concurrent creator.
    """
    try:
        if not _can_create_index(directory):
            return False
        directory.mkdir(parents=True, exist_ok=True)
        # A lock on a file belongs to the process, so no other thread may open the index and take this one.
        with connection_registry.lock:
            if not _can_create_index(directory):
                return False
            with WriteLock().acquire(directory, timeout):
                if not _can_create_index(directory):
                    return False
                with create_data_file(directory, Manifest(settings)):
                    pass
                system.sync_path(directory.parent)
                return True
    except STORAGE_EXCEPTIONS as error:
        raise translate_error(error, directory) from error


@contextmanager
def create_data_file(directory: Path, manifest: Manifest, extra_bytes: int = 0) -> Iterator[Any]:
    """Yield the first LMDB transaction of a new data file with `manifest`. Requires the write lock.

    The file has capacity for `extra_bytes`, and appears in `directory` atomically if the block ends normally.
    """
    temporary_path = directory / TEMPORARY_DATA_FILE
    temporary_path.unlink(missing_ok=True)
    with (
        open_environment(temporary_path, (1 << 20) + extra_bytes, subdir=False, lock=False) as environment,
        environment.begin(write=True) as lmdb_transaction,
    ):
        _put_manifest(lmdb_transaction, manifest)
        yield lmdb_transaction
    disk.rename_atomically(temporary_path, directory / DATA_FILE)


def _can_create_index(directory: Path) -> bool:
    """Return True if `directory` is absent or empty, and False if it is an index. Otherwise raises."""
    if (directory / DATA_FILE).exists() and (directory / LOCK_FILE).exists():
        return False
    if directory.exists() and not directory.is_dir():
        raise FormatError(f"{directory} is a file, but an index is a directory: choose another path")
    names = set(os.listdir(directory)) if directory.exists() else set()
    if names <= {LOCK_FILE, TEMPORARY_DATA_FILE}:
        return True
    has_segments = any(name.startswith("segment-") and name.endswith(".h5") for name in names)
    if (directory / DATA_FILE).exists() and (has_segments or (directory / LOCK_FILE).exists()):
        return False
    if has_segments or LOCK_FILE in names:
        raise DamagedError(f"{directory / DATA_FILE} is missing: {RESTORE_HINT}")
    raise FormatError(
        f"{directory} holds other files and is not an index: choose an index, or a new or empty directory"
    )


def _put_manifest(lmdb_transaction: Any, manifest: Manifest) -> None:
    """Write `manifest` and its format version to `lmdb_transaction`."""
    lmdb_transaction.put(keyspace.VERSION, b"%d" % manifest.format_version)
    lmdb_transaction.put(keyspace.MANIFEST, manifest.to_bytes())


@dataclass(frozen=True)
class _Commit:
    """The state that all snapshots of one commit share."""

    commit_number: int
    manifest: Manifest
    row_reader: RowReader
    cache: CommitCache = field(default_factory=CommitCache)


class _ConnectionReference:
    """A counted reference to the process's connection. Snapshots hold it too, which defers closing."""

    def __init__(self, directory: Path) -> None:
        """Reference the connection to the index in `directory` until this object is collected."""
        self.connection: Connection = connection_registry.connect(directory)
        self.latest_commit: _Commit | None = None
        weakref.finalize(self, connection_registry.release, self.connection).atexit = False


class Store:
    def __init__(self, directory: Path, is_writable: bool, timeout: float) -> None:
        """Open the index in `directory`, for writing if `is_writable`.

        `timeout` is the time to wait for the write lock, in seconds.
        """
        self.directory, self.is_writable, self.timeout = directory, is_writable, timeout
        self._reference: _ConnectionReference | None = None
        try:
            if _can_create_index(directory):
                raise NotFoundError(f"there is no index at {directory}: create one with 'imgindex add'")
            self._reference = _ConnectionReference(directory)
            if is_writable:
                self._reference.connection.require_writable()
        except STORAGE_EXCEPTIONS as error:
            raise translate_error(error, directory) from error
        with self.open_snapshot(with_rows=False) as snapshot:
            self.settings = snapshot.manifest.settings

    def close(self) -> None:
        """Release the connection. Open snapshots stay valid."""
        self._reference = None

    def open_snapshot(self, with_rows: bool = True) -> SnapshotContext:
        """Return a context manager for a snapshot of the latest commit.

        If `with_rows` is false, no segment is mapped, so it works even if they are damaged.
        """
        return SnapshotContext(self._get_reference(), self.directory, with_rows)

    def verify_identity(self) -> None:
        """Raise `DamagedError` unless the directory still holds the index that was opened."""
        try:
            self._get_reference().connection.verify_file_identity(self.directory)
        except OSError as error:
            raise translate_error(error, self.directory) from error

    def require_writable(self) -> None:
        """Raise `ReadOnlyError` if the store is open for reading, or `UsageError` if it is closed."""
        self._get_reference()
        if not self.is_writable:
            raise ReadOnlyError(f"{self.directory} is open for reading: open it with mode 'a' to change it")

    @contextmanager
    def lock_writers(self) -> Iterator[Connection]:
        """Block other writers without starting a transaction, and yield the connection."""
        reference = self._get_reference()
        try:
            reference.connection.verify_file_identity(self.directory)
            if reference.connection.is_writable:
                with reference.connection.write_lock.acquire(self.directory, self.timeout):
                    reference.connection.verify_file_identity(self.directory)
                    yield reference.connection
            else:
                with self.open_snapshot(with_rows=False):
                    yield reference.connection
        except STORAGE_EXCEPTIONS as error:
            raise translate_error(error, self.directory) from error

    @contextmanager
    def open_transaction(self, from_empty: bool = False) -> Iterator[Transaction]:
        """Yield a transaction that commits if the block ends normally.

        With `from_empty`, it starts from an empty index.
        """
        self.require_writable()
        with self.lock_writers() as connection:
            replaces_files = from_empty
            try:
                with connection.begin_write() as lmdb_transaction:
                    transaction = self._make_transaction(lmdb_transaction, with_rows=not from_empty)
                    file_names = transaction.manifest.get_file_names()
                    if from_empty:
                        transaction.reset_index(connection.environment.current)
                    yield transaction
                    update_field_index(transaction)
                    replaces_files |= not file_names <= transaction.manifest.get_file_names()
                    _put_manifest(lmdb_transaction, transaction.manifest)
                connection.pad_data_file()
            finally:
                if replaces_files:  # the old or uncommitted files may be as large as the index
                    self.invalidate_cache()  # its mappings would keep their disk space allocated
                    with connection.begin_write() as lmdb_transaction:
                        segments.delete_orphan_files(
                            self.directory, read_manifest(lmdb_transaction, self.directory)
                        )

    def _make_transaction(self, lmdb_transaction: Any, with_rows: bool) -> Transaction:
        """Delete orphan files, and wrap `lmdb_transaction`. Maps the segments if `with_rows`.

        Segments change only under LMDB's own lock, which holds even if the lock file is lost.
        """
        with self.open_snapshot(with_rows) as snapshot:
            committed_manifest, row_reader = snapshot.manifest, snapshot.row_reader
        if with_rows:
            row_reader = RowReader(self.directory, committed_manifest, row_reader)  # remaps replaced files
        segments.delete_orphan_files(self.directory, committed_manifest)
        if with_rows:
            for group in committed_manifest.groups.values():
                segments.erase_uncommitted_records(self.directory, group)
        manifest = replace(
            committed_manifest,
            groups=dict(committed_manifest.groups),
            trees=dict(committed_manifest.trees),
            format_version=FORMAT_VERSION,  # `update_field_index` does the rest of the migration
        )
        return Transaction(lmdb_transaction, self.directory, manifest, row_reader, CommitCache())

    def invalidate_cache(self) -> None:
        """Make the next snapshot verify and map the files again."""
        self._get_reference().latest_commit = None

    def measure_disk_usage(self) -> int:
        """Return the allocated bytes, which are fewer than the files' lengths: segments are sparse."""
        total_bytes = 0
        for entry in os.scandir(self.directory):
            try:
                total_bytes += system.read_allocated_bytes(entry.path)
            except FileNotFoundError:  # deleted by a concurrent compaction
                continue
        return total_bytes

    def _get_reference(self) -> _ConnectionReference:
        """Return the connection reference, reconnecting after a fork. Raises `UsageError` if closed."""
        reference = self._reference
        if reference is None:
            raise UsageError(f"{self.directory} has been closed: open it again")
        if reference.connection.pid != os.getpid():
            reference = self._reference = _ConnectionReference(self.directory)
        return reference


class SnapshotContext:
    """A snapshot's context manager. A class is faster than a generator, and every query uses one."""

    __slots__ = ("_directory", "_lmdb_transaction", "_reference", "_with_rows")

    def __init__(self, reference: _ConnectionReference, directory: Path, with_rows: bool) -> None:
        """Prepare to read the index in `directory` through `reference`, mapping segments if `with_rows`."""
        self._reference, self._directory, self._with_rows = reference, directory, with_rows

    def __enter__(self) -> Snapshot:
        """Begin a read transaction, and return its snapshot."""
        connection = self._reference.connection
        failed_commit_number = None
        while True:
            try:
                self._lmdb_transaction = connection.begin_read()
            except STORAGE_EXCEPTIONS as error:
                raise translate_error(error, self._directory) from error
            commit_number = self._lmdb_transaction.id()
            try:
                commit = self._load_commit(commit_number)
                return Snapshot(
                    self._lmdb_transaction, self._directory, commit.manifest, commit.row_reader, commit.cache
                )
            except BaseException as error:
                self.__exit__(None, error, None)
                # A compaction may have deleted a segment just now. If so there is a newer commit to read.
                if not isinstance(error, DamagedError) or failed_commit_number == commit_number:
                    raise
                failed_commit_number = commit_number

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        """End the read transaction, and translate `error` if it is one of `STORAGE_EXCEPTIONS`."""
        self._reference.connection.end_read(self._lmdb_transaction)
        if isinstance(error, STORAGE_EXCEPTIONS):
            raise translate_error(error, self._directory) from error

    def _load_commit(self, commit_number: int) -> _Commit:
        """Return the verified manifest and row reader of `commit_number`, from the cache if possible."""
        latest_commit = self._reference.latest_commit
        if latest_commit is not None and latest_commit.commit_number == commit_number and self._with_rows:
            latest_commit.row_reader.verify_sizes()
            return latest_commit
        connection = self._reference.connection
        connection.verify_file_identity(self._directory)
        connection.verify_pages()
        manifest = read_manifest(self._lmdb_transaction, self._directory)
        if not self._with_rows:
            return _Commit(commit_number, manifest, RowReader(self._directory, Manifest(manifest.settings)))
        row_reader = RowReader(self._directory, manifest, latest_commit.row_reader if latest_commit else None)
        row_reader.verify_sizes()
        if manifest.row_count:
            # The last row is blank if the segment was copied before data.mdb, during an add.
            row_reader.read_record(manifest.row_count - 1)
        for name, group in manifest.groups.items():
            if group.record_count:
                row_reader.groups[name].verify_sizes()
                row_reader.groups[name].read_record(group.record_count - 1)
        latest_commit = self._reference.latest_commit = _Commit(commit_number, manifest, row_reader)
        return latest_commit
