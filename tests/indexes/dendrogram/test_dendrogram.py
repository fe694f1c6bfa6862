from pathlib import Path

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score
from synthetic_images import make_test_image

import imgindex
from imgindex.indexes.dendrogram import models
from imgindex.storage import catalog

TINTS = np.array([(200, 40, 40), (40, 180, 60), (40, 60, 210), (230, 220, 60), (30, 30, 30)])


def make_tinted_image(number):
    """Image `number` is of subject `number % 5`."""
    return (0.8 * TINTS[number % 5] + 0.2 * np.array(make_test_image(number, (32, 32)))).astype(np.uint8)


def get_subjects(keys):
    return {int(key) % 5 for key in keys}


@pytest.fixture(scope="module", params=[100, 2000], ids=["single images", "groups"])
def subject_index(request, tmp_path_factory):
    """Filled one subject after another."""
    with imgindex.open(tmp_path_factory.mktemp("index"), "a", workers=0) as index:
        for subject in range(5):
            index.add_images(
                (str(number), make_tinted_image(number)) for number in range(subject, request.param, 5)
            )
        yield index


def test_the_default_cut_finds_the_subjects(subject_index):
    clusters = subject_index.clusters()
    assert sorted(sorted(get_subjects(cluster.keys)) for cluster in clusters) == [[0], [1], [2], [3], [4]]
    assert all(
        cluster.representative in cluster.keys and cluster.size == len(cluster.keys) for cluster in clusters
    )


@pytest.mark.parametrize("count", [1, 2, 17, 99, 5000])
def test_any_cluster_count_partitions_the_keys(subject_index, count):
    clusters = subject_index.clusters(count)
    assert len(clusters) == min(count, len(subject_index))
    assert sorted(key for cluster in clusters for key in cluster.keys) == subject_index.keys()


def test_the_linkage_works_with_scipy(subject_index):
    matrix, leaves = subject_index.linkage()
    assert hierarchy.is_valid_linkage(matrix, throw=True) and hierarchy.is_monotonic(matrix)
    assert sorted(key for leaf in leaves for key in leaf) == subject_index.keys()
    assert (max(map(len, leaves)) == 1) == (len(subject_index) == 100)
    assert hierarchy.to_tree(matrix).get_count() == len(leaves)
    labels = hierarchy.fcluster(matrix, 5, "maxclust")
    assert len({(label, *get_subjects(leaf)) for label, leaf in zip(labels, leaves, strict=True)}) == 5


def test_root_height_equals_mutual_information_of_leaves_and_features(subject_index):
    matrix, leaves = subject_index.linkage()
    with subject_index._store.open_snapshot() as snapshot:
        rows = [np.array([catalog.find_entry(snapshot, key).row for key in leaf]) for leaf in leaves]
        joint = np.array(
            [models.compute_row_distributions(snapshot, leaf_rows).sum(axis=0) for leaf_rows in rows], float
        )
    information = (
        entropy(joint.sum(0), base=2) + entropy(joint.sum(1), base=2) - entropy(joint.ravel(), base=2)
    )
    assert matrix[-1, 2] == pytest.approx(information, rel=1e-3)


def test_browsing_leads_from_the_root_to_a_leaf(subject_index):
    branch, path = subject_index.branch(width=5), []
    assert (branch.node.size, branch.ancestors) == (len(subject_index), [])
    assert subject_index.branch(offset=10, limit=5).keys == branch.keys[10:15]
    while branch.children:
        assert sum(child.size for child in branch.children) == branch.node.size
        path.append(branch.node)
        branch = subject_index.branch(branch.children[0].id, width=5, limit=5000)
        assert branch.ancestors == path
        assert branch.node.representative in branch.keys and len(get_subjects(branch.keys)) == 1


def test_a_reader_sees_an_add_or_a_removal_at_its_next_call(index):
    index.add_images((str(number), make_tinted_image(number)) for number in range(60))
    with imgindex.open(index.path) as reader:
        assert len(reader.linkage()[1]) == 60
        index.add_images([("60", make_tinted_image(60))])
        index.remove(["1"])
        assert sorted(leaf[0] for leaf in reader.linkage()[1]) == index.keys()
        assert all(len(get_subjects(cluster.keys)) == 1 for cluster in reader.clusters(5))
        assert reader.check().ok


@pytest.mark.parametrize("count", [0, 1, 2])
def test_indexes_of_up_to_two_images_have_a_linkage_and_clusters(index, count):
    index.add_images((str(number), make_tinted_image(number)) for number in range(count))
    matrix, leaves = index.linkage()
    assert (matrix.shape, len(leaves), len(index.clusters(10))) == ((max(count - 1, 0), 4), count, count)
    assert sum(cluster.size for cluster in index.clusters()) == count


def compute_label_information(index):
    pairs = [
        (cluster.cluster, Path(key).parent.name) for cluster in index.clusters(10) for key in cluster.keys
    ]
    return mutual_info_score(*zip(*pairs, strict=True)) / np.log(2)


def test_clusters_match_classes_after_incremental_adds_and_after_rebuild(get_dataset, tmp_path):
    with imgindex.open(tmp_path / "index", "a") as index:
        for directory in sorted(get_dataset("corel1k").iterdir()):
            index.add(directory)
        incremental_bits = compute_label_information(index)
        index.rebuild()
        rebuilt_bits = compute_label_information(index)
    assert rebuilt_bits >= 1.95 and incremental_bits >= rebuilt_bits - 0.15
