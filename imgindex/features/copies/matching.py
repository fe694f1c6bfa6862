"""Proposes transforms from stored images to a query, by matching their descriptors."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.descriptors import (
    DESCRIPTOR_COLUMN,
    KEYPOINT_COLUMN,
    TOP_75_COLUMN,
    compute_code_distance,
    compute_patch_radius,
    read_query_descriptor,
    unpack_geometry,
)
from imgindex.features.copies.keypoints import find_scale_level
from imgindex.features.copies.luma import ORIENTATIONS, PlaneStack, sample_bilinear
from imgindex.features.copies.records import BLOCKS_PER_SIDE, DESCRIPTOR_COUNT, LUMA_BLOCK_SIDE, LUMA_SIDE
from imgindex.native.kernels import count_bits, inline_subroutine, kernel, subroutine

# A match scores the amount by which its code distance is under these. Unrelated codes are about 55 apart.
KEYPOINT_SCORE_BASE = 26
FRAME_SCORE_BASE = 44  # a frame has few codes to match by chance
MAX_ZOOM = 2.5  # a crop to a quarter of the area is 2
MIN_SEPARATION = 4  # samples; patches nearer than this overlap too much to confirm each other
MIN_DESCRIPTOR_SCORE = 14
MIN_SCORE = 19
# A proposal that scores less must also predict the surroundings of its patch, at a quarter of the resolution.
MIN_TRUSTED_SCORE = 40
CONTEXT_RADIUS = 24  # samples
NEUTRAL_CONTEXT_CORRELATION, CONTEXT_WEIGHT = 0.85, 60
CONTEXT_SIGMA = 1.6  # about the blur of an average over one block of luma

_INDEX_BITS = 16
_NO_MATCH = 1 << 30


class QueryFeatures(NamedTuple):
    """What the kernels need of a query."""

    descriptors: NDArray[np.int64]  # (n, 6) query descriptors, starting with those of the frame
    keypoints: NDArray[np.float64]  # (m, 4), starting with the frame
    scale_space: PlaneStack  # may be empty if there is only the frame
    cell_width: float


class Proposals(NamedTuple):
    """For each of the 24 descriptors of n stored images, the transform that its best match implies."""

    scores: NDArray[np.float64]  # (n, 24): of the match and those that agree with it; 0 if rejected
    transforms: NDArray[np.float64]  # (n, 24, 2, 3): affine, from stored to query positions
    frame_distances: NDArray[np.int64]  # (n,): the code distance of the frame descriptor


@inline_subroutine
def _find_nearest_code(
    codes: NDArray[np.uint32], masks: NDArray[np.uint32], start: int, code: np.uint32
) -> int:
    """Return `distance << _INDEX_BITS | index` for the nearest of `codes[start:]` to `code`, within `masks`.

    Counting only the confident bits among the leading 32 vectorizes, and nearly always selects the same code.
    """
    best = np.uint32(_NO_MATCH)
    for i in range(np.uint32(start), np.uint32(len(codes))):
        distance = count_bits(np.uint32((codes[i] ^ code) & masks[i]))
        best = min(best, np.uint32(distance << np.uint32(_INDEX_BITS) | np.uint32(i)))
    return int(best)


@subroutine
def _propose_transform(
    keypoint: NDArray[np.float64],
    orientation: int,
    cell_width: float,
    descriptor: int,
    stored_cell_width: float,
    transform: NDArray[np.float64],
) -> bool:
    """Set the (2, 3) `transform` to map the patch of the stored `descriptor` onto that of a query `keypoint`.

    `orientation` and `cell_width` are the query's, and `stored_cell_width` is the stored image's. Returns
    whether the zoom is within `MAX_ZOOM`.
    """
    x0, y0, stored_radius, stored_orientation = unpack_geometry(descriptor)
    zoom = compute_patch_radius(keypoint[2]) / stored_radius if stored_radius else 1.0
    if not stored_radius:  # frames are stretched onto each other
        cell_width = stored_cell_width = 1.0
    cosine, sine = zoom * math.cos(keypoint[3]), zoom * math.sin(keypoint[3])
    for j in range(2):
        x = y = 0.0
        for k in range(2):
            length = ORIENTATIONS[stored_orientation, j, k] * (
                1 / stored_cell_width if j else stored_cell_width
            )
            x += ORIENTATIONS[orientation, 0, k] * length
            y += ORIENTATIONS[orientation, 1, k] * length
        transform[0, j] = (cosine * x - sine * y) / cell_width
        transform[1, j] = (sine * x + cosine * y) * cell_width
    for i in range(2):
        transform[i, 2] = keypoint[i] - transform[i, 0] * x0 - transform[i, 1] * y0
    return 1 / MAX_ZOOM < zoom < MAX_ZOOM


@subroutine
def _do_transforms_agree(
    first: NDArray[np.float64], second: NDArray[np.float64], x: float, y: float, separation: float
) -> bool:
    """Return whether the (2, 3) transforms `first` and `second` agree around the stored position (`x`, `y`).

    `second` was measured there, and `first` at a distance of `separation` samples.
    """
    position_error = linear_error = linear_size = 0.0
    for i in range(2):
        error_x, error_y = first[i, 0] - second[i, 0], first[i, 1] - second[i, 1]
        position_error += abs(error_x * x + error_y * y + first[i, 2] - second[i, 2])
        linear_error += abs(error_x) + abs(error_y)
        linear_size += abs(first[i, 0]) + abs(first[i, 1])
    return linear_error < 0.6 * linear_size and position_error < (1 + 0.13 * separation) * linear_size


@subroutine
def _correlate_context(
    packed_luma: NDArray[np.uint8],
    scale_space: PlaneStack,
    transform: NDArray[np.float64],
    x0: float,
    y0: float,
) -> float:
    """Return the correlation of a stored `packed_luma` around (`x0`, `y0`) with the query's `scale_space`.

    The (2, 3) `transform` maps the first to the second. Each block of luma is one sample, its midrange.
    """
    zoom = math.sqrt(abs(transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]))
    plane = scale_space[find_scale_level(CONTEXT_SIGMA * zoom)]
    count = sum_a = sum_b = sum_aa = sum_bb = sum_ab = 0.0
    for row in range(BLOCKS_PER_SIDE):
        for column in range(BLOCKS_PER_SIDE):
            x, y = (
                LUMA_BLOCK_SIDE * (column + 0.5) - LUMA_SIDE / 2,
                LUMA_BLOCK_SIDE * (row + 0.5) - LUMA_SIDE / 2,
            )
            if (x - x0) ** 2 + (y - y0) ** 2 > CONTEXT_RADIUS**2:
                continue
            query_x = transform[0, 0] * x + transform[0, 1] * y + transform[0, 2]
            query_y = transform[1, 0] * x + transform[1, 1] * y + transform[1, 2]
            if max(abs(query_x), abs(query_y)) < LUMA_SIDE / 2:
                a = float(packed_luma[row, column, 0]) + packed_luma[row, column, 1]
                b = sample_bilinear(plane, query_x, query_y)[0]
                count, sum_a, sum_b = count + 1, sum_a + a, sum_b + b
                sum_aa, sum_bb, sum_ab = sum_aa + a * a, sum_bb + b * b, sum_ab + a * b
    variances = (count * sum_aa - sum_a**2) * (count * sum_bb - sum_b**2)
    return (count * sum_ab - sum_a * sum_b) / math.sqrt(max(variances, 1.0))


@kernel
def match_descriptors(
    query: QueryFeatures,
    descriptors: NDArray[np.int64],
    packed_lumas: NDArray[np.uint8],
    stored_cell_widths: NDArray[np.float64],
    proposals: Proposals,
) -> None:
    """Fill the zeroed `proposals` for `query` and n stored images.

    They are given as (n, 24) `descriptors`, (n, 16, 16, 10) `packed_lumas` and (n,) `stored_cell_widths`.
    """
    query_descriptors, keypoints, scale_space, cell_width = query
    own_scores, positions = np.empty(DESCRIPTOR_COUNT), np.empty((DESCRIPTOR_COUNT, 2))
    codes, masks = np.empty(len(query_descriptors), np.uint32), np.empty(len(query_descriptors), np.uint32)
    frame_count = 0
    for i in range(len(codes)):
        codes[i], masks[i] = (
            query_descriptors[i, DESCRIPTOR_COLUMN] >> 32,
            query_descriptors[i, TOP_75_COLUMN] >> 32,
        )
        frame_count += query_descriptors[i, KEYPOINT_COLUMN] == 0
    for image in range(len(descriptors)):
        transforms = proposals.transforms[image]
        for index in range(DESCRIPTOR_COUNT):
            descriptor, best = descriptors[image, index], _NO_MATCH
            if index == 0:
                for i in range(frame_count):
                    distance = compute_code_distance(read_query_descriptor(query_descriptors, i), descriptor)
                    best = min(best, distance << _INDEX_BITS | i)
            elif descriptor:
                best = _find_nearest_code(codes, masks, frame_count, np.uint32(descriptor >> 32))
            best_index = best & (1 << _INDEX_BITS) - 1
            best_distance = compute_code_distance(
                read_query_descriptor(query_descriptors, best_index), descriptor
            )
            score_base = KEYPOINT_SCORE_BASE if index else FRAME_SCORE_BASE
            if index == 0:
                proposals.frame_distances[image] = best_distance
            own_scores[index] = 0
            if (
                best != _NO_MATCH
                and best_distance < score_base
                and _propose_transform(
                    keypoints[query_descriptors[best_index, KEYPOINT_COLUMN]],
                    query_descriptors[best_index, DESCRIPTOR_COLUMN] & 7,
                    cell_width,
                    descriptor,
                    stored_cell_widths[image],
                    transforms[index],
                )
            ):
                own_scores[index] = score_base - best_distance
                positions[index, 0], positions[index, 1], _, _ = unpack_geometry(descriptor)
        for index in range(DESCRIPTOR_COUNT):
            score = own_scores[index]
            for other in range(1, DESCRIPTOR_COUNT if score else 0):
                if own_scores[other]:
                    x, y = positions[other, 0], positions[other, 1]
                    separation = abs(x - positions[index, 0]) + abs(y - positions[index, 1])
                    if (separation > MIN_SEPARATION or index == 0) and _do_transforms_agree(
                        transforms[index], transforms[other], x, y, separation
                    ):
                        score += own_scores[other]
            if MIN_DESCRIPTOR_SCORE <= score < MIN_TRUSTED_SCORE and len(scale_space):
                x, y = positions[index, 0], positions[index, 1]
                correlation = _correlate_context(packed_lumas[image], scale_space, transforms[index], x, y)
                score += CONTEXT_WEIGHT * (correlation - NEUTRAL_CONTEXT_CORRELATION)
            proposals.scores[image, index] = score if score >= MIN_SCORE else 0
