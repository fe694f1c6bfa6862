"""Format detection by file content, and size limits. Does not import Pillow."""

import re
from collections.abc import Iterator

from imgindex.core.errors import ImageError
from imgindex.imaging.tiff_reader import INTEGER_TYPES, TiffDirectory, TiffReader

# The largest phone and medium-format sensors have 200 megapixels, which is 1.2 GB as a 16-bit TIFF.
MAX_FILE_BYTES = 2 << 30
MAX_PIXELS = 300_000_000
MAX_STREAMED_PIXELS = 2_000_000_000  # a baseline JPEG, which is never in memory at full size
MAX_SIDE = 1_000_000

HEADER_BYTES = 132  # enough for `detect_format`

RAW_EXTENSIONS = frozenset(
    {"3fr", "arw", "cr2", "cr3", "crw", "dcr", "dng", "erf", "fff", "iiq", "kdc", "mef", "mos", "mrw"}
    | {"nef", "nrw", "orf", "pef", "raf", "rw2", "rwl", "sr2", "srf", "srw"}
)
IMAGE_EXTENSIONS = RAW_EXTENSIONS.union(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "avif"}
    | {"jp2", "j2k", "j2c", "jpf", "jpx", "heic", "heif", "hif", "jxl", "psd", "psb", "tga", "ico"}
    | {"pbm", "pgm", "ppm", "pnm"}
)
# Image formats that no decoder here reads, by extension and by magic bytes.
_UNSUPPORTED_EXTENSIONS = frozenset(
    {"afphoto", "ai", "bpg", "cdr", "clip", "cur", "dcm", "dds", "dpx", "emf", "eps", "exr", "fits"}
    | {"flif", "gpr", "icns", "jls", "jxr", "kra", "ktx", "ktx2", "ora", "pam", "pcd", "pct", "pcx", "pdn"}
    | {"pfm", "pict", "qoi", "sgi", "svg", "svgz", "wbmp", "wdp", "wmf", "x3f", "xbm", "xcf", "xpm"}
)
_UNSUPPORTED_MAGIC = re.compile(
    rb"""(?P<SVG> (?:<\?xml[^>]*>\s*)?<(?:!DOCTYPE\ )?svg ) | (?P<EXR> v/1\x01 ) | (?P<XCF> gimp\ xcf )
    | (?P<HDR> \#\?(?:RADIANCE|RGBE) ) | (?P<DDS> DDS\ \|\0 ) | (?P<QOI> qoif ) | (?P<JXR> II\xbc\x01 )
    | (?P<DICOM> .{128}DICM ) | (?P<FITS> SIMPLE\ \ = ) | (?P<X3F> FOVb ) | (?P<BPG> BPG\xfb )""",
    re.VERBOSE | re.DOTALL,
)

_MAGIC = re.compile(
    rb"""(?P<JPEG> \xff\xd8\xff )
    | (?P<PNG> \x89PNG\r\n\x1a\n )
    | (?P<WebP> RIFF....WEBP )
    | (?P<GIF> GIF8[79]a )
    | (?P<BMP> BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0 )
    | (?P<RAW> II\*\0....(?:CR\x02|IIII) | IIR[OS]\x08\0 | MMOR\0\0 | IIU\0 | II\x1a\0\0\0HEAPCCDR
        | FUJIFILMCCD-RAW | \0MRM | ....ftypcrx )
    | (?P<TIFF> II[*+]\0 | MM\0[*+] )
    | (?P<JPEG2000> \xff\x4f\xff\x51 | \0\0\0\x0cjP\ \ \r\n\x87\n )
    | (?P<AVIF> ....ftyp(?:m[is]f1(?:....)+?)?avi[fs] )
    | (?P<HEIC> ....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1) )
    | (?P<JXL> \xff\x0a | \0\0\0\x0cJXL\ \r\n\x87\n )
    | (?P<PSD> 8BPS\0[\x01\x02] )
    | (?P<PNM> P[1-6]\s+(?:\#|\d+\s+(?:\#|\d+\s)) )
    | (?P<ICO> \0\0\x01\0[^\0]\0...[\0\xff][\0\x01]\0.\0 )
    | (?P<TGA> .(?:\0[\x02\x03\x0a\x0b]\0{4}[\0\x18\x20] | \x01[\x01\x09]....[\x0f\x10\x18\x20])
        ....(?!\0\0)..(?!\0\0)..[\x01\x08\x0f\x10\x18\x20][\0-\x3f] )""",
    re.VERBOSE | re.DOTALL,
)

