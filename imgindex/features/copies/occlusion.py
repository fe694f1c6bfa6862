"""Distinguishes an overlay of any shape, such as a sticker or large text, from a subject that moved."""

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.luma import Plane, blur_plane
from imgindex.features.copies.records import LUMA_SIDE
from imgindex.features.copies.residual import Mask, compute_gradient, select_quantile
from imgindex.native.kernels import kernel

MIN_CHANGE = 8.0  # gray levels
MIN_AREA_FRACTION = 0.012  # a smaller change has too few samples to show whether it moved
# The fraction of the outline that is an edge of the edit. It is about 0.5 if a subject moved or deformed.
MIN_OUTLINE_FRACTION = 0.58
MIN_COLORED_OUTLINE_FRACTION = 0.45
MIN_OVERLAY_COLOR = 6.0  # in Cb or Cr
# The limit on `_measure_motion`, as (base, increment per unit of outline fraction over 0.6). Nine in ten
# stickers are under 0.04, and nine in ten moved subjects over 0.08.
MOTION_LIMIT = (0.04, 0.1)
MAX_MOTION_SAMPLES = 256


def is_occlusion(changed_mask: Mask, edited: Plane, original: Plane, overlay_color: float) -> bool:
    """Return whether `edited` differs from `original` by an overlay, within `changed_mask`.

    `overlay_color` is the Cb or Cr that the change adds. An overlay's outline is an edge of `edited` only. A
    subject that moved has an outline in both images, and its texture is in both, at an offset.
    """
    change = np.abs(edited - original) * changed_mask
    is_changed = change > max(MIN_CHANGE, 0.2 * select_quantile(change[changed_mask], 0.9))
    if is_changed.mean() < MIN_AREA_FRACTION:
        return False
    edited_gradient, original_gradient = compute_gradient(edited), compute_gradient(original)
    is_outline = changed_mask & (np.abs(blur_plane(is_changed.astype(np.float32), 1.2, 1.2) - 0.5) < 0.35)
    edited_edges, original_edges = edited_gradient[:, is_outline], original_gradient[:, is_outline]
    edge_changes = np.hypot(*(edited_edges - original_edges))
    ownership = edge_changes[np.hypot(*edited_edges) > np.hypot(*original_edges)].sum() / (
        edge_changes.sum() + 1e-6
    )
    if ownership < (
        MIN_COLORED_OUTLINE_FRACTION if overlay_color > MIN_OVERLAY_COLOR else MIN_OUTLINE_FRACTION
    ):
        return False
    motion = _measure_motion(
        np.argwhere(is_changed).copy(),
        change[is_changed],
        np.column_stack([edited[is_changed], *edited_gradient[:, is_changed]]),
        np.column_stack([original[is_changed], *original_gradient[:, is_changed]]),
    )
    return bool(motion < MOTION_LIMIT[0] + MOTION_LIMIT[1] * max(ownership - 0.6, 0))


@kernel
def _measure_motion(
    positions: NDArray[np.int64],
    changes: NDArray[np.float32],
    edited: NDArray[np.float32],
    original: NDArray[np.float32],
) -> float:
    """Return the largest fraction of the (n,) absolute `changes` that one translation explains.

    `edited` and `original` are the (n, 3) luma and gradient at the (n, 2) `positions`. Each pair of positions
    at which they match votes for its offset.
    """
    votes, total_change, max_vote = np.zeros((LUMA_SIDE, LUMA_SIDE), np.float32), 1e-6, 0.0
    for i in range(0, len(changes), 1 + len(changes) // MAX_MOTION_SAMPLES):
        total_change += changes[i]
        for j in range(len(changes)):
            error, tolerance = (edited[i, 0] - original[j, 0]) ** 2, 60.0
            for k in range(1, 3):
                error += 4 * (edited[i, k] - original[j, k]) ** 2
                tolerance += edited[i, k] ** 2 + original[j, k] ** 2
            if error < tolerance and i != j:
                offset = (
                    (positions[i, 0] - positions[j, 0]) % LUMA_SIDE,
                    (positions[i, 1] - positions[j, 1]) % LUMA_SIDE,
                )
                votes[offset] += min(changes[i], changes[j]) * (1 - error / tolerance)
                max_vote = max(max_vote, votes[offset])
    return max_vote / total_change
