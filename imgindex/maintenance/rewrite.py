"""Rewriting an index's contents: in place to compact or repair it, or elsewhere to back it up."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError, RefusedError
from imgindex.core.metadata import encode_metadata
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.features.record import compute_checksums
from imgindex.indexes.editor import IndexEditor, edit_index, make_orphan_key
from imgindex.maintenance.partial_backups import reserve_copy_directory
from imgindex.maintenance.scanning import (
    find_dangling_keys,
    find_keyspace_problems,
    scan_entries,
    scan_group_records,
    scan_records,
    select_records,
)
from imgindex.storage import disk, distinct_marks, groups, keyspace, recovered, source_directories
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.connection import STORAGE_EXCEPTIONS, translate_error
from imgindex.storage.environments import DATA_FILE
from imgindex.storage.keyspace import Role
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.store import Store, create_store
from imgindex.storage.transactions import Snapshot

NO_ROW = -1

logger = logging.getLogger(__name__)


def compact_index(store: Store, progress: ProgressCallback) -> None:
    """Rewrite `store` without its deleted rows and records, if it has any, reporting to `progress`."""
    with store.open_transaction() as transaction:  # which also deletes files that a crash left behind
        if transaction.manifest.row_count == transaction.manifest.live_row_count and not any(
            transaction.scan_prefix(keyspace.RECORD_TOMBSTONES)
        ):
            return
    with edit_index(store, from_empty=True) as editor, store.open_snapshot() as snapshot:
        _copy_intact_data(snapshot, editor, progress)


def repair_index(store: Store, progress: ProgressCallback) -> list[str]:
    """Rebuild `store` from its intact entries and rows, reporting to `progress`.

    Returns the sorted keys that were dropped. Their metadata is kept until they are added again. A row
    whose record in a column group is damaged becomes pending in that group.
    """
    lost_keys = []

    def record_lost_entry(entry: CatalogEntry | None) -> None:
        """Report the key of `entry` as lost and keep its metadata. `entry` is None if it is unreadable."""
        if entry:
            lost_keys.append(entry.key)
        if entry and entry.metadata:
            editor.transaction.put(make_orphan_key(entry.key), encode_metadata(entry.metadata))

    with edit_index(store, from_empty=True) as editor, store.open_snapshot(with_rows=False) as snapshot:
        _copy_primary_data(snapshot, editor, record_lost_entry, lambda _: None, progress)
        if editor.transaction.manifest.key_count + len(lost_keys) < snapshot.manifest.key_count:
            lost_keys += find_dangling_keys(snapshot)
    return sorted(lost_keys)


def back_up_index(store: Store, target: Path, progress: ProgressCallback) -> None:
    """Write a compact copy of `store` to the new or empty directory `target`, reporting to `progress`.

    The copy is made beside `target` and then renamed, so an interrupted backup leaves nothing there.
    """
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise RefusedError(f"{target} is not empty: back up to a new or empty directory")
        if target.resolve().is_relative_to(store.directory.resolve()):
            raise RefusedError(f"{target} is inside the index: back up to a directory outside it")
        if os.path.ismount(target):
            raise RefusedError(f"{target} is a mount point: back up to a new directory inside it")
        target.parent.mkdir(parents=True, exist_ok=True)
        target = target.resolve()
        with reserve_copy_directory(target) as copy_directory:
            _write_copy(store, copy_directory, progress)
            os.chmod(copy_directory, store.directory.stat().st_mode | 0o700)
            if target.exists():  # Windows cannot rename over a directory, even an empty one
                target.rmdir()
            disk.rename_atomically(copy_directory, target)
    except STORAGE_EXCEPTIONS as error:
        raise translate_error(error, target) from error


def _write_copy(store: Store, directory: Path, progress: ProgressCallback) -> None:
    """Copy `store` to a new index in `directory`, reporting to `progress`.

    Its files close on return: Windows and SMB cannot rename a directory that holds an open file.
    """
    create_store(directory, store.settings, store.timeout)
    with closing(Store(directory, True, store.timeout)) as backup_store:
        with backup_store.lock_writers() as connection:
            connection.environment.reserve_space((store.directory / DATA_FILE).stat().st_size)
        with store.open_snapshot() as snapshot, edit_index(backup_store) as editor:
            _copy_intact_data(snapshot, editor, progress)
            _omit_recovered_records(editor)


def _omit_recovered_records(editor: IndexEditor) -> None:
    """Delete the positions of recovered records through the `editor` of a backup, which lacks their files."""
    if unlinked_count := recovered.count_images(editor.transaction):
        logger.warning(
            "the backup omits %s recovered images that have no key: add them, and back up again",
            f"{unlinked_count:,}",
        )
    for prefix in (keyspace.RECOVERED_RECORDS, keyspace.RECOVERED_FILES):
        editor.transaction.delete_prefix(prefix)


def _copy_intact_data(snapshot: Snapshot, editor: IndexEditor, progress: ProgressCallback) -> None:
    """Copy `snapshot` to `editor`, reporting to `progress`. Raises `DamagedError` for any damage."""

    def raise_damaged_error(entry: CatalogEntry | None) -> None:
        """Raise `DamagedError` for the row of `entry` or, if `entry` is None, for an unreadable entry."""
        part = f"the signature of {entry.key}" if entry else "an entry"
        raise DamagedError(f"{part} in {snapshot.directory} fails its checksum: {REPAIR_HINT}")

    def raise_problem(problem: str) -> None:
        """Raise `DamagedError` for the message `problem`."""
        raise DamagedError(f"{snapshot.directory} is damaged ({problem}): {REPAIR_HINT}")

    distinct_marks.verify_marks(snapshot)
    source_directories.load_sources(snapshot)  # verifies their checksums
    for problem in find_keyspace_problems(snapshot):
        raise_problem(problem)
    _copy_primary_data(snapshot, editor, raise_damaged_error, raise_problem, progress)


def _copy_primary_data(
    snapshot: Snapshot,
    editor: IndexEditor,
    on_damaged: Callable[[CatalogEntry | None], None],
    on_problem: Callable[[str], None],
    progress: ProgressCallback,
) -> None:
    """Copy all live, intact data of `snapshot` that is not derived to `editor`, reporting to `progress`.

    `on_damaged` is as for `_copy_rows`, and `on_problem` as for `scan_group_records`.
    """
    transaction = editor.transaction
    for prefix in keyspace.get_prefixes(Role.PRIMARY):
        for key, value in snapshot.scan_prefix(prefix):
            transaction.put(key, bytes(value))
    distinct_marks.copy_marks(snapshot, transaction)  # counts them, and corrects their checksums
    source_directories.delete_damaged_sources(transaction)
    transaction.manifest.format_1_row_count = snapshot.manifest.format_1_row_count  # for segment headers
    new_row_by_old = _copy_rows(snapshot, editor, on_damaged, progress)
    transaction.manifest.format_1_row_count = int(
        np.count_nonzero(new_row_by_old[: snapshot.manifest.format_1_row_count] != NO_ROW)
    )
    for prefix in keyspace.get_prefixes(Role.KEYED_BY_ROW):
        for key, value in snapshot.scan_prefix(prefix):
            row = int.from_bytes(key[1:5])
            if row < len(new_row_by_old) and new_row_by_old[row] != NO_ROW:
                transaction.put(keyspace.make_key(prefix, int(new_row_by_old[row])) + key[5:], bytes(value))
    for name, group in snapshot.manifest.groups.items():
        groups.create_group(transaction, name, group.dtype, group.parameters)
        for records in scan_group_records(snapshot, name, on_problem):
            new_rows = new_row_by_old[records["row"]]
            records["row"] = new_rows
            editor.put_records(name, select_records(records, np.flatnonzero(new_rows != NO_ROW).tolist()))
    progress(Progress("building the hierarchies", 0))


def _copy_rows(
    snapshot: Snapshot,
    editor: IndexEditor,
    on_damaged: Callable[[CatalogEntry | None], None],
    progress: ProgressCallback,
) -> NDArray[np.int32]:
    """Copy the entries and live rows of `snapshot` to `editor`, reporting to `progress`.

    Calls `on_damaged` with each entry whose row is damaged, and with None for each damaged entry.
    Returns each row's new number, or `NO_ROW`.
    """
    new_row_by_old = np.full(snapshot.manifest.row_count, NO_ROW, np.int32)
    for start, records in scan_records(snapshot):
        progress(Progress("copying", start, snapshot.manifest.row_count))
        is_intact = compute_checksums(records) == records["checksum"]
        intact_indices: list[int] = []
        for entry in scan_entries(snapshot, start, start + len(records)):
            if entry is None or not is_intact[entry.row - start]:
                on_damaged(entry)
                continue
            if intact_indices[-1:] != [entry.row - start]:
                intact_indices.append(entry.row - start)
            new_row = editor.transaction.manifest.row_count + len(intact_indices) - 1
            new_row_by_old[entry.row] = new_row
            editor.insert_entry(entry._replace(row=new_row))
        if intact_indices:
            editor.append_records(select_records(records, intact_indices))
        editor.transaction.changed_rows.clear()  # a new index builds its whole field index without them
    return new_row_by_old
