"""Finds, on every core, the rows that have no edited copy. They are most rows, and need no further search."""

from collections.abc import Generator, Iterable
from contextlib import closing

from imgindex.core.workers import Job, WorkerPool
from imgindex.search import copies
from imgindex.search.store_task import StoreTask
from imgindex.storage.filters import EntryFilter
from imgindex.storage.store import Store


def screen_rows(
    store: Store,
    generation: int,
    rows: Iterable[int | None],
    row_count: int,
    entry_filter: EntryFilter,
    worker_pool: WorkerPool,
) -> Generator[bool]:
    """Yield, for each of the `row_count` `rows`, whether it may have a copy that passes `entry_filter`.

    They are numbered as in `generation` of `store`, and searched by `worker_pool`. A row of None is not
    searched, and gives True, as does any error.
    """
    task = StoreTask(store, _may_have_copy, (generation, entry_filter))
    results = worker_pool.map_jobs(task, (Job(None, row) for row in rows), expected_job_count=row_count)
    with closing(results):
        yield from (result is not False for _, result in results)


def _may_have_copy(store: Store, row: int, options: tuple[int, EntryFilter]) -> bool:
    """Return whether `row` has a copy in the latest commit of `store`. `options` is (generation, filter)."""
    generation, entry_filter = options
    with store.open_snapshot() as snapshot:
        if snapshot.manifest.generation != generation or row >= snapshot.manifest.row_count:
            return True  # a compaction has renumbered the rows
        return copies.has_copy(snapshot, row, entry_filter.get_row_mask(snapshot))
