"""A dendrogram's blocks, joined into one binary tree in SciPy's numbering."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.dendrogram.blocks import MergeBlock

RowArray = NDArray[np.uint32]
# A leaf's rows, or a block with the function that returns the subtree of each of its unit ids.
type Subtree = RowArray | tuple[MergeBlock, Callable[[int], Subtree]]
type SplitLeaf = Callable[[RowArray], MergeBlock]


@dataclass(frozen=True)
class Linkage:
    """The whole dendrogram.

    Nodes 0 to n - 1 are the leaves, left to right. Node n + i is the i-th merge, cheapest available first.
    """

    unit_ids: list[int]  # each leaf's id, which names its model
    leaf_rows: list[RowArray]  # each leaf's rows
    merges: list[tuple[int, int]]
    losses: list[float]  # of each node, in bits times the index's image count
    sizes: list[int]
    representatives: list[int]

    @property
    def root(self) -> int:
        """The root's node number."""
        return len(self.sizes) - 1

    def get_children(self, node: int) -> tuple[int, ...]:
        """Return the two children of `node`, or an empty tuple for a leaf."""
        return self.merges[node - len(self.unit_ids)] if node >= len(self.unit_ids) else ()

    @cached_property
    def leaf_ranges(self) -> list[range]:
        """The leaves below each node."""
        ranges = [range(leaf, leaf + 1) for leaf in range(len(self.unit_ids))]
        for left, right in self.merges:
            ranges.append(range(ranges[left].start, ranges[right].stop))
        return ranges

    def cut_subtree(self, node: int, max_count: int) -> list[int]:
        """Return up to `max_count` nodes that partition the leaves of `node`, undoing its last merges."""
        heap = [-node]
        while len(heap) < max_count and (children := self.get_children(-heap[0])):
            heapq.heapreplace(heap, -children[0])
            heapq.heappush(heap, -children[1])
        return sorted((-entry for entry in heap), key=lambda entry: self.leaf_ranges[entry].start)

    def to_scipy_matrix(self) -> NDArray[np.float64]:
        """Return the (n - 1, 4) linkage matrix in SciPy's format, with heights in bits.

        Single losses may fall from one merge to the next, so heights are their cumulative sum.
        """
        leaf_count = len(self.unit_ids)
        heights = np.cumsum(self.losses[leaf_count:]) / (self.sizes[-1] if leaf_count else 1)
        leaf_counts = [len(leaf_range) for leaf_range in self.leaf_ranges[leaf_count:]]
        return np.column_stack([np.reshape(self.merges, (-1, 2)), heights, leaf_counts]).astype(np.float64)


class Dendrogram(Protocol):
    """One snapshot's dendrogram under one measure."""

    def load_linkage(self, split_leaf: SplitLeaf | None = None) -> Linkage:
        """Return the whole dendrogram. `split_leaf` is as in `join_blocks`."""

    def read_vectors(self, rows: RowArray) -> NDArray[np.uint8]:
        """Return the (n, W) vectors of `rows`, among which representatives are chosen."""

    def compute_distributions(self, rows: RowArray) -> NDArray[np.float32]:
        """Return the (n, M) p(y|x) of `rows`."""

    def load_leaf_models(self, tree: Linkage, is_restricted: bool) -> NDArray[np.float32]:
        """Return the summed distributions of each leaf of `tree`, which omits rows if `is_restricted`."""


def make_image_leaf(row: int) -> Subtree:
    """Return the leaf that holds only `row`."""
    return np.array([row], np.uint32)


def join_blocks(root: Subtree | None, split_leaf: SplitLeaf | None = None) -> Linkage:
    """Join the blocks from `root`, which is None if there are no images, into one `Linkage`.

    With `split_leaf`, which returns a block over a leaf's rows, the leaves are single images.
    """
    unit_ids: list[int] = []
    leaf_rows: list[RowArray] = []
    leaf_stats: list[tuple[int, int, float]] = []  # size, representative, loss
    pairs: list[tuple[int, int]] = []  # a leaf's number, or the complement of a merge's
    merge_stats: list[tuple[int, int, float]] = []

    def append_block(block: MergeBlock, load_subtree: Callable[[int], Subtree]) -> int:
        """Append the leaves and merges below `block`, and return its root as `pairs` refers to it.

        `load_subtree` returns the subtree of each of the block's unit ids.
        """
        block_nodes = block.nodes.tolist()
        reference_by_index: dict[int, int] = {}
        stack = [len(block_nodes) - 1]
        while stack:  # not recursion: merges of near-identical images form long chains
            left, right, size, representative, loss = block_nodes[stack[-1]]
            if right >= 0 and left not in reference_by_index:
                stack += right, left
                continue
            if right >= 0:
                pairs.append((reference_by_index[left], reference_by_index[right]))
                merge_stats.append((size, representative, loss))
                reference = ~(len(pairs) - 1)
            elif isinstance(subtree := load_subtree(left), tuple):
                reference = append_block(*subtree)
            elif split_leaf and len(subtree) > 1:
                reference = append_block(split_leaf(subtree), make_image_leaf)
            else:
                reference = len(unit_ids)
                unit_ids.append(left)
                leaf_rows.append(subtree)
                leaf_stats.append((size, representative, 0.0))
            reference_by_index[stack.pop()] = reference
        return reference

    if isinstance(root, tuple):
        append_block(*root)
    return _make_linkage(unit_ids, leaf_rows, leaf_stats, pairs, merge_stats)


