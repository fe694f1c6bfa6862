"""Searches an index for the stored copies of an image."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError
from imgindex.features.copies import descriptor_table, source_selection
from imgindex.features.copies.copy_query import (
    MIN_EDIT_DISTANCE,
    NO_LIMITS,
    CopyQuery,
    SearchLimits,
    compute_copy_distances,
)
from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.records import DESCRIPTOR_COUNT
from imgindex.features.copies.thumbnail_prefilter import ThumbnailPrefilter
from imgindex.features.extraction import Signature
from imgindex.indexes import descriptor_tables
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import Snapshot

RowArray = NDArray[np.uint32]

VERIFY_BATCH_SIZE = 2048  # rows compared at a time
# A descriptor with this many matches in one table gives each row a negligible vote, so its lookup ends.
MAX_MATCHES_PER_DESCRIPTOR = 128
CANDIDATE_BATCH_SIZE = 88  # rows whose descriptors are matched at a time
MAX_CONSECUTIVE_MISSES = 12  # candidates that are aligned in vain, in descending order of score
MAX_FAILED_EDIT_TESTS = 3  # consecutive; each takes as long as about 20 alignments
PART_EFFORT = 0.33  # a part is framed like its original, which therefore ranks high
# A copy that extends further past a part, as a fraction of its side, was cropped there.
PART_EDGE_TOLERANCE = 0.04
MAX_PART_PENALTY = 0.4  # of the way from a match's distance to 1

# A copy's source is searched among its MAX_SCORED_SOURCES nearest rows, out of the MAX_SIMILAR_ROWS nearest
# to its group's primary.
MAX_SIMILAR_ROWS, MAX_SCORED_SOURCES = 2048, 128
# With source_selection.NOISE_MARGIN, none of 329 synthetic copies among distinct similar images scored this
# far toward a wrong source.
SOURCE_SCORE_MARGIN = 0.2

_get_distance = attrgetter("distance")


class CopyMatch(NamedTuple):
    """A stored row that is a copy of the query, with its distance (below 1)."""

    row: int
    distance: float
    rectangle: tuple[float, ...]  # left, top, right and bottom in the query, as fractions of its sides

    @property
    def is_near_duplicate(self) -> bool:
        """Whether the copy is only resized, re-encoded or reoriented."""
        return self.distance < MIN_EDIT_DISTANCE


# Maps a stored row to its copies, approximately nearest first.
CopyFinder = Callable[[int], Iterable[CopyMatch]]


def verify_candidates(
    snapshot: Snapshot, copy_query: CopyQuery, rows: RowArray, limits: SearchLimits = NO_LIMITS
) -> list[CopyMatch]:
    """Compare `copy_query` with `rows` in `snapshot`, within `limits`. Return the copies in that order."""
    matches = []
    for start in range(0, len(rows), VERIFY_BATCH_SIZE):
        batch = rows[start : start + VERIFY_BATCH_SIZE]
        distances, rectangles = compute_copy_distances(
            copy_query,
            snapshot.row_reader.read_column("anchors", batch),
            snapshot.row_reader.read_column("detail", batch),
            limits,
        )
        matches += [
            CopyMatch(int(batch[i]), float(distances[i]), tuple(rectangles[i].tolist()))
            for i in np.flatnonzero(distances < 1)
        ]
    return matches


def search_copies(
    snapshot: Snapshot,
    copy_query: CopyQuery,
    filter_rows: Callable[[RowArray], RowArray],
    effort: float,
    copy_count: float,
    extra_rows: Sequence[int] = (),
) -> list[CopyMatch]:
    """Return copies of `copy_query` in `snapshot`, nearest first. The search ends once it has `copy_count`.

    Candidates are `extra_rows`, and the rows from the descriptor tables that `filter_rows` returns. `effort`
    scales their number. Another batch follows only if the second half of the last one holds a copy.
    """
    if copy_query.is_part:
        effort, extra_rows = effort * PART_EFFORT, ()
    ranked_rows = _rank_candidates(
        snapshot, copy_query, filter_rows, max(MAX_MATCHES_PER_DESCRIPTOR * effort, 2 * copy_count)
    )
    extra_row_set = set(extra_rows)
    rows = (
        row
        for start in range(0, len(ranked_rows), CANDIDATE_BATCH_SIZE)
        for row in filter_rows(ranked_rows[start : start + CANDIDATE_BATCH_SIZE]).tolist()
        if row not in extra_row_set
    )
    matches: list[CopyMatch] = []
    while len(matches) < copy_count:
        batch = list(islice(rows, math.ceil(CANDIDATE_BATCH_SIZE * effort)))
        limits = SearchLimits(
            copy_count - len(matches),
            MAX_CONSECUTIVE_MISSES * effort,
            max(MAX_FAILED_EDIT_TESTS * effort, 2),
            len(extra_rows),
        )
        copies = verify_candidates(snapshot, copy_query, np.array([*extra_rows, *batch], np.uint32), limits)
        matches, extra_rows = matches + copies, ()
        if not _has_late_copy(batch, copies):
            break
    return sorted(matches, key=_get_distance)


def _rank_candidates(
    snapshot: Snapshot, copy_query: CopyQuery, filter_rows: Callable[[RowArray], RowArray], max_matches: float
) -> RowArray:
    """Return the rows of `snapshot` that match a descriptor of `copy_query`, by descending vote total.

    A descriptor gets `max_matches` matches per table, or more if `filter_rows` rejects most of them.
    """
    tables, row_count = descriptor_tables.load_tables(snapshot), snapshot.manifest.row_count
    while True:
        limit = math.ceil(min(max_matches, DESCRIPTOR_COUNT * row_count + 1))
        hits = descriptor_table.find_code_matches(copy_query.lookup_descriptors, tables, limit)
        rows = descriptor_table.rank_matched_rows(hits)
        if len(rows) and rows.max() >= row_count:
            raise DamagedError(f"a copy table in {snapshot.directory} is damaged: {REPAIR_HINT}")
        if np.bincount(hits[:, 1], minlength=1).max() < limit:
            return rows
        leading_rows = rows[:limit]
        if len(filter_rows(leading_rows)) >= min(len(leading_rows), CANDIDATE_BATCH_SIZE) / 2:
            return rows
        max_matches *= 8


def search_image_and_parts(
    signature: Signature, search: Callable[[CopyQuery], list[CopyMatch]]
) -> dict[int, CopyMatch]:
    """Return the nearest match by row, after calling `search` for `signature` and for each of its parts.

    A match with a part is more distant the smaller the part is.
    """
    matches = search(CopyQuery(signature.record["detail"].copy(), edits=True))
    for detail, (left, top, right, bottom) in signature.parts:
        width, height = right - left, bottom - top
        penalty = MAX_PART_PENALTY * (1 - width * height)
        for row, distance, fractions in search(CopyQuery(detail, edits=True, is_part=True)):
            x0, y0, x1, y1 = (
                value if abs(value - 0.5) < 0.5 + PART_EDGE_TOLERANCE else float(value > 0.5)
                for value in fractions
            )
            rectangle = (left + x0 * width, top + y0 * height, left + x1 * width, top + y1 * height)
            matches.append(CopyMatch(row, distance + penalty * (1 - distance), rectangle))
    return {copy.row: copy for copy in sorted(matches, key=_get_distance, reverse=True)}


def _has_late_copy(rows: list[int], copies: list[CopyMatch]) -> bool:
    """Return whether one of `copies` is in the second half of `rows`, so that later rows may hold more."""
    return not set(rows[len(rows) // 2 :]).isdisjoint(copy.row for copy in copies)


def make_edit_finder(snapshot: Snapshot, is_available: NDArray[np.bool_]) -> CopyFinder:
    """Return a function that finds a row's copies in `snapshot`, including edits.

    It considers only the rows set in the mask `is_available` at the time of each call.
    """

    def find_copies(row: int) -> list[CopyMatch]:
        """Return the available copies of `row`, nearest first."""
        return search_copies(
            snapshot,
            _load_copy_query(snapshot, row, True),
            lambda rows: rows[is_available[rows]],
            1.0,
            math.inf,
        )

    return find_copies


def has_copy(snapshot: Snapshot, row: int, is_eligible: NDArray[np.bool_]) -> bool:
    """Return whether another row of `snapshot` that is set in the mask `is_eligible` is a copy of `row`."""
    copy_query = _load_copy_query(snapshot, row, True)
    return bool(
        search_copies(snapshot, copy_query, lambda rows: rows[is_eligible[rows] & (rows != row)], 1.0, 1)
    )


def make_exhaustive_finder(snapshot: Snapshot, is_available: NDArray[np.bool_]) -> CopyFinder:
    """Return a function like that of `make_edit_finder`, which verifies every row set in `is_available`."""
    return lambda row: verify_candidates(
        snapshot, _load_copy_query(snapshot, row, True), np.flatnonzero(is_available).astype(np.uint32)
    )


class NearDuplicateFinder:
    """A `CopyFinder` for near-duplicates only, backed by a thumbnail prefilter."""

    def __init__(
        self, snapshot: Snapshot, is_available: NDArray[np.bool_], report_progress: Callable[[int], None]
    ) -> None:
        """Load the thumbnails of the rows of `snapshot` that are set in the mask `is_available`.

        Later changes to the mask apply to searches. `report_progress` receives the number of rows read so
        far.
        """
        self._snapshot, self._is_available, self._is_loaded = snapshot, is_available, is_available.copy()
        rows = np.flatnonzero(is_available)

        def read_batches() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            """Yield batches of (rows, "anchors" records, "detail" records)."""
            for start in range(0, len(rows), VERIFY_BATCH_SIZE):
                report_progress(start)
                batch = rows[start : start + VERIFY_BATCH_SIZE]
                yield (
                    batch,
                    _read_rows_column(snapshot, "anchors", batch),
                    _read_rows_column(snapshot, "detail", batch),
                )

        self._prefilter = ThumbnailPrefilter(len(is_available), read_batches())

    def __call__(self, row: int) -> Iterator[CopyMatch]:
        """Yield the available near-duplicates of `row`, approximately nearest first."""
        snapshot = self._snapshot
        candidates, shortlist_size = self._prefilter.find_candidates(
            row, snapshot.row_reader.read_value("detail", row), self._is_available
        )
        if len(candidates) == 0:
            return
        if len(candidates) > shortlist_size:
            # Thumbnails distinguish images by one local difference, and keypoints by fine detail, as in text.
            ranked_rows = descriptor_table.rank_rows_by_votes(
                _load_copy_query(snapshot, row, True).lookup_descriptors,
                descriptor_tables.load_tables(snapshot),
                MAX_MATCHES_PER_DESCRIPTOR,
            )
            candidates = np.concatenate(
                [ranked_rows[np.isin(ranked_rows, candidates)][: shortlist_size // 2], candidates]
            )
        copy_query, rows = _load_copy_query(snapshot, row, False), _iter_unique_rows(candidates)
        verified_count = 0
        while batch := list(islice(rows, max(shortlist_size, 3 * verified_count))):
            copies = verify_candidates(snapshot, copy_query, np.array(batch, np.uint32))
            yield from sorted(copies, key=_get_distance)
            if not _has_late_copy(batch, copies):
                return
            verified_count += len(batch)

    def match_rows(self, row: int, rows: list[int]) -> list[CopyMatch]:
        """Return a match for each of `rows` that is a near-duplicate of `row`, available or not."""
        if not rows:
            return []
        return verify_candidates(
            self._snapshot, _load_copy_query(self._snapshot, row, False), np.array(rows, np.uint32)
        )

    def find_similar_rows(self, row: int, excluded_rows: list[int]) -> NDArray[np.int64]:
        """Return the loaded rows, available or not, whose thumbnails best match that of `row`.

        Omits `row` and `excluded_rows`.
        """
        rows, _ = self._prefilter.find_candidates(
            row, self._snapshot.row_reader.read_value("detail", row), self._is_loaded
        )
        return np.unique(rows[~np.isin(rows, [row, *excluded_rows])][:MAX_SIMILAR_ROWS])

    def find_competing_sources(
        self, copy_row: int, source_row: int, rows: NDArray[np.int64]
    ) -> Iterator[tuple[int, bool]]:
        """Yield those of `rows` that are as plausible an origin of `copy_row` as `source_row`, best fit
        first.

        Each item is (row, whether it fits better than `source_row`).
        """
        if len(rows) == 0:
            return
        rows = self._prefilter.select_nearest_rows(copy_row, rows, MAX_SCORED_SOURCES)
        details = self._snapshot.row_reader.read_column("detail", np.array([copy_row, source_row, *rows]))
        copy_image, source_image, *other_images = map(DetailImage.from_record, details)
        source_scores, fit_order = source_selection.score_source_candidates(
            copy_image, source_image, other_images
        )
        for i in fit_order[source_scores[fit_order] > -SOURCE_SCORE_MARGIN]:
            if self.match_rows(int(rows[i]), [copy_row]):
                yield int(rows[i]), bool(source_scores[i] > 0)


def _iter_unique_rows(rows: NDArray[np.int64]) -> Iterator[int]:
    """Yield `rows` in order, without repeats."""
    yielded_rows = set()
    for row in map(int, rows):
        if row not in yielded_rows:
            yielded_rows.add(row)
            yield row


def _read_rows_column(snapshot: Snapshot, column_name: str, rows: NDArray[np.int64]) -> np.ndarray:
    """Read the column `column_name` for the ascending `rows` of `snapshot`.

    Dense rows are read as one range, which is far faster on a cold disk than reading their pages separately.
    """
    start, stop = int(rows[0]), int(rows[-1]) + 1
    if stop - start > 4 * len(rows):
        return snapshot.row_reader.read_column(column_name, rows)
    return snapshot.row_reader.read_range(column_name, start, stop).take(rows - start)


def _load_copy_query(snapshot: Snapshot, row: int, edits: bool) -> CopyQuery:
    """Return a `CopyQuery` for `row` of `snapshot`, which also matches edits if `edits` is true."""
    return CopyQuery(snapshot.row_reader.read_value("detail", row), edits)
