import hashlib

import numpy as np
import pytest
import scipy.linalg
from synthetic_images import make_test_image
from synthetic_vectors import add_placeholder_images, compute_cosine_distances, make_clustered_vectors

import imgindex
from imgindex import DamagedError, RefusedError, UnknownKeyError, UsageError
from imgindex.features.vectors import quantize_vectors
from imgindex.storage.vectors import read_vector_batches

DISTANCE_TOLERANCE = 1e-4


@pytest.fixture
def keys(index):
    return add_placeholder_images(index, 60)


@pytest.fixture
def vectors(index, keys):
    vectors = make_clustered_vectors(len(keys), 24)
    index.set_vectors(keys, vectors, model="test")
    return vectors


def assert_vectors_equal(actual, expected):
    expected = np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert (np.linalg.norm(actual - expected, axis=1) <= 1e-4 * np.linalg.norm(expected, axis=1)).all()


def get_keys(matches):
    return [match.key for match in matches]


@pytest.mark.parametrize("width", [1, 2, 63, 64, 65, 768, 4096])
def test_vectors_of_any_width_and_scale_round_trip_and_give_cosine_distances(index, keys, width):
    rng = np.random.default_rng(width)
    vectors = make_clustered_vectors(len(keys), width) * 10 ** rng.uniform(-25, 25, (len(keys), 1))
    vectors[0], vectors[1] = np.eye(width)[-1], 1
    index.set_vectors(keys, vectors, model="test")
    assert_vectors_equal(index.get_vectors(keys), vectors)
    query = rng.normal(size=width)
    expected = dict(zip(keys, compute_cosine_distances(vectors, query), strict=True))
    matches = index.query(vector=query, k=1000)
    assert {match.key: match.distance for match in matches} == pytest.approx(expected, abs=DISTANCE_TOLERANCE)
    assert index.query(vector=query, k=3) == matches[:3]


@pytest.mark.parametrize("dtype", [np.float16, np.longdouble, np.int8, np.uint64, bool, ">f4"])
def test_any_real_dtype_and_memory_order_is_accepted(index, keys, dtype):
    vectors = np.asfortranarray([[127, 0, 127], [0, 100, 1]]).astype(dtype)
    index.set_vectors(np.array(keys[:2]), vectors, model="test")
    assert_vectors_equal(index.get_vectors(iter(keys[:2])), vectors)
    assert get_keys(index.query(vector=vectors[1])) == [keys[1], keys[0]]


def test_query_by_key_uses_its_vector_and_excludes_it(index, keys, vectors):
    expected = compute_cosine_distances(vectors, vectors[7]).argsort()[1:11]
    matches = index.query(key=keys[7], by="semantic")
    assert get_keys(matches) == [keys[i] for i in expected]
    assert {match.relation for match in matches} == {"similar"}


@pytest.mark.parametrize("exact", [False, True])
def test_filters_apply_before_the_top_k(index, keys, vectors, exact):
    distances = compute_cosine_distances(vectors, vectors[0])
    expected = [i for i in distances.argsort() if i % 3 == 1]
    options = {"vector": vectors[0], "exact": exact}
    assert get_keys(index.query(where={"shard": 1}, **options)) == [keys[i] for i in expected[:10]]
    limit = distances[expected[2:4]].mean()
    assert len(index.query(where={"shard": 1}, max_distance=limit, **options)) == 3
    assert index.query(where={"shard": 9}, **options) == []


def test_under_and_stored_images_work_with_vectors(index, keys, photo_directory):
    index.add(photo_directory)
    paths = sorted(photo_directory.iterdir())
    index.set_vectors([*paths, keys[0]], [[1, i] for i in range(12)] + [[1, 0]], model="test")
    matches = index.query(paths[0], k=3, by="semantic", under=photo_directory)
    assert get_keys(matches) == [str(path) for path in paths[:3]]
    assert matches[0].relation == "identical"


def test_images_without_a_vector_are_counted_and_never_match(index, keys, run_cli):
    assert (index.info().model, index.info().missing_vectors) == (None, None)
    assert "model" not in run_cli("info").stdout
    index.set_vectors(keys[:2], [[1, 0], [0, 1]], model="test")
    info = index.info()
    assert (info.model, info.vector_width, info.missing_vectors) == ("test", 2, 58)
    assert "model\ttest" in run_cli("info").stdout
    assert get_keys(index.query(vector=[1, 0])) == keys[:2]
    assert np.isnan(index.get_vectors(keys[1:3], allow_missing=True)).tolist() == [[False] * 2, [True] * 2]
    with pytest.raises(UsageError, match="'00002' has no vector"):
        index.get_vectors(keys[1:3])
    with pytest.raises(UsageError, match="no vector from 'test' for the query image"):
        index.query(key=keys[2], by="semantic")


