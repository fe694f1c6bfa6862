"""Scale-invariant keypoints: positions in the luma that are detected again after a crop."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.luma import INTRINSIC_BLUR_SIGMA, LUMA_CENTER, Plane, blur_plane
from imgindex.features.copies.records import LUMA_SIDE
from imgindex.native.kernels import kernel, subroutine

MAX_LEVEL = 9  # the coarsest level at which a query detects keypoints
BASE_SIGMA = 0.8
LEVELS_PER_OCTAVE = 3
SIGMAS = BASE_SIGMA * 2 ** (np.arange(MAX_LEVEL + 2) / LEVELS_PER_OCTAVE)
_ADDED_SIGMAS = np.sqrt(np.diff(SIGMAS**2, prepend=INTRINSIC_BLUR_SIGMA**2)).tolist()

# The next two were swept for recall of half-area crops and bordered crops.
PATCH_RADIUS_SIGMAS = 4.5  # half a patch's side, in multiples of its keypoint's sigma
SUPPRESSION_RADIUS = 4.0  # the distance at which a selected keypoint halves another's strength
MIN_RESPONSE = 0.02  # the response to a spot with about half a gray level of contrast
MAX_CANDIDATES = 512


class KeypointSpec(NamedTuple):
    """Which keypoints to detect."""

    min_level: float
    max_level: float
    max_count: int
    min_radius_in_frame: float  # the fraction of the patch radius that must lie in the frame


def build_scale_space(luma: Plane, cell_width: float, max_level: float) -> NDArray[np.float32]:
    """Return (n, 64, 64): `luma` under increasing Gaussian blur, to one level past `max_level`.

    `cell_width` makes the blur isotropic in the original's proportions.
    """
    scale_space = np.empty((round(max_level) + 2, LUMA_SIDE, LUMA_SIDE), np.float32)
    for level, sigma in enumerate(_ADDED_SIGMAS[: len(scale_space)]):
        scale_space[level] = luma = blur_plane(luma, sigma / cell_width, sigma * cell_width)
    return scale_space


@subroutine
def find_scale_level(sigma: float) -> int:
    """Return the level of a query's scale space whose blur is nearest to `sigma` samples."""
    return min(max(int(LEVELS_PER_OCTAVE * math.log2(sigma / BASE_SIGMA) + 0.5), 0), MAX_LEVEL)


@kernel
def detect_keypoints(
    scale_space: NDArray[np.float32], cell_width: float, spec: KeypointSpec
) -> NDArray[np.float64]:
    """Return the strong, well-separated keypoints in `scale_space` that `spec` allows, as (x, y, level, 0).

    They are maxima of the Hessian determinant, which ignores straight edges such as a border's. `cell_width`
    is the image's. The last column is the angle of the patch.
    """
    min_level, max_level, max_count, min_radius_in_frame = spec
    response = np.zeros((len(scale_space), LUMA_SIDE, LUMA_SIDE), np.float32)
    first_level, last_level = int(min_level + 0.5), int(max_level + 0.5)
    for level in range(first_level - 1, last_level + 2):
        plane, scale = scale_space[level], np.float32(SIGMAS[level] ** 4)
        for y in range(LUMA_SIDE - 2):
            for x in range(LUMA_SIDE - 2):
                doubled_center = plane[y + 1, x + 1] + plane[y + 1, x + 1]
                xx = plane[y + 1, x] + plane[y + 1, x + 2] - doubled_center
                yy = plane[y, x + 1] + plane[y + 2, x + 1] - doubled_center
                xy = plane[y, x] + plane[y + 2, x + 2] - plane[y, x + 2] - plane[y + 2, x]
                response[level, y + 1, x + 1] = scale * abs(xx * yy - xy * xy * np.float32(1 / 16))

    candidates, strengths, candidate_count = np.empty((MAX_CANDIDATES, 3)), np.empty(MAX_CANDIDATES), 0
    neighbor_maxima = np.empty(LUMA_SIDE, np.float32)
    for level in range(last_level, first_level - 1, -1):
        below, current, above = response[level - 1], response[level], response[level + 1]
        radius = min_radius_in_frame * PATCH_RADIUS_SIGMAS * SIGMAS[level]
        for y in range(LUMA_SIDE - 2):
            if abs(y + 1 - LUMA_CENTER) + radius * cell_width > LUMA_SIDE / 2:
                continue
            for x in range(LUMA_SIDE - 2):
                upper = max(
                    current[y, x],
                    current[y, x + 1],
                    current[y, x + 2],
                    current[y + 1, x],
                    below[y + 1, x + 1],
                )
                lower = max(
                    current[y + 2, x], current[y + 2, x + 1], current[y + 2, x + 2], current[y + 1, x + 2]
                )
                neighbor_maxima[x] = max(upper, lower, above[y + 1, x + 1], np.float32(MIN_RESPONSE))
            for x in range(LUMA_SIDE - 2):
                peak = current[y + 1, x + 1]
                if (
                    peak < neighbor_maxima[x]
                    or candidate_count == MAX_CANDIDATES
                    or abs(x + 1 - LUMA_CENTER) + radius / cell_width > LUMA_SIDE / 2
                ):
                    continue
                for axis, (start, before, after) in enumerate(
                    (
                        (x + 1 - LUMA_CENTER, current[y + 1, x], current[y + 1, x + 2]),
                        (y + 1 - LUMA_CENTER, current[y, x + 1], current[y + 2, x + 1]),
                        (level + 0.0, below[y + 1, x + 1], above[y + 1, x + 1]),
                    )
                ):
                    candidates[candidate_count, axis] = start + (after - before) / (
                        4 * peak - 2 * (before + after) + 1e-6
                    )
                if min_level <= candidates[candidate_count, 2] <= max_level:
                    strengths[candidate_count] = math.sqrt(peak)
                    candidate_count += 1

    # Each selection suppresses its neighbors, so that no caption or single subject gets every keypoint.
    selected = np.zeros((min(max_count, candidate_count), 4))
    for rank in range(len(selected)):
        best = 0
        for i in range(candidate_count):
            if strengths[i] > strengths[best]:
                best = i
        for axis in range(3):
            selected[rank, axis] = candidates[best, axis]
        for i in range(candidate_count):
            squared_distance = ((candidates[i, 0] - candidates[best, 0]) * cell_width) ** 2 + (
                (candidates[i, 1] - candidates[best, 1]) / cell_width
            ) ** 2
            strengths[i] *= (squared_distance + 0.1) / (
                squared_distance + SUPPRESSION_RADIUS * SUPPRESSION_RADIUS
            )
        strengths[best] = -1
    return selected
