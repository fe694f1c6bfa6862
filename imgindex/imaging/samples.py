"""Decodes images with more than 8 bits per sample at their full depth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.imaging import formats
from imgindex.imaging.containers import parse_container
from imgindex.imaging.containers.container import Container
from imgindex.imaging.pillow_plugins import translate_decoder_errors


def read_samples(data: bytes) -> NDArray[Any] | None:
    """Return the first image of the file `data` as a (height, width[, channels]) array of stored samples.

    Returns None if they have at most 8 bits, or are not PNG, TIFF, JPEG 2000 or HEIC. Raises ImageError, or
    MissingExtraError.
    """
    container, format_name = Container(is_exhaustive=True), formats.require_image_format(data)
    with translate_decoder_errors(f"{format_name} file"):
        parse_container(data, container)
        if container.bit_depth <= 8 or container.format not in ("png", "tiff", "jpeg2000", "heic"):
            return None
        if format_name == "HEIC":
            from imgindex.imaging.heif import open_heic

            samples = np.array(open_heic(data, convert_to_8bit=False))
        elif format_name == "TIFF":
            from imgindex.imaging.tiff import read_tiff_samples

            samples = read_tiff_samples(data)
        else:
            import imagecodecs

            is_png = format_name == "PNG"
            height, width, *_ = (imagecodecs.png_info if is_png else imagecodecs.jpeg2k_info)(data)["shape"]
            formats.check_dimensions(width, height)
            samples = (imagecodecs.png_decode if is_png else imagecodecs.jpeg2k_decode)(data)
    return samples[..., 0] if samples.shape[2:] == (1,) else samples
