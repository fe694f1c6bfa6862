"""Predict a derivative's pixels from its source, by rotating and resizing the source."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling, Transpose

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels of the target
Resizer = Callable[[Box], NDArray[np.uint8]]  # returns that part of the resized source, as (H, W, C)

ROTATIONS = (None, Transpose.ROTATE_90, Transpose.ROTATE_180, Transpose.ROTATE_270)
MIRRORS = (Transpose.FLIP_LEFT_RIGHT, Transpose.FLIP_TOP_BOTTOM, Transpose.TRANSPOSE, Transpose.TRANSVERSE)
ALIGNMENT_SIDE = 64  # pixels at which orientations are compared
TILE_SIDE = 384  # pixels in which a filter is fitted; a multiple of JPEG's 16-pixel grid
INTERMEDIATE_SCALES = (0.8, 2 / 3, 0.5, 0.4, 1 / 3, 0.25)  # of a reduced copy that was then enlarged
MIN_WEIGHT = 0.02  # a filter with a smaller weight is not worth applying to the whole image
FILTER_RADIUS = 4  # target pixels that any filter reads on each side

_CODES = np.arange(256) / 255
_LINEAR = np.where(_CODES > 0.04045, ((_CODES + 0.055) / 1.055) ** 2.4, _CODES / 12.92).astype(np.float32)


def align_orientation(source: Image.Image, target: Image.Image, is_mirrored: bool) -> Image.Image:
    """Return the rotation of `source`, or of its mirror image if `is_mirrored`, that is nearest `target`."""
    size = ALIGNMENT_SIDE, ALIGNMENT_SIDE
    small_source, small_target = (image.resize(size, Resampling.BOX) for image in (source, target))

    def compute_error(method: Transpose | None) -> int:
        """Return the L1 distance to `target` after the transposition `method`."""
        pixels = np.asarray(small_source if method is None else small_source.transpose(method), np.int32)
        return int(np.abs(pixels - np.asarray(small_target)).sum())

    method = min(MIRRORS if is_mirrored else ROTATIONS, key=compute_error)
    return source if method is None else source.transpose(method)


def find_detailed_tile(pixels: NDArray[np.uint8]) -> Box:
    """Return the tile of (H, W, C) `pixels` with the most fine detail, which shows a filter best."""
    height, width = pixels.shape[:2]
    lefts, tops = (range(0, max(length - TILE_SIDE, 0) + 1, TILE_SIDE // 2) for length in (width, height))
    tiles = [(x, y, min(x + TILE_SIDE, width), min(y + TILE_SIDE, height)) for x in lefts for y in tops]

    def measure_detail(tile: Box) -> int:
        """Return the summed horizontal gradient in every eighth row of `tile`."""
        return int(np.abs(np.diff(crop_pixels(pixels, tile)[::8, :, 1].astype(np.int16))).sum())

    return max(tiles, key=measure_detail)


def crop_pixels(pixels: NDArray[np.uint8], box: Box) -> NDArray[np.uint8]:
    """Return a view of `box` in (H, W, C) `pixels`."""
    return pixels[box[1] : box[3], box[0] : box[2]]


def list_resizers(source: Image.Image, size: tuple[int, int]) -> list[Resizer]:
    """Return the common ways to resize `source` to `size`, starting with Lanczos, bicubic and bilinear."""
    plain = Resampling.LANCZOS, Resampling.BICUBIC, Resampling.BILINEAR, Resampling.BOX, Resampling.NEAREST
    scales = source.width / size[0], source.height / size[1]
    resizers: list[Resizer] = [partial(_resize_box, source, scales, resampling) for resampling in plain]
    lanczos = resizers[0]
    resizers += [
        partial(_resize_box, source, scales, None),
        partial(_resize_box, source, scales, Resampling.LANCZOS, in_linear_light=True),
        partial(_resize_box, source, scales, Resampling.BILINEAR, in_linear_light=True),
        # A resizer that preserves the aspect ratio exactly omits part of the last row or column.
        partial(_resize_box, source, (min(scales),) * 2, Resampling.LANCZOS),
        # Shifts by one pixel combine into a subpixel offset, and into blurring or sharpening.
        *(partial(_shift_box, lanczos, size, shift) for shift in ((1, 0), (-1, 0), (0, 1), (0, -1))),
    ]

    @cache
    def reduce_source(scale: float) -> Image.Image:
        """Return `source` with each side multiplied by `scale`."""
        return source.resize([math.ceil(scale * length) for length in source.size], Resampling.LANCZOS)

    def enlarge_reduced(scale: float, box: Box) -> NDArray[np.uint8]:
        """Return `box` of `source` after reducing it by `scale` and then enlarging it to `size`."""
        reduced = reduce_source(scale)
        return _resize_box(
            reduced, (reduced.width / size[0], reduced.height / size[1]), Resampling.LANCZOS, box
        )

    if max(size) > max(source.size):
        resizers += [partial(enlarge_reduced, scale) for scale in INTERMEDIATE_SCALES]
    return resizers


def fit_resizer(resizers: list[Resizer], pixels: NDArray[np.uint8], tile: Box) -> Resizer:
    """Return the combination of `resizers` that best predicts `tile` of `pixels`, by least squares.

    Its weights sum to 1, so it cannot explain a change of tone or color.
    """
    base, *others = resizers
    base_samples = base(tile).ravel().astype(np.float32)
    terms = np.array([resizer(tile).ravel() - base_samples for resizer in others])
    residual = crop_pixels(pixels, tile).ravel() - base_samples

    def solve_weights(terms: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return the ridge regression of the residual on the rows of `terms`."""
        return np.linalg.solve(terms @ terms.T + np.eye(len(terms)), terms @ residual)

    selected = np.flatnonzero(np.abs(solve_weights(terms)) > MIN_WEIGHT)
    weights = solve_weights(terms[selected]).astype(np.float32)

    def combine_resizers(box: Box) -> NDArray[np.uint8]:
        """Return the weighted sum of the selected resizers' results for `box`."""
        combined = base(box) * (1 - weights.sum()) + np.float32(0.5)
        for index, weight in zip(selected, weights, strict=True):
            combined += weight * others[index](box)
        return combined.clip(0, 255).astype(np.uint8)

    return combine_resizers


