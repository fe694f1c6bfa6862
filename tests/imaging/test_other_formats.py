import imagecodecs
import numpy as np
import pytest
from decoding_helpers import (
    PHOTO,
    apply_orientation,
    compute_decode_error,
    make_exif,
    make_psd,
    make_xmp,
)
from PIL import Image
from synthetic_images import encode_image

from imgindex.core.errors import ImageError
from imgindex.imaging.contents import list_missing_contents, read_contents
from imgindex.imaging.decode import decode_image, decode_thumbnail
from imgindex.imaging.file_metadata import read_file_metadata

pytestmark = pytest.mark.filterwarnings("error")


CHANNELS = np.asarray(PHOTO).transpose(2, 0, 1)
ALPHA = PHOTO.convert("L")


@pytest.mark.parametrize("is_large", [False, True], ids=["psd", "psb"])
@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(("factor", "dtype"), [(1, "u1"), (257, ">u2"), (1 / 255, ">f4")])
def test_a_psd_decodes_to_its_composite_without_saved_selections(factor, dtype, is_compressed, is_large):
    channels = (np.vstack([CHANNELS, [ALPHA]]) * float(factor)).astype(dtype)
    assert compute_decode_error(make_psd(channels, 3, is_compressed, is_large, layer_count=1), PHOTO) == 0


def test_psd_color_modes_and_transparency_are_converted():
    inks, lab = (np.array(PHOTO.convert(mode).split()) for mode in ("CMYK", "LAB"))
    assert compute_decode_error(make_psd(255 - inks, 4), PHOTO) < 1
    assert compute_decode_error(make_psd(lab, 9), PHOTO) < 2
    assert compute_decode_error(make_psd(np.array([ALPHA]), 1), ALPHA) == 0
    on_white, on_gray = (
        Image.composite(PHOTO, Image.new("RGB", PHOTO.size, (level,) * 3), ALPHA) for level in (255, 128)
    )
    assert compute_decode_error(make_psd(np.array([*on_white.split(), ALPHA]), layer_count=-1), on_gray) < 1.5


def test_a_psd_without_a_composite_is_rejected_with_a_hint():
    with pytest.raises(ImageError, match="Maximize Compatibility"):
        decode_image(make_psd(CHANNELS, resources=[(1057, b"\0\0\0\1\0")]))


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_jpeg_xl_decodes_to_its_first_frame(mode):
    image = PHOTO.convert(mode)
    if "A" in mode:
        image.putalpha(ALPHA)
    samples = np.atleast_3d(image)
    for frames in samples, np.stack([samples, samples[::-1]]):
        data = bytes(imagecodecs.jpegxl_encode(frames, effort=1))
        assert np.abs(decode_image(data).pixels.astype(int) - decode_image(image).pixels).max() <= 1
    assert read_file_metadata(data) == {"format": "jxl", "frame_count": 2}


def test_a_jpeg_transcoded_to_jpeg_xl_keeps_its_orientation_and_tags():
    jpeg = encode_image(PHOTO, "JPEG", quality=95, exif=make_exif(6), xmp=make_xmp('xmp:Rating="4"'))
    data = bytes(imagecodecs.jpegxl_encode_jpeg(jpeg))
    assert compute_decode_error(data, apply_orientation(PHOTO, 6)) < 2
    assert read_file_metadata(data)["rating"] == 4 and not read_contents(data).is_lossless


@pytest.mark.parametrize("bitmap_format", ["png", "bmp"])
def test_an_icon_decodes_to_its_largest_size(bitmap_format):
    image = PHOTO.resize((128, 128))
    data = encode_image(image, "ICO", sizes=[(16, 16), (128, 128)], bitmap_format=bitmap_format)
    assert compute_decode_error(data, image) == 0


@pytest.mark.parametrize(
    "data", [b"P1 2 1 1 0", b"P2\n# note\n2 1\n9\n0 9\n", b"P4 2 1\n\x80", b"P5 2 #c\n1 15\n\0\x0f"]
)
def test_every_pnm_variant_decodes(data):
    assert np.asarray(decode_thumbnail(data, 2))[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (encode_image(PHOTO, "PPM"), []),
        (encode_image(PHOTO, "PPM") * 2, ["appended data"]),
        (encode_image(PHOTO, "PPM").replace(b"\n", b"\n# a note\n", 1), ["comment"]),
        (b"P1 2 1 1 0", ["PNM data"]),
        (encode_image(PHOTO, "TGA"), []),
        (encode_image(PHOTO, "TGA", id_section=b"a note"), ["comment"]),
        (encode_image(PHOTO, "TGA", rle=True), ["TGA data"]),
        (encode_image(PHOTO, "ICO"), ["icon sizes"]),
        (make_psd(CHANNELS, resources=[(1060, make_xmp('xmp:Rating="4"'))]), ["rating", "Photoshop layers"]),
        (bytes(imagecodecs.jpegxl_encode(np.asarray(PHOTO), effort=1)), ["JPEG XL codestream"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_content_beyond_the_decoded_image_is_reported(data, labels):
    assert list_missing_contents(read_contents(encode_image(PHOTO)), read_contents(data)) == labels
