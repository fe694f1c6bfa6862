"""Precision and recall, exhaustive and through clusters (Figures 7 and 8), and through the index.

A query is excluded from its own results, and from its own cluster's model.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.type_aliases import MeasureName
from imgindex.evaluation import clustering
from imgindex.evaluation.clustering import AIB_COLOR, AIB_HISTOGRAMS, HISTOGRAM_INTERSECTION, Agglomeration
from imgindex.evaluation.dataset import LabeledDataset
from imgindex.evaluation.results import Experiment, Retrieval
from imgindex.features.divergence import compute_symmetric_kl
from imgindex.index import Index
from imgindex.indexes.dendrogram.bottleneck import choose_cluster_count

RETRIEVAL_DEPTHS = [10, 20, 30, 40, 50, 60]
DISTANCE_RATIOS = (1.2, 1.4, 1.6)  # times the nearest cluster's distance
SMOOTHING = 0.01  # the weight of the uniform distribution, since one empty bin would make KL infinite

_INDEX_SEARCHES: list[tuple[MeasureName, bool]] = [
    ("auto", True),
    ("auto", False),
    ("layout", True),
    ("layout", False),
    ("regions", True),
    ("regions", False),
    ("copy", False),
]

FloatArray = NDArray[np.floating]
ModelDistanceFunction = Callable[
    [FloatArray, FloatArray], FloatArray
]  # from one distribution to each of (k, M)


def evaluate_mixtures(images: LabeledDataset, runs: dict[str, Agglomeration]) -> Experiment:
    """Score retrieval of `images` by color mixtures, exhaustively and through the AIB clusters in `runs`."""
    mixtures = clustering.marginalize_position(images.mixtures)
    distances = np.array([compute_symmetric_kl(mixtures[query], mixtures) for query in images.query_indices])
    retrievals = [_score_exhaustive_search("Exhaustive", images, distances)]
    for cluster_count in _choose_cluster_counts(images, runs[AIB_COLOR]):
        retrievals += _score_clustered_search(
            "AIB", images, distances, runs[AIB_COLOR], cluster_count, _compute_kl, DISTANCE_RATIOS
        )
    return Experiment("color mixtures (Figure 7)", retrievals)


def evaluate_histograms(images: LabeledDataset, runs: dict[str, Agglomeration]) -> Experiment:
    """Score retrieval of `images` by histograms, exhaustively and through the clusters in `runs`."""
    smoothed = _smooth_distributions(images.histograms)
    logs = np.log(smoothed)
    negative_entropies = (smoothed * logs).sum(axis=1)
    queries, columns = images.query_indices, images.histograms.T.copy()
    divergences = (
        negative_entropies[queries, None]
        - smoothed[queries] @ logs.T
        + negative_entropies
        - logs[queries] @ smoothed.T
    )
    intersection_distances = np.array(
        [1 - clustering.compute_intersections(images.histograms[query], columns) for query in queries]
    )
    retrievals = [
        _score_exhaustive_search("Exhaustive, KL", images, divergences),
        _score_exhaustive_search("Exhaustive, intersection", images, intersection_distances),
    ]
    for cluster_count in _choose_cluster_counts(images, runs[AIB_HISTOGRAMS]):
        retrievals += _score_clustered_search(
            "AIB", images, divergences, runs[AIB_HISTOGRAMS], cluster_count, _compute_kl, DISTANCE_RATIOS[:1]
        )
        retrievals += _score_clustered_search(
            "Intersection",
            images,
            intersection_distances,
            runs[HISTOGRAM_INTERSECTION],
            cluster_count,
            _compute_intersection_distances,
            DISTANCE_RATIOS[:1],
        )
    return Experiment("histograms (Figure 8)", retrievals)


def evaluate_index(images: LabeledDataset, index: Index, progress: ProgressCallback) -> Experiment:
    """Score each measure of `index`, which holds `images`, reporting each query to `progress`."""
    index_by_key = {key: image_index for image_index, key in enumerate(images.keys)}
    rankings: dict[str, list[list[int]]] = {}
    for done_count, query in enumerate(images.query_indices, 1):
        for by, exact in _INDEX_SEARCHES:
            matches = index.query(key=images.keys[query], k=RETRIEVAL_DEPTHS[-1], by=by, exact=exact)
            ranked = [index_by_key[match.key] for match in matches]
            rankings.setdefault(f"{by}, exact" if exact else by, []).append(ranked)
        progress(Progress("searching", done_count, len(images.query_indices)))
    return Experiment(
        "the index", [score_rankings(method, images, ranked, None) for method, ranked in rankings.items()]
    )


def score_rankings(
    method: str, images: LabeledDataset, rankings: Iterable[list[int]], comparisons_saved: float | None
) -> Retrieval:
    """Return the mean precision and recall of `rankings`, a list of indices into `images` for each query.

    A short ranking is scored as if padded with irrelevant images, so that returning fewer gains nothing.
    `method` and `comparisons_saved` are copied to the result.
    """
    labels, depths = images.labels, np.array(RETRIEVAL_DEPTHS)
    hits = np.array(
        [
            [np.count_nonzero(labels[ranking[:depth]] == labels[query]) for depth in RETRIEVAL_DEPTHS]
            for query, ranking in zip(images.query_indices, rankings, strict=True)
        ]
    )
    relevant_counts = np.bincount(labels)[labels[images.query_indices], None] - 1
    precision, recall = hits / np.minimum(depths, len(labels) - 1), hits / relevant_counts
    return Retrieval(method, precision.mean(axis=0).tolist(), recall.mean(axis=0).tolist(), comparisons_saved)


def _choose_cluster_counts(images: LabeledDataset, run: Agglomeration) -> list[int]:
    """Return the paper's cluster counts: the class count of `images`, and where the loss of `run` jumps."""
    return list(dict.fromkeys([len(images.classes), choose_cluster_count(run.losses)]))


