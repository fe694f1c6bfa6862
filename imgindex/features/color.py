"""sRGB to the color spaces that signatures use, one byte a channel."""

import numpy as np
from numpy.typing import NDArray

from imgindex.native.kernels import kernel

LIGHTNESS_SCALE = 2.55  # L* runs from 0 to 100, and is stored from 0 to 255
CHROMA_OFFSET = 128  # added to each signed channel

_CODES = np.arange(256) / 255
_LINEAR_BY_CODE = np.where(_CODES > 0.04045, ((_CODES + 0.055) / 1.055) ** 2.4, _CODES / 12.92)
_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_XYZ_FROM_RGB /= _XYZ_FROM_RGB.sum(axis=1, keepdims=True)  # relative to the D65 white

# CIE's cube-root curve, tabulated: interpolating it is accurate to 0.01 units, and faster than cbrt.
_CURVE_STEP_COUNT = 1024
_RATIOS = np.arange(_CURVE_STEP_COUNT + 2) / _CURVE_STEP_COUNT
_CUBE_ROOT_TABLE = np.where(_RATIOS > 0.008856, np.cbrt(_RATIOS), 7.787 * _RATIOS + 16 / 116)


@kernel
def convert_to_lab(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Convert the (H, W, 3) sRGB image `rgb` to (2.55 L*, a* + 128, b* + 128)."""
    result = np.empty(rgb.shape, np.uint8)
    for y in range(rgb.shape[0]):
        for x in range(rgb.shape[1]):
            red, green, blue = (
                _LINEAR_BY_CODE[rgb[y, x, 0]],
                _LINEAR_BY_CODE[rgb[y, x, 1]],
                _LINEAR_BY_CODE[rgb[y, x, 2]],
            )
            fx = fy = fz = 0.0
            for axis in range(3):
                weights = _XYZ_FROM_RGB[axis]
                position = _CURVE_STEP_COUNT * (weights[0] * red + weights[1] * green + weights[2] * blue)
                step = np.uint32(position)
                fx, fy, fz = (
                    fy,
                    fz,
                    _CUBE_ROOT_TABLE[step]
                    + (position - step) * (_CUBE_ROOT_TABLE[step + 1] - _CUBE_ROOT_TABLE[step]),
                )
            result[y, x, 0] = (116 * fy - 16) * LIGHTNESS_SCALE + 0.5
            result[y, x, 1] = 500 * (fx - fy) + CHROMA_OFFSET + 0.5
            result[y, x, 2] = 200 * (fy - fz) + CHROMA_OFFSET + 0.5
    return result


def convert_to_hsv(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Convert the (H, W, 3) sRGB image `rgb` to (V, 127 S cos H + 128, 127 S sin H + 128).

    Hue is an angle, so it is stored in Cartesian coordinates, which can be averaged and subtracted.
    """
    red, green, blue = np.moveaxis(rgb.astype(np.float64), -1, 0)
    value = rgb.max(axis=-1).astype(np.float64)
    chroma = value - rgb.min(axis=-1)
    divisor = np.maximum(chroma, 1)
    sextant = np.select(
        [value == red, value == green],
        [(green - blue) / divisor, 2 + (blue - red) / divisor],
        4 + (red - green) / divisor,
    )
    hue_vector = 127 * chroma / np.maximum(value, 1) * np.exp(1j * np.pi / 3 * sextant)
    return np.rint(
        np.dstack([value, hue_vector.real + CHROMA_OFFSET, hue_vector.imag + CHROMA_OFFSET])
    ).astype(np.uint8)


def convert_from_rgb(rgb: NDArray[np.uint8], space: str) -> NDArray[np.uint8]:
    """Convert the (H, W, 3) sRGB image `rgb` to the color `space` "lab", "hsv" or "rgb"."""
    return rgb if space == "rgb" else convert_to_lab(rgb) if space == "lab" else convert_to_hsv(rgb)


def convert_to_rgb(image: NDArray[np.uint8], space: str) -> NDArray[np.uint8]:
    """Convert the (H, W, 3) `image` from the color `space` to sRGB: the inverse of `convert_from_rgb`."""
    if space == "rgb":
        return image
    first, second, third = np.moveaxis(image - np.array([0.0, CHROMA_OFFSET, CHROMA_OFFSET]), -1, 0)
    if space == "lab":
        fy = (first / LIGHTNESS_SCALE + 16) / 116
        ratios = np.interp(
            np.stack([fy + second / 500, fy, fy - third / 200], axis=-1), _CUBE_ROOT_TABLE, _RATIOS
        )
        codes = np.interp(ratios @ np.linalg.inv(_XYZ_FROM_RGB).T, _LINEAR_BY_CODE, 255 * _CODES)
    else:
        sextants = (np.arctan2(third, second)[..., None] * 3 / np.pi + [5, 3, 1]) % 6
        saturation = np.minimum(np.hypot(second, third) / 127, 1)[..., None]
        codes = first[..., None] * (1 - saturation * np.clip(np.minimum(sextants, 4 - sextants), 0, 1))
    return np.rint(codes).astype(np.uint8)
