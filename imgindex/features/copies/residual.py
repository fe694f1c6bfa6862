"""Measures the residual between two aligned planes, and where it exceeds noise.

Limits here and in the modules that use this one were set between the edits and the hard negatives of
tools/image_edits.py, on half of the COREL photos.
"""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.luma import Plane, PlaneStack, blur_plane
from imgindex.features.copies.records import LUMA_SIDE

Mask = NDArray[np.bool_]

EDGE_WEIGHT = 0.1  # of a straight edge's squared contrast, to cover the quantization beside it
CONTRAST_FLOOR = 8.0  # the contrast that compression can alter in a large image, in gray levels per sample
MAX_FLAT_GRADIENT = 0.3  # gray levels per sample
MIN_GRAPHIC_FLAT_FRACTION = 0.1
MAX_DIAGONAL_RATIO = 0.4  # edges in every direction give 0.64, and edges along the axes 0
ICON_SIDE = 32  # pixels
RIDGE_PENALTY = 20.0  # keeps a near-zero term, as in a flat image, from being fitted to noise

FULL_MASK = np.ones((LUMA_SIDE, LUMA_SIDE), bool)


def compute_gradient(plane: Plane) -> PlaneStack:
    """Return (2, 64, 64): the central differences of `plane` in x and y, one-sided at the edges."""
    result = np.empty((2, LUMA_SIDE, LUMA_SIDE), np.float32)
    for derivative, lines in ((result[0].T, plane.T), (result[1], plane)):
        derivative[1:-1] = (lines[2:] - lines[:-2]) * 0.5
        derivative[:: LUMA_SIDE - 1] = lines[1 :: LUMA_SIDE - 2] - lines[:: LUMA_SIDE - 2]
    return result


def select_quantile(values: NDArray[np.float32], fraction: float) -> float:
    """Return the `fraction` quantile of `values`, without the interpolation that dominates NumPy's cost."""
    rank = int(fraction * (values.size - 1))
    return float(np.partition(values, rank, axis=None)[rank])


def compute_rms(values: NDArray[np.float32]) -> float:
    """Return the root mean square of `values`."""
    return (float(np.vdot(values, values)) / values.size) ** 0.5


def fit_least_squares(terms: PlaneStack, target: Plane, weights: Plane) -> tuple[NDArray[np.float32], Plane]:
    """Fit the (n, 64, 64) `terms` to `target` by ridge regression with per-sample `weights`.

    Returns the n coefficients and the residual plane.
    """
    design_matrix = terms.reshape(len(terms), -1)
    weighted = design_matrix * weights.ravel()
    system = weighted @ design_matrix.T + RIDGE_PENALTY * np.eye(len(terms))
    coefficients = np.linalg.solve(system, weighted @ target.ravel()).astype(np.float32)
    return coefficients, target - (coefficients @ design_matrix).reshape(LUMA_SIDE, LUMA_SIDE)


def compute_local_contrast(gradient: PlaneStack, window_sigma: float, original_side: float) -> Plane:
    """Return the local contrast that residuals are divided by, from `gradient` averaged over `window_sigma`.

    Its floor rises as `original_side`, in pixels, falls. A straight edge has little weight, or the lines of a
    page would hide a change of its words.
    """
    energy_x, energy_y = (blur_plane(square, window_sigma, window_sigma) for square in gradient * gradient)
    contrast = np.sqrt(
        2 * np.minimum(energy_x, energy_y) + EDGE_WEIGHT * blur_plane(energy_x + energy_y, 1.5, 1.5)
    )
    return contrast + CONTRAST_FLOOR * (1 + LUMA_SIDE / original_side)


def compute_local_residual(
    residual: Plane, local_contrast: Plane, overlap_mask: Mask, window_sigma: float
) -> tuple[Plane, float]:
    """Return the RMS of `residual` over `window_sigma` divided by `local_contrast`, and its noise.

    The noise is that of `compute_noise` within `overlap_mask`.
    """
    local_residual = np.sqrt(blur_plane(residual * residual, window_sigma, window_sigma))
    local_residual /= local_contrast
    return local_residual, compute_noise(local_residual, local_contrast, overlap_mask)


def compute_noise(local_residual: Plane, local_contrast: Plane, mask: Mask) -> float:
    """Return the median of `local_residual` over the 40% of `mask` with the highest `local_contrast`."""
    return select_quantile(
        local_residual[mask & (local_contrast >= select_quantile(local_contrast[mask], 0.6))], 0.5
    )


def find_flat_regions(gradient: PlaneStack) -> Mask:
    """Return a mask of the samples whose (2, 64, 64) `gradient` is near zero."""
    return np.abs(gradient[0]) + np.abs(gradient[1]) < MAX_FLAT_GRADIENT


def is_graphic(gradient: PlaneStack, mask: Mask) -> bool:
    """Return whether `gradient` is flat in part of `mask`, as in pages, screenshots and drawings.

    In such images, faint marks are significant.
    """
    return bool(
        np.count_nonzero(find_flat_regions(gradient) & mask)
        > MIN_GRAPHIC_FLAT_FRACTION * np.count_nonzero(mask)
    )


def is_icon_pair(a: DetailImage, b: DetailImage) -> bool:
    """Return whether the smaller of `a` and `b` is an icon rather than a thumbnail of the other.

    In an icon every pixel is significant.
    """
    smaller, larger = sorted((a, b), key=lambda detail_image: detail_image.equivalent_side)
    return smaller.equivalent_side < ICON_SIDE and (
        larger.equivalent_side < ICON_SIDE or is_graphic(compute_gradient(larger.luma), FULL_MASK)
    )


def has_axis_aligned_edges(gradient: PlaneStack) -> bool:
    """Return whether the edges in `gradient` are mostly horizontal or vertical, as in text and windows."""
    magnitude_x, magnitude_y = np.abs(gradient)
    return bool(2 * np.vdot(magnitude_x, magnitude_y) < MAX_DIAGONAL_RATIO * np.vdot(gradient, gradient))
