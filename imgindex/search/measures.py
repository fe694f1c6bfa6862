"""The measures: the ways to rank stored images against a signature."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from imgindex.features.extraction import FeatureName, Signature
from imgindex.features.vectors import VECTOR_GROUP
from imgindex.indexes.tree import specs
from imgindex.indexes.tree.constants import ROW_MASK, PruningThresholds
from imgindex.indexes.tree.reader import TreeReader
from imgindex.search import semantic, semantic_query
from imgindex.storage import catalog
from imgindex.storage.filters import EntryFilter
from imgindex.storage.transactions import Snapshot

if TYPE_CHECKING:
    from imgindex.search.copies import CopyMatch

DistanceByRow = dict[int, float]

# Chosen for recall at 10 of about 0.98 among 49,000 Tiny ImageNet photos, and a million derived from them.
# `PruningThresholds` defines the margins, ratios and hit rates.
# The hit rates are for a k of 10, in an index of up to TUNED_ROW_COUNT rows.
LAYOUT_CODE_ERROR_MARGIN, LAYOUT_HIT_RADIUS_RATIO = 1.0, 1.1
APPEARANCE_CODE_ERROR_MARGIN, APPEARANCE_HIT_RADIUS_RATIO = 14.0, 1.2
MIN_HIT_RATE = 0.002
REGION_SHORTLIST_SIZE, REGION_MIN_HIT_RATE, TUNED_ROW_COUNT = 1200, 0.01, 50_000

APPEARANCE_DISTANCE_UNIT = 10  # puts a very similar image at an `auto` distance of about 2
MIN_SEARCH_K = 10  # with fewer neighbors, the hit rate is too noisy a stopping criterion
KL_BATCH_SIZE = 512  # mixtures that fit in the CPU cache
# A filter that matches fewer rows is scanned exactly, which is then about as fast as searching the tree.
MIN_MASKED_ROW_COUNT, MIN_MASKED_FRACTION = 8000, 0.2
MAX_LINEAR_SCAN_ROWS = 64  # verifying this many rows costs about as much as a descriptor lookup


@dataclass(slots=True)
class Searcher:
    """One query's parameters, and a search method for each measure."""

    snapshot: Snapshot
    signature: Signature
    k: int  # rows
    exact: bool
    effort: float
    filter: EntryFilter
    copy_by_row: dict[int, CopyMatch] = field(default_factory=dict)  # the copies that a search has found

    def search_by_layout(self) -> DistanceByRow:
        """Return the `k` nearest rows and their ties, by mean absolute difference at the finest level."""
        reader = self.snapshot.get_pinned("layout", _make_layout_reader)
        return self._find_nearest(reader, LAYOUT_CODE_ERROR_MARGIN, LAYOUT_HIT_RADIUS_RATIO)

    def search_by_regions(self) -> DistanceByRow:
        """Return the `k` nearest rows and their ties, by symmetric KL divergence between mixtures.

        Unless `exact`, it scores a shortlist chosen by the appearance bytes that summarize the mixture. That
        summary suits some collections less well, so the shortlist doubles while its far half holds a result.
        """
        if self.exact:
            rows = self.filter.select_rows(self.snapshot)
            return self._select_nearest(rows, self._compute_divergences(rows))
        reader = self.snapshot.get_pinned("regions", _make_region_reader)
        # In a larger index, more of the neighbors lie far down the order of a coarse measure.
        effort_scale = self.effort * math.sqrt(
            max(1.0, self.snapshot.manifest.live_row_count / TUNED_ROW_COUNT)
        )
        shortlist_size = round(max(REGION_SHORTLIST_SIZE * effort_scale, 4 * self.k))
        rows, distances = np.empty(0, np.uint32), np.empty(0)
        while True:
            packed_candidates = self._find_candidates(
                reader, shortlist_size, PruningThresholds(1.0, 0.0, 1.0, REGION_MIN_HIT_RATE / effort_scale)
            )
            shortlist = (np.sort(packed_candidates) & ROW_MASK).astype(np.uint32)
            new_rows = shortlist[~np.isin(shortlist, rows)] if len(rows) else shortlist
            rows, distances = (
                np.append(rows, new_rows),
                np.append(distances, self._compute_divergences(new_rows)),
            )
            nearest = self._select_nearest(rows, distances, max(self.k, MIN_SEARCH_K))
            if len(shortlist) < shortlist_size or nearest.keys().isdisjoint(
                shortlist[shortlist_size // 2 :].tolist()
            ):
                return self._select_nearest(rows, distances)
            shortlist_size *= 2

    def _compute_divergences(self, rows: NDArray[np.uint32]) -> NDArray[np.float64]:
        """Return the symmetric KL divergence between the query's mixture and that of each of `rows`."""
        from imgindex.features.divergence import compute_symmetric_kl

        query, read_column = self.signature.record["mixture"][0].copy(), self.snapshot.row_reader.read_column
        batches = (rows[start : start + KL_BATCH_SIZE] for start in range(0, len(rows), KL_BATCH_SIZE))
        return np.concatenate(
            [[], *(compute_symmetric_kl(query, read_column("mixture", batch)) for batch in batches)]
        )

    def _select_nearest(
        self, rows: NDArray[np.uint32], distances: NDArray[np.float64], k: int = 0
    ) -> DistanceByRow:
        """Return the `k` (by default `self.k`) of `rows` with the smallest `distances`, and their ties."""
        kth_index = min(k or self.k, len(rows)) - 1
        is_selected = distances <= (np.partition(distances, kth_index)[kth_index] if len(rows) else 0)
        return dict(zip(rows[is_selected].tolist(), distances[is_selected].tolist(), strict=True))

    def search_by_auto(self) -> DistanceByRow:
        """Return `search_by_visual`, with the similar images ranked by vector if the model can run."""
        snapshot, can_run = self.snapshot, semantic_query.can_run_model(self.snapshot)
        vector = semantic_query.find_query_vector(snapshot, self.signature) if can_run else None
        if vector is None:
            return self.search_by_visual()
        self.k = max(self.k, 3)  # the merge compares two similar rows, and the query's own may be a third
        distances = self.search_by_visual()
        nearest = semantic.find_nearest_rows(snapshot, vector, self.k, self.exact, self.effort, self.filter)
        return semantic_query.merge_rankings(snapshot, distances, nearest)

    def search_by_appearance(self) -> DistanceByRow:
        """Return the `k` nearest rows and their ties, by the mean absolute difference of appearances."""
        reader = self.snapshot.get_pinned("appearance", _make_appearance_reader)
        return self._find_nearest(reader, APPEARANCE_CODE_ERROR_MARGIN, APPEARANCE_HIT_RADIUS_RATIO)

    def search_by_visual(self) -> DistanceByRow:
        """Return copies, at distances below 1, and the `k` most similar images, at distances from 1."""
        similar = self.search_by_appearance()
        if len(similar) > self.k:  # each is about to be compared as a copy, and thousands may tie
            similar = self._break_ties_by_key(similar)
        return {
            row: 1 + distance / APPEARANCE_DISTANCE_UNIT for row, distance in similar.items()
        } | self._find_copies(list(similar))

    def _break_ties_by_key(self, distances: DistanceByRow) -> DistanceByRow:
        """Return the rows of the first `k` keys that pass the filter, ordered by `distances`, then by key."""
        row_keys = catalog.get_row_keys(self.snapshot, distances)
        ranked = sorted(
            (distances[row], key, row)
            for row, key, _ in row_keys
            if not self.filter or self.filter.matches_key(self.snapshot, key)
        )
        return {row: distance for distance, _, row in ranked[: self.k]}

    def search_by_semantic(self) -> DistanceByRow:
        """Return the `k` nearest rows and their ties, by the cosine distance between their vectors."""
        vector = semantic_query.load_query_vector(self.snapshot, self.signature)
        semantic_query.warn_about_missing_vectors(self.snapshot)
        return semantic.find_nearest_rows(self.snapshot, vector, self.k, self.exact, self.effort, self.filter)

    def search_by_copy(self) -> DistanceByRow:
        """Return the rows that are copies of the query, at distances below 1."""
        return self._find_copies([])

    def _find_copies(self, extra_rows: list[int]) -> DistanceByRow:
        """Return the copy distance of each copy found.

        `extra_rows` are always verified, so that a distance never depends on how its row was found.
        """
        from imgindex.search import copies

        snapshot, copy_count = self.snapshot, max(self.k, MIN_SEARCH_K)
        is_scan = self.exact or (
            self.filter and np.count_nonzero(self.filter.get_row_mask(snapshot)) <= MAX_LINEAR_SCAN_ROWS
        )
        self.copy_by_row = copies.search_image_and_parts(
            self.signature,
            lambda query: (
                copies.verify_candidates(snapshot, query, self.filter.select_rows(snapshot))
                if is_scan
                else copies.search_copies(
                    snapshot, query, self._filter_rows, self.effort, copy_count, extra_rows
                )
            ),
        )
        return {row: copy.distance for row, copy in self.copy_by_row.items()}

    def _filter_rows(self, rows: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Return those of `rows` that are live and pass the filter."""
        if self.filter:
            return rows[self.filter.get_row_mask(self.snapshot)[rows]]
        if self.snapshot.manifest.live_row_count == self.snapshot.manifest.row_count:
            return rows
        return np.array([row for row in rows.tolist() if catalog.is_row_live(self.snapshot, row)], np.uint32)

    def _find_nearest(
        self, reader: TreeReader, code_error_margin: float, hit_radius_ratio: float
    ) -> DistanceByRow:
        """Return the `k` nearest rows in `reader`'s tree and their ties, by mean absolute difference.

        `code_error_margin` and `hit_radius_ratio` are as in `PruningThresholds`.
        """
        k, effort = max(self.k, MIN_SEARCH_K), float(self.effort)
        min_hit_rate = MIN_HIT_RATE * min(1.0, TUNED_ROW_COUNT / reader.row_count) * (k / 10) ** 0.25 / effort
        packed_candidates, width = (
            self._find_candidates(
                reader, k, PruningThresholds(effort, code_error_margin, hit_radius_ratio, min_hit_rate)
            ).tolist(),
            reader.vector_bytes,
        )
        cutoff = (
            sorted(packed_candidates)[self.k - 1] | ROW_MASK if len(packed_candidates) > self.k else 1 << 63
        )
        return {
            candidate & ROW_MASK: (candidate >> 32) / width
            for candidate in packed_candidates
            if candidate <= cutoff
        }

    def _find_candidates(self, reader: TreeReader, k: int, pruning: PruningThresholds) -> NDArray[np.int64]:
        """Return the `k` nearest packed candidates from `reader`.

        Exact queries, and those with a selective filter, scan their rows and ignore `pruning`.
        """
        row_mask, is_scanned = None, self.exact
        if self.filter and not self.exact:
            row_mask = self.filter.get_row_mask(self.snapshot)
            row_count = int(np.count_nonzero(row_mask))
            is_scanned = row_count < max(MIN_MASKED_ROW_COUNT, MIN_MASKED_FRACTION * reader.row_count, 2 * k)
            # The tree counts only matching rows as visited, so this keeps the hits required of each leaf.
            pruning = pruning._replace(
                min_hit_rate=pruning.min_hit_rate * reader.row_count / max(1, row_count)
            )
        if is_scanned:
            return reader.search_rows(
                self.filter.select_rows(self.snapshot), self.signature.record_address, k
            )
        return reader.search_nearest(self.snapshot, self.signature.record_address, k, pruning, row_mask)


@dataclass(frozen=True)
class Measure:
    """A value of a query's `by`. The command line, the API and the page list those in `MEASURES`."""

    name: str
    label: str  # for the page
    description: str
    search: Callable[[Searcher], DistanceByRow]
    features: tuple[FeatureName, ...]  # the parts of a query image's base record that `search` reads
    group_names: tuple[str, ...] = ()  # the column groups of the indexes that list it
    copy_threshold: float = 0.0  # a match at a smaller distance is a copy
    verifies_rows: bool = True  # whether the checksums of the returned rows are verified


MEASURES = {
    measure.name: measure
    for measure in (
        Measure(
            "auto",
            "Best",
            "The same file, then edited copies, then similar images",
            Searcher.search_by_auto,
            ("mixture", "fingerprint"),
            copy_threshold=1.0,
        ),
        Measure(
            "copy",
            "Copies",
            "Only the same image, as it is or edited",
            Searcher.search_by_copy,
            ("fingerprint",),
            copy_threshold=1.0,
        ),
        Measure(
            "layout",
            "Layout",
            "The same colors in the same positions",
            Searcher.search_by_layout,
            ("pyramid",),
            verifies_rows=False,  # it reads a few bytes of a row, so whole rows would dominate its time
        ),
        Measure("regions", "Regions", "Similar regions of color", Searcher.search_by_regions, ("mixture",)),
        Measure(
            "semantic",
            "Semantic",
            "The same subject, by the cosine distance between vectors",
            Searcher.search_by_semantic,
            (),
            group_names=(VECTOR_GROUP.name,),
            verifies_rows=False,
        ),
        Measure(
            "visual",
            "Visual",
            "The same file, then edited copies, then similar colors and textures",
            Searcher.search_by_visual,
            ("mixture", "fingerprint"),
            group_names=(VECTOR_GROUP.name,),  # it works without them, but is then the same as "auto"
            copy_threshold=1.0,
        ),
    )
}


def list_available_measures(snapshot: Snapshot) -> list[Measure]:
    """Return the measures whose column groups `snapshot` has."""
    stored_names = snapshot.manifest.groups.keys()
    return [measure for measure in MEASURES.values() if stored_names >= set(measure.group_names)]


def _make_layout_reader(snapshot: Snapshot) -> TreeReader:
    """Return a reader of the layout tree in `snapshot`."""
    return TreeReader(snapshot, specs.make_layout_spec(snapshot.manifest.settings))


def _make_appearance_reader(snapshot: Snapshot) -> TreeReader:
    """Return a reader of the appearance tree in `snapshot`."""
    return TreeReader(snapshot, specs.APPEARANCE_SPEC)


def _make_region_reader(snapshot: Snapshot) -> TreeReader:
    """Return a reader of the appearance tree in `snapshot` that compares only the mixture summaries."""
    from imgindex.features.appearance import REGION_BYTES

    return TreeReader(snapshot, specs.APPEARANCE_SPEC, REGION_BYTES)
