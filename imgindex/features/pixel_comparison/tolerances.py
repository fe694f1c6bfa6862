"""Decide whether block errors are only resampling and encoding noise.

The limits lie between the true derivatives and the near misses of the tuning set in docs/duplicates.md.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.features.pixel_comparison.block_errors import BlockErrors

MIN_CONTRAST = 2.0  # standard deviation in gray levels; a flatter image could come from many sources
MAX_TONE_SHIFT = 1.3  # gray levels; resizers that truncate shift an image by up to about 1
# A block's error is divided by FLOOR + contrast ** EXPONENT. An exponent of 1 would hide a changed digit.
CONTRAST_FLOOR, CONTRAST_EXPONENT = 6.0, 0.75
TYPICAL_QUANTILE = 0.85  # of the blocks, weighted by contrast
PEAK_PER_TYPICAL, MAX_PEAK_INCREASE = 3.0, 0.7  # how a noisy fit raises the limit on the worst block


class Tolerance(NamedTuple):
    """Limits on the excess error of a block, relative to the contrast around it."""

    typical: float
    peak: float


EXACT = Tolerance(0.03, 0.6)  # the same size, where the encoder's steps explain every error
ENLARGED = Tolerance(0.1, 0.6)
INEXACT = Tolerance(1.0, 1.3)  # after an unknown filter or codec; a changed 8-pixel digit peaks at 1.5
CHROMA = Tolerance(1.5, 2.4)  # subsampling filters differ between encoders and decoders


def measure_errors(plane: BlockErrors) -> tuple[float, float]:
    """Return the typical and the peak error of `plane`, in the units of `Tolerance`."""
    contrast = _dilate_blocks(plane.contrast) ** CONTRAST_EXPONENT
    relative = plane.excess / (contrast + CONTRAST_FLOOR)
    typical = np.quantile(relative, TYPICAL_QUANTILE, weights=contrast + 0.01, method="inverted_cdf")
    return float(typical), float(relative.max())


def find_difference(planes: list[BlockErrors], luma_tolerance: Tolerance) -> str | None:
    """Describe how `planes` (Y, Cb, Cr and any alpha) exceed `luma_tolerance` or the other limits, if so."""
    if max(math.hypot(plane.mean.std(), plane.contrast.mean()) for plane in planes) < MIN_CONTRAST:
        return "is too flat to verify"
    for plane, tolerance in zip(planes, [luma_tolerance, CHROMA, CHROMA, INEXACT], strict=False):
        centered = plane.mean - plane.mean.mean()
        gain_shift = (plane.mean_error * centered).mean() / (centered.std() + 1)
        if max(abs(plane.mean_error.mean()), abs(gain_shift)) > MAX_TONE_SHIFT:
            return "has other tones" if plane is planes[0] else "has other colors"
        typical, peak = measure_errors(plane)
        if typical > tolerance.typical:
            return "has other fine detail"
        if peak > tolerance.peak + min(PEAK_PER_TYPICAL * typical, MAX_PEAK_INCREASE):
            return "differs in a small area"
    return None


def _dilate_blocks(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the 3x3 maximum of `values`, since resampling spreads an edge into nearby blocks."""
    padded = np.pad(values, 1, "edge")
    rows = np.maximum.reduce([padded[:-2], padded[1:-1], padded[2:]])
    return np.maximum.reduce([rows[:, :-2], rows[:, 1:-1], rows[:, 2:]])
