from itertools import combinations

import numba
import numpy as np
import pytest
from PIL import Image
from reference_mixtures import (
    compute_lab_image,
    compute_log_density,
    fit_image_mixture,
    get_components,
    make_mixture,
    sample_mixture,
    stack_mixtures,
)
from scipy.special import logsumexp
from scipy.stats import spearmanr
from sklearn.mixture import GaussianMixture
from synthetic_images import make_test_image

from imgindex.features.divergence import compute_symmetric_kl
from imgindex.features.mixture import COVARIANCE_FLOOR, TERM_INDEX, fit_mixture
from imgindex.native.simd import exp2, load_lanes, log2, store_lanes

FLOOR_MATRIX = COVARIANCE_FLOOR[TERM_INDEX[1:, 1:]].astype(np.float64)


@pytest.fixture(scope="module")
def mixtures():
    return [fit_image_mixture(make_test_image(seed)) for seed in range(24)]


def make_observations(lab):
    y, x = (np.mgrid[:32, :32].reshape(2, -1) + 0.5) / 32
    return np.column_stack([(lab.reshape(-1, 3) - [0, 128, 128]) / [2.55, 1, 1], x, y])


def compute_gaussian_kl(mean, covariance, other_mean, other_covariance):
    precision, offset = np.linalg.inv(other_covariance), mean - other_mean
    ratio = precision @ covariance
    return (np.trace(ratio) + offset @ precision @ offset - 5 - np.linalg.slogdet(ratio)[1]) / 2


def compute_variational_kl(f, g):
    def compute_log_affinity(parameters, mixture):
        return logsumexp(
            [
                np.log(weight) - compute_gaussian_kl(*parameters, *other)
                for weight, *other in get_components(mixture)
            ]
        )

    return sum(
        weight * (compute_log_affinity(parameters, f) - compute_log_affinity(parameters, g))
        for weight, *parameters in get_components(f)
    )


def estimate_monte_carlo_kl(f, g, rng):
    samples = sample_mixture(f, 4000, rng)
    return (compute_log_density(f, samples) - compute_log_density(g, samples)).mean()


