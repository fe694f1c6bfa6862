"""The EXIF and XMP tags that change how an image is displayed."""

import re
from typing import NamedTuple

from imgindex.imaging.tiff_reader import INTEGER_TYPES, TiffReader

_ORIENTATION, _EXIF, _COLOR_SPACE, _INTEROPERABILITY, _INTEROPERABILITY_INDEX = 274, 34665, 40961, 40965, 1
_ADOBE_RGB, _UNCALIBRATED = 2, 0xFFFF
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])\b""")


class DisplayTags(NamedTuple):
    """What a file's tags say about displaying its pixels."""

    orientation: int = 1  # from 1 (upright) to 8
    is_adobe_rgb: bool = False


def read_display_tags(exif: bytes, xmp: bytes = b"", default_orientation: int = 1) -> DisplayTags:
    """Read `exif`, an EXIF block or a TIFF file, and the packet `xmp`. Either may be empty or corrupt.

    The orientation is EXIF's if it has one, else XMP's, else `default_orientation`.
    """
    exif, orientation, is_adobe_rgb = exif.removeprefix(b"Exif\0\0"), 0, False
    if exif.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        reader = TiffReader(exif)
        tags, _ = reader.read_directory(reader.first_offset, {_ORIENTATION, _EXIF}, INTEGER_TYPES)
        orientation = tags.get(_ORIENTATION, (0,))[0]
        is_adobe_rgb = _EXIF in tags and _declares_adobe_rgb(reader, tags[_EXIF][0])
    if not 1 <= orientation <= 8:
        orientation = int(match[1]) if (match := _XMP_ORIENTATION.search(xmp)) else default_orientation
    return DisplayTags(orientation, is_adobe_rgb)


def _declares_adobe_rgb(reader: TiffReader, offset: int) -> bool:
    """Return whether the EXIF directory at `offset` of `reader` declares Adobe RGB, as cameras do."""
    tags, _ = reader.read_directory(offset, {_COLOR_SPACE, _INTEROPERABILITY}, INTEGER_TYPES)
    color_space = tags.get(_COLOR_SPACE, (0,))[0]
    if color_space != _UNCALIBRATED or _INTEROPERABILITY not in tags:
        return color_space == _ADOBE_RGB
    tags, _ = reader.read_directory(tags[_INTEROPERABILITY][0], {_INTEROPERABILITY_INDEX})
    return tags.get(_INTEROPERABILITY_INDEX, b"")[:3] == b"R03"  # DCF's "option file"
