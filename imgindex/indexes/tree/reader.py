"""Searching one commit's cluster tree."""

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.tree import nodes
from imgindex.indexes.tree.constants import (
    COMPARED_BYTES,
    NODE_ADDRESS,
    NODE_ENTRY_COUNT,
    NODE_HEADER,
    PruningThresholds,
    TreeTables,
    Workspace,
)
from imgindex.indexes.tree.specs import LevelSpec, TreeSpec
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.transactions import Snapshot

_NO_ROW_MASK = np.empty(0, bool)


class TreeReader:
    """Searches one tree. Results are packed candidates, `distance << 32 | row`, in no order.

    Keep one for each commit, in `Snapshot.get_pinned`: it caches the addresses of nodes in LMDB's map.
    """

    def __init__(self, snapshot: Snapshot, spec: TreeSpec, compared_bytes: int | None = None) -> None:
        """Read the tree `spec` of `snapshot`, comparing the first `compared_bytes` of a vector, or all."""
        from imgindex.indexes.tree.reranking import search_exact
        from imgindex.indexes.tree.traversal import search_tree

        self._key_prefix, self._search_tree, self._search_exact = spec.key_prefix, search_tree, search_exact
        root = snapshot.manifest.trees.get(spec.name, TreeRoot())
        self._tables = TreeTables(
            np.array([_make_level_row(snapshot, level, compared_bytes) for level in spec.levels], np.int64),
            np.array([spec.margins.get(level, -1) for level in range(len(spec.levels))], float),
            np.zeros((2 * root.next_number, 2), np.int64),
            root.node_id,
        )
        self._table_fields = self._tables[:]  # a slice is a plain tuple, which `search_tree` takes
        self._free_workspaces: list[Workspace] = []
        self._lower_bound_levels = np.array(spec.lower_bound_levels)
        self.row_count = snapshot.manifest.live_row_count
        self.vector_bytes = int(self._tables.level_table[-1, COMPARED_BYTES])

    def search_rows(self, rows: NDArray[np.uint32], query_address: int, k: int) -> NDArray[np.int64]:
        """Return exactly the `k` of `rows` nearest to the record at `query_address`, and their ties."""
        workspace = self._acquire_workspace()
        count = self._search_exact(
            query_address,
            self._tables.level_table,
            self._lower_bound_levels,
            rows,
            workspace.packed_candidates,
            min(k, self.row_count),
        )
        return self._release_workspace(workspace, count)

    def search_nearest(
        self,
        snapshot: Snapshot,
        query_address: int,
        k: int,
        pruning: PruningThresholds,
        row_mask: NDArray[np.bool_] | None = None,
    ) -> NDArray[np.int64]:
        """Return about the `k` rows nearest to the record at `query_address`, and their ties.

        Traverses the tree as far as `pruning` allows, loading nodes from `snapshot` on demand. If `row_mask`
        is given, only its rows are searched, of which there must be at least `k`.
        """
        workspace = self._acquire_workspace()
        k, row_mask = min(k, self.row_count), _NO_ROW_MASK if row_mask is None else row_mask
        while (
            count := self._search_tree(
                query_address, self._table_fields, workspace[:], k, pruning[:], row_mask
            )
        ) < 0:
            for node_id in workspace.packed_candidates[:-count].tolist():
                map_node(snapshot, self._key_prefix, self._tables.node_table, node_id)
        return self._release_workspace(workspace, count)

    def _acquire_workspace(self) -> Workspace:
        """Return a workspace that no other thread is using, allocating one if the pool is empty."""
        try:
            return self._free_workspaces.pop()
        except IndexError:  # sized for the worst case; memory that is never touched costs nothing
            from imgindex.indexes.tree.priority_queues import LINKS_OFFSET

            id_count = len(self._tables.node_table)
            return Workspace(
                np.empty(LINKS_OFFSET + id_count, np.uint32), np.empty(self.row_count + id_count, np.int64)
            )

    def _release_workspace(self, workspace: Workspace, result_count: int) -> NDArray[np.int64]:
        """Put `workspace` back in the pool, and return a copy of its first `result_count` candidates."""
        results = workspace.packed_candidates[:result_count].copy()
        self._free_workspaces.append(workspace)
        return results


def map_node(snapshot: Snapshot, key_prefix: bytes, node_table: NDArray[np.int64], node_id: int) -> None:
    """Record in `node_table` the entry count and address of `node_id`, of `snapshot`'s tree `key_prefix`."""
    value = nodes.read_node_bytes(snapshot, key_prefix, node_id)
    # The address is written last, since other threads take it to mean that the table row is ready.
    node_table[node_id, NODE_ENTRY_COUNT] = NODE_HEADER.unpack_from(value)[0]
    node_table[node_id, NODE_ADDRESS] = np.frombuffer(value, np.uint8).__array_interface__["data"][0]


def _make_level_row(snapshot: Snapshot, level: LevelSpec, compared_bytes: int | None) -> NDArray[np.int64]:
    """Return the level table's row for `level` in `snapshot`. `compared_bytes` defaults to a whole vector."""
    fields = snapshot.row_reader.dtype.fields
    assert fields is not None
    stride, offset = fields[level.column][0].itemsize, fields[level.column][1]
    lower_offset = upper_offset = offset
    if level.bounds_column:
        lower_offset = fields[level.bounds_column][1]
        upper_offset = lower_offset + stride
    parameters = [offset, lower_offset, upper_offset, compared_bytes or stride, level.scale, stride]
    return np.append(parameters, snapshot.row_reader.get_page_addresses(level.column))
