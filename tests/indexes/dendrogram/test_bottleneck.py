from itertools import combinations

import numpy as np
import pytest
from reference_mixtures import (
    compute_image_appearance,
    compute_log_density,
    fit_image_mixture,
    sample_mixture,
    stack_mixtures,
)
from scipy.cluster.hierarchy import is_valid_linkage
from scipy.special import logsumexp
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from synthetic_images import make_test_image

from imgindex.evaluation.clustering import Agglomeration
from imgindex.imaging.decode import decode_image
from imgindex.indexes.dendrogram import features
from imgindex.indexes.dendrogram.bottleneck import (
    agglomerate_units,
    choose_cluster_count,
    compute_merge_costs,
    compute_merge_losses,
    relax_labels,
)
from imgindex.indexes.dendrogram.discretization import POINT_COUNT, compute_point_distributions, sample_points


@pytest.fixture(scope="module")
def mixtures():
    return [fit_image_mixture(make_test_image(seed)) for seed in range(12)]


def make_units(seed, count, width):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 6, count).astype(np.float64)
    rows = rng.dirichlet(np.full(width, 0.5), count)
    rows[rows < 0.2 / width] = 0
    return (rows * (sizes / rows.sum(axis=1))[:, None]).astype(np.float32), sizes


def make_grouped_distributions(count, group_size, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(count), group_size)
    centers = rng.dirichlet(np.full(100, 0.2), count)
    return np.array([rng.multinomial(300, centers[label]) / 300 for label in labels], np.float32), labels


def compute_information(sums):
    """I(C;Y) in bits, times the number of images."""
    sums = np.asarray(sums, np.float64)
    return sum(row.sum() * entropy(row, sums.sum(axis=0), base=2) for row in sums)


def agglomerate_naively(sums):
    """Straight from the definition: try every merge, and make the one that leaves the most information."""
    clusters, merges, losses = dict(enumerate(sums.astype(np.float64))), [], []

    def merge_pair(pair):
        rest = {name: row for name, row in clusters.items() if name not in pair}
        return rest | {len(sums) + len(merges): clusters[pair[0]] + clusters[pair[1]]}

    while len(clusters) > 1:
        pair = max(
            combinations(clusters, 2), key=lambda pair: compute_information([*merge_pair(pair).values()])
        )
        losses.append(
            compute_information([*clusters.values()]) - compute_information([*merge_pair(pair).values()])
        )
        clusters = merge_pair(pair)
        merges.append(list(pair))
    return merges, losses


@pytest.mark.parametrize(("count", "width"), [(1, 4), (2, 3), (7, 5), (9, 8), (11, 21)])
def test_merges_match_a_naive_reference(count, width):
    sums, sizes = make_units(count, count, width)
    merges, losses = agglomerate_units(sums, sizes)
    expected_merges, expected_losses = agglomerate_naively(sums)
    assert merges.shape == (count - 1, 2)
    assert merges.tolist() == expected_merges
    np.testing.assert_allclose(losses, expected_losses, atol=1e-4)
    np.testing.assert_allclose(compute_merge_losses(sums, sizes, merges), expected_losses, atol=1e-4)


def test_every_merge_of_many_is_the_cheapest_at_its_step():
    sums, sizes = make_units(0, 80, 6)
    clusters = dict(enumerate(zip(sums, sizes, strict=True)))
    for step, ((i, j), loss) in enumerate(zip(*agglomerate_units(sums, sizes), strict=True)):
        rows, counts = map(np.array, zip(*clusters.values(), strict=True))
        cheapest = min(np.sort(compute_merge_costs(*unit, rows, counts))[1] for unit in clusters.values())
        assert loss == pytest.approx(cheapest, abs=1e-4)
        (left, left_size), (right, right_size) = clusters.pop(i), clusters.pop(j)
        clusters[80 + step] = left + right, left_size + right_size


