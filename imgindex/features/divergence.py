"""The symmetric Kullback-Leibler divergence between mixtures, by Hershey and Olsen's variational formula."""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.mixture import MAX_COMPONENTS, TERM_COLUMN, TERM_COUNT, TERM_ROW, fill_log_density
from imgindex.native.kernels import kernel, subroutine
from imgindex.native.simd import (
    as_float32,
    broadcast,
    exp2,
    load_lanes,
    log2,
    maximum,
    reduce_sum,
    store_lanes,
)

_NATS_PER_BIT = float(np.log(2))


def compute_symmetric_kl(query: NDArray[np.float32], stored: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return (n,) D(f||g) + D(g||f) in nats, from the packed (21, 8) `query` to (n, 21, 8) `stored`.

    The result is exactly 0 between equal mixtures, and exact between single Gaussians.
    """
    return _compute_divergences(
        as_float32(query).reshape(TERM_COUNT, MAX_COMPONENTS),
        as_float32(stored).reshape(-1, TERM_COUNT, MAX_COMPONENTS),
    )


@subroutine
def _fill_expected_products(packed: NDArray[np.float32], products: NDArray[np.float32]) -> None:
    """Fill (21, 8) `products` with the expected products of z under each component of `packed`.

    The first product is always 1, so its row holds the weights instead.
    """
    for term in range(6):
        store_lanes(products, term, load_lanes(packed, term))
    for term in range(6, TERM_COUNT):
        store_lanes(
            products,
            term,
            load_lanes(packed, term)
            + load_lanes(packed, TERM_ROW[term]) * load_lanes(packed, TERM_COLUMN[term]),
        )


@subroutine
def _compute_likelihood_bound(
    products: NDArray[np.float32], coefficients: NDArray[np.float32], scores: NDArray[np.float32]
) -> float:
    """Return the variational lower bound on E_f[log2 g], from f's `products` and g's `coefficients`.

    `scores` is an (8, 8) scratch buffer.
    """
    max_score = broadcast(-np.inf)
    for component in range(MAX_COMPONENTS):
        score = broadcast(coefficients[0, component])
        for term in range(1, TERM_COUNT):
            score += load_lanes(products, term) * coefficients[term, component]
        store_lanes(scores, component, score)
        max_score = maximum(max_score, score)
    density = broadcast(0)
    for component in range(MAX_COMPONENTS):
        density += exp2(load_lanes(scores, component) - max_score)
    return reduce_sum(load_lanes(products, 0) * (max_score + log2(density)))


@kernel
def _compute_divergences(query: NDArray[np.float32], stored: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the (n,) symmetric KL divergences in nats from (21, 8) `query` to (n, 21, 8) `stored`."""
    f_products, f_coefficients = (
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
    )
    g_products, g_coefficients = (
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
    )
    scores = np.empty((MAX_COMPONENTS, MAX_COMPONENTS), np.float32)
    _fill_expected_products(query, f_products)
    fill_log_density(query, f_coefficients)
    f_self_likelihood = _compute_likelihood_bound(f_products, f_coefficients, scores)
    result = np.empty(len(stored), np.float64)
    for i in range(len(stored)):
        _fill_expected_products(stored[i], g_products)
        fill_log_density(stored[i], g_coefficients)
        # In double precision these sums of four floats are exact, in whatever order the compiler adds them.
        bits = np.float64(f_self_likelihood) - _compute_likelihood_bound(f_products, g_coefficients, scores)
        bits += np.float64(
            _compute_likelihood_bound(g_products, g_coefficients, scores)
        ) - _compute_likelihood_bound(g_products, f_coefficients, scores)
        # Unlike the true divergence, the formula can be negative between very close mixtures.
        result[i] = bits * _NATS_PER_BIT if bits > 0 else 0.0
    return result
