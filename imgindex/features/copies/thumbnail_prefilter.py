"""Shortlists an image's possible near-duplicates without comparing each pair in full.

A prefilter thumbnail is an image's size, its mean color and the mean of each block of its luma.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies import descriptor_table
from imgindex.features.copies.descriptors import (
    DESCRIPTOR_COLUMN,
    ORIENTATION_MARGIN,
    compute_frame_descriptors,
)
from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.equivalence import MAX_COLOR_CAST, compute_aspect_ratio_error
from imgindex.features.copies.luma import ORIENTATIONS, orient_planes, unpack_luma
from imgindex.features.copies.records import BLOCKS_PER_SIDE, LUMA_BLOCK_SIDE, LUMA_SIDE
from imgindex.native.kernels import kernel

BLOCK_COUNT = BLOCKS_PER_SIDE * BLOCKS_PER_SIDE
SHORT_SIDE, LONG_SIDE, MEAN_CB, MEAN_CR, ORIENTATION = range(5)

# The largest RMS difference of two thumbnails, in the form of equivalence.py's limits. Photos and graphics
# that were still near-duplicates at 12 to 256 pixels, down to JPEG quality 15, reached 0.72 of it.
MAX_RMS_DIFFERENCE = (8.0, 20.0)

# Encoding alters a whole image, whereas different content is local. So a candidate's local error ratio is its
# largest block difference, divided by the first value plus the number of differing blocks, or at most by the
# second value. On the hard negatives of tools/image_edits.py this ranks true copies far better than squared
# differences do.
ERROR_DIVISOR_RANGE = (32, 128)
MAX_TYPICAL_ERROR_RATIO = 0.06  # 8 gray levels in an image that differs everywhere
# Used when there are many candidates, and at most half this number have a typical error ratio.
REDUCED_SHORTLIST_SIZE = 8

# Per orientation, the source index of each block; and per pair of orientations, the one that inverts the
# first and then applies the second.
_SOURCE_BLOCKS = np.array(
    [
        orient_planes(np.arange(BLOCK_COUNT).reshape(BLOCKS_PER_SIDE, BLOCKS_PER_SIDE), orientation).ravel()
        for orientation in ORIENTATIONS
    ]
)
_RELATIVE_ORIENTATIONS = np.array(
    [[ORIENTATIONS.tolist().index((to @ start.T).tolist()) for to in ORIENTATIONS] for start in ORIENTATIONS]
)

_ROW_BITS = 32
_ERROR_RATIO_SCALE = 1 << 16


class ThumbnailPrefilter:
    """In-memory prefilter thumbnails of a set of rows, with a lookup table of their frame descriptors."""

    def __init__(self, row_count: int, batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
        """Load `batches` of (rows, "anchors" records, "detail" records). All rows are below `row_count`."""
        self._block_means, self._attributes = (
            np.empty((row_count, BLOCK_COUNT), np.uint8),
            np.empty((row_count, 5), np.float32),
        )
        frame_descriptors = np.zeros((row_count, 1), np.uint64)
        for rows, anchors, details in batches:
            frame_descriptors[rows] = anchors["words"][:, :1]
            self._block_means[rows] = _compute_block_means(details["luma"].copy())
            color = details["chroma"].mean(axis=(2, 3), dtype=np.float32)
            # Sorted, since a nearly symmetric image may match only in an incorrect orientation.
            sides = np.sort([details["width"], details["height"]], axis=0).T
            self._attributes[rows] = np.column_stack([sides, color, frame_descriptors[rows] & 7])
        # The stored tables hold 24 times as many codes, in many files, so they are far slower to search.
        self._tables = [
            np.frombuffer(
                descriptor_table.build_table(
                    frame_descriptors[first_row : first_row + descriptor_table.MAX_TABLE_ROWS], first_row
                ),
                np.uint8,
            )
            for first_row in range(0, row_count, descriptor_table.MAX_TABLE_ROWS)
        ]

    def find_candidates(
        self, row: int, detail: np.ndarray, is_available: NDArray[np.bool_]
    ) -> tuple[NDArray[np.int64], int]:
        """Return the possible near-duplicates of `row`, likeliest first, and the initial shortlist size.

        `detail` is the row's (1,) record, and `is_available` masks the eligible rows. A symmetric image
        appears once per matching orientation.
        """
        query_descriptors = compute_frame_descriptors(DetailImage.from_record(detail[0]), ORIENTATION_MARGIN)
        packed_candidates = _score_candidates(
            row,
            query_descriptors,
            descriptor_table.find_code_matches(query_descriptors, self._tables),
            is_available,
            self._block_means,
            self._attributes,
        )
        if len(packed_candidates) == 0:
            return packed_candidates, 0
        packed_candidates.sort()
        is_match_unlikely = (
            len(packed_candidates) > descriptor_table.SHORTLIST_SIZE
            and packed_candidates[REDUCED_SHORTLIST_SIZE // 2] >> _ROW_BITS
            > MAX_TYPICAL_ERROR_RATIO * _ERROR_RATIO_SCALE
        )
        return packed_candidates & (
            1 << _ROW_BITS
        ) - 1, REDUCED_SHORTLIST_SIZE if is_match_unlikely else descriptor_table.SHORTLIST_SIZE

    def select_nearest_rows(self, row: int, rows: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """Return the `count` of `rows` whose block means are nearest to `row`'s, in any orientation."""
        if len(rows) <= count:
            return rows
        block_means = self._block_means[row].astype(np.float32)
        other_means = (
            self._block_means[rows] - block_means.mean()
        )  # centered, or float32 loses the differences
        oriented_means = (block_means - block_means.mean())[_SOURCE_BLOCKS]
        squared_distances = np.square(other_means).sum(axis=1) - 2 * (other_means @ oriented_means.T).max(
            axis=1
        )
        return rows[squared_distances.argpartition(count)[:count]]


