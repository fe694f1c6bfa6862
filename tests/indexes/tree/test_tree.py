import tempfile
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from synthetic_images import make_test_image

import imgindex
from imgindex.core.workers import WorkerPool
from imgindex.indexes.tree import nodes, specs
from imgindex.storage import catalog


def make_block_image(seed, color_range=256):
    """Return an image of 4x4 random colors, which differ from mid-gray by up to half of `color_range`."""
    colors = np.random.default_rng(seed).integers(0, color_range, (4, 4, 3)) + (256 - color_range) // 2
    return colors.astype(np.uint8).repeat(4, 0).repeat(4, 1)


def read_layout_tree(index):
    """Return the layout tree as lists: a leaf's keys, or a branch's (column, centroid, child) triples."""
    spec = specs.make_layout_spec(index.settings)
    with index._store.open_snapshot() as snapshot:

        def read_subtree(node_id):
            node = nodes.load_node(snapshot, spec.key_prefix, node_id)
            if isinstance(node, nodes.LeafNode):
                return [key for _, key, _ in catalog.get_row_keys(snapshot, node.rows.tolist())]
            parts = zip(node.sums / node.counts[:, None], node.children.tolist(), strict=True)
            return [
                (spec.levels[node.level].column, centroid, read_subtree(child)) for centroid, child in parts
            ]

        return read_subtree(snapshot.manifest.trees["layout"].node_id)


def collect_keys(tree):
    return [key for part in tree for key in ([part] if isinstance(part, str) else collect_keys(part[2]))]


def iterate_clusters(tree, depth=0):
    for part in tree:
        if not isinstance(part, str):
            yield depth, *part
            yield from iterate_clusters(part[2], depth + 1)


def search_brute_force(index, signature, k):
    finest = signature.pyramid[-1].astype(int)
    return sorted((np.abs(index.signature(key).pyramid[-1] - finest).mean(), key) for key in index.keys())[:k]  # noqa: SIM118


@settings(max_examples=12)
@given(
    batches=st.lists(st.lists(st.integers(0, 150), min_size=1, max_size=40), min_size=1, max_size=5),
    leaf_size=st.sampled_from([1, 2, 5, 192]),
    color_range=st.sampled_from([6, 256]),
    k=st.integers(1, 30),
)
def test_invariants_hold_after_any_adds_and_reopens(batches, leaf_size, color_range, k):
    with tempfile.TemporaryDirectory() as directory:
        for batch in batches:
            with imgindex.open(Path(directory), "a", leaf_size=leaf_size, workers=0) as index:
                index.add_images((str(seed), make_block_image(seed, color_range)) for seed in batch)
        with imgindex.open(directory) as index:
            tree = read_layout_tree(index)
            assert sorted(collect_keys(tree)) == sorted({str(seed) for batch in batches for seed in batch})
            for _, column, centroid, child in iterate_clusters(tree):
                members = [index.signature(key).record[column].ravel() for key in collect_keys(child)]
                assert centroid == pytest.approx(np.mean(members, axis=0))
            for key in collect_keys(tree):
                (match,) = index.query(make_block_image(int(key), color_range), k=1, by="layout")
                assert (match.key, match.distance) == (key, 0)
            query = index.describe(make_block_image(1000, color_range))
            results = index.query(query, k=k, by="layout", exact=True)
            assert [(match.distance, match.key) for match in results] == search_brute_force(index, query, k)


def build_reference_tree(pyramids, tolerance):
    """Bhatia's section 3.1, as published. Returns each level's clusters, as lists of keys."""
    root, levels = [], [[] for _ in next(iter(pyramids.values()))]
    for key, pyramid in pyramids.items():
        clusters = root
        for level, image in enumerate(pyramid):
            distances = [np.abs(cluster["sum"] / len(cluster["keys"]) - image).mean() for cluster in clusters]
            if distances and min(distances) <= tolerance:
                cluster = clusters[int(np.argmin(distances))]
            else:
                cluster = {"sum": np.zeros(image.shape), "keys": [], "below": []}
                clusters.append(cluster)
                levels[level].append(cluster["keys"])
            cluster["sum"] += image
            cluster["keys"].append(key)
            clusters = cluster["below"]
    return levels


