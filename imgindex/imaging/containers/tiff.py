"""TIFF files and EXIF blocks."""

import struct
from contextlib import suppress
from typing import Any

from imgindex.imaging.containers.container import Container
from imgindex.imaging.containers.photoshop import parse_resources
from imgindex.imaging.tiff_reader import TiffDirectory, TiffReader

_SUBFILE_TYPE, _BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLES, _SUBDIRECTORIES = 254, 258, 259, 262, 277, 330
_EXTRA_SAMPLES, _XMP, _IPTC, _PHOTOSHOP, _EXIF, _GPS = 338, 700, 33723, 34377, 34665, 34853
_MAKER_NOTE = 37500
_PIXEL_RANGES = (
    (273, 279),
    (324, 325),
    (513, 514),
)  # offsets and byte counts of strips, tiles and JPEG streams
_VOLATILE_TAGS = {273, 305, 306, 324, 513, _SUBDIRECTORIES, _EXIF, _GPS}  # offsets, software and time
_LOSSY_COMPRESSIONS = {6, 7, 34712, 34892, 50001, 50002, 52546}  # JPEG, JPEG 2000, WebP and JPEG XL
_COLOR_SAMPLE_COUNTS = {0: 1, 1: 1, 3: 1, 5: 4}  # by photometric interpretation; the others have 3
# What `read_file_metadata` uses. Decoding every tag would take several times as long.
_SUMMARY_TAGS = {*range(1, 5), 270, 271, 272, 18246, 36867, 36868, 40094, 42035, 42036}
_SUMMARY_TAGS |= {_XMP, _IPTC, _PHOTOSHOP, _EXIF, _GPS}
# Pixel layout, color encoding, resolution, orientation, software, modification time, versions and padding.
_TECHNICAL_TAGS = {*range(254, 260), *range(262, 267), 273, 274, *range(277, 285), 292, 293, 296, 297, 301}
_TECHNICAL_TAGS |= {305, 316, *range(317, 331), 332, *range(338, 342), 347, *range(512, 522), 11}
_TECHNICAL_TAGS |= {*range(529, 533), 769, 771, *range(20752, 20755), 34675, 36864, 36880, 37121, 37122}
_TECHNICAL_TAGS |= {37520, *range(40960, 40964), 40965, 42240, 59932, 59933}


def parse_exif(data: bytes, container: Container, group: str = "exif") -> None:
    """Add the tags of the EXIF block `data` to `container`. `group`, "exif" or "gps", is its root's."""
    try:
        reader = TiffReader(data.removeprefix(b"Exif\0\0"))
    except ValueError:
        container.add_block("malformed EXIF", data)
        return
    _add_tags(reader, reader.first_offset, container, group)
    if reader.is_malformed:
        container.add_block("malformed EXIF", data)


def _add_tags(
    reader: TiffReader, offset: int, container: Container, group: str, is_root: bool = True
) -> None:
    """Add the tags of `reader`'s directory at `offset` to `container`, under `group`.

    If `is_root`, also adds the EXIF and GPS directories that it points to.
    """
    tags, _ = reader.read_directory(offset, None if container.is_exhaustive else _SUMMARY_TAGS)
    for tag, value in tags.items():
        if group == "gps":
            if tag:  # 0 is the version
                container.exif.setdefault(f"gps:{tag}", []).append(value)
        elif tag in (_EXIF, _GPS):
            if is_root and isinstance(value[0], int):
                _add_tags(reader, value[0], container, "gps" if tag == _GPS else "exif", is_root=False)
        elif tag == _XMP and isinstance(value, bytes):
            container.xmp.append(value)
        elif tag == _IPTC:
            with suppress(struct.error):  # Photoshop declares these bytes as 32-bit integers
                is_bytes = isinstance(value, bytes)
                container.iptc.append(
                    value if is_bytes else struct.pack(f"{reader.byte_order}{len(value)}I", *value)
                )
        elif tag == _PHOTOSHOP and isinstance(value, bytes):
            parse_resources(value, container)
        elif tag not in _TECHNICAL_TAGS:
            if tag == _MAKER_NOTE and isinstance(value, bytes):
                value = reader.normalize_maker_note(value)
            container.exif.setdefault(f"exif:{tag}", []).append(value)


def parse_tiff(data: bytes, container: Container) -> None:
    """Add to `container` the first page's tags, the page count and all further images of the file `data`."""
    reader = TiffReader(data)
    _add_tags(reader, reader.first_offset, container, "exif")
    first, *others = reader.read_directories(None if container.is_exhaustive else {_SUBFILE_TYPE})
    # Subfile type 1 is a reduced copy of another directory's image.
    pages = [tags for tags in (first, *others) if tags.get(_SUBFILE_TYPE) != (1,)] or [first]
    container.frame_count = len(pages)
    if not container.is_exhaustive:
        return
    if pages[0] is not first:  # the tags that were added are a thumbnail's, not the main image's
        container.add_block("TIFF subimages", data)
        first = pages[0]
    container.bit_depth = max(first.get(_BITS, [1]))
    container.is_lossless = first.get(_COMPRESSION, [1])[0] not in _LOSSY_COMPRESSIONS
    color_count = _COLOR_SAMPLE_COUNTS.get(first.get(_PHOTOMETRIC, [2])[0], 3)
    alpha_count = first.get(_EXTRA_SAMPLES, [2])[0] in (1, 2)
    has_extra_channels = first.get(_SAMPLES, [1])[0] > color_count + alpha_count
    for tags in first, *others:
        ranges = _list_pixel_ranges(tags)
        reader.end_offset = max([reader.end_offset, *(end for _, end in ranges)])
        if len(pages) > 1 or has_extra_channels:
            # The first page's descriptive tags are compared one by one, and the others' as part of the page.
            included = (tags.keys() & _TECHNICAL_TAGS if tags is first else tags.keys()) - _VOLATILE_TAGS
            layout = [(tag, tags[tag]) for tag in sorted(included)]
            if tags is not first:
                layout += [
                    (tag, reader.read_directory(tags[tag][0])[0]) for tag in (_EXIF, _GPS) if tag in tags
                ]
            pixels = (memoryview(data)[start:end] for start, end in ranges)
            container.add_block(
                "pages" if len(pages) > 1 else "extra channels", repr(layout).encode(), *pixels
            )
    if reader.is_malformed:
        container.add_block("malformed tags", data)
    container.add_trailer(data, reader.end_offset)


def _list_pixel_ranges(tags: TiffDirectory) -> list[tuple[Any, Any]]:
    """Return the (start, end) file offsets of the image data of the directory `tags`."""
    return [
        (start, start + length)
        for offsets, lengths in _PIXEL_RANGES
        for start, length in zip(tags.get(offsets, ()), tags.get(lengths, ()), strict=False)
    ]
