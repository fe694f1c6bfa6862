"""Cosine distances between a query and stored vectors, and the exact search kernel.

A query is a rotated vector of int16s, so a dot product is exact, and equal vectors have equal distances.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.features.vector_rotation import rotate_vector
from imgindex.features.vectors import (
    MAX_NORM,
    MIN_NORM,
    RESIDUAL_NORM,
    RESIDUAL_STEP,
    STEPS_PER_SIGMA,
    WORD_WIDTH,
    ZERO_BYTE,
)
from imgindex.indexes.tree.constants import (
    CODE_PAGES,
    DISTANCE_UNIT,
    RESIDUAL_PAGES,
    ROW_MASK,
    ROW_PAGES,
    SCALE_PAGES,
)
from imgindex.indexes.tree.priority_queues import INFINITE_DISTANCE, Int64Array, reset_heap, update_heap
from imgindex.indexes.tree.reranking import filter_by_distance
from imgindex.native.byte_simd import compute_dot_product
from imgindex.native.kernels import inline_subroutine, kernel, subroutine
from imgindex.native.memory import get_row_address, load_float32, load_uint32, prefetch_bytes

QUERY_NORM = 32000  # no component overflows an int16, and no dot product an int32
SCALES_BYTES = 12
PREFETCH_COUNT = 4  # how many vectors ahead of the current one are prefetched


class VectorQuery(NamedTuple):
    """A query, and the constants that turn its dot products with stored bytes into distances."""

    values: NDArray[np.int16]  # (W,)
    zero_product: int  # the dot product with bytes that are all ZERO_BYTE
    product_unit: float  # the distance that one unit of a dot product subtracts
    step_distance: float  # the most that one code step can change a distance


@subroutine
def make_query(
    vector: NDArray[np.float64], permutations: NDArray[np.uint32], signs: NDArray[np.float32]
) -> Any:
    """Return the `VectorQuery` of `vector`, rotated by `permutations` and `signs`.

    Raises `ValueError` if its norm is NaN or out of range.
    """
    width, norm = permutations.shape[1], 0.0
    for i in range(len(vector)):
        norm += vector[i] * vector[i]
    if not MIN_NORM <= np.sqrt(norm) <= MAX_NORM:
        raise ValueError("the vector's norm is out of range")
    buffers, values = np.zeros((2, width), np.float32), np.empty(width, np.int16)
    rotated, scale = buffers[0], QUERY_NORM / np.sqrt(norm)
    for i in range(len(vector)):
        rotated[i] = vector[i] * scale
    rotate_vector(rotated, permutations, signs, buffers[1])
    total = squares = np.int64(0)
    for i in range(width):
        values[i] = np.int32(np.rint(rotated[i]))
        total, squares = total + values[i], squares + np.int64(values[i]) ** 2
    step_distance = DISTANCE_UNIT / (STEPS_PER_SIGMA * np.sqrt(width))
    return VectorQuery(values, ZERO_BYTE * int(total), step_distance / np.sqrt(squares), step_distance)


@inline_subroutine
def compute_similarity(query: VectorQuery, address: Any) -> Any:
    """Return the cosine, in units of distance, between `query` and the code or centroid at `address`."""
    product = compute_dot_product(
        np.int64(query.values.ctypes.data), address, len(query.values) // WORD_WIDTH
    )
    return (product - query.zero_product) * query.product_unit


@inline_subroutine
def _compute_exact_distance(query: VectorQuery, pages: Int64Array, record_id: Any) -> Any:
    """Return the distance of `query` from the code plus the residual of `record_id`, in the table `pages`."""
    width = len(query.values)
    step = load_float32(get_row_address(pages[SCALE_PAGES], record_id, SCALES_BYTES) + 4 * RESIDUAL_STEP)
    similarity = compute_similarity(query, get_row_address(pages[CODE_PAGES], record_id, width))
    similarity += step * compute_similarity(query, get_row_address(pages[RESIDUAL_PAGES], record_id, width))
    distance = DISTANCE_UNIT - similarity
    return np.int64(max(distance, 0.0)) if distance < 2 * DISTANCE_UNIT else 2 * DISTANCE_UNIT  # or NaN


@subroutine
def select_results(
    query: VectorQuery, pages: Int64Array, packed_candidates: Int64Array, heap: Int64Array
) -> Int64Array:
    """Return the `len(heap) - 1` of `packed_candidates` that are nearest to `query`, and their ties.

    The results hold exact distances, and rows instead of record ids. `pages` is the page table.
    """
    width, count, k = len(query.values), len(packed_candidates), len(heap) - 1
    for i in range(-PREFETCH_COUNT, count):
        if i + PREFETCH_COUNT < count:
            record_id = packed_candidates[i + PREFETCH_COUNT] & ROW_MASK
            prefetch_bytes(get_row_address(pages[SCALE_PAGES], record_id, SCALES_BYTES), 1)
            prefetch_bytes(get_row_address(pages[ROW_PAGES], record_id, 4), 1)
            prefetch_bytes(get_row_address(pages[RESIDUAL_PAGES], record_id, width), width)
        if i >= 0:
            record_id = packed_candidates[i] & ROW_MASK
            row = load_uint32(get_row_address(pages[ROW_PAGES], record_id, 4))
            packed_candidates[i] = _compute_exact_distance(query, pages, record_id) << 32 | row
    reset_heap(heap, k)
    count = filter_by_distance(update_heap(heap, k, packed_candidates, 0, count), packed_candidates, 0, count)
    return packed_candidates[:count].copy()


@kernel
def scan_vectors(
    vector: NDArray[np.float64], rotation: tuple, pages: Int64Array, record_ids: NDArray[np.uint32], k: int
) -> Int64Array:
    """Return exactly the `k` of `record_ids` that are nearest to `vector`, as `select_results` does.

    `rotation` is a `Rotation` as a plain tuple, and `pages` is the page table. A residual is read only if
    its norm is enough to bring the code within the kth distance.
    """
    query = make_query(vector, rotation[0], rotation[1])
    width, heap = len(query.values), np.empty(k + 1, np.int64)
    packed_candidates, count, kth_distance = np.empty(len(record_ids), np.int64), 0, INFINITE_DISTANCE
    reset_heap(heap, k)
    for i in range(len(record_ids)):
        if i + PREFETCH_COUNT < len(record_ids):
            next_id = np.int64(record_ids[i + PREFETCH_COUNT])
            prefetch_bytes(get_row_address(pages[CODE_PAGES], next_id, width), width)
        record_id = np.int64(record_ids[i])
        distance = DISTANCE_UNIT - compute_similarity(
            query, get_row_address(pages[CODE_PAGES], record_id, width)
        )
        error = load_float32(get_row_address(pages[SCALE_PAGES], record_id, SCALES_BYTES) + 4 * RESIDUAL_NORM)
        if distance - error * query.step_distance <= kth_distance + 1:
            packed_candidates[count] = _compute_exact_distance(query, pages, record_id) << 32 | record_id
            kth_distance = update_heap(heap, k, packed_candidates, count, count + 1)
            count += packed_candidates[count] >> 32 <= kth_distance
    count = filter_by_distance(kth_distance, packed_candidates, 0, count)
    return select_results(query, pages, packed_candidates[:count], heap)
