"""The dendrogram over the vectors. It is not stored: it is built from the vector tree, once per commit.

An image's distribution is a softmax of its cosines with prototypes, which are a sample of the collection.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.dendrogram import bottleneck, linkage
from imgindex.indexes.dendrogram.blocks import MergeBlock
from imgindex.indexes.dendrogram.linkage import Linkage, RowArray, SplitLeaf, Subtree
from imgindex.indexes.tree import nodes
from imgindex.indexes.tree.clustering import cluster_by_kmeans, find_most_central
from imgindex.indexes.tree.constants import CODED_LEVEL
from imgindex.indexes.tree.specs import APPEARANCE_SPEC, VECTOR_SPEC
from imgindex.storage import vectors
from imgindex.storage.transactions import Snapshot

PROTOTYPE_COUNT = 256
# On COREL's photos in ten clusters, values from 3 to 6 share 3.27 bits with the labels, and 16 shares 3.20.
INVERSE_TEMPERATURE = 4.0
MAX_SAMPLE_SIZE = 8  # images whose distributions estimate a leaf's model
TOP_UNIT_COUNT = APPEARANCE_SPEC.root_leaf_size  # roughly, in the root block, whose cost is quadratic


class _Unit(NamedTuple):
    """A subtree with its summed distributions, image count and representative row."""

    subtree: Subtree
    model: NDArray[np.float32]
    size: int
    representative: int


class SemanticDendrogram:
    """A `Dendrogram` of the rows that have a vector."""

    def __init__(self, snapshot: Snapshot) -> None:
        """Choose the prototypes for `snapshot`, or raise `UsageError` if it has no vectors."""
        vectors.require_model(snapshot)
        self._snapshot = snapshot
        self._reader = snapshot.get_group_reader(str(VECTOR_SPEC.group_name))
        self._record_ids = vectors.select_record_ids(snapshot)
        self._id_by_row = snapshot.get_pinned("vector id by row", lambda _: self._map_rows_to_ids())
        if len(self._record_ids):
            sample = _select_evenly(self._record_ids, PROTOTYPE_COUNT)
            codes = VECTOR_SPEC.read_vectors(snapshot, CODED_LEVEL, sample)
            self._center = codes.mean(axis=0, dtype=np.float32)
            self._prototypes = self._normalize_codes(codes)

    def load_linkage(self, split_leaf: SplitLeaf | None = None) -> Linkage:
        """Return the whole dendrogram. `split_leaf` is as in `join_blocks`."""
        if not len(self._record_ids):
            return linkage.join_blocks(None)
        root = self._snapshot.get_pinned("semantic root", lambda _: self._build_root()).subtree
        if split_leaf:
            return linkage.join_blocks(root, split_leaf)
        return self._snapshot.get_pinned("semantic linkage", lambda _: linkage.join_blocks(root))

    def read_vectors(self, rows: RowArray) -> NDArray[np.uint8]:
        """Return the (n, W) codes of `rows`."""
        return VECTOR_SPEC.read_vectors(self._snapshot, CODED_LEVEL, self._id_by_row[rows])

    def compute_distributions(self, rows: RowArray) -> NDArray[np.float32]:
        """Return the (n, prototypes) p(y|x) of `rows`."""
        cosines = self._normalize_codes(self.read_vectors(rows)) @ self._prototypes.T
        weights: NDArray[np.float32] = np.exp(INVERSE_TEMPERATURE * cosines)
        return weights / weights.sum(axis=1, keepdims=True)

    def load_leaf_models(self, tree: Linkage, is_restricted: bool) -> NDArray[np.float32]:
        """Return the summed distributions of each leaf of `tree`, whether or not it `is_restricted`."""
        return np.array([self._estimate_model(rows) for rows in tree.leaf_rows])

    def _map_rows_to_ids(self) -> NDArray[np.uint32]:
        """Return each row's record id, or 0 if it has no vector."""
        id_by_row = np.zeros(self._snapshot.manifest.row_count, np.uint32)
        id_by_row[self._reader.read_column("row", self._record_ids)] = self._record_ids
        return id_by_row

    def _normalize_codes(self, codes: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return (n, W) `codes` relative to the collection's mean, at unit length unless they equal it."""
        offsets = codes - self._center
        return offsets / np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1)

    def _estimate_model(self, rows: RowArray) -> NDArray[np.float32]:
        """Return the sum of the distributions of `rows`, estimated from a sample."""
        return self.compute_distributions(_select_evenly(rows, MAX_SAMPLE_SIZE)).mean(axis=0) * len(rows)

    def _build_root(self) -> _Unit:
        """Return the whole dendrogram as one unit.

        The root block takes its units from as deep in the tree as it can afford, down to single images, so
        that the tree's upper k-means splits do not constrain the clusters.
        """
        image_count, root_id = len(self._record_ids), self._snapshot.manifest.trees[VECTOR_SPEC.name].node_id
        heap = [(-image_count, root_id)]
        units: list[_Unit] = []
        while heap and len(heap) + len(units) < TOP_UNIT_COUNT:
            node = nodes.load_node(self._snapshot, VECTOR_SPEC.key_prefix, heapq.heappop(heap)[1])
            if isinstance(node, nodes.BranchNode):
                for count, child_id in zip(node.counts.tolist(), node.children.tolist(), strict=True):
                    heapq.heappush(heap, (-count, child_id))
            else:
                rows = self._reader.read_column("row", node.rows)
                parts = self._split_rows(rows, node.size * TOP_UNIT_COUNT // image_count)
                units += map(self._make_leaf, parts)
        return _merge_units(units + [self._build_subtree(node_id) for _, node_id in heap])

    def _split_rows(self, rows: RowArray, part_count: int) -> list[RowArray]:
        """Return `rows` in at least one and at most `part_count` clusters."""
        if part_count >= len(rows):
            return list(rows[:, None])
        if part_count < 2:
            return [rows]
        labels = cluster_by_kmeans(rows, self.read_vectors, part_count)
        return [rows[labels == label] for label in range(labels.max() + 1)]

    def _build_subtree(self, node_id: int) -> _Unit:
        """Return the unit of the vector tree's node `node_id`, with one block for each branch below it."""
        node = nodes.load_node(self._snapshot, VECTOR_SPEC.key_prefix, node_id)
        if isinstance(node, nodes.BranchNode):
            return _merge_units([self._build_subtree(child_id) for child_id in node.children.tolist()])
        return self._make_leaf(self._reader.read_column("row", node.rows))

    def _make_leaf(self, rows: RowArray) -> _Unit:
        """Return the unit that holds `rows`."""
        sample = _select_evenly(rows, MAX_SAMPLE_SIZE)
        representative = int(sample[find_most_central(self.read_vectors(sample))])
        return _Unit(rows, self._estimate_model(rows), len(rows), representative)


def _merge_units(units: list[_Unit]) -> _Unit:
    """Return the unit whose block agglomerates `units`."""
    subtrees, models, sizes, representatives = map(list, zip(*units, strict=True))
    sums = np.array(models)
    merges, losses = bottleneck.agglomerate_units(sums, sizes)
    block = MergeBlock.from_merges(list(range(len(units))), sizes, representatives, merges, losses)
    representative = int(block.nodes["representative"][-1])
    return _Unit((block, subtrees.__getitem__), sums.sum(axis=0), sum(sizes), representative)


def _select_evenly(values: NDArray[np.uint32], max_count: int) -> NDArray[np.uint32]:
    """Return up to `max_count` evenly spaced items of `values`."""
    count = min(len(values), max_count)
    return values[np.arange(count) * len(values) // count]