def test_vector_exp_and_log_are_accurate_to_single_precision():
    @numba.njit(fastmath=True)  # uncached, since the cache would not notice a change in simd.py
    def apply_exp2_and_log2(exponents, numbers):
        for group in range(len(numbers) // 8):
            store_lanes(exponents, group, exp2(load_lanes(exponents, group)))
            store_lanes(numbers, group, log2(load_lanes(numbers, group)))

    exponents = np.linspace(-60, 60, 8000, dtype=np.float32)
    numbers = np.geomspace(1e-30, 1e30, 8000, dtype=np.float32)
    powers, logs = exponents.copy(), numbers.copy()
    apply_exp2_and_log2(powers, logs)
    np.testing.assert_allclose(powers, np.exp2(exponents.astype(np.float64)), rtol=5e-7)
    np.testing.assert_allclose(logs, np.log2(numbers.astype(np.float64)), rtol=2e-7, atol=2e-7)


def compute_likelihood_gap(image):
    """scikit-learn's log likelihood minus ours, in nats per pixel, at equal component count and floor."""
    lab, unit = compute_lab_image(image), np.sqrt(np.diag(FLOOR_MATRIX))
    mixture, pixels = fit_mixture(lab), make_observations(lab)
    reference = GaussianMixture(len(mixture.weights), reg_covar=1, random_state=0).fit(pixels / unit)
    return reference.score(pixels / unit) - np.log(unit).sum() - compute_log_density(mixture, pixels).mean()


def test_likelihood_is_close_to_scikit_learns():
    assert np.mean([compute_likelihood_gap(make_test_image(seed)) for seed in range(8)]) < 0.15


def test_likelihood_on_photos_is_close_to_scikit_learns(get_dataset):
    photos = sorted(get_dataset("corel1k").glob("*/*"))[::100]
    assert np.mean([compute_likelihood_gap(photo.read_bytes()) for photo in photos]) < 0.12


@pytest.mark.parametrize("seed", range(4))
def test_a_mixture_has_its_pixels_mean_and_covariance_plus_the_floor(seed):
    lab = compute_lab_image(make_test_image(seed))
    mixture, pixels = fit_mixture(lab), make_observations(lab)
    mean = mixture.weights @ mixture.means
    covariance = sum(
        weight * (component_covariance + np.outer(component_mean - mean, component_mean - mean))
        for weight, component_mean, component_covariance in get_components(mixture)
    )
    assert mixture.weights.sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(mean, pixels.mean(axis=0), atol=1e-3)
    np.testing.assert_allclose(covariance, np.cov(pixels.T, ddof=0) + FLOOR_MATRIX, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("color_count", [3, 4, 5, 6])
def test_mdl_finds_the_number_of_noisy_colors(color_count):
    rng = np.random.default_rng(color_count)
    palette = np.array(
        [[40, 128, 128], [220, 128, 128], [130, 190, 160], [130, 70, 170], [90, 150, 60], [200, 120, 200]]
    )
    stripes = np.arange(32) * color_count // 32
    lab = (palette[stripes][:, None] + rng.normal(0, [12, 5, 5], (32, 32, 3))).clip(0, 255).astype(np.uint8)
    mixture = fit_mixture(lab)
    assert len(mixture.weights) == color_count
    colors_by_y = mixture.means[mixture.means[:, 4].argsort(), :3]
    np.testing.assert_allclose(colors_by_y, (palette[:color_count] - [0, 128, 128]) / [2.55, 1, 1], atol=2)


@pytest.mark.parametrize("value", [(0, 128, 128), (255, 128, 128), (0, 0, 0), (255, 255, 255)])
@pytest.mark.parametrize("has_outlier", [False, True])
def test_flat_images_have_valid_mixtures(value, has_outlier):
    lab = np.full((32, 32, 3), value, np.uint8)
    if has_outlier:
        lab[5, 6] = 255 - lab[5, 6]
    mixture = fit_mixture(lab)
    assert 3 <= len(mixture.weights) <= 8
    assert not mixture.packed[:, len(mixture.weights) :].any()
    assert np.linalg.eigvalsh(mixture.covariances).min() > 0.002
    np.testing.assert_allclose(
        mixture.weights @ mixture.means, make_observations(lab).mean(axis=0), atol=0.01
    )


def test_the_same_image_gives_the_same_mixture(mixtures):
    assert fit_image_mixture(make_test_image(0)) == mixtures[0] != mixtures[1]


def test_divergence_is_exact_between_single_gaussians(mixtures):
    (_, *f), (_, *g) = get_components(mixtures[0])[0], get_components(mixtures[1])[0]
    first, second = (make_mixture([1], [mean], [covariance]) for mean, covariance in (f, g))
    expected = compute_gaussian_kl(*f, *g) + compute_gaussian_kl(*g, *f)
    assert compute_symmetric_kl(first.packed, stack_mixtures([second]))[0] == pytest.approx(
        expected, rel=1e-4
    )


def test_divergence_follows_the_variational_formula(mixtures):
    f = mixtures[0]
    expected = [compute_variational_kl(f, g) + compute_variational_kl(g, f) for g in mixtures[:8]]
    np.testing.assert_allclose(
        compute_symmetric_kl(f.packed, stack_mixtures(mixtures[:8])), expected, rtol=1e-4
    )


def compute_closed_and_sampled_kl(pairs):
    rng = np.random.default_rng(0)
    closed = [compute_symmetric_kl(f.packed, stack_mixtures([g]))[0] for f, g in pairs]
    return np.array(
        [closed, [estimate_monte_carlo_kl(f, g, rng) + estimate_monte_carlo_kl(g, f, rng) for f, g in pairs]]
    )


def test_divergence_matches_monte_carlo_where_components_are_well_separated():
    def make_striped_mixture(shift):
        means = [[20 + 30 * i + shift, 40 * i - 40, shift, 0.5, 0.2 + 0.3 * i] for i in range(3)]
        return make_mixture(
            [0.2 + shift / 50, 0.3, 0.5 - shift / 50], means, [FLOOR_MATRIX * (1 + shift / 5)] * 3
        )

    closed, sampled = compute_closed_and_sampled_kl(
        [(make_striped_mixture(0), make_striped_mixture(shift)) for shift in (3, 6, 12)]
    )
    np.testing.assert_allclose(closed, sampled, rtol=0.05)


def test_divergence_ranks_blended_images_as_monte_carlo_does(mixtures):
    blended = [
        fit_image_mixture(Image.blend(make_test_image(0), make_test_image(step), step / 20))
        for step in range(1, 21)
    ]
    assert (
        spearmanr(*compute_closed_and_sampled_kl([(mixtures[0], other) for other in blended])).statistic
        > 0.95
    )


def test_divergence_between_photos_is_close_to_monte_carlo(get_dataset):
    photos = [
        fit_image_mixture(path.read_bytes()) for path in sorted(get_dataset("corel1k").glob("*/*"))[::80]
    ]
    closed, sampled = compute_closed_and_sampled_kl(list(combinations(photos, 2)))
    assert spearmanr(closed, sampled).statistic > 0.98
    assert 1 < np.median(closed / sampled) < 1.2  # matching whole components overstates a divergence


def test_divergence_is_symmetric_and_zero_only_between_equals(mixtures):
    stored = stack_mixtures(
        [*mixtures, *(fit_image_mixture(np.full((1, 1), gray, np.uint8)) for gray in (0, 250, 255))]
    )
    distances = np.array([compute_symmetric_kl(query, stored) for query in stored])
    assert np.isfinite(distances).all()
    np.testing.assert_array_equal(distances, distances.T)
    np.testing.assert_array_equal(np.sign(distances), 1 - np.eye(len(stored)))


def test_a_pairs_divergence_does_not_depend_on_the_batch(mixtures):
    stored = stack_mixtures(mixtures)
    stored.flags.writeable = False
    unbatched = [compute_symmetric_kl(stored[0], stored[i : i + 1])[0] for i in range(len(stored))]
    assert compute_symmetric_kl(stored[0], stored).tolist() == unbatched
    assert compute_symmetric_kl(stored[0], stored[:0]).shape == (0,)
