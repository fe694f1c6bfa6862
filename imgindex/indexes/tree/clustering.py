"""Deciding which child of a node each image belongs to."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.tree.constants import ROW_MASK
from imgindex.native.kernels import kernel
from imgindex.native.memory import compute_l1_distance

KMEANS_ITERATIONS = 8  # more gave no better recall
SAMPLES_PER_CLUSTER = 256
ASSIGNMENT_BATCH_SIZE = 8192


@kernel
def _find_nearest_centroids(vectors: NDArray[np.uint8], centroids: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return `L1 distance << 32 | index` of the nearest of (k, W) `centroids` to each of (n, W) `vectors`."""
    width = vectors.shape[1]
    vectors_address, centroids_address = np.int64(vectors.ctypes.data), np.int64(centroids.ctypes.data)
    packed_results = np.empty(len(vectors), np.int64)
    for i in range(len(vectors)):
        nearest = 1 << 62
        for j in range(len(centroids)):
            candidate = (
                compute_l1_distance(vectors_address + i * width, centroids_address + j * width, width) << 32
                | j
            )
            nearest = candidate if candidate < nearest else nearest
        packed_results[i] = nearest
    return packed_results


def assign_to_centroids(
    vectors: NDArray[np.uint8], centroids: NDArray[np.uint8]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the index of the nearest of (k, W) `centroids` to each of (n, W) `vectors`, and its L1
    distance.
    """
    packed_results = _find_nearest_centroids(vectors, centroids)
    return packed_results & ROW_MASK, packed_results >> 32


@kernel
def accumulate_sums(sums: NDArray[np.uint32], labels: NDArray[np.int64], vectors: NDArray[np.uint8]) -> None:
    """Add each of (n, W) `vectors` to the row of (k, W) `sums` that `labels` gives it, in place."""
    for i in range(len(vectors)):
        total, vector = sums[labels[i]], vectors[i]
        for j in range(len(vector)):
            total[j] += vector[j]


def cluster_by_tolerance(
    vectors: NDArray[np.uint8], counts: NDArray[np.uint32], sums: NDArray[np.uint32], tolerance: float
) -> NDArray[np.int64]:
    """Return a cluster label for each of (n, W) `vectors`, by Bhatia's rule.

    Each vector in turn joins the nearest cluster within a mean absolute difference of `tolerance`, or starts
    a new one. `counts` (k,) and `sums` (k, W) describe the existing clusters. New labels start at k.
    """
    cluster_count = len(counts)
    sizes = np.concatenate([counts, np.zeros(len(vectors))])
    totals = np.concatenate([sums, np.zeros(vectors.shape)])
    labels = np.empty(len(vectors), np.int64)
    for i, vector in enumerate(vectors):
        distances = np.abs(totals[:cluster_count] / sizes[:cluster_count, None] - vector).mean(axis=1)
        label = labels[i] = (
            distances.argmin() if cluster_count and distances.min() <= tolerance else cluster_count
        )
        cluster_count = max(cluster_count, int(label) + 1)
        sizes[label] += 1
        totals[label] += vector
    return labels


def cluster_by_kmeans(
    rows: NDArray[np.uint32],
    read_vectors: Callable[[NDArray[np.uint32]], NDArray[np.uint8]],
    cluster_count: int,
) -> NDArray[np.int64]:
    """Return consecutive labels that split `rows` into 2 to `cluster_count` by seeded k-means.

    `read_vectors` returns the (n, W) vectors of n rows. They are read in batches, which bounds the memory.
    """
    order = np.random.default_rng(len(rows)).permutation(len(rows))
    sample = read_vectors(rows[order[: cluster_count * SAMPLES_PER_CLUSTER]])
    centroids = sample[:cluster_count]
    for _ in range(KMEANS_ITERATIONS):
        labels, _ = assign_to_centroids(sample, centroids)
        sums = np.zeros(centroids.shape, np.uint32)
        accumulate_sums(sums, labels, sample)
        sizes = np.bincount(labels, minlength=len(centroids))[:, None]
        centroids = np.where(sizes, sums / np.maximum(sizes, 1) + 0.5, centroids).astype(np.uint8)
    batches = np.split(rows, range(ASSIGNMENT_BATCH_SIZE, len(rows), ASSIGNMENT_BATCH_SIZE))
    labels = np.concatenate([assign_to_centroids(read_vectors(batch), centroids)[0] for batch in batches])
    sizes = np.bincount(labels)
    if sizes.max() == len(rows):  # indistinguishable vectors must still be split
        return np.arange(len(rows)) * cluster_count // len(rows)
    return (np.cumsum(sizes > 0) - 1)[labels]


def compute_mean_deviation(vectors: NDArray[np.uint8]) -> float:
    """Return the mean L1 distance of (n, W) `vectors` from their centroid."""
    return float(np.abs(vectors - vectors.mean(axis=0, dtype=np.float32)).sum() / len(vectors))


def find_most_central(vectors: NDArray[np.uint8]) -> int:
    """Return the index of the one of (n, W) `vectors` that is nearest to their centroid."""
    total = np.zeros((1, vectors.shape[1]), np.uint32)
    accumulate_sums(total, np.zeros(len(vectors), np.int64), vectors)
    return int(assign_to_centroids((total // len(vectors)).astype(np.uint8), vectors)[0][0])
