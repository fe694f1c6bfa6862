"""Scales samples of any type and range to 8 bits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type SampleRange = tuple[float, float]  # the sample values of black and of white

_MAX_SAMPLED_SIDE = 1024  # the range is inferred from a grid of at most this many pixels per side
_OUTLIER_FRACTION = 1e-4  # ignored at each end, for a sensor's hot and dead pixels
# A photo stays in its type's range unless it is as dark as 14-bit data, or spans under 16 of 256 levels.
_MIN_PEAK_FRACTION, _MIN_SPAN_FRACTION = 1 / 4, 1 / 16
_UNDECLARED_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 15, 16, 24, 31, 32)]
_MIN_UNDECLARED_SPAN_FRACTION = 1 / 2  # below this, a narrower range would fit as well
_FLOAT_OVERSHOOT = 0.25  # sharpening and highlights exceed the range from 0 to 1
_BAND_SAMPLES = 1 << 22  # scaled at a time, so that no floating-point copy of the image is made


def get_type_range(dtype: np.dtype[Any]) -> SampleRange:
    """Return the range that samples of `dtype` conventionally have: 0 to 1, or every integer."""
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def infer_sample_range(
    samples: NDArray[Any], declared_range: SampleRange | None = None, no_data: float | None = None
) -> SampleRange:
    """Return the values of black and white in the (H, W[, C]) `samples`, ignoring the value `no_data`.

    That is `declared_range` (by default the type's) if the samples use it, else a common bit depth that they
    fill, else their own extremes. Unsigned samples of up to 8 bits always have the declared range.
    """
    black, white = declared_range = declared_range or get_type_range(samples.dtype)
    if samples.dtype.kind in "bu" and white <= 255:
        return declared_range
    y_step, x_step = (math.ceil(side / _MAX_SAMPLED_SIDE) for side in samples.shape[:2])
    values = samples[::y_step, ::x_step].ravel()
    if samples.dtype.kind == "f":
        values = values[np.isfinite(values)]
    if no_data is not None:
        values = values[values != no_data]
    if not values.size:
        return declared_range
    rank = int(values.size * _OUTLIER_FRACTION)
    low, high = map(float, np.partition(values, (rank, -1 - rank))[[rank, -1 - rank]])
    width, margin = white - black, _FLOAT_OVERSHOOT if samples.dtype.kind == "f" else 0
    uses_declared_range = (
        black - margin <= low
        and black + width * _MIN_PEAK_FRACTION <= high <= white + margin
        and high - low >= width * _MIN_SPAN_FRACTION
        and not black < 0 <= low  # a signed type that holds unsigned data
    )
    if low == high or uses_declared_range:
        return declared_range
    for limit in _UNDECLARED_WHITE_LEVELS:
        if low >= 0 and high <= limit and high - low >= limit * _MIN_UNDECLARED_SPAN_FRACTION:
            return 0, limit
    return low, high


def may_have_narrow_range(image: Image.Image) -> bool:
    """Return whether the deep samples whose high bytes are the RGB(A) `image` may need another range."""
    colors = np.asarray(sample_grid(image))[..., :3].astype(np.uint16) << 8
    return colors.min() == colors.max() or infer_sample_range(colors) != get_type_range(colors.dtype)


def sample_grid(image: Image.Image) -> Image.Image:
    """Return evenly spaced pixels of `image`, at most `_MAX_SAMPLED_SIDE` per side."""
    size = min(image.width, _MAX_SAMPLED_SIDE), min(image.height, _MAX_SAMPLED_SIDE)
    return image.resize(size, Image.Resampling.NEAREST)


def scale_to_8bit(samples: NDArray[Any], sample_range: SampleRange) -> NDArray[np.uint8]:
    """Return `samples` with `sample_range` mapped to 0 to 255, clipped and rounded. NaN becomes 0."""
    black, white = sample_range
    if samples.dtype == np.uint8 and sample_range == (0, 255):
        return samples
    scaled, band_height = np.empty(samples.shape, np.uint8), max(_BAND_SAMPLES // samples[0].size, 1)
    for top in range(0, len(samples), band_height):
        band = samples[top : top + band_height].astype(np.result_type(samples.dtype, np.float32))
        levels = (band.clip(black, white) - black) * (255 / (white - black)) + 0.5
        scaled[top : top + band_height] = np.nan_to_num(levels)
    return scaled


def convert_samples(
    samples: NDArray[Any],
    mode: str | None = None,
    declared_range: SampleRange | None = None,
    no_data: float | None = None,
) -> Image.Image:
    """Return the (H, W[, C]) `samples` as an 8-bit image of `mode`, which takes their first channels.

    By default 1 to 4 channels are L, LA, RGB and RGBA. `declared_range` and `no_data` are as in
    `infer_sample_range`. Alpha and inks always have the declared range.
    """
    samples = np.atleast_3d(samples)
    mode = mode or ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]
    declared_range = declared_range or get_type_range(samples.dtype)
    color_count = 0 if mode == "CMYK" else len(mode.rstrip("Aa"))
    colors = samples[..., :color_count]
    color_range = infer_sample_range(colors, declared_range, no_data) if color_count else declared_range
    if samples.dtype.kind == "u" and samples.itemsize == 2 and color_range == declared_range == (0, 65535):
        high_bytes = np.empty((*samples.shape[:2], len(mode)), np.uint8)  # as Pillow's decoders reduce color
        pixels = np.right_shift(samples[..., : len(mode)], 8, out=high_bytes, casting="unsafe")
    elif color_range == declared_range or color_count == len(mode):
        pixels = scale_to_8bit(samples[..., : len(mode)], color_range)
    else:
        alpha = scale_to_8bit(samples[..., color_count], declared_range)
        pixels = np.dstack([scale_to_8bit(colors, color_range), alpha])
    return Image.frombytes(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data)
