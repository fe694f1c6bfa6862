"""Search by layout against FAISS and USearch, each on one thread and entirely in memory."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray
from usearch.index import Index as USearch

import imgindex
from bench import features
from bench.measure import (
    compute_recall,
    format_duration,
    print_table_header,
    print_table_row,
    time_call,
    time_each_call,
)

TARGET_RECALL = 0.98
PEER_LEVEL = 4  # 16x16
MAX_GRAPH_VECTORS = 200_000  # above this, building the graph indexes takes half an hour on two cores
EXPANSIONS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512, 768, 1024)

Vectors = NDArray[np.float32]
SearchFunction = Callable[[Vectors], NDArray[np.int64]]
ParameterSweep = Iterator[tuple[str, SearchFunction]]  # in order of rising cost


class Trial(NamedTuple):
    """The timing, in seconds, and the recall of one peer configuration."""

    ratio: float  # of the peer's median time to imgindex's
    mean_ratio: float
    median: float
    mean: float
    recall: float
    name: str


def compare_with_peers(index_path: Path, queries: list[Path], force_graphs: bool) -> None:
    """Print the layout search time and recall of `queries` on the index at `index_path`, against peers.

    Graph indexes are skipped above `MAX_GRAPH_VECTORS`, unless `force_graphs`.
    """
    with imgindex.open(index_path) as index:
        signatures = [index.describe(query) for query in queries]
        keys = index.keys()
        stored_vectors = np.empty((len(keys), 3 * 4**PEER_LEVEL), np.float32)
        for vector, key in zip(stored_vectors, keys, strict=True):
            vector[:] = index.signature(key).pyramid[PEER_LEVEL].ravel()
        query_vectors = np.array(
            [signature.pyramid[PEER_LEVEL].reshape(1, -1) for signature in signatures], np.float32
        )

        def time_layout_queries(exact: bool) -> tuple[float, list[list[str]]]:
            """Return the median seconds and the match keys of layout queries, exhaustive if `exact`."""
            seconds, results = features.time_warm_queries(index, signatures, by="layout", exact=exact)
            return seconds, features.get_match_keys(results)

        title = f"Search by layout beside its peers, {len(stored_vectors):,} images"
        print_table_header(
            title, "System", "Median", "Recall", "Times imgindex's", "Mean", "Times imgindex's"
        )
        (exact_seconds, expected_keys), (seconds, results) = (
            time_layout_queries(True),
            time_layout_queries(False),
        )
        query_imgindex, imgindex_recall = (
            partial(index.query, by="layout"),
            compute_recall(results, expected_keys),
        )
        print_table_row(
            "imgindex",
            format_duration(seconds),
            f"{imgindex_recall:.3f}",
            "",
            format_duration(_time_warm_searches(query_imgindex, signatures)[1]),
        )
        print_table_row("imgindex, exact", format_duration(exact_seconds), 1, "")
        faiss.omp_set_num_threads(1)
        flat_seconds = time_each_call(
            lambda query: faiss.knn(query, stored_vectors, 10, faiss.METRIC_L1), query_vectors[:30]
        )[0]
        print_table_row(
            "FAISS flat, L1", format_duration(flat_seconds), 1, f"{flat_seconds / exact_seconds:.1f} (exact)"
        )
        from_file_seconds = features.time_warm_queries(index, queries)[0]
        print_table_row(
            "imgindex, default query from a file",
            format_duration(from_file_seconds),
            "",
            f"{from_file_seconds / flat_seconds:.2f} of the flat scan",
        )

        for build_sweeps in (
            [_build_ivf_sweeps, _build_hnsw_sweeps, _build_usearch_sweeps]
            if force_graphs or len(stored_vectors) <= MAX_GRAPH_VECTORS
            else [_build_ivf_sweeps]
        ):
            metric = faiss.METRIC_L1 if build_sweeps is _build_hnsw_sweeps else faiss.METRIC_L2
            faiss.omp_set_num_threads(2)
            expected_ids = faiss.knn(query_vectors[:, 0], stored_vectors, 10, metric)[1]
            recall_targets = (
                [TARGET_RECALL, imgindex_recall]
                if build_sweeps is _build_ivf_sweeps and imgindex_recall > TARGET_RECALL
                else [TARGET_RECALL]
            )
            trials = []
            peer_name = build_sweeps.__name__.removeprefix("_build_").removesuffix("_sweeps")
            for sweep in build_sweeps(
                stored_vectors, index_path.with_name(f"peer_{peer_name}-{len(stored_vectors)}")
            ):
                faiss.omp_set_num_threads(1)
                unmet_targets = recall_targets
                for name, search in sweep:
                    recall = compute_recall(map(search, query_vectors), expected_ids)
                    if recall >= unmet_targets[0]:  # interleaved with imgindex, for equal machine load
                        runs = np.array(
                            [
                                (
                                    _time_warm_searches(search, query_vectors),
                                    _time_warm_searches(query_imgindex, signatures),
                                )
                                for _ in range(3)
                            ]
                        )
                        ratios = np.median(runs[:, 0] / runs[:, 1], axis=0)
                        trials.append(Trial(*ratios, *np.median(runs[:, 0], axis=0), recall, name))
                        if not (unmet_targets := [target for target in unmet_targets if target > recall]):
                            break
            for target in recall_targets:
                if best := min((trial for trial in trials if trial.recall >= target), default=None):
                    medians = format_duration(best.median), f"{best.recall:.3f}", f"{best.ratio:.2f}"
                    print_table_row(best.name, *medians, format_duration(best.mean), f"{best.mean_ratio:.2f}")
                else:
                    print_table_row(peer_name, "", f"never reached {target:.3f}")


def _time_warm_searches(search: Callable[[Any], object], queries: Sequence[Any]) -> tuple[float, float]:
    """Run `search` on `queries` twice, and return the second pass's median and mean seconds."""
    times = [time_call(partial(search, query)) for query in [*queries, *queries]][len(queries) :]
    return statistics.median(times), statistics.mean(times)