def test_an_index_without_vectors_says_how_to_add_them(index, keys):
    for call in (
        lambda: index.query(vector=[1]),
        lambda: index.query(key=keys[0], by="semantic"),
        lambda: index.get_vectors(keys),
    ):
        with pytest.raises(UsageError, match=r"has no vectors: .*set_vectors"):
            call()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"vectors": np.ones((2, 25))}, UsageError, "width 25, but .* have 24"),
        ({"vectors": np.ones((2, 4097)), "replace": True}, UsageError, "1 to 4,096, got 4,097"),
        ({"vectors": np.ones((2, 0))}, UsageError, "1 to 4,096, got 0"),
        ({"vectors": np.ones((3, 24))}, UsageError, r"shape \(2, width\).*got \(3, 24\)"),
        ({"vectors": np.ones(2)}, UsageError, "shape"),
        ({"vectors": [[1], [1, 2]]}, UsageError, "rectangular"),
        ({"vectors": [["a"], ["b"]]}, UsageError, "real numbers"),
        ({"vectors": np.ones((2, 24), complex)}, UsageError, "real numbers"),
        ({"vectors": [[1] * 24, [1] * 23 + [np.nan]]}, UsageError, "'00001' must be finite.* 23 is nan"),
        ({"vectors": [[1] * 24, [np.inf] * 24]}, UsageError, "finite"),
        ({"vectors": [[1] * 24, [0] * 24]}, UsageError, "'00001' is all zeros"),
        ({"vectors": [[1] * 24, [1e200] * 24]}, UsageError, "norm"),
        ({"keys": ["00000", "unknown"]}, UnknownKeyError, "'unknown'"),
        ({"keys": ["00000", "unknown"], "model": "other", "replace": True}, UnknownKeyError, "'unknown'"),
        ({"keys": "00000"}, UsageError, r"shape \(1, width\)"),
        ({"keys": [0, 1]}, UsageError, "keys must be"),
        ({"keys": ["00000"] * 2, "model": "other", "replace": True}, RefusedError, "repeated"),
        ({"model": "other"}, UsageError, "'other', but .* 'test'.*replace=True"),
        ({"model": ""}, UsageError, "model must be"),
        ({"model": "a\x1b[2J"}, UsageError, "printable"),
    ],
)
def test_invalid_vectors_are_refused_and_change_nothing(index, keys, vectors, arguments, error, message):
    with pytest.raises(error, match=message):
        index.set_vectors(**{"keys": keys[:2], "vectors": np.eye(2, 24), "model": "test"} | arguments)
    assert_vectors_equal(index.get_vectors(keys), vectors)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vector": np.ones(23)}, r"shape \(24,\) .*'test', got \(23,\)"),
        ({"vector": np.ones((2, 24))}, "shape"),
        ({"vector": np.zeros(24)}, "all zeros"),
        ({"vector": np.full(24, np.nan)}, "finite"),
        ({"vector": np.full(24, 1e200)}, "norm"),
        ({"vector": "a dog"}, "real numbers"),
        ({"vector": np.ones(24), "by": "layout"}, "'auto' or 'semantic'"),
    ],
)
def test_invalid_query_vectors_are_refused(index, vectors, arguments, message):
    with pytest.raises(UsageError, match=message):
        index.query(**arguments)


def test_replace_changes_the_model_and_keeps_vectors_of_the_same_model(index, keys, vectors):
    index.set_vectors(keys[:1], [[1, 2]], model="other", replace=True)
    index.set_vectors(keys[1:2], [[2, 1]], model="other", replace=True)
    assert (index.info().model, index.info().missing_vectors) == ("other", 58)
    assert get_keys(index.query(vector=[1, 0])) == [keys[1], keys[0]]
    assert index.check().ok


