"""Figures of an index: its dendrogram, its information loss, and mixtures."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from imgindex.core.arguments import validate_arguments
from imgindex.core.errors import RefusedError, UsageError
from imgindex.core.results import Cluster, Node
from imgindex.core.type_aliases import DendrogramName, ImageLike
from imgindex.features.extraction import Signature
from imgindex.formatting.labels import abbreviate_key, format_count
from imgindex.index import Index
from imgindex.plots import thumbnails
from imgindex.plots.canvas import (
    ACCENT_COLOR,
    LITERAL_TEXT_OPTIONS,
    MUTED_COLOR,
    TEXT_COLOR,
    Figure,
    set_cluster_count_axis,
    style_axes,
)
from imgindex.plots.mixture_ellipses import compute_ellipses
from imgindex.search.thumbnails import render_pyramid_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes


DEFAULT_BRANCH_COUNT, MAX_BRANCH_COUNT = 12, 100
THUMBNAILS_PER_BRANCH = 6  # thumbnails beside each branch
MAX_OVERLAID_MEMBERS = 200  # members whose ellipses are drawn for a cluster; more make no visible difference
TILE_SIDE, TILE_GAP = 96, 4  # pixels
BACKGROUND_COLOR = "#d9d8d4"  # contrasts with both white and black ellipses


@validate_arguments
def dendrogram(
    index: Index, branches: int = DEFAULT_BRANCH_COUNT, *, by: DendrogramName = "visual"
) -> Figure:
    """Return a figure of the top `branches` branches of the dendrogram `by` of `index`.

    Each branch shows thumbnails of its representative and of some other members.
    """
    from scipy.cluster import hierarchy

    if not 2 <= branches <= MAX_BRANCH_COUNT:
        raise UsageError(f"branches must be from 2 to {MAX_BRANCH_COUNT}, got {branches}")
    matrix, leaves = _require_linkage(index, by)
    tree = hierarchy.dendrogram(matrix, branches, "lastp", no_plot=True)
    root = index.branch(by=by, width=branches, limit=0)
    nodes = {node.id: node for node in root.children} if root else {}
    if set(nodes) != set(tree["leaves"]):
        raise RefusedError("the index changed while its dendrogram was being drawn: try again")

    row_count = len(nodes)
    figure = Figure(9, 0.9 + 0.6 * row_count)
    tree_axes, thumbnail_axes = figure.subplots(1, 2, width_ratios=(1, 1), sharey=True)
    min_height, max_height = matrix[1 - row_count, 2], matrix[-1, 2]
    axis_minimum = max(0, min_height - 0.08 * (max_height - min_height or max_height))
    for positions, heights in zip(tree["icoord"], tree["dcoord"], strict=True):
        tree_axes.plot(
            np.maximum(heights, axis_minimum), np.array(positions) / 10, color=TEXT_COLOR, linewidth=1.2
        )
    tree_axes.set(xlim=(max_height + 0.03 * (max_height - axis_minimum or 1), axis_minimum), yticks=[])
    total = format_count(sum(node.size for node in nodes.values()), "image")
    style_axes(tree_axes, f"{total} in {row_count} branches", "information lost (bits)", "")
    tree_axes.spines["left"].set_visible(False)
    for row, node in enumerate(nodes[leaf] for leaf in tree["leaves"]):
        keys = _sample_branch_keys(node, matrix, leaves)
        thumbnail_axes.imshow(
            _make_mosaic(index, keys, len(keys)), extent=(0, len(keys), row + 0.97, row + 0.03), aspect="auto"
        )
        thumbnail_axes.text(len(keys) + 0.1, row + 0.5, f"{node.size:,}", va="center", color=MUTED_COLOR)
    thumbnail_axes.set(xlim=(0, THUMBNAILS_PER_BRANCH + 1), ylim=(row_count, 0))
    thumbnail_axes.set_axis_off()
    return figure


@validate_arguments
def information_loss(index: Index, *, by: DendrogramName = "visual") -> Figure:
    """Return a figure of the per-merge and cumulative information loss of `index`, in bits.

    `by` names the dendrogram. The default cluster count is marked.
    """
    matrix, _ = _require_linkage(index, by)
    cluster_counts, cumulative_loss = np.arange(len(matrix), 0, -1), matrix[:, 2]
    default_cluster_count = len(index.clusters(by=by))
    figure = Figure(10, 3.8)
    panels = ("Lost by each merge", np.diff(cumulative_loss, prepend=0)), ("Lost so far", cumulative_loss)
    for axes, (title, bits) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.plot(
            cluster_counts, bits, color=TEXT_COLOR, linewidth=1.2, marker=".", markevery=slice(-30, None)
        )
        axes.axvline(
            default_cluster_count,
            color=ACCENT_COLOR,
            linestyle="--",
            label=f"default cut: {format_count(default_cluster_count, 'cluster')}",
        )
        style_axes(axes, title, "clusters left", "bits")
        set_cluster_count_axis(axes)
    figure.axes[0].legend(frameon=False, loc="upper left")
    return figure


@validate_arguments
def mixture(index: Index, image: ImageLike | None = None, *, key: str | None = None) -> Figure:
    """Return a figure of an image, its Gaussian mixture and its pyramid.

    Pass either `image`, or the `key` of an image stored in `index`.
    """
    if key is not None and image is None:
        signature, thumbnail, name = index.signature(key), index.thumbnail(key, 512), abbreviate_key(key)
    elif image is not None and key is None:
        signature, thumbnail, name = (
            index.describe(image),
            thumbnails.make_image_thumbnail(image, 512),
            "Image",
        )
    else:
        raise UsageError("mixture takes exactly one of image and key")
    aspect_ratio = float(np.clip(signature.height / signature.width, 0.25, 2))
    levels = signature.pyramid
    heights = min(4 * aspect_ratio, 4.5) + 0.4, min(8 / len(levels) * aspect_ratio, 1.6) + 0.4
    figure = Figure(8, sum(heights))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    left, right = upper.subplots(1, 2)
    _draw_image(left, thumbnail, name, aspect_ratio)
    _draw_ellipses(right, [signature], format_count(len(signature.mixture.weights), "Gaussian"), aspect_ratio)
    for axes, level in zip(lower.subplots(1, len(levels)), levels, strict=True):
        _draw_image(
            axes,
            render_pyramid_level(level, index.settings.color_space),
            f"{len(level)}x{len(level)}",
            aspect_ratio,
        )
        axes.images[0].set_interpolation("nearest")
    return figure


@validate_arguments
def cluster_mixture(index: Index, cluster: Cluster) -> Figure:
    """Return a figure of sample images of `cluster` in `index`, beside its members' overlaid Gaussians."""
    figure = Figure(9, 3.7)
    left, right = figure.subplots(1, 2)
    mosaic = _make_mosaic(
        index, thumbnails.sample_cluster_keys(cluster.representative, cluster.keys, 12), 4, row_count=3
    )
    _draw_image(left, mosaic, f"Cluster {cluster.cluster}: {format_count(cluster.size, 'image')}", 3 / 4)
    members = [index.signature(key) for key in thumbnails.sample_evenly(cluster.keys, MAX_OVERLAID_MEMBERS)]
    _draw_ellipses(right, members, f"The Gaussians of {format_count(len(members), 'image')}", 3 / 4)
    return figure


