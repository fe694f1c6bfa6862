"""Mixtures as discrete distributions over shared points, so that a cluster's model has a fixed size.

The points are drawn from the collection's overall density q, and an image weighs each by f(y|x) / q(y). Sums
over them are then importance-sampled estimates of the paper's integrals.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.features.mixture import (
    MAX_COMPONENTS,
    TERM_COLUMN,
    TERM_COUNT,
    TERM_INDEX,
    TERM_ROW,
    fill_log_density,
)
from imgindex.native.kernels import kernel
from imgindex.native.simd import (
    LANE_COUNT,
    as_float32,
    broadcast,
    exp2,
    load_lanes,
    maximum,
    reduce_max,
    reduce_sum,
    store_lanes,
)

# Combined with texture (features.py), half as many clustered worse and twice as many hardly better.
POINT_COUNT = 256


@dataclass(frozen=True, eq=False)
class SamplePoints:
    """A sample of the collection's overall density q over color and position."""

    table: NDArray[np.float32]  # (6, count): log2 q, then L, a, b, x and y


def sample_points(
    mixtures: NDArray[np.float32], point_count: int = POINT_COUNT, seed: int = 0
) -> SamplePoints:
    """Draw `point_count` points, a multiple of 8, from the average of (n, 21, 8) `mixtures`, using `seed`."""
    rng = np.random.default_rng(seed)
    components = np.moveaxis(mixtures, 1, 2).reshape(-1, TERM_COUNT).astype(np.float64)
    # Stratified sampling of the components, sorted by lightness, covers q better than independent draws.
    components = components[components[:, 1].argsort(kind="stable")]
    cumulative_weights = components[:, 0].cumsum()
    chosen = components[
        cumulative_weights.searchsorted((np.arange(point_count) + 0.5) / point_count * cumulative_weights[-1])
    ]
    noise = np.linalg.cholesky(chosen[:, TERM_INDEX[1:, 1:]]) @ rng.standard_normal((point_count, 5, 1))
    table = as_float32(np.vstack([np.zeros(point_count), (chosen[:, 1:6] + noise[..., 0]).T]))
    ratios, scales = _compute_density_ratios(table.reshape(6, -1, LANE_COUNT), as_float32(mixtures))
    table[0] = np.log2(np.exp2(scales) @ ratios / len(mixtures))
    return SamplePoints(table)


def compute_point_distributions(points: SamplePoints, mixtures: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return p(y|x) over `points` for each of (n, 21, 8) packed `mixtures`, with shape (n, point count).

    An image that is far from all the points gives its weight to those with the highest density ratio.
    """
    return _compute_density_ratios(
        as_float32(points.table).reshape(6, -1, LANE_COUNT),
        as_float32(mixtures).reshape(-1, TERM_COUNT, MAX_COMPONENTS),
    )[0]


@kernel
def _compute_density_ratios(
    table: NDArray[np.float32], mixtures: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return f(y|x) / q(y) for (n, 21, 8) `mixtures` at the points in the (6, groups, 8) `table`.

    The results are (n, point count) ratios, with each row normalized to sum to 1, and the (n,) log2 of the
    normalizers.
    """
    group_count = table.shape[1]
    products = np.empty(
        (group_count * TERM_COUNT, LANE_COUNT), np.float32
    )  # log2 q replaces the first term, which is always 1
    for group in range(group_count):
        for term in range(TERM_COUNT):
            value = load_lanes(table, TERM_COLUMN[term] * group_count + group)
            if TERM_ROW[term]:
                value = value * load_lanes(table, TERM_ROW[term] * group_count + group)
            store_lanes(products, group * TERM_COUNT + term, value)

    coefficients = np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32)
    scores = np.empty((group_count * MAX_COMPONENTS, LANE_COUNT), np.float32)
    ratios = np.empty((len(mixtures), group_count * LANE_COUNT), np.float32)
    scales = np.empty(len(mixtures), np.float64)
    for i in range(len(mixtures)):
        fill_log_density(mixtures[i], coefficients)
        peaks = broadcast(-np.inf)
        for group in range(group_count):
            for component in range(MAX_COMPONENTS):
                score = coefficients[0, component] - load_lanes(products, group * TERM_COUNT)
                for term in range(1, TERM_COUNT):
                    score += load_lanes(products, group * TERM_COUNT + term) * coefficients[term, component]
                store_lanes(scores, group * MAX_COMPONENTS + component, score)
                peaks = maximum(peaks, score)
        peak, mass = reduce_max(peaks), broadcast(0)
        for group in range(group_count):
            ratio = broadcast(0)
            for component in range(MAX_COMPONENTS):
                ratio += exp2(load_lanes(scores, group * MAX_COMPONENTS + component) - peak)
            store_lanes(ratios, i * group_count + group, ratio)
            mass += ratio
        for group in range(i * group_count, (i + 1) * group_count):
            store_lanes(ratios, group, load_lanes(ratios, group) / reduce_sum(mass))
        scales[i] = peak + np.log2(reduce_sum(mass))
    return ratios, scales
