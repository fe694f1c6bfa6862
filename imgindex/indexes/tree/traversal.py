"""The approximate search kernel: best-first tree traversal, then coarse-to-fine reranking."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.tree.constants import (
    CODED_LEVEL,
    NODE_ADDRESS,
    NODE_ENTRY_COUNT,
    NODE_HEADER_BYTES,
    NODE_LEVEL_OFFSET,
    ROW_STRIDE,
    VECTOR_OFFSET,
    PruningThresholds,
    TreeTables,
    Workspace,
)
from imgindex.indexes.tree.leaf_codes import MAX_QUERY_MASKS, CodeQuery, filter_by_codes, get_codes_address
from imgindex.indexes.tree.priority_queues import (
    INFINITE_DISTANCE,
    Int64Array,
    clear_frontier,
    pop_frontier,
    push_frontier,
    reset_heap,
    update_heap,
)
from imgindex.indexes.tree.reranking import (
    compute_level_distance,
    filter_by_distance,
    rerank_candidates,
    score_candidates,
)
from imgindex.native.kernels import inline_subroutine, kernel
from imgindex.native.memory import load_uint32, prefetch_bytes

# A branch's best leaf is nearer than its centroid, by about this fraction per doubling of its size past 32.
BRANCH_DISCOUNT = 0.019
# In images. Batches double up to the default size, and later are 1/BATCH_DIVISOR of the images visited.
FIRST_BATCH_SIZE, DEFAULT_BATCH_SIZE, BATCH_DIVISOR = 50, 800, 8
# Margins are tuned for photos. If a result used more than MAX_MARGIN_USAGE of the coded level's margin, the
# search is repeated with the margins multiplied by MARGIN_GROWTH times that usage.
MAX_MARGIN_USAGE, MARGIN_GROWTH = 0.7, 1.9
MAX_BATCH_LEAVES = 2048
UNLOADED_NODE_SIZE = 48  # the image count assumed for a node until it is loaded
LEAF_PREFETCH_BYTES = 128  # of a leaf's codes, prefetched as soon as the leaf joins a batch


class _SearchBuffers(NamedTuple):
    """Small arrays that `search_tree` allocates, because inline subroutines cannot."""

    heap: Int64Array  # (k + 1,): max-heap of the k nearest packed candidates
    leaf_ids: Int64Array  # (MAX_BATCH_LEAVES + 1,): the current batch
    query_masks: Int64Array  # (MAX_QUERY_MASKS,): for `filter_by_codes`


@inline_subroutine
def _expand_branch(
    query_address: int, level_table: Int64Array, branch: Int64Array, frontier: NDArray[np.uint32]
) -> None:
    """Push the children of `branch`, a row of the node table, onto `frontier`.

    A child's priority is its centroid's distance from the record at `query_address`, at the branch's level
    in `level_table`.
    """
    ids_address, entry_count = branch[NODE_ADDRESS] + NODE_HEADER_BYTES, branch[NODE_ENTRY_COUNT]
    prefetch_bytes(ids_address, entry_count * (8 + level_table[CODED_LEVEL, ROW_STRIDE]))
    level = level_table[load_uint32(branch[NODE_ADDRESS] + NODE_LEVEL_OFFSET)]
    centroids_address = ids_address + 4 * entry_count
    counts_address = centroids_address + entry_count * level[ROW_STRIDE]
    for i in range(entry_count):
        child_id = load_uint32(ids_address + 4 * i)
        centroid_address = centroids_address + i * level[ROW_STRIDE]
        distance = np.float32(compute_level_distance(query_address, level, centroid_address))
        if child_id & 1:
            doublings = np.log2(np.float32(load_uint32(counts_address + 4 * i) / 32))
            distance *= np.float32(1 - BRANCH_DISCOUNT * doublings)
        push_frontier(frontier, child_id, distance)


@inline_subroutine
def _count_searched_rows(leaf: Int64Array, row_mask: NDArray[np.bool_]) -> int:
    """Return how many rows of `leaf`, a row of the node table, are in `row_mask`. An empty mask has all.

    Only these count as visited, so a search does not stop early in a region that a filter excludes.
    """
    row_count = leaf[NODE_ENTRY_COUNT]
    if len(row_mask):
        for i in range(leaf[NODE_ENTRY_COUNT]):
            row_count -= 1 - row_mask[load_uint32(leaf[NODE_ADDRESS] + NODE_HEADER_BYTES + 4 * i)]
    return row_count


@inline_subroutine
def _collect_candidates(
    query_address: int,
    tree: TreeTables,
    workspace: Workspace,
    buffers: _SearchBuffers,
    pruning: PruningThresholds,
    min_kth_distance: int,
    row_mask: NDArray[np.bool_],
) -> int:
    """Visit the leaves of `tree` nearest to the record at `query_address`, until `pruning` stops the search.

    Leaves in `workspace` the candidates within a margin of the kth distance at the coded level, and in
    `buffers.heap` the k nearest. The kth distance counts as at least `min_kth_distance`. Returns the
    candidate count. `row_mask`, and how unloaded nodes are reported, are as in `search_tree`.
    """
    level_table, margins, node_table, root_id = tree
    frontier, packed_candidates = workspace
    heap, leaf_ids, query_masks = buffers
    margin = pruning.margin_scale * margins[CODED_LEVEL]
    code_error_margin = pruning.margin_scale * pruning.code_error_margin
    k = len(heap) - 1
    reset_heap(heap, k)
    clear_frontier(frontier)
    push_frontier(frontier, root_id, 0)
    visited_count, count, kth_distance, cutoff = 0, 0, INFINITE_DISTANCE, INFINITE_DISTANCE
    recent_hits = recent_images = 0.0  # both are halved after each batch

    while kth_distance == INFINITE_DISTANCE or recent_hits >= pruning.min_hit_rate * recent_images:
        batch_start = visited_count
        batch_size = min(
            max(FIRST_BATCH_SIZE, visited_count), max(DEFAULT_BATCH_SIZE, visited_count // BATCH_DIVISOR)
        )
        leaf_count = unloaded_count = 0
        while visited_count < batch_start + batch_size and leaf_count < MAX_BATCH_LEAVES:
            node_id = pop_frontier(frontier)
            if not node_id:
                break
            if not node_table[node_id, NODE_ADDRESS]:
                packed_candidates[unloaded_count] = node_id
                unloaded_count += 1
                visited_count += UNLOADED_NODE_SIZE
            elif node_id & 1:
                _expand_branch(query_address, level_table, node_table[node_id], frontier)
            else:
                row_count = _count_searched_rows(node_table[node_id], row_mask)
                if not row_count:
                    continue
                prefetch_bytes(get_codes_address(node_table[node_id]), LEAF_PREFETCH_BYTES)
                leaf_ids[leaf_count] = leaf_ids[leaf_count + 1] = node_id
                leaf_count += 1
                visited_count += row_count
        if unloaded_count:
            return -unloaded_count
        if not leaf_count:
            break

        start = count
        for i in range(leaf_count):
            prefetch_address = get_codes_address(node_table[leaf_ids[i + 1]]) + LEAF_PREFETCH_BYTES
            query = CodeQuery(query_address, level_table[CODED_LEVEL], cutoff, code_error_margin, query_masks)
            count = filter_by_codes(
                query, node_table[leaf_ids[i]], packed_candidates, count, prefetch_address
            )
        stop, count = count, start
        for i in range(start, stop):
            row = packed_candidates[count] = load_uint32(packed_candidates[i])
            count += row_mask[row] if len(row_mask) else True
        score_candidates(query_address, level_table[CODED_LEVEL], packed_candidates, start, count)
        kth_distance = max(update_heap(heap, k, packed_candidates, start, count), min_kth_distance)
        cutoff = int(min(INFINITE_DISTANCE, kth_distance * (1 + margin)))
        recent_hits, recent_images = recent_hits / 2, recent_images / 2 + visited_count - batch_start
        for i in range(start, count):
            recent_hits += packed_candidates[i] >> 32 <= kth_distance * pruning.hit_radius_ratio
        count = filter_by_distance(cutoff, packed_candidates, start, count)
    return filter_by_distance(cutoff, packed_candidates, 0, count)


@kernel
def search_tree(
    query_address: int,
    tree_fields: tuple,
    workspace_fields: tuple,
    k: int,
    pruning_fields: tuple,
    row_mask: NDArray[np.bool_],
) -> int:
    """Find about the `k` rows nearest to the record at `query_address`, and their ties.

    `tree_fields`, `workspace_fields` and `pruning_fields` are a `TreeTables`, a `Workspace` and a
    `PruningThresholds` as plain tuples: Numba's dispatcher types a named tuple in Python, on every call.
    Unless `row_mask` is empty, only the rows for which it is true are searched.

    Writes packed candidates to the workspace and returns their count. If it needs nodes that are not in the
    node table yet, it writes their ids instead and returns their count negated.
    """
    tree, workspace = TreeTables(*tree_fields), Workspace(*workspace_fields)
    margin_scale, code_error_margin, hit_radius_ratio, min_hit_rate = pruning_fields
    heap, coded_level = np.empty(k + 1, np.int64), tree.level_table[CODED_LEVEL]
    buffers = _SearchBuffers(
        heap, np.empty(MAX_BATCH_LEAVES + 1, np.int64), np.empty(MAX_QUERY_MASKS, np.int64)
    )
    # Smooth images may have nearer sketches than a textured query's copies, so no cutoff may fall below
    # the query's distance from its own sketch.
    self_distance = compute_level_distance(
        query_address, coded_level, query_address + coded_level[VECTOR_OFFSET]
    )
    while True:
        pruning = PruningThresholds(margin_scale, code_error_margin, hit_radius_ratio, min_hit_rate)
        count = _collect_candidates(query_address, tree, workspace, buffers, pruning, self_distance, row_mask)
        if count < 0 or len(tree.level_table) == 1:
            return count
        kth_distance = max(heap[1] >> 32, self_distance, 1)
        count = rerank_candidates(query_address, tree, margin_scale, workspace.packed_candidates, count, heap)
        score_candidates(query_address, coded_level, heap, 1, len(heap))
        margin = margin_scale * tree.margins[CODED_LEVEL]
        margin_usage = 0.0  # the fraction of `margin` that the results needed
        for candidate in heap[1:]:
            margin_usage = max(margin_usage, ((candidate >> 32) - kth_distance) / (margin * kth_distance))
        if margin_usage <= MAX_MARGIN_USAGE:
            return count
        margin_scale *= MARGIN_GROWTH * margin_usage
