"""One run of `trash_duplicates`: plan the moves, then verify and make each, and remove the keys."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from imgindex.core import paths
from imgindex.core.errors import ImageError, MissingExtraError, RefusedError, UsageError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import Skipped, TrashedFile, TrashReport
from imgindex.core.results import Group
from imgindex.indexes.editor import edit_index
from imgindex.maintenance.mark_distinct import get_unique_keys
from imgindex.maintenance.trash import moves, safety
from imgindex.maintenance.trash.journal import Journal, open_journal
from imgindex.maintenance.trash.locks import lock_directories
from imgindex.storage import catalog
from imgindex.storage.catalog import FileStat
from imgindex.storage.connection import STORAGE_EXCEPTIONS, translate_error
from imgindex.storage.disk import resolve_path
from imgindex.storage.filters import PathLike
from imgindex.storage.store import Store

COMMIT_INTERVAL_SECONDS = 2.0  # keys are removed in batches, since each commit updates both trees

CONFLICT_FIELD = "trashed_duplicates"  # in a primary's metadata


class Verdict(Protocol):
    """The result of verifying a file against its primary."""

    @property
    def is_redundant(self) -> bool: ...
    @property
    def reason(self) -> str: ...


class TrashRun:
    def __init__(
        self,
        store: Store,
        keys: Iterable[PathLike] | None,
        to: PathLike | None,
        verify_redundant: Callable[[str, str], Verdict],
    ) -> None:
        """Prepare a run on `store`.

        `keys` limits the run to those files. `to` is the trash directory, or None for the system's.

        `verify_redundant(primary_path, path)` reads both files, and is called just before each move.
        """
        self._verify_redundant = verify_redundant
        self._store, self._report = store, TrashReport()
        self._named_keys = None if keys is None else get_unique_keys(keys)
        self._trash_directory = None if to is None else _resolve_trash_directory(store, to)

    def move_redundant_files(
        self,
        groups: Iterable[Group],
        dry_run: bool,
        confirm: Callable[[list[TrashedFile]], bool] | None,
        progress: ProgressCallback,
    ) -> TrashReport:
        """Move the redundant members of the lazy `groups`, unless `confirm` rejects the plan.

        Reports to `progress`, and returns the report. With `dry_run`, it lists the plan and nothing moves.
        """
        if dry_run:
            self._report.moved = self._plan_moves(groups)
            return self._report
        with self._open_journal():  # so that an interrupted run's keys are gone before the grouping
            pass
        planned_files = self._plan_moves(groups)
        if planned_files and (confirm is None or confirm(list(planned_files))):
            with self._open_journal() as journal:
                try:
                    self._move_files(planned_files, journal, progress)
                finally:
                    journal.remove_moved_keys()
        return self._report

    @contextmanager
    def _open_journal(self) -> Iterator[Journal]:
        """Open the journal, and remove the keys that an interrupted run left in it."""
        try:
            with open_journal(self._store) as journal:
                self._report.pruned += journal.remove_moved_keys()
                yield journal
        except STORAGE_EXCEPTIONS as error:
            raise translate_error(error, self._store.directory) from error

    def _plan_moves(self, groups: Iterable[Group]) -> list[TrashedFile]:
        """Return the files of `groups` to move, and report named or redundant files that must stay."""
        members = {member.key: (member, group.members[0].key) for group in groups for member in group.members}
        redundant_keys = [key for key, (member, _) in members.items() if member.status == "redundant"]
        planned_files = []
        with self._store.open_snapshot() as snapshot:
            for key in redundant_keys if self._named_keys is None else self._named_keys:
                if key in self._report.pruned:
                    continue
                with self._report_errors(key):
                    if key not in members:
                        is_indexed = catalog.find_entry(snapshot, key) is not None
                        raise RefusedError("in no group of duplicates" if is_indexed else "not in the index")
                    member, primary_key = members[key]
                    if member.status != "redundant":
                        raise RefusedError(f"its status is {member.status} ({member.reason})")
                    safety.check_movable(snapshot, key, primary_key, self._trash_directory)
                    planned_files.append(TrashedFile(key, primary_key, member.bytes, member.reason))
        return planned_files

    def _move_files(self, files: list[TrashedFile], journal: Journal, progress: ProgressCallback) -> None:
        """Move `files`, reporting to `progress`, and periodically remove the keys recorded in `journal`."""
        last_commit_time = time.monotonic()
        for done_count, file in enumerate(files):
            progress(Progress("moving", done_count, len(files)))
            with self._report_errors(file.key):
                self._report.moved.append(self._move_file(file, journal))
            if time.monotonic() > last_commit_time + COMMIT_INTERVAL_SECONDS:
                journal.remove_moved_keys()
                last_commit_time = time.monotonic()
        progress(Progress("moving", len(files), len(files)))

    def _move_file(self, file: TrashedFile, journal: Journal) -> TrashedFile:
        """Verify `file` against its primary, record it in `journal`, and move it, under directory locks.

        Returns `file`, with its destination if that is known.
        """
        pair = file.key, file.primary
        directories = [os.path.dirname(os.path.realpath(path)) for path in pair]
        if self._trash_directory is None:  # Send2Trash picks an unused name and renames in two steps
            directories.append(str(Path.home()))
        with lock_directories(directories, self._store.timeout):
            file_stats = _read_file_stats(pair)
            with self._store.open_snapshot() as snapshot:
                safety.check_movable(snapshot, *pair, self._trash_directory)
            safety.check_not_aliased(*pair)
            verdict = self._verify_redundant(file.primary, file.key)
            if not verdict.is_redundant:
                raise RefusedError(f"no longer redundant ({verdict.reason})")
            _merge_metadata(self._store, *pair)
            journal.append_key(file.key)
            if _read_file_stats(pair) != file_stats:
                raise RefusedError(f"it or {file.primary} changed during verification")
            if self._trash_directory is None:
                moves.move_to_system_trash(Path(file.key))
                return file
            destination = moves.move_to_directory(Path(file.key), self._trash_directory)
            return replace(file, destination=str(destination))

    @contextmanager
    def _report_errors(self, key: str) -> Iterator[None]:
        """Add an error that concerns only `key` to the report, so that the run continues."""
        is_named = self._named_keys is not None
        try:
            yield
        except (RefusedError, ImageError, MissingExtraError) as error:
            self._report.skipped.append(Skipped(key, str(error), is_named))
        except OSError as error:
            reason = (
                f"{os.fsdecode(error.filename)}: {paths.format_os_error(error)}"
                if error.filename
                else str(error)
            )
            self._report.failed.append(Skipped(key, reason, is_named))


def _resolve_trash_directory(store: Store, to: PathLike) -> Path:
    """Return `to` as an absolute path. Raises `UsageError` if it is a file or is inside `store`."""
    directory = resolve_path(to)
    if os.path.lexists(directory) and not directory.is_dir():
        raise UsageError(f"to must be a directory or a new path, got {str(directory)!r}")
    if directory.resolve().is_relative_to(store.directory.resolve()):
        raise UsageError(f"to must be outside the index, got {str(directory)!r}")
    return directory


def _read_file_stats(file_paths: Iterable[str]) -> list[FileStat]:
    """Return the current file stat of each of `file_paths`."""
    return [FileStat.from_stat(os.stat(path)) for path in file_paths]


def _merge_metadata(store: Store, key: str, primary_key: str) -> None:
    """Commit the metadata of `key` in `store` to `primary_key`, if it has any that the primary lacks.

    Values that conflict with the primary's go under `CONFLICT_FIELD`, by `key`.
    """
    with store.open_snapshot() as snapshot:
        entry, primary = catalog.find_entry(snapshot, key), catalog.find_entry(snapshot, primary_key)
    if entry and primary and entry.metadata.items() <= primary.metadata.items():
        return
    with edit_index(store) as editor:
        entry, primary = (catalog.find_entry(editor.transaction, each) for each in (key, primary_key))
        if not (entry and primary):
            raise RefusedError(f"it or {primary_key} is no longer an indexed file")
        merged = entry.metadata | primary.metadata
        if conflicts := {name: value for name, value in entry.metadata.items() if merged[name] != value}:
            merged[CONFLICT_FIELD] = {**merged.get(CONFLICT_FIELD, {}), key: conflicts}
        editor.delete_entry(primary)
        try:
            editor.insert_entry(primary._replace(metadata=merged))
        except UsageError as error:
            raise RefusedError(f"cannot merge its metadata into {primary_key}: {error}") from error
