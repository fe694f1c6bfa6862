"""JPEG, decoded at a reduced scale by Pillow's codec.

The header is read here because Pillow's JPEG plugin refuses 200 megapixels and accepts truncated files
according to process-wide settings.
"""

import itertools
import re
import struct
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from imgindex.core.errors import ImageError
from imgindex.imaging import formats
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_internals import decode_scaled_jpeg
from imgindex.imaging.sample_ranges import convert_samples

_RESTART_INTERVAL, _APP1, _ICC = 0xDD, 0xE1, 0xE2
_SEQUENTIAL, _HUFFMAN = {0xC0, 0xC1, 0xC9}, {0xC0, 0xC1, 0xC2}
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}  # Adobe stores inks inverted
_END_MARKER = b"\xff\xd9"
_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PROGRESSIVE, _COEFFICIENT_COUNT = 0xC2, 64
# Resampling by a ratio near 1 blurs unevenly. A margin of a quarter halved the error in fine detail on camera
# photos. Scale 2 has no margin, since the alternative there is a full decode.
_MIN_SIZE_RATIO_BY_SCALE = {8: 10, 4: 5, 2: 2}
_ZEROED_SECTOR = bytes(512)  # what a failing disk or an unfinished download leaves
_NOISE = bytes(range(254, 0, -1))  # decodable, and contains no marker
_BLOCK_BYTES = 1 << 18  # searched at a time, within the processor's cache
_TRUNCATED_MESSAGE = "the JPEG file is truncated"


@dataclass(frozen=True)
class JpegHeader:
    """What the segments before the first scan declare."""

    frame_marker: int  # identifies the coding process
    width: int
    height: int
    channel_count: int
    bit_depth: int
    is_streamed: bool  # in one scan, so that the codec holds only a few rows
    scan_offset: int  # the start of the entropy-coded data
    restart_count: int  # restart markers expected in a streamed file's scan
    exif: bytes
    xmp: bytes
    icc_profile: bytes | None


def read_jpeg(data: bytes, side: int) -> Frame:
    """Decode the JPEG `data` at a scale from 1/8 to 1 that leaves at least `side` pixels per side."""
    header = read_header(data)
    width, height = header.width, header.height
    max_pixels = formats.MAX_STREAMED_PIXELS if header.is_streamed else formats.MAX_PIXELS
    formats.check_dimensions(width, height, max_pixels)
    size_ratio = 1 if header.frame_marker in formats.JPEG_LOSSLESS else min(width, height) / side
    scale = next(
        (scale for scale, min_ratio in _MIN_SIZE_RATIO_BY_SCALE.items() if size_ratio >= min_ratio), 1
    )
    if data.rfind(_END_MARKER, header.scan_offset) < 0:
        data = _restore_end_marker(data, header, scale)
    if header.bit_depth == 8:
        image = _decode_verified(data, header, scale)
    else:
        import imagecodecs

        samples = imagecodecs.jpeg8_decode(data, scale=scale)
        image = convert_samples(samples, _MODES[header.channel_count][0], (0, 2**header.bit_depth - 1))
    image.info = {"exif": header.exif, "xmp": header.xmp, "icc_profile": header.icc_profile}
    return replace(Frame.from_image(image), size=(width, height), box=(0, 0, width / scale, height / scale))


def _decode_verified(data: bytes, header: JpegHeader, scale: int) -> Image.Image:
    """Decode the 8-bit `data`, described by `header`, at 1/`scale`. Raises ImageError if part is missing."""
    try:
        image = _decode_scaled([data], header, scale)
    except ImageError as error:
        try:  # the end marker that was found may belong to an appended image
            data = _restore_end_marker(data, header, scale)
        except ImageError:
            raise error from None
        image = _decode_scaled([data], header, scale)
    if _is_missing_restarts(data, header) or _is_misaligned(data, header, scale, image):
        raise ImageError("the JPEG file is corrupt: part of the image is missing")
    return image