def _require_linkage(index: Index, by: DendrogramName) -> tuple[NDArray[np.float64], list[list[str]]]:
    """Return `index.linkage` for `by`, or raise `RefusedError` if it has no merges."""
    matrix, leaves = index.linkage(by=by)
    if not len(matrix):
        raise RefusedError("the dendrogram has no merges to draw yet: add more images")
    return matrix, leaves


def _sample_branch_keys(node: Node, matrix: NDArray[np.float64], leaves: list[list[str]]) -> list[str]:
    """Return up to `THUMBNAILS_PER_BRANCH` keys under `node`, its representative first.

    `matrix` is the SciPy linkage matrix, and `leaves` holds each leaf's keys.
    """
    keys, pending_nodes = [], [node.id]
    while pending_nodes:
        if (node_id := pending_nodes.pop()) < len(leaves):
            keys += leaves[node_id]
        else:
            pending_nodes += map(int, matrix[node_id - len(leaves), :2])
    return thumbnails.sample_cluster_keys(node.representative, keys, THUMBNAILS_PER_BRANCH)


def _make_mosaic(index: Index, keys: list[str], column_count: int, row_count: int = 1) -> Image.Image:
    """Return a `column_count` by `row_count` grid of square thumbnails of `keys` in `index`."""
    step = TILE_SIDE + TILE_GAP
    mosaic = Image.new("RGB", (column_count * step - TILE_GAP, row_count * step - TILE_GAP), "white")
    for position, key in enumerate(keys):
        tile = ImageOps.fit(thumbnails.load_key_thumbnail(index, key, 2 * TILE_SIDE), (TILE_SIDE, TILE_SIDE))
        mosaic.paste(tile, (position % column_count * step, position // column_count * step))
    return mosaic


def _configure_image_axes(axes: Axes, title: str, aspect_ratio: float) -> None:
    """Set `axes` to the unit square with y downward, with `title` and `aspect_ratio` (height / width)."""
    axes.set(xlim=(0, 1), ylim=(1, 0), aspect=aspect_ratio, xticks=[], yticks=[], facecolor=BACKGROUND_COLOR)
    axes.spines[:].set_visible(False)
    axes.set_title(title, loc="left", fontsize=10, color=TEXT_COLOR, **LITERAL_TEXT_OPTIONS)


def _draw_image(axes: Axes, thumbnail: Image.Image, title: str, aspect_ratio: float) -> None:
    """Draw `thumbnail` on `axes`, with `title` and `aspect_ratio` (height / width)."""
    axes.imshow(thumbnail, extent=(0, 1, 1, 0))
    _configure_image_axes(axes, title, aspect_ratio)


def _draw_ellipses(axes: Axes, signatures: list[Signature], title: str, aspect_ratio: float) -> None:
    """Draw the Gaussians of `signatures` on `axes`, with `title` and `aspect_ratio` (height / width)."""
    from matplotlib.patches import Ellipse

    ellipses = [ellipse for signature in signatures for ellipse in compute_ellipses(signature)]
    for ellipse in sorted(ellipses, key=lambda ellipse: -ellipse.major * ellipse.minor):
        patch = Ellipse((ellipse.x, ellipse.y), 2 * ellipse.major, 2 * ellipse.minor, angle=ellipse.angle)
        patch.set(facecolor=ellipse.color, edgecolor="white", alpha=0.92 / len(signatures) ** 0.3)
        patch.set_linewidth(0.8 if len(signatures) == 1 else 0)
        axes.add_artist(patch)
    _configure_image_axes(axes, title, aspect_ratio)
