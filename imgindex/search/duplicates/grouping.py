"""Group duplicate images. docs/duplicates.md describes the method.

Stored fingerprints propose the copies of each image, largest image first. Comparing their files then selects
the group's primary, and decides which of the others are redundant.
"""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING, Literal

import numpy as np

from imgindex.core.errors import UsageError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import Skipped
from imgindex.core.results import Group, Member, Status, merge_file_metadata
from imgindex.core.workers import WorkerPool
from imgindex.search.duplicates.file_inspection import DistinctFile, FileInspector
from imgindex.search.duplicates.row_verifier import RowVerifier
from imgindex.search.duplicates.source_attribution import MAX_CONSECUTIVE_MISMATCHES, GroupAssigner
from imgindex.search.query import check_max_distance
from imgindex.storage import catalog
from imgindex.storage.filters import EntryFilter
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

if TYPE_CHECKING:
    from imgindex.search.copies import CopyFinder, CopyMatch

PROGRESS_INTERVAL = 0.1  # seconds; one image can take a thousand times as long as another


@dataclass(frozen=True)
class DuplicateOptions:
    """The validated arguments of `Index.duplicates`."""

    identical: bool
    edits: bool
    max_distance: float | None
    offline: bool
    filter: EntryFilter
    keep_under: tuple[str, ...] = ()  # absolute directories whose files are never redundant
    redundant_under: tuple[str, ...] = ()  # if any, only files in these may be redundant

    def __post_init__(self) -> None:
        if self.identical and self.edits:
            raise UsageError("ask for identical files or for edited copies, not both")
        check_max_distance(self.max_distance)

    def is_near_enough(self, copy: CopyMatch) -> bool:
        """Return whether `copy` is within `max_distance`."""
        return self.max_distance is None or copy.distance <= self.max_distance


def find_duplicate_groups(
    store: Store,
    options: DuplicateOptions,
    on_left_out: Callable[[Skipped], None] | None,
    progress: ProgressCallback,
    worker_pool: WorkerPool,
) -> Iterator[Group]:
    """Yield the groups that `options` select in the latest commit of `store`, reporting to `progress`.

    Missing and changed files go to `on_left_out`, or else to the log. `worker_pool` searches for edits.
    """
    with store.open_snapshot() as snapshot:
        scan = _Scan(snapshot, options, on_left_out or _log_skipped, progress)
        with closing(scan.screen_rows(store, worker_pool)) as screening_results:
            yield from scan.generate_groups(screening_results)


def _log_skipped(skipped: Skipped) -> None:
    """Warn on the `imgindex` logger that the file `skipped` is in no group."""
    logging.getLogger("imgindex").warning("left out %r: %s", skipped.path, skipped.reason)