def test_losses_sum_to_the_mutual_information_whatever_the_merges():
    sums, sizes = make_units(0, 200, 30)
    chain = np.array([[0, 1], *([i + 1, 199 + i] for i in range(1, 199))], np.int32)
    assert agglomerate_units(sums, sizes)[1].sum() == pytest.approx(compute_information(sums), rel=1e-5)
    assert compute_merge_losses(sums, sizes, chain).sum() == pytest.approx(
        compute_information(sums), rel=1e-5
    )


def test_identical_units_merge_at_no_loss_into_a_valid_linkage():
    sums = np.tile(make_units(0, 1, 40)[0], (50, 1))
    merges, losses = agglomerate_units(sums, sums.sum(axis=1))
    assert 0 <= losses.min() <= losses.max() < 1e-3
    assert is_valid_linkage(np.column_stack([merges, losses.cumsum(), np.full(49, 2)]))


def test_merge_cost_with_a_large_cluster_is_accurate_in_float32():
    rows = np.random.default_rng(0).dirichlet(np.full(384, 2), 2)
    sums = (rows * [[1], [10_000]]).astype(np.float32)
    assert compute_merge_costs(sums[0], 1, sums[1:], [10_000])[0] == pytest.approx(
        compute_information(sums), abs=0.01
    )


@pytest.mark.parametrize(
    ("first", "second"), [([0], [1]), ([2], [3, 4, 5]), ([0, 1, 2, 3], [6, 7, 8, 9, 10, 11])]
)
def test_merge_costs_on_mixtures_agree_with_the_papers_monte_carlo_estimate(mixtures, first, second):
    def compute_cluster_log_density(members, samples):
        return logsumexp([compute_log_density(mixtures[i], samples) for i in members], axis=0) - np.log(
            len(members)
        )

    rng, expected, variance = np.random.default_rng(0), 0, 0
    for members in first, second:
        samples = np.vstack([sample_mixture(mixtures[i], 3000, rng) for i in members])
        bits = (
            compute_cluster_log_density(members, samples)
            - compute_cluster_log_density(first + second, samples)
        ) / np.log(2)
        expected += len(members) * bits.mean()
        variance += len(members) ** 2 * bits.var() / len(bits)

    def estimate_cost(count, seed):
        rows = compute_point_distributions(
            sample_points(stack_mixtures(mixtures), count, seed), stack_mixtures(mixtures)
        )
        return compute_merge_costs(
            rows[first].sum(axis=0), len(first), rows[second].sum(axis=0)[None], [len(second)]
        )[0]

    assert estimate_cost(65536, 0) == pytest.approx(expected, abs=3 * np.sqrt(variance))
    assert np.mean([estimate_cost(POINT_COUNT, seed) for seed in range(20)]) == pytest.approx(
        expected, rel=0.05
    )


def test_distributions_are_density_ratios(mixtures):
    points = sample_points(stack_mixtures(mixtures))
    densities = np.exp([compute_log_density(mixture, points.table[1:].T) for mixture in mixtures])
    ratios = densities / densities.mean(axis=0)
    expected = ratios / ratios.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        compute_point_distributions(points, stack_mixtures(mixtures)), expected, rtol=2e-3, atol=1e-9
    )
    np.testing.assert_array_equal(sample_points(stack_mixtures(mixtures)).table, points.table)


def test_images_far_from_all_sample_points_keep_their_relative_costs():
    def fit_flat_mixtures(*colors):
        return stack_mixtures(fit_image_mixture(np.full((1, 1, 3), color, np.uint8)) for color in colors)

    rows = compute_point_distributions(
        sample_points(fit_flat_mixtures((0, 0, 0))), fit_flat_mixtures((255, 0, 0), (245, 10, 0), (0, 0, 255))
    )
    np.testing.assert_allclose(rows.sum(axis=1), 1, rtol=1e-5)
    _, red, blue = compute_merge_costs(rows[0], 1, rows, np.ones(3))
    assert red < blue / 4


