import numpy as np
import pytest
import pywt
from PIL import Image
from reference_mixtures import compute_image_appearance, compute_lab_image, fit_image_mixture, stack_mixtures
from scipy.spatial.distance import cdist
from synthetic_images import encode_image, make_test_image

from imgindex.evaluation.dataset import compute_histogram
from imgindex.features import texture
from imgindex.features.appearance import REGION_BYTES, compute_appearance
from imgindex.features.divergence import compute_symmetric_kl
from imgindex.imaging.decode import decode_image


def compute_l1_distance(first, second):
    return np.abs(first.astype(int) - second).sum()


def find_neighbors(distances, neighbor_count):
    return np.argsort(distances + np.diag(np.full(len(distances), np.inf)), axis=1)[:, :neighbor_count]


def make_stripes(period, is_vertical, phase=0):
    waves = 128 + 80 * np.sin(2 * np.pi * (np.arange(128) + phase) / period)
    rows = np.tile(waves.astype(np.uint8), (128, 1))
    return rows if is_vertical else rows.T.copy()


def test_haar_bands_match_pywavelets():
    plane = np.random.default_rng(0).uniform(0, 255, (1, 64, 64)).astype(np.float32)
    mean, (y_detail, x_detail, diagonal) = pywt.dwt2(plane[0], "haar")
    np.testing.assert_allclose(
        2 * texture._compute_haar_bands(plane)[0], [mean, x_detail, y_detail, diagonal], atol=1e-3
    )


def test_region_bytes_depend_on_the_mixture_alone():
    mixture = fit_image_mixture(make_test_image(0))
    original, other = (
        compute_appearance(decode_image(image), compute_lab_image(image), mixture)
        for image in (make_test_image(0), make_test_image(1))
    )
    assert (original.shape, original.dtype, REGION_BYTES) == ((128,), np.uint8, 64)
    assert (
        compute_l1_distance(original[:64], other[:64]) == 0 < compute_l1_distance(original[64:], other[64:])
    )


def test_region_bytes_shortlist_the_photos_nearest_by_divergence(get_dataset):
    pixel_arrays = [
        decode_image(path.read_bytes()).pixels for path in sorted(get_dataset("scenes").glob("*/*"))
    ]
    mixtures = stack_mixtures(map(fit_image_mixture, pixel_arrays))
    regions = np.array([compute_image_appearance(pixels)[:REGION_BYTES] for pixels in pixel_arrays])
    nearest = find_neighbors(np.array([compute_symmetric_kl(mixture, mixtures) for mixture in mixtures]), 10)
    shortlists = find_neighbors(cdist(regions, regions, "cityblock"), len(pixel_arrays) // 10)
    assert np.mean(list(map(np.isin, nearest, shortlists, strict=True))) > 0.95


def test_region_bytes_distance_increases_with_the_blend_fraction():
    blended = [
        compute_image_appearance(Image.blend(make_test_image(0), make_test_image(1), step / 4))[:REGION_BYTES]
        for step in range(5)
    ]
    assert (np.diff([compute_l1_distance(blended[0], other) for other in blended]) > 0).all()


def test_texture_distinguishes_images_of_the_same_colors():
    query = compute_image_appearance(make_stripes(9, True))
    shifted = compute_l1_distance(query, compute_image_appearance(make_stripes(9, True, phase=4)))
    assert 3 * shifted < compute_l1_distance(query, compute_image_appearance(make_stripes(9, False)))
    assert 2 * shifted < compute_l1_distance(query, compute_image_appearance(make_stripes(40, True)))


def test_flat_images_are_ranked_by_color():
    colors = [(200, 30, 30), (190, 40, 35), (200, 120, 30), (30, 30, 200)]
    red, *others = (compute_image_appearance(np.full((1, 1, 3), color, np.uint8)) for color in colors)
    near, orange, blue = (compute_l1_distance(red, other) for other in others)
    assert 0 < near < orange < blue


def test_a_recompressed_image_stays_nearest_to_its_original():
    images = [make_test_image(seed, (256, 192)) for seed in range(30)]
    originals = [compute_image_appearance(image) for image in images]
    copies = [compute_image_appearance(encode_image(image, "JPEG", quality=75)) for image in images]
    assert cdist(copies, originals, "cityblock").argmin(axis=1).tolist() == list(range(30))


def test_a_image_of_another_size_is_rejected():
    with pytest.raises(ValueError, match="reshape"):
        compute_appearance(
            decode_image(make_test_image(0), 64),
            compute_lab_image(make_test_image(0)),
            fit_image_mixture(make_test_image(0)),
        )


@pytest.mark.parametrize(("name", "min_precision"), [("corel1k", 0.81), ("scenes", 0.55)])
def test_nearest_neighbors_share_a_class_more_often_than_by_histogram(get_dataset, name, min_precision):
    paths = sorted(get_dataset(name).glob("*/*"))
    labels = np.array([path.parent.name for path in paths])
    pixel_arrays = [decode_image(path.read_bytes()).pixels for path in paths]
    vectors = [compute_image_appearance(pixels) for pixels in pixel_arrays]
    roots = np.sqrt([compute_histogram(pixels) for pixels in pixel_arrays])

    def compute_precision(distances):
        return (labels[find_neighbors(distances, 10)] == labels[:, None]).mean()

    assert (
        compute_precision(cdist(vectors, vectors, "cityblock"))
        > min_precision
        > compute_precision(-roots @ roots.T)
    )
