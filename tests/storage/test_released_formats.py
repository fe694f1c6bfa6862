"""Every released format must open intact and give its recorded results. Never regenerate a fixture."""

import json
import tarfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
import sample_group
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.imaging import decode, revisions
from imgindex.indexes.editor import edit_index
from imgindex.storage import catalog, connection

RELEASED_FORMAT_VERSIONS = [1]


@pytest.fixture(params=RELEASED_FORMAT_VERSIONS)
def fixture_directory(request, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_released_index_gives_its_recorded_results(fixture_directory):
    expected = json.loads((fixture_directory / "expected.json").read_text())
    # Results have gained these fields since the format 1 fixture was recorded.
    new_fields_by_key = {}
    for entry in expected["entries"]:
        dimensions = {"width": entry["width"], "height": entry["height"]}
        entry.setdefault("file_metadata", dimensions | {"bytes": entry["bytes"]})
        new_fields_by_key[entry["key"]] = dimensions | {"file_metadata": entry["file_metadata"]}
    with imgindex.open(fixture_directory / "index") as index:
        assert index.check().ok
        assert [entry.to_json() for entry in index.list()] == expected["entries"]
        assert [group.keys for group in index.duplicates(offline=True)] == expected["duplicates"]
        group_values = {key: values for key, (_, values) in sample_group.read_values(index).items() if values}
        assert group_values == expected.get("group_values", {})
        assert index.linkage()[0] == pytest.approx(np.array(expected["linkage"]))
        for name, measures in expected["matches"].items():
            signature = index.describe(fixture_directory / "queries" / name)
            whole_query = [0, 0, signature.width, signature.height]  # the edited query is a crop
            for by, matches in measures.items():
                # Processors round differently, which can change a stored byte.
                expected_matches = [
                    match
                    | new_fields_by_key[match["key"]]
                    | {"distance": pytest.approx(match["distance"], rel=0.01)}
                    | {"rectangle": None if match["relation"] == "similar" else whole_query}
                    for match in matches
                ]
                results = index.query(fixture_directory / "queries" / name, k=5, by=by)
                assert [match.to_json() for match in results] == expected_matches


def test_feature_extraction_matches_the_released_records(fixture_directory, index):
    with imgindex.open(fixture_directory / "index") as released:
        for photo in (fixture_directory / "photos").iterdir():
            stored_record, current_record = (
                released.signature(f"/photos/{photo.name}").record,
                index.describe(photo).record,
            )
            for field in ("pyramid/5", "appearance"):
                assert np.abs(stored_record[field].astype(int) - current_record[field]).mean() < 0.1
            assert current_record["mixture"] == pytest.approx(stored_record["mixture"], rel=0.01, abs=0.05)
            (match,) = released.query(photo.read_bytes() + b"\0", by="copy")
            assert (match.key, match.distance < 0.05) == (f"/photos/{photo.name}", True)


def test_a_released_index_is_writable(fixture_directory):
    with imgindex.open(fixture_directory / "index", "r+", workers=0) as index:
        index.add_images([("new", make_test_image(200))])
        index.remove(where={"shop": 1})
        assert index.check().ok
        index.compact()
        assert index.query(make_test_image(200))[0].key == "new"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != "lock.mdb"}


def test_reading_changes_nothing_and_needs_no_write_access(fixture_directory, monkeypatch):
    before = read_files(fixture_directory / "index")
    monkeypatch.setattr(connection.os, "access", lambda *_: False)  # permissions do not restrict root
    with imgindex.open(fixture_directory / "index") as index:
        assert index.check().ok and index.info().format_version in RELEASED_FORMAT_VERSIONS
        assert index.query(key="scene-4", k=2)[0].key == "small"
    assert read_files(fixture_directory / "index") == before
    assert not (fixture_directory / "index" / "lock.mdb").exists()


def test_the_first_write_migrates_without_rewriting_a_file(fixture_directory):
    before = read_files(fixture_directory / "index")
    with imgindex.open(fixture_directory / "index", "r+") as index:
        entries = list(index.list())
        index.update_metadata("small", {})
        assert (index.info().format_version, list(index.list()), index.check().ok) == (2, entries, True)
    after = read_files(fixture_directory / "index")
    assert {name for name in before | after if before.get(name) != after.get(name)} == {"data.mdb"}


@pytest.mark.parametrize("fixture_directory", [1], indirect=True)
def test_format_1_entries_stay_pending_until_their_files_are_read(fixture_directory):
    with imgindex.open(fixture_directory / "index", "r+", workers=0) as index:
        key_count, row_count = len(index), index.info().distinct
        report = index.backfill()
        assert (report.offline, report.pending) == (3, {"signatures": row_count, "file_metadata": key_count})
        index.relocate("/photos", fixture_directory / "photos")
        assert index.backfill().updated == 3
        index.add_images([("new", make_test_image(200))])
        index.remove([fixture_directory / "photos" / "0.jpg", "flat-0"])
        index.compact()
        assert index.info().pending == {"signatures": row_count - 4, "file_metadata": key_count - 4}
        assert index.backfill().updated == 0 and index.check().ok


@pytest.mark.parametrize("fixture_directory", [1], indirect=True)
def test_a_wrongly_decoded_row_is_replaced_and_keeps_its_keys(fixture_directory, monkeypatch):
    path = fixture_directory / "photos" / "1.jpg"
    with sample_group.register_group(), imgindex.open(fixture_directory / "index", "r+", workers=0) as index:
        index.relocate("/photos", path.parent)
        sample_group.create_group(index)
        sample_group.supply_values(index, {str(path): 5})
        with edit_index(index._store) as editor:
            entry = catalog.find_entry(editor.transaction, str(path))
            editor.insert_entry(entry._replace(key="alias", file_stat=None))
        row_count = index.info().distinct
        # The current decoder now gives another image for this file.
        other_image = decode.decode_image(encode_image(make_test_image(300)))
        monkeypatch.setattr(revisions, "is_decoded_differently", lambda data: data == path.read_bytes())
        monkeypatch.setattr(decode, "decode_image", lambda *_: other_image)
        assert index.add(path).unchanged == 1
        monkeypatch.undo()
        matches = index.query(make_test_image(300), k=2, by="layout", exact=True)
        assert [(match.key, match.distance < 1) for match in matches] == [(str(path), True), ("alias", True)]
        assert index.get(path).metadata == {"album": "été"}
        assert sample_group.read_values(index)["alias"][1] == [5, 5]
        assert (index.info().pending["signatures"], index.info().distinct) == (row_count - 1, row_count)
        assert index.check().ok


def test_a_later_format_is_refused(fixture_directory):
    with (
        lmdb.open(str(fixture_directory / "index")) as environment,
        environment.begin(write=True) as transaction,
    ):
        transaction.put(b"V", b"999")
    with pytest.raises(imgindex.FormatError, match="999"):
        imgindex.open(fixture_directory / "index", "a")