def _build_ivf_sweeps(stored_vectors: Vectors, cache_path: Path) -> Iterator[ParameterSweep]:
    """Build a FAISS IVF index of `stored_vectors`, and return a sweep per nprobe. `cache_path` is unused."""
    factory_string = f"PCA64,IVF{2 ** round(math.log2(2.3 * math.sqrt(len(stored_vectors))))},PQ32x4fsr,RFlat"
    peer = faiss.index_factory(stored_vectors.shape[1], factory_string)
    peer.train(stored_vectors[:: max(1, len(stored_vectors) // 100_000)])
    peer.add(stored_vectors)

    def sweep_k_factor(probe_count: int) -> ParameterSweep:
        """Yield (name, search function) for each reranking factor, at nprobe `probe_count`."""
        for factor in (8, 10, 12, 15, 18, 21, 25, 30, 35, 40, 50, 60, 80):
            faiss.ParameterSpace().set_index_parameters(peer, f"nprobe={probe_count},k_factor_rf={factor}")
            yield (
                f"FAISS {factory_string}, nprobe {probe_count}, k_factor {factor}",
                partial(_search_faiss, peer),
            )

    return map(sweep_k_factor, (24, 32, 36, 40, 48, 56, 64, 80, 96, 128))


def _search_faiss(peer: Any, query: Vectors) -> NDArray[np.int64]:
    """Return the ids of the 10 nearest neighbors of `query`, shape (1, d), in the FAISS index `peer`."""
    return peer.search(query, 10)[1][0]


def _build_hnsw_sweeps(stored_vectors: Vectors, cache_path: Path) -> Iterator[ParameterSweep]:
    """Yield an efSearch sweep over a FAISS HNSW index of `stored_vectors`, cached at `cache_path`."""
    if not cache_path.exists():
        peer = faiss.IndexHNSWFlat(stored_vectors.shape[1], 32, faiss.METRIC_L1)
        peer.add(stored_vectors)
        faiss.write_index(peer, str(cache_path))
    peer = faiss.read_index(str(cache_path))
    yield (
        (f"FAISS HNSW32, L1, efSearch {peer.hnsw.efSearch}", partial(_search_faiss, peer))
        for peer.hnsw.efSearch in EXPANSIONS
    )


def _build_usearch_sweeps(stored_vectors: Vectors, cache_path: Path) -> Iterator[ParameterSweep]:
    """Yield an expansion sweep over a USearch int8 index of `stored_vectors`, cached at `cache_path`."""

    def convert_to_int8(vectors: Vectors) -> NDArray[np.int8]:
        return (vectors - 128).astype(np.int8)

    def search(query: Vectors) -> NDArray[np.int64]:
        """Return the ids of the 10 nearest neighbors of `query`, shape (1, d)."""
        return peer.search(convert_to_int8(query[0]), 10, threads=1).keys

    peer = USearch(ndim=stored_vectors.shape[1], metric="l2sq", dtype="i8")
    if not cache_path.exists():
        peer.add(np.arange(len(stored_vectors)), convert_to_int8(stored_vectors))
        peer.save(cache_path)
    peer.load(cache_path)
    yield (
        (f"USearch int8, L2, expansion {peer.expansion_search}", search)
        for peer.expansion_search in EXPANSIONS
    )