@pytest.mark.parametrize(("tolerance", "batch"), [(4, 1), (9, 7), (16, 80), (0, 80)])
def test_leaf_size_one_matches_bhatias_algorithm(tmp_path, tolerance, batch):
    images = [(f"{seed:02}", make_block_image(seed, 40 + 2 * seed)) for seed in range(80)]
    with imgindex.open(tmp_path / "index", "a", leaf_size=1, tolerance=tolerance, workers=0) as index:
        for start in range(0, 80, batch):
            index.add_images(images[start : start + batch])
        expected = build_reference_tree({key: index.signature(key).pyramid for key, _ in images}, tolerance)
        assert [level.clusters for level in index.info().tree] == [len(level) for level in expected]
        stored = list(iterate_clusters(read_layout_tree(index)))
        for level, clusters in enumerate(expected):
            shared = [
                sorted(collect_keys(child)) for _, column, _, child in stored if column == f"pyramid/{level}"
            ]
            assert sorted(keys for keys in shared if len(keys) > 1) == sorted(
                keys for keys in clusters if len(keys) > 1
            )


def make_brightness_ramp_image(step):
    return np.clip(make_block_image(step, 10).astype(int) + step // 3 - 110, 0, 255).astype(np.uint8)


def make_near_identical_image(step):
    """Return one of a series of images that no pyramid level distinguishes."""
    pixels = np.full((128, 128, 3), 90, np.uint8)
    pixels[step // 128, step % 128] += 1
    return pixels


@pytest.mark.parametrize(
    "make_image", [make_brightness_ramp_image, make_near_identical_image], ids=["sorted", "near-identical"]
)
def test_degenerate_input_keeps_depth_and_node_sizes_bounded(tmp_path, make_image):
    with imgindex.open(tmp_path / "index", "a", leaf_size=4, workers=0) as index:
        for start in range(0, 660, 6):
            index.add_images((str(step), make_image(step)) for step in range(start, start + 6))
        clusters = list(iterate_clusters(read_layout_tree(index)))
        assert max(depth for depth, *_ in clusters) <= 4
        assert all(len(child) <= (4 if isinstance(child[0], str) else 72) for *_, child in clusters)
        assert index.query(make_image(659), k=660, by="layout", exact=True) == index.query(
            make_image(659), k=660, by="layout"
        )
        assert index.check().ok


def compute_recall(index, queries, by, k=10):
    results = [
        [{match.key for match in index.query(query, k, by, exact)} for exact in (False, True)]
        for query in queries
    ]
    return np.mean([len(approximate & exact) / k for approximate, exact in results])


@pytest.fixture(scope="module")
def photo_index(get_dataset, tmp_path_factory):
    """8,000 photos added in class order, and 100 others."""
    files = sorted(get_dataset("tiny50k").glob("*/*"))
    with imgindex.open(tmp_path_factory.mktemp("index"), "a") as index:
        for start in range(0, 48_000, 6000):
            index.add(files[start : start + 6000 : 6])
        yield index, [index.describe(path) for path in files[1::500]]


@pytest.mark.parametrize(("by", "min_recall"), [("layout", 0.98), ("regions", 0.95), ("auto", 0.95)])
def test_tree_search_has_high_recall_against_exact_search(photo_index, by, min_recall):
    assert compute_recall(*photo_index, by) >= min_recall


def test_batch_queries_in_workers_equal_single_queries(photo_index, monkeypatch):
    index, queries = photo_index
    monkeypatch.setattr(WorkerPool, "map_jobs", partialmethod(WorkerPool.map_jobs, inline_seconds=0))
    low_effort_options = {"by": "layout", "effort": 0.01}
    single_results = [index.query(query, **low_effort_options) for query in queries]
    assert list(index.query_many(queries, **low_effort_options)) == single_results
    assert single_results != [index.query(query, by="layout", exact=True) for query in queries]


def test_recall_holds_after_many_removals_and_insertions(photo_index):
    index, queries = photo_index
    keys = index.keys()
    for offset in range(3):
        index.remove(keys[offset::4])
        index.add(keys[offset::8])
    assert compute_recall(index, queries, "layout") >= 0.98
    assert compute_recall(index, queries, "regions") >= 0.95
    assert index.check().ok


def test_recall_holds_when_coarse_levels_are_identical(tmp_path):
    def make_checkered_image(seed):
        """Every 8x8 level is the same flat gray."""
        cells = np.random.default_rng(seed).integers(-60, 60, (8, 8))
        return (128 + np.kron(np.kron(cells, [[1, -1], [-1, 1]]), np.ones((8, 8), int))).astype(np.uint8)

    with imgindex.open(tmp_path / "index", "a", color_space="rgb") as index:
        index.add_images((str(seed), make_checkered_image(seed)) for seed in range(3000))
        assert (
            compute_recall(
                index, [index.describe(make_checkered_image(seed)) for seed in range(5000, 5020)], "layout"
            )
            >= 0.98
        )


def make_noise_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32), np.uint8)


