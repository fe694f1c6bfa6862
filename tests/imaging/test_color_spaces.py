import io
import struct

import imagecodecs
import numpy as np
import pytest
from decoding_helpers import (
    PHOTO,
    compute_decode_error,
    insert_png_chunks,
)
from PIL import Image
from synthetic_images import encode_image

from imgindex.imaging.revisions import is_decoded_differently

pytestmark = pytest.mark.filterwarnings("error")


SRGB = np.asarray(PHOTO) / 255
LINEAR = np.where(SRGB <= 0.04045, SRGB / 12.92, ((SRGB + 0.055) / 1.055) ** 2.4)
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
SRGB_TO_ADOBE_RGB = np.array([[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]])


def quantize(signal, bit_depth=8):
    return (signal * (2**bit_depth - 1)).round().astype(np.uint8 if bit_depth == 8 else np.uint16)


def encode_hdr_signal(transfer):
    """The test photo in BT.2020, with white at 203 nits, as BT.2100 defines PQ (16) and HLG (18)."""
    nits = LINEAR @ BT709_TO_BT2020.T * 203
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = np.maximum(nits @ [0.2627, 0.6780, 0.0593], 1e-9)[..., None] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    highlights = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), highlights)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
@pytest.mark.parametrize("format", ["AVIF", "HEIC", "PNG", "JXL"])
def test_hdr_decodes_to_its_standard_range_rendition(format, transfer):
    signal, options = encode_hdr_signal(transfer), {"primaries": 9, "transfer": transfer}
    if format == "AVIF":
        data = imagecodecs.avif_encode(
            quantize(signal, 10), 95, speed=10, bitspersample=10, matrix=9, **options
        )
    elif format == "JXL":
        data = imagecodecs.jpegxl_encode(quantize(signal, 16), effort=1, **options)
    elif format == "PNG":
        data = insert_png_chunks(
            bytes(imagecodecs.png_encode(quantize(signal, 16))), (b"cICP", bytes([9, transfer, 0, 1]))
        )
    else:
        buffer, pixels = io.BytesIO(), quantize(signal, 16).tobytes()
        nclx = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        pytest.importorskip("pillow_heif").encode(
            "RGB;16", PHOTO.size, pixels, buffer, quality=80, chroma=444, **nclx
        )
        data = buffer.getvalue()
    assert compute_decode_error(bytes(data), PHOTO) < 3
    assert is_decoded_differently(bytes(data)) == (format != "JXL")  # format 1 has no JPEG XL


@pytest.mark.parametrize("gamma", [1.0, 1.6, 2.8])
@pytest.mark.parametrize("is_gray", [False, True])
def test_png_gamma_is_applied_unless_an_srgb_chunk_overrides_it(gamma, is_gray):
    linear, expected = (LINEAR[..., 1], PHOTO.getchannel("G")) if is_gray else (LINEAR, PHOTO)
    stored, chunk = (
        Image.fromarray(quantize(linear ** (1 / gamma))),
        (b"gAMA", round(1e5 / gamma).to_bytes(4)),
    )
    data = insert_png_chunks(encode_image(stored), chunk)
    assert compute_decode_error(data, expected) < 2.5 and is_decoded_differently(data)
    assert compute_decode_error(insert_png_chunks(data, (b"sRGB", b"\0")), stored) == 0


@pytest.mark.parametrize("gamma", [45455, 45000, 0, 2**31])
def test_a_usual_or_invalid_png_gamma_changes_nothing(gamma):
    srgb = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
    data = insert_png_chunks(encode_image(PHOTO), (b"gAMA", gamma.to_bytes(4)), (b"cHRM", srgb))
    assert compute_decode_error(data, PHOTO) == 0 and not is_decoded_differently(data)


@pytest.mark.parametrize(
    ("color_space", "index", "is_adobe_rgb"),
    [(0xFFFF, "R03", True), (2, "R98", True), (0xFFFF, "R98", False)],
)
def test_adobe_rgb_declared_in_exif_is_applied(color_space, index, is_adobe_rgb):
    exif = Image.Exif()
    exif[34665] = {40961: color_space, 40965: {1: index}}
    stored = Image.fromarray(quantize((LINEAR @ SRGB_TO_ADOBE_RGB.T) ** (256 / 563)))
    for format in "JPEG", "PNG", "WEBP":
        data = encode_image(stored, format, quality=100, subsampling=0, lossless=True, exif=exif.tobytes())
        assert compute_decode_error(data, PHOTO if is_adobe_rgb else stored) < 1
        assert is_decoded_differently(data) == is_adobe_rgb


def test_icc_profiles_in_bmp_and_jpeg_2000_are_applied():
    profile = imagecodecs.cms_profile("adobergb")
    stored = Image.fromarray(quantize((LINEAR @ SRGB_TO_ADOBE_RGB.T) ** (256 / 563)))
    plain = encode_image(stored, "BMP")
    pixels, extension = plain[54:], struct.pack("<16x4s52xII4x", b"DEBM", 70 + len(plain), len(profile))
    bmp = plain[:10] + struct.pack("<II", 138, 124) + plain[18:54] + extension + pixels + profile
    jpeg2000 = bytes(imagecodecs.jpeg2k_encode(np.asarray(stored), codecformat="jp2", iccprofile=profile))
    for data in bmp, jpeg2000:
        assert compute_decode_error(data, PHOTO) < 1 and is_decoded_differently(data)
