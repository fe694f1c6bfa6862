"""The memory layouts that the tree's kernels share with the Python code that calls them."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CODED_LEVEL = 0  # the level whose vectors a leaf stores as two-bit codes

# Entry count, level, bytes per vector, and a branch's `size_at_build`, `radius` and `change_count`
NODE_HEADER = struct.Struct("<6I")
NODE_LEVEL_OFFSET, NODE_HEADER_BYTES = 4, NODE_HEADER.size

ROW_MASK = 0xFFFFFFFF  # extracts the row from a packed candidate, which is `distance << 32 | row`

# Columns of `TreeTables.level_table`. The first three are byte offsets in the query's record: of the level's
# vector, and of its lower and upper bounds. The level's page addresses fill the columns from the last on.
(
    VECTOR_OFFSET,
    LOWER_BOUND_OFFSET,
    UPPER_BOUND_OFFSET,
    COMPARED_BYTES,
    DISTANCE_SCALE,
    ROW_STRIDE,
    PAGE_ADDRESSES,
) = range(7)
# Columns of `TreeTables.node_table`
NODE_ADDRESS, NODE_ENTRY_COUNT = range(2)


class TreeTables(NamedTuple):
    """One commit's tree, as the search kernels read it."""

    level_table: NDArray[np.int64]  # (levels, 6 + pages), coarse to fine
    margins: NDArray[np.float64]  # (levels,): `TreeSpec.margins`, negative for a level to skip
    node_table: NDArray[np.int64]  # (node ids, 2); the address is 0 until the node is loaded
    root_id: int


class Workspace(NamedTuple):
    """Scratch arrays for one search at a time."""

    frontier: NDArray[np.uint32]  # the bucket queue of nodes to visit
    packed_candidates: NDArray[np.int64]  # (live rows + node ids,); also receives the results


class PruningThresholds(NamedTuple):
    """Pruning thresholds for approximate tree search. Larger margins raise recall and latency."""

    margin_scale: float  # multiplies `TreeSpec.margins` and `code_error_margin`
    code_error_margin: float  # quantization steps by which an estimate from leaf codes may exceed the cutoff
    hit_radius_ratio: float  # an image within this multiple of the kth distance is a hit
    min_hit_rate: float  # the traversal stops when a smaller fraction of the recent images were hits


# The vector tree.
DISTANCE_UNIT = 1 << 28  # a cosine distance of 1, in a packed candidate
PAGE_COLUMNS = ("code", "residual", "scales", "row")  # whose page addresses are the rows of the page table
CODE_PAGES, RESIDUAL_PAGES, SCALE_PAGES, ROW_PAGES = range(4)
CENTER_SQUARED_NORM, RADIUS_BONUS, SIZE_BONUS = range(3)  # columns of `VectorTables.node_statistics`


class VectorTables(NamedTuple):
    """One commit's vector tree, as its search kernel reads it."""

    permutations: NDArray[np.uint32]  # with `signs`, the `Rotation`
    signs: NDArray[np.float32]
    pages: NDArray[np.int64]  # the page table, (4, pages)
    node_table: NDArray[np.int64]  # as in `TreeTables`
    node_statistics: NDArray[np.float32]  # (node ids, 3), set when a node's parent is loaded
    root_id: int


class VectorPruning(NamedTuple):
    """Pruning thresholds for approximate vector search. Larger values raise recall and latency.

    A candidate's position is the number of vectors that were visited before it.
    """

    error_sigmas: float  # standard deviations by which an estimate from sign codes may exceed the cutoff
    position_ratio: float  # the traversal stops at this multiple of the mean position of the k nearest,
    min_visited_count: float  # plus this


def compute_centroids(sums: NDArray[np.uint32], counts: NDArray[np.uint32] | int) -> NDArray[np.uint8]:
    """Return `sums` divided by `counts`, rounded as a branch stores its children's centroids."""
    return (sums / counts + 0.5).astype(np.uint8)
