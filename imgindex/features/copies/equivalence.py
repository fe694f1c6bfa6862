"""Decides whether two images are near-duplicates. Users delete files based on the result."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.detail_image import DetailImage, estimate_blur_sigma
from imgindex.features.copies.luma import Plane, blur_plane
from imgindex.features.copies.records import BLOCKS_PER_SIDE, LUMA_BLOCK_SIDE, LUMA_SIDE
from imgindex.features.copies.residual import (
    FULL_MASK,
    compute_gradient,
    compute_local_contrast,
    compute_local_residual,
    compute_rms,
    fit_least_squares,
    has_axis_aligned_edges,
    is_graphic,
    is_icon_pair,
)
from imgindex.native.kernels import kernel

# Each limit is (value for a large image, increment at 64 pixels a side), set just above the effect of JPEG
# quality 30.
MAX_LOCAL_COLOR_ERROR = (7.0, 9.0)  # in Cb or Cr
MAX_COLOR_CAST = (2.1, 0.5)
MAX_SATURATION_CHANGE = (1.2, 1.0)
MAX_PHOTO_TONE_CHANGE = (1.5, 1.0)  # in gray levels, by a change of brightness or of contrast
MAX_GRAPHIC_TONE_CHANGE = (3.5, 1.0)  # the ringing around text is clipped at white, which darkens a page
MAX_FLAT_COLOR_CHANGE = (1.2, 0.0)  # flat images differ only in color
MAX_SHIFT_OR_BLUR = (0.1, 0.05)  # the error that a shift or blur explains, relative to the local contrast
MAX_NOISE = (0.16, 0.04)  # the median local residual; different pages start at 0.2

# Limits on the peak local residual, which rise with the median. TEXT_PEAK_LIMIT accepts about 99.5% of
# resized screenshots, and 0.1% of those with a different line.
PEAK_PER_NOISE = 3.0
TEXT_PEAK_LIMIT = 0.09
GRAPHIC_PEAK_LIMIT = 0.15
PHOTO_PEAK_LIMIT = 0.2
QUANTIZATION_ALLOWANCE = 1.15  # in quantization steps; any change may round a sample to the next step

# If this fraction of the textured samples is equal, a change of this many gray levels is not noise.
MIN_UNCHANGED_FRACTION = 0.95
MIN_RETOUCH_LEVELS = 2

DIFFERENT_CONTENT = math.inf

_ONES = np.ones((LUMA_SIDE, LUMA_SIDE), np.float32)
_SAMPLE_WEIGHTS = np.pad(_ONES[2:, 2:], 1, constant_values=0.5)  # resampling filters differ most at the edges


def compute_near_duplicate_error(a: DetailImage, b: DetailImage, max_error: float = 1.0) -> float:
    """Return the largest error of `a` against `b`, relative to its limit; below 1 is a near-duplicate.

    Stops at the first ratio of `max_error` or more. Returns `DIFFERENT_CONTENT` for pages or screenshots
    with local differences, which no edit explains.
    """
    max_ratio = 0.0
    for ratio in _iter_error_ratios(a, b):
        if ratio >= max_error:
            return ratio
        max_ratio = max(max_ratio, ratio)
    return max_ratio


@kernel
def compute_aspect_ratio_error(width: float, height: float, other_width: float, other_height: float) -> float:
    """Return the aspect ratio difference of `width` x `height` and `other_width` x `other_height`.

    A value up to 1 is explained by rounding to whole pixels.
    """
    rounding_error = 0.004 + 1.5 / min(width, height, other_width, other_height)
    return abs(math.log(width * other_height / (height * other_width))) / rounding_error


def _iter_error_ratios(a: DetailImage, b: DetailImage) -> Iterator[float]:
    """Yield each error between `a` and `b` divided by its limit, cheapest to compute first."""
    original_side = math.inf if is_icon_pair(a, b) else min(a.equivalent_side, b.equivalent_side)

    def divide_by_limit(amount: float, limit: tuple[float, float]) -> float:
        """Return the magnitude of `amount` over `limit`, a (base, increment) pair scaled by image size."""
        return abs(float(amount)) / (limit[0] + limit[1] * LUMA_SIDE / original_side)

    yield compute_aspect_ratio_error(float(a.width), float(a.height), float(b.width), float(b.height))

    chroma_difference, chroma_sum = a.chroma - b.chroma, a.chroma + b.chroma
    yield divide_by_limit(np.abs(chroma_difference).max(), MAX_LOCAL_COLOR_ERROR)
    color_cast = np.abs(chroma_difference.sum(axis=(1, 2))).max() / chroma_difference[0].size
    yield divide_by_limit(color_cast, MAX_COLOR_CAST)
    yield divide_by_limit(
        np.vdot(chroma_difference, chroma_sum) / chroma_difference.size / (compute_rms(chroma_sum) + 0.1),
        MAX_SATURATION_CHANGE,
    )

    # A cheap lower bound on the tone change below, which rejects most frames of a time-lapse.
    yield divide_by_limit(0.8 * float(a.luma.sum() - b.luma.sum()) / a.luma.size, MAX_GRAPHIC_TONE_CHANGE)

    block_extremes = np.array([_compute_block_extremes(a.luma), _compute_block_extremes(b.luma)])
    quantization_steps = (
        ((block_extremes[:, 1] - block_extremes[:, 0]).max(axis=0) / 15)
        .repeat(LUMA_BLOCK_SIDE, 0)
        .repeat(LUMA_BLOCK_SIDE, 1)
    )
    if _is_retouched(np.abs(a.luma - b.luma), quantization_steps, block_extremes):
        gradient = compute_gradient(a.luma + b.luma) * 0.5
        yield (
            DIFFERENT_CONTENT if is_graphic(gradient, FULL_MASK) and has_axis_aligned_edges(gradient) else 1.0
        )

    sigma_x, sigma_y = (
        estimate_blur_sigma(min(a.width, b.width)),
        estimate_blur_sigma(min(a.height, b.height)),
    )
    first, second = equalize_blur(a, sigma_x, sigma_y), equalize_blur(b, sigma_x, sigma_y)
    change, mean = first - second, (first + second) * 0.5
    gradient, centered = compute_gradient(mean), mean - mean.sum() / mean.size
    terms = np.array(
        [_ONES, centered, *gradient, mean - blur_plane(mean, 1.0, 0.0), mean - blur_plane(mean, 0.0, 1.0)]
    )
    (offset, gain, *_), residual = fit_least_squares(terms, change, _ONES)
    are_graphics, luma_deviation = is_graphic(gradient, FULL_MASK), compute_rms(centered)
    if luma_deviation < 1:
        yield divide_by_limit(max(abs(offset), color_cast), MAX_FLAT_COLOR_CHANGE)
    yield divide_by_limit(
        max(abs(offset), abs(gain) * luma_deviation),
        MAX_GRAPHIC_TONE_CHANGE if are_graphics else MAX_PHOTO_TONE_CHANGE,
    )

    window_sigma = max(1.0, sigma_x / 0.6, sigma_y / 0.6)
    local_contrast = compute_local_contrast(gradient, window_sigma, original_side)
    yield divide_by_limit(
        compute_rms(change - residual - offset - gain * centered) / compute_rms(local_contrast),
        MAX_SHIFT_OR_BLUR,
    )
    local_residual, noise = compute_local_residual(
        residual * _SAMPLE_WEIGHTS, local_contrast, FULL_MASK, window_sigma
    )
    yield divide_by_limit(noise, MAX_NOISE)
    quantization_variance = blur_plane(
        (QUANTIZATION_ALLOWANCE * quantization_steps) ** 2, window_sigma, window_sigma
    )
    peak = math.sqrt(max((local_residual**2 - quantization_variance / local_contrast**2).max(), 0))
    is_text = are_graphics and has_axis_aligned_edges(gradient)
    peak /= (
        TEXT_PEAK_LIMIT if is_text else GRAPHIC_PEAK_LIMIT if are_graphics else PHOTO_PEAK_LIMIT
    ) + PEAK_PER_NOISE * noise
    yield DIFFERENT_CONTENT if peak >= 1 and is_text else peak


def _compute_block_extremes(luma: Plane) -> NDArray[np.float32]:
    """Return (2, 16, 16): the minimum and maximum of each block of `luma`, which are stored exactly."""
    blocks = (
        luma.reshape(BLOCKS_PER_SIDE, LUMA_BLOCK_SIDE, BLOCKS_PER_SIDE, LUMA_BLOCK_SIDE)
        .transpose(1, 3, 0, 2)
        .reshape(-1, BLOCKS_PER_SIDE, BLOCKS_PER_SIDE)
    )
    return np.array([blocks.min(axis=0), blocks.max(axis=0)])


def _is_retouched(
    absolute_difference: Plane, quantization_steps: Plane, block_extremes: NDArray[np.float32]
) -> bool:
    """Return whether two lumas are equal almost everywhere but differ locally, as by one digit.

    Lossy encoding would alter the whole image. `absolute_difference` and `quantization_steps` are per sample,
    and `block_extremes` is (2, 2, 16, 16), for both images.
    """
    is_textured = quantization_steps > 0.5
    if np.count_nonzero(
        is_textured & (absolute_difference == 0)
    ) <= MIN_UNCHANGED_FRACTION * np.count_nonzero(is_textured):
        return False
    return bool(
        np.abs(block_extremes[0] - block_extremes[1]).max() >= MIN_RETOUCH_LEVELS
        or (absolute_difference - quantization_steps).max() >= MIN_RETOUCH_LEVELS
    )


def equalize_blur(detail_image: DetailImage, sigma_x: float, sigma_y: float) -> Plane:
    """Return the luma of `detail_image`, blurred to a total of slightly over `sigma_x` and `sigma_y`.

    The excess hides differences between resampling filters.
    """
    return blur_plane(
        detail_image.luma,
        math.sqrt(1.2 * sigma_x**2 + 0.05 - estimate_blur_sigma(detail_image.width) ** 2),
        math.sqrt(1.2 * sigma_y**2 + 0.05 - estimate_blur_sigma(detail_image.height) ** 2),
    )
