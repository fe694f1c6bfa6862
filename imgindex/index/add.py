"""The `Index` methods that add images."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from imgindex.core.errors import UsageError
from imgindex.core.metadata import check_metadata
from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.core.reports import AddReport, BackfillReport
from imgindex.core.type_aliases import Executor, ImageLike, OnDuplicate, OnError
from imgindex.core.workers import WorkerPool
from imgindex.features.extraction import Signature
from imgindex.index.base import IndexBase, should_raise
from imgindex.storage.filters import EntryFilter, PathLike, Under


class AddMethods(IndexBase):
    """A part of `Index`."""

    def add(
        self,
        paths: PathLike | Iterable[PathLike] | None = None,
        *,
        exclude: Sequence[str] = (),
        metadata: Mapping[str, Any] | None = None,
        label_field: str | None = None,
        manifest: PathLike | None = None,
        prune: bool = False,
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
    ) -> AddReport:
        """Add image files, each keyed by its absolute path. Unreadable files are reported, not raised.

        - `paths`: a file or directory, or several. Directories are walked recursively. With neither `paths`
          nor `manifest`, the directories of earlier calls are rescanned, each with its own options.
        - `exclude`: globs for the files and directories to skip.
        - `metadata`: fields to merge into each file's metadata.
        - `label_field`: the metadata field that receives each file's parent directory name.
        - `manifest`: a CSV file. Its `path` column names files to add, and the others are their metadata.
        - `prune`: afterwards, remove the entries under `paths` whose files are missing.
        - `executor`: runs feature extraction instead of the local worker processes.
        - `progress`: called with each `Progress`.
        """
        from imgindex.ingest import file_selection, pipeline
        from imgindex.maintenance import keys

        worker_pool, metadata = WorkerPool(self._worker_count, executor), check_metadata(metadata)
        progress = progress or ignore_progress
        prune_keys = partial(keys.prune_entries, self._store, dry_run=False, force=False, progress=progress)
        selection = file_selection.select_files(self._store, paths, exclude, metadata, label_field, manifest)
        return pipeline.add_files(
            self._store, selection, prune_keys if prune else None, worker_pool, progress
        )

    def add_images(
        self,
        items: Iterable[
            tuple[str, ImageLike | Signature] | tuple[str, ImageLike | Signature, Mapping[str, Any] | None]
        ],
        *,
        on_error: OnError = "raise",
        on_duplicate: OnDuplicate = "add",
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
    ) -> AddReport:
        """Add images under the application's own keys, and return the count of each outcome.

        - `items`: (key, image) or (key, image, metadata) tuples, read lazily. An image may be a `Signature`.
        - `on_error`: for an invalid item, "raise" after committing the earlier ones, or "report" and skip it.
        - `on_duplicate`: for a copy of another key's image, "add" it, "skip" and report it, or "raise"
          `DuplicateError` after committing the earlier items. The check is atomic with the insert.
        - `executor`: runs feature extraction instead of the local worker processes.
        - `progress`: called with each `Progress`.
        """
        from imgindex.ingest import pipeline

        if on_duplicate not in ("add", "skip", "raise"):
            raise UsageError(f"on_duplicate must be 'add', 'skip' or 'raise', got {on_duplicate!r}")
        duplicate_policy = None
        if on_duplicate != "add":
            from imgindex.ingest.duplicate_check import DuplicatePolicy
            from imgindex.search.query import find_copy_rows

            duplicate_policy = DuplicatePolicy(find_copy_rows, should_raise=on_duplicate == "raise")
        worker_pool = WorkerPool(self._worker_count, executor)
        return pipeline.add_images(
            self._store,
            items,
            should_raise(on_error),
            duplicate_policy,
            worker_pool,
            progress or ignore_progress,
        )

    def backfill(
        self,
        *,
        under: Under = None,
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
    ) -> BackfillReport:
        """Read the indexed files that have pending or outdated values, and store those values.

        - `under`: only the files in these directories.
        - `executor`: reads the files instead of the local worker processes.
        - `progress`: called with each `Progress`.
        """
        from imgindex.ingest.backfill import Backfill

        worker_pool = WorkerPool(self._worker_count, executor)
        return Backfill(self._store).run_matching(
            EntryFilter.from_arguments(under), worker_pool, progress or ignore_progress
        )