def _score_exhaustive_search(method: str, images: LabeledDataset, distances: FloatArray) -> Retrieval:
    """Score ranking all `images` by (queries, n) `distances`, under the name `method`."""
    all_images = np.ones(len(images.labels), bool)
    rankings = (
        _rank_images(row, all_images, query)
        for query, row in zip(images.query_indices, distances, strict=True)
    )
    return score_rankings(method, images, rankings, 0.0)


def _score_clustered_search(
    method: str,
    images: LabeledDataset,
    distances: FloatArray,
    run: Agglomeration,
    cluster_count: int,
    compute_model_distances: ModelDistanceFunction,
    distance_ratios: Iterable[float],
) -> Iterable[Retrieval]:
    """Yield a score named after `method` for each of `distance_ratios`, searching only the nearest clusters.

    `run` is cut into `cluster_count` clusters, whose models `compute_model_distances` compares with each
    query. The `images` of the clusters within the ratio of the nearest are ranked by (queries, n)
    `distances`.
    """
    cluster_labels = run.assign_labels(cluster_count)
    membership = np.eye(cluster_count)[cluster_labels]
    sums, sizes = membership.T @ run.distributions, membership.sum(axis=0)
    cluster_distances = np.empty((len(images.query_indices), cluster_count))
    for row, query in zip(cluster_distances, images.query_indices, strict=True):
        distribution, other_counts = run.distributions[query], sizes - membership[query]
        models = (sums - np.outer(membership[query], distribution)).clip(0) / np.maximum(other_counts, 1)[
            :, None
        ]
        row[:] = np.where(other_counts, compute_model_distances(distribution, models).clip(0), np.inf)
    for distance_ratio in distance_ratios:
        is_candidate = (cluster_distances <= distance_ratio * cluster_distances.min(axis=1, keepdims=True))[
            :, cluster_labels
        ]
        is_candidate[range(len(is_candidate)), images.query_indices] = False
        saved_fraction = 1 - (cluster_count + is_candidate.sum(axis=1).mean()) / (len(cluster_labels) - 1)
        rankings = map(_rank_images, distances, is_candidate, images.query_indices, strict=True)
        yield score_rankings(
            f"{method}, {cluster_count} clusters, within {distance_ratio}",
            images,
            rankings,
            float(saved_fraction),
        )


def _rank_images(distances: FloatArray, is_candidate: NDArray[np.bool_], query: int) -> list[int]:
    """Return the indices of the nearest images by `distances` where `is_candidate`, excluding `query`."""
    order = distances.argsort(kind="stable")
    return order[is_candidate[order] & (order != query)][: RETRIEVAL_DEPTHS[-1]].tolist()


def _smooth_distributions(distributions: FloatArray) -> FloatArray:
    """Return `distributions` mixed with the uniform distribution, at weight `SMOOTHING`."""
    return (1 - SMOOTHING) * distributions + SMOOTHING / distributions.shape[-1]


def _compute_kl(query: FloatArray, models: FloatArray) -> FloatArray:
    """Return the smoothed KL divergence, in nats, from (M,) `query` to each of (k, M) `models`."""
    smoothed = _smooth_distributions(query)
    return np.log(smoothed / _smooth_distributions(models)) @ smoothed


def _compute_intersection_distances(query: FloatArray, models: FloatArray) -> FloatArray:
    """Return 1 minus the intersection of the (M,) histogram `query` with each of (k, M) `models`."""
    return 1 - clustering.compute_intersections(query, models.T)
