"""Priority queues for kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.native.kernels import inline_subroutine

Int64Array = NDArray[np.int64]

INFINITE_DISTANCE = 1 << 30  # beyond any distance

# The frontier is a bucket queue: one linked list per step of about 1% in distance, and no comparisons.
# Its array holds each bucket's head, the lowest bucket that may be in use, and each id's link. No id is 0.
BUCKET_COUNT = 64 * 26
MIN_BUCKET_OFFSET, LINKS_OFFSET = BUCKET_COUNT, BUCKET_COUNT + 1
_BUCKET_BIAS = (127 + 5) << 6  # the exponent and top 6 mantissa bits of float32(32)


@inline_subroutine
def clear_frontier(frontier: NDArray[np.uint32]) -> None:
    """Empty the bucket queue `frontier`."""
    for bucket in range(BUCKET_COUNT):
        frontier[bucket] = 0
    frontier[MIN_BUCKET_OFFSET] = BUCKET_COUNT


@inline_subroutine
def push_frontier(frontier: NDArray[np.uint32], node_id: Any, distance: Any) -> None:
    """Add `node_id` to the bucket of `frontier` for `distance`."""
    bucket = np.uint64((np.float32(distance + 32).view(np.int32) >> 17) - _BUCKET_BIAS)  # a logarithm
    frontier[np.uint64(LINKS_OFFSET + node_id)] = frontier[bucket]
    frontier[bucket] = node_id
    frontier[MIN_BUCKET_OFFSET] = min(frontier[MIN_BUCKET_OFFSET], bucket)


@inline_subroutine
def pop_frontier(frontier: NDArray[np.uint32]) -> Any:
    """Remove and return a node id from the nearest bucket of `frontier`, or return 0 if it is empty."""
    bucket = np.int64(frontier[MIN_BUCKET_OFFSET])
    while bucket < BUCKET_COUNT and not frontier[np.uint64(bucket)]:
        bucket += 1
    frontier[MIN_BUCKET_OFFSET] = bucket
    if bucket == BUCKET_COUNT:
        return 0
    node_id = np.int64(frontier[bucket])
    frontier[bucket] = frontier[LINKS_OFFSET + node_id]
    return node_id


@inline_subroutine
def reset_heap(heap: Int64Array, size: int) -> None:
    """Fill `heap`, a max-heap of `size` packed candidates rooted at index 1, with infinite distances."""
    for index in range(size + 1):
        heap[index] = INFINITE_DISTANCE << 32


@inline_subroutine
def update_heap(heap: Int64Array, size: int, packed_candidates: Int64Array, start: int, stop: int) -> Any:
    """Keep in `heap` the `size` nearest of its own and `packed_candidates[start:stop]`.

    Returns the largest distance in the heap.
    """
    for i in range(start, stop):
        candidate, index = packed_candidates[np.uint64(i)], 1
        if candidate < heap[1]:
            while 2 * index <= size:
                child = 2 * index + (2 * index < size and heap[2 * index + 1] > heap[2 * index])
                if heap[child] < candidate:
                    break
                heap[index], index = heap[child], child
            heap[index] = candidate
    return heap[1] >> 32
