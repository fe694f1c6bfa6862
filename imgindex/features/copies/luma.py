"""Packing, blurring and resampling of planes: (64, 64) float32 arrays, from 0 to 255 for luma.

Positions are measured from the plane's center, so that a rotation or mirror is a matrix.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.records import BLOCKS_PER_SIDE, CHROMA_SIDE, LUMA_BLOCK_SIDE, LUMA_SIDE
from imgindex.native.kernels import kernel, subroutine

Plane = NDArray[np.float32]
PlaneStack = NDArray[np.float32]  # (n, 64, 64)

LUMA_CENTER = (LUMA_SIDE - 1) / 2
INTRINSIC_BLUR_SIGMA = 0.55  # the standard deviation, in samples, of the filters that made a plane
MAX_CELL_WIDTH = 2.0  # aspect ratios are clamped to 4:1, or one axis would have no detail left

# The eight rotations and mirrors. Bit 2 of the index swaps x and y, then bit 0 negates x and bit 1 negates y.
ORIENTATIONS = np.array(
    [np.diag([1 - 2 * (t & 1), 1 - (t & 2)])[:, :: -1 if t & 4 else 1] for t in range(8)], np.float64
)


def orient_planes(planes: NDArray[Any], orientation: NDArray[np.float64]) -> NDArray[Any]:
    """Return a copy of `planes` with the last two axes transformed by `orientation`, from `ORIENTATIONS`."""
    step_x, step_y = orientation.sum(axis=1).astype(int).tolist()
    return (planes if orientation[0, 0] else planes.swapaxes(-1, -2))[..., ::step_y, ::step_x].copy()


def compute_cell_widths(records: np.ndarray) -> NDArray[np.float64]:
    """Return the width of a luma sample in the original's proportions, for each of `records`.

    They are "detail" or "source" records. A sample's height is the reciprocal.
    """
    return np.minimum(
        np.maximum(np.sqrt(records["width"] / records["height"]), 1 / MAX_CELL_WIDTH), MAX_CELL_WIDTH
    )


@kernel
def pack_detail(rgb: NDArray[np.uint8], luma: NDArray[np.uint8], chroma: NDArray[np.uint8]) -> None:
    """Fill a zeroed record's `luma` and `chroma` fields from `rgb`, a (128, 128, 3) sRGB array.

    JPEG's Y, Cb and Cr are linear in the sRGB codes, so unlike Lab they commute with resizing.
    """
    full_luma = np.empty((2 * LUMA_SIDE + 2, 2 * LUMA_SIDE + 2), np.int32)  # padded by repeating the edges
    chroma_sums = np.zeros((2, CHROMA_SIDE, CHROMA_SIDE), np.int32)
    chroma_stride = 2 * LUMA_SIDE // CHROMA_SIDE
    for y in range(2 * LUMA_SIDE + 2):
        source_y = min(max(y - 1, 0), 2 * LUMA_SIDE - 1)
        for chroma_x in range(CHROMA_SIDE):
            blue_sum = red_sum = 0
            for i in range(chroma_stride):
                source_x = np.uint64(chroma_x * chroma_stride + i)
                red, blue = rgb[source_y, source_x, 0], rgb[source_y, source_x, 2]
                value = 299 * red + 587 * rgb[source_y, source_x, 1] + 114 * blue
                full_luma[y, source_x + np.uint64(1)] = value
                blue_sum += 1000 * blue - value
                red_sum += 1000 * red - value
            if y == source_y + 1:
                chroma_sums[0, source_y // chroma_stride, chroma_x] += blue_sum
                chroma_sums[1, source_y // chroma_stride, chroma_x] += red_sum
        full_luma[y, 0], full_luma[y, -1] = full_luma[y, 1], full_luma[y, -2]
    for y in range(CHROMA_SIDE):
        for x in range(CHROMA_SIDE):
            chroma[0, y, x] = min(
                chroma_sums[0, y, x] / (1772 * chroma_stride * chroma_stride) + 128.5, 255.0
            )
            chroma[1, y, x] = min(
                chroma_sums[1, y, x] / (1402 * chroma_stride * chroma_stride) + 128.5, 255.0
            )

    # Halving with 1 3 3 1, not 1 1, keeps lines of text from aliasing differently in each crop.
    for y in range(LUMA_SIDE):
        for column in range(2 * LUMA_SIDE + 2):
            inner = full_luma[2 * y + 1, column] + full_luma[2 * y + 2, column]
            full_luma[y, column] = full_luma[2 * y, column] + 3 * inner + full_luma[2 * y + 3, column]
        for x in range(LUMA_SIDE):
            inner = full_luma[y, 2 * x + 1] + full_luma[y, 2 * x + 2]
            full_luma[y, x] = (full_luma[y, 2 * x] + 3 * inner + full_luma[y, 2 * x + 3] + 32000) // 64000
    for y in range(BLOCKS_PER_SIDE):
        for x in range(BLOCKS_PER_SIDE):
            low, high = 255, 0
            for i in range(LUMA_BLOCK_SIDE * LUMA_BLOCK_SIDE):
                value = full_luma[LUMA_BLOCK_SIDE * y + (i >> 2), LUMA_BLOCK_SIDE * x + (i & 3)]
                low, high = min(low, value), max(high, value)
            luma[y, x, 0], luma[y, x, 1] = low, high
            scale = 15 / max(high - low, 1)
            for i in range(LUMA_BLOCK_SIDE * LUMA_BLOCK_SIDE):
                step = int(
                    (full_luma[LUMA_BLOCK_SIDE * y + (i >> 2), LUMA_BLOCK_SIDE * x + (i & 3)] - low) * scale
                    + 0.499
                )
                luma[y, x, 2 + (i >> 1)] |= step << 4 * (i & 1)


@kernel
def unpack_luma(luma: NDArray[np.uint8]) -> Plane:
    """Decode a record's packed (16, 16, 10) `luma` field to a (64, 64) plane."""
    plane = np.empty((LUMA_SIDE, LUMA_SIDE), np.float32)
    for y in range(BLOCKS_PER_SIDE):
        for x in range(BLOCKS_PER_SIDE):
            low = np.float32(luma[y, x, 0])
            step = (np.float32(luma[y, x, 1]) - low) * np.float32(1 / 15)
            for i in range(LUMA_BLOCK_SIDE * LUMA_BLOCK_SIDE):
                quantized = luma[y, x, 2 + (i >> 1)] >> 4 * (i & 1) & 15
                plane[LUMA_BLOCK_SIDE * y + (i >> 2), LUMA_BLOCK_SIDE * x + (i & 3)] = (
                    low + step * np.float32(quantized)
                )
    return plane


