"""File metadata from `add` and `add_images` to the public results."""

import pickle

import pytest
from PIL import ExifTags, Image
from synthetic_images import encode_image, make_test_image

from imgindex.imaging import decode

CAPTURE_TIME = "2008-07-01T12:00:00"
SIDECAR = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="{}"/></rdf:RDF></x:xmpmeta>"""


def encode_photo(caption=None):
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = "Camera 1"
    if caption:
        exif[ExifTags.Base.ImageDescription] = caption
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2008:07:01 12:00:00"
    return encode_image(make_test_image(0), "JPEG", exif=exif)


def make_expected_fields(data):
    return {
        **{"capture_time": CAPTURE_TIME, "camera": "Camera 1", "format": "jpeg", "frame_count": 1},
        **{"width": 96, "height": 64, "bytes": len(data)},
    }


def test_every_result_has_the_file_metadata(index, tmp_path):
    data = encode_photo()
    (path := tmp_path / "a.jpg").write_bytes(data)
    index.add(path)
    expected = make_expected_fields(data)
    [sole_match] = index.query(data, by="layout")
    signature = pickle.loads(pickle.dumps(index.describe(data)))
    index.add_images([("bytes", data), ("path", path), ("signature", signature)])
    index.add(path, metadata={"a": 1})
    [group] = index.duplicates()
    results = [sole_match, *index.list(), *index.query(data), *group.members]
    assert len(results) == 13
    for result in pickle.loads(pickle.dumps(results)):
        assert result.file_metadata == result.to_json()["file_metadata"] == expected
        assert (result.width, result.height) == (96, 64)


def test_pixels_have_only_dimensions(index):
    index.add_images([("a", make_test_image(0))])
    assert index.get("a").file_metadata == {"width": 96, "height": 64, "bytes": 0}


def test_a_huge_tag_costs_only_its_field(index):
    data = encode_photo(caption='x"' * 25_000)
    index.add_images([("a", data)])
    assert index.get("a").file_metadata == make_expected_fields(data)


@pytest.mark.parametrize("sidecar_name", ["a.xmp", "a.jpg.XMP"])
@pytest.mark.parametrize("is_named", [False, True])
def test_sidecar_changes_are_noticed_without_decoding(index, tmp_path, monkeypatch, sidecar_name, is_named):
    (directory := tmp_path / "photos").mkdir()
    paths = [directory / "a.jpg", directory / "copy.jpg"]
    for path in paths:
        path.write_bytes(encode_photo())
    index.add(directory)
    monkeypatch.delattr(decode, "decode_image")
    sidecar = directory / sidecar_name
    for rating in 3, 5, None:
        sidecar.write_text(SIDECAR.format(rating)) if rating else sidecar.unlink()
        report = index.add(paths if is_named else directory)
        assert (report.updated, report.unchanged) == (1, 1)
        assert [entry.file_metadata.get("rating") for entry in index.list()] == [rating, None]
        assert index.add(directory).unchanged == 2