@kernel
def _compute_block_means(lumas: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return (n, BLOCK_COUNT): the rounded mean of each block of the n packed `lumas`."""
    block_means = np.empty((len(lumas), BLOCK_COUNT), np.uint8)
    for image in range(len(lumas)):
        plane = unpack_luma(lumas[image])
        for y in range(BLOCKS_PER_SIDE):
            for x in range(BLOCKS_PER_SIDE):
                total = np.float32(0)
                for i in range(LUMA_BLOCK_SIDE * LUMA_BLOCK_SIDE):
                    total += plane[
                        LUMA_BLOCK_SIDE * y + i // LUMA_BLOCK_SIDE, LUMA_BLOCK_SIDE * x + i % LUMA_BLOCK_SIDE
                    ]
                block_means[image, BLOCKS_PER_SIDE * y + x] = (
                    total / (LUMA_BLOCK_SIDE * LUMA_BLOCK_SIDE) + 0.5
                )
    return block_means


@kernel
def _score_candidates(
    row: int,
    query_descriptors: NDArray[np.int64],
    hits: NDArray[np.int64],
    is_available: NDArray[np.bool_],
    block_means: NDArray[np.uint8],
    attributes: NDArray[np.float32],
) -> NDArray[np.int64]:
    """Return `scaled local error ratio << 32 | candidate row` for the `hits` whose thumbnails match `row`'s.

    `hits` is from `find_code_matches` for `query_descriptors`. `is_available`, `block_means` and `attributes`
    are indexed by row.
    """
    packed_candidates, candidate_count = np.empty(len(hits), np.int64), 0
    oriented_means, cached_orientation_bits = np.empty((len(ORIENTATIONS), BLOCK_COUNT), np.uint8), 0
    short_side, long_side = np.float64(attributes[row, SHORT_SIDE]), np.float64(attributes[row, LONG_SIDE])
    for hit in range(len(hits)):
        other_row = hits[hit, 0]
        if not is_available[other_row]:
            continue
        other_short_side, other_long_side = (
            np.float64(attributes[other_row, SHORT_SIDE]),
            np.float64(attributes[other_row, LONG_SIDE]),
        )
        inverse_scale = LUMA_SIDE / math.sqrt(min(short_side * long_side, other_short_side * other_long_side))
        color_cast = max(
            abs(attributes[row, MEAN_CB] - attributes[other_row, MEAN_CB]),
            abs(attributes[row, MEAN_CR] - attributes[other_row, MEAN_CR]),
        )
        has_other_aspect_ratio = (
            compute_aspect_ratio_error(short_side, long_side, other_short_side, other_long_side) > 1
        )
        if has_other_aspect_ratio or color_cast > MAX_COLOR_CAST[0] + MAX_COLOR_CAST[1] * inverse_scale:
            continue
        orientation = _RELATIVE_ORIENTATIONS[
            query_descriptors[hits[hit, 1], DESCRIPTOR_COLUMN] & 7, int(attributes[other_row, ORIENTATION])
        ]
        if not cached_orientation_bits >> orientation & 1:
            cached_orientation_bits |= 1 << orientation
            for block in range(BLOCK_COUNT):
                oriented_means[orientation, block] = block_means[row, _SOURCE_BLOCKS[orientation, block]]
        # narrow types, so that the loop vectorizes
        squared_error, differing_count, max_difference = np.int32(0), np.int32(0), np.uint8(0)
        for block in range(BLOCK_COUNT):
            first, second = oriented_means[orientation, block], block_means[other_row, block]
            difference = np.uint8(max(first, second) - min(first, second))
            squared_error = np.int32(squared_error + difference * difference)
            differing_count = np.int32(differing_count + (difference > 0))
            max_difference = max(max_difference, difference)
        if (
            squared_error
            <= BLOCK_COUNT * (MAX_RMS_DIFFERENCE[0] + MAX_RMS_DIFFERENCE[1] * inverse_scale) ** 2
        ):
            local_error_ratio = (max_difference + color_cast) / min(
                ERROR_DIVISOR_RANGE[0] + differing_count, ERROR_DIVISOR_RANGE[1]
            )
            packed_candidates[candidate_count] = (
                int(local_error_ratio * _ERROR_RATIO_SCALE) << _ROW_BITS | other_row
            )
            candidate_count += 1
    return packed_candidates[:candidate_count]