def _restore_end_marker(data: bytes, header: JpegHeader, scale: int) -> bytes:
    """Return `data` up to the end of its last scan, with an end marker. Raises ImageError if it is truncated.

    The scans must cover every coefficient of the image in `header`, and noise after the last one must change
    no pixel at 1/`scale`.
    """
    if header.frame_marker not in _HUFFMAN or header.bit_depth != 8:
        raise ImageError(_TRUNCATED_MESSAGE)
    final_coefficients: set[tuple[int, int]] = set()  # (channel id, index), once their last bit is coded
    for marker, start, end in formats.iterate_jpeg_segments(data):
        if marker == formats.JPEG_SCAN and start + 4 <= end < len(data):
            first, last, bit_positions = data[end - 3 : end]
            if header.frame_marker != _PROGRESSIVE:
                first, last, bit_positions = 0, _COEFFICIENT_COUNT - 1, 0
            if not bit_positions & 15:
                channel_ids = data[start + 1 : end - 3 : 2][: header.channel_count]
                final_coefficients.update(itertools.product(channel_ids, range(first, last + 1)))
            if len(final_coefficients) == header.channel_count * _COEFFICIENT_COUNT:
                break
    else:
        raise ImageError(_TRUNCATED_MESSAGE)
    scan_end = match.start() if (match := _SCAN_END.search(data, end)) else len(data)
    # An unfinished download may be padded with zeros, which decode. A whole scan can end in a few.
    if (zeroed_offset := data.find(_ZEROED_SECTOR, end, scan_end)) > 0:
        scan_end = zeroed_offset + 2
    scans = memoryview(data)[:scan_end]
    scale = scale if header.frame_marker != _PROGRESSIVE else 1  # a reduced decode ignores the last scans
    plain, noisy = (_decode_scaled([scans, tail + _END_MARKER], header, scale) for tail in (b"", _NOISE))
    if plain != noisy:
        raise ImageError(_TRUNCATED_MESSAGE)
    return b"".join([scans, _END_MARKER])


def read_header(data: bytes) -> JpegHeader:
    """Parse the segments of `data` up to the first scan. Raises ImageError if invalid or unsupported."""
    frame_marker, frame, restart_interval, exif, xmp, icc_profile = 0, b"", 0, b"", b"", []
    for marker, start, end in formats.iterate_jpeg_segments(data):
        if end >= len(data):
            raise ImageError(_TRUNCATED_MESSAGE)
        if marker == formats.JPEG_SCAN:
            break
        if marker in formats.JPEG_FRAMES:
            frame_marker, frame = marker, data[start:end]
        elif marker == _RESTART_INTERVAL:
            restart_interval = int.from_bytes(data[start:end])
        elif marker == _APP1 and not exif and data.startswith(b"Exif\0\0", start):
            exif = data[start:end]
        elif marker == _APP1 and not xmp and data.startswith(formats.JPEG_XMP_PREFIX, start):
            xmp = data[start:end]
        elif marker == _ICC and data.startswith(b"ICC_PROFILE\0", start):
            icc_profile.append(data[start + 12 : end])  # sequence number, chunk count, chunk
    else:
        raise ImageError(_TRUNCATED_MESSAGE)
    if len(frame) < 6 or frame[5] not in _MODES:
        raise ImageError("the JPEG file is corrupt: its header describes no image")
    bit_depth, height, width, channel_count = struct.unpack_from(">BHHB", frame)
    return JpegHeader(
        frame_marker,
        width,
        height,
        channel_count,
        bit_depth,
        is_streamed=frame_marker in _SEQUENTIAL and data[start] == channel_count,
        scan_offset=end,
        restart_count=(_count_coded_units(frame, width, height) - 1) // restart_interval
        if restart_interval
        else 0,
        exif=exif,
        xmp=xmp,
        icc_profile=b"".join(part[2:] for part in sorted(icc_profile)) if icc_profile else None,
    )


