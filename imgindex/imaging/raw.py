"""Camera RAW, whose decoder is optional because it carries its own license."""

import io
import struct
from dataclasses import replace

from imgindex.core.errors import ImageError, MissingExtraError
from imgindex.imaging import formats
from imgindex.imaging.containers.boxes import is_box_truncated
from imgindex.imaging.frame import Frame
from imgindex.imaging.jpeg import read_jpeg
from imgindex.imaging.sample_ranges import convert_samples

_ORIENTATION_BY_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)  # LibRaw's numbering to EXIF's
_MIN_BITS_PER_PIXEL = 0.25  # far below what any camera's compression reaches
_TRUNCATED_MESSAGE = "the RAW file is truncated"
_RAF_RANGES = struct.Struct(">84x6I")  # offsets and lengths of the preview, the tags and the sensor data


def read_raw(data: bytes, side: int) -> Frame:
    """Decode the embedded preview of the RAW file `data`, or demosaic at half size if it has none.

    A JPEG preview is reduced to no less than `side` pixels. Raises MissingExtraError without rawpy.
    """
    try:
        import rawpy
    except ImportError as error:
        raise MissingExtraError("Camera RAW", "raw") from error
    if _is_truncated(data):  # the preview comes first, and would still decode
        raise ImageError(_TRUNCATED_MESSAGE)
    with rawpy.RawPy() as file:
        file.open_buffer(io.BytesIO(data))
        sizes = file.sizes
        formats.check_dimensions(sizes.width, sizes.height)
        # A tool may have cut the sensor data and updated the header. Only a DNG can be compressed this much.
        is_too_small = 8 * len(data) < sizes.raw_width * sizes.raw_height * _MIN_BITS_PER_PIXEL
        if is_too_small and formats.detect_format(data) == "RAW":
            raise ImageError(_TRUNCATED_MESSAGE)
        try:
            preview = file.extract_thumb().data
        except rawpy.LibRawNoThumbnailError, rawpy.LibRawUnsupportedThumbnailError:
            preview = file.postprocess(half_size=True, use_camera_wb=True, user_flip=0)
    frame = (
        read_jpeg(preview, side) if isinstance(preview, bytes) else Frame.from_image(convert_samples(preview))
    )
    size, orientation = (sizes.width, sizes.height), _ORIENTATION_BY_FLIP[sizes.flip]
    # A portrait preview of a landscape sensor, or the reverse, has been rotated already.
    if orientation > 4 and (frame.size[0] - frame.size[1]) * (sizes.width - sizes.height) < 0:
        size, orientation = size[::-1], 1
    return replace(frame, size=size, orientation=orientation, is_raw=True)


def _is_truncated(data: bytes) -> bool:
    """Return whether the RAW file `data` ends before the sensor data that its header declares."""
    if data.startswith(b"FUJIFILM"):
        fields = _RAF_RANGES.unpack(data[: _RAF_RANGES.size].ljust(_RAF_RANGES.size, b"\xff"))
        return any(start + size > len(data) for start, size in zip(fields[::2], fields[1::2], strict=True))
    return is_box_truncated(data) if data[4:8] == b"ftyp" else formats.is_tiff_truncated(data)
