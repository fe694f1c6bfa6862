"""Bringing the dendrogram up to date with a commit's changes to the appearance tree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.dendrogram import blocks, bottleneck, models
from imgindex.indexes.dendrogram.blocks import MergeBlock
from imgindex.indexes.tree.clustering import find_most_central
from imgindex.indexes.tree.constants import CODED_LEVEL
from imgindex.indexes.tree.editor import TreeEditor
from imgindex.indexes.tree.nodes import NO_NODE, BranchNode, LeafNode
from imgindex.storage import keyspace
from imgindex.storage.transactions import Transaction

# A block is agglomerated again once this fraction of its images has changed. A new subject that is any
# larger needs its own cluster in a cut into ten, which attaching units one by one cannot give it.
STALE_FRACTION = 0.1


class _Unit(NamedTuple):
    """A unit's image count and representative row."""

    size: int
    representative: int


def update_dendrogram(transaction: Transaction, tree: TreeEditor, changed_row_count: int) -> None:
    """Update the stored models and merges in `transaction`, after `tree.write_changes`.

    `tree` is the appearance tree's editor. `changed_row_count` counts the rows added and removed.
    """
    if tree.root_id == NO_NODE:
        _delete_dendrogram(transaction)
        return
    root = tree.get_node(tree.root_id)
    needs_rebuild = tree.is_rebuilt
    if isinstance(root, LeafNode) and not needs_rebuild:
        needs_rebuild = _is_stale(
            blocks.load_block(transaction, tree.root_id).change_count + changed_row_count, root.size
        )
    if needs_rebuild:
        _delete_dendrogram(transaction)
        models.refit_feature_space(transaction)
    for node_id in tree.deleted_ids:
        transaction.delete(keyspace.make_key(keyspace.MERGES, node_id))
        transaction.delete(keyspace.make_key(keyspace.MODELS, node_id))
    updater = _DendrogramUpdater(transaction, tree)
    if isinstance(root, LeafNode):
        updater.update_root_leaf(tree.root_id, root)
    else:
        updater.update_branch(tree.root_id, root)


def _delete_dendrogram(transaction: Transaction) -> None:
    """Delete the feature space, and every block and model, in `transaction`."""
    for prefix in (keyspace.FEATURES, keyspace.MERGES, keyspace.MODELS):
        transaction.delete_prefix(prefix)


def _is_stale(change_count: int, image_count: int) -> bool:
    """Return whether `change_count` changes call for agglomerating a block of `image_count` images again."""
    return change_count >= STALE_FRACTION * image_count


