"""An image as a mixture of Gaussians over color and position (Goldberger's section 2).

With z = (1, L, a, b, x, y), a Gaussian's log density is linear in the 21 distinct products of z with itself.
So both steps of EM, and the expected log density of one Gaussian under another, are dot products of 21 terms.
Parameters, coefficients and products all use one order: the upper triangle of a 6x6 matrix, row by row.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.features.color import CHROMA_OFFSET, LIGHTNESS_SCALE
from imgindex.native.kernels import kernel, subroutine
from imgindex.native.simd import (
    broadcast,
    exp2,
    load_lanes,
    log2,
    maximum,
    reduce_max,
    reduce_sum,
    store_lanes,
)

_SIDE = 32
TERM_COUNT = 21
MIN_COMPONENTS, MAX_COMPONENTS = 3, 8  # components, as in the paper

TERM_ROW, TERM_COLUMN = (np.ascontiguousarray(indices) for indices in np.triu_indices(6))
TERM_INDEX = np.zeros((6, 6), np.intp)  # the term index of each entry of the symmetric matrix
TERM_INDEX[TERM_ROW, TERM_COLUMN] = TERM_INDEX[TERM_COLUMN, TERM_ROW] = range(TERM_COUNT)


def make_variance_terms(*deviations: float) -> NDArray[np.float32]:
    """Return (21,) terms that widen a Gaussian by the standard `deviations` in L, a, b, x and y."""
    return np.diag([0, *np.square(deviations)])[TERM_ROW, TERM_COLUMN].astype(np.float32)


# Added to every covariance, so that flat regions have a density. Without it KL is dominated by small shifts
# of uniform backgrounds. Wider floors ranked COREL's photos slightly better, but blur the regions' shapes.
COVARIANCE_FLOOR = make_variance_terms(3.5, 3, 3, 0.06, 0.06)

_PIXEL_COUNT = _SIDE * _SIDE
_SAMPLE_COUNT = _PIXEL_COUNT // 4  # the subsample used while splitting components
_STEPS_PER_SPLIT, _STEPS_ON_ALL_PIXELS, _STEPS_PER_DROP = 4, 6, 3  # of EM
# In choosing a split, the image's width counts as 30 Lab units.
_SPLIT_SCALE = make_variance_terms(1, 1, 1, 30, 30)
_LOG2_E = float(np.log2(np.e))
_LOG2_NORMALIZER = float(2.5 * np.log2(2 * np.pi))
_COMPONENT_BITS = float(TERM_COUNT / 2 * np.log2(_PIXEL_COUNT))  # MDL penalty per component


@dataclass(frozen=True, eq=False)
class Mixture:
    """Three to eight Gaussians over L*, a*, b*, and x and y from 0 to 1, with y downward."""

    # (21, 8), one column per component: its weight, 5 means, and its covariance's upper triangle row by row.
    # Unused columns are all 0.
    packed: NDArray[np.float32]

    @property
    def weights(self) -> NDArray[np.float32]:
        """The (k,) component weights, which sum to 1."""
        return self._components[:, 0]

    @property
    def means(self) -> NDArray[np.float32]:
        """The (k, 5) component means."""
        return self._components[:, 1:6]

    @property
    def covariances(self) -> NDArray[np.float32]:
        """The (k, 5, 5) component covariance matrices."""
        return self._components[:, TERM_INDEX[1:, 1:]]

    @property
    def _components(self) -> NDArray[np.float32]:
        """The (k, 21) parameters of the components with nonzero weight."""
        return self.packed.T[self.packed[0] > 0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mixture) and np.array_equal(self.packed, other.packed)


def fit_mixture(lab: NDArray[np.uint8]) -> Mixture:
    """Fit a mixture to the (32, 32, 3) image `lab` by EM, choosing the component count by MDL."""
    return Mixture(_fit_packed_mixture(lab.reshape(_PIXEL_COUNT, 3).copy()))


@subroutine
def _compute_unused_mask(packed: NDArray[np.float32]) -> Any:
    """Return lanes that are 1 for the components of `packed` with weight 0, and 0 for the others."""
    return maximum(1 - load_lanes(packed, 0) * 1e30, 0)


@subroutine
def fill_log_density(packed: NDArray[np.float32], coefficients: NDArray[np.float32]) -> None:
    """Fill (21, 8) `coefficients`, whose dot product with z's products is log2(weight * density).

    `packed` is the (21, 8) mixture. Applying the sweep operator to the covariance's pivots in [[0, mean],
    [mean, covariance]] gives the quadratic form.
    """
    store_lanes(coefficients, 0, broadcast(0))
    for term in range(1, TERM_COUNT):
        store_lanes(coefficients, term, load_lanes(packed, term))
    determinant = broadcast(1)
    for axis in range(1, 6):
        pivot = maximum(load_lanes(coefficients, TERM_INDEX[axis, axis]), 1e-6)  # 0 in an unused column
        determinant = determinant * pivot
        inverse = 1 / pivot
        for term in range(TERM_COUNT):
            if TERM_ROW[term] != axis and TERM_COLUMN[term] != axis:
                outer = load_lanes(coefficients, TERM_INDEX[TERM_ROW[term], axis]) * load_lanes(
                    coefficients, TERM_INDEX[TERM_COLUMN[term], axis]
                )
                store_lanes(coefficients, term, load_lanes(coefficients, term) - outer * inverse)
        for other in range(6):
            store_lanes(
                coefficients,
                TERM_INDEX[other, axis],
                load_lanes(coefficients, TERM_INDEX[other, axis]) * inverse,
            )
        store_lanes(coefficients, TERM_INDEX[axis, axis], 0 - inverse)
    for term in range(TERM_COUNT):
        store_lanes(
            coefficients,
            term,
            load_lanes(coefficients, term) * (_LOG2_E / (1 + (TERM_ROW[term] == TERM_COLUMN[term]))),
        )
    constant = (
        log2(load_lanes(packed, 0))
        - 0.5 * log2(determinant)
        - _LOG2_NORMALIZER
        - 1e30 * _compute_unused_mask(packed)
    )
    store_lanes(coefficients, 0, load_lanes(coefficients, 0) + constant)


@subroutine
def _run_em(packed: NDArray[np.float32], products: NDArray[np.float32], step_count: np.int64) -> float:
    """Update the mixture `packed` in place by `step_count` EM steps on the (pixels, 21) `products`.

    Returns the pixels' log2 likelihood before the last step.
    """
    pixel_count = len(products)
    coefficients = np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32)
    sums = np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32)
    posteriors = np.empty((pixel_count, MAX_COMPONENTS), np.float32)
    densities = np.empty(pixel_count, np.float32)
    likelihood = 0.0
    for _ in range(step_count):
        fill_log_density(packed, coefficients)
        likelihood = 0.0
        # Short loops let the processor overlap one pixel's chain of operations with the next one's.
        for pixel in range(pixel_count):
            score = load_lanes(coefficients, 0)
            for term in range(1, TERM_COUNT):
                score += load_lanes(coefficients, term) * products[pixel, term]
            store_lanes(posteriors, pixel, score)
        for pixel in range(pixel_count):
            max_score = reduce_max(load_lanes(posteriors, pixel))
            likelihood += max_score
            store_lanes(posteriors, pixel, exp2(load_lanes(posteriors, pixel) - max_score))
        for pixel in range(pixel_count):
            densities[pixel] = reduce_sum(load_lanes(posteriors, pixel))
            store_lanes(posteriors, pixel, load_lanes(posteriors, pixel) / densities[pixel])
        for group in range(pixel_count // MAX_COMPONENTS):
            likelihood += reduce_sum(log2(load_lanes(densities, group)))
        for term in range(0, TERM_COUNT, 7):  # seven sums at a time stay in registers
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = broadcast(0)
            for pixel in range(pixel_count):
                posterior = load_lanes(posteriors, pixel)
                s0 += posterior * products[pixel, term]
                s1 += posterior * products[pixel, term + 1]
                s2 += posterior * products[pixel, term + 2]
                s3 += posterior * products[pixel, term + 3]
                s4 += posterior * products[pixel, term + 4]
                s5 += posterior * products[pixel, term + 5]
                s6 += posterior * products[pixel, term + 6]
            for offset, value in enumerate((s0, s1, s2, s3, s4, s5, s6)):
                store_lanes(sums, term + offset, value)
        used_mask = 1 - _compute_unused_mask(packed)
        store_lanes(packed, 0, load_lanes(sums, 0) * used_mask / pixel_count)
        for term in range(1, TERM_COUNT):
            moment = load_lanes(sums, term) / load_lanes(sums, 0)
            if term >= 6:
                moment = (
                    moment
                    - load_lanes(packed, TERM_ROW[term]) * load_lanes(packed, TERM_COLUMN[term])
                    + COVARIANCE_FLOOR[term]
                )
            store_lanes(packed, term, moment * used_mask)
    return likelihood


@subroutine
def _compute_pixel_products(lab: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the (1024, 21) products of z for the (1024, 3) pixels `lab`.

    They are reordered so that each quarter is a uniform lattice over the whole image.
    """
    products = np.empty((_PIXEL_COUNT, TERM_COUNT), np.float32)
    for pixel in range(_PIXEL_COUNT):
        quarter, y = pixel // _SAMPLE_COUNT, pixel // 8 % _SIDE
        x = pixel % 8 * 4 + (2 * y + y // 2 + quarter) % 4
        products[pixel, 0] = 1
        products[pixel, 1] = lab[y * _SIDE + x, 0] / LIGHTNESS_SCALE
        products[pixel, 2] = float(lab[y * _SIDE + x, 1]) - CHROMA_OFFSET
        products[pixel, 3] = float(lab[y * _SIDE + x, 2]) - CHROMA_OFFSET
        products[pixel, 4] = (x + 0.5) / _SIDE
        products[pixel, 5] = (y + 0.5) / _SIDE
        for term in range(6, TERM_COUNT):
            products[pixel, term] = products[pixel, TERM_ROW[term]] * products[pixel, TERM_COLUMN[term]]
    return products


@subroutine
def _split_component(packed: NDArray[np.float32], new_index: int) -> None:
    """Split the component of `packed` with the most scatter along its widest axis, in place.

    One half goes to column `new_index`, the first unused one.
    """
    max_scatter, old_index, axis = 0.0, 0, 0
    for component in range(new_index):
        for i in range(1, 6):
            scatter = (
                packed[0, component] * packed[TERM_INDEX[i, i], component] * _SPLIT_SCALE[TERM_INDEX[i, i]]
            )
            if scatter > max_scatter:
                max_scatter, old_index, axis = scatter, component, i
    # The mean of a half-normal distribution is 0.8 standard deviations.
    shift_scale = 0.8 / np.sqrt(packed[TERM_INDEX[axis, axis], old_index])
    shift = np.empty(6, np.float32)
    packed[0, old_index] = packed[0, new_index] = packed[0, old_index] / 2
    for i in range(1, 6):
        shift[i] = shift_scale * packed[TERM_INDEX[i, axis], old_index]
        packed[i, new_index] = packed[i, old_index] + shift[i]
        packed[i, old_index] -= shift[i]
    for term in range(6, TERM_COUNT):
        packed[term, old_index] -= shift[TERM_ROW[term]] * shift[TERM_COLUMN[term]]
        packed[term, new_index] = packed[term, old_index]


@kernel
def _fit_packed_mixture(lab: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the packed (21, 8) mixture for the (1024, 3) pixels `lab`.

    Splits up to eight components, then drops the lightest while that reduces the description length.
    """
    products = _compute_pixel_products(lab)
    packed, trial = (
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
        np.empty((TERM_COUNT, MAX_COMPONENTS), np.float32),
    )
    for term in range(TERM_COUNT):
        store_lanes(packed, term, broadcast(0))
        packed[term, 0] = COVARIANCE_FLOOR[term]
    packed[0, 0] = 1
    # As plain constants, the step counts would each compile `_run_em` again.
    _run_em(packed, products[:_SAMPLE_COUNT], np.int64(1))
    for new_index in range(1, MAX_COMPONENTS):
        _split_component(packed, new_index)
        _run_em(packed, products[:_SAMPLE_COUNT], np.int64(_STEPS_PER_SPLIT))
    likelihood = _run_em(packed, products, np.int64(_STEPS_ON_ALL_PIXELS))

    for last_index in range(MAX_COMPONENTS - 1, MIN_COMPONENTS - 1, -1):
        lightest = 0
        for component in range(last_index + 1):
            if packed[0, component] < packed[0, lightest]:
                lightest = component
        for term in range(TERM_COUNT):
            store_lanes(trial, term, load_lanes(packed, term))
            trial[term, lightest] = trial[term, last_index]
            trial[term, last_index] = 0
        trial_likelihood = _run_em(trial, products, np.int64(_STEPS_PER_DROP))
        if trial_likelihood + _COMPONENT_BITS < likelihood:
            break
        packed, trial, likelihood = trial, packed, trial_likelihood
    return packed
