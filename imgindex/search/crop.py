"""Rectangles of a query image: the part to search with, and the part that a copy matches."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

from imgindex.core.errors import UsageError
from imgindex.core.results import Rectangle
from imgindex.core.type_aliases import ImageLike
from imgindex.features.extraction import Signature

if TYPE_CHECKING:
    from PIL import Image


def check_crop(crop: Sequence[int]) -> Rectangle:
    """Return `crop` as a tuple, or raise `UsageError` unless it is a non-empty (left, top, right, bottom)."""
    if len(crop) == 4 and all(isinstance(value, numbers.Integral) for value in crop):
        left, top, right, bottom = map(int, crop)
        if 0 <= left < right and 0 <= top < bottom:
            return left, top, right, bottom
    raise UsageError(
        "crop must be four integers (left, top, right, bottom) with 0 <= left < right and "
        f"0 <= top < bottom, got {crop!r:.80}"
    )


def crop_image(image: ImageLike | Signature, crop: Sequence[int]) -> Image.Image:
    """Return the rectangle `crop` of the upright `image`. Raises `UsageError` if it is not within it."""
    from imgindex.imaging import decode, formats, source

    if isinstance(image, Signature):
        raise UsageError("crop needs an image's pixels, which a signature lacks: pass the image")
    upright = decode.decode_thumbnail(source.read_content(image), formats.MAX_SIDE)
    left, top, right, bottom = crop
    if right > upright.width or bottom > upright.height:
        raise UsageError(f"crop must lie within the {upright.width}x{upright.height} image, got {crop!r}")
    return upright.crop((left, top, right, bottom))


def convert_to_pixels(
    fractions: Sequence[float], signature: Signature, crop: Sequence[int] | None
) -> Rectangle:
    """Return the rectangle `fractions` of the image of `signature`, in pixels of the query before `crop`.

    It is clipped to that image.
    """
    x, y = crop[:2] if crop else (0, 0)
    left, top, right, bottom = (min(max(value, 0), 1) for value in fractions)
    width, height = signature.width, signature.height
    return (
        x + round(left * width),
        y + round(top * height),
        x + round(right * width),
        y + round(bottom * height),
    )
