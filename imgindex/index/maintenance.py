"""The `Index` methods that rebuild, check, compact and back up the index."""

from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.core.reports import CheckReport
from imgindex.index.base import IndexBase
from imgindex.storage.disk import resolve_path
from imgindex.storage.filters import PathLike


class MaintenanceMethods(IndexBase):
    """A part of `Index`."""

    def rebuild(self) -> None:
        """Rebuild the tree and the dendrogram. Adding and removing already update both incrementally."""
        from imgindex.indexes.editor import edit_index

        with edit_index(self._store, rebuild=True):
            pass

    def check(self, *, repair: bool = False, progress: ProgressCallback | None = None) -> CheckReport:
        """Verify every checksum and invariant, and return the problems found.

        - `repair`: if there are problems, rebuild the index from its intact data.
        - `progress`: called with each `Progress`.
        """
        from imgindex.maintenance import integrity, rewrite

        report = integrity.check_index(self._store, progress or ignore_progress)
        if repair and not report.ok:
            return CheckReport(
                report.problems, rewrite.repair_index(self._store, progress or ignore_progress), repaired=True
            )
        return report

    def compact(self, *, progress: ProgressCallback | None = None) -> None:
        """Reclaim the disk space of removed images, calling `progress` with each `Progress`."""
        from imgindex.maintenance import rewrite

        rewrite.compact_index(self._store, progress or ignore_progress)

    def backup(self, target: PathLike, *, progress: ProgressCallback | None = None) -> None:
        """Write a compacted copy of the latest commit, without blocking writers.

        - `target`: a new or empty directory.
        - `progress`: called with each `Progress`.
        """
        from imgindex.maintenance import rewrite

        rewrite.back_up_index(self._store, resolve_path(target), progress or ignore_progress)
