import pickle
from functools import partialmethod

import image_edits
import numpy as np
import pytest
from PIL import Image, ImageDraw
from synthetic_images import encode_image, make_synthetic_photo

import imgindex
from imgindex.core.workers import WorkerPool
from imgindex.features.copies import copy_query


@pytest.fixture(scope="module")
def photos():
    return [make_synthetic_photo(seed) for seed in range(8)]


@pytest.fixture
def photo_index(index, photos):
    index.add_images((str(i), encode_image(photo, "JPEG")) for i, photo in enumerate(photos[:6]))
    return index


def make_screenshot(photo):
    screenshot = Image.new("RGB", (1280, 800), "white")
    screenshot.paste("navy", (0, 0, 1280, 60))
    ImageDraw.Draw(screenshot).text((40, 100), "A page with a photo\n" * 12, "black", font_size=28)
    screenshot.paste(photo, (700, 300))
    return screenshot


def get_rectangles(matches):
    return {match.key: match.rectangle for match in matches if match.relation == "copy"}


def test_a_screenshot_finds_its_photo_and_rectangle(photo_index, photos):
    screenshot = encode_image(make_screenshot(photos[2]), "JPEG")
    matches = photo_index.query(screenshot)
    assert get_rectangles(matches) == {"2": pytest.approx((700, 300, 1084, 556), abs=4)}
    assert matches[0].distance >= copy_query.MIN_EDIT_DISTANCE and matches[1].rectangle is None
    assert photo_index.query(pickle.loads(pickle.dumps(photo_index.describe(screenshot)))) == matches
    assert photo_index.query(screenshot, exact=True)[0] == matches[0]


@pytest.mark.parametrize("gutter", [0, 12])
def test_a_collage_finds_each_photo_even_when_it_is_indexed(photo_index, photos, gutter):
    collage, expected = Image.new("RGB", (2 * 300 + gutter, 2 * 200 + gutter), "white"), {}
    for i in range(4):
        left, top = i % 2 * (300 + gutter), i // 2 * (200 + gutter)
        collage.paste(photos[i].resize((300, 200)), (left, top))
        expected[str(i)] = pytest.approx((left, top, left + 300, top + 200), abs=4)
    assert get_rectangles(photo_index.query(collage)) == expected
    photo_index.add_images([("collage", collage)])
    assert get_rectangles(photo_index.query(collage)) == expected


def test_a_photo_on_another_finds_both(photo_index, photos):
    image = photos[0].resize((768, 512))
    image.paste(photos[1].resize((270, 180)), (400, 60))
    assert get_rectangles(photo_index.query(image)) == {
        "0": pytest.approx((0, 0, 768, 512), abs=6),
        "1": pytest.approx((400, 60, 670, 240), abs=4),
    }


@pytest.mark.parametrize("category", ["slides", "screenshots, one line", "pages, one paragraph", "chats"])
def test_documents_that_share_an_element_are_not_copies(index, photos, category):
    first, *others = image_edits.make_hard_negatives(category, photos[0], 0, 3)
    index.add_images((str(i), other) for i, other in enumerate(others))
    assert others and index.query(first, by="copy") == []


@pytest.mark.parametrize("background", ["white", "black"])
def test_a_cut_out_finds_its_flattened_jpeg(photo_index, photos, background):
    cut_out, alpha = photos[7].convert("RGBA"), Image.new("L", photos[7].size)
    ImageDraw.Draw(alpha).polygon([(30, 230), (120, 20), (200, 110), (330, 30), (350, 220), (190, 170)], 255)
    cut_out.putalpha(alpha)
    flattened = Image.composite(photos[7], Image.new("RGB", alpha.size, background), alpha)
    photo_index.add_images([("flattened", encode_image(flattened, "JPEG"))])
    assert list(get_rectangles(photo_index.query(encode_image(cut_out, "PNG")))) == ["flattened"]


def test_crop_is_in_pixels_of_the_upright_query(photo_index, photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = make_screenshot(photos[3]).transpose(Image.Transpose.ROTATE_90)
    content, crop = image_edits.encode_lossy(rotated, exif=exif), (700, 300, 1084, 556)
    best = photo_index.query(content, crop=crop)[0]
    assert (best.key, best.rectangle) == ("3", crop) and best.distance < copy_query.MIN_EDIT_DISTANCE
    assert next(photo_index.query_many([content], by="layout", crop=list(crop)))[0].key == "3"


@pytest.mark.parametrize(
    "crop", [(), (0, 0, 9), (5, 0, 5, 9), (-1, 0, 9, 9), (0, 0, 9.5, 9), (0, 0, 385, 9), 4]
)
def test_an_invalid_crop_is_a_usage_error(photo_index, photos, crop):
    with pytest.raises(imgindex.UsageError, match="crop must"):
        photo_index.query(photos[0], crop=crop)


def test_crop_needs_pixels(photo_index):
    for arguments in ({"key": "0"}, {"image": photo_index.signature("0")}):
        with pytest.raises(imgindex.UsageError, match="crop needs"):
            photo_index.query(**arguments, crop=(0, 0, 9, 9))


def test_a_query_among_many_frames_of_one_scene_compares_few_in_full(index, photos, monkeypatch):
    rng, pixels = np.random.default_rng(0), np.asarray(photos[0].resize((96, 64)))
    frames = [
        (pixels * rng.uniform(0.9, 1.1) + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)
        for _ in range(301)
    ]
    index.add_images((str(i), frame) for i, frame in enumerate(frames[1:]))
    calls, compare = [], copy_query._compare_as_edit
    monkeypatch.setattr(copy_query, "_compare_as_edit", lambda *args: calls.append(1) or compare(*args))
    assert [match.relation for match in index.query(frames[0])] == ["copy"] * 10
    assert len(calls) <= 10


@pytest.mark.parametrize("worker_count", [0, 1])
def test_edits_are_grouped_alike_in_worker_processes(photo_index, photos, monkeypatch, worker_count):
    photo_index.add_images(
        [
            ("crop", photos[1].crop((40, 30, 340, 230)), {"set": 1}),
            ("rotated", photos[4].rotate(25), {"set": 2}),
        ]
    )
    monkeypatch.setattr(WorkerPool, "map_jobs", partialmethod(WorkerPool.map_jobs, inline_seconds=0))
    with imgindex.open(photo_index.path, workers=worker_count) as index:
        groups = index.duplicates(edits=True)
        assert sorted(sorted(group.keys) for group in groups) == [["1", "crop"], ["4", "rotated"]]
        assert list(index.duplicates(edits=True, where={"set": 1})) == []


@pytest.mark.parametrize("name", image_edits.HARD_EDITS)
def test_most_hard_edits_of_photographs_are_copies_of_their_original_alone(index, get_dataset, name):
    paths, rng = sorted(get_dataset("corel1k").glob("*/*"))[1::50], np.random.default_rng(0)
    index.add(paths)
    copy_keys = [
        list(get_rectangles(index.query(image_edits.HARD_EDITS[name](Image.open(path), rng))))
        for path in paths
    ]
    assert all(keys in ([], [str(path)]) for path, keys in zip(paths, copy_keys, strict=True))
    assert np.mean(list(map(len, copy_keys))) >= 0.75
