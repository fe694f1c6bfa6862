"""Converts stored pixels, in any mode, to upright opaque sRGB at a given size."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from imgindex.imaging.frame import Frame
from imgindex.imaging.sample_ranges import SampleRange, infer_sample_range, sample_grid, scale_to_8bit

_FILTER = Image.Resampling.BILINEAR
_REDUCING_GAP = 3.0  # averaging whole blocks first is quick, and Pillow documents 3 as indistinguishable
_BAND_PIXELS = 1 << 22  # converted at a time, so that a large image is never in memory twice
_BACKGROUND_LEVEL = 128  # equal contrast with black and white shapes
_LOW_CONTRAST_THRESHOLD = 24  # if no channel differs more from the background, white is used instead


def render_frame(frame: Frame, size: tuple[int, int], background: str | None = None) -> Image.Image:
    """Return `frame` as an upright RGB image of `size`. Resizes first, so that later steps cost least.

    Transparency is flattened onto the color named `background`, or by default onto one that contrasts.
    """
    image = frame.apply_orientation(_resize_frame(frame, size[::-1] if frame.orientation > 4 else size))
    if image.mode not in ("La", "RGBa"):
        return _convert_to_srgb(image, frame.icc_profile)
    image = image.convert(image.mode.upper())
    return _flatten_alpha(
        _convert_to_srgb(image.convert(image.mode[:-1]), frame.icc_profile), image.getchannel("A"), background
    )


def convert_to_8bit(image: Image.Image) -> Image.Image:
    """Return `image` in mode RGB, or in premultiplied RGBa if it has transparent pixels."""
    if image.mode == "RGB" and "transparency" not in image.info:
        return image
    image = _convert_for_resampling(image, _find_sample_range(image))
    if image.mode[-1] == "a" and image.getextrema()[-1] != (255, 255):
        return image.convert(image.mode.upper()).convert("RGBA").convert("RGBa")
    return image.convert(image.mode.upper()).convert("RGB")


def _resize_frame(frame: Frame, size: tuple[int, int]) -> Image.Image:
    """Return `frame`'s box resized to `size` (width, height), in an 8-bit mode and not yet oriented."""
    image, (left, top, right, bottom) = frame.image, frame.box
    if image.mode not in ("L", "RGB", "CMYK") or "transparency" in image.info:
        image = _convert_and_resize_width(image, left, right, min(size[0], image.width))
        left, right = 0, image.width
    return image.resize(size, _FILTER, (left, top, right, bottom), _REDUCING_GAP)


def _convert_and_resize_width(image: Image.Image, left: float, right: float, width: int) -> Image.Image:
    """Convert `image` to 8 bits in bands, and resize the columns from `left` to `right` to `width`."""
    sample_range = _find_sample_range(image)
    band_height = max(_BAND_PIXELS // image.width, 1)
    for top in range(0, image.height, band_height):
        band = _convert_for_resampling(
            crop_image(image, (0, top, image.width, min(top + band_height, image.height))), sample_range
        )
        if top == 0:
            resized = Image.new(band.mode, (width, image.height))
        box = (left, 0, right, band.height)
        resized.paste(band.resize((width, band.height), _FILTER, box, _REDUCING_GAP), (0, top))
    return resized


def crop_image(image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
    """Return the (left, top, right, bottom) `box` of `image`. `crop` applies Pillow's pixel limit."""
    return image.transform((box[2] - box[0], box[3] - box[1]), Image.Transform.EXTENT, box)


def _find_sample_range(image: Image.Image) -> SampleRange | None:
    """Return the values of black and white in `image`, or None if its samples have 8 bits."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    return infer_sample_range(np.asarray(sample_grid(image)))


def _convert_for_resampling(image: Image.Image, sample_range: SampleRange | None) -> Image.Image:
    """Return `image` in an 8-bit mode that can be averaged, scaling deeper samples from `sample_range`.

    Alpha is premultiplied, so the color of transparent pixels has no effect.
    """
    if sample_range:  # Pillow's conversion would clip at 255
        values, transparent_value = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(scale_to_8bit(values, sample_range))
        if transparent_value is not None:
            image.putalpha(Image.fromarray(values != transparent_value))
    if image.mode in ("La", "RGBa"):
        return image
    is_gray = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        return image.convert("LA").convert("La") if is_gray else image.convert("RGBA").convert("RGBa")
    return image.convert("L" if is_gray else "RGB")


def _convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return `image` in mode RGB, converted from `icc_profile` to sRGB if the profile is usable."""
    if icc_profile and (transform := _build_icc_transform(icc_profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_icc_transform(icc_profile: bytes, mode: str) -> Any:
    """Return a transform from `icc_profile` to sRGB for images of `mode`.

    Returns None if the profile is equivalent to sRGB, or is corrupt or for another mode: viewers ignore those
    too.
    """
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(icc_profile),  # type: ignore[arg-type]
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # the cache of the last pixel would be shared between threads
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        colors = np.mgrid[:256:17, :256:17, :256:17].T.reshape(1, -1, 3)
        if np.abs(np.asarray(transform.apply(Image.fromarray(colors.astype(np.uint8)))) - colors).max() <= 1:
            return None
    return transform


def _flatten_alpha(image: Image.Image, alpha: Image.Image, background: str | None) -> Image.Image:
    """Composite `image` by `alpha` onto `background`: by default mid-gray, or white for contrast."""
    if background:
        return Image.composite(image, Image.new("RGB", image.size, background), alpha)
    flattened = Image.composite(image, Image.new("RGB", image.size, (_BACKGROUND_LEVEL,) * 3), alpha)
    if np.abs(np.asarray(flattened, np.int16) - _BACKGROUND_LEVEL).max() > _LOW_CONTRAST_THRESHOLD:
        return flattened
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
