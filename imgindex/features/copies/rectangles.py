"""Proposes the rectangles of a query that may each hold a separate image, as in a screenshot or a collage.

A rectangle is (left, top, right, bottom), in pixels of the query stretched to 128x128.
"""

import numpy as np
from numpy.typing import NDArray

from imgindex.native.kernels import kernel

MIN_SIDE = 12
MAX_AREA_FRACTION = 0.62  # the whole query's keypoints match a larger part
MAX_ASPECT_RATIO = 4.5
MAX_RECTANGLES = 16
MAX_INTERSECTION_OVER_UNION = 0.72

# A step is the difference between a pixel's two neighbors along one axis, summed over R, G and B.
MIN_STEP = 12
MIN_STEP_RATIO = 1.2  # of an edge to the steps two pixels away
MAX_LINES = 14  # per axis
# The fraction of each side that is an edge. About 0.25 of a line through a photo is, by chance.
MIN_SIDE_SUPPORT = 0.55
MIN_SCORE = 0.62  # that fraction over the whole outline, less its margin of error
MIN_TEXTURED_FRACTION = 0.25


def propose_rectangles(pixels: NDArray[np.uint8], aspect_ratio: float) -> list[list[int]]:
    """Return the rectangles of the square RGB `pixels` that straight edges or flat margins enclose.

    `aspect_ratio` is the original's width over its height. The best supported come first.
    """
    side, transposed = len(pixels), pixels.transpose(1, 0, 2).copy()
    is_row_step, row_edge_sums, row_scores = _find_horizontal_edges(pixels)
    is_column_step, column_edge_sums, column_scores = _find_horizontal_edges(transposed)
    is_textured = is_row_step | is_column_step.T
    outlined = _find_outlined_rectangles(
        _select_lines(row_scores), row_edge_sums, _select_lines(column_scores), column_edge_sums
    )
    candidates = [*_find_component_boxes(is_textured), *(box for _, *box in sorted(outlined, reverse=True))]
    rectangles: list[list[int]] = []
    for rectangle in map(list, candidates):
        left, top, right, bottom = rectangle
        width, height = right - left, bottom - top
        if (
            min(width, height) >= MIN_SIDE
            and width * height <= MAX_AREA_FRACTION * side * side
            and 1 / MAX_ASPECT_RATIO < aspect_ratio * width / height < MAX_ASPECT_RATIO
            and all(_compute_overlap(rectangle, other) < MAX_INTERSECTION_OVER_UNION for other in rectangles)
            and is_textured[top + 2 : bottom - 2, left + 2 : right - 2].mean() > MIN_TEXTURED_FRACTION
        ):
            rectangles.append(rectangle)
            if len(rectangles) == MAX_RECTANGLES:
                break
    return rectangles


def _compute_overlap(a: list[int], b: list[int]) -> float:
    """Return the area of the intersection of the rectangles `a` and `b`, divided by that of their union."""
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def _select_lines(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return, ascending, both borders and the `MAX_LINES` positions whose `scores` are the highest peaks."""
    inner = scores[1:-1]
    peaks = np.flatnonzero((inner >= scores[:-2]) & (inner > scores[2:]) & (inner >= MIN_SIDE * 0.6)) + 1
    return np.array([0, *sorted(peaks[np.argsort(-scores[peaks])[:MAX_LINES]]), len(scores) - 1])


@kernel
def _find_horizontal_edges(
    pixels: NDArray[np.uint8],
) -> tuple[NDArray[np.bool_], NDArray[np.int32], NDArray[np.float64]]:
    """Return, for the (n, n, 3) `pixels`, a mask of the vertical steps, and two measures of each row's edges.

    They are (n + 1, n + 1) cumulative counts along the row, and the (n + 1,) score of its best run.
    """
    side = len(pixels)
    steps, is_step = np.zeros((side + 4, side), np.int32), np.zeros((side, side), np.bool_)
    for y in range(1, side - 1):
        for x in range(side):
            step = np.int32(0)
            for channel in range(3):
                step += abs(np.int32(pixels[y + 1, x, channel]) - np.int32(pixels[y - 1, x, channel]))
            steps[y + 2, x], is_step[y, x] = step, step >= MIN_STEP
    edge_sums, scores = np.zeros((side + 1, side + 1), np.int32), np.zeros(side + 1)
    for y in range(1, side - 1):
        run_score = 0.0
        for x in range(side):
            is_edge = steps[y + 2, x] >= max(MIN_STEP, MIN_STEP_RATIO * max(steps[y, x], steps[y + 4, x]))
            edge_sums[y, x + 1] = edge_sums[y, x] + is_edge
            run_score = max(run_score + 2.0 * is_edge - 1, 0.0)
            scores[y] = max(scores[y], run_score)
    return is_step, edge_sums, scores


@kernel
def _find_outlined_rectangles(
    rows: NDArray[np.int64],
    row_edge_sums: NDArray[np.int32],
    columns: NDArray[np.int64],
    column_edge_sums: NDArray[np.int32],
) -> list[tuple[float, int, int, int, int]]:
    """Return (score, left, top, right, bottom) for the rectangles of `rows` and `columns` that edges outline.

    `row_edge_sums` and `column_edge_sums` are from `_find_horizontal_edges`. A border needs no edge.
    """
    side, rectangles = rows[-1], []
    for top in rows:
        for bottom in rows:
            for left in columns[: len(columns) if bottom - top >= MIN_SIDE else 0]:
                for right in columns:
                    if right - left < MIN_SIDE:
                        continue
                    edge_count, length, min_support = 0, 1, 1.0
                    for i, line in enumerate((top, bottom, left, right)):
                        if 0 < line < side:
                            if i < 2:
                                count, extent = (
                                    row_edge_sums[line, right] - row_edge_sums[line, left],
                                    right - left,
                                )
                            else:
                                count, extent = (
                                    column_edge_sums[line, bottom] - column_edge_sums[line, top],
                                    bottom - top,
                                )
                            edge_count, length = edge_count + count, length + extent
                            min_support = min(min_support, count / extent)
                    # Short outlines are more often complete by chance.
                    score = edge_count / length - 1 / length**0.5
                    if min_support >= MIN_SIDE_SUPPORT and score >= MIN_SCORE:
                        rectangles.append((score, left, top, right, bottom))
    return rectangles


@kernel
def _find_component_boxes(mask: NDArray[np.bool_]) -> list[tuple[int, int, int, int]]:
    """Return the bounding rectangles, from `MIN_SIDE` up, of the square `mask`'s connected components."""
    side, boxes = len(mask), []
    is_pending, stack = mask.ravel().copy(), np.empty(mask.size, np.int64)
    for start in range(mask.size):
        if not is_pending[start]:
            continue
        is_pending[start], stack[0], stack_size = False, start, 1
        left, top, right, bottom = side, side, 0, 0
        while stack_size:
            stack_size -= 1
            y, x = divmod(stack[stack_size], side)
            left, top, right, bottom = min(left, x), min(top, y), max(right, x + 1), max(bottom, y + 1)
            for next_y, next_x in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                if 0 <= next_y < side and 0 <= next_x < side and is_pending[next_y * side + next_x]:
                    is_pending[next_y * side + next_x], stack[stack_size] = False, next_y * side + next_x
                    stack_size += 1
        if min(right - left, bottom - top) >= MIN_SIDE + 2:  # a step extends one pixel past its edge
            boxes.append(
                (left + (left > 0), top + (top > 0), right - (right < side), bottom - (bottom < side))
            )
    return boxes
