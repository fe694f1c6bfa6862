"""Inserting into and removing from a cluster tree, within one transaction."""

import functools
import heapq
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError
from imgindex.indexes.tree import clustering, nodes
from imgindex.indexes.tree.constants import CODED_LEVEL
from imgindex.indexes.tree.nodes import NO_NODE, BranchNode, LeafNode, TreeNode
from imgindex.indexes.tree.specs import TreeSpec
from imgindex.storage import keyspace
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import Transaction

FANOUT = 32  # of a newly clustered node; splitting leaves may double it
LEAF_FILL_RATIO = 0.6  # of a new leaf, which leaves capacity for insertions before it splits
DEVIATION_SAMPLE_SIZE = 64
# An inserted image within INLIER_RADIUS_RATIO radii of a centroid counts as one change, and one twice as far
# as MAX_CHANGE_WEIGHT changes.
INLIER_RADIUS_RATIO, MAX_CHANGE_WEIGHT = 1.3, 16

RowArray = NDArray[np.uint32]
NodePath = tuple[int, ...]


class TreeEditor:
    """Caches the nodes that a commit touches, and writes each once.

    Running averages drift from the clusters that a rebuild would find, most of all under sorted input. So a
    subtree whose change count reaches its image count is reclustered. Each image takes part in a logarithmic
    number of reclusterings, and the tree stays shallow for any insertion order. An outlier counts as several
    changes, so a new subject soon gets its own clusters.
    """

    def __init__(self, transaction: Transaction, spec: TreeSpec) -> None:
        """Start editing the tree that `spec` describes, within `transaction`."""
        self._transaction, self._spec = transaction, spec
        root = transaction.manifest.trees.get(spec.name, TreeRoot())
        self.root_id, self._next_number = root.node_id, root.next_number
        self._nodes: dict[int, TreeNode] = {}
        self.changed_ids: set[int] = set()
        self.deleted_ids: set[int] = set()
        self.is_rebuilt = False  # whether every node is new, ids included

    def get_node(self, node_id: int) -> TreeNode:
        """Return the mutable node `node_id`, loading it on first use."""
        if node_id not in self._nodes:
            self._nodes[node_id] = nodes.load_node(self._transaction, self._spec.key_prefix, node_id)
        return self._nodes[node_id]

    def read_vectors(self, level: int, rows: RowArray) -> NDArray[np.uint8]:
        """Return the (n, W) vectors of `rows` at the level with index `level`."""
        return self._spec.read_vectors(self._transaction, level, rows)

    def insert_rows(self, rows: RowArray) -> None:
        """Insert each of `rows` into its nearest leaf. `write_changes` splits the leaves that overflow."""
        if self.root_id == NO_NODE:
            self.rebuild_tree(rows)
        elif len(rows):
            self._insert_into_subtree(self.root_id, rows)

    def remove_rows(self, rows: RowArray) -> None:
        """Remove `rows` from their leaves. Raises `DamagedError` if the tree lacks one."""
        pending_rows = set(rows.tolist())
        removals: list[tuple[NodePath, set[int]]] = []
        for row in rows.tolist():
            paths = self._iterate_leaf_paths(row)
            while row in pending_rows:
                path = next(paths, None)
                if path is None:
                    raise DamagedError(f"the {self._spec.name} tree lacks row {row}: {REPAIR_HINT}")
                if removed_rows := pending_rows.intersection(self._get_leaf(path[-1]).rows.tolist()):
                    removals.append((path, removed_rows))
                    pending_rows -= removed_rows
        for path, removed_rows in removals:
            self._remove_from_leaf(path, removed_rows)

    def rebuild_tree(self, rows: RowArray) -> None:
        """Replace the whole tree with one built over `rows`."""
        self._transaction.delete_prefix(self._spec.key_prefix)
        self._nodes, self.changed_ids, self.deleted_ids, self.is_rebuilt = {}, set(), set(), True
        self.root_id, self._next_number = NO_NODE, 1
        if len(rows):
            fits_in_leaf = len(rows) <= self._spec.root_leaf_size
            self.root_id = (
                self._register_node(LeafNode(rows))
                if fits_in_leaf
                else self._build_subtree(rows, parent_level=None)
            )

    def write_changes(self, recluster: bool = True) -> None:
        """Split overfull leaves, rebuild stale subtrees if `recluster`, and write the changed nodes."""
        if self.root_id in self.changed_ids:
            root = self.get_node(self.root_id)
            if (
                root.size > self._spec.root_leaf_size
                if isinstance(root, LeafNode)
                else recluster and self._is_stale(root)
            ):
                self.rebuild_tree(self._spec.list_rows(self._transaction))
            elif isinstance(root, BranchNode):
                self._rebalance_branch(root, recluster)
        for node_id in self.deleted_ids:
            self._transaction.delete(keyspace.make_key(self._spec.key_prefix, node_id))
        for node_id in sorted(self.changed_ids):
            self._transaction.put(keyspace.make_key(self._spec.key_prefix, node_id), self._pack_node(node_id))
        self._transaction.manifest.trees[self._spec.name] = TreeRoot(self.root_id, self._next_number)

    def _pack_node(self, node_id: int) -> bytes:
        """Return the stored bytes of the cached node `node_id`."""
        node = self._nodes[node_id]
        if isinstance(node, LeafNode):
            return nodes.pack_leaf(
                node.rows, self.read_vectors(CODED_LEVEL, node.rows), self._spec.has_sign_codes
            )
        return nodes.pack_branch(node)

    def _insert_into_subtree(self, node_id: int, rows: RowArray) -> None:
        """Route `rows` from node `node_id` to leaves, updating centroids and change counts on the way."""
        node = self.get_node(node_id)
        self.changed_ids.add(node_id)
        if isinstance(node, LeafNode):
            node.rows = np.concatenate([node.rows, rows])
            return
        vectors = self.read_vectors(node.level, rows)
        if self._spec.has_unbounded_fanout:
            labels = clustering.cluster_by_tolerance(vectors, node.counts, node.sums, self._spec.tolerance)
            new_ids = [
                self._register_node(LeafNode(rows[:0])) for _ in range(len(node.children), labels.max() + 1)
            ]
            _append_empty_children(node, new_ids)
        else:
            labels, distances = clustering.assign_to_centroids(vectors, node.centroids)
            node.change_count += int(
                np.clip(
                    (distances / (INLIER_RADIUS_RATIO * node.radius + 1)) ** 4, 1, MAX_CHANGE_WEIGHT
                ).sum()
            )
        _accumulate_vectors(node, labels, vectors)
        for label, member_indices in _group_by_label(labels):
            self._insert_into_subtree(int(node.children[label]), rows[member_indices])

    def _iterate_leaf_paths(self, row: int) -> Iterator[NodePath]:
        """Yield the node ids from the root to every leaf, the leaves likeliest to hold `row` first.

        Centroids move, so the nearest path alone can miss it.
        """
        read_vector = functools.cache(lambda level: self.read_vectors(level, np.array([row], np.uint32)))
        frontier: list[tuple[float, NodePath]] = [(0.0, (self.root_id,))]
        while frontier:
            _, path = heapq.heappop(frontier)
            node = self.get_node(path[-1])
            if isinstance(node, LeafNode):
                yield path
                continue
            distances = np.abs(node.sums / node.counts[:, None] - read_vector(node.level)).mean(axis=1)
            for distance, child in zip(distances.tolist(), node.children.tolist(), strict=True):
                heapq.heappush(frontier, (distance, (*path, child)))

    def _remove_from_leaf(self, path: NodePath, removed_rows: set[int]) -> None:
        """Remove `removed_rows` from the leaf that ends `path`, update its ancestors, and delete empty
        nodes.
        """
        leaf = self._get_leaf(path[-1])
        is_removed = np.array([row in removed_rows for row in leaf.rows.tolist()])
        rows = leaf.rows[is_removed]
        leaf.rows, leaf.unchanged_count = leaf.rows[~is_removed], 0
        self.changed_ids.update(path)
        for parent_id, child_id in zip(path[-2::-1], path[:0:-1], strict=True):
            parent = self.get_node(parent_id)
            assert isinstance(parent, BranchNode)
            child_index = parent.children.tolist().index(child_id)
            parent.counts[child_index] -= len(rows)
            parent.sums[child_index] -= self.read_vectors(parent.level, rows).sum(axis=0, dtype=np.uint32)
            parent.change_count += len(rows)
            if not parent.counts[child_index]:
                _remove_child(parent, child_index)
                self._delete_node(child_id)
        if not self.get_node(self.root_id).size:
            self._delete_node(self.root_id)
            self.root_id = NO_NODE

    def _is_stale(self, branch: BranchNode) -> bool:
        """Return whether `branch` has had enough changes to be reclustered."""
        return not self._spec.has_unbounded_fanout and branch.change_count >= min(
            branch.size_at_build, branch.size
        )

    def _rebalance_branch(self, branch: BranchNode, recluster: bool) -> None:
        """Split the overfull leaves below `branch`, and rebuild its stale subtrees if `recluster`."""
        for child_id in self.changed_ids.intersection(branch.children.tolist()):
            child = self.get_node(child_id)
            if isinstance(child, BranchNode) and not (recluster and self._is_stale(child)):
                self._rebalance_branch(child, recluster)
            elif isinstance(child, BranchNode) or self._is_leaf_overfull(child.size, branch.level):
                child_index = branch.children.tolist().index(child_id)
                rows = self._delete_subtree(child_id)
                _remove_child(branch, child_index)
                self._add_cluster(branch, rows)
                if self._spec.has_unbounded_fanout:  # ties go to the older cluster, so the order matters
                    _move_last_child(branch, child_index)

    def _is_leaf_overfull(self, row_count: int, parent_level: int) -> bool:
        """Return whether `row_count` rows are too many for a leaf under a branch at `parent_level`.

        With unbounded fanout, a cluster at the finest level is never split.
        """
        return row_count > self._spec.leaf_size and not (
            self._spec.has_unbounded_fanout and parent_level == len(self._spec.levels) - 1
        )

    def _build_subtree(self, rows: RowArray, parent_level: int | None) -> int:
        """Build a branch over `rows` and return its id. `parent_level` is None for the root."""
        level = self._choose_split_level(rows, parent_level)
        read_vectors = functools.partial(self.read_vectors, level)
        sample = read_vectors(rows[:: math.ceil(len(rows) / (4 * DEVIATION_SAMPLE_SIZE))])
        empty = np.empty(0, np.uint32)
        branch = BranchNode(
            level, empty, empty, np.empty((0, sample.shape[1]), np.uint32), size_at_build=len(rows)
        )
        if self._spec.has_unbounded_fanout:
            labels = clustering.cluster_by_tolerance(
                read_vectors(rows), branch.counts, branch.sums, self._spec.tolerance
            )
        else:
            labels = clustering.cluster_by_kmeans(rows, read_vectors, self._compute_fanout(len(rows)))
        for _, member_indices in _group_by_label(labels):
            self._add_cluster(branch, rows[member_indices])
        branch.radius = int(clustering.assign_to_centroids(sample, branch.centroids)[1].mean())
        return self._register_node(branch)

    def _add_cluster(self, branch: BranchNode, rows: RowArray) -> None:
        """Add `rows` to `branch` as one leaf, as several leaves if it has the capacity, or as a subtree."""
        read_vectors = functools.partial(self.read_vectors, branch.level)
        leaf_count = self._compute_leaf_count(len(rows))
        if not self._is_leaf_overfull(len(rows), branch.level):
            child_id = self._register_node(LeafNode(rows))
        elif (
            self._spec.has_unbounded_fanout
            or leaf_count > FANOUT // 4
            or len(branch.children) + leaf_count > 2 * FANOUT
        ):
            child_id = self._build_subtree(rows, branch.level)
        else:
            labels = clustering.cluster_by_kmeans(rows, read_vectors, leaf_count)
            for _, member_indices in _group_by_label(labels):
                self._add_cluster(branch, rows[member_indices])
            return
        branch.children = np.append(branch.children, np.uint32(child_id))
        branch.counts = np.append(branch.counts, np.uint32(len(rows)))
        branch.sums = np.concatenate(
            [branch.sums, read_vectors(rows).sum(axis=0, dtype=np.uint32, keepdims=True)]
        )

    def _compute_leaf_count(self, row_count: int) -> int:
        """Return how many new leaves to split `row_count` rows into."""
        return min(row_count, max(2, round(row_count / (LEAF_FILL_RATIO * self._spec.leaf_size))))

    def _compute_fanout(self, row_count: int) -> int:
        """Return the child count for a branch over `row_count` rows that equalizes fanout across depths."""
        leaf_count = self._compute_leaf_count(row_count)
        depth = math.ceil(math.log(leaf_count, 1.5 * FANOUT))
        return max(2, round(leaf_count ** (1 / depth)))

    def _choose_split_level(self, rows: RowArray, parent_level: int | None) -> int:
        """Return the level at which to cluster `rows`, which is no coarser than `parent_level`.

        With unbounded fanout it is the next level. Otherwise it is the coarsest at which the mean deviation
        exceeds the tolerance, or the coarsest allowed if there is none.
        """
        levels = [level for level in self._spec.split_levels if parent_level is None or level >= parent_level]
        if self._spec.has_unbounded_fanout:
            return levels[parent_level is not None]
        sample = rows[:: math.ceil(len(rows) / DEVIATION_SAMPLE_SIZE)]
        for level in levels if len(levels) > 1 else ():
            if self._compute_deviation(level, sample) > self._spec.tolerance:
                return level
        return levels[0]

    def _compute_deviation(self, level: int, rows: RowArray) -> float:
        """Return the mean distance of `rows` from their centroid at `level`, per byte of the finest level."""
        finest_bytes = self._transaction.row_reader.dtype[self._spec.levels[-1].column].itemsize
        return (
            clustering.compute_mean_deviation(self.read_vectors(level, rows))
            * self._spec.levels[level].scale
            / finest_bytes
        )

    def _delete_subtree(self, node_id: int) -> RowArray:
        """Delete node `node_id` and its descendants. Returns their rows, ascending."""
        leaf_rows, stack = [], [node_id]
        while stack:
            node = self.get_node(stack[-1])
            self._delete_node(stack.pop())
            if isinstance(node, LeafNode):
                leaf_rows.append(node.rows.copy())
            else:
                stack += node.children.tolist()
        return np.sort(np.concatenate(leaf_rows))

    def _register_node(self, node: TreeNode) -> int:
        """Assign an id to the new `node`, mark it as changed, and return the id."""
        node_id = 2 * self._next_number + isinstance(node, BranchNode)
        self._next_number += 1
        self._nodes[node_id] = node
        self.changed_ids.add(node_id)
        return node_id

    def _delete_node(self, node_id: int) -> None:
        """Drop node `node_id` from the cache, and mark it for deletion."""
        del self._nodes[node_id]
        self.changed_ids.discard(node_id)
        self.deleted_ids.add(node_id)

    def _get_leaf(self, node_id: int) -> LeafNode:
        """Return the node `node_id`, which must be a leaf."""
        leaf = self.get_node(node_id)
        assert isinstance(leaf, LeafNode)
        return leaf


