"""Dendrogram browsing with node ids that remain valid after the index changes.

The library renumbers nodes at every commit. So an id here also contains the node's size, representative
and samples, which detect a stale node number and identify the replacement node.
"""

import math
import re
from contextlib import suppress
from typing import Literal

import imgindex
from imgindex import Index
from imgindex.web import schemas

PREVIEW_IMAGE_COUNT = 4  # per child node: its representative and its samples
MAX_ATTEMPTS = 4
MAX_SAMPLE_ID_LENGTH = 1000  # a longer image id is left out of a node id, to bound the URL

Dendrogram = Literal[
    "visual", "semantic"
]  # the type of `by`, which selects the dendrogram in every function here

_NODE_ID = re.compile(r"([0-9]{1,12})\.([1-9][0-9]{0,11})\.([\w-]+(?:\.[\w-]+){0,3})")  # number.size.images


def resolve_branch(
    index: Index, by: Dendrogram, node_id: str | None, width: int, offset: int, limit: int
) -> schemas.Branch:
    """Return `index`'s node `node_id` (None: the root), `width` children, and `limit` images from `offset`.

    This takes several library calls, so it retries if a commit occurs between them.
    """
    for _ in range(MAX_ATTEMPTS - 1):
        with suppress(imgindex.UnknownKeyError):
            return _read_branch(index, by, node_id, width, offset, limit)
    return _read_branch(index, by, node_id, width, offset, limit)


def _read_branch(
    index: Index, by: Dendrogram, node_id: str | None, width: int, offset: int, limit: int
) -> schemas.Branch:
    """Make one attempt at `resolve_branch`, with the same `index`, `node_id`, `width`, `offset` and `limit`.

    Raises `UnknownKeyError` if a concurrent commit invalidates the node.
    """
    node, has_moved = (None, False) if node_id is None else _resolve_node_id(index, by, node_id, width)
    branch = index.branch(
        node.id if node else None, by=by, width=width, offset=0 if has_moved else offset, limit=limit
    )
    if branch is None:
        return schemas.Branch(None, has_moved, [], [], [])
    if node and branch.node != node:
        raise imgindex.UnknownKeyError("the index changed during the request: try again")
    return schemas.Branch(
        _make_node(index, by, branch.node),
        has_moved,
        [_make_node(index, by, ancestor) for ancestor in branch.ancestors],
        [_make_node(index, by, child, has_samples=True) for child in branch.children],
        schemas.make_images(index, branch.keys),
    )


def _make_node(index: Index, by: Dendrogram, node: imgindex.Node, has_samples: bool = False) -> schemas.Node:
    """Return the response record of `index`'s `node`, which lists its samples if `has_samples`."""
    image = schemas.make_image(index, node.representative)
    samples = schemas.make_images(index, _select_sample_keys(index, by, node))
    sample_ids = (sample.id for sample in samples if len(sample.id) <= MAX_SAMPLE_ID_LENGTH)
    node_id = ".".join([str(node.id), str(node.size), image.id, *sample_ids])
    return schemas.Node(node_id, node.size, node.information_loss, image, samples if has_samples else [])


def _select_sample_keys(index: Index, by: Dendrogram, node: imgindex.Node) -> list[str]:
    """Return keys that preview `index`'s `node`: those representing its children first, never its own."""
    branch = _find_branch(index, by, node.id, PREVIEW_IMAGE_COUNT, PREVIEW_IMAGE_COUNT)
    keys = [*(child.representative for child in branch.children), *branch.keys] if branch else []
    return [key for key in dict.fromkeys(keys) if key != node.representative][: PREVIEW_IMAGE_COUNT - 1]


def _resolve_node_id(
    index: Index, by: Dendrogram, node_id: str, width: int
) -> tuple[imgindex.Node | None, bool]:
    """Return `index`'s current node for `node_id` (None: the root), and whether it differs from the original.

    A stale id resolves to the node closest in size that contains the original's representative or, if that
    was removed, its first remaining sample. The traversal uses `width` children per node.
    """
    id_match = _NODE_ID.fullmatch(node_id)
    if not id_match:
        raise imgindex.UnknownKeyError(f"node must be an id from an earlier response, got {node_id!r:.80}")
    size, keys = int(id_match[2]), [*map(schemas.decode_image_id, id_match[3].split("."))]
    branch = _find_branch(index, by, int(id_match[1]), width)
    if branch and (branch.node.size, branch.node.representative) == (size, keys[0]):
        return branch.node, False

    key = next((key for key in keys if key in index), keys[0])
    path = []  # from the root toward `key`
    branch = _find_branch(index, by, None, width) if key in index else None
    while branch:
        path.append(branch.node)
        candidates = sorted(branch.children, key=lambda child: child.representative != key)
        containing_children = (child for child in candidates if _contains_key(index, by, child, key))
        next_node = next(containing_children, None) if branch.node.size > size else None
        branch = _find_branch(index, by, next_node.id, width) if next_node else None
    if not path:
        return None, True
    closest_node = min(path, key=lambda node: abs(math.log(node.size / size)))
    return closest_node, (closest_node.size, closest_node.representative) != (size, keys[0])


def _contains_key(index: Index, by: Dendrogram, node: imgindex.Node, key: str) -> bool:
    """Return whether `key` is in the subtree of `index`'s `node`."""
    if node.representative == key:
        return True
    branch = _find_branch(index, by, node.id, 2, node.size)
    return branch is not None and key in branch.keys


def _find_branch(
    index: Index, by: Dendrogram, node_number: int | None, width: int, limit: int = 0
) -> imgindex.Branch | None:
    """Return `index.branch` for `node_number`, `width` and `limit`, or None if there is no such node."""
    try:
        return index.branch(node_number, by=by, width=width, limit=limit)
    except imgindex.UnknownKeyError:
        return None
