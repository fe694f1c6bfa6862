"""Time vector search by image and by text, beside peers that are tuned to recall 0.98. Prints Markdown.

    pip install ".[peers]"
    python tools/vector_benchmark.py SCRATCH_INDEX --images IMAGES.npz... --texts TEXTS.npz --work DIR

Each .npz file has `vectors`, real embeddings of width 768. Some image vectors are held out as queries. One
vector is derived from the rest for each image of SCRATCH_INDEX, and these replace any vectors that it has.
Recall is against exact search in float32. Times are CPU time of the calling thread, one call for each query.
"""

import argparse
import bisect
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from bench.derived_vectors import Vectors, derive_vectors, normalize_vectors
from bench.measure import compute_recall, format_duration, print_table_header, print_table_row
from bench.vector_peers import PEERS, K, Setting, Sweep

import imgindex
from imgindex.storage import catalog

IMAGE_QUERY_COUNT = 300
TARGET_RECALL = 0.98
ROUND_COUNT = 3  # of timing, in turn with imgindex, so that both see the same machine load
MAX_PASS_SECONDS = 1.0  # a slow system answers only the queries that fit in this


class QuerySet(NamedTuple):
    """Queries of one type, with their exact results."""

    name: str
    queries: Vectors  # (n, 1, width)
    expected_indices: np.ndarray  # (n, K)


def main() -> None:
    """Parse the command line, and run the benchmark."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("index", type=Path, help="a scratch index, which sets the number of vectors")
    parser.add_argument("--images", type=Path, nargs="+", required=True)
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--work", type=Path, help="keeps the peers' indexes; by default a temporary directory"
    )
    options = parser.parse_args()
    images, texts = (
        normalize_vectors(np.vstack([np.load(path)["vectors"] for path in paths]))
        for paths in (options.images, options.texts)
    )
    image_queries, sources = np.split(np.random.default_rng(0).permutation(images), [IMAGE_QUERY_COUNT])
    with imgindex.open(options.index, "r+") as index, tempfile.TemporaryDirectory() as temporary_directory:
        keys = list_distinct_keys(index)
        vectors, model = derive_vectors(sources, len(keys)), f"derived-{len(keys)}-{zlib.crc32(sources):08x}"
        print_table_header(
            f"{len(keys):,} vectors, derived from {len(sources):,}",
            "Query",
            "System",
            "Recall",
            "Median",
            "Mean",
            "99th percentile",
            "Times imgindex's median; mean",
        )
        if index.info().model != model:
            index.set_vectors(keys, vectors, model=model, replace=True)
        query_sets = [
            QuerySet(name, queries[:, None], faiss.knn(queries, vectors, K, faiss.METRIC_INNER_PRODUCT)[1])
            for name, queries in (("image", image_queries), ("text", texts))
        ]
        for query_set in query_sets:
            report_imgindex(index, keys, query_set)
        work_directory = options.work or Path(temporary_directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        for name in options.peers:
            sweeps = PEERS[name](vectors, work_directory / f"{model}-{name}")
            # LanceDB searches on threads of its own.
            clock = time.process_time if name == "lancedb" else time.thread_time
            for query_set in query_sets:
                report_peer(index, name, sweeps, query_set, clock)


def list_distinct_keys(index: imgindex.Index) -> list[str]:
    """Return one key for each distinct image of `index`."""
    with index._store.open_snapshot() as snapshot:
        return [catalog.get_row_entries(snapshot, row)[0].key for row in snapshot.get_live_rows().tolist()]


def time_queries(
    search: Callable[[Any], Any],
    queries: Sequence[Any] | Vectors,
    clock: Callable[[], float] = time.thread_time,
) -> tuple[np.ndarray, list[Any]]:
    """Return the seconds by `clock`, and the results, of `search` on `queries`, up to `MAX_PASS_SECONDS`."""
    seconds, results, deadline = [], [], clock() + MAX_PASS_SECONDS
    for query in queries:
        start_time = clock()
        results.append(search(query))
        seconds.append(clock() - start_time)
        if start_time > deadline:
            break
    return np.array(seconds), results


def format_times(seconds: np.ndarray) -> list[str]:
    """Return the median, the mean and the 99th percentile of `seconds`."""
    return [
        format_duration(value) for value in (np.median(seconds), seconds.mean(), np.quantile(seconds, 0.99))
    ]


def report_imgindex(index: imgindex.Index, keys: list[str], query_set: QuerySet) -> None:
    """Print the recall and times of `query_set` on `index`, whose vectors belong to `keys` in order."""
    expected_keys = [[keys[i] for i in indices] for indices in query_set.expected_indices]
    for label, exact in (("imgindex", False), ("imgindex, exact", True)):

        def search_index(query: Vectors, exact: bool = exact) -> imgindex.Matches:
            return index.query(vector=query, exact=exact)

        for query in query_set.queries[: 1 if exact else None, 0]:  # maps the nodes and pages
            search_index(query)
        seconds, results = time_queries(search_index, query_set.queries[:, 0])
        recall = compute_recall(
            ([match.key for match in matches] for matches in results), expected_keys[: len(results)]
        )
        print_table_row(query_set.name, label, f"{recall:.3f}", *format_times(seconds), "")


def report_peer(
    index: imgindex.Index, name: str, sweeps: list[Sweep], query_set: QuerySet, clock: Callable[[], float]
) -> None:
    """Print the times by `clock` of the peer `name` on `query_set`, and their ratios to those of `index`.

    It uses the fastest setting among `sweeps` that reaches `TARGET_RECALL`.
    """
    trials = [trial for sweep in sweeps if (trial := tune_sweep(sweep, query_set, clock))]
    if not trials:
        print_table_row(query_set.name, name, f"under {TARGET_RECALL}", "", "", "", "")
        return
    _, recall, setting = min(trials)
    search, peer_times, own_times = setting.activate(), [], []
    for query in query_set.queries[:, 0]:  # the system may have unmapped its pages during the tuning
        index.query(vector=query)
    for _ in range(ROUND_COUNT):
        peer_times.append(time_queries(search, query_set.queries, clock)[0])
        own_times.append(time_queries(lambda query: index.query(vector=query), query_set.queries[:, 0])[0])
    seconds, own_seconds = np.concatenate(peer_times), np.concatenate(own_times)
    ratios = f"{np.median(seconds) / np.median(own_seconds):.1f}; {seconds.mean() / own_seconds.mean():.1f}"
    print_table_row(query_set.name, setting.label, f"{recall:.3f}", *format_times(seconds), ratios)


def tune_sweep(
    sweep: Sweep, query_set: QuerySet, clock: Callable[[], float]
) -> tuple[float, float, Setting] | None:
    """Return the first setting of `sweep` that reaches `TARGET_RECALL` on `query_set`, or None.

    The result is (median seconds by `clock`, recall, setting).
    """
    trials = []

    def is_sufficient(setting: Setting) -> bool:
        """Return whether `setting` reaches the target, and if so append its trial."""
        seconds, results = time_queries(setting.activate(), query_set.queries, clock)
        recall = compute_recall(results, query_set.expected_indices[: len(results)])
        if recall >= TARGET_RECALL:
            trials.append((float(np.median(seconds)), recall, setting))
        return recall >= TARGET_RECALL

    bisect.bisect_left(sweep, True, key=is_sufficient)
    return trials[-1] if trials else None


if __name__ == "__main__":
    main()
