"""The `Index` methods that find, mark and trash duplicates."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from imgindex.core.errors import UsageError
from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.core.reports import Skipped, TrashedFile, TrashReport
from imgindex.core.results import Group
from imgindex.core.workers import WorkerPool
from imgindex.index.base import IndexBase
from imgindex.storage.filters import EntryFilter, Near, PathLike, Under, Where


class DuplicateMethods(IndexBase):
    """A part of `Index`."""

    def duplicates(
        self,
        *,
        identical: bool = False,
        edits: bool = False,
        connected: bool = False,
        max_distance: float | None = None,
        offline: bool = False,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        keep_under: Under = None,
        redundant_under: Under = None,
        on_left_out: Callable[[Skipped], None] | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[Group]:
        """Lazily yield groups of resized, re-encoded or reoriented copies, each with its primary first.

        - `identical`: group only images with the same bytes.
        - `edits`: also group edited copies, such as crops.
        - `connected`: yield whole connected components of copies, edits included, from stored data alone.
          No member is redundant.
        - `max_distance`: the maximum "auto" distance from the primary.
        - `offline`: use only stored data. Otherwise a missing or changed file is excluded.
        - `under`, `where`, `near`: a directory or several, field conditions, and (latitude, longitude, km).
        - `keep_under`: directories in which no file is redundant.
        - `redundant_under`: if given, the only directories in which a file can be redundant.
        - `on_left_out`: called with a `Skipped` for each excluded file, which is otherwise logged.
        - `progress`: called with each `Progress`.
        """
        from imgindex.search.duplicates import components, grouping, scopes

        directories = scopes.resolve_scopes(keep_under, redundant_under)
        options = grouping.DuplicateOptions(
            identical,
            edits,
            max_distance,
            offline,
            EntryFilter.from_arguments(under, where, near),
            *directories,
        )
        if connected:
            return components.find_connected_groups(self._store, options, progress or ignore_progress)
        return grouping.find_duplicate_groups(
            self._store, options, on_left_out, progress or ignore_progress, WorkerPool(self._worker_count)
        )

    def verify_group(self, keep: PathLike, keys: Iterable[PathLike]) -> Group:
        """Read the files now, and return `keep`, then each of `keys` with its status relative to `keep`."""
        from imgindex.maintenance.mark_distinct import get_unique_keys
        from imgindex.search.duplicates.group_verification import verify_group

        with self._store.open_snapshot() as snapshot:
            return verify_group(snapshot, get_unique_keys([keep, *get_unique_keys(keys)]))

    def mark_distinct(self, keys: Iterable[PathLike], *, undo: bool = False) -> int:
        """Record that no two of `keys` are duplicates, or `undo` that. Return the count of pairs changed."""
        from imgindex.maintenance import mark_distinct

        return mark_distinct.mark_distinct(self._store, keys, undo)

    def trash_duplicates(
        self,
        keys: Iterable[PathLike] | None = None,
        *,
        keep: PathLike | None = None,
        to: PathLike | None = None,
        dry_run: bool = False,
        confirm: Callable[[list[TrashedFile]], bool] | None = None,
        progress: ProgressCallback | None = None,
        **criteria: Any,
    ) -> TrashReport:
        """Move redundant files to the system's trash, remove their keys, and report on each file.

        - `keys`: if given, only these files may be moved.
        - `keep`: compare `keys` with this file, as `verify_group` does, instead of scanning for groups.
        - `to`: a directory to move them to instead, each under its full path.
        - `dry_run`: report the planned moves, and change nothing.
        - `confirm`: receives the planned moves, and returns whether to make them.
        - `progress`: called with each `Progress`.
        - `criteria`: the keyword arguments of `duplicates`.
        """
        from imgindex.maintenance.mark_distinct import get_unique_keys
        from imgindex.maintenance.trash.run import TrashRun
        from imgindex.search.duplicates.redundancy import verify_redundant

        if keep is None:
            groups = self.duplicates(progress=progress, **criteria)
        elif keys is None or criteria:
            raise UsageError(f"keep={keep!r} requires keys, and takes none of the arguments of duplicates")
        else:
            keys = get_unique_keys(keys)
            groups = iter([self.verify_group(keep, keys)])
        run = TrashRun(self._store, keys, to, verify_redundant)
        return run.move_redundant_files(groups, dry_run, confirm, progress or ignore_progress)
