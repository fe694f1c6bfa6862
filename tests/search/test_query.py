import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from synthetic_images import encode_image, make_test_image

import imgindex

MEASURES = ["auto", "layout", "regions", "copy"]
LARGE_SIZE = (384, 256)


@pytest.fixture(scope="module")
def shop_index(tmp_path_factory):
    """Keys 0 to 199, in shops 0 to 9, of which every fiftieth is also on sale."""
    with imgindex.open(tmp_path_factory.mktemp("shop"), "a", workers=0, leaf_size=8) as index:
        index.add_images(
            (str(seed), make_test_image(seed, LARGE_SIZE), {"shop": seed % 10, "sale": seed % 50 == 0})
            for seed in range(200)
        )
        yield index


def get_keys(matches):
    return [match.key for match in matches]


def test_matches_rank_identical_then_copy_then_similar(index):
    original = make_test_image(0, LARGE_SIZE)
    cropped = original.crop((40, 20, 360, 240))
    index.add_images(
        [("same", encode_image(original)), ("small", original.resize((192, 128))), ("crop", cropped)]
    )
    index.add_images((str(seed), make_test_image(seed, LARGE_SIZE)) for seed in range(1, 9))
    matches = index.query(encode_image(original))
    assert get_keys(matches)[:3] == ["same", "small", "crop"]
    assert [match.relation for match in matches] == ["identical", "copy", "copy", *["similar"] * 7]
    assert 0 == matches[0].distance < matches[1].distance < matches[2].distance < 1 <= matches[3].distance
    assert index.query(encode_image(original), by="copy") == matches[:3]
    assert index.query(make_test_image(99, LARGE_SIZE), by="copy") == []


@pytest.mark.parametrize("by", MEASURES[:3])
def test_a_distance_depends_on_the_pair_alone(shop_index, index, by):
    query = ImageOps.mirror(make_test_image(7, LARGE_SIZE))
    matches = shop_index.query(query, k=200, by=by)
    assert len(matches) == 200
    assert [(match.distance, match.key) for match in matches] == sorted(
        (match.distance, match.key) for match in matches
    )
    for match in matches[::40]:
        index.add_images([("only", make_test_image(int(match.key), LARGE_SIZE))])
        assert index.query(query, by=by)[0].distance == match.distance


@pytest.mark.parametrize("by", MEASURES[:3])
@pytest.mark.parametrize("exact", [False, True])
def test_ties_are_ordered_by_key(index, by, exact):
    image = make_test_image(1)
    names = [f"{number:02}" for number in np.random.default_rng(0).permutation(30)]
    index.add_images(
        (name, encode_image(image) + name.encode()) for name in names
    )  # the same pixels, other bytes
    assert get_keys(index.query(make_test_image(2), k=3, by=by, exact=exact)) == ["00", "01", "02"]


@pytest.mark.parametrize("by", MEASURES[:3])
def test_filters_apply_before_the_top_k(shop_index, by):
    query = shop_index.describe(make_test_image(500))
    all_matches = shop_index.query(query, k=200, by=by, exact=True)
    assert (
        shop_index.query(query, by=by, where={"shop": 3})
        == [match for match in all_matches if match.metadata["shop"] == 3][:10]
    )
    assert sorted(get_keys(shop_index.query(query, by=by, where={"shop": 0.0, "sale": True}))) == [
        "0",
        "100",
        "150",
        "50",
    ]
    assert shop_index.query(query, by=by, where={"shop": "3"}) == []


def test_a_filter_includes_or_excludes_a_copy(shop_index):
    query = make_test_image(13, LARGE_SIZE).resize((200, 133))
    for where, expected in [
        ({"shop": 3}, ["13"]),
        ({"sale": False}, ["13"]),
        ({"shop": 4}, []),
        ({"sale": True}, []),
    ]:
        assert get_keys(shop_index.query(query, by="copy", where=where)) == expected


@pytest.mark.parametrize("by", MEASURES[:3])
def test_a_query_by_key_excludes_that_key(shop_index, by):
    assert (
        shop_index.query(key="5", by=by) == shop_index.query(make_test_image(5, LARGE_SIZE), k=11, by=by)[1:]
    )


def test_max_distance_truncates_the_matches(shop_index):
    matches = shop_index.query(make_test_image(500))
    assert shop_index.query(make_test_image(500), max_distance=matches[3].distance) == matches[:4]


