import io
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from decoding_helpers import (
    FORMATS,
    PHOTO,
    compute_decode_error,
    encode_tiff,
    make_exif,
    make_flat_jpeg,
    make_png_chunk,
    make_psd,
)
from PIL import Image, ImageFile, PngImagePlugin
from synthetic_images import encode_image, make_test_image

from imgindex.core.errors import ImageError
from imgindex.imaging.decode import decode_image
from imgindex.imaging.source import read_content

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[False, True], ids=["default", "host-loads-truncated"])
def each_truncation_setting(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_rejected(format, each_truncation_setting):
    data = encode_image(PHOTO, format, speed=10)
    for prefix_bytes in 0, 3, 20, 200, len(data) // 2, len(data) - 30:
        with pytest.raises(ImageError):
            decode_image(data[:prefix_bytes])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
def test_a_truncated_file_opened_by_the_caller_is_rejected(format, each_truncation_setting):
    data = encode_image(PHOTO, format)
    with pytest.raises(ImageError, match="truncated"):
        read_content(Image.open(io.BytesIO(data[: len(data) // 2])))


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"optimize": True}])
@pytest.mark.parametrize("ending", [b"\xff\xd9", bytes(100_000)], ids=["closed", "zero-filled"])
def test_a_jpeg_that_ends_early_is_never_half_gray(ending, options, each_truncation_setting):
    data = encode_image(PHOTO, "JPEG", **options)
    with pytest.raises(ImageError, match=r"truncated|missing"):
        decode_image(data[: len(data) // 2] + ending)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}])
def test_a_jpeg_that_really_is_half_gray_is_accepted(options):
    image = PHOTO.copy()
    image.paste((128, 128, 128), (0, 96, *image.size))
    assert (
        compute_decode_error(encode_image(image, "JPEG", quality=95, **options) + b"trailing video", image)
        < 2
    )


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 7}])
@pytest.mark.parametrize("filler", [b"", bytes(2048)], ids=["cut", "blanked"])
def test_a_jpeg_with_a_lost_sector_is_rejected(filler, options):
    data = encode_image(PHOTO, "JPEG", quality=95, **options)
    with pytest.raises(ImageError, match="missing"):
        decode_image(data[:8192] + filler + data[8192 + 2048 :])


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_valid_jpegs_may_contain_long_runs_of_zeros(mode):
    page = Image.new(mode, (1600, 1600), "white")
    page.paste(PHOTO, (600, 1397))
    data = encode_image(page, "JPEG", optimize=True)
    assert bytes(512) in data
    for valid_data in data, data[:-2] + bytes(4000) + data[-2:]:
        assert compute_decode_error(valid_data, page) < 0.5


def test_a_flipped_bit_in_a_png_is_rejected(each_truncation_setting):
    data = bytearray(encode_image(PHOTO))
    data[-40] ^= 1
    with pytest.raises(ImageError, match="checksum"):
        decode_image(bytes(data))


@pytest.mark.parametrize("format", FORMATS)
def test_random_corruption_raises_only_image_error(format):
    rng, data, rejected_count = (
        np.random.default_rng(0),
        encode_image(make_test_image(1), format, exif=make_exif(6), speed=10),
        0,
    )
    for _ in range(40):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(0, 200, 3)] = rng.integers(0, 256, 3)
        try:
            assert decode_image(damaged.tobytes(), 16).pixels.shape == (16, 16, 3)
        except ImageError:
            rejected_count += 1
    assert rejected_count


def test_malformed_metadata_causes_no_error_or_warning():
    comments = PngImagePlugin.PngInfo()
    comments.add_text("history", "x" * 3_000_000, zip=True)
    assert compute_decode_error(encode_image(PHOTO, pnginfo=comments), PHOTO) == 0
    two_orientations = encode_image(PHOTO, "TIFF", exif=make_exif(1)).replace(
        b"\x12\1\3\0\1", b"\x12\1\3\0\2", 1
    )
    with pytest.raises(UserWarning):
        Image.open(io.BytesIO(two_orientations)).load()
    assert compute_decode_error(two_orientations, PHOTO) == 0
    for format in "JPEG", "WEBP":
        assert (
            compute_decode_error(encode_image(PHOTO, format, quality=95, exif=make_exif(6)[:18]), PHOTO) < 2
        )


def test_the_application_pixel_limit_and_warnings_are_unchanged(monkeypatch):
    files = [encode_image(PHOTO, format, speed=10) for format in FORMATS]
    expected = [decode_image(file).pixels for file in files]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(decode_image, files * 4))
    assert all(np.array_equal(a.pixels, b) for a, b in zip(results, expected * 4, strict=True))
    assert Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(UserWarning):
        warnings.warn("the host's own", stacklevel=1)


def test_a_200_megapixel_jpeg_decodes():
    decoded = decode_image(make_flat_jpeg(16320, 12240))
    assert (decoded.width, decoded.height) == (16320, 12240)
    assert (decoded.pixels == 128).all()


def test_too_many_pixels_are_rejected_from_the_header():
    jpeg = encode_image(PHOTO, "JPEG").replace(struct.pack(">HH", 203, 301), struct.pack(">HH", 65000, 65000))
    png = encode_image(PHOTO)
    headers = [struct.pack(">II", *size) + png[24:29] for size in [(20000, 20000), (1, 200_000_000)]]
    for data in jpeg, *(png[:8] + make_png_chunk(b"IHDR", header) + png[33:] for header in headers):
        with pytest.raises(ImageError, match="past the limit"):
            decode_image(data)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize(
    "trailer", [b"", bytes(4000), b"SEFT", encode_image(make_test_image(2), "JPEG")], ids=len
)
def test_a_jpeg_that_lacks_only_its_end_marker_is_accepted(trailer, options):
    data = encode_image(PHOTO, "JPEG", **options)
    assert np.array_equal(decode_image(data[:-2] + trailer).pixels, decode_image(data).pixels)


@pytest.mark.parametrize("padding", [b"", bytes(4000)], ids=len)
def test_a_progressive_jpeg_that_lacks_any_part_of_a_scan_is_rejected(padding):
    data = encode_image(PHOTO, "JPEG", quality=95, progressive=True)
    last_scan = data.rindex(b"\xff\xda")
    for end in len(data) // 2, last_scan, last_scan + 40, len(data) - 40:
        with pytest.raises(ImageError, match="truncated"):
            decode_image(data[:end] + padding)


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(np.asarray(PHOTO, np.uint16), compression="zlib"),
        encode_tiff(np.asarray(PHOTO, np.float32), photometric="rgb", bigtiff=True),
        make_psd(np.asarray(PHOTO).transpose(2, 0, 1), is_compressed=True),
        imagecodecs.jpegxl_encode(np.asarray(PHOTO), effort=1),
        imagecodecs.jpeg8_encode(np.asarray(PHOTO, np.uint16) << 4, bitspersample=12),
        encode_image(PHOTO, "ICO", sizes=[(64, 64)]),
    ],
    ids=["16-bit TIFF", "float TIFF", "PSD", "JPEG XL", "12-bit JPEG", "ICO"],
)
def test_truncated_files_of_other_decoders_are_rejected_without_logging(data, caplog):
    for prefix_bytes in 30, 200, len(data) // 2, len(data) - 30:
        with pytest.raises(ImageError):
            decode_image(bytes(data[:prefix_bytes]))
    assert not caplog.records
