import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from synthetic_vectors import add_placeholder_images, make_clustered_vectors, measure_recall

import imgindex
from imgindex.indexes.tree import leaf_codes, nodes
from imgindex.storage import keyspace
from imgindex.storage.transactions import append_crc

VECTOR_COUNT, WIDTH = 4000, 200
VECTORS, QUERIES = make_clustered_vectors(VECTOR_COUNT, WIDTH), make_clustered_vectors(30, WIDTH, seed=1)


@pytest.fixture(scope="module")
def placeholder_index(tmp_path_factory):
    with imgindex.open(tmp_path_factory.mktemp("vectors") / "index", "a", workers=0) as index:
        add_placeholder_images(index, VECTOR_COUNT)
        yield index


@pytest.fixture
def store_vectors(placeholder_index, request):
    """`store_vectors(vectors, start)` sets vectors of a new model, and returns the index and all its keys."""

    def store_vectors(vectors, start=0):
        keys = placeholder_index.keys()
        placeholder_index.set_vectors(
            keys[start : start + len(vectors)], vectors, model=request.node.name, replace=True
        )
        return placeholder_index, keys

    return store_vectors


def get_root_id(index):
    with index._store.open_snapshot() as snapshot:
        return snapshot.manifest.trees["vector"].node_id


@pytest.mark.parametrize("distribution", ["clustered", "distant queries", "uniform", "narrow", "wide"])
def test_the_tree_finds_the_nearest_vectors(store_vectors, distribution):
    rng = np.random.default_rng(0)
    vectors, queries = {
        "clustered": lambda: (VECTORS, QUERIES),
        "distant queries": lambda: (VECTORS, QUERIES + 8 * rng.normal(size=QUERIES.shape)),
        "uniform": lambda: (rng.normal(size=VECTORS.shape), rng.normal(size=QUERIES.shape)),
        "narrow": lambda: (rng.normal(size=(VECTOR_COUNT, 3)), rng.normal(size=(30, 3))),
        "wide": lambda: (make_clustered_vectors(700, 4096), make_clustered_vectors(10, 4096, seed=1)),
    }[distribution]()
    index, keys = store_vectors(vectors)
    assert nodes.is_branch(get_root_id(index))
    assert measure_recall(index, keys, vectors, queries) >= 0.98
    assert measure_recall(index, keys, vectors, queries, exact=True) >= 0.99  # distances within 1e-5 may swap
    for query in queries[:5]:
        assert index.query(vector=query, effort=1e4) == index.query(vector=query, exact=True)


def test_any_k_gives_that_many_matches(store_vectors):
    index, _ = store_vectors(VECTORS)
    expected = index.query(vector=QUERIES[0], k=10**12, exact=True)
    assert len(expected) == VECTOR_COUNT
    assert index.query(vector=QUERIES[0], k=10**12) == expected
    for k in (1, 11, 700):
        assert len(index.query(vector=QUERIES[0], k=k)) == k


def test_equal_vectors_tie_and_are_ordered_by_key(store_vectors):
    index, keys = store_vectors(VECTORS[:1].repeat(2000, axis=0))
    for query in (VECTORS[0], QUERIES[0], -VECTORS[0]):
        assert [match.key for match in index.query(vector=query)] == keys[:10]


def test_sorted_batches_and_replacements_keep_the_tree_consistent(store_vectors):
    vectors = VECTORS[VECTORS[:, 0].argsort()]
    for start in range(0, VECTOR_COUNT, 400):
        store_vectors(vectors[start : start + 400], start)
    vectors[500:1500] = -make_clustered_vectors(1000, WIDTH, seed=2)
    index, keys = store_vectors(vectors[500:1500], 500)
    assert index.check().ok
    assert measure_recall(index, keys, vectors, [*QUERIES, *-QUERIES]) >= 0.98


def test_removal_and_rebuilding_update_the_tree(index):
    keys = add_placeholder_images(index, 900)
    index.set_vectors(keys, VECTORS[:900], model="test")
    index.remove(keys[:200])
    assert nodes.is_branch(get_root_id(index))
    for change in (lambda: None, index.rebuild, index.compact):
        change()
        assert index.check().ok
        assert measure_recall(index, keys[200:], VECTORS[200:900], QUERIES) >= 0.98


def test_check_finds_a_wrong_leaf_and_repair_rebuilds_it(index):
    keys = add_placeholder_images(index, 20)
    index.set_vectors(keys, VECTORS[:20], model="test")
    node_key = keyspace.make_key(keyspace.VECTOR_NODES, get_root_id(index))
    with index._store.open_transaction() as transaction:
        transaction.put(node_key, append_crc(bytes(transaction.get(node_key))[:-5] + b"\xff"))
    assert "vector index: leaf" in index.check(repair=True).problems[0]
    assert index.check().ok


def test_concurrent_queries_agree_with_sequential_ones(store_vectors):
    index, _ = store_vectors(VECTORS)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda query: index.query(vector=query), QUERIES))
    assert results == [index.query(vector=query) for query in QUERIES]


@pytest.mark.parametrize("cpu_name", [None, "generic"])
def test_simd_loops_match_numpy_with_and_without_avx2(cpu_name):
    script = """
import numba, numpy as np
from imgindex.native.byte_simd import compute_dot_product, sum_lookups
rng = np.random.default_rng(0)
block = rng.integers(256, size=(24, 16), dtype="u1")
tables = rng.integers(32, size=(12, 2, 2, 16), dtype="u1")
values, sums = rng.integers(-32000, 32000, 384, "i2"), np.empty(16, "u2")
@numba.njit
def run_loops(block, tables, values, sums):
    sum_lookups(block, tables, 3, sums)
    return compute_dot_product(values, block, 6)
product = run_loops(*(array.ctypes.data for array in (block, tables, values, sums)))
assert product == values.astype(int) @ block.ravel()
expected = sum(
    tables[i // 2, half, i % 2, block[i] >> 4 * half & 15].astype(int) for i in range(24) for half in (0, 1)
)
assert (sums == expected).all()
"""
    environment = os.environ | ({"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": ""} if cpu_name else {})
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_two_bit_codes_refuse_a_width_that_their_search_cannot_handle():
    with pytest.raises(ValueError, match="64 or 128"):
        leaf_codes.encode_leaf(np.zeros((1, 192), np.uint8))
