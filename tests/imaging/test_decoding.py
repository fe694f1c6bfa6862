import io
import sys
import zlib

import numpy as np
import pytest
import tifffile
from decoding_helpers import (
    FORMATS,
    PHOTO,
    apply_orientation,
    compute_decode_error,
    encode_tiff,
    insert_png_chunks,
    make_exif,
    make_raw_file,
    make_xmp,
)
from PIL import Image, ImageCms, ImageDraw
from synthetic_images import encode_image, make_test_image

from imgindex.core.errors import ImageError, MissingExtraError
from imgindex.imaging import formats
from imgindex.imaging.contents import read_contents
from imgindex.imaging.decode import decode_image, decode_thumbnail
from imgindex.imaging.file_metadata import read_file_metadata
from imgindex.imaging.revisions import is_decoded_differently
from imgindex.imaging.source import read_content

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("format", "options", "tolerance"),
    [
        ("JPEG", {"quality": 95}, 2),
        ("JPEG", {"quality": 95, "progressive": True}, 2),
        ("MPO", {"quality": 95, "save_all": True, "append_images": [make_test_image(2, PHOTO.size)]}, 2),
        ("PNG", {"save_all": True, "append_images": [make_test_image(2, PHOTO.size)]}, 0),
        ("GIF", {"save_all": True, "append_images": [make_test_image(2, PHOTO.size)]}, 4),
        ("WEBP", {"lossless": True, "save_all": True, "append_images": [make_test_image(2, PHOTO.size)]}, 0),
        ("TIFF", {"compression": "tiff_lzw", "save_all": True, "append_images": [make_test_image(2)]}, 0),
        ("TIFF", {"big_tiff": True}, 0),
        ("BMP", {}, 0),
        ("TGA", {}, 0),
        ("TGA", {"compression": "tga_rle", "id_section": b"note"}, 0),
        ("PPM", {}, 0),
        ("AVIF", {"quality": 90, "speed": 10}, 2),
        ("JPEG2000", {}, 0),
        ("JPEG2000", {"no_jp2": True}, 0),
    ],
)
def test_every_format_decodes_to_its_first_image(format, options, tolerance):
    data = encode_image(PHOTO.copy(), format, **options)
    decoded = decode_image(data)
    assert (decoded.width, decoded.height, decoded.is_raw) == (301, 203, False)
    assert decoded.pixels.flags.c_contiguous and decoded.pixels.flags.writeable
    assert compute_decode_error(data, PHOTO) <= tolerance


@pytest.mark.parametrize("size", [(1, 1), (1, 700), (700, 1)])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "JPEG2000"])
def test_images_one_pixel_wide_or_high_decode(format, size):
    image = Image.new("RGB", size, (200, 30, 90))
    assert compute_decode_error(encode_image(image, format), image) < 2


@pytest.mark.parametrize("size", [(1929, 1289), (1027, 1025), (645, 1283)])
@pytest.mark.parametrize("format", ["JPEG", "JPEG2000"])
def test_a_reduced_decode_is_not_shifted_or_stretched(format, size):
    image = make_test_image(3, size).convert("L")
    assert compute_decode_error(encode_image(image, format, quality=95, irreversible=True), image) < 0.4


def test_jpeg_2000_with_few_resolution_levels_decodes():
    image = make_test_image(3, (1100, 1100)).convert("L")
    assert compute_decode_error(encode_image(image, "JPEG2000", num_resolutions=2), image) < 0.4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_is_applied_once(format, orientation):
    options = {} if format == "TIFF" else {"quality": 95, "speed": 10}
    data, upright = (
        encode_image(PHOTO, format, exif=make_exif(orientation), **options),
        apply_orientation(PHOTO, orientation),
    )
    for content in data, read_content(Image.open(io.BytesIO(data))):
        assert compute_decode_error(content, upright) < 2
        assert (decode_image(content).width, decode_image(content).height) == upright.size
    assert decode_thumbnail(data, 100).size == ((100, 67) if orientation < 5 else (67, 100))


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
def test_heic_orientation_is_applied_once(orientation):
    pillow_heif = pytest.importorskip("pillow_heif")
    image, buffer = make_test_image(1), io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, quality=95, chroma=444, exif=make_exif(orientation))
    assert compute_decode_error(buffer.getvalue(), apply_orientation(image, orientation)) < 3


