"""`add_images(on_duplicate=...)` and `Signature` items."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.ingest import batch_commit


def encode_copy(seed, quality=90):
    return encode_image(make_test_image(seed, (192, 128)), "JPEG", quality=quality)


def test_concurrent_uploads_store_each_photo_once(index):
    def upload_photos(thread):
        for repeat in range(4):
            for seed in range(10):
                item = f"{seed}/{thread}/{repeat}", encode_copy(seed, 75 + 4 * thread + repeat)
                index.add_images([item], on_duplicate="skip")

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(upload_photos, range(4)))
    assert [entry.key[0] for entry in index.list()] == list("0123456789")


def test_copies_within_a_batch_are_skipped(index):
    items = [("a", encode_copy(0)), ("b", encode_copy(1)), ("c", encode_copy(0)), ("d", encode_copy(1, 80))]
    report = index.add_images(items, on_duplicate="skip")
    assert [(skipped.path, skipped.existing_key) for skipped in report.skipped] == [("c", "a"), ("d", "b")]
    assert index.keys() == ["a", "b"]
    assert index.check().ok


def test_raising_commits_only_the_earlier_items(index):
    items = [("a", encode_copy(0)), ("b", encode_copy(0, 80)), ("c", encode_copy(1))]
    with pytest.raises(imgindex.DuplicateError, match="cannot add b: it is a copy of a") as caught:
        index.add_images(items, on_duplicate="raise", on_error="report")
    assert pickle.loads(pickle.dumps(caught.value)).existing_key == "a"
    assert index.keys() == ["a"]


def test_a_key_is_not_a_duplicate_of_itself(index):
    index.add_images([("a", encode_copy(0)), ("b", encode_copy(1)), ("c", encode_copy(1))])
    report = index.add_images([("a", encode_copy(0, 80)), ("b", encode_copy(1))], on_duplicate="raise")
    assert (report.updated, report.unchanged) == (1, 1)


@pytest.mark.parametrize("should_compact", [False, True])
def test_commits_between_the_search_and_the_lock_are_seen(index, monkeypatch, should_compact):
    index.add_images([("removed", encode_copy(0))])
    edit_index = batch_commit.edit_index

    def commit_first(*arguments, **options):
        monkeypatch.undo()
        index.add_images([("first", encode_copy(1))])
        index.remove(["removed"])
        if should_compact:
            index.compact()
        return edit_index(*arguments, **options)

    monkeypatch.setattr(batch_commit, "edit_index", commit_first)
    report = index.add_images([("a", encode_copy(0, 80)), ("b", encode_copy(1, 80))], on_duplicate="skip")
    assert [skipped.existing_key for skipped in report.skipped] == ["first"]
    assert index.keys() == ["a", "first"]


def test_a_signature_is_stored_like_its_image(index, tmp_path):
    signature = index.describe(encode_copy(0))
    index.add_images([("a", signature)])
    assert index.query(encode_copy(0))[0].relation == "identical"
    assert index.check().ok
    with (
        imgindex.open(tmp_path / "other", "a", size=16) as other_index,
        pytest.raises(imgindex.UsageError, match="color space or size"),
    ):
        other_index.add_images([("a", signature)])


def test_an_unknown_policy_is_refused(index):
    with pytest.raises(imgindex.UsageError, match="on_duplicate"):
        index.add_images([], on_duplicate="ignore")
