"""Photoshop's image resources, which JPEG, TIFF and PNG files embed, and the layout of its own files."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from imgindex.imaging.containers.container import Container

_IPTC, _XMP, _PATHS = 1028, 1060, range(2000, 3000)
# Resolution, print and display settings, thumbnails, the ICC profile, versions and digests.
_TECHNICAL_RESOURCES = {1005, 1010, 1011, *range(1012, 1018), 1024, 1026, 1030, 1033, 1036, 1037, 1039, 1041}
_TECHNICAL_RESOURCES |= {1044, 1049, 1057, 1061, 1062, 1064, 1069, 1072, 1077, 1082, 1083, 1092, 10000}
_TRANSPARENCY_KEY = re.compile(rb"8B(?:IM|64)Mt(?:rn|16|32)")
_GUIDES, _EMPTY_GUIDES_BYTES = 1032, 16
_SLICES, _SINGLE_SLICE = 1050, re.compile(rb"\0\0\0\x01\0{12}")


class PsdLayout(NamedTuple):
    """The header and sections of a PSD or PSB file."""

    is_large: bool  # PSB, whose lengths are twice as wide
    channel_count: int
    height: int
    width: int
    bit_depth: int
    color_mode: int
    resources: bytes
    has_transparency: bool  # whether the first extra channel is the composite's alpha
    composite_offset: int


def read_psd_layout(data: bytes) -> PsdLayout:
    """Locate the sections of the PSD or PSB file `data`. Raises ValueError if it is truncated."""
    is_large = data[5] == 2
    length_bytes, offset, sections = 8 if is_large else 4, 26, []
    for size in 4, 4, length_bytes:  # the palette, the resources and the layers
        start = offset + size
        offset = start + int.from_bytes(data[offset:start])
        sections.append((start, offset))
    if offset + 2 > len(data):
        raise ValueError("truncated before the composite image")
    _, resource_range, (start, end) = sections
    # An 8-bit file marks transparency by a negative layer count, and a deeper one by a tagged block.
    has_layers = start < end and any(data[start : start + length_bytes])
    has_transparency = (
        data[start + length_bytes] >= 0x80 if has_layers else bool(_TRANSPARENCY_KEY.search(data, start, end))
    )
    channel_count, height, width, bit_depth, color_mode = struct.unpack_from(">HIIHH", data, 12)
    resources = data[slice(*resource_range)]
    return PsdLayout(
        is_large, channel_count, height, width, bit_depth, color_mode, resources, has_transparency, offset
    )


def iterate_resources(data: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Yield the id, the body, and the start and end offsets of each resource in the sequence `data`."""
    offset = 0
    while data.startswith(b"8BIM", offset) and offset + 12 <= len(data):
        resource_id, name_length = struct.unpack_from(">HB", data, offset + 4)
        start = offset + 12 + (name_length & ~1)
        end = start + int.from_bytes(data[start - 4 : start])
        yield resource_id, data[start:end], offset, end
        offset = end + (end - start) % 2


def parse_resources(data: bytes, container: Container) -> None:
    """Add the sequence of resources in `data` to `container`."""
    offset = 0
    for resource_id, body, start, end in iterate_resources(data):
        if resource_id == _IPTC:
            container.iptc.append(body)
        elif resource_id == _XMP:
            container.xmp.append(body)
        elif not _is_technical(resource_id, body):
            container.add_block(
                "Photoshop paths" if resource_id in _PATHS else "Photoshop data", data[start:end]
            )
        offset = end + len(body) % 2
    if remainder := data[offset:].strip(b"\0"):
        container.add_block("Photoshop data", remainder)


def _is_technical(resource_id: int, body: bytes) -> bool:
    """Return whether every save regenerates resource `resource_id`, or its `body` is the default."""
    if resource_id == _GUIDES:
        return len(body) <= _EMPTY_GUIDES_BYTES
    if resource_id == _SLICES:  # the slice count follows the bounds and a UTF-16 name
        return bool(_SINGLE_SLICE.match(body, 24 + 2 * int.from_bytes(body[20:24])))
    return resource_id in _TECHNICAL_RESOURCES or not any(body)
