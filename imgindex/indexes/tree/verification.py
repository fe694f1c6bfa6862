"""Verifying a cluster tree against its rows."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.tree import nodes, specs
from imgindex.indexes.tree.constants import CODED_LEVEL
from imgindex.indexes.tree.nodes import LeafNode
from imgindex.storage import keyspace
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.transactions import Snapshot


def find_tree_problems(snapshot: Snapshot, spec: specs.TreeSpec) -> Iterator[str]:
    """Yield a message for each way in which the tree `spec` differs from the rows of `snapshot`."""
    problems: list[str] = []
    visited_count = 0

    read_vectors = partial(spec.read_vectors, snapshot)

    def check_subtree(node_id: int) -> NDArray[np.uint32]:
        """Return the rows below `node_id`, and append that subtree's inconsistencies to `problems`."""
        nonlocal visited_count
        visited_count += 1
        node = nodes.load_node(snapshot, spec.key_prefix, node_id)
        if isinstance(node, LeafNode):
            stored = snapshot.get_required(keyspace.make_key(spec.key_prefix, node_id))
            if bytes(stored) != nodes.pack_leaf(
                node.rows, read_vectors(CODED_LEVEL, node.rows), spec.has_sign_codes
            ):
                problems.append(f"leaf {node_id} differs from its rows")
            return node.rows.copy()
        child_rows = [check_subtree(child) for child in node.children.tolist()]  # noqa: F821
        for child, rows, count, total in zip(node.children, child_rows, node.counts, node.sums, strict=True):
            parts = np.array_split(rows, math.ceil(len(rows) * len(total) / (1 << 24)))
            if (
                count != len(rows)
                or (total != sum(read_vectors(node.level, part).sum(axis=0) for part in parts)).any()
            ):
                problems.append(f"the centroid of node {child} is not the mean of its members")
        return np.concatenate(child_rows)

    root = snapshot.manifest.trees.get(spec.name, TreeRoot()).node_id
    tree_rows = np.empty(0, np.uint32) if root == nodes.NO_NODE else np.sort(check_subtree(root))
    del check_subtree  # its reference to itself would keep the files of `snapshot` mapped
    yield from problems
    if not np.array_equal(tree_rows, spec.list_rows(snapshot)):
        yield "its leaves do not contain each live row exactly once"
    if visited_count != snapshot.count_records(spec.key_prefix):
        yield "some nodes cannot be reached from the root"
