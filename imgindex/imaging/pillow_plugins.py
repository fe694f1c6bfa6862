"""The formats that Pillow's plugins read, with Pillow's warnings silenced and its errors translated."""

import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from imgindex.core import limits
from imgindex.core.errors import Error, ImageError
from imgindex.imaging import formats
from imgindex.imaging.containers.bitmaps import read_pnm_header
from imgindex.imaging.containers.boxes import find_box
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_internals import load_jpeg2000_level, open_with_plugin
from imgindex.imaging.sample_ranges import convert_samples, may_have_narrow_range

_JPEG2000_LEVELS = 5  # what encoders write by default
_BMP_PROFILE_FIELDS = struct.Struct("<14xI52x4s52xII")  # header size, color space, profile offset and size
_thread_state = threading.local()


def is_decoding() -> bool:
    """Return whether the current thread is inside `translate_decoder_errors`."""
    return getattr(_thread_state, "decoding", False)


class _DecoderWarningMeta(type):
    def __subclasscheck__(cls, category: type) -> bool:
        """Match every warning `category` while the current thread is decoding."""
        return is_decoding()


class _DecoderWarning(Warning, metaclass=_DecoderWarningMeta):
    """As a filter's category, matches any warning in a thread that is decoding, and nothing elsewhere."""


@contextmanager
def translate_decoder_errors(subject: str) -> Iterator[None]:
    """Silence this thread's warnings, and convert decoder exceptions to an ImageError about `subject`."""
    if not warnings.filters or warnings.filters[0][2] is not _DecoderWarning:
        warnings.simplefilter("ignore", _DecoderWarning)
    was_decoding, _thread_state.decoding = is_decoding(), True
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise ImageError(
            f"there is not enough memory to decode the {subject}{limits.format_memory_hint()}"
        ) from error
    except Exception as error:  # decoders raise a dozen unrelated types
        if message := limits.find_limit_message(error):  # such as from importing the decoder
            raise ImageError(message) from error
        detail = " ".join(str(error).split()) or type(error).__name__
        if "truncated" in detail.lower():
            raise ImageError(f"the {subject} is truncated") from error
        if hint := limits.format_memory_hint():  # most decoders report a failed allocation as bad data
            raise ImageError(f"cannot decode the {subject} ({detail}). If it is intact{hint}") from error
        raise ImageError(f"the {subject} is corrupt or of an unsupported variant ({detail})") from error
    finally:
        _thread_state.decoding = was_decoding


def read_with_plugin(data: bytes, format_name: str) -> Frame:
    """Decode `data` as `format_name`: its first frame, or an icon's largest size."""
    image = open_with_plugin(data, format_name)
    if format_name == "ICO" and any(entry.offset + entry.size > len(data) for entry in image.ico.entry):
        raise ImageError("the ICO file is truncated")
    image.load()
    if format_name == "BMP":
        image.info["icc_profile"] = find_bmp_profile(data)
    return Frame.from_image(image)


def find_bmp_profile(data: bytes) -> bytes | None:
    """Return the ICC profile that the version 5 header of the BMP file `data` embeds, if any."""
    if len(data) < _BMP_PROFILE_FIELDS.size:
        return None
    header_bytes, color_space, offset, size = _BMP_PROFILE_FIELDS.unpack_from(data)
    return data[14 + offset : 14 + offset + size] if (header_bytes, color_space) == (124, b"DEBM") else None


def read_pnm(data: bytes) -> Frame:
    """Decode the first image of the PBM, PGM or PPM file `data`."""
    header = read_pnm_header(data)
    if header.end_offset is None:
        return read_with_plugin(data, "PNM")
    # Pillow would convert 16-bit color one sample at a time, in Python.
    formats.check_dimensions(*header.shape[1::-1])
    if header.end_offset > len(data):
        raise ImageError("the PNM file is truncated")
    dtype = "u1" if header.max_value < 256 else ">u2"
    samples = np.frombuffer(data, dtype, math.prod(header.shape), header.pixel_offset).reshape(header.shape)
    return Frame.from_image(convert_samples(samples, declared_range=(0, header.max_value)))


def read_jpeg2000(data: bytes, side: int) -> Frame:
    """Decode the JPEG 2000 file `data`, reduced toward `side` pixels."""
    frame = _read_reduced_jpeg2000(data, open_with_plugin(data, "JPEG2000"), side)
    if frame.image.mode in ("RGB", "RGBA") and may_have_narrow_range(frame.image):
        import imagecodecs

        if (bit_depth := imagecodecs.jpeg2k_info(data)["bitspersample"]) > 8:
            samples = imagecodecs.jpeg2k_decode(data)
            frame = Frame.from_image(convert_samples(samples, declared_range=(0, 2**bit_depth - 1)))
    return replace(frame, icc_profile=find_jpeg2000_profile(data))


def find_jpeg2000_profile(data: bytes) -> bytes | None:
    """Return the ICC profile in the color specification box of the JPEG 2000 file `data`, if any."""
    body = find_box(memoryview(data), b"jp2h", b"colr")
    return bytes(body[3:]) if body and body[0] in (2, 3) else None  # a restricted or an arbitrary profile


def _read_reduced_jpeg2000(data: bytes, full_image: Image.Image, side: int) -> Frame:
    """Decode `data` at the coarsest wavelet level that keeps 2 * `side` pixels, as Bhatia proposes.

    `full_image` is the same file, opened but not loaded.
    """
    width, height = full_image.size
    # Twice `side` is kept, because the wavelet aliases. A palette's indices cannot be averaged at all.
    max_level = (
        0 if full_image.mode in ("P", "PA") else max(min(width, height) // (2 * side), 1).bit_length() - 1
    )
    for level in range(min(max_level, _JPEG2000_LEVELS), 0, -1):
        with suppress(OSError):  # the file may have fewer levels
            image, scale = load_jpeg2000_level(data, level), 1 << level
            # A coarse sample lies on the first pixel that it covers, not at their center.
            offset = (1 - 1 / scale) / 2
            box = (offset, offset, offset + width / scale, offset + height / scale)
            return replace(Frame.from_image(_pad_with_edges(image)), size=full_image.size, box=box)
    return Frame.from_image(load_jpeg2000_level(data, 0))


def _pad_with_edges(image: Image.Image) -> Image.Image:
    """Return `image` one pixel wider and taller, with its last column and row repeated."""
    padded = Image.new(image.mode, (image.width + 1, image.height + 1))
    for corner in (1, 1), (1, 0), (0, 1), (0, 0):
        padded.paste(image, corner)
    return padded