class _DendrogramUpdater:
    """Updates the models and blocks of the nodes that a `TreeEditor` changed."""

    def __init__(self, transaction: Transaction, tree: TreeEditor) -> None:
        """Write to `transaction`, following the changes in the appearance `tree`."""
        self._transaction, self._tree = transaction, tree

    def update_root_leaf(self, node_id: int, root: LeafNode) -> None:
        """Update the per-image models and the block of the leaf `root`, whose id is `node_id`."""
        old_block = self._find_block(node_id)
        old_units, rows = _get_units(old_block), root.rows.tolist()
        for row in old_units.keys() - rows:
            self._transaction.delete(keyspace.make_key(keyspace.MODELS, row))
        new_rows = [row for row in rows if row not in old_units]
        for row, model in zip(
            new_rows,
            models.compute_row_distributions(self._transaction, np.array(new_rows, np.uint32)),
            strict=True,
        ):
            models.save_model(self._transaction, row, model)
        self._update_block(node_id, old_block, dict(zip(rows, (_Unit(1, row) for row in rows), strict=True)))

    def update_branch(self, node_id: int, branch: BranchNode) -> tuple[_Unit, NDArray[np.float32]]:
        """Update the models and blocks on the changed paths from `branch`, whose id is `node_id`.

        Returns the branch as a unit, and its model.
        """
        old_block = self._find_block(node_id)
        old_units = _get_units(old_block)
        units, leaves = {}, {}
        for child_id in branch.children.tolist():
            if child_id not in self._tree.changed_ids:
                units[child_id] = old_units[child_id]
            elif isinstance(child := self._tree.get_node(child_id), BranchNode):
                units[child_id], model = self.update_branch(child_id, child)
                models.save_model(self._transaction, child_id, model)
            else:
                leaves[child_id] = child
        if leaves:
            units |= self._update_leaves(leaves)
        return self._update_block(node_id, old_block, units)

    def _update_leaves(self, leaves: dict[int, LeafNode]) -> dict[int, _Unit]:
        """Store the models of `leaves` and return their units, both keyed by node id.

        A leaf that only grew adds its new rows to its model. One that lost a row is summed again.
        """
        new_distributions = models.compute_row_distributions(
            self._transaction, np.concatenate([leaf.rows[leaf.unchanged_count :] for leaf in leaves.values()])
        )
        units, start = {}, 0
        for leaf_id, leaf in leaves.items():
            stop = start + leaf.size - leaf.unchanged_count
            model = new_distributions[start:stop].sum(axis=0)
            if leaf.unchanged_count:
                model += models.load_models(self._transaction, [leaf_id])[0]
            models.save_model(self._transaction, leaf_id, model)
            central_index = find_most_central(self._tree.read_vectors(CODED_LEVEL, leaf.rows))
            units[leaf_id], start = _Unit(leaf.size, int(leaf.rows[central_index])), stop
        return units

    def _update_block(
        self, node_id: int, old_block: MergeBlock | None, units: dict[int, _Unit]
    ) -> tuple[_Unit, NDArray[np.float32]]:
        """Store the block of node `node_id` over `units`, keeping the merges of `old_block` unless stale.

        Returns the node as a unit, and its model.
        """
        old_units = _get_units(old_block)
        unit_ids = [unit for unit in old_units if unit in units] + [
            unit for unit in units if unit not in old_units
        ]
        sizes = [units[unit].size for unit in unit_ids]
        sums = models.load_models(self._transaction, unit_ids)
        removed_count = sum(unit.size for unit_id, unit in old_units.items() if unit_id not in units)
        resized_count = sum(
            abs(size - (old_units[unit].size if unit in old_units else 0))
            for unit, size in zip(unit_ids, sizes, strict=True)
        )
        change_count = (old_block.change_count if old_block else 0) + removed_count + resized_count
        if old_block is None or _is_stale(change_count, sum(sizes)):
            (merges, losses), change_count = bottleneck.agglomerate_units(sums, sizes), 0
        else:
            merges = _attach_new_units(old_block, unit_ids, sums, sizes)
            losses = bottleneck.compute_merge_losses(sums, sizes, merges)
        block = MergeBlock.from_merges(
            unit_ids, sizes, [units[unit].representative for unit in unit_ids], merges, losses, change_count
        )
        blocks.save_block(self._transaction, node_id, block)
        return _Unit(sum(sizes), int(block.nodes["representative"][-1])), sums.sum(axis=0)

    def _find_block(self, node_id: int) -> MergeBlock | None:
        """Return the stored block of node `node_id`, or None if it has none."""
        exists = self._transaction.get(keyspace.make_key(keyspace.MERGES, node_id)) is not None
        return blocks.load_block(self._transaction, node_id) if exists else None


def _get_units(block: MergeBlock | None) -> dict[int, _Unit]:
    """Return the units of `block` by id, or an empty dict for None."""
    return {unit: _Unit(size, row) for unit, _, size, row, _ in block.units.tolist()} if block else {}


def _attach_new_units(
    old_block: MergeBlock, unit_ids: list[int], sums: NDArray[np.float32], sizes: list[int]
) -> NDArray[np.int32]:
    """Return `old_block`'s merges without the removed units, and with each new unit by its cheapest partner.

    `unit_ids` lists the kept units first. `sums` and `sizes` are in the same order.
    """
    index_by_id = {unit: index for index, unit in enumerate(unit_ids)}
    old_indices = [index_by_id.get(unit) for unit in old_block.units["left"].tolist()]
    kept_count = len(old_indices) - old_indices.count(None)
    merges: list[tuple[int, int]] = []

    def merge_nodes(left: int | None, right: int | None) -> int | None:
        """Record a merge of `left` and `right` and return its number. If one is None, return the other."""
        if left is None or right is None:
            return right if left is None else left
        merges.append((left, right))
        return len(unit_ids) + len(merges) - 1

    subtree_roots: list[int | None] = list(range(len(unit_ids)))
    for new_index in reversed(range(kept_count, len(unit_ids))):  # later units attach to it first
        partner = int(
            bottleneck.compute_merge_costs(
                sums[new_index], sizes[new_index], sums[:new_index], sizes[:new_index]
            ).argmin()
        )
        subtree_roots[partner] = merge_nodes(subtree_roots[partner], subtree_roots[new_index])
    renumbered = [None if index is None else subtree_roots[index] for index in old_indices]
    for left, right in old_block.merges.tolist():
        renumbered.append(merge_nodes(renumbered[left], renumbered[right]))
    return np.array(merges, np.int32).reshape(-1, 2)