@kernel
def blur_plane(plane: Plane, sigma_x: float, sigma_y: float) -> Plane:
    """Return `plane` under a Gaussian blur of `sigma_x` and `sigma_y` samples, repeating the edges."""
    for sigma in (sigma_y, sigma_x):
        radius = int(3 * sigma + 0.7)
        total_weight = 0.0
        for tap in range(-radius, radius + 1):
            total_weight += math.exp(-tap * tap / (2 * sigma * sigma + 1e-9))
        sums = np.zeros((LUMA_SIDE, LUMA_SIDE), np.float32)
        for tap in range(-radius, radius + 1):
            weight = np.float32(math.exp(-tap * tap / (2 * sigma * sigma + 1e-9)) / total_weight)
            for y in range(LUMA_SIDE):
                source_y = np.uint64(min(max(y + tap, 0), LUMA_SIDE - 1))
                for x in range(LUMA_SIDE):
                    sums[y, x] += weight * plane[source_y, x]
        plane = np.empty((LUMA_SIDE, LUMA_SIDE), np.float32)  # transposed, so that both passes run along rows
        for y in range(LUMA_SIDE):
            for x in range(LUMA_SIDE):
                plane[x, y] = sums[y, x]  # over twice as fast as writing along rows
    return plane


@subroutine
def sample_bilinear(plane: Plane, x: float, y: float) -> tuple[float, float, float]:
    """Return the bilinear (value, x gradient, y gradient) of `plane` at (`x`, `y`), clamped to its edges."""
    x, y = (
        min(max(x + LUMA_CENTER, 0.0), LUMA_SIDE - 1.001),
        min(max(y + LUMA_CENTER, 0.0), LUMA_SIDE - 1.001),
    )
    left, top = np.uint32(x), np.uint32(y)
    right, bottom = left + np.uint32(1), top + np.uint32(1)
    x, y = x - left, y - top
    upper_gradient, lower_gradient = (
        plane[top, right] - plane[top, left],
        plane[bottom, right] - plane[bottom, left],
    )
    upper, lower = plane[top, left] + x * upper_gradient, plane[bottom, left] + x * lower_gradient
    return upper + y * (lower - upper), upper_gradient + y * (lower_gradient - upper_gradient), lower - upper


@subroutine
def transform_point(transform: NDArray[np.float64], x: float, y: float) -> tuple[float, float]:
    """Return the point (`x`, `y`) mapped by the (3, 3) homography `transform`."""
    scale = 1 / max(transform[2, 0] * x + transform[2, 1] * y + transform[2, 2], 1e-6)
    return (
        (transform[0, 0] * x + transform[0, 1] * y + transform[0, 2]) * scale,
        (transform[1, 0] * x + transform[1, 1] * y + transform[1, 2]) * scale,
    )


@kernel
def warp_plane(plane: Plane, transform: NDArray[np.float64]) -> Plane:
    """Return `plane` sampled at the positions to which the (3, 3) `transform` maps the grid."""
    result = np.empty((LUMA_SIDE, LUMA_SIDE), np.float32)
    for row in range(LUMA_SIDE):
        for column in range(LUMA_SIDE):
            x, y = transform_point(transform, column - LUMA_CENTER, row - LUMA_CENTER)
            result[row, column] = sample_bilinear(plane, x, y)[0]
    return result
