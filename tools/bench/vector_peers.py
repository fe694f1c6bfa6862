"""The peers of vector search. Each builds or loads its index, and lists its settings in order of cost."""

import math
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from bench.derived_vectors import Vectors

K = 10
SEARCH_BREADTHS = sorted({round(1.19**power) for power in range(45)})  # nprobe or ef, up to about 2,000
REFINE_FACTORS = (3, 5, 8, 12, 20, 40, 80, 160)
TRAINING_VECTORS_PER_LIST = 40

SearchFunction = Callable[[Vectors], Iterable[int]]  # from a (1, width) query to the K nearest indices


class Setting(NamedTuple):
    """One configuration of a peer."""

    label: str
    activate: Callable[[], SearchFunction]


type Sweep = Sequence[Setting]  # recall and cost rise along it


def _load_faiss_index(factory_string: str, metric: int, vectors: Vectors, cache_path: Path) -> Any:
    """Return the FAISS index `factory_string` of `vectors` under `metric`, cached at `cache_path`."""
    if not cache_path.exists():
        peer, training_count = faiss.index_factory(vectors.shape[1], factory_string, metric), 10_000
        if (inverted_index := faiss.try_extract_index_ivf(peer)) is not None:
            training_count = TRAINING_VECTORS_PER_LIST * inverted_index.nlist
        peer.train(vectors[:training_count])
        peer.add(vectors)
        faiss.write_index(peer, str(cache_path))
    return faiss.read_index(str(cache_path))


def _activate_faiss(peer: Any, parameters: str) -> SearchFunction:
    """Set `parameters` on the FAISS index `peer`, and return its search function, on one thread."""
    faiss.omp_set_num_threads(1)
    faiss.ParameterSpace().set_index_parameters(peer, parameters)
    return lambda query: peer.search(query, K)[1][0]


def make_ivf_sweeps(codes: str, metric: int, vectors: Vectors, cache_path: Path) -> list[Sweep]:
    """Return an nprobe sweep for each refinement factor, for FAISS IVF with `codes` and `metric`."""
    list_count = 2 ** round(math.log2(2 * math.sqrt(len(vectors))))
    factory_string = f"IVF{list_count},{codes},Refine(SQfp16)"
    peer = _load_faiss_index(factory_string, metric, vectors, cache_path)
    name = f"FAISS {factory_string}, {'L2' if metric == faiss.METRIC_L2 else 'inner product'}"
    return [
        [
            Setting(
                f"{name}, nprobe {probe_count}, k_factor {factor}",
                partial(_activate_faiss, peer, f"nprobe={probe_count},k_factor_rf={factor}"),
            )
            for probe_count in SEARCH_BREADTHS
            if probe_count <= list_count // 3
        ]
        for factor in REFINE_FACTORS
    ]


def make_hnsw_sweeps(vectors: Vectors, cache_path: Path) -> list[Sweep]:
    """Return an efSearch sweep for FAISS HNSW over `vectors` in float16, cached at `cache_path`."""
    peer = _load_faiss_index("HNSW32,SQfp16", faiss.METRIC_INNER_PRODUCT, vectors, cache_path)
    return [
        [
            Setting(
                f"FAISS HNSW32,SQfp16, efSearch {breadth}",
                partial(_activate_faiss, peer, f"efSearch={breadth}"),
            )
            for breadth in SEARCH_BREADTHS
        ]
    ]


def make_usearch_sweeps(vectors: Vectors, cache_path: Path) -> list[Sweep]:
    """Return an expansion sweep for USearch over `vectors` in float16, cached at `cache_path`."""
    from usearch.index import Index

    peer = Index(ndim=vectors.shape[1], metric="ip", dtype="f16")
    if not cache_path.exists():
        peer.add(np.arange(len(vectors)), vectors)
        peer.save(cache_path)
    peer.load(cache_path)

    def activate_expansion(expansion: int) -> SearchFunction:
        peer.expansion_search = expansion
        return lambda query: peer.search(query[0], K, threads=1).keys

    return [
        [Setting(f"USearch float16, expansion {n}", partial(activate_expansion, n)) for n in SEARCH_BREADTHS]
    ]


def make_lancedb_sweeps(vectors: Vectors, cache_path: Path) -> list[Sweep]:
    """Return nprobes sweeps for LanceDB's IVF with RaBitQ over `vectors`, stored at `cache_path`."""
    import lancedb
    import pyarrow as pa

    is_built, database = cache_path.exists(), lancedb.connect(cache_path)
    if not is_built:
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        table = database.create_table("vectors", pa.table({"id": np.arange(len(vectors)), "vector": column}))
        table.create_index("vector", config=lancedb.index.IvfRq(num_partitions=math.isqrt(len(vectors)) // 2))
    table = database.open_table("vectors")

    def search_table(probe_count: int, factor: int, query: Vectors) -> list[int]:
        request = table.search(query[0]).nprobes(probe_count).refine_factor(factor).limit(K)
        return request.select(["id", "_distance"]).to_arrow()["id"].to_pylist()

    return [
        [
            Setting(
                f"LanceDB IVF_RQ, nprobes {n}, refine_factor {factor}",
                partial(partial, search_table, n, factor),
            )
            for n in (4, 8, 16, 32, 64, 128)
        ]
        for factor in (5, 40)
    ]


def make_sqlite_sweeps(vectors: Vectors, cache_path: Path) -> list[Sweep]:
    """Return the one setting of sqlite-vec, a flat scan of `vectors`, stored at `cache_path`."""
    import sqlite_vec

    is_built, database = cache_path.exists(), sqlite3.connect(cache_path)
    database.enable_load_extension(True)
    sqlite_vec.load(database)
    if not is_built:
        with database:
            database.execute(f"create virtual table vectors using vec0(vector float[{vectors.shape[1]}])")
            database.executemany("insert into vectors(rowid, vector) values (?, ?)", enumerate(vectors))

    def search_table(query: Vectors) -> list[int]:
        statement = "select rowid from vectors where vector match ? and k = ?"
        return [row_id for (row_id,) in database.execute(statement, (query, K))]

    return [[Setting("sqlite-vec, flat", lambda: search_table)]]


PEERS: dict[str, Callable[[Vectors, Path], list[Sweep]]] = {
    "rabitq": partial(make_ivf_sweeps, "RaBitQfs", faiss.METRIC_L2),
    "rabitq-ip": partial(make_ivf_sweeps, "RaBitQfs", faiss.METRIC_INNER_PRODUCT),
    "pq": partial(make_ivf_sweeps, "PQ384x4fsr", faiss.METRIC_L2),
    "pq-ip": partial(make_ivf_sweeps, "PQ384x4fsr", faiss.METRIC_INNER_PRODUCT),
    "hnsw": make_hnsw_sweeps,
    "usearch": make_usearch_sweeps,
    "lancedb": make_lancedb_sweeps,
    "sqlite-vec": make_sqlite_sweeps,
}