def _group_by_label(labels: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yield each distinct value of `labels`, ascending, with the indices that have it."""
    order = labels.argsort(kind="stable")
    start = 0
    for label, size in enumerate(np.bincount(labels).tolist()):
        if size:
            yield label, order[start : start + size]
            start += size


def _accumulate_vectors(branch: BranchNode, labels: NDArray[np.int64], vectors: NDArray[np.uint8]) -> None:
    """Add each of `vectors` to the count and sum of the child of `branch` that `labels` gives it."""
    branch.counts += np.bincount(labels, minlength=len(branch.counts)).astype(np.uint32)
    clustering.accumulate_sums(branch.sums, labels, vectors)


def _append_empty_children(branch: BranchNode, child_ids: list[int]) -> None:
    """Append `child_ids` to `branch`, with zero counts and sums."""
    branch.children = np.append(branch.children, np.array(child_ids, np.uint32))
    branch.counts = np.pad(branch.counts, (0, len(child_ids)))
    branch.sums = np.pad(branch.sums, ((0, len(child_ids)), (0, 0)))


def _remove_child(branch: BranchNode, child_index: int) -> None:
    """Remove the child at `child_index` from `branch`."""
    _reorder_children(branch, np.delete(np.arange(len(branch.children)), child_index))


def _move_last_child(branch: BranchNode, child_index: int) -> None:
    """Move the last child of `branch` to `child_index`."""
    last = len(branch.children) - 1
    _reorder_children(branch, np.insert(np.arange(last), child_index, last))


def _reorder_children(branch: BranchNode, order: NDArray[np.intp]) -> None:
    """Keep the children of `branch` at the indices `order`, in that order."""
    branch.children, branch.counts, branch.sums = (
        branch.children[order],
        branch.counts[order],
        branch.sums[order],
    )