def test_a_loss_with_texture_is_the_weighted_sum_of_the_papers_loss_and_textures(mixtures):
    packed, vectors = (
        stack_mixtures(mixtures),
        np.array([compute_image_appearance(make_test_image(seed)) for seed in range(12)]),
    )
    rows = features.compute_feature_distributions(
        features.fit_feature_space(packed, vectors), packed, vectors
    )
    colors, texture_weight = (
        compute_point_distributions(sample_points(packed), packed),
        features.TEXTURE_WEIGHT,
    )
    np.testing.assert_allclose(rows.sum(axis=1), 1, rtol=1e-5)
    textures = compute_information(rows[:, POINT_COUNT:] / texture_weight)
    assert textures > 0
    assert compute_information(rows) == pytest.approx(
        (1 - texture_weight) * compute_information(colors) + texture_weight * textures, rel=1e-4
    )


def test_color_separates_images_whose_textures_vary():
    tints = [(200, 20, 20), (20, 200, 20), (20, 20, 200)]
    images = [
        (0.3 * np.array(make_test_image(seed)) + 0.7 * np.array(tints[seed % 3])).astype(np.uint8)
        for seed in range(60)
    ]
    packed, vectors = (
        stack_mixtures(map(fit_image_mixture, images)),
        np.array([compute_image_appearance(image) for image in images]),
    )
    rows = features.compute_feature_distributions(
        features.fit_feature_space(packed, vectors), packed, vectors
    )
    run = Agglomeration(rows, *agglomerate_units(rows, np.ones(60)))
    assert choose_cluster_count(run.losses) == 3
    assert mutual_info_score(run.assign_labels(3), np.arange(60) % 3) == pytest.approx(np.log(3))


def test_relaxation_corrects_mislabeled_units():
    rows, labels = make_grouped_distributions(4, 20)
    shuffled = labels.copy()
    shuffled[::5] = (shuffled[::5] + 1) % 4
    assert relax_labels(rows, np.ones(80), 10 * shuffled).tolist() == (10 * labels).tolist()


def test_relaxation_gains_information_and_empties_no_cluster():
    sums, sizes = make_units(0, 60, 12)
    before = np.arange(60) % 25
    merge_pair = relax_labels(sums, sizes, before)
    assert set(merge_pair) == set(before)
    assert compute_information(np.eye(25)[merge_pair].T @ sums) > compute_information(
        np.eye(25)[before].T @ sums
    )


@pytest.mark.parametrize("count", [2, 3, 7, 16])
def test_chosen_cluster_count_equals_the_true_group_count(count):
    rows, _ = make_grouped_distributions(count, 12)
    assert choose_cluster_count(agglomerate_units(rows, np.ones(len(rows)))[1]) == count


@pytest.mark.parametrize(("losses", "count"), [([], 1), ([0, 0, 1e-7], 1), ([1], 2), ([0, 0, 0, 2, 3], 3)])
def test_cluster_count_is_chosen_from_very_few_losses(losses, count):
    assert choose_cluster_count(losses) == count


def test_corel_clusters_share_over_two_bits_with_the_labels(get_dataset):
    paths = sorted(get_dataset("corel1k").glob("*/*"))
    images = [decode_image(path.read_bytes()).pixels for path in paths]
    packed, vectors = (
        stack_mixtures(map(fit_image_mixture, images)),
        np.array([compute_image_appearance(pixels) for pixels in images]),
    )
    for seed in range(3):
        rows = features.compute_feature_distributions(
            features.fit_feature_space(packed, vectors, seed), packed, vectors
        )
        clusters = relax_labels(
            rows,
            np.ones(1000),
            Agglomeration(rows, *agglomerate_units(rows, np.ones(1000))).assign_labels(10),
        )
        assert mutual_info_score(clusters, [path.parent.name for path in paths]) / np.log(2) > 2.2
