"""Texture features: Haar detail and coarse layout, which a color mixture does not capture."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.features.color import CHROMA_OFFSET, LIGHTNESS_SCALE
from imgindex.native.kernels import kernel, subroutine
from imgindex.native.simd import (
    LANE_COUNT,
    as_float32,
    broadcast,
    exp2,
    load_lanes,
    log2,
    maximum,
    reduce_sum,
    store_lanes,
)

_MEAN, _X_DETAIL, _Y_DETAIL, _DIAGONAL = range(4)  # Haar bands, named for the direction in which they change
_CELL_COUNT = 64 * 64  # in a band of the finest level
_PIXEL_COUNT = 32 * 32  # in a band of the next, and in the Lab image
_NOISE_FLOOR = 0.3  # gray levels, added to divisors so that noise in a flat image has no direction

# Gray, red-green and yellow-blue.
_OPPONENTS = as_float32([[0.3, 0.59, 0.11], [1.0, -1.0, 0.0], [0.5, 0.5, -1.0]])
_LAB_SCALES = as_float32(np.diag([1 / LIGHTNESS_SCALE, 1, 1]))
_HUE_ANGLES = np.radians([-120, -80, 0, 40, 70, 100, 130, 180])  # closest where photos have most colors
_HUES = as_float32([np.cos(_HUE_ANGLES), np.sin(_HUE_ANGLES)])
_CENTER = np.exp(-np.square(np.mgrid[:32, :32] - 15.5).sum(axis=0) / (2 * 6**2))
_CENTER_SURROUND = as_float32(_CENTER / _CENTER.sum() - (1 - _CENTER) / (1 - _CENTER).sum())


def compute_texture_features(pixels: NDArray[np.uint8], lab: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return (57,) features of (128, 128, 3) sRGB `pixels` and their (32, 32, 3) `lab` image.

    `appearance.py` lists the features in order.
    """
    pixels, lab = pixels.reshape(128, 128, 3), lab.reshape(32, 32, 3)  # the kernels check no bounds
    fine = _compute_haar_bands(_mix_channels(pixels, _OPPONENTS))
    colors = _mix_channels(lab, _LAB_SCALES)
    colors[1:] -= CHROMA_OFFSET
    return _compute_features(fine, _compute_haar_bands(fine[:1, _MEAN]), colors, _HUES, _CENTER_SURROUND)


