"""Verifying the dendrogram against its tree and rows."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from imgindex.indexes.dendrogram import blocks, bottleneck, models
from imgindex.indexes.tree import nodes, specs
from imgindex.indexes.tree.nodes import LeafNode
from imgindex.storage import keyspace
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.transactions import Snapshot

MODEL_TOLERANCE = 1e-3  # of a model's mass: running float32 sums, perhaps made on another processor


def find_dendrogram_problems(snapshot: Snapshot) -> Iterator[str]:
    """Yield a message for each dendrogram block in `snapshot` that disagrees with its tree or rows."""
    root = snapshot.manifest.trees.get(specs.APPEARANCE_SPEC.name, TreeRoot()).node_id
    pending_nodes = [] if root == nodes.NO_NODE else [root]
    visited_counts: Counter[bytes] = Counter()
    while pending_nodes:
        node_id = pending_nodes.pop()
        node, block = (
            nodes.load_node(snapshot, keyspace.APPEARANCE_NODES, node_id),
            blocks.load_block(snapshot, node_id),
        )
        units, sizes = block.units["left"].tolist(), block.units["size"].tolist()
        visited_counts.update({keyspace.MERGES: 1, keyspace.MODELS: len(units)})
        tree_units = (
            (node.rows, [1] * node.size) if isinstance(node, LeafNode) else (node.children, node.counts)
        )
        if sorted(zip(units, sizes, strict=True)) != sorted(zip(*tree_units, strict=True)):
            yield f"block {node_id} differs from its tree node"
            continue
        if sorted(block.merges.ravel().tolist()) != list(range(len(block.nodes) - 1)):
            yield f"the merges of block {node_id} do not form a tree"
            continue
        sums = models.load_models(snapshot, units)
        for unit, size, model, representative in zip(
            units, sizes, sums, block.units["representative"], strict=True
        ):
            if isinstance(node, LeafNode) or not nodes.is_branch(unit):
                rows = (
                    np.array([unit])
                    if isinstance(node, LeafNode)
                    else nodes.load_leaf_rows(snapshot, keyspace.APPEARANCE_NODES, unit)
                )
                parts = models.compute_row_distributions(snapshot, rows)
            else:
                pending_nodes.append(unit)
                child_units = blocks.load_block(snapshot, unit).units
                rows, parts = (
                    child_units["representative"],
                    models.load_models(snapshot, child_units["left"].tolist()),
                )
            if (
                not np.abs(model - parts.sum(axis=0)).sum() <= MODEL_TOLERANCE * size
                or representative not in rows
            ):
                yield f"the model or representative of unit {unit} does not match its members"
        losses = bottleneck.compute_merge_losses(sums, sizes, block.merges)
        if not np.allclose(losses, block.nodes["loss"][len(units) :], atol=MODEL_TOLERANCE * sum(sizes)):
            yield f"the losses of block {node_id} do not match its merges"
    if any(
        snapshot.count_records(prefix) != visited_counts[prefix]
        for prefix in (keyspace.MERGES, keyspace.MODELS)
    ):
        yield "some blocks or models cannot be reached from the root"
