"""PNM, TGA and ICO: a short header, then pixels."""

import re
import struct
from typing import NamedTuple

from imgindex.imaging.containers.container import Container

_PNM_FIELD = re.compile(rb"(?:\s|#[^\r\n]*+)++(\d{1,10})")
_PNM_COMMENT = re.compile(rb"#([^\r\n]*)")
_TGA_HEADER = struct.Struct("<BBB2xHB4xHHB")
_TGA_HEADER_BYTES, _TGA_RUN_LENGTH_FLAG = 18, 8
_TGA_EMPTY_FOOTER = bytes(8) + b"TRUEVISION-XFILE.\0"


class PnmHeader(NamedTuple):
    """The header of a PBM, PGM or PPM file."""

    shape: tuple[int, int, int]  # height, width and channels
    max_value: int
    pixel_offset: int
    end_offset: int | None  # of the first image; None if its samples are text or single bits


def read_pnm_header(data: bytes) -> PnmHeader:
    """Parse the header of the PNM file `data`. Raises ValueError if it is malformed."""
    variant, offset, fields = data[1:2], 2, []
    for _ in range(2 if variant in b"14" else 3):
        if not (match := _PNM_FIELD.match(data, offset)):
            raise ValueError(f"there is no header field at offset {offset}")
        fields.append(int(match[1]))
        offset = match.end()
    width, height, max_value = [*fields, 1][:3]
    if not 0 < max_value < 65536:
        raise ValueError(f"the maximum sample value must be from 1 to 65535, got {max_value}")
    channel_count = 3 if variant in b"36" else 1
    size = height * width * channel_count * (1 if max_value < 256 else 2)
    end_offset = offset + 1 + size if variant in b"56" else None
    return PnmHeader((height, width, channel_count), max_value, offset + 1, end_offset)


def parse_pnm(data: bytes, container: Container) -> None:
    """Add the comments of the PNM file `data` to `container`, and whatever follows its first image."""
    header = read_pnm_header(data)
    container.bit_depth = header.max_value.bit_length()
    container.texts += [("comment", text) for text in _PNM_COMMENT.findall(data, 0, header.pixel_offset)]
    if header.end_offset is None:
        container.add_block("PNM data", data)
    else:
        container.add_trailer(data, header.end_offset)


def parse_tga(data: bytes, container: Container) -> None:
    """Add the ID field and the extension and developer areas of the TGA file `data` to `container`."""
    id_bytes, _, image_type, color_count, color_bits, width, height, bits = _TGA_HEADER.unpack_from(data)
    container.texts.append(("comment", data[_TGA_HEADER_BYTES : _TGA_HEADER_BYTES + id_bytes]))
    end = _TGA_HEADER_BYTES + id_bytes + color_count * -(-color_bits // 8) + width * height * -(-bits // 8)
    if image_type & _TGA_RUN_LENGTH_FLAG:  # only decoding finds the end of the pixels
        container.add_block("TGA data", data)
    elif memoryview(data)[end:] != _TGA_EMPTY_FOOTER:
        container.add_trailer(data, end)


def parse_ico(data: bytes, container: Container) -> None:
    """Add the ICO file `data` to `container` as one block, since its sizes may differ in content."""
    container.add_block("icon sizes", data)
