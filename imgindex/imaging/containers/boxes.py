"""The formats made of ISO boxes: HEIC, AVIF, JPEG 2000, JPEG XL and Canon's CR3."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from imgindex.imaging.containers.container import Container
from imgindex.imaging.containers.tiff import parse_exif

_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_IPTC_UUID = bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38")
_CANON_UUID = bytes.fromhex("85c0b687820f11e08111f4ce462b6a48")
_EXIF_UUIDS = b"JpgTiffExif->JP2", bytes.fromhex("0537cdab9d0c4431a72afa561f2a113e")
_TECHNICAL_BOXES = {b"ftyp", b"jP  ", b"jp2h", b"rreq", b"mdat"}
_IMAGE_ITEM_TYPES = {b"hvc1", b"av01", b"grid", b"iden", b"iovl", b"jpeg", b"avc1", b"unci"}
_ALPHA_TYPES = b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1"
_AUXILIARY_LABELS = {b"gainmap": "HDR gain map", b"depth": "depth map", b"auxid:2": "depth map"}
_MAX_COMPRESSED_BOX_BYTES = 16 << 20  # once decompressed
_START_OF_TILE, _IMAGE_SIZE, _CODING_STYLE, _COMMENT = 0xFF90, 0xFF51, 0xFF52, 0xFF64


class _Cursor:
    """Reads consecutive big-endian integers."""

    def __init__(self, data: memoryview, offset: int) -> None:
        self.data, self.offset = data, offset

    def read_integer(self, size: int) -> int:
        """Return the next `size` bytes as a big-endian integer, and advance past them."""
        self.offset += size
        if self.offset > len(self.data):
            raise ValueError(f"a field ends at offset {self.offset} of a box of {len(self.data)} bytes")
        return int.from_bytes(self.data[self.offset - size : self.offset])


def _iterate_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and body of each box in `data`, then any remainder under the type b""."""
    offset = 0
    while offset + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, offset)
        header_size = 16 if size == 1 else 8
        size = int.from_bytes(data[offset + 8 : offset + 16]) if size == 1 else size or len(data) - offset
        if not (header_size <= size <= len(data) - offset and name.replace(b" ", b"").isalnum()):
            break
        yield name, data[offset + header_size : offset + size]
        offset += size
    if offset < len(data):
        yield b"", data[offset:]


def find_box(data: memoryview, *path: bytes) -> memoryview:
    """Return the body of the first box in `data` along the nested types in `path`, or an empty view."""
    for expected_name in path:
        data = next((body for name, body in _iterate_boxes(data) if name == expected_name), data[:0])
    return data


def is_box_truncated(data: bytes) -> bool:
    """Return whether the file `data` ends within its media data box."""
    return any(not name and body[4:8] == b"mdat" for name, body in _iterate_boxes(memoryview(data)))


class HeifItems:
    """The items of a HEIC or AVIF file. The dictionaries are keyed by item id."""

    def __init__(self, file: memoryview) -> None:
        """Parse the meta box of `file`. Raises ValueError or LookupError if it is missing or malformed."""
        self._meta = meta = dict(_iterate_boxes(find_box(file, b"meta")[4:]))
        self._file, self.primary = file, int.from_bytes(meta[b"pitm"][4:])
        self.references, self.properties = (
            _read_references(meta.get(b"iref")),
            _read_properties(meta[b"iprp"]),
        )

    @cached_property
    def extents(self) -> defaultdict[int, list[memoryview]]:
        """Each item's byte ranges in the file."""
        return _read_extents(self._file, self._meta)

    def iterate_entries(self) -> Iterator[tuple[int, bytes, memoryview]]:
        """Yield the id, the type and the body of the infe box of each item."""
        for _, entry in _iterate_boxes(self._meta[b"iinf"][8 if self._meta[b"iinf"][0] else 6 :]):
            cursor = _Cursor(entry, 4)
            item = cursor.read_integer(4 if entry[0] > 2 else 2)
            yield item, bytes(entry[cursor.offset + 2 : cursor.offset + 6]), entry

    def get_primary_properties(self) -> dict[bytes, memoryview]:
        """Return the primary image's property boxes by type, with the color boxes of its first tile."""
        tile = self.references[b"dimg"].get(self.primary, [self.primary])[0]
        colors = {name: body for name, body in self.properties[tile].items() if name in (b"nclx", b"prof")}
        return colors | self.properties[self.primary]

    def set_primary(self, item: int) -> None:
        """Make `item` the visible primary image, by editing the file, which must be writable."""
        self._meta[b"pitm"][4:] = item.to_bytes(len(self._meta[b"pitm"]) - 4)
        for each_item, _, entry in self.iterate_entries():
            entry[3] = entry[3] & ~1 | (each_item != item)  # the "hidden" flag


