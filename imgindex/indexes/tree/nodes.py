"""Tree nodes, and their bytes. A node's id is odd if it has children, and even if it holds rows."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError
from imgindex.indexes.tree.constants import CODED_LEVEL, NODE_HEADER, NODE_HEADER_BYTES, compute_centroids
from imgindex.storage import keyspace
from imgindex.storage.rows import REPAIR_HINT
from imgindex.storage.transactions import CRC_RESIDUE, Snapshot, append_crc

NO_NODE = 0


@dataclass(slots=True)
class LeafNode:
    """A small cluster of images. It is stored with their codes, so that a search reads few of their rows."""

    rows: NDArray[np.uint32]
    unchanged_count: int = 0  # how many leading rows are as they were in the last commit

    @property
    def size(self) -> int:
        """The number of images in the leaf."""
        return len(self.rows)


@dataclass(slots=True)
class BranchNode:
    """A cluster of clusters.

    A child's centroid is its sum divided by its count: a running average that supports exact removal.
    """

    level: int
    children: NDArray[np.uint32]
    counts: NDArray[np.uint32]
    sums: NDArray[np.uint32]
    size_at_build: int = 0  # its size when it was last clustered
    radius: int = 0  # the mean L1 distance of an image from its child's centroid, at that time
    change_count: int = 0  # insertions and removals since then, with outliers weighted

    @property
    def size(self) -> int:
        """The number of images below the branch."""
        return int(self.counts.sum())

    @property
    def centroids(self) -> NDArray[np.uint8]:
        """The children's centroids, rounded, with shape (children, W)."""
        return compute_centroids(self.sums, self.counts[:, None])


TreeNode = LeafNode | BranchNode


def is_branch(node_id: int) -> bool:
    """Return whether `node_id` identifies a branch rather than a leaf."""
    return bool(node_id & 1)


def pack_leaf(rows: NDArray[np.uint32], vectors: NDArray[np.uint8], has_sign_codes: bool = False) -> bytes:
    """Return the stored bytes of a leaf: `rows`, and the codes of their (n, W) `vectors`.

    `has_sign_codes` is that of the tree's spec.
    """
    if has_sign_codes:
        from imgindex.indexes.tree.sign_codes import encode_leaf
    else:
        from imgindex.indexes.tree.leaf_codes import encode_leaf

    return _pack_node((len(rows), CODED_LEVEL, vectors.shape[1], 0, 0, 0), rows, encode_leaf(vectors))


def pack_branch(node: BranchNode) -> bytes:
    """Return the stored bytes of `node`.

    The sums come last, since they are large and no search reads them.
    """
    header = (
        len(node.children),
        node.level,
        node.sums.shape[1],
        node.size_at_build,
        node.radius,
        node.change_count,
    )
    return _pack_node(header, node.children, node.centroids, node.counts, node.sums)


def _pack_node(header: tuple[int, ...], *arrays: NDArray[np.integer]) -> bytes:
    """Return the `header` fields, the bytes of `arrays` and a CRC, concatenated."""
    return append_crc(b"".join([NODE_HEADER.pack(*header), *(array.tobytes() for array in arrays)]))


def read_node_bytes(snapshot: Snapshot, key_prefix: bytes, node_id: int) -> memoryview:
    """Return a zero-copy view of node `node_id` of the tree with `key_prefix` in `snapshot`.

    Raises `DamagedError` on a CRC mismatch, since kernels read the bytes without bounds checks.
    """
    value = snapshot.get_required(keyspace.make_key(key_prefix, node_id))
    if zlib.crc32(value) != CRC_RESIDUE:
        raise DamagedError(f"a tree node in {snapshot.directory} fails its checksum: {REPAIR_HINT}")
    return value[:-4]


def load_node(snapshot: Snapshot, key_prefix: bytes, node_id: int) -> TreeNode:
    """Return a mutable copy of node `node_id` of the tree with `key_prefix` in `snapshot`."""
    value = bytearray(read_node_bytes(snapshot, key_prefix, node_id))
    entry_count, level, width, size_at_build, radius, change_count = NODE_HEADER.unpack_from(value)
    ids = np.frombuffer(value, "<u4", entry_count, NODE_HEADER_BYTES)
    if not is_branch(node_id):
        return LeafNode(ids, entry_count)
    totals = np.frombuffer(value, "<u4", offset=NODE_HEADER_BYTES + (4 + width) * entry_count).copy()
    return BranchNode(
        level,
        ids,
        totals[:entry_count],
        totals[entry_count:].reshape(entry_count, width),
        size_at_build,
        radius,
        change_count,
    )


def load_leaf_rows(snapshot: Snapshot, key_prefix: bytes, leaf_id: int) -> NDArray[np.uint32]:
    """Return only the rows of leaf `leaf_id` of the tree with `key_prefix` in `snapshot`."""
    value = read_node_bytes(snapshot, key_prefix, leaf_id)
    return np.frombuffer(value, "<u4", NODE_HEADER.unpack_from(value)[0], NODE_HEADER_BYTES).copy()
