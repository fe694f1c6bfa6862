import image_edits
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy import ndimage
from synthetic_images import make_synthetic_photo

from imgindex.features.copies import descriptor_table, luma
from imgindex.features.copies.copy_query import MIN_EDIT_DISTANCE, CopyQuery, compute_copy_distances
from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.fingerprint import compute_fingerprint
from imgindex.features.copies.records import DESCRIPTORS_DTYPE, DETAIL_DTYPE
from imgindex.features.copies.thumbnail_prefilter import ThumbnailPrefilter
from imgindex.imaging.decode import decode_image


def compute_fingerprints(*images):
    anchors, details = zip(*(compute_fingerprint(decode_image(image)) for image in images), strict=True)
    return np.concatenate(anchors), np.concatenate(details)


def build_table_array(anchors, first_row=0):
    return np.frombuffer(descriptor_table.build_table(anchors["words"], first_row), np.uint8)


def find_prefilter_candidates(row, anchors, details):
    rows = np.arange(len(anchors))
    prefilter = ThumbnailPrefilter(len(rows), [(rows, anchors, details)])
    return prefilter.find_candidates(row, details[row : row + 1], rows != row)[0].tolist()


def classify_pair(query, stored, with_edits=True):
    copy_query = CopyQuery(compute_fingerprints(query)[1], with_edits)
    (distance,), _ = compute_copy_distances(copy_query, *compute_fingerprints(stored))
    return "same" if distance < MIN_EDIT_DISTANCE else "edited" if distance < 1 else "other"


@pytest.fixture(scope="module")
def collection():
    images = [make_synthetic_photo(seed) for seed in range(40)]
    return images, *compute_fingerprints(*images)


def test_stored_planes_are_jpeg_luma_and_chroma():
    image = decode_image(make_synthetic_photo(0))
    detail_image = DetailImage.from_record(compute_fingerprint(image)[1][0])
    luma, *chroma = np.moveaxis(image.pixels @ np.transpose(
        [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    ), -1, 0)  # fmt: skip
    halved = ndimage.correlate(luma, np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64, mode="nearest")[1::2, 1::2]
    ranges = np.kron(np.ptp(halved.reshape(16, 4, 16, 4), axis=(1, 3)), np.ones((4, 4)))
    assert (np.abs(detail_image.luma - halved) <= ranges / 30 + 0.6).all()
    assert np.abs(detail_image.chroma - np.reshape(chroma, (2, 8, 16, 8, 16)).mean(axis=(2, 4))).max() <= 0.51


def test_blur_and_warp_agree_with_scipy():
    plane = np.random.default_rng(0).uniform(0, 255, (64, 64)).astype(np.float32)
    blurred = ndimage.gaussian_filter(plane, (2.0, 0.8), mode="nearest")
    assert np.abs(luma.blur_plane(plane, 0.8, 2.0) - blurred).max() < 0.2
    transform = np.array([[0.9, 0.1, 2.0], [-0.2, 1.1, -3.0], [0.002, -0.001, 1.0]])
    y, x = np.mgrid[:64, :64] - 31.5
    x, y, w = np.tensordot(transform, [x, y, np.ones_like(x)], 1)
    positions = np.array([y, x]) / w + 31.5
    warped = ndimage.map_coordinates(plane, positions, order=1, mode="nearest")
    assert np.abs(luma.warp_plane(plane, transform) - warped).max() < 0.6


@pytest.mark.parametrize("name", image_edits.EDITS)
def test_an_edit_matches_its_original_in_both_directions_and_nothing_else(collection, name):
    images, anchors, details = collection
    rng = np.random.default_rng(0)
    edited = compute_fingerprints(
        *(image_edits.encode_lossy(image_edits.EDITS[name](image, rng)) for image in images[:5])
    )
    match_count = 0
    for queries, stored in ((edited, (anchors, details)), ((anchors, details), edited)):
        for row in range(5):
            copy_query = CopyQuery(queries[1][row : row + 1], True)
            distances, _ = compute_copy_distances(copy_query, *stored)
            is_near_duplicate = distances < MIN_EDIT_DISTANCE
            assert set(np.flatnonzero(distances < 1)) <= {row}
            assert name in image_edits.NEAR_DUPLICATE_EDITS or not is_near_duplicate.any()
            has_expected_relation = (
                is_near_duplicate[row]
                if name in image_edits.NEAR_DUPLICATE_EDITS and name != "GIF"
                else 0 < distances[row] < 1
            )
            match_count += (
                has_expected_relation
                and row
                in descriptor_table.rank_rows_by_votes(
                    copy_query.lookup_descriptors, [build_table_array(stored[0])]
                )[:1]
            )
    assert match_count >= 8


@pytest.mark.parametrize("orientation", Image.Transpose)
def test_every_orientation_is_a_near_duplicate(orientation):
    for image in (
        make_synthetic_photo(1),
        *image_edits.make_hard_negatives("pages", None, 0, 1),
        *image_edits.make_hard_negatives("icons", None, 0, 1),
    ):
        assert classify_pair(image.transpose(orientation), image, with_edits=False) == "same"


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: ImageEnhance.Brightness(image).enhance(1.06),
        lambda image: ImageEnhance.Contrast(image).enhance(1.12),
        lambda image: ImageEnhance.Color(image).enhance(1.2),
        lambda image: image.crop((6, 4, 384, 256)),
        lambda image: image.rotate(1, Image.Resampling.BICUBIC),
        lambda image: ImageOps.expand(image, (3, 2)),
    ],
)
def test_a_slight_edit_is_not_a_near_duplicate(edit):
    assert classify_pair(edit(make_synthetic_photo(2)), make_synthetic_photo(2)) == "edited"
    assert classify_pair(edit(make_synthetic_photo(2)), make_synthetic_photo(2), with_edits=False) == "other"


