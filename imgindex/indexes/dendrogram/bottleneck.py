"""The agglomerative information bottleneck (Goldberger's section 4), over any discrete distributions.

A unit is an image or a group of them. `sums` (n, M) holds each unit's summed distributions, and `sizes` (n,)
its number of images. Losses are in bits times the index's image count, so they stay valid as it grows.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imgindex.native.kernels import kernel, subroutine
from imgindex.native.simd import (
    LANE_COUNT,
    as_float32,
    broadcast,
    load_lanes,
    log2,
    maximum,
    reduce_sum,
    store_lanes,
)

_MAX_RELAXATION_PASSES = 30  # photos converge in about ten
# Merge cost evaluations, a few seconds' worth. A very fine cut gets fewer passes, or none.
_RELAXATION_BUDGET = 30_000_000
_NEGLIGIBLE_LOSS = 1e-4  # bits per image, well above float32's rounding
_MAX_AUTOMATIC_CLUSTERS = 30  # as many as a person can review at once


def agglomerate_units(
    sums: NDArray[np.float32], sizes: ArrayLike
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Merge the cheapest pair of the units with `sums` and `sizes` until one cluster is left.

    Returns (n - 1, 2) merges and their losses. Units are numbered from 0, and merge i makes cluster n + i,
    as in SciPy.
    """
    return _agglomerate_units(_pad_to_lanes(sums).copy(), np.array(sizes, np.float64))


def compute_merge_losses(
    sums: NDArray[np.float32], sizes: ArrayLike, merges: NDArray[np.int32]
) -> NDArray[np.float64]:
    """Return the loss of each of `merges` of the units with `sums` and `sizes`, in SciPy's numbering."""
    sums = _pad_to_lanes(sums)
    nodes = np.concatenate([sums, np.empty((len(merges), sums.shape[1]), np.float32)])
    return _compute_merge_losses(
        nodes,
        np.concatenate([sizes, np.empty(len(merges))]),
        np.array(merges, np.int64, order="C").reshape(-1, 2),
    )


def compute_merge_costs(
    unit_sum: NDArray[np.float32], unit_size: float, sums: NDArray[np.float32], sizes: ArrayLike
) -> NDArray[np.float64]:
    """Return the (n,) losses of merging one unit with each of the units in `sums` and `sizes` (equation 7).

    `unit_sum` (M,) and `unit_size` describe that unit.
    """
    return _compute_merge_costs(
        _pad_to_lanes(unit_sum[None]), float(unit_size), _pad_to_lanes(sums), np.array(sizes, np.float64)
    )


