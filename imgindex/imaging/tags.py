"""Merges a container's EXIF, XMP, IPTC and text into one mapping, and interprets its values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from xml.etree import ElementTree

from imgindex.imaging.containers.container import Container

# From a name such as "exif:271", "gps:2", "iptc:2:25", "text:comment" or "xmp:dc:subject" to its values.
type Tags = dict[str, list[Any]]

# The tags that hold each field, by precedence.
CAPTURE_TIME_TAGS = "exif:36867", "xmp:exif:DateTimeOriginal", "xmp:photoshop:DateCreated", "iptc:2:55"
CREATION_TIME_TAGS = "exif:36868", "xmp:xap:CreateDate", "xmp:exif:DateTimeDigitized", "iptc:2:62"
MAKE_TAGS = ("exif:271", "xmp:tiff:Make", "text:make")
MODEL_TAGS = ("exif:272", "xmp:tiff:Model", "text:model")
LENS_MAKE_TAGS = "exif:42035", "xmp:exifEX:LensMake"
LENS_TAGS = "exif:42036", "xmp:exifEX:LensModel", "xmp:aux:Lens"
RATING_TAGS = "xmp:xap:Rating", "exif:18246"
KEYWORD_TAGS = "xmp:dc:subject", "iptc:2:25", "exif:40094"
CAPTION_TAGS = "xmp:dc:description", "iptc:2:120", "exif:270", "text:description"
COORDINATE_TAGS = "gps:1", "gps:2", "gps:3", "gps:4", "xmp:exif:GPSLatitude", "xmp:exif:GPSLongitude"

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_XMP_NAME = re.compile(r"\{(?:http://(?:ns\.adobe\.com|purl\.org)/(?:.*/)?([a-zA-Z][\w-]*)/[\d./]*)\}(.*)")
_EXIF_EX_NAMESPACE = "{http://cipa.jp/exif/1.0/}"
_WINDOWS_TAGS = {f"exif:{tag}" for tag in range(40091, 40096)}  # UTF-16
_TIME = re.compile(r"(\d{4})(?:[-:/]?(\d\d)(?:[-:/]?(\d\d)(?:[T ](\d\d):?(\d\d)(?::?(\d\d)(\.\d+)?)?)?)?)?")
_XMP_COORDINATE = re.compile(r"(-?[\d.]+)(?:,([\d.]+))?(?:,([\d.]+))?([NSEW]?)")
_CAMERA_CAPTION = re.compile(r"(\w+ )?DIGITAL CAMERA|SONY DSC|default|Exif_JPEG_\w+")


def read_tags(container: Container) -> Tags:
    """Return the non-empty tags of `container`. A malformed XMP or IPTC block is kept under "malformed"."""
    pairs = [(name, value) for name, values in container.exif.items() for value in values]
    pairs += [(f"text:{keyword}", text) for keyword, text in container.texts]
    for parse_block, blocks in (_parse_xmp, container.xmp), (_parse_iptc, container.iptc):
        for block in blocks:
            try:
                pairs.extend(parse_block(block))
            except ValueError, LookupError, ElementTree.ParseError, RecursionError:
                pairs.append(("malformed", block))
    tags: Tags = {}
    for name, value in pairs:
        if isinstance(value, bytes):
            value = _decode_text(name, value)
        if value:
            tags.setdefault(name, []).extend(
                value.split(";") if name == "exif:40094" and isinstance(value, str) else [value]
            )
    for date_name, time_name in ("iptc:2:55", "iptc:2:60"), ("iptc:2:62", "iptc:2:63"):
        if date_name in tags and time_name in tags:
            tags[date_name][0] += "T" + tags.pop(time_name)[0]
    return tags


def _decode_text(name: str, value: bytes) -> str:
    """Decode and strip the `value` of the tag `name`: UTF-16 for Windows tags, else UTF-8 or Latin-1."""
    if name in _WINDOWS_TAGS:
        return value.decode("utf-16-le", "replace").strip("\0 ")
    if name == "exif:37510":  # the user comment starts with the name of its encoding
        value = value.removeprefix(b"ASCII\0\0\0").removeprefix(b"UNICODE\0")
    value = value.strip(b"\0 \t\r\n")
    try:
        return value.decode()
    except UnicodeDecodeError:  # IPTC's default encoding, and PNG's
        return value.decode("latin-1")


def _parse_iptc(block: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the tag name and value of each IPTC dataset in `block`. Raises ValueError if malformed."""
    offset = 0
    while block.startswith(b"\x1c", offset):
        start, length = offset + 5, int.from_bytes(block[offset + 3 : offset + 5])
        if length & 0x8000:  # then the other bits give the size of the length field
            start += length & 0x7FFF
            length = int.from_bytes(block[offset + 5 : start])
        yield f"iptc:{block[offset + 1]}:{block[offset + 2]}", block[start : start + length]
        offset = start + length
    if any(block[offset:]):
        raise ValueError(f"there is no IPTC dataset at offset {offset}")


