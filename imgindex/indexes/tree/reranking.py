"""Reranking candidates at successively finer levels.

A packed candidate is `distance << 32 | row`. Distances at every level are scaled to the finest level's.
`query_address` is always the address of the query's record.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.tree.constants import (
    CODED_LEVEL,
    COMPARED_BYTES,
    DISTANCE_SCALE,
    LOWER_BOUND_OFFSET,
    PAGE_ADDRESSES,
    ROW_MASK,
    ROW_STRIDE,
    UPPER_BOUND_OFFSET,
    TreeTables,
)
from imgindex.indexes.tree.priority_queues import Int64Array, reset_heap, update_heap
from imgindex.native.kernels import inline_subroutine, kernel, subroutine
from imgindex.native.memory import compute_l1_distance, get_row_address, prefetch_bytes

PREFETCH_BYTES = 3072  # how far ahead of the current candidate vectors are prefetched
PAGE_PREFETCH_ROWS = 24  # rows beyond that whose first byte is prefetched: page lookup is the slowest part
DISTANCE_GAP_WEIGHT = 0.2  # fraction of the mean distance gap added to a margin; large in text and noise
SEEDS_PER_RESULT = 4  # an exact search takes its cutoff from the finest distances of this many times k rows


@inline_subroutine
def compute_level_distance(query_address: int, level: Int64Array, vector_address: int) -> Any:
    """Return the scaled L1 distance between the record at `query_address` and the vector at
    `vector_address`.

    `level` is a row of the level table. If it has lower and upper bounds, their distances are averaged.
    """
    total = compute_l1_distance(
        query_address + level[LOWER_BOUND_OFFSET], vector_address, level[COMPARED_BYTES]
    )
    if level[UPPER_BOUND_OFFSET] != level[LOWER_BOUND_OFFSET]:
        total = (
            total
            + compute_l1_distance(
                query_address + level[UPPER_BOUND_OFFSET], vector_address, level[COMPARED_BYTES]
            )
        ) >> 1
    return total * level[DISTANCE_SCALE]


@subroutine
def score_candidates(
    query_address: int, level: Int64Array, packed_candidates: Int64Array, start: int, stop: int
) -> None:
    """Set the distances of `packed_candidates[start:stop]` from the record at `query_address`, in place.

    `level` is the row of the level table to compare at.
    """
    pages, width, stride = level[PAGE_ADDRESSES:], level[COMPARED_BYTES], level[ROW_STRIDE]
    lookahead = max(1, PREFETCH_BYTES // width) if width > 64 else 0
    for i in range(start - lookahead - PAGE_PREFETCH_ROWS, stop):
        page_lookahead_index = i + lookahead + PAGE_PREFETCH_ROWS
        if page_lookahead_index < stop:
            prefetch_bytes(
                get_row_address(pages, packed_candidates[np.uint64(page_lookahead_index)] & ROW_MASK, stride),
                1,
            )
        if start <= i + lookahead < stop and width > 64:
            prefetch_bytes(
                get_row_address(pages, packed_candidates[np.uint64(i + lookahead)] & ROW_MASK, stride),
                min(width, PREFETCH_BYTES),
            )
        if i >= start:
            row = packed_candidates[np.uint64(i)] & ROW_MASK
            packed_candidates[np.uint64(i)] = (
                compute_level_distance(query_address, level, get_row_address(pages, row, stride)) << 32 | row
            )


@inline_subroutine
def filter_by_distance(cutoff: Any, packed_candidates: Int64Array, start: int, stop: int) -> int:
    """Compact `packed_candidates[start:stop]` to those within `cutoff`, in place. Returns the new `stop`."""
    for i in range(start, stop):
        candidate = packed_candidates[np.uint64(start)] = packed_candidates[np.uint64(i)]
        start += candidate >> 32 <= cutoff
    return start


@inline_subroutine
def _compute_mean_distance_gap(query_address: int, finest_level: Int64Array, heap: Int64Array) -> Any:
    """Return the mean of (distance from `query_address` at `finest_level` - current distance) over `heap`.

    Overwrites the distances in place, which breaks the heap order.
    """
    total = 0
    for candidate in heap[1:]:
        total -= candidate >> 32
    score_candidates(query_address, finest_level, heap, 1, len(heap))
    for candidate in heap[1:]:
        total += candidate >> 32
    return total / (len(heap) - 1)


@inline_subroutine
def rerank_candidates(
    query_address: int,
    tree: TreeTables,
    margin_scale: float,
    packed_candidates: Int64Array,
    count: int,
    heap: Int64Array,
) -> int:
    """Reduce `packed_candidates[:count]` to about the nearest to `query_address` at `tree`'s finest level.

    `heap` holds the k nearest: at the coded level on entry, and at the finest on return. Each level keeps
    the candidates within `margin_scale` times its margin of the kth distance. Returns the new count.
    """
    level_table, margins = tree.level_table, tree.margins
    k, finest, coded_kth_distance = len(heap) - 1, len(level_table) - 1, heap[1] >> 32
    for level in range(CODED_LEVEL + 1, len(level_table)):
        if margins[level] >= 0:
            score_candidates(query_address, level_table[level], packed_candidates, 0, count)
            reset_heap(heap, k)
            cutoff = (
                update_heap(heap, k, packed_candidates, 0, count)
                + margin_scale * margins[level] * coded_kth_distance
            )
            if level < finest:
                cutoff += (
                    margin_scale
                    * DISTANCE_GAP_WEIGHT
                    * max(0, _compute_mean_distance_gap(query_address, level_table[finest], heap))
                )
            count = filter_by_distance(cutoff, packed_candidates, 0, count)
    return count


@kernel
def search_exact(
    query_address: int,
    level_table: Int64Array,
    lower_bound_levels: Int64Array,
    rows: NDArray[np.uint32],
    packed_candidates: Int64Array,
    k: int,
) -> int:
    """Write to `packed_candidates` the `k` of `rows` nearest to the record at `query_address`, and their
    ties.

    Prunes at `lower_bound_levels`, which are indices into `level_table`. Returns the result count.
    """
    finest_level, count = level_table[len(level_table) - 1], len(rows)
    seed_heap, heap = np.empty(SEEDS_PER_RESULT * k + 1, np.int64), np.empty(k + 1, np.int64)
    for i in range(count):
        packed_candidates[i] = rows[i]
    for level in lower_bound_levels[:-1]:
        if count > SEEDS_PER_RESULT * k:
            score_candidates(query_address, level_table[level], packed_candidates, 0, count)
            reset_heap(seed_heap, SEEDS_PER_RESULT * k)
            update_heap(seed_heap, SEEDS_PER_RESULT * k, packed_candidates, 0, count)
            score_candidates(query_address, finest_level, seed_heap, 1, len(seed_heap))
            reset_heap(heap, k)
            rounding_error = finest_level[
                COMPARED_BYTES
            ]  # each stored byte is rounded by up to 0.5, in both images
            count = filter_by_distance(
                update_heap(heap, k, seed_heap, 1, len(seed_heap)) + rounding_error,
                packed_candidates,
                0,
                count,
            )
    score_candidates(query_address, finest_level, packed_candidates, 0, count)
    reset_heap(heap, k)
    return filter_by_distance(update_heap(heap, k, packed_candidates, 0, count), packed_candidates, 0, count)