def _resize_box(
    source: Image.Image,
    scales: tuple[float, float],
    resampling: Resampling | None,
    box: Box,
    in_linear_light: bool = False,
) -> NDArray[np.uint8]:
    """Return `box` of `source` after a resize with `scales` source pixels to a target pixel in x and y.

    A `resampling` of None interpolates without a low-pass filter, as OpenCV and browsers do.
    `in_linear_light` removes the sRGB transfer function first.
    """
    size, limits = (box[2] - box[0], box[3] - box[1]), source.size * 2
    left, top, right, bottom = np.minimum(np.multiply(box, scales * 2), limits).tolist()
    if resampling is None:
        extent = left, top, right, bottom
        return np.asarray(source.transform(size, Image.Transform.EXTENT, extent, Resampling.BILINEAR))
    if not in_linear_light:
        return np.asarray(source.resize(size, resampling, (left, top, right, bottom)))
    margin = FILTER_RADIUS * max(*scales, 1) * np.array([-1, -1, 1, 1])
    x0, y0, x1, y1 = np.clip(margin + np.array([left, top, right, bottom]), 0, limits).astype(int).tolist()
    region = source.transform((x1 - x0, y1 - y0), Image.Transform.EXTENT, (x0, y0, x1, y1))
    inner = left - x0, top - y0, right - x0, bottom - y0
    channels = [Image.fromarray(_LINEAR[np.asarray(channel)]) for channel in region.split()]
    linear = np.dstack([np.asarray(channel.resize(size, resampling, inner)) for channel in channels]).clip(
        0, 1
    )
    encoded = np.where(linear > 0.0031308, 1.055 * linear ** np.float32(1 / 2.4) - 0.055, 12.92 * linear)
    return (255 * encoded + 0.5).astype(np.uint8)


def _shift_box(
    resizer: Resizer, size: tuple[int, int], shift: tuple[int, int], box: Box
) -> NDArray[np.uint8]:
    """Return `resizer` of `box` moved by `shift` pixels, repeating the edges of an image of `size`."""
    shifted = np.add(box, shift * 2)
    clipped = np.clip(shifted, 0, size * 2)
    left, top, right, bottom = np.abs(shifted - clipped).tolist()
    return np.pad(resizer(tuple(clipped.tolist())), ((top, bottom), (left, right), (0, 0)), "edge")
