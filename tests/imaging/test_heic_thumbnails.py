import io

import numpy as np
import pytest
from decoding_helpers import apply_orientation, make_exif
from synthetic_images import make_test_image

import imgindex
from imgindex.imaging.decode import DECODED_SIDE, decode_full_size, decode_image
from imgindex.imaging.heic_thumbnail import read_verified_thumbnail
from imgindex.imaging.heif import open_heic, read_heic
from imgindex.imaging.render import render_frame
from imgindex.imaging.revisions import is_decoded_differently

pytestmark = pytest.mark.filterwarnings("error")


pillow_heif = pytest.importorskip("pillow_heif")
TILE_IDS = np.arange(1, 49, dtype=">u2")


@pytest.fixture
def iphone_file(get_dataset):
    return (get_dataset("cases") / "phone" / "iphone.heic").read_bytes()


def uses_thumbnail(data, side=DECODED_SIDE):
    frame = read_heic(data, side)
    return frame.image.size != frame.size


@pytest.mark.parametrize("orientation", [1, 4, 5, 6])
def test_the_thumbnail_of_a_tiled_image_gives_the_same_upright_image(orientation):
    image, buffer = make_test_image(1, (500, 380)), io.BytesIO()
    options = {"thumbnails": [200], "tile_size": 128, "enc_params": {"preset": "ultrafast"}}
    pillow_heif.from_pillow(image).save(buffer, quality=80, exif=make_exif(orientation), **options)
    data, expected = buffer.getvalue(), apply_orientation(image, orientation)
    assert uses_thumbnail(data, 64) and not uses_thumbnail(data, 128)
    decoded = decode_image(data, 64)
    assert (decoded.width, decoded.height) == expected.size
    assert np.abs(decoded.pixels.astype(int) - decode_image(expected, 64).pixels).mean() < 3


def test_an_iphone_thumbnail_is_used_for_the_signature_but_not_for_verification(iphone_file):
    assert uses_thumbnail(iphone_file) and not is_decoded_differently(iphone_file)
    frame = decode_full_size(iphone_file)
    assert frame.image.size == (3024, 4032)
    assert np.abs(decode_image(iphone_file).pixels.astype(int) - render_frame(frame, (128, 128))).mean() < 1.5


@pytest.mark.parametrize(
    "tile_ids",
    [TILE_IDS[::-1], np.where(TILE_IDS == 28, 41, TILE_IDS)],
    ids=["rearranged", "one-tile-erased"],
)
def test_a_stale_thumbnail_is_not_used(iphone_file, tile_ids):
    assert not uses_thumbnail(iphone_file.replace(TILE_IDS.tobytes(), tile_ids.astype(">u2").tobytes()))


def test_an_intact_thumbnail_does_not_hide_an_unfinished_download(iphone_file):
    prefix = iphone_file[:-20_000]
    for data in prefix, prefix + bytes(20_000):
        assert read_verified_thumbnail(data, open_heic(data), DECODED_SIDE) is None


def test_an_iphone_photo_is_a_duplicate_of_its_jpeg_export(iphone_file, tmp_path):
    (tmp_path / "photo.heic").write_bytes(iphone_file)
    render_frame(decode_full_size(iphone_file), (750, 1000)).save(tmp_path / "export.jpg", quality=90)
    with imgindex.open(tmp_path / "index", "a") as index:
        index.add(tmp_path / "photo.heic")
        index.add(tmp_path / "export.jpg")
        (group,) = index.duplicates()
    assert [(member.width, member.status) for member in group.members] == [(3024, "keep"), (750, "redundant")]
