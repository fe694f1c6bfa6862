"""Updating an index after files are moved, edited, deleted or unmounted."""

import os
import shutil

import pytest
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.imaging import decode
from imgindex.indexes.editor import edit_index
from imgindex.ingest import pipeline
from imgindex.storage.filters import EMPTY_FILTER


@pytest.fixture
def decode_calls(monkeypatch):
    """A list with one element for each image decoded since it was last cleared."""
    calls, original = [], decode.decode_image
    monkeypatch.setattr(decode, "decode_image", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.fixture
def labeled_index(index, photo_directory, decode_calls):
    """An index of `photo_directory`. Each entry has one common metadata field and one unique field."""
    index.add(photo_directory)
    assert len(decode_calls) == 12
    for seed in range(12):
        index.update_metadata(photo_directory / f"{seed:02}.png", make_metadata(seed))
    decode_calls.clear()
    return index


@pytest.fixture(params=["one commit", "a commit each"])
def commit_batching(request, monkeypatch):
    if request.param == "a commit each":
        monkeypatch.setattr(pipeline, "MAX_KEYS_PER_COMMIT", 1)


def make_metadata(seed):
    return {"seed": seed, f"only{seed}": True}


def get_outcome_counts(report):
    assert not report.skipped
    return report.added, report.unchanged, report.updated, report.moved


def assert_indexed(index, path, seed):
    best_match = index.query(encode_image(make_test_image(seed)), k=1, by="layout")[0]  # decodes nothing
    assert (best_match.key, best_match.relation, best_match.metadata) == (
        str(path),
        "identical",
        make_metadata(seed),
    )


def test_unchanged_files_are_not_read(labeled_index, photo_directory, monkeypatch):
    monkeypatch.setattr("imgindex.imaging.source.read_file", None)
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (0, 12, 0, 0)


def test_a_touched_file_is_not_decoded(labeled_index, photo_directory, decode_calls):
    os.utime(photo_directory / "03.png", (1, 1))
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (0, 12, 0, 0)
    assert not decode_calls


def test_renamed_and_moved_files_keep_their_metadata(
    labeled_index, photo_directory, decode_calls, commit_batching
):
    (photo_directory / "trip").mkdir()
    (photo_directory / "01.png").rename(photo_directory / "renamed.png")
    shutil.copy(photo_directory / "02.png", photo_directory / "trip")  # as a move between drives does
    (photo_directory / "02.png").unlink()
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (0, 10, 0, 2)
    assert_indexed(labeled_index, photo_directory / "renamed.png", 1)
    assert_indexed(labeled_index, photo_directory / "trip" / "02.png", 2)
    assert len(labeled_index) == 12 and not decode_calls and labeled_index.check().ok


def test_a_renamed_directory_is_detected_as_moves(labeled_index, photo_directory, decode_calls):
    assert get_outcome_counts(
        labeled_index.add(photo_directory.rename(photo_directory.with_name("archive")))
    ) == (0, 0, 0, 12)
    assert_indexed(labeled_index, photo_directory.with_name("archive") / "07.png", 7)
    assert len(labeled_index) == 12 and not decode_calls


@pytest.mark.parametrize(
    "renumber",
    [lambda n: n ^ 1, lambda n: n + 1, lambda n: (n + 5) % 12, lambda n: n - 1],
    ids=["swapped", "shifted up", "rotated", "shifted down"],
)
def test_metadata_follows_files_whose_names_are_permuted(
    labeled_index, photo_directory, decode_calls, renumber
):
    renumber_files(photo_directory, renumber)
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (0, 0, 0, 12)
    for seed in range(12):
        assert_indexed(labeled_index, photo_directory / f"{renumber(seed):02}.png", seed)
    assert len(labeled_index) == 12 and not decode_calls and labeled_index.check().ok


def test_metadata_follows_renumbered_files_across_commits(labeled_index, photo_directory, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_KEYS_PER_COMMIT", 1)
    renumber_files(photo_directory, lambda n: n + 3)
    labeled_index.add(photo_directory)
    for seed in range(12):
        assert_indexed(labeled_index, photo_directory / f"{seed + 3:02}.png", seed)
    assert len(labeled_index) == 12 and labeled_index.check().ok


def renumber_files(directory, renumber):
    for seed in range(12):
        (directory / f"{seed:02}.png").rename(directory / f"{seed}.aside")
    for seed in range(12):
        (directory / f"{seed}.aside").rename(directory / f"{renumber(seed):02}.png")


def test_an_edit_that_keeps_its_original_beside_it_loses_no_metadata(
    labeled_index, photo_directory, decode_calls, commit_batching
):
    (photo_directory / "04.png").rename(photo_directory / "original.png")
    make_test_image(40).save(photo_directory / "04.png")
    labeled_index.add(photo_directory)
    assert len(decode_calls) == 1
    assert_indexed(labeled_index, photo_directory / "original.png", 4)
    assert labeled_index.get(photo_directory / "04.png").metadata == make_metadata(4)
    assert labeled_index.query(photo_directory / "04.png", k=1)[0].relation == "identical"


def test_a_file_moved_over_another_merges_their_metadata(labeled_index, photo_directory):
    (photo_directory / "01.png").replace(photo_directory / "02.png")
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (0, 10, 0, 1)
    assert labeled_index.get(photo_directory / "02.png").metadata == make_metadata(2) | make_metadata(1)
    assert len(labeled_index) == labeled_index.info().distinct == 11


def test_an_edit_with_unchanged_size_and_mtime_is_detected(index, tmp_path):
    path = tmp_path / "picture.bmp"
    make_test_image(1).save(path)
    index.add(path, metadata={"kept": 1})
    before = path.stat()
    make_test_image(2).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert get_outcome_counts(index.add(path)) == (0, 0, 1, 0)
    (match,) = index.query(path)
    assert (match.relation, match.metadata) == ("identical", {"kept": 1})


def test_a_file_that_has_become_unreadable_keeps_its_entry(labeled_index, photo_directory):
    (photo_directory / "05.png").write_bytes(encode_image(make_test_image(50))[:500])
    assert [skipped.path for skipped in labeled_index.add(photo_directory).skipped] == [
        str(photo_directory / "05.png")
    ]
    assert_indexed(labeled_index, photo_directory / "05.png", 5)


def test_the_same_bytes_at_two_paths_are_two_keys_and_one_signature(
    labeled_index, photo_directory, decode_calls
):
    shutil.copy(photo_directory / "06.png", photo_directory / "twin.png")
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (1, 12, 0, 0)
    assert (len(labeled_index), labeled_index.info().distinct, decode_calls) == (13, 12, [])
    assert [match.relation for match in labeled_index.query(photo_directory / "06.png", k=3)][:2] == [
        "identical"
    ] * 2
    assert labeled_index.get(photo_directory / "twin.png").metadata == {}
    labeled_index.remove(photo_directory / "twin.png")
    assert_indexed(labeled_index, photo_directory / "06.png", 6)


def test_add_without_prune_removes_no_entry(labeled_index, photo_directory):
    (photo_directory / "00.png").unlink()
    labeled_index.add(photo_directory)
    assert len(labeled_index) == 12
    assert labeled_index.add(photo_directory, prune=True).pruned == 1
    assert photo_directory / "00.png" not in labeled_index


def test_add_prunes_only_under_its_paths_and_after_finding_moves(labeled_index, photo_directory, tmp_path):
    (tmp_path / "other").mkdir()
    (photo_directory / "00.png").unlink()
    (photo_directory / "01.png").rename(tmp_path / "other" / "01.png")
    report = labeled_index.add(tmp_path / "other", prune=True)
    assert (report.moved, report.pruned, len(labeled_index)) == (1, 0, 12)


def test_an_unmounted_volume_loses_no_entry(labeled_index, photo_directory, decode_calls, run_cli):
    moved_directory = photo_directory.rename(photo_directory.with_name("away"))
    photo_directory.mkdir()
    for command in (["add", photo_directory], ["add", photo_directory, "--prune"], ["prune"]):
        result = run_cli(*command)
        assert result.status == 1 and "mounted" in result.stderr
    photo_directory.rmdir()
    moved_directory.rename(photo_directory)
    assert get_outcome_counts(labeled_index.add(photo_directory)) == (0, 12, 0, 0)
    assert not decode_calls
    assert_indexed(labeled_index, photo_directory / "08.png", 8)


def test_a_copy_of_an_unreachable_file_is_not_a_move(labeled_index, photo_directory, tmp_path):
    shutil.copy(photo_directory / "03.png", tmp_path / "copy.png")
    photo_directory.rename(tmp_path / "away")
    photo_directory.mkdir()
    assert get_outcome_counts(labeled_index.add(tmp_path / "copy.png")) == (1, 0, 0, 0)
    assert len(labeled_index) == 13


def test_prune_removes_missing_files_but_no_application_entry(labeled_index, photo_directory):
    labeled_index.add_images([(str(photo_directory / "never a file.png"), make_test_image(30))])
    (photo_directory / "09.png").unlink()
    assert labeled_index.prune(dry_run=True) == [str(photo_directory / "09.png")] and len(labeled_index) == 13
    assert labeled_index.prune() == [str(photo_directory / "09.png")] and len(labeled_index) == 12
    assert labeled_index.check().ok


def test_relocate_rewrites_whole_components_without_the_files(
    labeled_index, photo_directory, tmp_path, decode_calls
):
    shutil.copytree(photo_directory, tmp_path / "photos2")
    labeled_index.add(tmp_path / "photos2")
    labeled_index.add_images(
        [(str(photo_directory / "application"), (photo_directory / "00.png").read_bytes())]
    )
    assert len(labeled_index.relocate(photo_directory, tmp_path / "new", dry_run=True)) == 12
    assert labeled_index.keys(under=tmp_path / "new") == []
    labeled_index.relocate(photo_directory, tmp_path / "new")
    assert labeled_index.keys(under=photo_directory) == [str(photo_directory / "application")]
    assert len(labeled_index.keys(under=tmp_path / "photos2")) == 12
    shutil.copytree(photo_directory, tmp_path / "new")
    assert get_outcome_counts(labeled_index.add(tmp_path / "new")) == (0, 12, 0, 0)
    assert labeled_index.get(tmp_path / "new" / "03.png").metadata == make_metadata(3)
    assert not decode_calls and labeled_index.check().ok


def test_relocate_refuses_a_collision_and_changes_nothing(labeled_index, photo_directory, tmp_path):
    labeled_index.add_images([(str(tmp_path / "new" / "11.png"), make_test_image(30))])
    before = labeled_index.keys()
    with pytest.raises(imgindex.RefusedError, match=r"11\.png"):
        labeled_index.relocate(photo_directory, tmp_path / "new")
    assert labeled_index.keys() == before


def test_relocate_can_move_a_directory_into_itself_and_back(labeled_index, photo_directory):
    before = list(labeled_index.list())
    labeled_index.relocate(photo_directory, photo_directory / "inner")
    assert len(labeled_index.keys(under=photo_directory / "inner")) == 12
    labeled_index.relocate(photo_directory / "inner", photo_directory)
    assert list(labeled_index.list()) == before


def test_adding_under_a_key_replaces_the_image_and_merges_the_metadata(index, decode_calls):
    index.add_images([("sku", encode_image(make_test_image(1)), {"shop": 7, "tags": ["a"]})])
    decode_calls.clear()
    assert get_outcome_counts(
        index.add_images([("sku", encode_image(make_test_image(1)), {"tags": []})])
    ) == (0, 1, 0, 0)
    assert not decode_calls
    with pytest.raises(imgindex.ImageError, match="sku"):
        index.add_images([("sku", b"not an image", {"shop": 0})])
    assert get_outcome_counts(
        index.add_images([("sku", encode_image(make_test_image(2)), {"new": None})])
    ) == (
        0,
        0,
        1,
        0,
    )
    assert index.get("sku").metadata == {"shop": 7, "tags": [], "new": None}
    assert [match.relation for match in index.query(encode_image(make_test_image(1)))] == ["similar"]


def test_filters_reflect_metadata_updates(labeled_index, photo_directory):
    key = str(photo_directory / "03.png")
    labeled_index.update_metadata(key, {"seed": 4.0})
    assert labeled_index.keys(where={"seed": 3}) == labeled_index.keys(where={"seed": "4"}) == []
    assert labeled_index.keys(where={"seed": 4}) == [key, str(photo_directory / "04.png")]
    assert labeled_index.keys(where={"seed": 4, "only3": True}, under=photo_directory) == [key]
    labeled_index.update_metadata(key, {}, replace=True)
    assert labeled_index.keys(where={"only3": True}) == []
    with pytest.raises(imgindex.UnknownKeyError):
        labeled_index.update_metadata("unknown", {})
    assert labeled_index.check().ok


def test_remove_deletes_the_entries_that_meet_every_condition(labeled_index, photo_directory):
    with pytest.raises(imgindex.UsageError):
        labeled_index.remove()
    assert (
        labeled_index.remove([])
        == labeled_index.remove(under=str(photo_directory)[:-1])
        == labeled_index.remove(["unknown"])
        == []
    )
    assert labeled_index.remove(under=photo_directory, where={"seed": 2}, dry_run=True) == [
        str(photo_directory / "02.png")
    ]
    assert len(labeled_index.remove(under=photo_directory)) == 12
    assert (
        labeled_index.query(photo_directory / "02.png") == [] and len(list(photo_directory.iterdir())) == 12
    )
    labeled_index.compact()
    assert labeled_index.check().ok and not list(labeled_index.path.glob("segment-*"))


def test_a_directory_renamed_after_a_remount_is_a_move(index, photo_directory):
    (photo_directory / "trip").mkdir()
    (photo_directory / "00.png").rename(photo_directory / "trip" / "00.png")
    index.add(photo_directory)
    with edit_index(index._store) as editor:  # simulate a different device number at the time of the add
        for entry in list(EMPTY_FILTER.select_entries(editor.transaction)):
            editor.delete_entry(entry)
            editor.insert_entry(
                entry._replace(file_stat=entry.file_stat._replace(device=entry.file_stat.device + 1))
            )
    (photo_directory / "trip").rename(photo_directory / "rome")
    assert (index.add(photo_directory).moved, len(index)) == (1, 12)


def test_copying_then_deleting_files_is_a_move(index, photo_directory, tmp_path):
    index.add(photo_directory, metadata={"kept": True})
    shutil.copytree(photo_directory, tmp_path / "sorted")
    for path in photo_directory.iterdir():
        path.unlink()
    assert index.add(tmp_path, prune=True).moved == len(index.keys(where={"kept": True})) == len(index) == 12
