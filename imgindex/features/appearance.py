"""The appearance vector: 128 bytes whose L1 distance ranks images by visual similarity."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.features.mixture import Mixture
from imgindex.features.mixture_vector import compute_region_features
from imgindex.features.texture import compute_texture_features
from imgindex.imaging.decode import DecodedImage


@dataclass(frozen=True)
class _FeatureGroup:
    """Consecutive features that are quantized to bytes with the same parameters."""

    count: int
    weight: float  # distance for a difference of 1
    min_value: float = 0  # the value stored as 0
    byte_count: int = 1  # a feature too important for one byte's range is stored several times


# Weights fitted so that symmetric KL's ten nearest rank early, for 400 of 50,000 Tiny ImageNet photos.
_REGION_GROUPS = (
    _FeatureGroup(9, 0.35, -100),  # lightness at nine positions
    _FeatureGroup(18, 10, -12),  # a and b at those positions
    _FeatureGroup(4, 56),  # fractions of four grays
    _FeatureGroup(16, 32),  # fractions of muted colors, dark and light
    _FeatureGroup(8, 53),  # fractions of vivid colors
    _FeatureGroup(1, 11),  # overall variance of lightness
    _FeatureGroup(2, 6.7),  # and of a and b
    _FeatureGroup(3, 4.9),  # variances within the components
    _FeatureGroup(3, 15, -8),  # correlations of L, a and b
)
# Weights fitted so that neighbors share a class, on 1,000 COREL and 4,000 Tiny ImageNet photos, with the
# regions held at three tenths of a typical distance.
_TEXTURE_GROUPS = (
    _FeatureGroup(6, 105),  # histogram of detail strength
    _FeatureGroup(4, 123, -1),  # vertical minus horizontal edges, in four rows
    _FeatureGroup(1, 3900, 0.05, byte_count=4),  # fraction of oblique detail
    _FeatureGroup(1, 840, byte_count=2),  # fraction of the diagonal band
    _FeatureGroup(1, 35),  # sparseness of detail
    _FeatureGroup(1, 147),  # blocks of vertical edges
    _FeatureGroup(1, 50),  # of horizontal edges
    _FeatureGroup(1, 840, byte_count=2),  # of diagonal edges
    _FeatureGroup(2, 400, 0.05),  # continuity along edges
    _FeatureGroup(2, 340, -0.25),  # and across them
    _FeatureGroup(1, 210, -1, byte_count=2),  # correlation of details: lightness with red-green
    _FeatureGroup(1, 140, -1, byte_count=2),  # red-green with yellow-blue
    _FeatureGroup(1, 20, -1),  # yellow-blue with lightness
    _FeatureGroup(2, 78, -3),  # strength of chroma detail
    _FeatureGroup(8, 100),  # hues of the textured areas
    _FeatureGroup(5, 175),  # their lightness
    _FeatureGroup(8, 13),  # their positions
    _FeatureGroup(8, 0.7, -100),  # lightness layout
    _FeatureGroup(1, 34, -3.7),  # center minus surround: lightness
    _FeatureGroup(2, 56, -2.2),  # a and b
)

REGION_BYTES = sum(group.count for group in _REGION_GROUPS)

_GROUP_BY_FEATURE = [group for group in (*_REGION_GROUPS, *_TEXTURE_GROUPS) for _ in range(group.count)]
_FEATURE_BY_BYTE = np.repeat(range(len(_GROUP_BY_FEATURE)), [group.byte_count for group in _GROUP_BY_FEATURE])
_SCALES = np.array([group.weight / group.byte_count for group in _GROUP_BY_FEATURE])[_FEATURE_BY_BYTE]
_OFFSETS = 0.5 - _SCALES * np.array([group.min_value for group in _GROUP_BY_FEATURE])[_FEATURE_BY_BYTE]


def compute_appearance(image: DecodedImage, lab: NDArray[np.uint8], mixture: Mixture) -> NDArray[np.uint8]:
    """Return the (128,) appearance vector of a 128x128 `image`, given its 32x32 `lab` and its `mixture`.

    The first `REGION_BYTES` depend only on `mixture`, and their distance approximates symmetric KL.
    """
    features = np.concatenate([compute_region_features(mixture), compute_texture_features(image.pixels, lab)])
    return (features[_FEATURE_BY_BYTE] * _SCALES + _OFFSETS).clip(0, 255).astype(np.uint8)
