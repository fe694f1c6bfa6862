"""JPEG's marker segments."""

from imgindex.imaging import formats
from imgindex.imaging.containers.container import Container
from imgindex.imaging.containers.photoshop import parse_resources
from imgindex.imaging.containers.tiff import parse_exif

_APP0, _APP1, _APP13, _COMMENT = 0xE0, 0xE1, 0xED, 0xFE
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
# MPF is only an index of the images in the trailer.
_TECHNICAL_PREFIXES = b"JFIF\0", b"JFXX\0", b"AVI1", b"ICC_PROFILE\0", b"Adobe\0", b"Adobe\1", b"MPF\0"
_DUCKY_QUALITY_BYTES = 15  # a Ducky segment of this size holds only the encoder's quality setting
_SEGMENT_LABELS = {
    b"http://ns.adobe.com/xmp/extension/": "extended XMP",
    b"JP": "content credentials",
    b"FLIR": "thermal data",
    b"urn:iso:std:iso:ts:21496": "HDR gain map",
}


def parse_jpeg(data: bytes, container: Container) -> None:
    """Add the segments of `data` to `container`: up to the first scan, or all if it `is_exhaustive`."""
    container.is_lossless, resources = False, b""
    for marker, start, end in formats.iterate_jpeg_segments(data):
        if marker == formats.JPEG_END:
            container.add_trailer(data, end)
            break
        if marker == formats.JPEG_SCAN and not container.is_exhaustive:
            break
        if marker < _APP0:
            if marker in formats.JPEG_FRAMES:
                container.bit_depth, container.is_lossless = data[start], marker in formats.JPEG_LOSSLESS
        elif marker == _APP1 and data.startswith(b"Exif\0", start):
            parse_exif(data[start + 6 : end], container)
        elif marker == _APP1 and data.startswith(formats.JPEG_XMP_PREFIX, start):
            container.xmp.append(data[start + len(formats.JPEG_XMP_PREFIX) : end])
        elif marker == _APP13 and data.startswith(_PHOTOSHOP_PREFIX, start):
            resources += data[start + len(_PHOTOSHOP_PREFIX) : end]  # one resource may span segments
        elif container.is_exhaustive:
            _add_segment(marker, data[start:end], container)
    else:
        if container.is_exhaustive:
            raise ValueError("truncated before the end-of-image marker")
    if resources:
        parse_resources(resources, container)


def _add_segment(marker: int, body: bytes, container: Container) -> None:
    """Add the `body` of a `marker` segment to `container`, unless it only describes the encoding."""
    if marker == _COMMENT:
        container.texts.append(("comment", body))
    elif body.startswith(b"Ducky") and len(body) <= _DUCKY_QUALITY_BYTES:
        pass
    elif any(body) and not body.startswith(_TECHNICAL_PREFIXES):
        labels = (label for prefix, label in _SEGMENT_LABELS.items() if body.startswith(prefix))
        container.add_block(next(labels, f"APP{marker - _APP0} segment"), body)