# TIFF tags, which EXIF and most RAW formats share.
_COMPRESSION, _PHOTOMETRIC, _DNG_VERSION = 259, 262, 50706
_STRIPS, _TILES = (273, 279), (324, 325)  # offsets and byte counts
_SENSOR_PHOTOMETRICS = {32803, 34892}  # color filter array, linear raw
_SONY = 32767
_SENSOR_COMPRESSIONS = {_SONY, 32769, 32770, 32772, 34713, 65000, 65535}  # proprietary
_MAX_DIRECTORIES = 16  # cameras write up to about eight

JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # any marker but padding and restarts
JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
JPEG_END, JPEG_SCAN = 0xD9, 0xDA
JPEG_FRAMES, JPEG_LOSSLESS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}, {0xC3, 0xCB}
_MAX_JPEG_SEGMENTS = 65_536  # 4 GiB of metadata if they are full


def detect_format(header: bytes) -> str | None:
    """Return the format named by the magic bytes in `header`, the start of a file, or None.

    Some RAW files are reported as "TIFF": see `has_sensor_data`.
    """
    match = _MAGIC.match(header, 0, HEADER_BYTES)
    return match.lastgroup if match else None


def require_image_format(header: bytes) -> str:
    """Return the format of the file that starts with `header`. Raises ImageError if it is unsupported."""
    if format_name := detect_format(header):
        return format_name
    if not header:
        raise ImageError("the file is empty")
    raise ImageError(explain_unsupported_format(header) or "not an image in a supported format")


def has_image_signature(header: bytes) -> bool:
    """Return whether `header` identifies an image by itself. Other files can resemble TGA's by chance."""
    return detect_format(header) not in (None, "TGA")


def explain_unsupported_format(header: bytes, extension: str = "") -> str | None:
    """Return an error message if `header` or the lower-case `extension` is of an unreadable image format."""
    match = _UNSUPPORTED_MAGIC.match(header, 0, HEADER_BYTES)
    if not match and extension not in _UNSUPPORTED_EXTENSIONS:
        return None
    format_name = match.lastgroup if match else extension.upper()
    return f"{format_name} images are not supported: convert the file to PNG, TIFF or JPEG, or exclude it"


def check_file_size(size_bytes: int) -> None:
    """Raise ImageError if `size_bytes` exceeds `MAX_FILE_BYTES`."""
    if size_bytes > MAX_FILE_BYTES:
        raise ImageError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")


def check_dimensions(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    """Raise ImageError if `width` x `height` is empty, exceeds `max_pixels` or has a side over `MAX_SIDE`."""
    if not (width and height):
        raise ImageError("the image has no pixels")
    if width * height > max_pixels:
        raise ImageError(f"{width} x {height} pixels is past the limit of {max_pixels // 10**6:,} megapixels")
    if max(width, height) > MAX_SIDE:
        raise ImageError(f"{width} x {height} pixels is past the limit of {MAX_SIDE:,} pixels a side")


def has_sensor_data(tiff: bytes) -> bool:
    """Return whether the file `tiff` is a camera RAW file, whose first image is often a thumbnail."""
    return any(
        _DNG_VERSION in tags
        or _SENSOR_PHOTOMETRICS.intersection(tags.get(_PHOTOMETRIC, ()))
        or _SENSOR_COMPRESSIONS.intersection(tags.get(_COMPRESSION, ()))
        for tags in _read_integer_tags(tiff, {_DNG_VERSION, _PHOTOMETRIC, _COMPRESSION})
    )


def is_tiff_truncated(tiff: bytes) -> bool:
    """Return whether any strip or tile extends past the end of the file `tiff`."""
    return any(
        start + length > len(tiff)
        for tags in _read_integer_tags(tiff, {*_STRIPS, *_TILES, _COMPRESSION})
        if tags.get(_COMPRESSION) != (_SONY,)  # whose byte counts are unreliable
        for starts, lengths in (_STRIPS, _TILES)
        for start, length in zip(tags.get(starts, ()), tags.get(lengths, ()), strict=False)
    )


def iterate_jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each segment's marker, and the start and end offsets of its body, which may exceed `data`."""
    end = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        if not (match := JPEG_MARKER.search(data, end)):
            return
        start = end = match.end()
        marker = data[start - 1]
        if marker != JPEG_END:
            start, end = start + 2, start + int.from_bytes(data[start : start + 2])
        yield marker, start, end


def _read_integer_tags(tiff: bytes, selected_tags: set[int]) -> list[TiffDirectory]:
    """Return the `selected_tags` that hold integers, for each directory of the classic TIFF file `tiff`."""
    if tiff[:4] not in (b"II*\0", b"MM\0*"):
        return []
    return [
        {tag: tuple(value) for tag, value in tags.items()}
        for tags in TiffReader(tiff).read_directories(selected_tags, _MAX_DIRECTORIES, INTEGER_TYPES)
    ]
