"""File metadata and contents, against files that ExifTool tags and reads."""

import io
import json
import random
import struct
import subprocess
import zlib
from contextlib import suppress

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from imgindex.core.errors import ImageError
from imgindex.imaging.contents import (
    have_different_capture_times,
    list_missing_contents,
    read_contents,
    read_samples,
)
from imgindex.imaging.file_metadata import read_file_metadata

pytestmark = pytest.mark.filterwarnings("error")

FORMATS = ["jpeg", "png", "webp", "tiff", "avif", "heic", "jpeg2000", "gif"]
EXTENSIONS = {"jpeg2000": "jp2"}
TAG_ARGUMENTS = [
    *("-DateTimeOriginal=2008:07:01 12:00:00", "-Make=Acme", "-Model=One", "-LensModel=50mm"),
    *("-GPSLatitude*=-33.5", "-GPSLongitude*=151.25", "-XMP:Rating=4"),
    *("-XMP:Subject=café", "-XMP:Subject=sea", "-XMP:Description=A view"),
]
EXPECTED_FIELDS = {
    "capture_time": "2008-07-01T12:00:00",
    "camera": "Acme One",
    "lens": "50mm",
    "latitude": -33.5,
    "longitude": 151.25,
    "rating": 4,
    "keywords": ["café", "sea"],
    "caption": "A view",
}


def encode_image(format="jpeg", colors=("red",), **options):
    first, *others = (Image.new("RGB", (64, 48), color) for color in colors)
    output = io.BytesIO()
    if format == "heic":
        file = pillow_heif.from_pillow(first)
        for image in others:
            file.add_from_pillow(image)
        file.save(output)
    else:
        first.save(
            output, format, **options, **({"save_all": True, "append_images": others} if others else {})
        )
    return output.getvalue()


def run_exiftool(*arguments, data=None):
    return subprocess.run(["exiftool", "-q", *arguments], input=data, capture_output=True, check=True).stdout


def list_missing(primary, other):
    return list_missing_contents(read_contents(primary), read_contents(other))