def _make_linkage(
    unit_ids: list[int],
    leaf_rows: list[RowArray],
    leaf_stats: list[tuple[int, int, float]],
    pairs: list[tuple[int, int]],
    merge_stats: list[tuple[int, int, float]],
) -> Linkage:
    """Return the `Linkage` of the leaves `unit_ids`, which have `leaf_rows`, and of the merges `pairs`.

    A pair has leaves' numbers or merges' complements. `leaf_stats` and `merge_stats` have each node's size,
    representative and loss.
    """
    order = _order_merges_by_loss(pairs, [loss for _, _, loss in merge_stats])
    numbers = {~merge: len(unit_ids) + step for step, merge in enumerate(order)}
    merges = [
        (numbers.get(left, left), numbers.get(right, right))
        for left, right in (pairs[merge] for merge in order)
    ]
    node_stats = leaf_stats + [merge_stats[merge] for merge in order]
    return Linkage(
        unit_ids,
        leaf_rows,
        merges,
        [stats[2] for stats in node_stats],
        [stats[0] for stats in node_stats],
        [stats[1] for stats in node_stats],
    )


def restrict_linkage(tree: Linkage, row_mask: NDArray[np.bool_]) -> Linkage:
    """Return `tree` with only the rows in `row_mask`, and without the leaves and merges that become empty.

    A merge's loss is scaled as if the remaining rows of each side were a random sample of it.
    """
    rows_by_leaf = {
        leaf: kept for leaf, rows in enumerate(tree.leaf_rows) if len(kept := rows[row_mask[rows]])
    }
    reference_by_node = {leaf: number for number, leaf in enumerate(rows_by_leaf)}
    stats_by_reference = {
        number: (
            len(rows),
            tree.representatives[leaf] if row_mask[tree.representatives[leaf]] else int(rows[0]),
            0.0,
        )
        for number, (leaf, rows) in enumerate(rows_by_leaf.items())
    }
    leaf_stats = list(stats_by_reference.values())
    pairs: list[tuple[int, int]] = []
    for node, children in enumerate(tree.merges, len(tree.unit_ids)):
        references = [reference_by_node[child] for child in children if child in reference_by_node]
        if len(references) == 2:
            sides = [stats_by_reference[reference] for reference in references]
            scale = sum(1 / tree.sizes[child] for child in children) / sum(1 / size for size, _, _ in sides)
            stats_by_reference[~len(pairs)] = (
                sides[0][0] + sides[1][0],
                max(sides)[1],
                tree.losses[node] * scale,
            )
            reference_by_node[node] = ~len(pairs)
            pairs.append((references[0], references[1]))
        elif references:
            reference_by_node[node] = references[0]
    merge_stats = [stats_by_reference[~merge] for merge in range(len(pairs))]
    unit_ids = [tree.unit_ids[leaf] for leaf in rows_by_leaf]
    return _make_linkage(unit_ids, list(rows_by_leaf.values()), leaf_stats, pairs, merge_stats)


def _order_merges_by_loss(pairs: list[tuple[int, int]], losses: list[float]) -> list[int]:
    """Return the indices of the merges `pairs` in greedy order of `losses`, children before parents."""
    parents = {~child: merge for merge, pair in enumerate(pairs) for child in pair if child < 0}
    pending_child_counts = [(left < 0) + (right < 0) for left, right in pairs]
    ready = sorted((losses[merge], merge) for merge, count in enumerate(pending_child_counts) if not count)
    order = []
    while ready:
        _, merge = heapq.heappop(ready)
        order.append(merge)
        if (parent := parents.get(merge)) is not None:
            pending_child_counts[parent] -= 1
            if not pending_child_counts[parent]:
                heapq.heappush(ready, (losses[parent], parent))
    return order
