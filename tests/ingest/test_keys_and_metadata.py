"""Limits on keys and metadata, and filtering by them."""

import os
import shutil
from pathlib import Path

import pytest
from synthetic_images import make_test_image

import imgindex


def test_unusual_and_long_keys_round_trip(index):
    keys = ["a\nb\t", " ", "\xe9", "e\u0301", "\udcff", "\x1b[31m[red]", "😀" * 4096]
    keys += ["k" * length + end for length in (479, 480, 511, 16000) for end in "ab"]
    index.add_images((key, make_test_image(seed), {"key": key}) for seed, key in enumerate(keys))
    index.remove([keys.pop()])
    index.compact()
    assert sorted(index.keys()) == sorted(keys)
    for seed, key in enumerate(keys):
        assert index.query(make_test_image(seed), k=1)[0].key == key
        assert index.keys(where={"key": key}) == [key]
    assert index.check().ok


@pytest.mark.parametrize("key", ["", "a\0b", "k" * 20000, 7, None], ids=lambda key: repr(key)[:8])
def test_an_invalid_key_is_refused(index, key):
    with pytest.raises(imgindex.UsageError):
        index.add_images([(key, make_test_image(0))])
    assert len(index) == 0


def test_long_paths_and_undecodable_names_can_be_filtered_moved_and_pruned(index, tmp_path):
    deep_directory = tmp_path.joinpath(*["d" * 200] * 3)
    paths = [deep_directory / directory / os.fsdecode(b"caf\xe9\n.png") for directory in ("one", "one more")]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        make_test_image(seed).save(path)
    index.add(deep_directory)
    assert index.keys(under=deep_directory / "one") == [str(paths[0])]
    moved = paths[0].rename(deep_directory / "one" / "moved.png")
    assert index.add(deep_directory).moved == 1
    shutil.rmtree(deep_directory / "one more")
    assert index.prune() == [str(paths[1])]
    assert [Path(key) for key in index.keys()] == [moved]  # noqa: SIM118


def test_metadata_that_would_grow_past_the_limit_changes_nothing(index):
    index.add_images([("sku", make_test_image(1), {"a": "x" * 40000})])
    with pytest.raises(imgindex.UsageError, match="limit"):
        index.update_metadata("sku", {"b": "x" * 40000})
    with pytest.raises(imgindex.UsageError, match="limit"):
        index.add_images([("sku", make_test_image(2), {"b": "x" * 40000})])
    assert list(index.get("sku").metadata) == ["a"]
    assert index.query(make_test_image(1))[0].relation == "identical"


@pytest.mark.parametrize("by", ["auto", "layout", "regions"])
def test_a_selective_filter_still_gives_k_matches(index, by):
    index.add_images((f"{seed}", make_test_image(seed, (32, 32)), {"shop": seed % 20}) for seed in range(160))
    all_matches = index.query(make_test_image(999), k=160, by=by, exact=True)
    expected = [match for match in all_matches if match.metadata == {"shop": 7}][:5]
    assert index.query(make_test_image(999), k=5, by=by, where={"shop": 7}) == expected
    assert index.query(make_test_image(999), by=by, where={"shop": 99}) == []