def _add_top_level_box(name: bytes, body: memoryview, container: Container) -> None:
    """Add the `body` of a box of type `name` to `container`, unless it only describes the encoding."""
    uuid = bytes(body[:16]) if name == b"uuid" else None
    if uuid == _XMP_UUID:
        container.xmp.append(bytes(body[16:]))
    elif uuid == _IPTC_UUID:
        container.iptc.append(bytes(body[16:]))
    elif uuid in _EXIF_UUIDS:
        parse_exif(bytes(body[16:]), container)
    elif name in (b"", b"free", b"skip"):
        container.add_trailer(bytes(body), 0)
    elif name not in _TECHNICAL_BOXES:
        container.add_block("motion video" if name == b"mpvd" else f"{name.decode().strip()} box", body)


def parse_cr3(data: bytes, container: Container) -> None:
    """Add the top-level boxes and the EXIF of the Canon CR3 file `data` to `container`."""
    for name, body in _iterate_boxes(memoryview(data)):
        _add_top_level_box(name, body, container)
    for name, body in _iterate_boxes(find_box(memoryview(data), b"moov")):
        if name == b"uuid" and body[:16] == _CANON_UUID:
            for box_name, group in (b"CMT1", "exif"), (b"CMT2", "exif"), (b"CMT4", "gps"):
                parse_exif(bytes(find_box(body[16:], box_name)), container, group)


def parse_jpeg2000(data: bytes, container: Container) -> None:
    """Add the boxes and coding parameters of the JPEG 2000 file or codestream `data` to `container`."""
    view, codestreams = memoryview(data), []
    for name, body in [(b"jp2c", view)] if data.startswith(b"\xff\x4f") else _iterate_boxes(view):
        if name == b"jp2c":
            codestreams.append(body)
        else:
            _add_top_level_box(name, body, container)
    container.add_block("second picture", *codestreams[1:])
    stream, end = codestreams[0], 2
    while (header := struct.unpack_from(">HH", stream, end))[0] != _START_OF_TILE:
        body, end = stream[end + 4 : end + 2 + header[1]], end + 2 + header[1]
        if header[0] == _IMAGE_SIZE:
            container.bit_depth = max(depth & 0x7F for depth in body[36::3]) + 1
        elif header[0] == _CODING_STYLE:
            container.is_lossless = body[9] == 1  # the reversible wavelet
        elif header[0] == _COMMENT:
            container.texts.append(("comment", bytes(body[2:])))
    while stream[end : end + 2] == _START_OF_TILE.to_bytes(2):
        end += int.from_bytes(stream[end + 6 : end + 10]) or len(stream)  # a length of 0 means "to the end"
    container.add_trailer(bytes(stream[end + 2 :]), 0)


def parse_jpeg_xl(data: bytes, container: Container) -> None:
    """Add the boxes of the JPEG XL file `data` to `container`, and its codestream as one block.

    The decoder merges a codestream's layers, so it is not known to hold only the decoded image.
    """
    import imagecodecs

    view, is_transcoded = memoryview(data), False
    for name, body in [(b"jxlc", view)] if data.startswith(b"\xff") else _iterate_boxes(view):
        if name == b"brob" and body[:4] in (b"Exif", b"xml "):  # a compressed box
            text = imagecodecs.brotli_decode(body[4:], out=_MAX_COMPRESSED_BOX_BYTES)
            name, body = bytes(body[:4]), memoryview(text)
        is_transcoded |= name == b"jbrd"
        if name == b"Exif":
            _parse_exif_box(bytes(body), container)
        elif name == b"xml ":
            container.xmp.append(bytes(body))
        elif name in (b"jxlc", b"jxlp", b"jbrd"):
            container.add_block("JPEG XL codestream", body)
        elif name not in (b"JXL ", b"jxll"):
            _add_top_level_box(name, body, container)
    header = imagecodecs.jpegxl_info(data)
    container.frame_count, container.bit_depth = header["frames"], header["bitspersample"]
    container.is_lossless = not (header["xyb"] or is_transcoded)


def _parse_exif_box(body: bytes, container: Container) -> None:
    """Add the tags in `body`, the offset of an EXIF block followed by that block, to `container`."""
    parse_exif(body[4 + int.from_bytes(body[:4]) :], container)


def parse_heif(data: bytes, container: Container) -> None:
    """Add the boxes, items and frames of the HEIC or AVIF file `data` to `container`."""
    view, container.is_lossless = memoryview(data), False
    for name, body in _iterate_boxes(view):
        if name == b"moov":
            sample_sizes = find_box(body, b"trak", b"mdia", b"minf", b"stbl", b"stsz")
            container.frame_count = max(int.from_bytes(sample_sizes[8:12]), 1)
            container.add_block("frames", data)
        elif name != b"meta":
            _add_top_level_box(name, body, container)
    if find_box(view, b"meta")[4:]:
        items = HeifItems(view)
        _add_items(items, container)
        if container.format == "avif" and b"clap" in items.properties[items.primary]:
            container.add_block("cropped area", data)


