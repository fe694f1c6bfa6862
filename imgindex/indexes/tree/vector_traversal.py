"""The approximate vector search kernel: best-first traversal, then sign codes, codes and residuals."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.tree.constants import (
    CENTER_SQUARED_NORM,
    CODE_PAGES,
    DISTANCE_UNIT,
    NODE_ADDRESS,
    NODE_ENTRY_COUNT,
    NODE_HEADER_BYTES,
    RADIUS_BONUS,
    ROW_MASK,
    SIZE_BONUS,
    VectorTables,
)
from imgindex.indexes.tree.priority_queues import INFINITE_DISTANCE, Int64Array, reset_heap, update_heap
from imgindex.indexes.tree.reranking import filter_by_distance
from imgindex.indexes.tree.sign_codes import ERROR_SIGMA, LeafQuery, fill_lookup_tables, scan_leaf
from imgindex.indexes.tree.vector_scoring import (
    PREFETCH_COUNT,
    VectorQuery,
    compute_similarity,
    make_query,
    select_results,
)
from imgindex.native.byte_simd import BLOCK_SIZE
from imgindex.native.kernels import inline_subroutine, kernel, subroutine
from imgindex.native.memory import get_row_address, load_uint32, prefetch_bytes

# In vectors. Batches double up to the default size, and later are 1/BATCH_DIVISOR of the vectors visited.
FIRST_BATCH_SIZE, DEFAULT_BATCH_SIZE, BATCH_DIVISOR = 200, 400, 5
UNLOADED_NODE_SIZE = 32  # the vector count assumed for a node until it is loaded
ROUNDING_MARGIN = 1.5  # code steps: 3.7 standard deviations of the error in a difference of two distances
MIN_ORTHOGONAL_NORM = 0.1  # even along a centroid, an estimate has the error of the rounded lookup tables
# Rows of the workspace. The last is by node id.
CANDIDATES, POSITIONS, LEAF_IDS, SIMILARITIES = range(4)


@inline_subroutine
def _compute_orthogonal_norm(similarity: Any, statistics: NDArray[np.float32]) -> Any:
    """Return the norm of the unit query's part that is orthogonal to a node's centroid.

    `similarity` is their dot product in units of distance, and `statistics` the node's.
    """
    squared_projection = (similarity / DISTANCE_UNIT) ** 2 / statistics[CENTER_SQUARED_NORM]
    return np.sqrt(max(1 - squared_projection, MIN_ORTHOGONAL_NORM**2))


@subroutine
def _expand_branch(
    query: VectorQuery,
    branch: Int64Array,
    node_statistics: NDArray[np.float32],
    similarities: Int64Array,
    frontier: list[Any],
) -> None:
    """Push the children of `branch`, a row of the node table, onto the heap `frontier`.

    Sets their `similarities` to `query`, by node id. A child's priority is that plus its bonuses in
    `node_statistics`, which estimates the similarity of its best vector.
    """
    ids_address, child_count = branch[NODE_ADDRESS] + NODE_HEADER_BYTES, branch[NODE_ENTRY_COUNT]
    width = len(query.values)
    for i in range(child_count):
        child_id, centroid_address = (
            load_uint32(ids_address + 4 * i),
            ids_address + 4 * child_count + i * width,
        )
        prefetch_bytes(centroid_address + 2 * width, width)
        similarity = similarities[child_id] = compute_similarity(query, centroid_address)
        statistics = node_statistics[child_id]
        bonus = statistics[SIZE_BONUS] + statistics[RADIUS_BONUS] * _compute_orthogonal_norm(
            similarity, statistics
        )
        heapq.heappush(frontier, np.int64(-(similarity + DISTANCE_UNIT * bonus) / 4) << 32 | child_id)


@inline_subroutine
def _move_nearest_to_front(packed_candidates: Int64Array, heap: Int64Array) -> None:
    """Move the `len(heap) - 1` nearest of `packed_candidates` to its front, using `heap` as scratch space."""
    reset_heap(heap, len(heap) - 1)
    update_heap(heap, len(heap) - 1, packed_candidates, 0, len(packed_candidates))
    front = 0
    for i in range(len(packed_candidates)):
        if packed_candidates[i] <= heap[1]:
            packed_candidates[front], packed_candidates[i] = packed_candidates[i], packed_candidates[front]
            front += 1


@subroutine
def _score_by_codes(
    query: VectorQuery, code_pages: Int64Array, packed_candidates: Int64Array, heap: Int64Array, margin: int
) -> int:
    """Replace the lower bounds in `packed_candidates` with the distances of their codes from `query`.

    Updates `heap`, keeps only the candidates within `margin` of its kth distance, and returns their count.
    `code_pages` holds the codes' page addresses.
    """
    width, count, k = len(query.values), len(packed_candidates), len(heap) - 1
    kept_count = prefetched_count = pending_count = 0
    for i in range(count):
        cutoff = (heap[1] >> 32) + margin
        while prefetched_count < count and pending_count <= PREFETCH_COUNT:
            candidate = packed_candidates[prefetched_count]
            prefetched_count += 1
            if candidate >> 32 <= cutoff:  # compacted, so that the pending candidates follow `i`
                prefetch_bytes(get_row_address(code_pages, candidate & ROW_MASK, width), width)
                packed_candidates[i + pending_count] = candidate
                pending_count += 1
        if not pending_count:
            break
        record_id, pending_count = packed_candidates[i] & ROW_MASK, pending_count - 1
        distance = np.int64(
            DISTANCE_UNIT - compute_similarity(query, get_row_address(code_pages, record_id, width))
        )
        if distance <= cutoff:
            packed_candidates[kept_count] = distance << 32 | record_id
            update_heap(heap, k, packed_candidates, kept_count, kept_count + 1)
            kept_count += 1
    return kept_count


@inline_subroutine
def _compute_mean_position(workspace: Int64Array, count: int, cutoff: Any) -> Any:
    """Return the mean position of those of the `count` candidates in `workspace` that are within `cutoff`."""
    total = near_count = 0
    for i in range(count):
        if workspace[CANDIDATES, i] >> 32 <= cutoff:
            total, near_count = total + workspace[POSITIONS, i], near_count + 1
    return total / max(near_count, 1)


@kernel
def search_vector_tree(
    vector: NDArray[np.float64], tree_fields: tuple, workspace: Int64Array, k: int, pruning_fields: tuple
) -> tuple[bool, Int64Array]:
    """Find about the `k` vectors nearest to `vector`, and their ties, in a tree whose root is a branch.

    `tree_fields` and `pruning_fields` are a `VectorTables` and a `VectorPruning` as plain tuples. `workspace`
    is (4, records + node ids) scratch space. Returns True and the results of `select_results`, or False and
    the ids of the nodes that must be loaded first.
    """
    tree = VectorTables(*tree_fields)
    error_sigmas, position_ratio, min_visited_count = pruning_fields
    query = make_query(vector, tree.permutations, tree.signs)
    node_table, statistics = tree.node_table, tree.node_statistics
    candidates, leaf_ids, similarities = workspace[CANDIDATES], workspace[LEAF_IDS], workspace[SIMILARITIES]
    tables, scratch = np.empty(4 * len(query.values), np.uint8), np.empty(BLOCK_SIZE, np.float32)
    lookup_step, lookup_offset = fill_lookup_tables(query.values, tables)
    heap, scratch_heap = np.empty(k + 1, np.int64), np.empty(k + 1, np.int64)
    reset_heap(heap, k)
    margin, frontier = int(ROUNDING_MARGIN * query.step_distance), [tree.root_id]
    visited_count, count, kth_distance, stop_count = 0, 0, INFINITE_DISTANCE, 0.0

    while frontier and (kth_distance == INFINITE_DISTANCE or visited_count < stop_count):
        batch_start, leaf_count, unloaded_count = visited_count, 0, 0
        batch_size = min(
            max(FIRST_BATCH_SIZE, visited_count), max(DEFAULT_BATCH_SIZE, visited_count // BATCH_DIVISOR)
        )
        while frontier and visited_count < batch_start + batch_size:
            node_id = heapq.heappop(frontier) & ROW_MASK
            node = node_table[node_id]
            if not node[NODE_ADDRESS]:
                candidates[unloaded_count] = node_id
                unloaded_count, visited_count = unloaded_count + 1, visited_count + UNLOADED_NODE_SIZE
            elif node_id & 1:
                _expand_branch(query, node, statistics, similarities, frontier)
            else:
                leaf_ids[leaf_count] = leaf_ids[leaf_count + 1] = node_id
                leaf_count, visited_count = leaf_count + 1, visited_count + node[NODE_ENTRY_COUNT]
        if unloaded_count:
            return False, candidates[:unloaded_count].copy()

        start = count
        for i in range(leaf_count):
            cosine = similarities[leaf_ids[i]] / DISTANCE_UNIT
            projection = cosine / statistics[leaf_ids[i], CENTER_SQUARED_NORM]
            error = (
                error_sigmas
                * ERROR_SIGMA
                * _compute_orthogonal_norm(similarities[leaf_ids[i]], statistics[leaf_ids[i]])
            )
            leaf_query = LeafQuery(
                DISTANCE_UNIT * (1 - cosine),
                lookup_step * query.product_unit,
                lookup_offset * query.product_unit + error * query.step_distance,
                projection * query.step_distance**2 / DISTANCE_UNIT,
                float(kth_distance + margin),
            )
            leaf, next_leaf = node_table[leaf_ids[i]], node_table[leaf_ids[i + 1]]
            count = scan_leaf(leaf, leaf_query, tables, scratch, candidates, count, next_leaf)
        if count - start > 2 * k:  # the likeliest candidates lower the cutoff for the rest
            _move_nearest_to_front(candidates[start:count], scratch_heap)
        count = start + _score_by_codes(query, tree.pages[CODE_PAGES], candidates[start:count], heap, margin)
        for i in range(start, count):
            workspace[POSITIONS, i] = (batch_start + visited_count) // 2
        kth_distance = heap[1] >> 32
        stop_count = min_visited_count + position_ratio * _compute_mean_position(
            workspace, count, kth_distance + margin
        )
    count = filter_by_distance(kth_distance + margin, candidates, 0, count)
    return True, select_results(query, tree.pages, candidates[:count], heap)
