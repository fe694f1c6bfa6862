"""Flat clusters: a cut through the dendrogram, refined by relaxation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.dendrogram import bottleneck, linkage
from imgindex.indexes.dendrogram.blocks import MergeBlock
from imgindex.indexes.dendrogram.linkage import Dendrogram, RowArray
from imgindex.indexes.tree.clustering import find_most_central


@dataclass(frozen=True)
class RowCluster:
    """A flat cluster's rows, and the row that represents it."""

    rows: RowArray
    representative: int


def cut_dendrogram(
    dendrogram: Dendrogram, cluster_count: int | None, row_mask: NDArray[np.bool_] | None = None
) -> list[RowCluster]:
    """Return `cluster_count` clusters of `dendrogram`'s rows, or one for each image if there are fewer.

    If `cluster_count` is None, the cut is where the information loss jumps. If `row_mask` is given, only its
    rows are clustered.
    """
    tree = dendrogram.load_linkage()
    if row_mask is not None:
        tree = linkage.restrict_linkage(tree, row_mask)
    if not tree.unit_ids:
        return []
    cluster_count = cluster_count or bottleneck.choose_cluster_count(tree.losses[len(tree.unit_ids) :])
    splits_leaves = cluster_count > len(tree.unit_ids)
    if splits_leaves:
        tree = dendrogram.load_linkage(lambda rows: _agglomerate_rows(dendrogram, rows, row_mask))
        if row_mask is not None:
            tree = linkage.restrict_linkage(tree, row_mask)
    leaf_ranges = [tree.leaf_ranges[node] for node in tree.cut_subtree(tree.root, cluster_count)]
    labels = np.repeat(np.arange(len(leaf_ranges)), [len(leaf_range) for leaf_range in leaf_ranges])
    if not splits_leaves:
        leaf_models = dendrogram.load_leaf_models(tree, is_restricted=row_mask is not None)
        labels = bottleneck.relax_labels(leaf_models, tree.sizes[: len(labels)], labels)
    candidates = np.array(tree.representatives[: len(labels)], np.uint32)
    vectors = dendrogram.read_vectors(candidates)
    return [
        RowCluster(
            np.concatenate([tree.leaf_rows[leaf] for leaf in leaves]),
            int(candidates[leaves[find_most_central(vectors[leaves])]]),
        )
        for leaves in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
    ]


def _agglomerate_rows(
    dendrogram: Dendrogram, rows: RowArray, row_mask: NDArray[np.bool_] | None
) -> MergeBlock:
    """Return an unsaved block whose units are the single images `rows` of `dendrogram`.

    If `row_mask` is given, the rows outside it are omitted, but a block keeps at least one.
    """
    if row_mask is not None:
        rows = rows[row_mask[rows]] if row_mask[rows].any() else rows[:1]
    sizes = [1] * len(rows)
    merges, losses = bottleneck.agglomerate_units(dendrogram.compute_distributions(rows), sizes)
    return MergeBlock.from_merges(rows.tolist(), sizes, rows.tolist(), merges, losses)
