"""The paper's four agglomerations, scored at every step (Figures 6 and 9, Table 1)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.evaluation.dataset import LabeledDataset
from imgindex.evaluation.results import Clustering
from imgindex.features.mixture import TERM_COLUMN, TERM_ROW
from imgindex.index import Index
from imgindex.indexes.dendrogram import bottleneck, discretization

POINT_COUNT = 2048  # more than an index keeps, so that sampling adds little to the paper's method

AIB_COLOR = "AIB, color mixtures"
AIB_COLOR_AND_POSITION = "AIB, color and position"
AIB_HISTOGRAMS = "AIB, histograms"
HISTOGRAM_INTERSECTION = "Histogram intersection"


@dataclass(frozen=True)
class Agglomeration:
    """The images' distributions, and their merges and losses in SciPy's numbering."""

    distributions: NDArray[np.float32]  # (n, M): p(y|x)
    merges: NDArray[np.int32]
    losses: NDArray[np.float64]

    def assign_labels(self, cluster_count: int) -> NDArray[np.intp]:
        """Return each image's cluster label, from 0, when `cluster_count` clusters are left."""
        image_count = len(self.distributions)
        roots = np.arange(2 * image_count - 1)
        for step in reversed(range(image_count - cluster_count)):
            roots[self.merges[step]] = roots[image_count + step]
        return np.unique(roots[:image_count], return_inverse=True)[1]


def marginalize_position(mixtures: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the color marginals of (n, 21, 8) packed `mixtures`, in the same shape.

    Position becomes one fixed Gaussian, which cancels in every ratio.
    """
    marginals = mixtures.copy()
    is_position = TERM_COLUMN >= 4
    marginals[:, is_position] = (TERM_ROW == TERM_COLUMN)[is_position, None] * (mixtures[:, :1] > 0)
    return marginals


def compute_intersections(
    histogram: NDArray[np.float32], columns: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the (n,) intersections of `histogram` with each histogram in (bins, n) `columns`."""
    nonzero_bins = np.flatnonzero(histogram)
    return np.minimum(columns[nonzero_bins], histogram[nonzero_bins, None]).sum(axis=0)


def agglomerate_by_intersection(histograms: NDArray[np.float32]) -> Agglomeration:
    """Agglomerate (n, bins) `histograms`, always merging the two clusters whose means intersect most."""
    image_count = len(histograms)
    means, sizes, cluster_ids = histograms.T.copy(), np.ones(image_count), np.arange(image_count)
    intersections = np.array([compute_intersections(histogram, means) for histogram in histograms])
    np.fill_diagonal(intersections, -1)
    merges = np.empty((image_count - 1, 2), np.int32)
    for step in range(image_count - 1):
        kept, absorbed = divmod(int(intersections.argmax()), image_count)
        merges[step], cluster_ids[kept] = sorted(cluster_ids[[kept, absorbed]]), image_count + step
        means[:, kept] = np.average(means[:, [kept, absorbed]], axis=1, weights=sizes[[kept, absorbed]])
        sizes[kept], sizes[absorbed] = sizes[kept] + sizes[absorbed], 0
        intersections[kept] = intersections[:, kept] = np.where(
            sizes, compute_intersections(means[:, kept], means), -1
        )
        intersections[absorbed] = intersections[:, absorbed] = intersections[kept, kept] = -1
    return Agglomeration(
        histograms, merges, bottleneck.compute_merge_losses(histograms, np.ones(image_count), merges)
    )


def _agglomerate_distributions(distributions: NDArray[np.float32]) -> Agglomeration:
    """Agglomerate (n, M) `distributions` by the information bottleneck."""
    return Agglomeration(
        distributions, *bottleneck.agglomerate_units(distributions, np.ones(len(distributions)))
    )


def _agglomerate_mixtures(mixtures: NDArray[np.float32]) -> Agglomeration:
    """Discretize (n, 21, 8) packed `mixtures`, and agglomerate them by the information bottleneck."""
    return _agglomerate_distributions(
        discretization.compute_point_distributions(
            discretization.sample_points(mixtures, POINT_COUNT), mixtures
        )
    )


CLUSTERING_METHODS: dict[str, Callable[[LabeledDataset], Agglomeration]] = {
    AIB_COLOR: lambda images: _agglomerate_mixtures(marginalize_position(images.mixtures)),
    AIB_COLOR_AND_POSITION: lambda images: _agglomerate_mixtures(images.mixtures),
    AIB_HISTOGRAMS: lambda images: _agglomerate_distributions(images.histograms),
    HISTOGRAM_INTERSECTION: lambda images: agglomerate_by_intersection(images.histograms),
}


def compute_mutual_information(first: NDArray[np.intp], second: NDArray[np.intp]) -> float:
    """Return the mutual information between the labelings `first` and `second`, in bits."""
    return max(
        _compute_entropy(first)
        + _compute_entropy(second)
        - _compute_entropy(first * (second.max() + 1) + second),
        0.0,
    )


def _compute_entropy(labels: NDArray[np.intp]) -> float:
    """Return the entropy of `labels`, in bits."""
    probabilities = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(probabilities @ np.log2(1 / probabilities))


def score_clustering(method: str, run: Agglomeration, images: LabeledDataset) -> Clustering:
    """Score `run`, the agglomeration of `images` by `method`, at every cluster count."""
    image_count = len(images.labels)
    clusters, label_bits, image_bits = np.arange(image_count), [], []
    for step in range(image_count):
        label_bits.append(compute_mutual_information(clusters, images.labels))
        image_bits.append(_compute_entropy(clusters))
        clusters[np.isin(clusters, run.merges[step : step + 1])] = image_count + step
    feature_bits = [0.0, *(run.losses[::-1].cumsum() / image_count).tolist()]
    relaxed_bits = None
    if method != HISTOGRAM_INTERSECTION:
        relaxed_labels = bottleneck.relax_labels(
            run.distributions, np.ones(image_count), run.assign_labels(len(images.classes))
        )
        relaxed_bits = compute_mutual_information(relaxed_labels, images.labels)
    natural_count = bottleneck.choose_cluster_count(run.losses)
    return Clustering(method, label_bits[::-1], feature_bits, image_bits[::-1], natural_count, relaxed_bits)


def score_index_clusters(images: LabeledDataset, index: Index) -> float:
    """Return the mutual information, in bits, of the labels of `images` and as many clusters of `index`."""
    cluster_by_key = {
        key: cluster.cluster for cluster in index.clusters(len(images.classes)) for key in cluster.keys
    }
    return compute_mutual_information(np.array([cluster_by_key[key] for key in images.keys]), images.labels)
