"""The add pipeline: plan jobs, extract features in parallel, and commit every few seconds."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from imgindex.core.errors import (
    DuplicateError,
    Error,
    ImageError,
    MissingExtraError,
    RefusedError,
    UsageError,
)
from imgindex.core.paths import make_absolute
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import AddReport, Skipped
from imgindex.core.workers import POOL_STARTUP_SECONDS, WorkerPool
from imgindex.features.extraction import estimate_memory_bytes
from imgindex.ingest import batch_commit
from imgindex.ingest.backfill import Backfill
from imgindex.ingest.file_selection import FileSelection
from imgindex.ingest.location_tracker import LocationTracker
from imgindex.ingest.pending_images import ExtractionResult, PendingImage, compile_kernels, read_and_extract
from imgindex.ingest.planner import AddJob, FilePlanner, plan_image_jobs
from imgindex.ingest.walk import FoundFile, walk_paths
from imgindex.storage import vectors
from imgindex.storage.file_presence import MountChecker, is_path_missing
from imgindex.storage.filters import EntryFilter
from imgindex.storage.source_directories import SourceChanges
from imgindex.storage.store import Store

if TYPE_CHECKING:
    from imgindex.ingest.duplicate_check import DuplicatePolicy

COMMIT_INTERVAL_SECONDS = 3.0
MAX_BYTES_PER_COMMIT = 128 << 20
MAX_KEYS_PER_COMMIT = 16384
MAX_CHECKED_KEYS_PER_COMMIT = 64  # with a duplicate policy, the images of one batch are compared pairwise


def add_files(
    store: Store,
    selection: FileSelection,
    prune: Callable[[list[EntryFilter]], list[str]] | None,
    worker_pool: WorkerPool,
    progress: ProgressCallback,
) -> AddReport:
    """Add the files in `selection` to `store`, and return the report.

    `progress` is as in `Index.add`, and `worker_pool` extracts the features.
    `prune`, if given, receives a filter for each path and returns the pruned keys.
    """
    paths = selection.paths
    run = _AddRun(store, progress, raise_errors=False)
    run.source_changes = selection.source_changes
    planner = FilePlanner(
        store,
        selection,
        run.report,
        run.location_tracker,
        run.backfill,
        lambda: run.report_progress(planner.total_count),
    )
    is_single_file = len(paths) == 1 and not os.path.isdir(paths[0])
    jobs = batch_commit.defer_replacements(planner.plan_jobs(selection.walk_files()))
    run.run_jobs(jobs, worker_pool, math.inf if is_single_file else 0)
    run.backfill.run_queued(worker_pool, progress)
    _warn_about_pending_vectors(store, run.report)
    run.report.skipped += [
        Skipped(make_absolute(path), "it held indexed images and now has none: is it mounted?", named=True)
        for path in paths
        if os.path.isdir(path) and _is_unmounted(store, path)
    ]
    if prune:
        entry_filters = [EntryFilter.from_arguments(path) for path in paths if path and "\0" not in path]
        try:
            run.report.pruned = len(prune(entry_filters))
        except RefusedError as error:
            error.report = run.report
            raise
    return run.report


def add_images(
    store: Store,
    items: Iterable[Any],
    raise_errors: bool,
    duplicate_policy: DuplicatePolicy | None,
    worker_pool: WorkerPool,
    progress: ProgressCallback,
) -> AddReport:
    """Add the (key, image[, metadata]) `items` to `store` using `worker_pool`, and return the report.

    An invalid item raises if `raise_errors`, or else is reported. A `duplicate_policy` rejects copies.
    `progress` is called after each item.
    """
    run = _AddRun(store, progress, raise_errors, duplicate_policy)
    run.run_jobs(plan_image_jobs(store, items, run.backfill), worker_pool, POOL_STARTUP_SECONDS)
    _warn_about_pending_vectors(store, run.report)
    return run.report


def _warn_about_pending_vectors(store: Store, report: AddReport) -> None:
    """Warn if `report` has new images, and `store` has a model that cannot run here."""
    if report.added or report.updated:
        with store.open_snapshot() as snapshot:
            model = vectors.find_model(snapshot)
        if model and model.fingerprint and (problem := model.find_problem()):
            logging.getLogger("imgindex").warning("the vectors stay pending, because %s", problem)


def _is_unmounted(store: Store, directory: str) -> bool:
    """Return whether `directory` has no images, and its files in `store` are on an unmounted volume."""
    if any(isinstance(entry, FoundFile) for entry in walk_paths([directory])):
        return False
    mount_checker = MountChecker(store)
    with store.open_snapshot() as snapshot:
        return any(
            entry.file_stat and is_path_missing(entry.key) and mount_checker.find_unmounted_directory(entry)
            for entry in EntryFilter.from_arguments(directory).select_entries(snapshot)
        )


class _AddRun:
    """The state of one add: its report, and the images that await the next commit."""

    def __init__(
        self,
        store: Store,
        progress: ProgressCallback,
        raise_errors: bool,
        duplicate_policy: DuplicatePolicy | None = None,
    ) -> None:
        """Start an add to `store` that calls `progress`.

        Invalid images raise if `raise_errors`, and a `duplicate_policy` rejects copies.
        """
        store.require_writable()
        self._store, self._progress, self._raise_errors = store, progress, raise_errors
        self._duplicate_policy = duplicate_policy
        self._max_key_count = MAX_CHECKED_KEYS_PER_COMMIT if duplicate_policy else MAX_KEYS_PER_COMMIT
        self.source_changes: SourceChanges = {}  # for the next commit
        self.report = AddReport()
        self.location_tracker = LocationTracker()
        self.backfill = Backfill(store)
        self._pending_images: list[PendingImage] = []
        self._pending_bytes = 0
        self._commit_deadline = math.inf
        self._total_count: int | None = None

    def run_jobs(self, jobs: Iterable[AddJob], worker_pool: WorkerPool, inline_seconds: float) -> None:
        """Run `jobs`, in this process for `inline_seconds` and then on `worker_pool`, and commit them.

        On any exception, the images already extracted are committed before it propagates.
        """
        settings = self._store.settings
        results = worker_pool.map_jobs(
            partial(read_and_extract, settings, tasks=self.backfill.tasks),
            jobs,
            inline_seconds,
            partial(compile_kernels, settings),
        )
        try:
            with closing(results):
                for pending_image, result in results:
                    self._handle_result(
                        *(pending_image if isinstance(pending_image, tuple) else (pending_image, result))
                    )
            self._commit_pending()
        except BaseException:
            if self._pending_images:
                self._commit_pending(recluster=False)
            raise

    def report_progress(self, total_count: int | None) -> None:
        """Call the progress callback with the count of processed images and `total_count`, if known."""
        self._total_count, report = total_count, self.report
        done_count = report.added + report.unchanged + report.updated + report.moved + len(report.skipped)
        self._progress(Progress("adding", done_count + len(self._pending_images), total_count))

    def _handle_result(self, pending_image: PendingImage, result: ExtractionResult | Error | None) -> None:
        """Queue `pending_image`, and commit if the batch has reached its time, byte or key limit.

        `result` is the worker's result or error, or None if nothing had to be extracted.
        """
        if isinstance(result, Error):
            self._handle_error(pending_image, result)
        else:
            if result:
                pending_image.content_id, pending_image.record = result.content_id, result.record
                pending_image.source, pending_image.value_by_name = None, result.value_by_name
                if result.file_metadata is not None:
                    pending_image.file_metadata = result.file_metadata
            self._pending_images.append(pending_image)
            self._pending_bytes += estimate_memory_bytes(pending_image.record or pending_image.source)
            self._commit_deadline = min(self._commit_deadline, time.monotonic() + COMMIT_INTERVAL_SECONDS)
        if (
            time.monotonic() > self._commit_deadline
            or self._pending_bytes > MAX_BYTES_PER_COMMIT
            or len(self._pending_images) >= self._max_key_count
        ):
            self._commit_pending()
        self.report_progress(self._total_count)

    def _commit_pending(self, recluster: bool = True) -> None:
        """Commit the pending images, locations and source directories, and update the report.

        `recluster` is whether to rebuild stale subtrees too.
        """
        location_records = self.location_tracker.pending_records
        if not self._pending_images and not location_records and not self.source_changes:
            return
        try:
            count_by_outcome, errors = batch_commit.commit_batch(
                self._store,
                self.backfill,
                self._pending_images,
                location_records,
                self.source_changes,
                recluster,
                self._duplicate_policy,
            )
        except Exception:  # not Ctrl-C, after which the batch is tried again
            self._pending_images = []
            raise
        self._pending_images, self._pending_bytes, self._commit_deadline = [], 0, math.inf
        location_records.clear()
        self.source_changes = {}
        for outcome, count in count_by_outcome.items():
            setattr(self.report, outcome, getattr(self.report, outcome) + count)
        for pending_image, error in errors:
            self._handle_error(pending_image, error)

    def _handle_error(self, pending_image: PendingImage, error: Error) -> None:
        """Report `pending_image` as skipped because of `error`, or raise.

        It raises if the run raises errors, or if `error` is not specific to the image.
        """
        if (
            isinstance(error, DuplicateError)
            and self._duplicate_policy
            and not self._duplicate_policy.should_raise
        ):
            reason = f"a copy of {error.existing_key}"
            self.report.skipped.append(Skipped(error.key, reason, True, existing_key=error.existing_key))
            return
        if not isinstance(error, ImageError | MissingExtraError | UsageError):
            raise error
        if self._raise_errors:
            error_type = UsageError if isinstance(error, UsageError) else ImageError
            raise error_type(f"cannot add {pending_image.key[:200]}: {error}") from error
        extra = error.extra if isinstance(error, MissingExtraError) else None
        self.report.skipped.append(Skipped(pending_image.key, str(error), pending_image.named, extra))
