"""The query side of copy detection, and its comparison with stored fingerprints."""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies import alignment, edit_detection, equivalence
from imgindex.features.copies.descriptors import (
    FRAME_KEYPOINT,
    KEYPOINT_COLUMN,
    MAX_CODE_DISTANCE,
    MIN_KEYPOINT_LEVEL,
    ORIENTATION_MARGIN,
    compute_frame_descriptors,
    compute_keypoint_descriptors,
    match_frame_orientations,
)
from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.keypoints import MAX_LEVEL, KeypointSpec, build_scale_space, detect_keypoints
from imgindex.features.copies.luma import ORIENTATIONS, Plane, compute_cell_widths, unpack_luma
from imgindex.features.copies.matching import Proposals, QueryFeatures, match_descriptors
from imgindex.features.copies.records import LUMA_SIDE
from imgindex.features.copies.residual import FULL_MASK, compute_gradient, has_axis_aligned_edges, is_graphic

# A query uses more keypoints and scales than are stored, since a crop changes which are strongest.
QUERY_KEYPOINTS = KeypointSpec(MIN_KEYPOINT_LEVEL, float(MAX_LEVEL), 60, 0.75)
# A code tolerates a rotation of about 8 degrees, and is invariant to right angles.
PATCH_ANGLES = np.radians([15, 30, 45, 60, 75])
MAX_ROTATED_KEYPOINTS = 20
MIN_ROTATED_LEVEL = 3.0
MAX_ALIGNMENTS = 2
# The fraction of a stored image that a part of the query must show.
MIN_COVERAGE, MIN_DOCUMENT_COVERAGE = 0.3, 0.8

# The distance ranges of near-duplicates and of edits start at these values.
MIN_COPY_DISTANCE = 0.01
MIN_EDIT_DISTANCE = 0.25

_ALL_ORIENTATIONS = 1e9  # as an orientation margin
_NO_PLANES = np.empty((0, LUMA_SIDE, LUMA_SIDE), np.float32)
_CORNERS = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [2 / LUMA_SIDE] * 4]) * LUMA_SIDE / 2


class SearchLimits(NamedTuple):
    """Bounds on the comparisons in one call of `compute_copy_distances`. The defaults compare every image."""

    copy_count: float = math.inf  # only this many of the nearest copies are needed
    miss_count: float = math.inf  # stop after this many consecutive images that are not copies
    edit_test_count: float = math.inf  # or after this many of them that needed the slow edit test
    exempt_count: int = 0  # this many leading images are compared regardless of `miss_count`


NO_LIMITS = SearchLimits()


class CopyQuery:
    """The descriptors and the detail image of one query image."""

    def __init__(self, detail: np.ndarray, edits: bool, is_part: bool = False) -> None:
        """Build a query from a `detail` record of shape (1,).

        Without `edits` it matches only near-duplicates, which is faster. `is_part` marks a rectangle or a
        variant of the actual query, whose matches are all edits.
        """
        self.edits, self.is_part = edits, is_part
        self.detail = detail.tobytes()
        self.detail_image = DetailImage.from_record(detail.reshape(1)[0])
        self.cell_width = compute_cell_widths(detail).item()
        self.frame_descriptors = compute_frame_descriptors(self.detail_image, ORIENTATION_MARGIN)
        self.lookup_descriptors = self.frame_descriptors
        self.features = QueryFeatures(self.frame_descriptors, FRAME_KEYPOINT, _NO_PLANES, self.cell_width)
        if edits:
            self._add_keypoints()

    def _add_keypoints(self) -> None:
        """Detect the query's keypoints, and add their descriptors, upright and at `PATCH_ANGLES`."""
        scale_space = build_scale_space(self.detail_image.luma, self.cell_width, MAX_LEVEL)
        keypoints = detect_keypoints(scale_space, self.cell_width, QUERY_KEYPOINTS)
        if not self.is_part:
            strongest = keypoints[keypoints[:, 2] >= MIN_ROTATED_LEVEL][:MAX_ROTATED_KEYPOINTS]
            rotated = np.tile(strongest, (len(PATCH_ANGLES), 1))
            rotated[:, 3] = PATCH_ANGLES.repeat(len(strongest))
            keypoints = np.concatenate([keypoints, rotated])
        descriptors = compute_keypoint_descriptors(
            scale_space, keypoints, self.cell_width, ORIENTATION_MARGIN
        )
        descriptors[:, KEYPOINT_COLUMN] += 1
        self.lookup_descriptors = np.concatenate([self.frame_descriptors, descriptors])
        self.features = QueryFeatures(
            # An overlay can change the frame's canonical orientation.
            np.concatenate([compute_frame_descriptors(self.detail_image, _ALL_ORIENTATIONS), descriptors]),
            np.concatenate([FRAME_KEYPOINT, keypoints]),
            scale_space,
            self.cell_width,
        )


