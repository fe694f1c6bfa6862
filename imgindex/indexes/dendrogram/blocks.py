"""The dendrogram as stored: one block of binary merges for each branch of the appearance tree.

A block's units are the branch's children, so every node of that tree is also a node of the dendrogram, and a
search of one is a search of the other. A small index has one block, whose units are images.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.storage import keyspace
from imgindex.storage.transactions import Snapshot, Transaction, append_crc

# For a unit, `left` is its id and `right` is -1. For a merge they are indices in the block.
NODE_DTYPE = np.dtype(
    [("left", "<i4"), ("right", "<i4"), ("size", "<u4"), ("representative", "<u4"), ("loss", "<f8")]
)


@dataclass(frozen=True)
class MergeBlock:
    """The binary merges among the units of one tree node."""

    nodes: NDArray[np.void]  # n units, then n - 1 merges, children before parents
    change_count: int = 0  # images added or removed since the merges were chosen

    @classmethod
    def from_merges(
        cls,
        unit_ids: list[int],
        sizes: list[int],
        representatives: list[int],
        merges: NDArray[np.int32],
        losses: NDArray[np.float64],
        change_count: int = 0,
    ) -> MergeBlock:
        """Return the block that joins `unit_ids` by (n - 1, 2) `merges` with `losses` and `change_count`.

        `sizes` and `representatives` give each unit's image count and representative row. A merge takes the
        representative of its larger side.
        """
        nodes = [
            (unit, -1, size, row, 0.0)
            for unit, size, row in zip(unit_ids, sizes, representatives, strict=True)
        ]
        for (left, right), loss in zip(merges.tolist(), losses.tolist(), strict=True):
            first, second = nodes[left], nodes[right]
            nodes.append(
                (left, right, first[2] + second[2], first[3] if first[2] >= second[2] else second[3], loss)
            )
        return cls(np.array(nodes, NODE_DTYPE), change_count)

    @property
    def units(self) -> NDArray[np.void]:
        """The n nodes that are units."""
        return self.nodes[: (len(self.nodes) + 1) // 2]

    @property
    def merges(self) -> NDArray[np.int32]:
        """The (n - 1, 2) indices of the nodes that each merge joins."""
        merged = self.nodes[(len(self.nodes) + 1) // 2 :]
        return np.column_stack([merged["left"], merged["right"]])


def load_block(snapshot: Snapshot, node_id: int) -> MergeBlock:
    """Return the block of appearance tree node `node_id` in `snapshot`."""
    value = snapshot.strip_crc(snapshot.get_required(keyspace.make_key(keyspace.MERGES, node_id)))
    return MergeBlock(np.frombuffer(value, NODE_DTYPE, offset=4), int.from_bytes(value[:4], "little"))


def save_block(transaction: Transaction, node_id: int, block: MergeBlock) -> None:
    """Store `block` for appearance tree node `node_id` in `transaction`."""
    content = block.change_count.to_bytes(4, "little") + block.nodes.tobytes()
    transaction.put(keyspace.make_key(keyspace.MERGES, node_id), append_crc(content))