def relax_labels(sums: NDArray[np.float32], sizes: ArrayLike, labels: ArrayLike) -> NDArray[np.intp]:
    """Return `labels` after moving each unit of `sums` and `sizes` to the cluster that loses least.

    Units move one at a time, and no cluster is emptied.
    """
    distinct_labels, label_indices = np.unique(labels, return_inverse=True)
    sums, sizes = _pad_to_lanes(sums), np.array(sizes, np.float64)
    for _ in range(
        min(_MAX_RELAXATION_PASSES, _RELAXATION_BUDGET // max(len(sums) * len(distinct_labels), 1))
    ):
        if not _run_relaxation_pass(sums, sizes, label_indices, len(distinct_labels)):
            break
    return distinct_labels[label_indices]


def choose_cluster_count(losses: ArrayLike) -> int:
    """Return the cluster count at which the information loss jumps, given `losses` in merge order.

    In unclustered data, going from k + 1 clusters to k loses about 1 / k times what the last merge does.
    Jumps are measured against that trend; otherwise the last merge would nearly always be the largest. They
    are weighted by the log of the cluster count, so that only a clear jump gives two or three clusters.
    """
    final_losses = np.asarray(losses, np.float64)[::-1]
    if not len(final_losses) or final_losses.max() < _NEGLIGIBLE_LOSS * len(final_losses):
        return 1
    final_losses = final_losses[: min(_MAX_AUTOMATIC_CLUSTERS, (len(final_losses) + 1) // 2)]
    if len(final_losses) < 2:
        return 2
    counts = np.arange(2, len(final_losses) + 2)  # the clusters that each merge starts from
    detrended = (final_losses + final_losses.max() / 1000) * (
        counts - 1
    )  # a ratio of two tiny losses means nothing
    jumps = np.log(detrended[:-1] / detrended[1:]) * np.log(counts[:-1])
    return int(counts[jumps.argmax()])


def _pad_to_lanes(sums: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `sums` as float32, zero-padded to a multiple of `LANE_COUNT` columns, which changes no loss."""
    padding = -sums.shape[1] % LANE_COUNT
    return as_float32(np.pad(sums, ((0, 0), (0, padding))) if padding else sums)


@subroutine
def _compute_information(
    first: NDArray[np.float32], i: int, second: NDArray[np.float32], j: int, sign: float, size: float
) -> float:
    """Return `size` * D(p || uniform) in bits, where `size` * p is `first[i] + sign * second[j]`.

    Equation 7 is the sum of this for two clusters, minus this for their union. Any fixed distribution would
    cancel in the same way, and one near the data keeps the terms small, which limits rounding error.
    """
    group_count = first.shape[1] // LANE_COUNT
    scale, factor = broadcast(first.shape[1] / size), broadcast(sign)
    bits = broadcast(0)
    for group in range(group_count):
        mass = maximum(
            load_lanes(first, i * group_count + group) + factor * load_lanes(second, j * group_count + group),
            0,
        )
        bits += mass * log2(mass * scale)
    return np.float64(reduce_sum(bits))


@subroutine
def _add_row(target: NDArray[np.float32], i: int, source: NDArray[np.float32], j: int, sign: float) -> None:
    """Add `sign * source[j]` to `target[i]`, in place."""
    group_count = target.shape[1] // LANE_COUNT
    for group in range(group_count):
        store_lanes(
            target,
            i * group_count + group,
            load_lanes(target, i * group_count + group) + sign * load_lanes(source, j * group_count + group),
        )


@kernel
def _compute_merge_costs(
    unit: NDArray[np.float32], size: float, sums: NDArray[np.float32], sizes: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the loss of merging (1, M) `unit`, of `size` images, with each unit of `sums` and `sizes`."""
    zero: Any = np.int64(0)  # a literal 0 would compile the subroutine a second time
    information = _compute_information(unit, zero, unit, zero, 0.0, size)
    costs = np.empty(len(sums), np.float64)
    for i in range(len(sums)):
        separate_information = information + _compute_information(sums, i, sums, i, 0.0, sizes[i])
        costs[i] = max(
            separate_information - _compute_information(sums, i, unit, zero, 1.0, sizes[i] + size), 0.0
        )
    return costs


@kernel
def _compute_merge_losses(
    nodes: NDArray[np.float32], sizes: NDArray[np.float64], merges: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the loss of each of `merges`, filling in the merged clusters' rows of `nodes` and `sizes`."""
    losses = np.empty(len(merges), np.float64)
    for step in range(len(merges)):
        i, j, merged = merges[step, 0], merges[step, 1], len(nodes) - len(merges) + step
        sizes[merged] = sizes[i] + sizes[j]
        for feature in range(nodes.shape[1]):
            nodes[merged, feature] = nodes[i, feature] + nodes[j, feature]
        separate_information = _compute_information(nodes, i, nodes, i, 0.0, sizes[i]) + _compute_information(
            nodes, j, nodes, j, 0.0, sizes[j]
        )
        losses[step] = max(
            separate_information - _compute_information(nodes, i, nodes, j, 1.0, sizes[merged]), 0.0
        )
    return losses


@kernel
def _agglomerate_units(
    sums: NDArray[np.float32], sizes: NDArray[np.float64]
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Return the merges and losses of `agglomerate_units`, overwriting `sums` and `sizes`.

    Each cluster caches its cheapest partner among those before it. When that partner is merged away, its
    cost stays as a lower bound, and the row is searched again only once that bound is the lowest of all.
    """
    unit_count = len(sums)
    merges, losses = (
        np.empty((max(unit_count - 1, 0), 2), np.int32),
        np.empty(max(unit_count - 1, 0), np.float64),
    )
    costs = np.empty((unit_count, unit_count), np.float32)
    information, min_costs = np.empty(unit_count, np.float64), np.empty(unit_count, np.float64)
    cluster_ids = np.empty(unit_count, np.int64)  # in SciPy's numbering; -1 once merged away
    partners = np.empty(unit_count, np.int64)  # -1 while `min_costs` is only a bound
    for i in range(unit_count):
        information[i] = _compute_information(sums, i, sums, i, 0.0, sizes[i])
        cluster_ids[i], partners[i], min_costs[i] = i, -1, -np.inf
        for j in range(i):
            costs[i, j] = (
                information[i]
                + information[j]
                - _compute_information(sums, i, sums, j, 1.0, sizes[i] + sizes[j])
            )
    for step in range(unit_count - 1):
        while True:
            i = 0
            for j in range(unit_count):
                if min_costs[j] < min_costs[i]:
                    i = j
            if partners[i] >= 0:
                break
            min_costs[i] = np.inf
            for j in range(i):
                if cluster_ids[j] >= 0 and costs[i, j] < min_costs[i]:
                    partners[i], min_costs[i] = j, costs[i, j]
        absorbed = partners[i]
        merges[step, 0], merges[step, 1] = (
            min(cluster_ids[i], cluster_ids[absorbed]),
            max(cluster_ids[i], cluster_ids[absorbed]),
        )
        losses[step] = max(min_costs[i], 0.0)
        _add_row(sums, i, sums, absorbed, 1.0)
        sizes[i] += sizes[absorbed]
        information[i] = _compute_information(sums, i, sums, i, 0.0, sizes[i])
        cluster_ids[i], partners[i], min_costs[i] = unit_count + step, -1, -np.inf
        cluster_ids[absorbed], min_costs[absorbed] = -1, np.inf
        for j in range(unit_count):
            if cluster_ids[j] >= 0 and j != i:
                cost = (
                    information[i]
                    + information[j]
                    - _compute_information(sums, i, sums, j, 1.0, sizes[i] + sizes[j])
                )
                costs[max(i, j), min(i, j)] = cost
                if j > i and cost < min_costs[j]:
                    partners[j], min_costs[j] = i, cost
                elif partners[j] == i or partners[j] == absorbed:
                    partners[j] = -1
    return merges, losses


@kernel
def _run_relaxation_pass(
    sums: NDArray[np.float32], sizes: NDArray[np.float64], labels: NDArray[np.intp], cluster_count: int
) -> int:
    """Run one pass of Slonim's sequential information bottleneck over the units with `sums` and `sizes`.

    Updates `labels`, which are below `cluster_count`, in place. Returns how many units moved.
    """
    models = np.zeros((cluster_count, sums.shape[1]), np.float32)
    weights, information = np.zeros(cluster_count, np.float64), np.empty(cluster_count, np.float64)
    for i in range(len(sums)):
        _add_row(models, labels[i], sums, i, 1.0)
        weights[labels[i]] += sizes[i]
    for cluster in range(cluster_count):
        information[cluster] = _compute_information(models, cluster, models, cluster, 0.0, weights[cluster])
    moved_count = 0
    for i in range(len(sums)):
        source = target = labels[i]
        if weights[source] - sizes[i] < 1e-9 * weights[source]:
            continue
        source_information = _compute_information(models, source, sums, i, -1.0, weights[source] - sizes[i])
        gain, target_information = information[source] - source_information + _NEGLIGIBLE_LOSS * sizes[i], 0.0
        for cluster in range(cluster_count):
            if cluster != source:
                merged_information = _compute_information(
                    models, cluster, sums, i, 1.0, weights[cluster] + sizes[i]
                )
                if merged_information - information[cluster] > gain:
                    target, gain, target_information = (
                        cluster,
                        merged_information - information[cluster],
                        merged_information,
                    )
        if target != source:
            _add_row(models, source, sums, i, -1.0)
            _add_row(models, target, sums, i, 1.0)
            weights[source] -= sizes[i]
            weights[target] += sizes[i]
            information[source], information[target], labels[i] = (
                source_information,
                target_information,
                target,
            )
            moved_count += 1
    return moved_count