@pytest.fixture(scope="module")
def tagged_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagged")
    paths = {format: directory / f"a.{EXTENSIONS.get(format, format)}" for format in FORMATS}
    for format, path in paths.items():
        path.write_bytes(encode_image(format))
    run_exiftool(*TAG_ARGUMENTS, *paths.values())
    return {format: path.read_bytes() for format, path in paths.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_fields_are_read_from_every_format(tagged_files, format):
    basic_fields = {"format": format, "frame_count": 1}
    assert read_file_metadata(encode_image(format)) == basic_fields
    assert read_file_metadata(tagged_files[format]) == EXPECTED_FIELDS | basic_fields


@pytest.mark.parametrize("format", FORMATS)
def test_tags_are_compared_across_formats(tagged_files, format):
    assert list_missing(encode_image("bmp"), encode_image(format)) == []
    assert list_missing(tagged_files["jpeg"], tagged_files[format]) == []
    expected = ["capture time", "GPS", "rating", "keywords", "caption", "camera", "lens"]
    assert list_missing(encode_image(format), tagged_files[format]) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_corruption_raises_only_image_error(tagged_files, format):
    generator = random.Random(0)
    for _ in range(150):
        data = bytearray(tagged_files[format])
        for _ in range(4):
            data[generator.randrange(32, len(data))] = generator.choice([0, 1, 2, 5, 48, 255])
        assert read_file_metadata(bytes(data))["frame_count"] >= 1
        with suppress(ImageError):
            read_contents(bytes(data))


def test_camera_files_match_exiftool(get_dataset):
    paths = sorted((get_dataset("cases") / "exif").glob("*.jpg"))
    names = "-DateTimeOriginal", "-EXIF:Model", "-Composite:GPSLatitude", "-Composite:GPSLongitude"
    for path, expected in zip(paths, json.loads(run_exiftool("-j", "-n", *names, *paths)), strict=True):
        fields = read_file_metadata(path.read_bytes())
        if time := expected.get("DateTimeOriginal"):
            assert fields["capture_time"] == time[:19].replace(":", "-", 2).replace(" ", "T")
        assert fields.get("camera", "").endswith(expected.get("Model", "").strip())
        assert fields.get("latitude") == pytest.approx(expected.get("GPSLatitude"))
        assert fields.get("longitude") == pytest.approx(expected.get("GPSLongitude"))


def test_sidecar_overrides_only_its_own_fields(tagged_files, tmp_path):
    run_exiftool("-Rating=2", tmp_path / "a.jpg.xmp")
    fields = read_file_metadata(tagged_files["jpeg"], str(tmp_path / "a.jpg"))
    assert (fields["rating"], fields["caption"]) == (2, "A view")


def test_malformed_tag_invalidates_only_its_field(tagged_files):
    fields = read_file_metadata(tagged_files["jpeg"].replace(b"2008:07:01", b"2008:13:01"))
    assert EXPECTED_FIELDS.keys() - fields.keys() == {"capture_time"}


def test_superset_of_keywords_suffices_across_iptc_and_xmp(tagged_files):
    iptc = run_exiftool("-IPTC:Keywords=sea", "-IPTC:Caption-Abstract=A view", "-", data=encode_image())
    assert list_missing(tagged_files["png"], iptc) == []
    assert "keywords" in list_missing(iptc, tagged_files["png"])


def test_subseconds_count_only_when_both_files_have_them():
    def read_with_subseconds(subseconds):
        exif = Image.Exif()
        exif.get_ifd(34665).update({36867: "2008:07:01 12:00:00", 37521: subseconds})
        return read_contents(encode_image(exif=exif))

    first, second, whole = map(read_with_subseconds, ["10", "35", ""])
    assert have_different_capture_times(first, second)
    assert not have_different_capture_times(first, whole)
    assert (list_missing_contents(first, whole), list_missing_contents(whole, first)) == (
        [],
        ["capture time"],
    )


@pytest.mark.parametrize("format", [*FORMATS, "bmp"])
def test_appended_data_counts_but_padding_does_not(format):
    data = encode_image(format)
    assert list_missing(data, data + bytes(100)) == []
    assert list_missing(data, data + b"PK\3\4 an archive") == ["appended data"]


@pytest.mark.parametrize("format", ["png", "webp", "tiff", "avif", "heic", "gif", "mpo"])
def test_further_frames_count(format):
    first, second = (encode_image(format, ("red", color)) for color in ("green", "blue"))
    assert list_missing(first, second) == [{"tiff": "pages", "mpo": "second picture"}.get(format, "frames")]
    assert read_file_metadata(first)["frame_count"] == (1 if format == "mpo" else 2)


def test_private_chunks_and_text_count_but_encoder_comments_do_not():
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", "a prompt", zip=True)
    info.add(b"prVt", b"an editable source")
    assert list_missing(encode_image(), encode_image("png", pnginfo=info)) == ["prVt chunk", "text"]
    assert list_missing(encode_image(), encode_image(comment="Lavc61.19.100")) == []
    assert list_missing(encode_image(), encode_image(comment="Lavc61.19.100, our cat")) == ["comment"]


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}, {"bigtiff": True}])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_16bit_tiff_samples_are_exact(shape, options):
    samples, output = np.random.default_rng(0).integers(0, 65536, shape, np.uint16), io.BytesIO()
    tifffile.imwrite(output, samples, **options)
    assert np.array_equal(read_samples(output.getvalue()), samples)
    assert list_missing(encode_image(), output.getvalue()) == []


@pytest.mark.parametrize(("color_type", "channel_count"), [(4, 2), (2, 3), (6, 4)])
def test_16bit_png_samples_are_exact(color_type, channel_count):
    samples = np.random.default_rng(0).integers(0, 65536, (5, 7, channel_count), np.uint16)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    output = io.BytesIO()
    output.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(output, b"IHDR", struct.pack(">IIBBxxx", 7, 5, 16, color_type))
    PngImagePlugin.putchunk(output, b"IDAT", rows)
    PngImagePlugin.putchunk(output, b"IEND")
    assert np.array_equal(read_samples(output.getvalue()), samples)


def test_maker_note_is_equal_after_relocation(get_dataset):
    original = (get_dataset("cases") / "exif/Panasonic_DMC-FZ30.jpg").read_bytes()
    assert list_missing(run_exiftool("-Artist=Ann", "-", data=original), original) == []
    assert list_missing(run_exiftool("-MakerNotes:all=", "-", data=original), original) == ["maker notes"]
