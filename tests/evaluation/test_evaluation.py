import json
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from reference_mixtures import fit_image_mixture, make_mixture, stack_mixtures
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from synthetic_images import make_test_image

import imgindex
from imgindex.evaluation import clustering, dataset, retrieval
from imgindex.features.divergence import compute_symmetric_kl

TINTS = {"blue": (20, 20, 200), "green": (20, 200, 20), "red": (200, 20, 20)}


def write_class_directories(directory, sizes):
    for start, (name, size) in enumerate(sizes.items()):
        (directory / name).mkdir(parents=True)
        for seed in range(100 * start, 100 * start + size):
            image = Image.blend(make_test_image(seed), Image.new("RGB", (96, 64), TINTS[name]), 0.85)
            image.save(directory / name / f"{seed}.png")
    return directory


@pytest.fixture(scope="module")
def evaluation_run(tmp_path_factory):
    directory = write_class_directories(tmp_path_factory.mktemp("classes"), dict.fromkeys(TINTS, 12))
    (directory / "red" / "broken.jpg").write_bytes(b"not a picture")
    (directory / "red" / "notes.txt").write_text("not one either")
    make_test_image(0).save(directory / "loose.png")
    reports = []
    return imgindex.evaluate(directory, reports.append), reports


def test_unreadable_and_unlabeled_files_are_counted_and_excluded(evaluation_run):
    evaluation, _ = evaluation_run
    assert (evaluation.found, evaluation.images, evaluation.unlabeled) == (37, 36, 1)
    assert [skipped.path.rpartition("/")[2] for skipped in evaluation.skipped] == ["broken.jpg"]
    assert evaluation.classes == list(TINTS)
    assert "sampled" not in str(evaluation.tables())


def test_every_method_recovers_distinct_classes(evaluation_run):
    evaluation, _ = evaluation_run
    assert evaluation.label_bits == pytest.approx(np.log2(3)) == evaluation.index_bits
    for result in evaluation.clusterings:
        assert result.label_bits[:3] == pytest.approx([0, entropy([1, 2], base=2), np.log2(3)])
        assert result.image_bits[-1] == pytest.approx(np.log2(36))
        assert result.feature_bits[2] == pytest.approx(np.log2(3), abs=0.01)
        assert (np.diff(result.feature_bits) >= 0).all()


def test_searching_one_cluster_of_three_saves_comparisons_and_loses_nothing(evaluation_run):
    exhaustive, clustered, *_ = evaluation_run[0].experiments[0].retrievals
    for result in exhaustive, clustered:
        assert result.precision == pytest.approx([1, 11 / 20, 11 / 30, 11 / 35, 11 / 35, 11 / 35])
        assert result.recall == pytest.approx([10 / 11, 1, 1, 1, 1, 1])
    assert exhaustive.comparisons_saved == 0
    assert clustered.comparisons_saved == pytest.approx(1 - (3 + 11) / 35)


def test_each_of_the_indexs_measures_is_scored(evaluation_run):
    precisions = {
        result.method: result.precision[0] for result in evaluation_run[0].experiments[2].retrievals
    }
    assert precisions["layout"] == precisions["regions"] == 1
    assert precisions["auto"] > 0.9
    assert precisions["copy"] == 0


def test_results_are_plain_json_and_rectangular_tables(evaluation_run):
    evaluation, reports = evaluation_run
    assert json.loads(json.dumps(evaluation.to_json(), allow_nan=False)) == evaluation.to_json()
    for _, columns, rows in evaluation.tables():
        assert {len(row) for row in rows} == {len(columns)}
        assert all(isinstance(cell, str) for row in rows for cell in row)
    assert reports[-1] == imgindex.Progress("searching", 36, 36)


def test_large_directory_is_sampled_evenly_and_reported_as_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_SAMPLED_IMAGES", 10)
    directory = write_class_directories(tmp_path, {"blue": 20, "green": 9, "red": 2})
    assert Counter(dataset.sample_dataset(str(directory)).class_by_path.values()) == {
        "blue": 4,
        "green": 4,
        "red": 2,
    }
    assert ["Images scored, sampled evenly by class", "10"] in imgindex.evaluate(directory).tables()[0].rows


def test_minimal_dataset_of_identical_flat_images_is_scored(tmp_path):
    for name in "a/1.png", "a/deeper/2.png", "b/3.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), "gray").save(tmp_path / name)
    evaluation = imgindex.evaluate(tmp_path)
    assert (evaluation.images, evaluation.queries, evaluation.index_bits) == (3, 2, 0)
    assert "nan" not in str(evaluation.tables())


@pytest.mark.parametrize("sizes", [{}, {"red": 3}, {"red": 1, "blue": 1}])
def test_directory_without_classes_is_rejected(tmp_path, sizes):
    make_test_image(0).save(tmp_path / "loose.png")
    with pytest.raises(imgindex.UsageError, match="subdirectory of readable images for each class"):
        imgindex.evaluate(write_class_directories(tmp_path, sizes))


def test_missing_directory_is_rejected(tmp_path):
    with pytest.raises(imgindex.UsageError, match="is not a directory"):
        imgindex.evaluate(tmp_path / "absent")


def test_mutual_information_matches_scikit_learn():
    first, second = np.random.default_rng(0).integers(0, [[7], [4]], (2, 100))
    assert clustering.compute_mutual_information(first, second) == pytest.approx(
        mutual_info_score(first, second) / np.log(2)
    )


def test_intersection_merges_match_a_naive_reference():
    histograms = np.random.default_rng(0).dirichlet(np.full(9, 0.5), 15).astype(np.float32)
    members = {i: [i] for i in range(15)}

    def compute_intersection(pair):
        return np.minimum(*(histograms[members[name]].mean(axis=0) for name in pair)).sum()

    for step, (i, j) in enumerate(clustering.agglomerate_by_intersection(histograms).merges.tolist()):
        assert (i, j) == max(combinations(members, 2), key=compute_intersection)
        members[15 + step] = members.pop(i) + members.pop(j)


def test_color_mixtures_ignore_position():
    mixture, flip = fit_image_mixture(make_test_image(0)), np.array([1, 1, 1, -1, -1])
    rotated = make_mixture(
        mixture.weights, mixture.means * flip + (flip < 0), mixture.covariances * np.outer(flip, flip)
    )
    packed = stack_mixtures([mixture, rotated, fit_image_mixture(make_test_image(1))])
    colors = clustering.marginalize_position(packed)
    assert compute_symmetric_kl(packed[0], packed)[1] > 1
    assert np.sign(compute_symmetric_kl(colors[0], colors)).tolist() == [0, 0, 1]


def test_short_ranking_gains_no_precision():
    labels, empty = np.arange(100) // 5, np.empty(0)
    images = dataset.LabeledDataset([], [], labels, np.array([0]), empty, empty, [])
    result = retrieval.score_rankings("short", images, [[1, 2]], None)
    assert result.precision == pytest.approx([2 / depth for depth in retrieval.RETRIEVAL_DEPTHS])
    assert result.recall == [0.5] * 6
