"""PNG. Its chunks are verified and interpreted here, and its pixels are decoded by Pillow."""

import bisect
import io
import itertools
import re
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from imgindex.core.errors import ImageError
from imgindex.imaging.color_profiles import CodePoints, apply_code_points, make_gamma_profile
from imgindex.imaging.containers.chunks import decode_png_text
from imgindex.imaging.display_tags import read_display_tags
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_internals import open_with_plugin
from imgindex.imaging.sample_ranges import convert_samples, may_have_narrow_range

_REQUIRED_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_DISPLAY_CHUNKS = {b"iCCP", b"eXIf", b"sRGB", b"gAMA", b"cHRM", b"cICP"}
_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
_ORIENTATION_KEYWORD = re.compile(
    rb"(?:xml:com\.adobe\.xmp|raw profile type (?:xmp|exif|app1)|exif:orientation)\0", re.IGNORECASE
)
_FIXED_POINT_ONE = 100_000


@dataclass
class PngChunks:
    """The chunks of a PNG file that affect display."""

    pixel_parts: list[memoryview]  # together, a PNG file of only the pixels and the ICC profile
    body_by_name: dict[bytes, bytes] = field(default_factory=dict)  # of `_DISPLAY_CHUNKS`
    text_by_keyword: dict[str, bytes] = field(default_factory=dict)  # those that can hold an orientation

    def get_orientation(self) -> int:
        """Return the orientation in the eXIf chunk, or else in a text chunk."""
        texts = self.text_by_keyword
        exif = self.body_by_name.get(b"eXIf") or texts.get("exif") or texts.get("app1", b"")
        value = texts.get("exif:orientation", b"")  # ImageMagick's copy of the tag
        default_orientation = int(value) if re.fullmatch(rb"[1-8]", value) else 1
        return read_display_tags(exif, texts.get("xmp", b""), default_orientation).orientation

    def get_code_points(self) -> CodePoints | None:
        """Return the color space in the cICP chunk, if there is one."""
        body = self.body_by_name.get(b"cICP", b"")
        return CodePoints(*body[:2]) if len(body) == 4 else None

    def make_gamma_profile(self, is_gray: bool) -> bytes | None:
        """Return the gray (`is_gray`) or RGB profile that gAMA and cHRM declare, unless it is overridden."""
        if self.body_by_name.keys() & {b"iCCP", b"sRGB", b"cICP"}:
            return None
        encoding_gamma = int.from_bytes(self.body_by_name.get(b"gAMA", b"")[:4]) / _FIXED_POINT_ONE
        body, chromaticities = self.body_by_name.get(b"cHRM", b""), None
        if len(body) == 32:
            chromaticities = tuple(value / _FIXED_POINT_ONE for value in struct.unpack(">8I", body))
        return make_gamma_profile(is_gray, encoding_gamma and 1 / encoding_gamma, chromaticities)


def read_png(data: bytes) -> Frame:
    """Decode the default image of the PNG file `data`."""
    chunks = read_png_chunks(data)
    image = open_with_plugin(io.BufferedReader(_ConcatenatedFile(chunks.pixel_parts)), "PNG")
    image.load()
    is_gray = not data[25] & 2
    if data[24] == 16 and image.mode in ("RGB", "RGBA") and may_have_narrow_range(image):
        import imagecodecs

        profile, image = image.info.get("icc_profile"), convert_samples(imagecodecs.png_decode(data))
        image.info["icc_profile"] = profile
    if profile := chunks.make_gamma_profile(is_gray and image.mode != "RGBA"):  # 16-bit LA loads as RGBA
        image.info["icc_profile"] = profile
    image = apply_code_points(image, chunks.get_code_points())
    image.info["exif"] = chunks.body_by_name.get(b"eXIf")
    return replace(Frame.from_image(image), orientation=chunks.get_orientation())


def read_png_chunks(data: bytes, verify_pixels: bool = True) -> PngChunks:
    """Return the chunks of `data` that affect display and pass their CRC. Raises ImageError if it is corrupt.

    Pillow skips the CRCs of pixel data, which are checked here if `verify_pixels`, yet rejects a file because
    of its text chunks.
    """
    view, start, name = memoryview(data), 8, b""
    chunks, ranges = PngChunks([]), [[0, 8]]
    while name != b"IEND":
        end = start + 12 + int.from_bytes(view[start : start + 4])
        if end > len(data):
            raise ImageError("the PNG file is truncated")
        name, body = data[start + 4 : start + 8], view[start + 8 : end - 4]
        if not name.isalpha():
            raise ImageError("the PNG file is corrupt: a chunk has no name")
        is_text = name in _TEXT_CHUNKS and _ORIENTATION_KEYWORD.match(body)
        if is_text or name in _DISPLAY_CHUNKS or (verify_pixels and name in _REQUIRED_CHUNKS):
            if zlib.crc32(view[start + 4 : end - 4]) != int.from_bytes(view[end - 4 : end]):
                if name in _REQUIRED_CHUNKS:
                    raise ImageError("the PNG file is corrupt: a checksum does not match")
            elif is_text:
                with suppress(ValueError, zlib.error):
                    chunks.text_by_keyword.setdefault(*decode_png_text(name, bytes(body)))
            else:
                if name in _DISPLAY_CHUNKS:
                    chunks.body_by_name[name] = bytes(body)
                if name in _REQUIRED_CHUNKS or name == b"iCCP":
                    ranges.append([ranges.pop()[0] if ranges[-1][1] == start else start, end])
        start = end
    chunks.pixel_parts = [view[start:end] for start, end in ranges]
    return chunks


class _ConcatenatedFile(io.RawIOBase):
    """Reads a sequence of buffers as one file, without copying them."""

    def __init__(self, parts: list[memoryview]) -> None:
        """Start at the beginning of `parts`."""
        self._parts, self._position = parts, 0
        self._offsets = [0, *itertools.accumulate(map(len, parts))]

    def readable(self) -> bool:
        """Return True."""
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to `offset` from `whence`, and return the new position."""
        self._position = offset + (0, self._position, self._offsets[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` up to the end of the current part, and return the number of bytes read."""
        index = min(bisect.bisect(self._offsets, self._position), len(self._parts)) - 1
        block = self._parts[index][self._position - self._offsets[index] :][: len(buffer)]
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
