"""Large sets of vectors derived from a few thousand real embeddings, with their local structure."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Vectors = NDArray[np.float32]

NEIGHBOR_COUNT = 16
NOISE_TERM_COUNT = 8  # residuals of neighbors, and as many of arbitrary sources
SOURCE_WEIGHT = 0.7  # the fraction of its source's residual that a derived vector keeps
BATCH_SIZE = 20_000


def normalize_vectors(vectors: NDArray[np.floating]) -> Vectors:
    """Return (n, width) `vectors` scaled to unit length."""
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def derive_vectors(sources: Vectors, vector_count: int) -> Vectors:
    """Return `vector_count` unit vectors that are distributed like the unit vectors `sources`.

    A source's residual is its offset from the mean of its nearest neighbors. A derived vector is that mean,
    part of that residual, and a random mix of other residuals that restores the variance. So the derived
    vectors fill each neighborhood along its real directions, and are not near-duplicates of their source.
    """
    rng = np.random.default_rng(0)
    neighbors = np.argsort(-(sources @ sources.T))[:, 1 : NEIGHBOR_COUNT + 1]
    residuals = sources - sources[neighbors].mean(axis=1)
    centers = sources - (1 - SOURCE_WEIGHT) * residuals
    vectors = np.empty((vector_count, sources.shape[1]), np.float32)
    for batch in np.split(vectors, range(BATCH_SIZE, vector_count, BATCH_SIZE)):
        source_indices = rng.integers(len(sources), size=len(batch))
        shape = (len(batch), NOISE_TERM_COUNT)
        near_terms = neighbors[source_indices[:, None], rng.integers(NEIGHBOR_COUNT, size=shape)]
        terms = np.hstack([near_terms, rng.integers(len(sources), size=shape)])
        weights = normalize_vectors(rng.normal(size=terms.shape)) * (1 - SOURCE_WEIGHT**2) ** 0.5
        mix = sparse.csr_array(
            (weights.ravel(), terms.ravel(), np.arange(len(batch) + 1) * terms.shape[1]),
            (len(batch), len(sources)),
        )
        batch[:] = normalize_vectors(centers[source_indices] + mix @ residuals)
    return vectors
