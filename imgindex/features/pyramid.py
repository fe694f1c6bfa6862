"""The Haar pyramid: an image's scaling coefficients at every resolution down to one pixel."""

import numpy as np
from numpy.typing import NDArray

from imgindex.native.kernels import kernel


@kernel
def downsample_image(image: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Return the rounded block means of the contiguous (S, S, 3) `image`, as (`side`, `side`, 3).

    S and `side` must be powers of two.
    """
    block_side = image.shape[0] // side
    pixel_rows = image.reshape(image.shape[0], -1)
    scale = 1 / (block_side * block_side)
    result = np.empty((side, side, 3), np.uint8)
    sums = np.empty(pixel_rows.shape[1], np.uint32)
    for y in range(side):
        for i in range(len(sums)):
            sums[i] = 0
        for row in range(y * block_side, (y + 1) * block_side):
            for i in range(len(sums)):
                sums[i] += pixel_rows[row, i]
        for x in range(side):
            for channel in range(3):
                total = 0
                for i in range(block_side):
                    total += sums[np.uint32(3 * (x * block_side + i) + channel)]
                result[y, x, channel] = total * scale + 0.5
    return result


def build_pyramid(finest: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], ...]:
    """Return every pyramid level of the (S, S, 3) image `finest`, from 1x1 to `finest` itself.

    Each level is computed from `finest` and rounded once, so it is within 0.5 of the exact mean.
    """
    return (*(downsample_image(finest, 1 << level) for level in range(len(finest).bit_length() - 1)), finest)