def compute_copy_distances(
    copy_query: CopyQuery, anchors: np.ndarray, details: np.ndarray, limits: SearchLimits = NO_LIMITS
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compare `copy_query` with n fingerprints, given as their `anchors` and `details` records.

    Returns the (n,) distances, which are infinite for a non-copy or an image that `limits` skips, and (n, 4):
    the left, top, right and bottom of each copy in the query, as fractions of its sides, not clipped.
    """
    distances, rectangles = np.full(len(anchors), np.inf), np.full((len(anchors), 4), [0.0, 0.0, 1.0, 1.0])
    descriptors, cell_widths = np.array(anchors["words"]).view(np.int64), compute_cell_widths(details)
    packed_lumas = details["luma"].copy()
    proposals = Proposals(
        np.zeros(descriptors.shape), np.zeros((*descriptors.shape, 2, 3)), np.zeros(len(anchors), np.int64)
    )
    match_descriptors(copy_query.features, descriptors, packed_lumas, cell_widths, proposals)
    scores = proposals.scores.max(axis=1)
    order = np.argsort(-scores, kind="stable")

    if not copy_query.is_part:
        indices = np.flatnonzero(proposals.frame_distances <= MAX_CODE_DISTANCE)
        for i, error, is_match in _iter_near_duplicate_errors(
            copy_query, descriptors[:, 0], details, indices, limits.copy_count
        ):
            if is_match:
                distances[i] = MIN_COPY_DISTANCE + (MIN_EDIT_DISTANCE - MIN_COPY_DISTANCE) * error
            if error < 1 or error == equivalence.DIFFERENT_CONTENT:
                scores[i] = 0

    copy_count, miss_count, edit_test_count = np.count_nonzero(distances < 1), 0, 0
    for i in order[scores[order] > 0].tolist() if copy_query.edits else []:
        if copy_count >= limits.copy_count or edit_test_count >= limits.edit_test_count:
            break
        if miss_count >= limits.miss_count and i >= limits.exempt_count:
            continue
        stored = alignment.StoredImage(
            unpack_luma(packed_lumas[i]), descriptors[i], proposals.scores[i], proposals.transforms[i]
        )
        miss_count += 1
        for transform in _iter_transforms(copy_query, stored):
            if copy_query.is_part and not _is_mostly_covered(stored.luma, transform):
                break
            edit_test_count += 1
            distance = _compare_as_edit(
                copy_query, DetailImage.from_record(details[i]), float(cell_widths[i]), transform
            )
            if distance < 1:
                distances[i] = MIN_EDIT_DISTANCE + (1 - MIN_EDIT_DISTANCE) * distance
                rectangles[i] = _compute_bounding_rectangle(transform)
                copy_count, miss_count, edit_test_count = copy_count + 1, 0, 0
                break
    return distances, rectangles


def _iter_near_duplicate_errors(
    copy_query: CopyQuery,
    frame_descriptors: NDArray[np.int64],
    details: np.ndarray,
    indices: NDArray[np.int64],
    copy_count: float,
) -> Iterator[tuple[int, float, bool]]:
    """Yield (index, error, whether it is a match) for the `indices` of `frame_descriptors` and `details`.

    Once there are `copy_count` matches, a comparison ends as soon as it cannot be among the nearest of them.
    """
    if len(indices) > copy_count:  # the nearest in brightness first, which tightens that bound early
        query_luma = np.frombuffer(copy_query.detail, details.dtype)["luma"]
        differences = np.subtract(details["luma"][indices, :, :, :2], query_luma[..., :2], dtype=np.int16)
        indices = indices[np.argsort(np.abs(differences.sum(axis=(1, 2, 3))), kind="stable")]
    errors: list[float] = []  # of the matches, ascending
    for i in indices.tolist():
        max_error = min(errors[int(copy_count) - 1] + 1e-9, 1.0) if len(errors) >= copy_count else 1.0
        error = _compare_as_near_duplicate(copy_query, details[i], int(frame_descriptors[i]), max_error)
        if error < max_error:
            bisect.insort(errors, error)
        yield i, error, error < max_error


def _compare_as_near_duplicate(
    copy_query: CopyQuery, detail: np.void, frame_descriptor: int, max_error: float
) -> float:
    """Return the near-duplicate error of the stored `detail` against `copy_query`; below 1 is a match.

    A result of `max_error` or more is only a lower bound. Tries every orientation that matches the stored
    `frame_descriptor`, since a symmetric layout matches in several and only one may be right in detail.
    """
    if detail.tobytes() == copy_query.detail:
        return 0.0
    detail_image, largest_error = DetailImage.from_record(detail), 0.0
    for orientation in match_frame_orientations(copy_query.frame_descriptors, frame_descriptor):
        error = equivalence.compute_near_duplicate_error(
            copy_query.detail_image,
            detail_image.apply_orientation(ORIENTATIONS[orientation] @ ORIENTATIONS[frame_descriptor & 7].T),
            max_error,
        )
        if error < max_error:
            return error
        largest_error = max(largest_error, error)
    return largest_error


def _iter_transforms(copy_query: CopyQuery, stored: alignment.StoredImage) -> Iterator[NDArray[np.float64]]:
    """Yield up to `MAX_ALIGNMENTS` distinct (3, 3) transforms that align `stored` with `copy_query`.

    A symmetric image may align in the wrong orientation, and a border may bias an alignment.
    """
    previous_corners: list[NDArray[np.float64]] = []
    for _ in range(MAX_ALIGNMENTS):
        transform = np.empty((3, 3))
        if not alignment.estimate_transform(copy_query.features, stored, transform):
            return
        corners = _map_corners(transform)
        if all(np.abs(corners - other).max() > 1 for other in previous_corners):
            previous_corners.append(corners)
            yield transform


def _map_corners(transform: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (2, 4) positions to which the (3, 3) `transform` maps the corners of a frame."""
    corners = transform @ _CORNERS
    return corners[:2] / np.maximum(corners[2], 1e-6)


def _is_mostly_covered(luma: Plane, transform: NDArray[np.float64]) -> bool:
    """Return whether a part of the query shows enough of the stored `luma`, which `transform` maps to it.

    Otherwise the images merely share an element, as two slides may share a photo or two pages a paragraph.
    """
    left, top, right, bottom = _compute_bounding_rectangle(np.linalg.inv(transform)).clip(0, 1)
    gradient = compute_gradient(luma)
    is_document = is_graphic(gradient, FULL_MASK) and has_axis_aligned_edges(gradient)
    return bool((right - left) * (bottom - top) > (MIN_DOCUMENT_COVERAGE if is_document else MIN_COVERAGE))


def _compute_bounding_rectangle(transform: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (left, top, right, bottom) of a frame under `transform`, as fractions of a frame."""
    corners = _map_corners(transform) / LUMA_SIDE + 0.5
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)])


def _compare_as_edit(
    copy_query: CopyQuery, detail_image: DetailImage, cell_width: float, transform: NDArray[np.float64]
) -> float:
    """Return the edit distance (below 1) between `copy_query` and the stored `detail_image`, or infinity.

    Either may be the edit. `cell_width` is the stored image's, and `transform` maps it to the query.
    """
    distance = edit_detection.compute_edit_distance(
        copy_query.detail_image, detail_image, np.linalg.inv(transform), copy_query.cell_width
    )
    if distance < 1:
        return distance
    return edit_detection.compute_edit_distance(detail_image, copy_query.detail_image, transform, cell_width)
