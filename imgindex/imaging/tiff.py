"""TIFF. Pillow decodes the common 8-bit layouts, and tifffile all the others."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from imgindex.core.errors import ImageError
from imgindex.imaging import formats
from imgindex.imaging.display_tags import read_display_tags
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_internals import open_with_plugin
from imgindex.imaging.pillow_plugins import is_decoding
from imgindex.imaging.sample_ranges import convert_samples, get_type_range
from imgindex.imaging.tiff_reader import INTEGER_TYPES, TiffReader

_SUBFILE_TYPE, _BITS, _SAMPLE_FORMAT = 254, 258, 339
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_MODE_BY_PHOTOMETRIC = {_WHITE_IS_ZERO: "L", _BLACK_IS_ZERO: "L", _RGB: "RGB", _CMYK: "CMYK", _YCBCR: "RGB"}
_ALPHA_BY_EXTRA_SAMPLE = {1: "a", 2: "A"}  # premultiplied and straight
_JPEG_COMPRESSIONS = {6, 7, 33007, 34892}  # which tifffile converts from YCbCr to RGB
_MAX_DECODED_BYTES = 16 * formats.MAX_PIXELS  # four 32-bit channels at the pixel limit
_MAX_SEARCHED_PAGES = 16  # for the image that a leading thumbnail stands for


def read_tiff(data: bytes) -> Frame:
    """Decode the first page of the TIFF file `data` that is not a thumbnail."""
    image = None
    if has_8bit_first_image(data):
        with suppress(SyntaxError, OSError, ValueError):  # a channel layout or compression that Pillow lacks
            candidate = open_with_plugin(data, "TIFF")
            candidate.load()  # which applies the orientation
            image = candidate
    if image:
        tags = read_display_tags(data)._replace(orientation=1)
    else:
        with _open_main_page(data) as page:
            image, first_tags = _convert_page(page, _read_page_samples(page, data)), page.parent.pages[0].tags
            xmp = first_tags.valueof("XMP")
            tags = read_display_tags(data, xmp if isinstance(xmp, bytes) else b"")
            if (orientation := page.tags.valueof("Orientation")) in range(1, 9):
                tags = tags._replace(orientation=int(orientation))
            image.info["icc_profile"] = page.iccprofile or first_tags.valueof("InterColorProfile")
            if page.resolutionunit in (2, 3) and "XResolution" in page.tags:  # inches or centimeters
                image.info["dpi"] = page.get_resolution("inch")
    return Frame.from_image(image, tags)


def has_8bit_first_image(data: bytes) -> bool:
    """Return whether the TIFF file `data` starts with its main image, in unsigned samples of up to 8 bits."""
    reader = TiffReader(data)
    tags, _ = reader.read_directory(
        reader.first_offset, {_SUBFILE_TYPE, _BITS, _SAMPLE_FORMAT}, INTEGER_TYPES
    )
    is_thumbnail = tags.get(_SUBFILE_TYPE, (0,))[0] & 1
    return not is_thumbnail and max(tags.get(_BITS, (1,))) <= 8 and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1


def read_tiff_samples(data: bytes) -> NDArray[Any]:
    """Return the (height, width, channels) stored samples of the main image of the TIFF file `data`."""
    with _open_main_page(data) as page:
        return _read_page_samples(page, data)


def _is_logged(record: logging.LogRecord) -> bool:
    """Return whether to emit tifffile's log `record`: not while this thread decodes for imgindex."""
    return not is_decoding()


@contextmanager
def _open_main_page(data: bytes) -> Iterator[Any]:
    """Yield the first tifffile page of `data`, subdirectories included, that is not a reduced copy."""
    import tifffile

    logging.getLogger("tifffile").addFilter(_is_logged)
    # The flags turn off special handling of microscopy formats, which indexes every page.
    with tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False) as file:
        pages = (
            each.aspage()
            for _, page in zip(range(_MAX_SEARCHED_PAGES), file.pages, strict=False)
            for group in ([page], page.pages or ())
            for each in group
        )
        yield next((page for page in pages if not (page.is_reduced or page.is_mask)), file.pages.first)


def _read_page_samples(page: Any, data: bytes) -> NDArray[Any]:
    """Return the (height, width, channels) samples of the tifffile `page` of the file `data`."""
    formats.check_dimensions(page.imagewidth, page.imagelength)
    if page.nbytes > _MAX_DECODED_BYTES:
        raise ImageError(f"{page.nbytes:,} bytes of samples is past the limit of {_MAX_DECODED_BYTES:,}")
    ranges = zip(page.dataoffsets, page.databytecounts, strict=True)
    if max(offset + length for offset, length in ranges) > len(data):
        raise ImageError("the TIFF file is truncated")
    if page.is_final:  # uncompressed and contiguous, so the file need not be copied
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        samples = np.frombuffer(data, dtype, page.size, page.dataoffsets[0]).reshape(page.shaped)
    else:
        samples = page.asarray(squeeze=False, maxworkers=1)
    # The axes are planar channels, depth, height, width and interleaved channels.
    return np.moveaxis(samples[:, 0, :, :, 0], 0, -1) if len(samples) > 1 else samples[0, 0]


def _convert_page(page: Any, samples: NDArray[Any]) -> Image.Image:
    """Return the `samples` of the tifffile `page` as an 8-bit image, without channels beyond alpha."""
    photometric = page.photometric
    if photometric == _PALETTE:
        return convert_samples(page.colormap.T[samples[..., 0].astype(np.uint16)])
    if photometric == _LAB and samples.dtype.kind == "u":
        high_bytes = (samples[..., :3] >> page.bitspersample - 8).astype(np.uint8)
        return Image.frombytes("LAB", samples.shape[1::-1], high_bytes.tobytes())
    if photometric not in _MODE_BY_PHOTOMETRIC or samples.dtype.kind == "c":
        raise ValueError(f"photometric interpretation {int(photometric)} with {samples.dtype.name} samples")
    mode = _MODE_BY_PHOTOMETRIC[photometric]
    if photometric == _YCBCR and page.compression not in _JPEG_COMPRESSIONS:
        pixels = convert_samples(samples, "RGB")
        return Image.merge("YCbCr", pixels.split()).convert("RGB")
    if photometric in (_BLACK_IS_ZERO, _RGB) and page.extrasamples:
        mode += _ALPHA_BY_EXTRA_SAMPLE.get(page.extrasamples[0], "")
    declared_range = get_type_range(samples.dtype)
    if samples.dtype.kind == "u":
        declared_range = 0, 2 ** int(np.max(page.bitspersample)) - 1
        if page.bitspersample > 8 and (limit := np.max(page.tags.valueof("MaxSampleValue", 0))) > 255:
            declared_range = 0, min(int(limit), declared_range[1])
    no_data = page.nodata if "GDAL_NODATA" in page.tags else None
    image = convert_samples(samples, mode, declared_range, no_data)
    return ImageOps.invert(image) if photometric == _WHITE_IS_ZERO else image