class _Scan:
    """The state of one search for duplicates."""

    def __init__(
        self,
        snapshot: Snapshot,
        options: DuplicateOptions,
        on_left_out: Callable[[Skipped], None],
        progress: ProgressCallback,
    ) -> None:
        self._snapshot, self._options, self._progress = snapshot, options, progress
        self._next_progress_time = 0.0
        inspector = FileInspector(options.offline, options.keep_under, options.redundant_under, on_left_out)
        self._verifier = RowVerifier(snapshot, options.filter, inspector, options.offline)

        options.filter.log_warnings(snapshot)
        rows = options.filter.select_rows(snapshot)
        sources = self._sources = snapshot.row_reader.read_range("source", 0, snapshot.manifest.row_count)
        pixel_counts = sources["width"].astype(np.int64) * sources["height"]
        order = -sources["bytes"][rows].astype(np.int64), -pixel_counts[rows], sources["raw"][rows] == 0
        self._ranked_rows = rows[np.lexsort(order)]  # RAW first, then by pixels, then by bytes
        self._ranks = np.full(len(sources), -1)
        self._ranks[self._ranked_rows] = np.arange(len(rows))
        self._is_available = self._ranks >= 0  # whether a row may still join a group
        self._is_finished = np.zeros(len(sources), bool)  # whether it has been a primary or a member

        self._find_copies: CopyFinder = lambda row: ()
        self._assigner: GroupAssigner | None = None
        if not options.identical:
            from imgindex.search import copies

            if options.edits:
                self._find_copies = copies.make_edit_finder(snapshot, self._is_available)
            else:
                finder = copies.NearDuplicateFinder(
                    snapshot, self._is_available, lambda done: self._report_progress("reading", done)
                )
                self._assigner = GroupAssigner(finder, self._is_available, self._ranks, pixel_counts)
                self._find_copies = self._assigner.find_copies

    def screen_rows(self, store: Store, worker_pool: WorkerPool) -> Generator[bool]:
        """Yield whether each ranked row may have a copy. Edits are searched in `store` by `worker_pool`."""
        row_count = len(self._ranked_rows)
        if not self._options.edits:
            yield from repeat(True, row_count)
            return
        from imgindex.search.duplicates.edit_screening import screen_rows

        rows = (None if self._is_finished[row] else row for row in map(int, self._ranked_rows))
        generation = self._snapshot.manifest.generation
        yield from screen_rows(store, generation, rows, row_count, self._options.filter, worker_pool)

    def generate_groups(self, screening_results: Iterable[bool]) -> Iterator[Group]:
        """Try each row as a primary. A row that another replaces as primary is tried again afterward.

        `screening_results` is from `screen_rows`.
        """
        for done, (row, may_have_copy) in enumerate(
            zip(map(int, self._ranked_rows), screening_results, strict=True)
        ):
            self._report_progress("comparing", done)
            stack = [row]
            while stack:
                primary = stack.pop()
                if self._is_finished[primary]:
                    continue
                self._is_available[primary] = False
                copies: Iterator[CopyMatch] = filter(
                    self._options.is_near_enough, self._find_copies(primary) if may_have_copy else ()
                )
                nearest = next(copies, None)
                has_candidates = nearest or len(catalog.get_row_keys(self._snapshot, [primary])) > 1
                if has_candidates and self._verifier.get_files(primary):
                    copies = chain([nearest] if nearest else [], copies)
                    best, accepted = self._verify_copies(primary, copies, stack)
                    if best != primary:
                        self._is_available[primary] = True
                        stack += [primary, best]
                        continue
                    if len(members := self._build_members(primary, accepted)) > 1:
                        yield Group(members)
                self._is_finished[primary] = True
        self._progress(Progress("comparing", len(self._ranked_rows), len(self._ranked_rows)))

    def _verify_copies(
        self, primary: int, copies: Iterable[CopyMatch], replaced: list[int]
    ) -> tuple[int, list[CopyMatch]]:
        """Return the best primary among `primary` and its `copies`, and the copies that belong in its group.

        `copies` is sorted by distance. The `replaced` rows cannot become the primary again.
        """
        verifier, best, accepted, mismatch_count = self._verifier, primary, [], 0
        for copy in copies:
            if (
                copy.is_near_duplicate
                and copy.row not in replaced
                and verifier.is_better_primary(copy.row, best)
            ):
                best, mismatch_count = copy.row, 0
            elif self._options.edits or not verifier.are_different(best, copy.row):
                accepted.append(copy)
                mismatch_count = 0
            elif (mismatch_count := mismatch_count + 1) == MAX_CONSECUTIVE_MISMATCHES:
                break
        return best, accepted

    def _build_members(self, primary: int, copies: list[CopyMatch]) -> list[Member]:
        """Return the group of `primary`, given its verified `copies`, and take their rows out of the scan."""
        verifier = self._verifier
        if self._assigner:
            followers = filter(
                self._options.is_near_enough, self._assigner.take_deferred_copies(primary, copies)
            )
            copies += [copy for copy in followers if not verifier.are_different(primary, copy.row)]
            copies = self._assigner.filter_members(primary, copies, verifier.has_different_image)
        first, *identical = verifier.get_files(primary)
        reason = first.protection_reason or (
            "the best file" if verifier.is_readable(primary) else "the largest image"
        )
        members = [self._make_member(first, "primary", 0.0, "keep", reason)]
        members += self._classify_files(identical, None, first)
        rows = [primary]
        for copy in sorted(copies, key=lambda copy: self._ranks[copy.row]):
            if verifier.is_marked_distinct(copy.row, rows):
                continue
            if row_members := self._classify_files(verifier.get_files(copy.row), copy, first):
                members += row_members
                rows.append(copy.row)
                self._is_available[copy.row], self._is_finished[copy.row] = False, True
        return members

    def _classify_files(
        self, files: list[DistinctFile], copy: CopyMatch | None, first: DistinctFile
    ) -> list[Member]:
        """Return as members the `files` of `copy`, or of the row of `first` if `copy` is None.

        Files to keep are included only when edits were requested.
        """
        members = []
        for file in files:
            status, reason = self._decide_status(file, copy, first)
            if status != "keep" or self._options.edits:
                distance = copy.distance if copy else 0.0
                members.append(
                    self._make_member(file, "copy" if copy else "identical", distance, status, reason)
                )
        return members

    def _decide_status(
        self, file: DistinctFile, copy: CopyMatch | None, first: DistinctFile
    ) -> tuple[Status, str]:
        """Return the status of `file` in the group of `first`, and why. `copy` is None if identical."""
        if copy and not copy.is_near_duplicate:
            return "keep", "is an edited copy"
        return self._verifier.decide_status(file, first)

    def _make_member(
        self,
        file: DistinctFile,
        relation: Literal["primary", "identical", "copy"],
        distance: float,
        status: Status,
        reason: str,
    ) -> Member:
        """Return `file` as a member with this `relation`, `distance`, `status` and `reason`."""
        _, size, width, height, _ = self._sources[file.entry.row].item()
        entry = file.entry
        file_metadata = merge_file_metadata(entry.file_metadata, width, height, size)
        return Member(
            entry.key, relation, distance, width, height, size, status, reason, entry.metadata, file_metadata
        )

    def _report_progress(self, stage: str, done: int) -> None:
        """Report that `done` rows of `stage` are finished, at most once in `PROGRESS_INTERVAL`."""
        if done == 0 or time.monotonic() >= self._next_progress_time:
            self._progress(Progress(stage, done, len(self._ranked_rows)))
            self._next_progress_time = time.monotonic() + PROGRESS_INTERVAL
