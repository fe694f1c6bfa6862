"""The features that the dendrogram preserves information about: color, position and texture.

An observation of an image is either a pixel's color and position, as in the paper, or whether one of its
texture bytes is high or low for this collection. The observation's type does not depend on the image, so a
merge's loss is the weighted sum of its loss under the paper's model and its loss of texture.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.features.appearance import REGION_BYTES
from imgindex.indexes.dendrogram import discretization
from imgindex.native.simd import as_float32

# A pixel carries several times the information of a texture byte, so this about balances the two. On COREL's
# photos in ten clusters it raises the information shared with the labels from 1.8 bits to 2.4.
TEXTURE_WEIGHT = 5 / 6
_TEXTURE_GAIN = 2  # a byte one deviation above the median counts as 98% high
_DEVIATION_OFFSET = 4  # added to each deviation, so that a byte that hardly varies has no effect


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """The values that an observation can take, fitted to a sample of the collection."""

    table: NDArray[np.float32]  # flat: the table of points, each texture byte's median, and its deviation


def fit_feature_space(
    mixtures: NDArray[np.float32], appearances: NDArray[np.uint8], seed: int = 0
) -> FeatureSpace:
    """Fit a feature space to (n, 21, 8) `mixtures` and (n, 128) `appearances`, using `seed`."""
    textures = appearances[:, REGION_BYTES:]
    point_table = discretization.sample_points(mixtures, seed=seed).table.ravel()
    return FeatureSpace(
        as_float32(
            np.concatenate(
                [point_table, np.median(textures, axis=0), textures.std(axis=0) + _DEVIATION_OFFSET]
            )
        )
    )


def compute_feature_distributions(
    space: FeatureSpace, mixtures: NDArray[np.float32], appearances: NDArray[np.uint8]
) -> NDArray[np.float32]:
    """Return the (n, 384) p(y|x) over `space` for (n, 21, 8) `mixtures` and (n, 128) `appearances`."""
    point_table, (medians, deviations) = (
        space.table[: 6 * discretization.POINT_COUNT],
        space.table[6 * discretization.POINT_COUNT :].reshape(2, -1),
    )
    colors = discretization.compute_point_distributions(
        discretization.SamplePoints(point_table.reshape(6, -1)), mixtures
    )
    texture_scores = np.tanh((appearances[:, REGION_BYTES:] - medians) * (_TEXTURE_GAIN / deviations))
    half_weights = deviations * (
        TEXTURE_WEIGHT / 2 / deviations.sum()
    )  # proportional to each byte's deviation
    return np.hstack(
        [
            (1 - TEXTURE_WEIGHT) * colors,
            half_weights * (1 + texture_scores),
            half_weights * (1 - texture_scores),
        ]
    )
