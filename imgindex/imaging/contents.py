"""Everything in an image file but its first image's pixels, to tell what deleting the file would lose."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from imgindex.imaging import tags as tag_values
from imgindex.imaging.containers import parse_container
from imgindex.imaging.containers.container import Container
from imgindex.imaging.pillow_plugins import translate_decoder_errors
from imgindex.imaging.samples import read_samples
from imgindex.imaging.tags import Tags

__all__ = [
    "FileContents",
    "have_different_capture_times",
    "list_missing_contents",
    "read_contents",
    "read_samples",
]

# Tags that every re-save regenerates. The container parsers have already dropped EXIF's other ones.
_TECHNICAL_TAG = re.compile(
    r"""xmp:(xap:(CreatorTool|ModifyDate|MetadataDate|Thumbnails)|dc:format|note:HasExtendedXMP
        |mm:(\w*DocumentID|InstanceID|History|DerivedFrom)
        |photoshop:(ColorMode|ICCProfile|LegacyIPTCDigest|EmbeddedXMPDigest)
        |tiff:(Image(Width|Length|Height)|[XY]Resolution|ResolutionUnit|Orientation|Software|DateTime|YCbCr\w+
            |BitsPerSample|Compression|PhotometricInterpretation|SamplesPerPixel|PlanarConfiguration)
        |exif:(Pixel[XY]Dimension|ColorSpace|\w+Version(ID)?|ComponentsConfiguration|CompressedBitsPerPixel)
        |\w+:NativeDigest|\{http://www.gimp.org/xmp/\}(API|Platform|TimeStamp|Version))
    |exif:306
    |iptc:(1:(0|20|22|90)|2:(0|65|70))
    |text:(software|signature|(date|exif|png|jpeg|tiff|icc|thumb):.*)""",
    re.VERBOSE,
)
# Whole comments, so that a user's text after an encoder's name still counts.
_ENCODER_COMMENT = re.compile(
    r"""CREATOR:\ gd-jpeg\ v[\d.]+\ \(using\ IJG\ JPEG\ v\d+\),\ (default\ quality|quality\ =\ \d+)
    |\{"shape":\ \[[\d,\ ]+\]\}  # tifffile
    |Lav[cf][\d.]+|CS=ITU601|AppleMark|Kakadu-v?[\d.]+|Optimized\ by\ JPEGmini\ [\w.]+\ 0x\w+
    |(Created|Made)\ with\ (The\ )?GIMP(\ on\ a\ Mac)?|Created\ by\ OpenJPEG\ version\ [\d.]+
    |File\ written\ by\ Adobe\ Photoshop.?\ [\d.]+
    |Intel\(R\)\ (IPP\ )?JPEG\ (Library|encoder)[^a-z]*(version[^a-z]*)?
    |LEAD\ Technologies\ Inc\.\ V[\d.]+|Compressed\ by\ jpeg-recompress
    |Handmade\ Software,\ Inc\.\ Image\ Alchemy\ v[\d.]+""",
    re.VERBOSE,
)
# Equivalent tags, whose values are compared whichever of them holds each.
_EQUIVALENT_TAGS = {
    "keywords": tag_values.KEYWORD_TAGS,
    "caption": tag_values.CAPTION_TAGS,
    "title": ("xmp:dc:title", "iptc:2:5", "exif:40091", "text:title"),
    "creator": ("xmp:dc:creator", "iptc:2:80", "exif:315", "exif:40093", "text:author"),
    "copyright": ("xmp:dc:rights", "iptc:2:116", "exif:33432", "text:copyright"),
    "comment": ("text:comment", "exif:37510", "exif:40092", "xmp:exif:UserComment"),
    "camera": tag_values.MAKE_TAGS + tag_values.MODEL_TAGS,
    "lens": tag_values.LENS_MAKE_TAGS + tag_values.LENS_TAGS,
}
# Labels for the other tags, which are compared by name and value. The first match wins.
_TAG_LABELS = {
    "GPS": r"gps:|xmp:exif:GPS",
    "face regions": r"xmp:.*Region",
    "color label": r"xmp:.*Label$",
    "develop settings": r"xmp:(camera-raw|.*darktable)",
    "Photoshop layers": r"exif:37724$",
    "georeferencing": r"exif:(33550|33922|34264|3473[567])$",
    "maker notes": r"exif:37500$",
    "exposure settings": r"exif:(3343[47]|348|37[34]|41)|xmp:(exif|aux)",
    "text": r"text:",
    "EXIF tags": r"exif:",
    "IPTC tags": r"iptc:",
    "XMP tags": r"xmp:",
    "malformed tags": r"",
}
_PRIORITY = [
    "sensor data",
    "frames",
    "pages",
    "motion video",
    "capture time",
    "GPS",
    "rating",
    *_EQUIVALENT_TAGS,
]


@dataclass(frozen=True)
class FileContents:
    """A file's encoding, and its content under short user-facing labels such as "GPS" or "depth map"."""

    format: str  # lower case, as in `read_file_metadata`
    frame_count: int
    bit_depth: int  # of each stored sample
    is_lossless: bool  # the encoding
    is_raw: bool
    capture_time: str | None  # ISO 8601, at the stored precision
    has_date: bool  # a capture time or an EXIF modification time, which is all that scanners write
    tags: dict[str, frozenset[Hashable]]  # another file holds these if it has a superset
    attachments: dict[str, bytes]  # SHA-256 digests, which another file must match


def read_contents(data: bytes) -> FileContents:
    """Parse the image file `data`, without decoding pixels. Raises ImageError if its structure is unclear."""
    container = Container(is_exhaustive=True)
    with translate_decoder_errors("file"):
        parse_container(data, container)
        tags = tag_values.read_tags(container)
        labeled_tags = _label_tags(tags)
    digests: defaultdict[str, hashlib._Hash] = defaultdict(hashlib.sha256)
    for label, block in container.blocks:
        digests[label].update(block)
    return FileContents(
        container.format,
        container.frame_count,
        container.bit_depth,
        container.is_lossless,
        is_raw=container.format == "raw",
        capture_time=next(iter(tag_values.list_times(tags, tag_values.CAPTURE_TIME_TAGS)), None),
        has_date="capture time" in labeled_tags or "exif:306" in tags,
        tags=labeled_tags,
        attachments={label: digest.digest() for label, digest in digests.items()},
    )


def list_missing_contents(holder: FileContents, other: FileContents) -> list[str]:
    """Return the labels of what `other` has and `holder` lacks or has differently, most important first."""
    labels = [
        label for label, values in other.tags.items() if not values <= holder.tags.get(label, frozenset())
    ]
    labels += [
        label for label, digest in other.attachments.items() if holder.attachments.get(label) != digest
    ]
    return [
        label
        for label in dict.fromkeys([*_PRIORITY, *other.attachments, *_TAG_LABELS, *labels])
        if label in labels
    ]


def have_different_capture_times(a: FileContents, b: FileContents) -> bool:
    """Return whether `a` and `b` both have a capture time, and these differ at the precision they share."""
    return any(x != y for x, y in zip(a.capture_time or "", b.capture_time or "", strict=False))


def _label_tags(tags: Tags) -> dict[str, frozenset[Hashable]]:
    """Group the values of all descriptive `tags` by label, in a form that survives a change of format."""
    labeled: defaultdict[str, set[Hashable]] = defaultdict(set)
    remaining = {name: values for name, values in tags.items() if not _TECHNICAL_TAG.fullmatch(name)}
    for name in tag_values.CAPTURE_TIME_TAGS + tag_values.CREATION_TIME_TAGS:
        times = tag_values.list_times(tags, (name,))
        if len(times) == len(remaining.get(name, ())):  # an invalid time stays, to be compared as text
            # A time implies its prefixes, so it holds a copy without the sub-seconds or the time of day.
            labeled["capture time"].update(time[:length] for time in times for length in (10, 16, 19, None))
            offsets = (re.search(r"[T ].*([-+]\d\d):?(\d\d)$", text) for text in remaining.pop(name, ()))
            labeled["time zone"].update(f"{match[1]}:{match[2]}" for match in offsets if match)
    if "exif:36867" in tags and "exif:36867" not in remaining:  # its sub-seconds are in the capture time
        remaining.pop("exif:37521", None)
    labeled["time zone"].update(remaining.pop("exif:36881", ()), remaining.pop("exif:36882", ()))
    positions = tag_values.list_positions(tags)
    labeled["GPS"].update((round(latitude, 6), round(longitude, 6)) for latitude, longitude in positions)
    if len(positions) == ("gps:2" in tags) + ("xmp:exif:GPSLatitude" in tags) > 0:
        remaining = {
            name: values for name, values in remaining.items() if name not in tag_values.COORDINATE_TAGS
        }
    for name in tag_values.RATING_TAGS:
        if ratings := tag_values.list_ratings({name: remaining.get(name, [])}):
            labeled["rating"].update(filter(None, ratings))  # 0 is "unrated"
            del remaining[name]
    for label, names in _EQUIVALENT_TAGS.items():
        values = (value for name in names for value in remaining.pop(name, ()))
        labeled[label].update(value for value in values if not _ENCODER_COMMENT.fullmatch(str(value)))
    for name, tag in remaining.items():
        label = next(label for label, pattern in _TAG_LABELS.items() if re.match(pattern, name))
        # The order of an XMP array matters. Other tags repeat when a file stores one block twice.
        labeled[label].update((name, value) for value in ([tuple(tag)] if name.startswith("xmp:") else tag))
    return {label: frozenset(values) for label, values in labeled.items() if values}
