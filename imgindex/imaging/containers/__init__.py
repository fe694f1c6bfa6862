"""Splits an image file into its metadata and other blocks, without decoding pixels.

Pillow's plugins drop unknown blocks and appended data, and their header parsing is too slow for `add`.
"""

from imgindex.imaging import formats
from imgindex.imaging.containers import bitmaps, boxes, chunks, photoshop, segments, tiff
from imgindex.imaging.containers.container import Container

_PSD_EXIF_RESOURCE = 1058


def parse_container(data: bytes, container: Container) -> None:
    """Fill `container` from the file `data`. If malformed `data` raises, what was read before remains."""
    format_name = formats.require_image_format(data)
    if format_name == "TIFF" and formats.has_sensor_data(data):
        format_name = "RAW"
    container.format = format_name.lower()
    _PARSERS[format_name](data, container)


def _parse_raw(data: bytes, container: Container) -> None:
    """Add the tags of the camera RAW file `data` to `container`, and the whole file as one block."""
    # Proprietary structures point anywhere in the file, so no part of it is known to be dispensable.
    container.bit_depth = 16
    container.add_block("sensor data", data)
    if data.startswith(b"FUJIFILM"):  # RAF has its tags in the preview
        preview, start = Container(), int.from_bytes(data[84:88])
        segments.parse_jpeg(data[start : start + int.from_bytes(data[88:92])], preview)
        container.exif, container.xmp = preview.exif, preview.xmp
    elif data[4:8] == b"ftyp":
        boxes.parse_cr3(data, container)
    elif data.startswith(b"\0MRM"):
        tiff.parse_exif(data[data.index(b"\0TTW") + 8 :], container)
    elif data[6:14] != b"HEAPCCDR":  # CRW has no EXIF
        tiff.parse_exif(data, container)


def _parse_psd(data: bytes, container: Container) -> None:
    """Add the tags of the Photoshop document `data` to `container`, and the whole file as one block."""
    container.add_block("Photoshop layers", data)
    layout = photoshop.read_psd_layout(data)
    container.bit_depth = layout.bit_depth
    photoshop.parse_resources(layout.resources, container)
    for resource_id, body, _, _ in photoshop.iterate_resources(layout.resources):
        if resource_id == _PSD_EXIF_RESOURCE:
            tiff.parse_exif(body, container)


_PARSERS = {
    "JPEG": segments.parse_jpeg,
    "PNG": chunks.parse_png,
    "WebP": chunks.parse_webp,
    "GIF": chunks.parse_gif,
    "BMP": chunks.parse_bmp,
    "TIFF": tiff.parse_tiff,
    "JPEG2000": boxes.parse_jpeg2000,
    "AVIF": boxes.parse_heif,
    "HEIC": boxes.parse_heif,
    "RAW": _parse_raw,
    "JXL": boxes.parse_jpeg_xl,
    "PSD": _parse_psd,
    "PNM": bitmaps.parse_pnm,
    "TGA": bitmaps.parse_tga,
    "ICO": bitmaps.parse_ico,
}
