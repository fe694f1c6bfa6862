import io
import os
import pickle
import subprocess
import tracemalloc

import numpy as np
import pytest
from decoding_helpers import PHOTO, encode_tiff, insert_png_chunks, make_exif, make_flat_jpeg
from PIL import Image
from synthetic_images import encode_image, make_test_image

from imgindex.core.errors import ImageError
from imgindex.imaging import formats
from imgindex.imaging.decode import decode_image
from imgindex.imaging.source import compute_digest, read_content, read_file

pytestmark = pytest.mark.filterwarnings("error")


def test_every_source_type_gives_the_same_content(tmp_path):
    data, path = encode_image(PHOTO), tmp_path / "photo"
    path.write_bytes(data)
    stream = io.BytesIO(data)
    stream.seek(0, os.SEEK_END)  # as it is just after saving into it
    for source in path, str(path), bytearray(data), memoryview(data), stream:
        assert read_content(source) == data
    assert stream.tell() == len(data)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as pipe:
        assert read_content(pipe.stdout) == data


def test_digests_are_equal_only_for_equal_upright_pixels():
    array, palette = np.asarray(PHOTO), PHOTO.convert("P")
    equivalent = [PHOTO, array, np.asfortranarray(array), Image.open(io.BytesIO(encode_image(PHOTO)))]
    assert len({compute_digest(read_content(image)) for image in equivalent}) == 1
    recolored = palette.copy()
    recolored.putpalette(palette.getpalette()[::-1])
    cmyk = PHOTO.convert("CMYK")
    tagged = Image.open(io.BytesIO(encode_image(PHOTO, exif=make_exif(3))))
    distinct = [array, array.reshape(301, 203, 3), palette, recolored, cmyk, np.asarray(cmyk), tagged]
    assert len({compute_digest(read_content(image)) for image in distinct}) == len(distinct)


def test_content_is_a_picklable_snapshot():
    data = encode_image(
        PHOTO.convert("P"), "GIF", transparency=0, save_all=True, append_images=[make_test_image(2)]
    )
    animation, array = Image.open(io.BytesIO(data)), np.array(PHOTO)
    contents = [read_content(animation), read_content(array)]
    assert animation.mode == "P"
    animation.seek(1)
    array[:] = 0
    frame, pixels = pickle.loads(pickle.dumps(contents))
    assert np.array_equal(decode_image(frame).pixels, decode_image(data).pixels)
    assert np.array_equal(pixels, PHOTO)


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        (np.zeros((9, 9)), r"\* 255"),
        (np.zeros((9, 9), int), "astype"),
        (np.zeros((3, 9, 9), np.uint8), "transpose"),
        (np.zeros((2, 9, 9, 3), np.uint8), "one image"),
        (np.zeros((0, 9), np.uint8), "no pixels"),
        (io.StringIO("text"), "'rb'"),
        (None, "not NoneType"),
    ],
)
def test_unsupported_sources_are_rejected_with_a_hint(source, hint):
    with pytest.raises(ImageError, match=hint):
        read_content(source)


def test_unusable_files_are_rejected_with_a_reason_that_omits_the_path(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "empty").touch()
    (tmp_path / "index").mkdir()
    (tmp_path / "index" / "imgindex.lock").touch()
    (tmp_path / "index" / "lock.mdb").write_bytes(encode_image(PHOTO))
    (tmp_path / "link").symlink_to("index/lock.mdb")
    for name, head, size in ("huge", b"\xff\xd8\xff", formats.MAX_FILE_BYTES + 1), ("video", b"", 1 << 30):
        (tmp_path / name).write_bytes(head)
        os.truncate(tmp_path / name, size)
    reasons = {
        "fifo": "regular",
        "empty": "empty",
        "huge": "limit",
        "video": "not an image",
        "missing": "no such",
    }
    for name, reason in (
        reasons | {"index": "directory", "index/lock.mdb": "index", "link": "index"}
    ).items():
        with pytest.raises(ImageError, match=reason) as caught:
            read_file(tmp_path / name)
        assert str(tmp_path) not in str(caught.value)


@pytest.mark.parametrize("change", [os.unlink, lambda path: os.truncate(path, 100), os.utime])
def test_a_file_that_changes_while_it_is_read_is_rejected(tmp_path, monkeypatch, change):
    path = tmp_path / "photo.png"
    PHOTO.save(path)
    os.utime(path, (0, 0))
    monkeypatch.setattr(formats, "check_file_size", lambda size: change(path))  # runs between open and read
    with pytest.raises(ImageError, match=r"changed|no such"):
        read_file(path)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "16-bit TIFF"])
def test_a_large_file_is_in_memory_once(format, tmp_path):
    padding, path = bytes(32 << 20), tmp_path / "large"
    if format == "JPEG":  # gray, with zeros in its scan, so that it is decoded again with noise
        data = make_flat_jpeg(800, 800)[:-2] + padding + b"\xff\xd9" + padding
    elif format == "PNG":
        noise = np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8)
        data = insert_png_chunks(encode_image(Image.fromarray(noise), compress_level=0), (b"tEXt", b"a\0b"))
    elif format == "TIFF":
        data = encode_image(PHOTO, format) + padding
    else:
        data = encode_tiff(
            np.zeros((1500, 1500, 16), np.uint16), photometric="minisblack", planarconfig="contig"
        )
    path.write_bytes(data)
    tracemalloc.start()
    try:
        decode_image(read_content(path))
        assert tracemalloc.get_traced_memory()[1] < 1.4 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "name"), [(b'<?xml version="1.0"?>\n<svg/>', "SVG"), (b"v/1\x01\x02", "EXR")]
)
def test_an_unsupported_image_format_is_named_with_a_hint(data, name):
    with pytest.raises(ImageError, match=f"{name} images are not supported: convert"):
        decode_image(data)
