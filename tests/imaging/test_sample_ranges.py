import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from decoding_helpers import (
    PHOTO,
    compute_decode_error,
    encode_tiff,
)
from PIL import Image, ImageOps
from synthetic_images import encode_image

from imgindex.imaging.contents import read_contents
from imgindex.imaging.decode import decode_image
from imgindex.imaging.revisions import is_decoded_differently

pytestmark = pytest.mark.filterwarnings("error")


GRAY = ImageOps.autocontrast(PHOTO.convert("L"))
COLOR = ImageOps.autocontrast(PHOTO)


def scale_levels(image, black, white, dtype):
    return (np.asarray(image) / 255 * (white - black) + black).astype(dtype)


@pytest.mark.parametrize("image", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize(
    ("black", "white", "dtype"),
    [
        (0, 1023, "u2"),
        (0, 4095, "u2"),
        (0, 16383, ">u2"),
        (29000, 30500, "u2"),
        (-128, 127, "i1"),
        (-1024, 3071, "i2"),
        (0, 32767, "i2"),
        (-32768, 32767, "i2"),
        (0, 2**32 - 1, "u4"),
        (2**30, 2**30 + 255, "i4"),
        (0, 1, "f2"),
        (0, 100, "f4"),
        (-1, 1, "f4"),
        (1e-9, 3e-9, "f4"),
        (273, 310, "f8"),
    ],
)
def test_tiff_samples_in_any_range_span_black_to_white(black, white, dtype, image):
    data = encode_tiff(
        scale_levels(image, black, white, dtype), photometric="rgb" if image is COLOR else None
    )
    assert compute_decode_error(data, image) < 1.5
    assert is_decoded_differently(data)


@pytest.mark.parametrize("image", [GRAY, COLOR], ids=["gray", "color"])
@pytest.mark.parametrize(("black", "white"), [(0, 4095), (29000, 30500)])
def test_narrow_16_bit_samples_decode_alike_in_every_format(black, white, image):
    samples = scale_levels(image, black, white, np.uint16)
    pnm = b"P%d 301 203 65535\n" % (6 if image is COLOR else 5) + samples.astype(">u2").tobytes()
    encoders = imagecodecs.png_encode, imagecodecs.jpeg2k_encode, imagecodecs.jpegxl_encode
    for content in samples, pnm, *(bytes(encode(samples)) for encode in encoders):
        assert compute_decode_error(content, image) < 1.5


def test_declared_12_bit_samples_are_not_stretched():
    dim = PHOTO.point(lambda level: level // 3)
    samples = scale_levels(dim, 0, 4095, np.uint16)
    for data in (
        encode_tiff(samples, bitspersample=12),
        encode_tiff(samples, extratags=[(281, "H", 3, (4095,) * 3)]),
        imagecodecs.jpeg8_encode(samples, 98, bitspersample=12),
        imagecodecs.jpegxl_encode(samples, bitspersample=12, effort=1),
    ):
        assert compute_decode_error(bytes(data), dim) < 1


@pytest.mark.parametrize(("black", "white"), [(0, 80), (180, 220), (90, 90)], ids=["dark", "pale", "flat"])
def test_a_low_contrast_16_bit_photo_matches_its_8_bit_export(black, white):
    samples = scale_levels(COLOR, black, white, np.uint8)
    for encode in encode_tiff, imagecodecs.png_encode:
        assert (
            compute_decode_error(bytes(encode(samples.astype(np.uint16) * 257)), Image.fromarray(samples))
            == 0
        )


@pytest.mark.parametrize(("outlier", "count"), [(1e6, 3), (np.nan, 200), (np.inf, 200), (-9999, 200)])
def test_hot_pixels_and_missing_values_do_not_set_the_range(outlier, count):
    samples = scale_levels(GRAY, 300, 400, np.float32)
    samples[0, :count] = outlier
    assert compute_decode_error(encode_tiff(samples, extratags=[(42113, "s", 0, "-9999")]), GRAY) < 1.5


@pytest.mark.parametrize(("white", "dtype"), [(255, "u1"), (65535, ">u2"), (1, "f4")])
def test_white_is_zero_is_not_a_negative(white, dtype):
    assert (
        compute_decode_error(encode_tiff(scale_levels(GRAY, white, 0, dtype), photometric="miniswhite"), GRAY)
        < 1
    )


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("white", "dtype"), [(255, "u1"), (65535, "u2")])
@pytest.mark.parametrize("image", [GRAY, COLOR], ids=["gray", "color"])
def test_extra_tiff_channels_are_ignored(image, white, dtype, planarconfig):
    samples = np.dstack([scale_levels(image, 0, white, dtype), np.zeros((203, 301, 4), dtype)])
    data = encode_tiff(
        samples if planarconfig == "contig" else samples.transpose(2, 0, 1),
        photometric="rgb" if image is COLOR else "minisblack",
        planarconfig=planarconfig,
        extrasamples=[0] * 4,
    )
    assert compute_decode_error(data, image) < 1
    assert "extra channels" in read_contents(data).attachments


@pytest.mark.parametrize(("mode", "photometric"), [("CMYK", "separated"), ("LAB", "cielab"), ("RGBA", "rgb")])
def test_16_bit_tiff_color_modes_equal_their_8_bit_forms(mode, photometric):
    image = PHOTO.convert(mode)
    if mode == "RGBA":
        image.putalpha(GRAY)
    shallow = encode_image(image, "TIFF")
    deep = encode_tiff(tifffile.imread(io.BytesIO(shallow)).astype(np.uint16) * 257, photometric=photometric)
    assert np.array_equal(decode_image(deep).pixels, decode_image(shallow).pixels)
