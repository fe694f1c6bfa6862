import pytest
from synthetic_images import make_test_image

import imgindex


@pytest.fixture
def populated_index(index):
    index.add_images((key, make_test_image(0), {"old": "x" * 40_000}) for key in "abc")
    return index


def test_a_mapping_updates_many_keys(populated_index):
    populated_index.update_metadata({"a": {"n": 1}, "b": {"n": 2}})
    assert [(entry.metadata.get("n"), "old" in entry.metadata) for entry in populated_index.list()] == [
        (1, True),
        (2, True),
        (None, True),
    ]
    populated_index.update_metadata({"a": {"n": 2}, "c": {}}, replace=True)
    assert [populated_index.get(key).metadata for key in "ac"] == [{"n": 2}, {}]
    assert populated_index.keys(where={"n": 2}) == ["a", "b"] and populated_index.check().ok


@pytest.mark.parametrize(
    ("key", "metadata"), [("absent", {}), ("b", 5), ("b", {"n": {1}}), ("b", {"new": "x" * 40_000})]
)
def test_one_invalid_update_changes_nothing(populated_index, key, metadata):
    expected = list(populated_index.list())
    with pytest.raises(imgindex.Error, match=f"'{key}'"):
        populated_index.update_metadata({"a": {"n": 1}, key: metadata})
    assert list(populated_index.list()) == expected


@pytest.mark.parametrize("arguments", [("a",), ({"a": {}}, {})])
def test_the_two_forms_cannot_be_mixed(populated_index, arguments):
    with pytest.raises(imgindex.UsageError, match="key and metadata"):
        populated_index.update_metadata(*arguments)