def _count_coded_units(frame: bytes, width: int, height: int) -> int:
    """Return the number of minimum coded units in `width` x `height` pixels, given the `frame` header.

    A unit is 8 x 8 pixels, or larger where chroma is subsampled.
    """
    sampling = frame[7::3] if frame[5] > 1 else b"\x11"
    x_factor, y_factor = max(factors >> 4 for factors in sampling), max(factors & 15 for factors in sampling)
    return -(-width // (8 * x_factor)) * -(-height // (8 * y_factor))


def _decode_scaled(parts: list[bytes | memoryview], header: JpegHeader, scale: int) -> Image.Image:
    """Decode the concatenated `parts`, described by `header`, at 1/`scale`. Raises ImageError on failure."""
    mode, raw_mode = _MODES[header.channel_count]
    try:
        return decode_scaled_jpeg(parts, mode, raw_mode, (header.width, header.height), scale)
    except EOFError as error:
        raise ImageError(_TRUNCATED_MESSAGE) from error
    except ValueError as error:
        raise ImageError("the JPEG file is corrupt") from error


def _is_missing_restarts(data: bytes, header: JpegHeader) -> bool:
    """Return whether the scan in `data` has fewer restart markers than `header` requires.

    The codec outputs a gray band for each missing marker, without an error.
    """
    if not (header.is_streamed and header.restart_count):
        return False
    scan, marker_count = np.frombuffer(data, np.uint8)[header.scan_offset :], 0
    for start in range(0, len(scan), _BLOCK_BYTES):
        block = scan[start : start + _BLOCK_BYTES + 1]
        codes = block[1:][block[:-1] == 0xFF]
        codes = codes[(codes != 0) & (codes != 0xFF)]
        non_restart_indexes = np.flatnonzero(codes >> 3 != 0xD0 >> 3)
        if len(non_restart_indexes):
            return bool(marker_count + non_restart_indexes[0] < header.restart_count)
        marker_count += len(codes)
    return True


def _is_misaligned(data: bytes, header: JpegHeader, scale: int, image: Image.Image) -> bool:
    """Return whether the first scan of `data` ends before or after the last pixel; the codec ignores both.

    `image` is `data` decoded with `header` at 1/`scale`. A short scan leaves the remaining pixels mid-gray,
    and one with a zeroed sector may not be fully consumed. Valid files can show either symptom, so such a
    file is decoded again with noise at the end of its scan. The noise must change no pixel when it follows
    the scan, and some pixel when it replaces the scan's last bytes.
    """
    corner = image.getpixel((-1, -1))
    is_corner_gray = {127, 128}.issuperset(corner if isinstance(corner, tuple) else [corner])
    zeroed_offset = data.find(_ZEROED_SECTOR, header.scan_offset) if header.is_streamed else -1
    if header.frame_marker not in _HUFFMAN or not (is_corner_gray or zeroed_offset > 0):
        return False
    end = marker.start() if (marker := formats.JPEG_MARKER.search(data, header.scan_offset)) else len(data)

    def is_changed_by_noise_at(start: int) -> bool:
        """Return whether replacing the scan from offset `start` with noise changes the pixels."""
        view = memoryview(data)
        blocks = (view[offset : offset + _BLOCK_BYTES] for offset in range(end, len(data), _BLOCK_BYTES))
        return _decode_scaled([view[:start], _NOISE, *blocks], header, scale).tobytes() != image.tobytes()

    if is_corner_gray and is_changed_by_noise_at(end):
        return True
    content_end = end  # some cameras pad the scan
    while not (block := data[(start := max(content_end - _BLOCK_BYTES, 0)) : content_end].rstrip(b"\0\xff")):
        content_end = start
    tail_offset = start + len(block) - len(_NOISE)
    return 0 < zeroed_offset < tail_offset and not is_changed_by_noise_at(tail_offset)
