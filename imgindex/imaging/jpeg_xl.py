"""JPEG XL, decoded by imagecodecs."""

from imgindex.core.errors import ImageError
from imgindex.imaging import formats
from imgindex.imaging.color_profiles import CodePoints, apply_code_points
from imgindex.imaging.frame import Frame
from imgindex.imaging.sample_ranges import convert_samples

_ALPHA, _BLACK = 0, 4  # types of extra channels


def read_jpeg_xl(data: bytes) -> Frame:
    """Decode the first frame of the JPEG XL file `data`, which the codec turns upright."""
    import imagecodecs

    header = imagecodecs.jpegxl_info(data)
    height, width = header["shape"][header["frames"] > 1 :][:2]
    formats.check_dimensions(width, height)
    samples, extra_channels = imagecodecs.jpegxl_decode(data, index=0), header["extrachannels"]
    if _BLACK in extra_channels:
        raise ImageError("CMYK JPEG XL is not supported: convert the file to RGB")
    mode = "L" if header["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else "RGB"
    mode += "A" * (extra_channels[:1] == (_ALPHA,))
    declared_range = (0, 2 ** header["bitspersample"] - 1) if samples.dtype.kind == "u" else None
    image = convert_samples(samples, mode, declared_range)
    image.info["icc_profile"] = header["iccprofile"]
    image = apply_code_points(image, CodePoints(header["primaries"] or 0, header["transfer"] or 0))
    return Frame.from_image(image)