@kernel
def _mix_channels(pixels: NDArray[np.uint8], weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (3, S, S) planes: the channels of (S, S, 3) `pixels` multiplied by the (3, 3) `weights`."""
    side = len(pixels)
    planes = np.empty((3, side, side), np.float32)
    channels, values = pixels.reshape(-1), planes.reshape(3, -1)
    for plane in range(3):
        first, second, third = weights[plane, 0], weights[plane, 1], weights[plane, 2]
        for i in range(side * side):
            values[plane, i] = (
                first * channels[3 * i] + second * channels[3 * i + 1] + third * channels[3 * i + 2]
            )
    return planes


@kernel
def _compute_haar_bands(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return one level of the Haar transform of (n, S, S) `planes`, as (n, 4, S / 2, S / 2) bands."""
    side = planes.shape[1] // 2
    bands = np.empty((len(planes), 4, side, side), np.float32)
    quarter = np.float32(0.25)
    for n in range(len(planes)):
        for y in range(side):
            upper, lower = planes[n, 2 * y], planes[n, 2 * y + 1]
            for x in range(side):
                a, b, c, d = upper[2 * x], upper[2 * x + 1], lower[2 * x], lower[2 * x + 1]
                bands[n, _MEAN, y, x] = (a + b + c + d) * quarter
                bands[n, _X_DETAIL, y, x] = (a - b + c - d) * quarter
                bands[n, _Y_DETAIL, y, x] = (a + b - c - d) * quarter
                bands[n, _DIAGONAL, y, x] = (a - b - c + d) * quarter
    return bands


@kernel
def _compute_features(
    fine: NDArray[np.float32],
    coarse: NDArray[np.float32],
    colors: NDArray[np.float32],
    hues: NDArray[np.float32],
    center_surround: NDArray[np.float32],
) -> NDArray[np.float32]:
    """Return the (57,) features from the Haar bands `fine` (3, 4, 64, 64) and `coarse` (1, 4, 32, 32).

    `colors` is (3, 32, 32) Lab, `hues` (2, 8) unit vectors, and `center_surround` (32, 32) weights.
    """
    features = np.zeros(57, np.float32)
    _fill_strength_features(fine[0], features[:13])
    _fill_direction_features(fine[0, _X_DETAIL], fine[0, _Y_DETAIL], features[13:20])
    _fill_color_detail_features(fine, features[20:25])
    _fill_textured_area_features(coarse[0], colors, hues, features[25:46])
    _fill_layout_features(colors, center_surround, features[46:])
    return features


@subroutine
def _compute_abs(lanes: Any) -> Any:
    """Return the absolute value of each of `lanes`."""
    return maximum(lanes, 0 - lanes)


@subroutine
def _compute_bin_weight(offset: Any) -> Any:
    """Return a value's linear interpolation weight in a histogram bin that is `offset` bins away."""
    return maximum(1 - _compute_abs(offset), 0)


@subroutine
def _get_zone_index(vector_index: int) -> int:
    """Return the zone, 0 to 7, of `vector_index` in a 32x32 plane: four rows, each as sides and center."""
    return 2 * (vector_index // 32) + (0 < vector_index % 4 < 3)


@subroutine
def _fill_strength_features(bands: NDArray[np.float32], features: NDArray[np.float32]) -> None:
    """Write 13 `features`: the detail strength in (4, 64, 64) `bands`, and its distribution among them."""
    vector_count = _CELL_COUNT // LANE_COUNT
    bins = np.zeros((6, LANE_COUNT), np.float32)
    oblique = diagonal = octaves = broadcast(0)
    mean = 0.0
    for row in range(4):
        vertical = strength = broadcast(0)
        for i in range(row * vector_count // 4, (row + 1) * vector_count // 4):
            h, v = (
                _compute_abs(load_lanes(bands, _X_DETAIL * vector_count + i)),
                _compute_abs(load_lanes(bands, _Y_DETAIL * vector_count + i)),
            )
            d = _compute_abs(load_lanes(bands, _DIAGONAL * vector_count + i))
            vertical += h - v
            strength += h + v + d
            oblique += h + v - maximum(h, v)
            diagonal += d
            octave = log2(h + v + d + 1)
            octaves += octave
            for j in range(6):
                store_lanes(bins, j, load_lanes(bins, j) + _compute_bin_weight(maximum(0 - octave, -5) + j))
        features[6 + row] = reduce_sum(vertical) / (reduce_sum(strength) + _NOISE_FLOOR * _CELL_COUNT / 2)
        mean += reduce_sum(strength) / _CELL_COUNT
    for j in range(6):
        features[j] = np.sqrt(reduce_sum(load_lanes(bins, j)) / _CELL_COUNT)
    features[10] = reduce_sum(oblique) / _CELL_COUNT / (mean + _NOISE_FLOOR)
    features[11] = reduce_sum(diagonal) / _CELL_COUNT / (mean + _NOISE_FLOOR)
    features[12] = np.log2(mean + 1) - reduce_sum(octaves) / _CELL_COUNT


@subroutine
def _fill_direction_features(
    x_detail: NDArray[np.float32], y_detail: NDArray[np.float32], features: NDArray[np.float32]
) -> None:
    """Write 7 zero-initialized `features` from the (64, 64) bands `x_detail` and `y_detail`.

    Three are the edge coherence of 8x8 blocks (by structure tensor), and four are edge continuity.
    """
    for block in range(64):
        hh = vv = hv = broadcast(0)
        for y in range(8):
            i = (block // 8 * 8 + y) * 8 + block % 8
            hh += load_lanes(x_detail, i) * load_lanes(x_detail, i)
            vv += load_lanes(y_detail, i) * load_lanes(y_detail, i)
            hv += load_lanes(x_detail, i) * load_lanes(y_detail, i)
        power = reduce_sum(hh + vv) + 2 * 64
        features[0 if reduce_sum(hh - vv) > 0 else 1] += (reduce_sum(hh - vv) / power) ** 2
        features[2] += (2 * reduce_sum(hv) / power) ** 2
    for j in range(3):
        features[j] = np.sqrt(features[j] / 64)

    for j in range(4):  # each band against itself one cell along its edges, then one cell across them
        band = x_detail if j % 2 else y_detail
        shifted = band.reshape(-1)[64 if 0 < j < 3 else 1 :]
        sum_magnitude = difference_magnitude = broadcast(0)
        for i in range(len(shifted) // LANE_COUNT):
            sum_magnitude += _compute_abs(load_lanes(band, i) + load_lanes(shifted, i))
            difference_magnitude += _compute_abs(load_lanes(band, i) - load_lanes(shifted, i))
        features[3 + j] = reduce_sum(sum_magnitude - difference_magnitude) / (
            reduce_sum(sum_magnitude + difference_magnitude) + 2 * _NOISE_FLOOR * _CELL_COUNT
        )


@subroutine
def _fill_color_detail_features(bands: NDArray[np.float32], features: NDArray[np.float32]) -> None:
    """Write 5 `features` of (3, 4, 64, 64) `bands`: detail correlations, and chroma-to-lightness ratios."""
    vector_count, noise = _CELL_COUNT // LANE_COUNT, _NOISE_FLOOR * _CELL_COUNT
    lightness = 0.0
    for plane in range(3):
        x_energy = y_energy = cross_energy = strength = broadcast(0)
        for i in range(_X_DETAIL * vector_count, (_Y_DETAIL + 1) * vector_count):
            x, y = (
                load_lanes(bands, 4 * vector_count * plane + i),
                load_lanes(bands, 4 * vector_count * ((plane + 1) % 3) + i),
            )
            x_energy += x * x
            y_energy += y * y
            cross_energy += x * y
            strength += _compute_abs(x)
        features[plane] = reduce_sum(cross_energy) / np.sqrt(
            (reduce_sum(x_energy) + noise) * (reduce_sum(y_energy) + noise)
        )
        if plane == 0:
            lightness = reduce_sum(strength) + noise
        else:
            features[2 + plane] = np.log((reduce_sum(strength) + noise) / lightness)


@subroutine
def _fill_textured_area_features(
    bands: NDArray[np.float32],
    colors: NDArray[np.float32],
    hues: NDArray[np.float32],
    features: NDArray[np.float32],
) -> None:
    """Write 21 zero-initialized `features`: hue, lightness and position histograms of textured areas.

    Those are usually the subject, not the background. `bands` is (4, 32, 32) Haar bands, `colors` (3, 32, 32)
    Lab, and `hues` the (2, 8) unit vectors of the hue bins.
    """
    vector_count = _PIXEL_COUNT // LANE_COUNT
    texture_weights = np.empty(_PIXEL_COUNT, np.float32)  # from 0 where smooth to 1 where detailed
    for i in range(vector_count):
        strength = broadcast(0)
        for band in range(_X_DETAIL, _DIAGONAL + 1):
            strength += _compute_abs(load_lanes(bands, band * vector_count + i))
        store_lanes(texture_weights, i, strength * strength / (strength * strength + 10**2))
        for j in range(5):
            features[8 + j] += reduce_sum(
                load_lanes(texture_weights, i) * _compute_bin_weight((load_lanes(colors, i) - 5) / 22.5 - j)
            )
        features[13 + _get_zone_index(i)] += reduce_sum(load_lanes(texture_weights, i)) / (_PIXEL_COUNT / 8)
    a, b = colors[1].reshape(-1), colors[2].reshape(-1)
    by_hue = broadcast(0)
    for i in range(_PIXEL_COUNT):
        chroma = np.sqrt(a[i] * a[i] + b[i] * b[i]) + np.float32(1e-3)
        hue_weights = exp2(14 * ((load_lanes(hues, 0) * a[i] + load_lanes(hues, 1) * b[i]) / chroma - 1))
        by_hue += hue_weights * (texture_weights[i] * min(chroma / 15, 1.0) / reduce_sum(hue_weights))
    store_lanes(features, 0, by_hue)
    for j in range(13):
        features[j] = np.sqrt(features[j] / _PIXEL_COUNT)


@subroutine
def _fill_layout_features(
    colors: NDArray[np.float32], center_surround: NDArray[np.float32], features: NDArray[np.float32]
) -> None:
    """Write 11 zero-initialized `features` of the (3, 32, 32) Lab planes `colors`.

    Eight are each zone's lightness minus the mean, and three are contrasts weighted by `center_surround`.
    """
    vector_count = _PIXEL_COUNT // LANE_COUNT
    mean = 0.0
    for i in range(vector_count):
        features[_get_zone_index(i)] += reduce_sum(load_lanes(colors, i)) / (_PIXEL_COUNT / 8)
        mean += reduce_sum(load_lanes(colors, i)) / _PIXEL_COUNT
    for j in range(8):
        features[j] -= mean
    for axis in range(3):
        contrast = broadcast(0)
        for i in range(vector_count):
            contrast += load_lanes(colors, axis * vector_count + i) * load_lanes(center_surround, i)
        features[8 + axis] = np.arcsinh(reduce_sum(contrast) / (12 if axis else 25))
