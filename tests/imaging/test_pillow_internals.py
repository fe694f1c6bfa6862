"""These fail when a private part of Pillow that `pillow_internals` relies on changes."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile
from synthetic_images import encode_image, make_test_image

from imgindex.imaging import pillow_internals


@pytest.mark.parametrize(
    "format_name", ["PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "TGA", "ICO"]
)
def test_plugins_ignore_the_global_pixel_limit(format_name, monkeypatch):
    data = encode_image(make_test_image(0), format_name)
    expected = Image.open(io.BytesIO(data)).tobytes()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert pillow_internals.open_with_plugin(data, format_name).tobytes() == expected


def test_the_pixel_limit_still_has_the_names_that_are_replaced():
    assert {"MAX_IMAGE_PIXELS", "_decompression_bomb_check"} <= vars(Image).keys()


@pytest.mark.parametrize("format_name", ["JPEG", "BMP"])
def test_loading_ignores_the_global_tolerance_of_truncation(format_name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode_image(make_test_image(0), format_name)[:-200]
    Image.open(io.BytesIO(data)).load()
    with pytest.raises(OSError, match="truncated"):
        pillow_internals.load_strictly(Image.open(io.BytesIO(data)))


def test_scaled_jpeg_decoding_equals_draft_mode():
    data = encode_image(make_test_image(0), "JPEG")
    expected = Image.open(io.BytesIO(data))
    expected.draft("RGB", (24, 16))
    actual = pillow_internals.decode_scaled_jpeg(
        [data[:701], memoryview(data)[701:]], "RGB", "RGB", (96, 64), 4
    )
    np.testing.assert_array_equal(actual, expected)


def test_a_jpeg2000_level_equals_a_reduced_load():
    data = encode_image(make_test_image(0), "JPEG2000")
    expected = Image.open(io.BytesIO(data))
    expected.reduce = 2
    expected.load()
    actual = pillow_internals.load_jpeg2000_level(data, 2)
    assert (actual.size, actual.tobytes()) == ((24, 16), expected.tobytes())
