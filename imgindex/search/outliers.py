"""Ranks images by their distance from their nearest neighbors, or by those neighbors' votes on a label."""

import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from imgindex.core.errors import UsageError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import Outlier
from imgindex.core.type_aliases import OutlierMeasureName
from imgindex.features.extraction import Signature
from imgindex.search import semantic, semantic_query
from imgindex.search.measures import DistanceByRow, Searcher
from imgindex.storage import vectors
from imgindex.storage.filters import EMPTY_FILTER, EntryFilter
from imgindex.storage.transactions import Snapshot

DISTANCE_NEIGHBOR_COUNT = 10  # enough that a few similar junk images do not hide each other
# These three were chosen on Caltech-101 with 5% of the labels changed at random.
LABEL_NEIGHBOR_COUNT = 20
VOTE_OFFSET_RATIO = 0.1  # a vote weighs 1 / (distance + this * the farthest neighbor's distance) ** 2
OWN_LABEL_WEIGHT = 4.0  # a few neighbors with the same label outweigh a larger, similar class

_SEARCH_BY_MEASURE = {
    "visual": Searcher.search_by_appearance,
    "layout": Searcher.search_by_layout,
    "regions": Searcher.search_by_regions,
}

type _Search = Callable[[int], DistanceByRow]  # returns that many of one image's nearest rows
type _LabelsByRow = dict[int, list[tuple[str, str]]]  # each key with its label as JSON, or "" without labels


def find_outliers(
    snapshot: Snapshot,
    k: int,
    by: OutlierMeasureName,
    label_field: str | None,
    entry_filter: EntryFilter,
    progress: ProgressCallback,
) -> list[Outlier]:
    """Return the `k` entries of `snapshot` with the highest scores, among those that match `entry_filter`.

    `by`, `label_field` and `progress` are as in `Index.find_outliers`.
    """
    if k < 1:
        raise UsageError(f"k must be at least 1, got {k}")
    if by == "auto":
        has_vectors = vectors.find_model(snapshot) and len(vectors.select_record_ids(snapshot))
        by = "semantic" if has_vectors else "visual"
    if by == "semantic":
        vectors.require_model(snapshot)
        semantic_query.warn_about_missing_vectors(snapshot)
    labels_by_row = _read_labels(snapshot, label_field, entry_filter)
    neighbor_count = DISTANCE_NEIGHBOR_COUNT if label_field is None else LABEL_NEIGHBOR_COUNT

    def score_entries() -> Iterator[Outlier]:
        """Yield each entry that can be an outlier, with its score."""
        for done_count, (row, search) in enumerate(_make_searches(snapshot, by, list(labels_by_row)), 1):
            distances = _find_neighbors(search, row, neighbor_count, labels_by_row)
            if label_field is not None:
                yield from _score_labels(row, distances, labels_by_row)
            elif distances:
                score = sum(distances.values()) / len(distances)
                yield from (Outlier(key, score) for key, _ in labels_by_row[row])
            progress(Progress("finding neighbors", done_count, len(labels_by_row)))

    return heapq.nsmallest(k, score_entries(), key=lambda outlier: (-outlier.score, outlier.key))


def _read_labels(snapshot: Snapshot, label_field: str | None, entry_filter: EntryFilter) -> _LabelsByRow:
    """Return the entries of `snapshot` that match `entry_filter` and have any given `label_field`."""
    entry_filter.log_warnings(snapshot)
    labels_by_row: _LabelsByRow = {}
    for entry in entry_filter.select_entries(snapshot):
        if label_field is None:
            labels_by_row.setdefault(entry.row, []).append((entry.key, ""))
        elif (label := entry.metadata.get(label_field)) is not None:
            labels_by_row.setdefault(entry.row, []).append((entry.key, json.dumps(label, sort_keys=True)))
    if label_field is not None and not labels_by_row:
        raise UsageError(
            f"no selected image has the metadata field {label_field!r}: "
            "`imgindex add --label-field` stores each file's directory name in one"
        )
    return labels_by_row


def _make_searches(snapshot: Snapshot, by: str, rows: list[int]) -> Iterator[tuple[int, _Search]]:
    """Yield each of `rows` that the measure `by` covers in `snapshot`, with the search for its neighbors."""
    if by == "semantic":
        for batch_rows, batch in vectors.read_vector_batches(snapshot, np.array(rows, np.uint32)):
            for row, vector in zip(batch_rows.tolist(), batch, strict=True):
                yield row, partial(semantic.find_nearest_rows, snapshot, vector)
        return

    def search_rows(signature: Signature, row_count: int) -> DistanceByRow:
        """Return the `row_count` rows that are nearest to `signature`."""
        row_count = min(row_count, snapshot.manifest.live_row_count)
        return _SEARCH_BY_MEASURE[by](Searcher(snapshot, signature, row_count, False, 1.0, EMPTY_FILTER))

    for row in rows:
        yield (
            row,
            partial(search_rows, Signature(snapshot.row_reader.read_record(row), snapshot.manifest.settings)),
        )


def _find_neighbors(search: _Search, row: int, count: int, labels_by_row: _LabelsByRow) -> DistanceByRow:
    """Return the `count` rows of `labels_by_row` that `search` finds nearest, other than `row`.

    The tree search is widened until it holds enough of them. A filtered search would scan them all.
    """
    count = min(count, len(labels_by_row) - 1)
    search_count = count + 1
    while True:
        distances = search(search_count)
        neighbors = [
            (distance, other)
            for other, distance in distances.items()
            if other in labels_by_row and other != row
        ]
        if len(neighbors) >= count or len(distances) < search_count:
            return {other: distance for distance, other in heapq.nsmallest(count, neighbors)}
        search_count *= 4


def _score_labels(row: int, distances: DistanceByRow, labels_by_row: _LabelsByRow) -> Iterator[Outlier]:
    """Yield each entry of `row` whose label in `labels_by_row` loses the vote of the rows in `distances`.

    The other keys of `row` vote too, from distance 0. Scores are from 0 to 1.
    """
    offset = VOTE_OFFSET_RATIO * max(distances.values(), default=0) or 1
    for key, label in labels_by_row[row]:
        weight_by_label: defaultdict[str, float] = defaultdict(float)
        for other, distance in (distances | {row: 0.0}).items():
            # An image has one vote for each of its labels, however many keys it has.
            for other_label in {value for other_key, value in labels_by_row[other] if other_key != key}:
                weight_by_label[other_label] += (distance + offset) ** -2
        total_weight, own_weight = sum(weight_by_label.values()), weight_by_label.pop(label, 0.0)
        top_weight, top_label = max(
            ((weight, name) for name, weight in weight_by_label.items()), default=(0.0, "")
        )
        if top_weight > own_weight:
            margin = (top_weight - OWN_LABEL_WEIGHT * own_weight) / total_weight
            score = (margin + OWN_LABEL_WEIGHT) / (1 + OWN_LABEL_WEIGHT)
            yield Outlier(key, score, json.loads(label), json.loads(top_label))
