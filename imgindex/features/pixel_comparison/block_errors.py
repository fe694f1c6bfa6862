"""Compare an image with its prediction in 8x8 DCT blocks, net of the quantization that encoded it.

A JPEG encoder moves each coefficient by at most half a quantization step. Any greater error is content
that the prediction lacks.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.features.pixel_comparison.prediction import Box, Resizer, crop_pixels

BLOCK_SIDE = 8
BAND_PIXELS = 1 << 19  # processed at a time, to bound memory
# Rounding pixels to 8 bits adds about 0.5 rms to each coefficient, and up to a gray level to a flat block.
ROUNDING_MARGINS = np.array([8] + [2] * 63, np.float32).reshape(64, 1, 1)
TRELLIS_STEPS = 1.2  # optimizing encoders round toward zero, by up to this many steps
CLIPPING_MARGIN, CLIPPING_STEPS = 12, 0.5  # DCT units and mean steps, for a clipped or cropped block

_DCT = np.cos(np.pi / 8 * np.outer(np.arange(8), np.arange(8) + 0.5)).astype(np.float32) / 2
_DCT[0] /= np.sqrt(2)
LUMA_WEIGHTS, _CB_WEIGHTS, _CR_WEIGHTS = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)
# A straight rule repeats the same few coefficients in many blocks, so their errors are not independent.
_IS_OBLIQUE = (np.indices((8, 8)).min(axis=0) > 0).reshape(64, 1, 1)


@dataclass(frozen=True)
class BlockErrors:
    """One plane's statistics. Each array has one value per block, and DCT units are 1/8 of a gray level."""

    excess: NDArray[np.float32]  # the largest coefficient error beyond quantization, in DCT units
    contrast: NDArray[np.float32]  # the prediction's standard deviation, in gray levels
    mean: NDArray[np.float32]  # the prediction's mean, in gray levels
    mean_error: NDArray[np.float32]  # the image's mean less the prediction's
    # Sums over the block's AC coefficients:
    squared_error: NDArray[np.float32]
    added_energy: NDArray[np.float32]  # the image's energy less the prediction's
    # Sums over the oblique coefficients that the encoder did not round to zero:
    coded_count: NDArray[np.float32]
    coded_error: NDArray[np.float32]  # squared errors, each relative to what quantization alone causes


def compute_block_errors(
    pixels: NDArray[np.uint8], resizer: Resizer, box: Box, quantization: NDArray[np.float32]
) -> list[BlockErrors]:
    """Compare `box` of (H, W, 3 or 4) RGB or RGBa `pixels` with its prediction by `resizer`.

    `quantization` is the (2, 8, 8) luma and chroma steps that encoded `pixels`. Returns the errors of Y, of
    Cb and Cr at half resolution, and of alpha if there is one.
    """
    left, top, right, bottom = box
    band_height = max(BAND_PIXELS // (right - left) // 16, 1) * 16
    boxes = [(left, y, right, min(y + band_height, bottom)) for y in range(top, bottom, band_height)]
    bands = [_compare_bands(crop_pixels(pixels, band), resizer(band), quantization) for band in boxes]
    return [BlockErrors(*np.concatenate(plane, axis=1)) for plane in zip(*bands, strict=True)]


def _compare_bands(
    pixels: NDArray[np.uint8], prediction: NDArray[np.uint8], quantization: NDArray[np.float32]
) -> list[NDArray[np.float32]]:
    """Return each plane's stacked `BlockErrors` for `pixels`, their `prediction` and `quantization`."""
    height, width = pixels.shape[:2]
    padding = (0, -height % 16), (0, -width % 16)
    predicted = np.pad(prediction, (*padding, (0, 0)), "edge").astype(np.float32)
    actual = predicted.copy()
    actual[:height, :width] = pixels
    # Where a sample is 0 or 255, or beyond the edge, the encoder saw values that the image does not show.
    is_clipped = np.logical_or.reduce([pixels[..., channel] + np.uint8(1) < 2 for channel in range(3)])
    is_clipped = np.pad(is_clipped, padding, constant_values=True)
    planes = zip(_split_planes(actual), _split_planes(predicted), strict=True)
    return [
        _compare_planes(*pair, quantization[int(index in (1, 2))], is_clipped)
        for index, pair in enumerate(planes)
    ]


def _split_planes(pixels: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Return the Y, half-resolution Cb and Cr, and any alpha of (H, W, C) `pixels`."""
    rgb = pixels[..., :3]
    half = rgb[::2] + rgb[1::2]
    half = (half[:, ::2] + half[:, 1::2]) / 4
    return [rgb @ LUMA_WEIGHTS, half @ _CB_WEIGHTS, half @ _CR_WEIGHTS, *np.moveaxis(pixels[..., 3:], 2, 0)]


def _transform_blocks(plane: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the (64, block rows, block columns) orthonormal DCT coefficients of `plane`."""
    rows, columns = (length // BLOCK_SIDE for length in plane.shape)
    blocks = plane.reshape(rows, 8, columns, 8).transpose(1, 3, 0, 2).reshape(8, 8, -1)
    return np.asarray(_DCT @ (_DCT @ blocks).reshape(8, -1), np.float32).reshape(64, rows, columns)


def _compare_planes(
    actual: NDArray[np.float32],
    predicted: NDArray[np.float32],
    steps: NDArray[np.float32],
    is_clipped: NDArray[np.generic],
) -> NDArray[np.float32]:
    """Return the stacked `BlockErrors` of the plane `actual` against `predicted`, given (8, 8) `steps`.

    `is_clipped` marks the full-resolution samples that the encoder saw with other values.
    """
    actual, predicted, steps = (
        _transform_blocks(actual),
        _transform_blocks(predicted),
        steps.reshape(64, 1, 1),
    )
    _, rows, columns = actual.shape
    is_clipped = (
        is_clipped.reshape(rows, -1, is_clipped.shape[1]).any(axis=1).reshape(rows, columns, -1).any(2)
    )
    error = actual - predicted
    is_attenuated = error * predicted < 0
    is_attenuated[0] = False
    allowed = np.where(is_attenuated, np.float32(TRELLIS_STEPS) * steps, steps / 2)
    excess = (np.abs(error) - allowed - ROUNDING_MARGINS).max(axis=0)
    excess -= is_clipped * (CLIPPING_MARGIN + CLIPPING_STEPS * steps.mean())
    squares, energy = np.square(error[1:]), np.square(predicted[1:]).sum(axis=0)
    is_coded = (np.abs(actual[1:]) > steps[1:] / 2 + 1) & _IS_OBLIQUE[1:] & ~is_clipped
    return np.array(
        [
            np.maximum(excess, 0),
            np.sqrt(energy) / BLOCK_SIDE,
            predicted[0] / BLOCK_SIDE,
            error[0] / BLOCK_SIDE,
            squares.sum(axis=0),
            np.square(actual[1:]).sum(axis=0) - energy,
            is_coded.sum(axis=0),
            (squares / (steps[1:] ** 2 / 12 + 0.15) * is_coded).sum(axis=0),
        ],
        np.float32,
    )
