"""Ranking stored images by the cosine distance of their vectors from a query vector."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from imgindex.core.errors import DamagedError, UsageError
from imgindex.features.vectors import VECTOR_GROUP, Vectors, check_vector, convert_to_array
from imgindex.indexes.tree.constants import DISTANCE_UNIT, ROW_MASK, VectorPruning
from imgindex.indexes.tree.vector_reader import VectorReader
from imgindex.storage import catalog, vectors
from imgindex.storage.filters import EMPTY_FILTER, EntryFilter
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import Snapshot

# Chosen with tools/vector_benchmark.py for recall at 10 of over 0.98, by image and by text, among 50,000
# and a million vectors. `VectorPruning` defines them. The minimum grows as the root of the vector count.
ERROR_SIGMAS, POSITION_RATIO = 1.8, 7.0
MIN_VISITED_COUNT, TUNED_VECTOR_COUNT = 500, 50_000
MIN_SEARCH_K = 10  # the mean position of fewer neighbors is too noisy a stopping criterion


def find_nearest_rows(
    snapshot: Snapshot,
    vector: ArrayLike,
    k: int,
    exact: bool = False,
    effort: float = 1.0,
    entry_filter: EntryFilter = EMPTY_FILTER,
) -> dict[int, float]:
    """Return the cosine distances of the `k` rows of `snapshot` nearest to `vector`, and of their ties.

    Only rows that have a vector and pass `entry_filter` count. `effort` scales the tree search, which is not
    used if `exact` or with a filter. Raises `UsageError` for an invalid `vector`, or if there are no vectors.
    """
    reader = snapshot.get_pinned("vectors", _make_reader)
    snapshot.get_group_reader(VECTOR_GROUP.name)  # verifies the sizes of the files
    query = convert_to_array(vector, "vector").astype(np.float64, order="C")
    if query.shape != reader.vector_shape:
        raise UsageError(
            f"vector must have the shape {reader.vector_shape} of the index's model "
            f"{vectors.require_model(snapshot).name!r}, got {query.shape}"
        )
    search_k = max(min(k, snapshot.manifest.live_row_count), MIN_SEARCH_K)
    try:
        if exact or entry_filter or not reader.has_branches:
            results = reader.search_records(_select_record_ids(snapshot, entry_filter), query, search_k)
        else:
            results = reader.search_nearest(
                snapshot, query, search_k, _make_pruning(effort, reader.record_count)
            )
    except ValueError:  # the kernel checks the norm, which is faster than NumPy
        check_vector(query, "vector")
        raise
    packed_results = sorted(results.tolist())
    cutoff = packed_results[k - 1] | ROW_MASK if len(packed_results) > k else 1 << 63
    distances = {
        result & ROW_MASK: (result >> 32) / DISTANCE_UNIT for result in packed_results if result <= cutoff
    }
    if distances and max(distances) >= snapshot.manifest.row_count:
        raise DamagedError(f"a vector in {snapshot.directory} names row {max(distances)}: {REPAIR_HINT}")
    return distances


def load_vectors(snapshot: Snapshot, keys: list[str], allow_missing: bool) -> Vectors:
    """Return the (len(`keys`), width) vectors of `keys` in `snapshot`.

    A key without a vector gets NaNs if `allow_missing`, and otherwise raises `UsageError`.
    """
    results = np.full((len(keys), vectors.require_model(snapshot).width), np.nan, np.float32)
    for index, key in enumerate(keys):
        vector = vectors.find_vector(snapshot, catalog.require_entry(snapshot, key).row)
        if vector is not None:
            results[index] = vector
        elif not allow_missing:
            raise UsageError(
                f"{key!r} has no vector: pass allow_missing=True, or {vectors.MISSING_VECTOR_HINT}"
            )
    return results


def _make_reader(snapshot: Snapshot) -> VectorReader:
    """Return a reader of the vectors in `snapshot`, or raise `UsageError` if it has none."""
    vectors.require_model(snapshot)
    return VectorReader(snapshot)


def _select_record_ids(snapshot: Snapshot, entry_filter: EntryFilter) -> np.ndarray:
    """Return the ids of the vectors in `snapshot` whose rows pass `entry_filter`. Cached per commit."""
    if not entry_filter:
        return vectors.select_record_ids(snapshot)
    return snapshot.get_cached(
        ("vector ids", entry_filter),
        lambda _: vectors.select_record_ids(snapshot, entry_filter.select_rows(snapshot)),
    )


@lru_cache(maxsize=8)
def _make_pruning(effort: float, vector_count: int) -> VectorPruning:
    """Return the pruning thresholds for `effort` among `vector_count` vectors."""
    scale = float(effort)
    min_visited_count = MIN_VISITED_COUNT * max(1.0, vector_count / TUNED_VECTOR_COUNT) ** 0.5
    return VectorPruning(ERROR_SIGMAS * scale**0.25, POSITION_RATIO * scale, min_visited_count * scale)