def test_distances_rank_near_duplicates_first_and_depend_only_on_the_pair():
    image, rng = make_synthetic_photo(3), np.random.default_rng(0)
    names = ["JPEG 30", "crop to 90%", "crop to 50%"]
    anchors, details = compute_fingerprints(
        image, *(image_edits.EDITS[name](image, rng) for name in names), make_synthetic_photo(4)
    )
    copy_query = CopyQuery(details[:1], True)
    distances, _ = compute_copy_distances(copy_query, anchors, details)
    assert 0 < distances[0] < distances[1] < distances[2] < distances[3] < 1 < distances[4]
    assert (distances < MIN_EDIT_DISTANCE).tolist() == [True, True, False, False, False]
    assert [
        compute_copy_distances(copy_query, anchors[[i]], details[[i]])[0][0] for i in range(5)
    ] == distances.tolist()


@pytest.mark.parametrize("category", image_edits.HARD_NEGATIVES)
def test_a_hard_negative_is_not_a_copy_but_a_downscaled_file_is(category):
    for seed in range(2):
        first, *others = image_edits.make_hard_negatives(category, make_synthetic_photo(seed), seed, 3)
        smaller = image_edits.encode_lossy(
            image_edits.resize_image(first, None, 0.5), "PNG" if category == "icons" else "JPEG", 75
        )
        assert classify_pair(smaller, first) == "same"
        for other in others:
            assert (
                classify_pair(first, other)
                == classify_pair(other, first)
                == classify_pair(smaller, other)
                == "other"
            )


@pytest.mark.parametrize("side", [16, 24])
def test_small_icons_with_different_glyphs_are_not_copies(side):
    for seed in range(20):
        first, *others = (
            icon.resize((side, side)) for icon in image_edits.make_hard_negatives("icons", None, seed)
        )
        assert classify_pair(first.transpose(Image.Transpose.ROTATE_90), first) == "same"
        assert all(classify_pair(first, other) == "other" for other in others)


def test_a_lossless_screenshot_with_one_changed_word_is_not_a_copy():
    images = [
        image_edits.make_hard_negatives("screenshots", make_synthetic_photo(0), 0, 1)[0] for _ in range(2)
    ]
    for image, word in zip(images, ["accepted", "declined"], strict=True):
        ImageDraw.Draw(image).text((600, 750), word, "#ddd", font_size=17)
    assert classify_pair(*images) == "other"


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (4000, 3), (64, 64)])
def test_flat_images_match_only_the_same_color(size):
    colors = ["black", "white", "red", (250, 0, 0), (128, 128, 128), (131, 131, 131)]
    anchors, details = compute_fingerprints(*(Image.new("RGB", size, color) for color in colors))
    for row, color in enumerate(colors):
        copy_query = CopyQuery(
            compute_fingerprints(Image.new("RGB", (2 * size[0], 2 * size[1]), color))[1], True
        )
        assert np.flatnonzero(compute_copy_distances(copy_query, anchors, details)[0] < 1).tolist() == [row]
        assert (
            row
            in descriptor_table.rank_rows_by_votes(
                copy_query.lookup_descriptors, [build_table_array(anchors)]
            )[:2]
        )


def test_lookup_finds_a_screenshot_among_many_with_the_same_layout():
    images = image_edits.make_hard_negatives("screenshots", make_synthetic_photo(0), 0, 48)
    smaller = [
        image_edits.encode_lossy(image_edits.resize_image(images[row], None, 0.5)) for row in (20, 40, 47)
    ]
    anchors, details = compute_fingerprints(*images, *smaller)
    for row, copy in zip((20, 40, 47), (48, 49, 50), strict=True):
        copy_query = CopyQuery(details[[copy]], True)
        assert (
            row
            in descriptor_table.rank_rows_by_votes(
                copy_query.lookup_descriptors, [build_table_array(anchors[:48])]
            )[:5]
        )
        assert find_prefilter_candidates(row, anchors, details)[0] == copy