def test_keys_of_one_image_share_a_vector_and_a_different_one_is_refused(index):
    index.add_images([("a", make_test_image(1)), ("b", make_test_image(1)), ("c", make_test_image(2))])
    with pytest.raises(RefusedError, match="'a' and 'b' are the same image"):
        index.set_vectors(["a", "b"], [[1, 0], [0, 1]], model="test")
    assert index.info().model is None
    index.set_vectors(["a"], [[1, 0]], model="test")
    assert index.info().missing_vectors == 1
    with pytest.raises(RefusedError, match="'b' is the same image as 'a'"):
        index.set_vectors(["b"], [[0, 1]], model="test")
    assert_vectors_equal(index.get_vectors(["a", "b"]), [[1, 0], [1, 0]])
    index.set_vectors(["b"], [[1, 0.001]], model="test")
    index.set_vectors(["a", "b"], [[0, 1], [0, 1]], model="test")
    index.remove(["a"])
    assert_vectors_equal(index.get_vectors(["b"]), [[0, 1]])


def test_vectors_survive_removal_compaction_and_backup(index, keys, vectors, tmp_path):
    index.remove(keys[:20])
    vectors[30] = -vectors[30]
    index.set_vectors([keys[30]], vectors[30:31], model="test")
    expected = index.query(vector=vectors[0], k=100)
    assert sorted(get_keys(expected)) == keys[20:]
    index.backup(tmp_path / "backup")
    index.compact()
    with imgindex.open(tmp_path / "backup") as backup:
        for copy in (index, backup):
            assert copy.query(vector=vectors[0], k=100) == expected
            assert_vectors_equal(copy.get_vectors(keys[20:]), vectors[20:])
            assert copy.check().ok
    index.remove(keys)
    assert index.query(vector=vectors[0]) == []
    index.compact()
    assert index.query(vector=vectors[0]) == []
    assert index.info().model == "test"


def test_batches_hold_the_unit_vectors_of_the_selected_rows(index, vectors):
    with index._store.open_snapshot() as snapshot:
        ((rows, batch),) = read_vector_batches(snapshot, np.array([3, 5], np.uint32))
    assert rows.tolist() == [3, 5]
    assert_vectors_equal(batch, vectors[rows] / np.linalg.norm(vectors[rows], axis=1, keepdims=True))


@pytest.mark.parametrize("column", ["code", "scales", "row"])
def test_a_damaged_vector_is_reported_and_repair_keeps_the_others(index, keys, vectors, column):
    with index._store.open_snapshot() as snapshot:
        segment = snapshot.manifest.groups["vectors"].segments[0]
    with open(index.path / segment.name, "r+b") as file:
        file.seek(segment.offsets[column])
        file.write(b"\xff" * 4)
    with pytest.raises(DamagedError):
        index.get_vectors(keys[:1])
    if column == "row":
        with pytest.raises(DamagedError):
            index.query(vector=vectors[0])
    assert any(keys[0] in problem for problem in index.check(repair=True).problems)
    assert index.check().ok
    assert index.info().missing_vectors == 1
    assert_vectors_equal(index.get_vectors(keys[1:]), vectors[1:])


def test_the_rotation_is_the_one_that_the_format_defines():
    stream = hashlib.shake_128(b"imgindex rotation").digest(3 * 128 * 8)
    expected = vector = np.random.default_rng(0).normal(size=128)
    for words in np.frombuffer(stream, "<u8").reshape(3, 128):
        expected = expected[words.argsort()] * np.where(words % 2, -1, 1)
        expected = (scipy.linalg.hadamard(64) @ expected.reshape(64, 2)).T.ravel() / 8
    expected = 128 + expected / np.linalg.norm(vector) * 25.6 * 128**0.5
    assert quantize_vectors(vector[None])["code"][0] == pytest.approx(expected, abs=0.501)


def test_filter_operators_and_offset_apply_to_vector_queries(index, keys, vectors):
    expected = [keys[i] for i in compute_cosine_distances(vectors, vectors[0]).argsort() if i % 3]
    assert (
        get_keys(index.query(vector=vectors[0], where={"shard": {"$gte": 1}}, offset=10)) == expected[10:20]
    )


def test_a_vector_follows_a_moved_file_but_not_new_content(index, photo_directory):
    index.add(photo_directory)
    moved, edited = photo_directory / "00.png", photo_directory / "01.png"
    index.set_vectors([moved, edited], [[1, 0], [0, 1]], model="test")
    moved = moved.rename(photo_directory / "moved.png")
    make_test_image(99).save(edited)
    index.add(photo_directory)
    assert get_keys(index.query(vector=[0, 1])) == [str(moved)]
