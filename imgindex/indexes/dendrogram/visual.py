"""The stored dendrogram, of color, position and texture."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.dendrogram import blocks, linkage
from imgindex.indexes.dendrogram.linkage import Linkage, RowArray, SplitLeaf, Subtree
from imgindex.indexes.tree import nodes
from imgindex.indexes.tree.specs import APPEARANCE_SPEC
from imgindex.storage.manifest import TreeRoot
from imgindex.storage.transactions import Snapshot


@dataclass(frozen=True)
class VisualDendrogram:
    """A `Dendrogram` of all the rows of `snapshot`. Browsing it imports no kernel."""

    snapshot: Snapshot

    def load_linkage(self, split_leaf: SplitLeaf | None = None) -> Linkage:
        """Return the whole dendrogram. `split_leaf` is as in `join_blocks`."""
        if split_leaf:
            return linkage.join_blocks(self._load_root(), split_leaf)
        return self.snapshot.get_pinned("linkage", lambda _: linkage.join_blocks(self._load_root()))

    def read_vectors(self, rows: RowArray) -> NDArray[np.uint8]:
        """Return the (n, 128) appearances of `rows`."""
        return self.snapshot.row_reader.read_column("appearance", rows)

    def compute_distributions(self, rows: RowArray) -> NDArray[np.float32]:
        """Return the (n, 384) p(y|x) of `rows`."""
        from imgindex.indexes.dendrogram import models

        return models.compute_row_distributions(self.snapshot, rows)

    def load_leaf_models(self, tree: Linkage, is_restricted: bool) -> NDArray[np.float32]:
        """Return the summed distributions of each leaf of `tree`: as stored, unless it `is_restricted`."""
        from imgindex.indexes.dendrogram import models

        if is_restricted:
            return np.array([self.compute_distributions(rows).sum(axis=0) for rows in tree.leaf_rows])
        return models.load_models(self.snapshot, tree.unit_ids)

    def _load_root(self) -> Subtree | None:
        """Return the root's block, or None if the index is empty."""
        root_id = self.snapshot.manifest.trees.get(APPEARANCE_SPEC.name, TreeRoot()).node_id
        if root_id == nodes.NO_NODE:
            return None
        if nodes.is_branch(root_id):
            return self._load_subtree(root_id)
        return blocks.load_block(self.snapshot, root_id), linkage.make_image_leaf

    def _load_subtree(self, node_id: int) -> Subtree:
        """Return the block or the rows of the appearance tree's node `node_id`."""
        if nodes.is_branch(node_id):
            return blocks.load_block(self.snapshot, node_id), self._load_subtree
        return nodes.load_leaf_rows(self.snapshot, APPEARANCE_SPEC.key_prefix, node_id)
