import numpy as np
import pytest
from scipy.cluster import hierarchy
from synthetic_vectors import add_placeholder_images, make_labeled_vectors

import imgindex
from imgindex.indexes.dendrogram import semantic


def add_classes(index, image_count, class_count=5):
    """Add images with vectors, and return each class's keys."""
    keys = add_placeholder_images(index, image_count)
    index.set_vectors(keys, make_labeled_vectors(image_count, class_count)[0], model="own")
    return [keys[label::class_count] for label in range(class_count)]


@pytest.mark.parametrize("top_unit_count", [1536, 100, 2], ids=["images", "leaf parts", "subtrees"])
def test_clusters_linkage_and_branches_follow_the_vectors(index, monkeypatch, top_unit_count):
    monkeypatch.setattr(semantic, "TOP_UNIT_COUNT", top_unit_count)
    classes = add_classes(index, 1200, class_count=3)
    assert sorted(cluster.keys for cluster in index.clusters(3, by="semantic")) == classes
    matrix, leaves = index.linkage(by="semantic")
    assert hierarchy.is_valid_linkage(matrix, throw=True) and hierarchy.is_monotonic(matrix)
    assert sorted(key for leaf in leaves for key in leaf) == index.keys()
    children = index.branch(by="semantic", width=3).children
    assert (
        sorted(sorted(index.branch(node.id, by="semantic", limit=999).keys) for node in children) == classes
    )
    assert len(index.clusters(150, by="semantic")) == 150


def test_clusters_follow_filters_removals_and_missing_vectors(index, caplog):
    classes = add_classes(index, 100)
    assert sorted(cluster.keys for cluster in index.clusters(by="semantic")) == classes
    index.remove(classes.pop())
    add_placeholder_images(index, 7)
    assert sorted(cluster.keys for cluster in index.clusters(4, by="semantic")) == classes
    assert "no vector, 7 of 87" in caplog.text
    shard_keys = set(index.keys(where={"shard": 0}))
    clusters = index.clusters(4, by="semantic", where={"shard": 0})
    assert sorted(cluster.keys for cluster in clusters) == sorted(
        sorted(shard_keys & {*keys}) for keys in classes
    )


@pytest.mark.parametrize("image_count", [0, 1, 2, 9])
def test_few_or_equal_vectors_have_clusters(index, image_count):
    keys = add_placeholder_images(index, 9)
    with pytest.raises(imgindex.UsageError, match="imgindex embed"):
        index.clusters(by="semantic")
    index.set_vectors(keys, np.ones((9, 3)), model="own")
    index.remove(keys[image_count:])
    assert sum(cluster.size for cluster in index.clusters(by="semantic")) == image_count
    assert np.isfinite(index.linkage(by="semantic")[0]).all()


def test_the_commands_take_by(index, run_cli, tmp_path):
    classes = add_classes(index, 30)
    assert (
        sorted(line["keys"] for line in run_cli("clusters", "-n", 5, "--by", "semantic", "--json").json)
        == classes
    )
    assert run_cli("plot", "dendrogram", "--by", "semantic", "-o", tmp_path / "tree.png").status == 0
    assert (tmp_path / "tree.png").stat().st_size