@pytest.mark.parametrize("is_dng", [True, False], ids=["dng", "nef"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_raw_decodes_to_its_preview_with_the_sensor_dimensions(orientation, is_dng):
    pytest.importorskip("rawpy")
    data = make_raw_file(orientation, is_dng)
    decoded = decode_image(data)
    assert decoded.is_raw
    assert (decoded.width, decoded.height) == pytest.approx(
        (900, 600) if orientation < 5 else (600, 900), 0.01
    )
    assert compute_decode_error(data, apply_orientation(PHOTO, orientation)) < 0.5


def test_raw_with_a_jpeg_preview_decodes_upright():
    pytest.importorskip("rawpy")
    data = make_raw_file(8, preview="jpeg")
    assert compute_decode_error(data, apply_orientation(PHOTO, 8)) < 2
    assert decode_thumbnail(data, 90).size == (60, 90)


def test_raw_without_a_preview_is_demosaiced():
    pytest.importorskip("rawpy")
    lightness = decode_image(make_raw_file(6, preview=None)).pixels[..., 1]
    expected = decode_image(apply_orientation(PHOTO, 6).convert("L")).pixels[..., 1]
    assert np.corrcoef(lightness.ravel(), expected.ravel())[0, 1] > 0.95


def test_raw_truncated_after_its_preview_is_rejected():
    pytest.importorskip("rawpy")
    with pytest.raises(ImageError, match="truncated"):
        decode_image(make_raw_file()[:-5000])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    heic = b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic"
    for data, extra in (
        (make_raw_file(is_dng=False), "raw"),
        (b"II*\0\x10\0\0\0CR\x02\0", "raw"),
        (heic, "heic"),
    ):
        with pytest.raises(MissingExtraError) as caught:
            decode_image(data)
        assert caught.value.extra == extra


def test_high_bit_depth_gray_is_scaled_not_clipped():
    gray = PHOTO.convert("L")
    samples_16bit = np.asarray(gray, np.uint16) * 257
    files = [encode_image(Image.fromarray(samples_16bit), format) for format in ("PNG", "TIFF", "JPEG2000")]
    files += [
        encode_image(Image.fromarray(a), "TIFF")
        for a in (samples_16bit.astype(">u2"), samples_16bit / np.float32(65535))
    ]
    for content in [
        *files,
        samples_16bit,
        samples_16bit[..., None],
        Image.fromarray(samples_16bit.astype(np.int32)),
    ]:
        assert compute_decode_error(content, gray) == 0
    assert compute_decode_error(np.asarray(PHOTO, np.uint16) * 257, PHOTO) == 0


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("P", "PNG"), ("1", "TIFF"), ("LAB", "TIFF")],
)
def test_color_modes_are_converted_to_rgb(mode, format):
    image = PHOTO.convert(mode)
    assert compute_decode_error(encode_image(image, format), PHOTO if mode == "LAB" else image) < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_embedded_profile_is_applied(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    stored = Image.merge("RGB", PHOTO.split()[::-1])
    assert compute_decode_error(encode_image(stored, format, icc_profile=red_for_blue), PHOTO) < 4
    for ignored_profile in srgb, b"not a profile":
        assert compute_decode_error(encode_image(stored, format, icc_profile=ignored_profile), stored) < 4


@pytest.mark.parametrize("shade", [0, 128, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_shape_defined_only_in_alpha_stays_visible(mode, shade):
    alpha = Image.new("L", (200, 200))
    ImageDraw.Draw(alpha).ellipse((50, 50, 150, 150), fill=255)
    image = Image.new("RGB", alpha.size, (shade,) * 3)
    image.putalpha(alpha)
    pixels = decode_image(encode_image(image.convert(mode))).pixels.astype(int)
    assert (pixels[64, 64] == shade).all()
    assert (abs(pixels[0, 0] - shade) > 120).all()


def test_color_of_transparent_pixels_has_no_effect():
    mask = make_test_image(4, PHOTO.size).convert("L").point(lambda level: 255 * (level > 128))
    images = [Image.composite(PHOTO, make_test_image(seed, PHOTO.size), mask) for seed in (5, 6)]
    for image in images:
        image.putalpha(mask)
    assert np.array_equal(decode_image(images[0]).pixels, decode_image(images[1]).pixels)


def test_a_large_image_converted_in_bands_has_no_seams():
    image = make_test_image(7, (2100, 2100))
    assert compute_decode_error(image.convert("RGBA"), image) < 0.3


def test_a_thumbnail_is_never_enlarged_and_has_no_orientation_tag():
    thumbnail = decode_thumbnail(encode_image(PHOTO, "JPEG", exif=make_exif(6)), 512)
    assert (thumbnail.mode, thumbnail.size, dict(thumbnail.getexif())) == ("RGB", (203, 301), {})


def test_supported_files_of_the_formats_dataset_decode_consistently(get_dataset):
    unsupported = ("x", "plum-blossom")
    pixels = {}
    for path in get_dataset("formats").rglob("*.*"):
        if path.suffix[1:] in formats.IMAGE_EXTENSIONS:
            try:
                pixels[path.name] = decode_image(read_content(path)).pixels.astype(int)
            except ImageError:
                assert path.name.startswith(unsupported)
    assert not [name for name in pixels if name.startswith("x")]
    pairs = [(f"Landscape_{number}.jpg", "Landscape_1.jpg") for number in range(9)]
    pairs += [(name, "kimono.avif") for name in pixels if name.startswith("kimono") and "crop" not in name]
    pairs += [(name, name.replace("basi", "basn")) for name in pixels if name.startswith("basi")]
    for name, original in pairs:
        assert np.abs(pixels[name] - pixels[original]).mean() < 2, name
    palette = get_dataset("formats") / "jpeg2000" / "file9.jp2"
    assert compute_decode_error(read_content(palette), Image.open(io.BytesIO(palette.read_bytes()))) < 0.5


@pytest.mark.parametrize("orientation", [3, 6])
def test_orientation_in_xmp_or_png_text_applies_unless_exif_has_one(orientation):
    xmp, exif = make_xmp(f'tiff:Orientation="{orientation}"'), make_exif(orientation)
    files = [encode_image(PHOTO, format, quality=95, xmp=xmp) for format in ("JPEG", "WEBP")]
    files += [
        insert_png_chunks(encode_image(PHOTO), chunk)
        for chunk in [
            (b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + xmp),
            (
                b"zTXt",
                b"Raw profile type exif\0\0" + zlib.compress(f"\nexif\n{len(exif)}\n{exif.hex()}".encode()),
            ),
            (b"tEXt", b"exif:Orientation\0%d" % orientation),
        ]
    ]
    files.append(encode_tiff(np.asarray(PHOTO, np.uint16) * 257, extratags=[(700, "B", len(xmp), xmp)]))
    for data in files:
        assert compute_decode_error(data, apply_orientation(PHOTO, orientation)) < 2
        assert is_decoded_differently(data)
    upright = encode_image(PHOTO, "JPEG", quality=95, xmp=xmp, exif=make_exif(1))
    assert compute_decode_error(upright, PHOTO) < 2
    assert not is_decoded_differently(upright)


@pytest.mark.parametrize("subifds", [0, 1])
def test_a_leading_tiff_thumbnail_is_skipped(subifds):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as tiff:
        tiff.write(
            np.zeros((8, 12, 3), np.uint8), subfiletype=1, subifds=subifds, extratags=[(274, "H", 1, 6)]
        )
        tiff.write(np.asarray(PHOTO), compression="lzw")
    assert compute_decode_error(buffer.getvalue(), apply_orientation(PHOTO, 6)) < 0.5
    assert read_file_metadata(buffer.getvalue())["frame_count"] == 1
    assert "TIFF subimages" in read_contents(buffer.getvalue()).attachments


@pytest.mark.parametrize("format", FORMATS)
def test_ordinary_files_keep_their_stored_signatures(format):
    assert not is_decoded_differently(encode_image(PHOTO, format, speed=10, exif=make_exif(6)))


def test_each_file_of_the_decoding_dataset_gives_its_expected_image(get_dataset):
    for directory in (get_dataset("cases") / "decoding").iterdir():
        data = next(directory.glob("input.*")).read_bytes()
        if directory.name == "truncated_raw":
            with pytest.raises(ImageError, match="truncated"):
                decode_image(data)
            continue
        actual, expected = decode_image(data), decode_image(next(directory.glob("expected.*")).read_bytes())
        assert (actual.width, actual.height) == (expected.width, expected.height), directory.name
        tolerance = 5 if directory.name == "hdr" else 2.5  # its expected image has another tone curve
        assert np.abs(actual.pixels - expected.pixels.astype(int)).mean() < tolerance, directory.name


def test_an_avif_is_cropped_before_it_is_rotated(get_dataset):
    whole, *cropped = (
        (get_dataset("formats") / "avif" / f"kimono{suffix}.avif").read_bytes()
        for suffix in ("", ".crop", ".mirror-vertical.rotate270.crop")
    )
    for data in cropped:
        assert compute_decode_error(data, Image.open(io.BytesIO(whole)).crop((272, 39, 657, 369))) < 3
        assert is_decoded_differently(data) and "cropped area" in read_contents(data).attachments
