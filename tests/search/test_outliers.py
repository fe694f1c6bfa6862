import numpy as np
import pytest
from PIL import Image
from synthetic_images import make_test_image
from synthetic_vectors import add_placeholder_images, compute_cosine_distances, make_labeled_vectors

import imgindex


@pytest.fixture
def labeled_index(index):
    """120 images in four classes, whose first three have wrong labels."""
    keys, (vectors, labels) = add_placeholder_images(index, 120), make_labeled_vectors(120, 4)
    index.set_vectors(keys, vectors, model="own")
    labels[:3] = (labels[:3] + 1) % 4
    index.update_metadata({key: {"class": label} for key, label in zip(keys, labels.tolist(), strict=True)})
    return index


def test_the_score_is_the_mean_distance_from_ten_neighbors_that_pass_the_filter(labeled_index):
    for where in (None, {"shard": 1}):
        keys = labeled_index.keys(where=where)
        vectors = labeled_index.get_vectors(keys)
        scores = np.array(
            [np.sort(compute_cosine_distances(vectors, vector))[1:11].mean() for vector in vectors]
        )
        outliers = labeled_index.find_outliers(5, where=where)
        assert [outlier.key for outlier in outliers] == [keys[i] for i in (-scores).argsort()[:5]]
        assert [outlier.score for outlier in outliers] == pytest.approx(np.sort(scores)[:-6:-1], abs=1e-3)


def test_only_wrong_labels_are_listed_with_their_corrections(labeled_index):
    outliers = labeled_index.find_outliers(label_field="class")
    assert sorted((outlier.key, outlier.label, outlier.suggested_label) for outlier in outliers) == [
        ("00000", 1, 0),
        ("00001", 2, 1),
        ("00002", 3, 2),
    ]
    assert all(0.8 < outlier.score <= 1 for outlier in outliers)


def test_keys_of_one_image_with_different_labels_contradict_each_other(index):
    image = make_test_image(0)
    index.add_images([("a", image, {"class": ["cat"]}), ("b", image, {"class": "dog"}), ("c", image)])
    outliers = index.find_outliers(label_field="class")
    assert [(outlier.key, outlier.suggested_label) for outlier in outliers] == [("a", "dog"), ("b", ["cat"])]


@pytest.mark.parametrize("by", ["auto", "layout", "regions"])
def test_a_junk_image_ranks_first_without_vectors(index, photo_directory, by):
    assert index.find_outliers(by=by) == []
    index.add_images([("junk", Image.new("RGB", (64, 64), "#00ff00"))])
    assert index.find_outliers(by=by) == []
    index.add(photo_directory)
    assert index.find_outliers(1, by)[0].key == "junk"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must"),
        ({"by": "copy"}, "by must"),
        ({"by": "semantic"}, "imgindex embed"),
        ({"label_field": "absent"}, "'absent'"),
    ],
)
def test_invalid_arguments_are_refused(index, arguments, message):
    with pytest.raises(imgindex.UsageError, match=message):
        index.find_outliers(**arguments)


def test_the_command_prints_each_format_and_draws_a_sheet(labeled_index, run_cli, tmp_path):
    expected = labeled_index.find_outliers(2, label_field="class")
    arguments = "outliers", "-k", 2, "--label-field", "class"
    result = run_cli(*arguments, "--json", "--sheet", tmp_path / "sheet.png")
    assert result.json == [outlier.to_json() for outlier in expected]
    assert Image.open(tmp_path / "sheet.png").width > 3 * 160
    assert run_cli(*arguments, "--csv").stdout.startswith("\ufeffkey,score,label,suggested_label\r\n")
    assert [len(line.split("\t")) for line in run_cli("outliers", "-k", 3).stdout.splitlines()] == [2] * 3
