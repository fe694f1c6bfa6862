"""A mixture as 64 numbers whose L1 distance ranks mixtures much as symmetric KL does."""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.mixture import (
    MAX_COMPONENTS,
    TERM_COLUMN,
    TERM_COUNT,
    TERM_INDEX,
    TERM_ROW,
    Mixture,
    fill_log_density,
    make_variance_terms,
)
from imgindex.native.kernels import kernel
from imgindex.native.simd import (
    as_float32,
    broadcast,
    exp2,
    load_lanes,
    log2,
    reduce_max,
    reduce_sum,
    store_lanes,
)

_WIDE_COLOR_SIGMA, _WIDE_POSITION_SIGMA = 500, 10  # a window this wide ignores color or position


def _make_window(center: tuple[float, ...], sigmas: tuple[float, ...]) -> NDArray[np.float64]:
    """Return a Gaussian window of height 1 at `center` with `sigmas`, both in (L, a, b, x, y).

    The shape is (2, 21): the center's products, then the log2 volume and the variance terms.
    """
    z = np.array([1, *center])
    window = np.array([z[TERM_ROW] * z[TERM_COLUMN], make_variance_terms(*sigmas)])
    window[1, 0] = np.log2(np.prod(sigmas) * (2 * np.pi) ** 2.5)
    return window


def _make_hue_windows(
    lightness: float, chroma: float, hue_offset: float, lightness_sigma: float, chroma_sigma: float
) -> list[NDArray[np.float64]]:
    """Return eight windows at evenly spaced hues of the given `lightness` and `chroma`.

    `hue_offset` is in eighths of a circle. `lightness_sigma` and `chroma_sigma` are in Lab units.
    """
    hues = chroma * np.exp(2j * np.pi * (np.arange(8) + hue_offset) / 8)
    sigmas = (lightness_sigma, chroma_sigma, chroma_sigma, _WIDE_POSITION_SIGMA, _WIDE_POSITION_SIGMA)
    return [_make_window((lightness, hue.real, hue.imag, 0.5, 0.5), sigmas) for hue in hues]


_POSITION_COUNT = 9
_WINDOWS = as_float32(
    [
        _make_window((50, 0, 0, x, y), (*[_WIDE_COLOR_SIGMA] * 3, 0.06, 0.06))
        for y in (0.2, 0.5, 0.8)
        for x in (0.2, 0.5, 0.8)
    ]
    + [
        _make_window((gray, 0, 3, 0.5, 0.5), (6, 4, 4, _WIDE_POSITION_SIGMA, _WIDE_POSITION_SIGMA))
        for gray in (8, 36, 64, 92)
    ]
    + _make_hue_windows(30, 20, 0, 15, 6)
    + _make_hue_windows(70, 20, 0, 15, 6)
    + _make_hue_windows(55, 70, 0.5, 50, 12)
)
# KL is most sensitive to whether a color is present, so fractions are raised to small powers.
_POWERS = as_float32([0.3] * 20 + [0.1] * 8)
_CHROMA_KNEE = 12  # differences count for less in colors stronger than this


def compute_region_features(mixture: Mixture) -> NDArray[np.float32]:
    """Return the (64,) region features of `mixture`, in the order that `appearance.py` lists."""
    return _compute_window_features(as_float32(mixture.packed), _WINDOWS, _POWERS)


@kernel
def _compute_window_features(
    packed: NDArray[np.float32], windows: NDArray[np.float32], powers: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return (64,) features of the mixture `packed`: its responses to `windows`, then color statistics.

    Position windows give mean colors. Color windows give pixel fractions, raised to `powers`.
    """
    features = np.empty(64, np.float32)
    blurred, coefficients = (
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
    )
    weights = load_lanes(packed, 0)
    store_lanes(blurred, 0, weights)
    for i in range(len(windows)):
        # A Gaussian's overlap with a window is its density at the center, once widened by the window.
        for term in range(1, TERM_COUNT):
            store_lanes(blurred, term, load_lanes(packed, term) + windows[i, 1, term])
        fill_log_density(blurred, coefficients)
        scores = broadcast(windows[i, 1, 0])
        for term in range(TERM_COUNT):
            scores += load_lanes(coefficients, term) * windows[i, 0, term]
        overlaps = exp2(scores - reduce_max(scores))
        if i < _POSITION_COUNT:
            x_offset = (windows[i, 0, 4] - load_lanes(packed, 4)) / load_lanes(blurred, TERM_INDEX[4, 4])
            y_offset = (windows[i, 0, 5] - load_lanes(packed, 5)) / load_lanes(blurred, TERM_INDEX[5, 5])
            for axis in range(1, 4):
                colors = (
                    load_lanes(packed, axis)
                    + load_lanes(packed, TERM_INDEX[axis, 4]) * x_offset
                    + load_lanes(packed, TERM_INDEX[axis, 5]) * y_offset
                )
                color = reduce_sum(overlaps * colors) / reduce_sum(overlaps)
                features[(axis - 1) * _POSITION_COUNT + i] = (
                    color if axis == 1 else np.arcsinh(color / _CHROMA_KNEE)
                )
        else:
            fraction = reduce_sum(overlaps) * 2.0 ** reduce_max(scores)
            features[2 * _POSITION_COUNT + i] = fraction ** powers[i - _POSITION_COUNT]

    covariance = np.empty((4, 4), np.float32)
    for i in range(1, 4):
        for j in range(1, 4):
            offsets = load_lanes(packed, i) - reduce_sum(weights * load_lanes(packed, i))
            covariance[i, j] = reduce_sum(
                weights * (load_lanes(packed, TERM_INDEX[i, j]) + offsets * load_lanes(packed, j))
            )
    for i in range(1, 4):
        j = i % 3 + 1
        features[54 + i] = np.log(covariance[i, i])
        features[57 + i] = reduce_sum(weights * log2(load_lanes(packed, TERM_INDEX[i, i])))
        features[60 + i] = covariance[i, j] / np.sqrt(covariance[i, i] * covariance[j, j])
    return features