@pytest.mark.parametrize("category", ["photos", "pages", "icons", "drawings", "flat colors", "gradients"])
def test_prefilter_keeps_every_verified_near_duplicate(category):
    image = (
        make_synthetic_photo(5)
        if category == "photos"
        else image_edits.make_hard_negatives(category, None, 5, 1)[0]
    )
    versions = [image]
    for side in (16, 32, 64, 200):
        small = image_edits.resize_image(image, None, side / min(image.size))
        versions += [small.transpose(orientation) for orientation in Image.Transpose]
        versions += [] if category == "icons" else [image_edits.encode_lossy(small, "JPEG", 30)]
    anchors, details = compute_fingerprints(*versions, make_synthetic_photo(6))
    copy_query = CopyQuery(details[:1], False)
    ranked_rows = descriptor_table.rank_rows_by_votes(
        copy_query.lookup_descriptors, [build_table_array(anchors)]
    )
    near_duplicate_rows = np.intersect1d(
        np.flatnonzero(compute_copy_distances(copy_query, anchors, details)[0] < MIN_EDIT_DISTANCE)[1:],
        ranked_rows,
    )
    candidates = find_prefilter_candidates(0, anchors, details)
    assert len(near_duplicate_rows) >= 7 and set(near_duplicate_rows) <= set(candidates) <= set(
        range(1, len(versions))
    )


def test_prefilter_rejects_different_tints_tones_and_aspect_ratios():
    image = make_synthetic_photo(5)
    tinted = Image.fromarray(np.asarray(image) + np.uint8([0, 0, 12]))
    darker = ImageEnhance.Brightness(image.convert("L")).enhance(0.7)
    anchors, details = compute_fingerprints(
        image, tinted, image.resize((384, 240)), image.convert("L"), darker
    )
    assert (
        find_prefilter_candidates(0, anchors, details) == find_prefilter_candidates(3, anchors, details) == []
    )


@pytest.mark.parametrize("with_edits", [False, True])
def test_a_lookup_returns_every_copy_from_every_table(collection, with_edits):
    _, anchors, details = collection
    repeated_anchors = np.concatenate([anchors[1:], anchors[:1].repeat(3000)])
    tables = [
        build_table_array(repeated_anchors[:0]),
        build_table_array(repeated_anchors[:1000], 7),
        build_table_array(repeated_anchors[1000:], 1007),
    ]
    copy_query = CopyQuery(details[:1], with_edits)
    assert sorted(descriptor_table.rank_rows_by_votes(copy_query.lookup_descriptors, tables)[:3000]) == list(
        range(7 + 39, 7 + len(repeated_anchors))
    )
    rows, query_indices, _ = descriptor_table.find_code_matches(copy_query.lookup_descriptors, tables, 1000).T
    is_in_last_table = rows >= 1007  # only that table has over 1,000 copies
    assert np.bincount(query_indices[is_in_last_table]).max() == 1000
    assert set(range(7 + 39, 1007)) <= set(rows.tolist())
    assert (
        len(descriptor_table.rank_rows_by_votes(copy_query.lookup_descriptors, tables[:1]))
        == len(compute_copy_distances(copy_query, anchors[:0], details[:0])[0])
        == 0
    )


def test_a_table_is_laid_out_as_documented_and_fits_the_budget(collection):
    _, anchors, _ = collection
    data = descriptor_table.build_table(anchors["words"], 5)
    first_row, bits, count = np.frombuffer(data, "<u4", 3).tolist()
    starts = np.frombuffer(data, "<u4", 2**bits + 1, 12)
    entries = np.frombuffer(data, "<u8", offset=16 + 4 * 2**bits).tolist()
    expected = [
        w >> 20 << 20 | row for row, words in enumerate(anchors["words"].tolist()) for w in words if w
    ]
    assert (first_row, count, entries) == (5, len(expected), sorted(expected))
    assert np.repeat(range(2**bits), np.diff(starts)).tolist() == [entry >> 64 - bits for entry in entries]
    assert DESCRIPTORS_DTYPE.itemsize + DETAIL_DTYPE.itemsize + len(data) / len(anchors) <= 3100


def test_edited_photographs_are_copies(get_dataset):
    paths = sorted(get_dataset("corel1k").glob("*/*"))[1::50]
    anchors, details = compute_fingerprints(*(path.read_bytes() for path in paths))
    rng, is_found = np.random.default_rng(0), []
    for name in image_edits.HEADLINE_EDITS:
        for row, path in enumerate(paths):
            copy_query = CopyQuery(
                compute_fingerprints(
                    image_edits.encode_lossy(image_edits.EDITS[name](Image.open(path), rng))
                )[1],
                True,
            )
            is_found.append(
                np.flatnonzero(compute_copy_distances(copy_query, anchors, details)[0] < 1).tolist() == [row]
            )
    assert np.mean(is_found) >= 0.97