def test_every_input_type_gives_the_same_matches(shop_index, tmp_path):
    image = make_test_image(500)
    image.save(tmp_path / "query.png")
    content = encode_image(image)
    signature = pickle.loads(pickle.dumps(shop_index.describe(image)))
    image_inputs = [
        tmp_path / "query.png",
        str(tmp_path / "query.png"),
        content,
        io.BytesIO(content),
        np.array(image),
        signature,
    ]
    expected = shop_index.query(image)
    assert (
        [shop_index.query(image_input) for image_input in image_inputs]
        == list(shop_index.query_many(image_inputs))
        == [expected] * 6
    )


def test_query_many_is_lazy_and_names_an_unreadable_image(shop_index):
    def generate_images():
        yield make_test_image(1, LARGE_SIZE)
        yield "absent.png"
        raise AssertionError("read too far")

    results = shop_index.query_many(generate_images())
    assert next(results)[0].key == "1"
    with pytest.raises(imgindex.ImageError, match=r"absent\.png"):
        next(results)
    failed_matches, valid_matches = shop_index.query_many(
        [b"not an image", make_test_image(1, LARGE_SIZE)], on_error="report"
    )
    assert (failed_matches, bool(failed_matches.error), valid_matches[0].key, valid_matches.error) == (
        [],
        True,
        "1",
        None,
    )


def test_a_long_batch_moves_to_workers_and_keeps_its_order(shop_index):
    images = [encode_image(make_test_image(seed % 200, LARGE_SIZE), "JPEG") for seed in range(200)] * 4
    with imgindex.open(shop_index.path, workers=2) as parallel_index:
        best_keys = [matches[0].key for matches in parallel_index.query_many(images, k=1)]
    assert best_keys == [str(seed % 200) for seed in range(800)]


@pytest.mark.parametrize(
    "options",
    [
        {"k": 0},
        {"k": 1.5},
        {"by": "color"},
        {"effort": 0},
        {"effort": 1e308},
        {"under": ""},
        {"under": []},
        {"where": "shop=1"},
        {"effort": float("nan")},
        {"max_distance": -1},
        {"key": "1"},
    ],
)
def test_invalid_options_raise_usage_error(shop_index, options):
    with pytest.raises(imgindex.UsageError):
        shop_index.query(make_test_image(0), **options)


@pytest.mark.parametrize("by", MEASURES[:3])
def test_extreme_k_and_effort_are_accepted(shop_index, by):
    assert len(shop_index.query(make_test_image(0), k=10**30, by=by, effort=1e9)) == 200
    assert len(shop_index.query(make_test_image(0), by=by, effort=1e-9)) == 10


def test_a_signature_from_other_settings_is_refused(shop_index, tmp_path):
    with imgindex.open(tmp_path / "other", "a", size=8) as other, pytest.raises(imgindex.UsageError):
        shop_index.query(other.describe(make_test_image(0)))


def test_a_thumbnail_comes_from_the_pyramid_when_the_file_has_changed(index, photo_directory):
    index.add(photo_directory)
    path = photo_directory / "03.png"
    for tolerance in (2, 12):
        thumbnail = index.thumbnail(str(path), 48)
        assert thumbnail.size == (48, 32)
        assert (
            np.abs(
                np.array(thumbnail, int)
                - np.array(make_test_image(3).resize((48, 32), Image.Resampling.BILINEAR))
            ).mean()
            < tolerance
        )
        Image.new("RGB", (50, 50)).save(path)


def test_similar_images_are_mostly_of_the_query_class(get_dataset, tmp_path):
    with imgindex.open(tmp_path / "index", "a") as index:
        index.add(get_dataset("corel1k"))
        hits = [
            match.key.split("/")[-2] == key.split("/")[-2]
            for key in index.keys()[::2]
            for match in index.query(key=key)
        ]
    assert np.mean(hits) >= 0.78


def test_the_nearest_of_many_copies_are_found(index):
    original = make_test_image(0, LARGE_SIZE)
    sizes = ((width, 2 * width // 3) for width in range(120, 384, 3))
    index.add_images((str(size), encode_image(original.resize(size), "JPEG")) for size in sizes)
    for k in (1, 10):
        assert index.query(original, k=k) == index.query(original, k=k, exact=True)


@pytest.mark.parametrize("single_image", ["photo.jpg", np.zeros((8, 8, 3), np.uint8), make_test_image(0)])
def test_query_many_rejects_a_single_image(shop_index, single_image):
    with pytest.raises(imgindex.UsageError):
        shop_index.query_many(single_image)


@pytest.mark.parametrize("image", [b"\xff\xd8", [np.zeros((8, 8), np.uint8)], make_test_image(0)])
def test_add_rejects_in_memory_images_and_suggests_add_images(shop_index, image):
    with pytest.raises(imgindex.UsageError, match="add_images"):
        shop_index.add(image)
