"""Scores which of several similar images a copy was made from.

A thumbnail is within the limits of equivalence.py for all of them, since those allow for its noise. That
noise is the same against each candidate, so it cancels when two are compared.
"""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.detail_image import DetailImage, estimate_blur_sigma
from imgindex.features.copies.equivalence import equalize_blur
from imgindex.features.copies.luma import ORIENTATIONS, orient_planes

# If two candidates differ by far less than the copy's noise, that noise alone could favor either. Synthetic
# copies fitted a wrong one better by up to 1% of it, which this margin limits to a score of 0.2.
NOISE_MARGIN = 0.05


def score_source_candidates(
    copy: DetailImage, source: DetailImage, others: list[DetailImage]
) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """Score each of `others` against `source` as the origin of `copy`.

    Returns the scores, from -1 (`copy` equals `source`) to 1 (it equals the other), and the indices of
    `others`, best fit first.
    """
    candidates = [source, *others]
    oriented_lumas = np.array(
        [orient_planes(copy.luma, orientation.T).ravel() for orientation in ORIENTATIONS]
    )
    lumas = np.array([detail_image.luma.ravel() for detail_image in candidates])
    best_orientations = (lumas @ (oriented_lumas - oriented_lumas.mean()).T).argmax(axis=1)
    sigma_x, sigma_y = estimate_blur_sigma(copy.width), estimate_blur_sigma(copy.height)
    errors = np.array(
        [
            _blur_to_vector(detail_image.apply_orientation(ORIENTATIONS[orientation]), sigma_x, sigma_y)
            for detail_image, orientation in zip(candidates, best_orientations, strict=True)
        ]
    ) - _blur_to_vector(copy, sigma_x, sigma_y)
    squared_errors, squared_separations = (
        np.square(errors).sum(axis=1),
        np.square(errors[1:] - errors[0]).sum(axis=1),
    )
    return (squared_errors[0] - squared_errors[1:]) / (
        squared_separations + NOISE_MARGIN * squared_errors[0] + 1
    ), squared_errors[1:].argsort()


def _blur_to_vector(detail_image: DetailImage, sigma_x: float, sigma_y: float) -> NDArray[np.float32]:
    """Return the flattened luma of `detail_image`, with a total blur of at least `sigma_x` and `sigma_y`."""
    return equalize_blur(
        detail_image,
        max(sigma_x, estimate_blur_sigma(detail_image.width)),
        max(sigma_y, estimate_blur_sigma(detail_image.height)),
    ).ravel()