def _add_items(items: HeifItems, container: Container) -> None:
    """Add `items` to `container`, except the primary image, its tiles, alpha and thumbnails."""
    primary, extents, references, properties = (
        items.primary,
        items.extents,
        items.references,
        items.properties,
    )
    auxiliary_types = {item: bytes(boxes.get(b"auxC", b"")) for item, boxes in properties.items()}
    primary_items = {primary, *references[b"thmb"]}
    for item, targets in references[b"auxl"].items():
        if primary in targets and auxiliary_types.get(item, b"")[4:].startswith(_ALPHA_TYPES):
            primary_items.add(item)
    primary_items.update(*(references[b"dimg"].get(item, ()) for item in list(primary_items)))
    container.bit_depth = max(
        _get_bit_depth(properties[item]) for item in primary_items - set(references[b"thmb"])
    )
    tiles, image_count = set().union(*references[b"dimg"].values()), 1
    for item, item_type, entry in items.iterate_entries():
        describes_primary = primary in references[b"cdsc"].get(item, [primary])
        if item in primary_items:
            continue
        if item_type == b"Exif" and describes_primary:
            _parse_exif_box(b"".join(extents[item]), container)
        elif item_type == b"mime" and describes_primary and b"application/rdf+xml" in bytes(entry):
            container.xmp.append(b"".join(extents[item]))
        else:
            labels = (
                label for key, label in _AUXILIARY_LABELS.items() if key in auxiliary_types.get(item, b"")
            )
            label = next(labels, "HDR gain map" if item_type == b"tmap" else "embedded items")
            is_hidden = entry[3] & 1 or item in tiles or item in references[b"auxl"]
            if item_type in _IMAGE_ITEM_TYPES and not is_hidden:
                label, image_count = "frames", image_count + 1
            container.add_block(label, *extents[item], *properties[item].values())
    container.frame_count = max(container.frame_count, image_count)
    for item in primary_items:
        if description := properties[item].get(b"udes"):
            container.add_block("description", description)


def _read_extents(file: memoryview, meta: dict[bytes, memoryview]) -> defaultdict[int, list[memoryview]]:
    """Return each item's byte ranges in `file`, by item id. `meta` holds the meta box's children."""
    extents, version, cursor = defaultdict(list), meta[b"iloc"][0], _Cursor(meta[b"iloc"], 4)
    offset_size, length_size = divmod(cursor.read_integer(1), 16)
    base_size, index_size = divmod(cursor.read_integer(1), 16)
    id_size = 4 if version == 2 else 2
    for _ in range(cursor.read_integer(id_size)):
        item = cursor.read_integer(id_size)
        source = (file, meta.get(b"idat", file[:0]))[cursor.read_integer(2 if version else 0)]
        cursor.read_integer(2)  # the data reference index
        base, extent_count = cursor.read_integer(base_size), cursor.read_integer(2)
        for _ in range(extent_count if offset_size or length_size else min(extent_count, 1)):
            cursor.read_integer(index_size if version else 0)
            start = base + cursor.read_integer(offset_size)
            extents[item].append(source[start : start + (cursor.read_integer(length_size) or len(source))])
    return extents


def _read_references(box: memoryview | None) -> defaultdict[bytes, dict[int, list[int]]]:
    """Return the target item ids in the iref `box`, by reference type and source item id."""
    references: defaultdict[bytes, dict[int, list[int]]] = defaultdict(dict)
    if box:
        id_size = 4 if box[0] else 2
        for name, body in _iterate_boxes(box[4:]):
            cursor = _Cursor(body, 0)
            targets = references[name].setdefault(cursor.read_integer(id_size), [])
            targets += [cursor.read_integer(id_size) for _ in range(cursor.read_integer(2))]
    return references


def _read_properties(box: memoryview) -> defaultdict[int, dict[bytes, memoryview]]:
    """Return the property boxes in the iprp `box`, by item id and type.

    An item can have two colr boxes, which are told apart as "nclx" and "prof".
    """
    properties: defaultdict[int, dict[bytes, memoryview]] = defaultdict(dict)
    definitions = [
        ((b"nclx" if body[:4] == b"nclx" else b"prof") if name == b"colr" else name, body)
        for name, body in _iterate_boxes(find_box(box, b"ipco"))
    ]
    for associations in (body for name, body in _iterate_boxes(box) if name == b"ipma"):
        cursor = _Cursor(associations, 4)
        index_size, index_mask = (2, 0x7FFF) if associations[3] & 1 else (1, 0x7F)
        for _ in range(cursor.read_integer(4)):
            item = cursor.read_integer(4 if associations[0] else 2)
            indexes = [cursor.read_integer(index_size) & index_mask for _ in range(cursor.read_integer(1))]
            properties[item].update(definitions[index - 1] for index in indexes if index)
    return properties


def _get_bit_depth(properties: dict[bytes, memoryview]) -> int:
    """Return the luma bit depth in the HEVC or AV1 configuration among an item's `properties`, or 8."""
    if hevc := properties.get(b"hvcC"):
        return 8 + (hevc[17] & 7)
    if (av1 := properties.get(b"av1C")) and av1[2] & 0x40:
        return 12 if av1[2] & 0x20 else 10
    return 8
