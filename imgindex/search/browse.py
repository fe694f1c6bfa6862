"""Catalog entries and the dendrogram as public results, with keys in place of rows."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import UnknownKeyError
from imgindex.core.results import Branch, Cluster, Clusters, Entry, Node, merge_file_metadata
from imgindex.core.type_aliases import DendrogramName
from imgindex.indexes.dendrogram.linkage import Dendrogram
from imgindex.indexes.dendrogram.visual import VisualDendrogram
from imgindex.search.query import check_count
from imgindex.search.semantic_query import warn_about_missing_vectors
from imgindex.storage import catalog
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.filters import EntryFilter
from imgindex.storage.transactions import Snapshot


def make_entry(snapshot: Snapshot, entry: CatalogEntry) -> Entry:
    """Return the public entry for the catalog's `entry`, with its image's dimensions and size from
    `snapshot`.
    """
    _, size, width, height, _ = snapshot.row_reader.read_value("source", entry.row).item()
    file_metadata = merge_file_metadata(entry.file_metadata, width, height, size)
    return Entry(entry.key, width, height, size, entry.metadata, entry.file_stat is not None, file_metadata)


def select_page(
    snapshot: Snapshot, entry_filter: EntryFilter, offset: int, limit: int | None
) -> Iterator[CatalogEntry]:
    """Iterate over `limit` entries (None for all) of `snapshot` that match `entry_filter`, from `offset`."""
    offset, limit = check_count("offset", offset), None if limit is None else check_count("limit", limit)
    entry_filter.log_warnings(snapshot)
    return entry_filter.select_entries(snapshot, offset, limit)


def _open_dendrogram(snapshot: Snapshot, by: DendrogramName) -> Dendrogram:
    """Return the dendrogram of `snapshot` that `by` names."""
    if by == "visual":
        return VisualDendrogram(snapshot)
    from imgindex.indexes.dendrogram.semantic import SemanticDendrogram

    dendrogram = SemanticDendrogram(snapshot)
    warn_about_missing_vectors(snapshot)
    return dendrogram


def list_clusters(
    snapshot: Snapshot, by: DendrogramName, cluster_count: int | None, entry_filter: EntryFilter
) -> Clusters:
    """Return `cluster_count` clusters of the keys of `snapshot` that match `entry_filter`, largest first.

    None chooses the count. `by` names the dendrogram.
    """
    from imgindex.indexes.dendrogram import cuts

    def get_matching_keys(rows: NDArray[np.uint32]) -> list[str]:
        """Return the sorted keys of `rows` that match the filter."""
        keys = _get_sorted_keys(snapshot, rows)
        if entry_filter and len(keys) > len(rows):
            return [key for key in keys if entry_filter.matches_key(snapshot, key)]
        return keys

    entry_filter.log_warnings(snapshot)
    row_mask = entry_filter.get_row_mask(snapshot) if entry_filter else None
    clusters = [
        (get_matching_keys(cluster.rows), get_matching_keys(np.array([cluster.representative]))[0])
        for cluster in cuts.cut_dendrogram(_open_dendrogram(snapshot, by), cluster_count, row_mask)
    ]
    clusters.sort(key=lambda cluster: (-len(cluster[0]), cluster[1]))
    return Clusters(
        Cluster(number, len(keys), representative, keys)
        for number, (keys, representative) in enumerate(clusters, 1)
    )


def get_linkage(snapshot: Snapshot, by: DendrogramName) -> tuple[NDArray[np.float64], list[list[str]]]:
    """Return the dendrogram `by` of `snapshot` as a SciPy linkage matrix, and the keys of each leaf."""
    tree = _open_dendrogram(snapshot, by).load_linkage()
    return tree.to_scipy_matrix(), [_get_sorted_keys(snapshot, rows) for rows in tree.leaf_rows]


def get_branch(
    snapshot: Snapshot, by: DendrogramName, node: int | None, width: int, offset: int, limit: int
) -> Branch | None:
    """Return node `node` (None for the root) of the dendrogram `by` of `snapshot`, or None if it is empty.

    The result has its ancestors, up to `width` children, and `limit` of its keys from `offset`. Raises
    `UnknownKeyError` if there is no such node.
    """
    tree = _open_dendrogram(snapshot, by).load_linkage()
    if not tree.unit_ids:
        return None
    node = tree.root if node is None else node
    if not 0 <= node <= tree.root:
        raise UnknownKeyError(f"the dendrogram has no node {node}: start again from its root")

    def make_node(number: int) -> Node:
        """Return the public `Node` for dendrogram node `number`."""
        key = _get_first_key(snapshot, tree.representatives[number])
        return Node(number, tree.sizes[number], tree.losses[number] / tree.sizes[-1], key)

    leaf_range = tree.leaf_ranges[node]
    ancestors, ancestor = [], tree.root
    while (
        ancestor != node
        and leaf_range.start in tree.leaf_ranges[ancestor]
        and len(tree.leaf_ranges[ancestor]) > len(leaf_range)
    ):
        ancestors.append(ancestor)
        ancestor = next(
            child
            for child in tree.cut_subtree(ancestor, width)
            if leaf_range.start in tree.leaf_ranges[child]
        )
    children = (
        sorted(tree.cut_subtree(node, width), key=lambda child: -tree.sizes[child])
        if tree.get_children(node)
        else []
    )
    page = np.concatenate(tree.leaf_rows[leaf_range.start : leaf_range.stop])[offset : offset + limit]
    keys = [_get_first_key(snapshot, row) for row in page.tolist()]
    return Branch(make_node(node), [*map(make_node, ancestors)], [*map(make_node, children)], keys)


def _get_sorted_keys(snapshot: Snapshot, rows: NDArray[np.uint32]) -> list[str]:
    """Return all keys of `rows` in `snapshot`, sorted."""
    return sorted(key for _, key, _ in catalog.get_row_keys(snapshot, np.sort(rows).tolist()))


def _get_first_key(snapshot: Snapshot, row: int) -> str:
    """Return the smallest key of `row` in `snapshot`."""
    return min(key for _, key, _ in catalog.get_row_keys(snapshot, [row]))