def _parse_xmp(packet: bytes) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each property in the XMP `packet`, once for each item of an array."""
    root = ElementTree.fromstring(packet.strip(b"\0 \t\r\n"))
    if (rdf := next(root.iter(_RDF + "RDF"), None)) is None:
        raise ValueError("the XMP packet has no rdf:RDF element")
    for description in rdf:
        for name, value in description.items():
            if not name.startswith(_RDF) and name != "about":
                yield _abbreviate_name(name), value.strip()
        for element in description:
            is_array = len(element) == 1 and element[0].tag in (_RDF + "Bag", _RDF + "Seq", _RDF + "Alt")
            items = (
                sorted(element[0], key=lambda item: item.get(_XML_LANGUAGE) != "x-default")
                if is_array
                else [element]
            )
            name = _abbreviate_name(element.tag)
            yield from ((name, _convert_xmp_value(item)) for item in items)


def _abbreviate_name(name: str) -> str:
    """Convert a `name` such as "{http://purl.org/dc/elements/1.1/}subject" to "xmp:dc:subject"."""
    if match := _XMP_NAME.fullmatch(name.replace("/dc/elements/", "/dc/")):
        return f"xmp:{match[1]}:{match[2]}"
    return "xmp:" + name.replace(_EXIF_EX_NAMESPACE, "exifEX:")


def _convert_xmp_value(element: ElementTree.Element) -> Any:
    """Return `element` as text or nested tuples, equal for a structure's attribute and element forms."""
    if len(element) == 1 and element[0].tag == _RDF + "Description":
        element = element[0]
    fields = [item for item in element.items() if item[0] not in (_XML_LANGUAGE, _RDF + "parseType")]
    fields += [(child.tag, _convert_xmp_value(child)) for child in element]
    if text := (element.text or "").strip():
        fields.append(("", text))
    return text if len(fields) == bool(text) else tuple(sorted(fields, key=lambda field: field[0]))


def list_texts(tags: Tags, names: tuple[str, ...]) -> list[str]:
    """Return the non-empty text values in `tags` of the tags `names`, in that order."""
    values = (value for name in names for value in tags.get(name, ()) if isinstance(value, str))
    return [text for value in values if (text := value.partition("\0")[0].strip())]


def list_captions(tags: Tags) -> list[str]:
    """Return the captions in `tags` by precedence, without the placeholders that cameras write."""
    return [text for text in list_texts(tags, CAPTION_TAGS) if not _CAMERA_CAPTION.fullmatch(text)]


def list_ratings(tags: Tags) -> list[float]:
    """Return the ratings in `tags` by precedence, from -1 (rejected) to 5."""
    ratings = []
    for value in (value for name in RATING_TAGS for value in tags.get(name, ())):
        with suppress(ValueError, TypeError):
            if -1 <= (rating := float(value if isinstance(value, str) else value[0])) <= 5:
                ratings.append(int(rating) if rating.is_integer() else rating)
    return ratings


def list_times(tags: Tags, names: tuple[str, ...]) -> list[str]:
    """Return the valid local times in `tags` under `names`, in ISO 8601 and at their stored precision."""
    times = []
    for name in names:
        for match in filter(None, map(_TIME.match, list_texts(tags, (name,)))):
            *parts, fraction = match.groups("")
            with suppress(ValueError):
                datetime(*(int(part or 1) for part in parts))  # type: ignore[arg-type]
                if name == "exif:36867" and parts[-1] and not fraction:
                    fraction = next(
                        (f".{text}" for text in list_texts(tags, ("exif:37521",)) if text.isdigit()), ""
                    )
                separators = "", "-", "-", "T", ":", ":"
                times.append("".join(a + b for a, b in zip(separators, parts, strict=True) if b) + fraction)
    return times


def list_positions(tags: Tags) -> list[tuple[float, float]]:
    """Return the valid (latitude, longitude) pairs in `tags`, in signed degrees: EXIF's, then XMP's."""
    candidates = []
    with suppress(KeyError):
        candidates.append([(tags[f"gps:{tag}"][0], tags.get(f"gps:{tag - 1}", [""])[0]) for tag in (2, 4)])
    matches = [_XMP_COORDINATE.fullmatch(text) for text in list_texts(tags, COORDINATE_TAGS[4:])]
    if len(matches) == 2 and all(matches):
        candidates.append([(match.groups("0")[:3], match[4]) for match in matches if match])
    positions = []
    for candidate in candidates:
        with suppress(ValueError, TypeError):
            latitude, longitude = (_convert_degrees(*coordinate) for coordinate in candidate)
            # Receivers without a fix write zeros.
            if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):
                positions.append((latitude, longitude))
    return positions


def _convert_degrees(parts: Any, hemisphere: str) -> float:
    """Convert `parts` (degrees, minutes, seconds) to degrees signed by `hemisphere`, to about 1 cm."""
    if not isinstance(parts, tuple):
        raise TypeError(f"parts must be a tuple, got {parts!r}")
    degrees = sum(float(part) / 60**index for index, part in enumerate(parts[:3]))
    return round(-abs(degrees) if hemisphere in ("S", "W", "s", "w") else degrees, 7)
