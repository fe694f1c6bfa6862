"""AVIF and HEIC. The HEIC decoder is optional because it carries its own license."""

import io
import struct
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imgindex.core.errors import MissingExtraError
from imgindex.imaging import formats
from imgindex.imaging.color_profiles import CodePoints, apply_code_points
from imgindex.imaging.containers.boxes import HeifItems
from imgindex.imaging.frame import Frame
from imgindex.imaging.heic_thumbnail import read_verified_thumbnail
from imgindex.imaging.pillow_internals import open_with_plugin
from imgindex.imaging.render import crop_image
from imgindex.imaging.sample_ranges import convert_samples, scale_to_8bit


def read_avif(data: bytes) -> Frame:
    """Decode the primary image or first frame of the AVIF file `data`, cropped to its clean aperture."""
    image, properties = open_with_plugin(data, "AVIF"), read_primary_properties(data)
    if (code_points := get_code_points(properties)) and code_points.is_hdr:
        import imagecodecs

        bit_depth, info = imagecodecs.avif_info(data)["bitspersample"], image.info
        image = _round_hdr_samples(imagecodecs.avif_decode(data, index=0), 2**bit_depth - 1)
        image.info = info
    image.load()
    image.info.pop("xmp", None)  # only the container's orientation counts, which Pillow reports as EXIF
    if box := _find_crop_box(properties.get(b"clap"), image.size):
        image = crop_image(image, box)
    image = apply_code_points(image, code_points)
    return Frame.from_image(image)


def read_heic(data: bytes, side: int) -> Frame:
    """Decode the primary image of the HEIC file `data`, or a verified thumbnail that exceeds `side` pixels.

    Raises MissingExtraError without pillow-heif.
    """
    code_points = get_code_points(read_primary_properties(data))
    file = open_heic(data, convert_to_8bit=not (code_points and code_points.is_hdr))
    if file.mode.endswith(";16"):
        samples, shift = np.asarray(file)[:, : file.size[0]], 16 - file.info["bit_depth"]
        image = _round_hdr_samples(samples, 0xFFFF >> shift << shift)
    else:
        image = read_verified_thumbnail(data, file, side) or file.to_pillow()
    image.info = {key: file.info.get(key) for key in ("exif", "icc_profile")}
    image = apply_code_points(image, code_points)
    # libheif has applied the container's orientation, which the EXIF tag only repeats.
    return replace(Frame.from_image(image), size=file.size, orientation=1)


def open_heic(data: bytes, convert_to_8bit: bool = True) -> Any:
    """Return `data` as an undecoded pillow-heif file, which gives 8-bit samples if `convert_to_8bit`."""
    try:
        import pillow_heif
    except ImportError as error:
        raise MissingExtraError("HEIC", "heic") from error
    file = pillow_heif.open_heif(io.BytesIO(data), convert_to_8bit)
    formats.check_dimensions(*file.size)
    return file


def read_primary_properties(data: bytes) -> dict[bytes, memoryview]:
    """Return the property boxes of the primary image of the HEIF file `data`, by type; none if malformed."""
    with suppress(ValueError, LookupError):
        return HeifItems(memoryview(data)).get_primary_properties()
    return {}


def get_code_points(properties: dict[bytes, memoryview]) -> CodePoints | None:
    """Return the color space that the nclx and clli boxes among `properties` declare, if any."""
    body = properties.get(b"nclx", b"")
    peak_nits = int.from_bytes(properties.get(b"clli", b"")[:2])
    return CodePoints(*struct.unpack_from(">4xHH", body), peak_nits) if len(body) >= 8 else None  # type: ignore[call-arg]


def _round_hdr_samples(samples: NDArray[Any], max_value: int) -> Image.Image:
    """Return `samples`, from 0 to `max_value`, rounded to 8 bits.

    The decoders' own reduction is biased, which the steep HDR transfer functions turn into a color cast.
    """
    return convert_samples(scale_to_8bit(samples, (0, max_value)))


def _find_crop_box(body: memoryview | None, size: tuple[int, int]) -> tuple[int, int, int, int] | None:
    """Return (left, top, right, bottom) for the `body` of a clap box, unless it is invalid for `size`."""
    if not body or len(body) < 32 or not all((fields := struct.unpack_from(">IIIIiIiI", body))[1::2]):
        return None
    width, height, x_offset, y_offset = (a / b for a, b in zip(fields[::2], fields[1::2], strict=True))
    # The offsets are those of the aperture's center from the image's.
    left, top = int((size[0] - width) / 2 + x_offset), int((size[1] - height) / 2 + y_offset)
    right, bottom = left + round(width), top + round(height)
    return (
        (left, top, right, bottom) if 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1] else None
    )
