"""The backfill: reads each indexed file that has pending values once, and commits every few seconds.

It keeps no state of its own. What is pending follows from the index, so running it again resumes it.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from imgindex.core.errors import Error, ImageError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import BackfillReport, Skipped
from imgindex.core.workers import TARGET_CHUNK_BYTES, Job, WorkerPool
from imgindex.features import extraction, record
from imgindex.features.vectors import VECTOR_GROUP
from imgindex.indexes.editor import edit_index
from imgindex.ingest import backfill_tasks
from imgindex.ingest.backfill_tasks import BackfillTask, ComputedValues
from imgindex.storage import catalog
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.file_presence import is_path_missing
from imgindex.storage.filters import EntryFilter
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

COMMIT_INTERVAL_SECONDS = 3.0
MAX_KEYS_PER_COMMIT = 4096
MIN_VECTOR_JOB_BYTES = TARGET_CHUNK_BYTES // 4  # a model is slow on any file, so a chunk holds few
PLAN_BATCH_SIZE = 256  # keys looked up in one snapshot


class _Request(NamedTuple):
    """A file to read, the content that it must have, and the names of its pending tasks."""

    path: str
    content_id: bytes
    task_names: list[str]


class Backfill:
    """One run: `queue_entry` selects the files, and `run_queued` reads them."""

    def __init__(self, store: Store) -> None:
        """Prepare to backfill `store`, which must be writable."""
        store.require_writable()
        self._store, self.report = store, BackfillReport()
        with store.open_snapshot() as snapshot:
            self.tasks = backfill_tasks.list_runnable_tasks(snapshot)
        self._queued_keys: list[str] = []
        self._results: list[ComputedValues] = []

    def list_pending_names(self, snapshot: Snapshot, entry: CatalogEntry) -> list[str]:
        """Return the names of the tasks that are pending for `entry` in `snapshot`."""
        return [task.name for task in self.tasks if task.is_pending(snapshot, entry)]

    def is_row_pending(self, snapshot: Snapshot, row: int) -> bool:
        """Return whether `row` has pending values in `snapshot`, whatever its entries have."""
        return bool(self.list_pending_names(snapshot, CatalogEntry("", row, {}, None, file_metadata={})))

    def queue_entry(self, snapshot: Snapshot, entry: CatalogEntry) -> None:
        """Queue `entry` if it is a file with pending values in `snapshot`."""
        if self.tasks and entry.file_stat and self.list_pending_names(snapshot, entry):
            self._queued_keys.append(entry.key)

    def run_matching(
        self, entry_filter: EntryFilter, worker_pool: WorkerPool, progress: ProgressCallback
    ) -> BackfillReport:
        """Backfill the files that match `entry_filter` on `worker_pool`, calling `progress`."""
        with self._store.open_snapshot() as snapshot:
            if any(task.count_pending(snapshot) for task in self.tasks):
                progress(Progress("finding pending images", 0))
                for entry in entry_filter.select_entries(snapshot):
                    self.queue_entry(snapshot, entry)
        self.run_queued(worker_pool, progress)
        with self._store.open_snapshot() as snapshot:
            self.report.pending = backfill_tasks.count_pending(snapshot)
        return self.report

    def run_queued(self, worker_pool: WorkerPool, progress: ProgressCallback) -> None:
        """Compute and commit the queued files' pending values on `worker_pool`, calling `progress`.

        On any exception, the values already computed are committed before it propagates.
        """
        if not self._queued_keys:
            return
        total_count, commit_deadline = len(self._queued_keys), time.monotonic() + COMMIT_INTERVAL_SECONDS
        results = worker_pool.map_jobs(
            partial(_read_and_compute, self.tasks), self._plan_jobs(), expected_job_count=total_count
        )
        try:
            with closing(results):
                for done_count, (key, result) in enumerate(results, 1):
                    if isinstance(result, ImageError):
                        self.report.skipped.append(Skipped(key, str(result)))
                    elif isinstance(result, Error):
                        raise result
                    elif result:
                        self._results.append(result)
                    if time.monotonic() > commit_deadline or len(self._results) >= MAX_KEYS_PER_COMMIT:
                        self._commit_results()
                        commit_deadline = time.monotonic() + COMMIT_INTERVAL_SECONDS
                    progress(Progress("backfilling", done_count, total_count))
        finally:
            self._commit_results()

    def _plan_jobs(self) -> Iterator[Job[str]]:
        """Yield a job for each queued key. It has no argument if its file is missing or needs no work."""
        for keys in itertools.batched(self._queued_keys, PLAN_BATCH_SIZE, strict=False):
            with self._store.open_snapshot() as snapshot:
                jobs = [self._plan_job(snapshot, key) for key in keys]
            for job in jobs:
                if job.argument and is_path_missing(job.context):
                    self.report.offline += 1
                    yield Job(job.context, None)
                else:
                    yield job

    def _plan_job(self, snapshot: Snapshot, key: str) -> Job[str]:
        """Return the job for the pending values of `key` in `snapshot`."""
        entry = catalog.find_entry(snapshot, key)
        if not (entry and entry.file_stat and (task_names := self.list_pending_names(snapshot, entry))):
            return Job(key, None)
        request = _Request(key, backfill_tasks.read_content_id(snapshot, entry), task_names)
        min_size = MIN_VECTOR_JOB_BYTES if VECTOR_GROUP.name in task_names else 0
        return Job(key, request, max(entry.file_stat.size, min_size))

    def _commit_results(self) -> None:
        """Commit the computed values, if there are any."""
        results, self._results = self._results, []
        if results:
            with edit_index(self._store) as editor:
                backfill_tasks.store_results(editor, self.tasks, results)
            self.report.updated += sum(bool(result.value_by_name) for result in results)


def _read_and_compute(tasks: list[BackfillTask], request: _Request) -> ComputedValues:
    """Read the file of `request`, and return the values of those of `tasks` that it names. Runs on a worker.

    Raises `ImageError` if the file is unreadable, or is not the one that was indexed.
    """
    from imgindex.imaging import source

    content = source.read_file(request.path)[0]
    if record.make_content_id(len(content), source.compute_digest(content)) != request.content_id:
        raise ImageError("the file has changed since it was indexed: add it again")
    pending_tasks = [task for task in tasks if task.name in request.task_names]
    value_by_name = backfill_tasks.compute_values(
        pending_tasks, extraction.SourceImage(content), request.path
    )
    return ComputedValues(request.path, request.content_id, value_by_name)
