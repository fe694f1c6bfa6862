"""Counting a tree's clusters, as in Bhatia's Table 1."""

from imgindex.core.results import TreeLevel
from imgindex.indexes.tree import nodes
from imgindex.indexes.tree.constants import CODED_LEVEL
from imgindex.indexes.tree.nodes import BranchNode, is_branch
from imgindex.indexes.tree.specs import TreeSpec
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.transactions import Snapshot


def count_clusters_by_level(snapshot: Snapshot, spec: TreeSpec) -> list[TreeLevel]:
    """Return the cluster count at each depth of the tree `spec` in `snapshot`, reading only branches.

    A leaf counts again at every depth below it, since it is still one cluster there.
    """
    root_id = snapshot.manifest.trees.get(spec.name, TreeRoot()).node_id
    table: list[TreeLevel] = []
    cluster_count, pending_ids = int(root_id != nodes.NO_NODE), [root_id] if is_branch(root_id) else []
    while cluster_count and (
        pending_ids or len(table) < (len(spec.split_levels) if spec.has_unbounded_fanout else 1)
    ):
        branches = [
            node
            for node_id in pending_ids
            if isinstance(node := nodes.load_node(snapshot, spec.key_prefix, node_id), BranchNode)
        ]
        cluster_count += sum(len(branch.children) - 1 for branch in branches)
        levels = (
            [spec.split_levels[len(table)]]
            if spec.has_unbounded_fanout
            else [branch.level for branch in branches]
        )
        table.append(TreeLevel(len(table), spec.levels[max(levels, default=CODED_LEVEL)].side, cluster_count))
        pending_ids = [child for branch in branches for child in branch.children.tolist() if is_branch(child)]
    return table
