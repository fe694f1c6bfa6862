"""Decodes a file's bytes, a Pillow image or an array to a small upright sRGB image."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imgindex.imaging import formats, pillow_plugins
from imgindex.imaging.frame import Frame
from imgindex.imaging.jpeg import read_jpeg
from imgindex.imaging.pillow_internals import load_strictly
from imgindex.imaging.pillow_plugins import translate_decoder_errors
from imgindex.imaging.render import render_frame
from imgindex.imaging.sample_ranges import convert_samples
from imgindex.imaging.source import ImageContent, check_array

DECODED_SIDE = 128


@dataclass(frozen=True)
class DecodedImage:
    pixels: NDArray[np.uint8]  # (side, side, 3) sRGB, stretched to a square; contiguous and writable
    width: int  # of the upright original
    height: int
    is_raw: bool  # a camera RAW file
    has_transparency: bool = False  # an alpha channel or a color key, which may be opaque throughout


def decode_image(
    content: ImageContent, side: int = DECODED_SIDE, background: str | None = None
) -> DecodedImage:
    """Decode `content` to upright sRGB, stretched to `side` x `side` pixels.

    `background` is as in `render_frame`. Raises ImageError, or MissingExtraError for a format whose
    decoder is not installed.
    """
    format_name = _detect_content_format(content)
    with translate_decoder_errors(f"{format_name} file" if format_name else "image"):
        return _render_square(_read_frame(content, format_name, side), side, background)


def decode_at_two_sizes(content: ImageContent, side: int) -> tuple[DecodedImage, NDArray[np.uint8]]:
    """Return exactly `decode_image(content)`, and its pixels at the larger `side`, from one decoding.

    The exception is a file that the first decoding scales to under `side` pixels: it is decoded again.
    """
    format_name = _detect_content_format(content)
    with translate_decoder_errors(f"{format_name} file" if format_name else "image"):
        frame = _read_frame(content, format_name, DECODED_SIDE)
        decoded, (left, top, right, bottom) = _render_square(frame, DECODED_SIDE), frame.box
        short_side = min(right - left, bottom - top)
        if short_side < min(side, *frame.size):
            frame = _read_frame(content, format_name, side)
        return decoded, _render_square(frame, side).pixels


def _render_square(frame: Frame, side: int, background: str | None = None) -> DecodedImage:
    """Return `frame` stretched to `side` x `side` pixels. `background` is as in `render_frame`."""
    pixels = np.array(render_frame(frame, (side, side), background))
    return DecodedImage(pixels, *frame.upright_size, frame.is_raw, frame.image.has_transparency_data)


def decode_thumbnail(content: ImageContent, side: int) -> Image.Image:
    """Return `content` as an upright RGB image with its aspect ratio, at most `side` pixels per side."""
    format_name = _detect_content_format(content)
    with translate_decoder_errors(f"{format_name} file" if format_name else "image"):
        frame = _read_frame(content, format_name, side)
        width, height = frame.upright_size
        scale = min(side / max(width, height), 1)
        thumbnail = render_frame(frame, (max(round(width * scale), 1), max(round(height * scale), 1)))
    thumbnail.info = {}  # the orientation and ICC profile have been applied
    return thumbnail


def decode_full_size(content: bytes) -> Frame:
    """Decode the first image of the file `content` as stored: not reduced, and never a HEIC thumbnail."""
    format_name = _detect_content_format(content)
    with translate_decoder_errors(f"{format_name} file"):
        return _read_frame(content, format_name, formats.MAX_SIDE)


def _detect_content_format(content: ImageContent) -> str | None:
    """Validate the file `content` and return its format name. Returns None for an array or Pillow image."""
    if not isinstance(content, bytes):
        return None
    formats.check_file_size(len(content))
    format_name = formats.require_image_format(content)
    return "RAW" if format_name == "TIFF" and formats.has_sensor_data(content) else format_name


def _read_frame(content: ImageContent, format_name: str | None, side: int) -> Frame:
    """Decode `content` with the reader for `format_name`, which may reduce it toward `side` pixels."""
    if isinstance(content, np.ndarray):
        return Frame.from_image(convert_samples(check_array(content)))
    if isinstance(content, Image.Image):
        formats.check_dimensions(*content.size)
        load_strictly(content)
        return Frame.from_image(content)
    match format_name:  # a reader is imported when a file first needs it, to keep start-up short
        case "JPEG":
            return read_jpeg(content, side)
        case "PNG":
            from imgindex.imaging.png import read_png

            return read_png(content)
        case "TIFF":
            from imgindex.imaging.tiff import read_tiff

            return read_tiff(content)
        case "AVIF" | "HEIC":
            from imgindex.imaging.heif import read_avif, read_heic

            return read_avif(content) if format_name == "AVIF" else read_heic(content, side)
        case "RAW":
            from imgindex.imaging.raw import read_raw

            return read_raw(content, side)
        case "JXL":
            from imgindex.imaging.jpeg_xl import read_jpeg_xl

            return read_jpeg_xl(content)
        case "PSD":
            from imgindex.imaging.psd import read_psd

            return read_psd(content)
        case "JPEG2000":
            return pillow_plugins.read_jpeg2000(content, side)
        case "PNM":
            return pillow_plugins.read_pnm(content)
    return pillow_plugins.read_with_plugin(content, str(format_name))
