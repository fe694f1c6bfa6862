"""Identifies the files that version 0.1 decoded to another image, whose stored signatures are outdated."""

from contextlib import suppress

from imgindex.imaging import formats, heif, jpeg, pillow_plugins, png, tiff
from imgindex.imaging.containers import parse_container
from imgindex.imaging.containers.container import Container
from imgindex.imaging.display_tags import read_display_tags
from imgindex.imaging.pillow_internals import open_with_plugin


def is_decoded_differently(data: bytes) -> bool:
    """Return whether the signature in a format 1 index may be wrong for the file `data`. Decodes no pixels.

    It is also true where only the pixels could tell: for RAW files, and samples of more than 8 bits in PNG,
    TIFF and JPEG 2000. A malformed header counts as true, so that decoding decides.
    """
    with suppress(Exception), pillow_plugins.translate_decoder_errors("file"):
        return _has_revised_header(data)
    return True


def _has_revised_header(data: bytes) -> bool:
    """Return whether the header of the file `data` has a feature that format 1's decoder ignored."""
    match format_name := formats.detect_format(data):
        case "JPEG":
            header = jpeg.read_header(data)
            return _has_revised_tags(header.exif, header.xmp, bool(header.icc_profile))
        case "PNG":
            chunks = png.read_png_chunks(data, verify_pixels=False)
            exif, has_profile = chunks.body_by_name.get(b"eXIf", b""), b"iCCP" in chunks.body_by_name
            code_points = chunks.get_code_points()
            return (
                data[24] > 8
                or chunks.get_orientation() != read_display_tags(exif).orientation
                or _has_revised_tags(exif, b"", has_profile)
                or bool(code_points and code_points.overrides(has_profile))
                or chunks.make_gamma_profile(is_gray=not data[25] & 2) is not None
            )
        case "WebP":
            info = open_with_plugin(data, format_name).info
            return _has_revised_tags(info.get("exif", b""), info.get("xmp", b""), "icc_profile" in info)
        case "TIFF":
            if formats.has_sensor_data(data) or not tiff.has_8bit_first_image(data):
                return True
            return read_display_tags(data).is_adobe_rgb
        case "AVIF" | "HEIC":
            properties = heif.read_primary_properties(data)
            code_points = heif.get_code_points(properties)
            is_cropped = format_name == "AVIF" and b"clap" in properties
            return is_cropped or bool(code_points and code_points.overrides(b"prof" in properties))
        case "JPEG2000":
            parse_container(data, container := Container())
            return container.bit_depth > 8 or pillow_plugins.find_jpeg2000_profile(data) is not None
        case "BMP":
            return pillow_plugins.find_bmp_profile(data) is not None
    return format_name == "RAW"


def _has_revised_tags(exif: bytes, xmp: bytes, has_icc_profile: bool) -> bool:
    """Return whether `xmp` supplies the orientation, or `exif` the color space without `has_icc_profile`."""
    tags = read_display_tags(exif, xmp)
    return (tags.is_adobe_rgb and not has_icc_profile) or (
        tags.orientation != 1 and tags.orientation != read_display_tags(exif).orientation
    )