def make_dark_image(seed):
    return np.asarray(make_test_image(seed, (64, 48))) // 10


@pytest.mark.parametrize("make_image", [make_noise_image, make_dark_image])
def test_recall_holds_on_noise_and_dark_images(tmp_path, make_image):
    with imgindex.open(tmp_path / "index", "a", workers=0) as index:
        index.add_images((str(seed), make_image(seed)) for seed in range(2000))
        assert (
            compute_recall(index, [index.describe(make_image(seed)) for seed in range(5000, 5030)], "layout")
            >= 0.98
        )


@pytest.mark.parametrize("side", [256, 96, 50])
def test_copy_of_textured_image_is_found_among_flat_images_of_its_mean_color(tmp_path, side):
    textured = Image.fromarray(np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8) * 255)
    textured = textured.resize((128, 128), Image.Resampling.NEAREST)
    with imgindex.open(tmp_path / "index", "a", workers=0) as index:
        index.add_images((str(n), np.full((8, 8 + n), 110 + n % 40, np.uint8)) for n in range(300))
        index.add_images([("rough", textured)])
        assert index.query(textured.resize((side, side)), k=1, by="layout")[0].key == "rough"


@pytest.mark.parametrize("by", ["layout", "auto"])
def test_recall_holds_in_small_indexes_and_for_any_k(tmp_path, by):
    with imgindex.open(tmp_path / "index", "a", workers=0) as index:
        queries = [index.describe(make_test_image(seed, (64, 48))) for seed in range(5000, 5020)]
        for size in (250, 600, 1700):
            index.add_images((str(seed), make_test_image(seed, (64, 48))) for seed in range(len(index), size))
            for k in (10, size // 10, size // 3):
                assert compute_recall(index, queries, by, k) >= 0.98


def test_a_query_reads_only_some_of_the_nodes(photo_index):
    index, queries = photo_index
    with imgindex.open(index.path) as reader:
        reader.query(queries[0], by="layout")
        with reader._store.open_snapshot() as snapshot:
            visited_count = np.count_nonzero(snapshot.get_pinned("layout", None)._tables.node_table[:, 0])
            assert (
                0
                < visited_count
                < sum(1 for _ in snapshot.scan_prefix(specs.make_layout_spec(index.settings).key_prefix))
            )


def test_an_index_can_be_emptied_and_filled_again(index):
    index.add_images((str(seed), make_test_image(seed)) for seed in range(80))
    index.remove(index.keys())
    assert (index.query(make_test_image(0)), index.clusters(), index.info().tree, index.check().ok) == (
        [],
        [],
        [],
        True,
    )
    index.add_images([("again", make_test_image(0))])
    assert [match.key for match in index.query(make_test_image(1), by="layout")] == ["again"]
