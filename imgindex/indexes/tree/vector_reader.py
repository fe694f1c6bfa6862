"""Searching one commit's vectors."""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.vectors import VECTOR_GROUP, ZERO_BYTE, compute_code_scale
from imgindex.indexes.tree import nodes
from imgindex.indexes.tree.constants import (
    CENTER_SQUARED_NORM,
    PAGE_COLUMNS,
    RADIUS_BONUS,
    SIZE_BONUS,
    VectorPruning,
    VectorTables,
)
from imgindex.indexes.tree.reader import map_node
from imgindex.indexes.tree.specs import VECTOR_SPEC
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.transactions import Snapshot

# A cluster's best vector is more similar to a query than its centroid is, by a fraction of the cluster's
# radius: RADIUS_WEIGHT times the query's norm across the centroid and, for a branch, SIZE_WEIGHT for each
# doubling of its size past a leaf's. These gave the best recall for the time, on SigLIP 2 vectors.
RADIUS_WEIGHT, SIZE_WEIGHT = 0.22, 0.02
MIN_SQUARED_NORM = 0.01  # limits the weight of a bias, where a centroid is too short to have a direction


class VectorReader:
    """Searches the vector group. Results are packed candidates, `distance << 32 | row`, in no order.

    Keep one for each commit, in `Snapshot.get_pinned`: it caches the addresses of nodes in LMDB's map.
    A query is a contiguous float64 vector of the group's width. One with no direction raises `ValueError`.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        """Read the vectors of `snapshot`, which must have the group."""
        from imgindex.features.vector_rotation import make_rotation
        from imgindex.indexes.tree.vector_scoring import scan_vectors
        from imgindex.indexes.tree.vector_traversal import search_vector_tree

        self._scan_vectors, self._search_tree = scan_vectors, search_vector_tree
        group, reader = (
            snapshot.manifest.groups[VECTOR_GROUP.name],
            snapshot.get_group_reader(VECTOR_GROUP.name),
        )
        root = snapshot.manifest.trees.get(VECTOR_SPEC.name, TreeRoot())
        self._tables = VectorTables(
            *make_rotation(group.dtype["code"].itemsize),
            np.array([reader.get_page_addresses(column) for column in PAGE_COLUMNS]),
            np.zeros((2 * root.next_number, 2), np.int64),
            np.zeros((2 * root.next_number, 3), np.float32),
            root.node_id,
        )
        self._table_fields = self._tables[:]  # a slice is a plain tuple, which the kernel takes
        self._free_workspaces: list[NDArray[np.int64]] = []
        self.record_count = group.record_count
        self.vector_shape = (group.parameters["width"],)
        self.has_branches = nodes.is_branch(root.node_id)

    def search_records(
        self, record_ids: NDArray[np.uint32], vector: NDArray[np.float64], k: int
    ) -> NDArray[np.int64]:
        """Return exactly the `k` of `record_ids` that are nearest to `vector`, and their ties."""
        return self._scan_vectors(vector, self._table_fields[:2], self._tables.pages, record_ids, k)

    def search_nearest(
        self, snapshot: Snapshot, vector: NDArray[np.float64], k: int, pruning: VectorPruning
    ) -> NDArray[np.int64]:
        """Return about the `k` rows nearest to `vector`, and their ties. The tree must `has_branches`.

        Traverses the tree as far as `pruning` allows, loading nodes from `snapshot` on demand.
        """
        try:
            workspace = self._free_workspaces.pop()
        except IndexError:  # sized for the worst case; memory that is never touched costs nothing
            workspace = np.empty((4, self.record_count + len(self._tables.node_table)), np.int64)
        while True:
            is_complete, results = self._search_tree(vector, self._table_fields, workspace, k, pruning[:])
            if is_complete:
                self._free_workspaces.append(workspace)
                return results
            for node_id in results.tolist():
                self._map_node(snapshot, node_id)

    def _map_node(self, snapshot: Snapshot, node_id: int) -> None:
        """Add `snapshot`'s node `node_id` to the node table, after the statistics of any children."""
        if nodes.is_branch(node_id):
            branch = nodes.load_node(snapshot, VECTOR_SPEC.key_prefix, node_id)
            assert isinstance(branch, nodes.BranchNode)
            centers = (branch.centroids - np.float32(ZERO_BYTE)) / compute_code_scale(branch.sums.shape[1])
            squared_norms = np.square(centers).sum(axis=1)
            radii = np.sqrt(np.maximum(1 - squared_norms, 0))  # the root mean square, for unit vectors
            doublings = np.log2(np.maximum(2 * branch.counts / VECTOR_SPEC.leaf_size, 1)) * (
                branch.children & 1
            )
            statistics = self._tables.node_statistics
            statistics[branch.children, CENTER_SQUARED_NORM] = np.maximum(squared_norms, MIN_SQUARED_NORM)
            statistics[branch.children, RADIUS_BONUS] = RADIUS_WEIGHT * radii
            statistics[branch.children, SIZE_BONUS] = SIZE_WEIGHT * radii * doublings
        map_node(snapshot, VECTOR_SPEC.key_prefix, self._tables.node_table, node_id)
