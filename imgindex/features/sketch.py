"""The sketch: 64 bytes whose L1 distance predicts that of the finest pyramid level.

It holds the means of a few cells of each channel, then the pixels' mean deviation within the cells. Detail is
rarely aligned between two images, so that deviation adds to an image's distance from any query.
"""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.record import SKETCH_BYTES, SKETCH_WEIGHT
from imgindex.native.kernels import kernel

# Each channel's cell grid, as (rows, columns). In Lab, lightness holds most of the variation.
_LAB_GRIDS = np.array([[6, 6], [4, 3], [3, 5]])
_UNIFORM_GRIDS = np.array([[5, 4], [4, 5], [4, 5]])

# Fractions of the pixels' mean deviation, chosen for the shortest lists that hold the ten nearest photos.
_DEVIATION_WEIGHT, _BOUND_WIDTH = 0.08, 0.8
# Part of every distance, so that proportional margins cover the rounding error of low-contrast images.
_DISTANCE_OFFSET = 32


def compute_sketch(finest: NDArray[np.uint8], space: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the (64,) sketch of the pyramid level `finest` in color `space`, and its (2, 64) bounds.

    The bounds are a low and a high sketch, between which a query compares as its pixels would.
    """
    sketches = _compute_sketch_and_bounds(finest, _LAB_GRIDS if space == "lab" else _UNIFORM_GRIDS)
    return sketches[0], sketches[1:]


@kernel
def _compute_sketch_and_bounds(finest: NDArray[np.uint8], grids: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return (3, 64): the sketch of (S, S, 3) `finest`, its lower bound and its upper bound.

    `grids` is (3, 2): the rows and columns of cells in each channel.
    """
    side = len(finest)
    scale = SKETCH_WEIGHT / side**2
    sketches = np.zeros((3, SKETCH_BYTES), np.uint8)
    cell, total_deviation = 0, 0.0
    for channel in range(3):
        row_count, column_count = grids[channel, 0], grids[channel, 1]
        for grid_index in range(row_count * column_count):
            top, bottom = (
                grid_index // column_count * side // row_count,
                (grid_index // column_count + 1) * side // row_count,
            )
            left, right = (
                grid_index % column_count * side // column_count,
                (grid_index % column_count + 1) * side // column_count,
            )
            total, deviation, area = 0, 0, (bottom - top) * (right - left)
            for y in range(top, bottom):
                for x in range(left, right):
                    total += finest[y, x, channel]
            for y in range(top, bottom):
                for x in range(left, right):
                    deviation += abs(area * finest[y, x, channel] - total)
            mean, mean_deviation = scale * (total - 128 * area) + 128.5, scale * deviation / area
            for version, shift in enumerate((0.0, -_BOUND_WIDTH, _BOUND_WIDTH)):
                sketches[version, cell] = min(max(mean + shift * mean_deviation, 0), 255)
            cell, total_deviation = cell + 1, total_deviation + mean_deviation
    sketches[0, -1] = min(_DISTANCE_OFFSET + _DEVIATION_WEIGHT * total_deviation + 0.5, 255)
    return sketches
