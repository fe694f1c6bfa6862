"""Refines a proposed transform to a homography, and rejects it as soon as the images disagree."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.descriptors import unpack_geometry
from imgindex.features.copies.keypoints import SIGMAS, find_scale_level
from imgindex.features.copies.luma import (
    INTRINSIC_BLUR_SIGMA,
    LUMA_CENTER,
    Plane,
    blur_plane,
    sample_bilinear,
    transform_point,
)
from imgindex.features.copies.matching import QueryFeatures
from imgindex.features.copies.records import DESCRIPTOR_COUNT, LUMA_SIDE
from imgindex.native.kernels import kernel, subroutine

MAX_ATTEMPTS = 3
MIN_AGREEMENT = 0.45  # a sticker leaves about 0.8, and different product photos mostly under 0.3
MAX_FRAME_SHIFT = 1.0  # samples
MIN_DISTORTION = 0.8  # samples by which shear and perspective move a corner
MAX_BORDER_DEPTH = 14
ALIGNMENT_SIGMA = 1.3  # the blur at which images are aligned

# The damping of x and y translation, zoom, rotation, stretch, shear, and x and y perspective, relative to the
# variance of the luma. A smooth image leaves some of them undetermined.
_DAMPING = np.array([0.002, 0.002, 0.3, 0.3, 0.5, 0.5, 0.5, 0.5])
# Indices of the regression's terms, which start with those eight.
SHEAR, GAIN, OFFSET, TARGET, TERM_COUNT = 5, 8, 9, 10, 11
MAX_SAMPLES = LUMA_SIDE * LUMA_SIDE // 4

# Per step: the radius around the keypoint, the sampling stride, the minimum correlation to continue, and the
# squared misalignment, in samples, that does not make a sample an outlier.
_REFINEMENT_STEPS = np.array(
    [
        (12, 3, 0.6, 1),
        (15, 3, 0.75, 1),
        (20, 4, 0.8, 1),
        (28, 4, 0.82, 1),
        (40, 4, 0.85, 1),
        (99, 4, 0.87, 1),
        (99, 3, 0.9, 0.5),
        (99, 3, 0.92, 0.2),
        (99, 3, 0.93, 0.1),
        (99, 2, 0.94, 0),
        (99, 2, 0.95, 0),
    ]
)

BLOCK_SIDE = 4  # intervals of two samples
MIN_BLOCK_CORRELATION = 0.95


class StoredImage(NamedTuple):
    """A stored image, with its row of `matching.Proposals`."""

    luma: Plane
    descriptors: NDArray[np.int64]  # (24,)
    scores: NDArray[np.float64]  # (24,)
    transforms: NDArray[np.float64]  # (24, 2, 3)


@subroutine
def _find_content_box(luma: Plane) -> NDArray[np.float64]:
    """Return the (left, right, top, bottom) of `luma` well inside any flat border, from its center."""
    box = np.empty(4)
    for side in range(4):
        depth = 0
        for line in range(MAX_BORDER_DEPTH):
            low, high, line_index = 255.0, 0.0, LUMA_SIDE - 1 - line if side & 1 else line
            for i in range(LUMA_SIDE):
                value = luma[line_index, i] if side & 2 else luma[i, line_index]
                low, high = min(low, value), max(high, value)
            if high - low > 8:
                break
            depth = line + 2 if line < MAX_BORDER_DEPTH - 1 else 0  # a deeper flat region is background
        box[side] = (LUMA_CENTER - 2.5 - depth) * (1 if side & 1 else -1)
    return box


@subroutine
def _solve_regression(
    terms: NDArray[np.float32], sample_count: int, is_rigid: bool, system: NDArray[np.float64]
) -> tuple[float, float]:
    """Regress the `TARGET` row of `terms` on its other rows, over the first `sample_count` columns.

    Leaves the coefficients in the `TARGET` column of the square `system`, with no shear or perspective if
    `is_rigid`. Returns the correlation and the weighted mean squared residual.
    """
    for i in range(TERM_COUNT):
        for j in range(i + 1):
            total = np.float32(0)
            for sample in range(sample_count):
                total += terms[i, sample] * terms[j, sample]
            system[i, j] = system[j, i] = total
    total_weight = system[OFFSET, OFFSET]
    total_variance = system[TARGET, TARGET] - system[OFFSET, TARGET] ** 2 / total_weight + total_weight
    for i in range(GAIN):
        system[i, i] += total_variance * (1e9 if is_rigid and i >= SHEAR else _DAMPING[i])
    for i in range(TARGET):  # Gauss-Jordan; leaves the squared residual in the last element
        scale = 1 / (system[i, i] + 1e-3)
        for k in range(TERM_COUNT):
            factor = system[k, i] * scale if k != i else 0.0
            for j in range(i + 1, TERM_COUNT):
                system[k, j] -= factor * system[i, j]
        for j in range(i + 1, TERM_COUNT):
            system[i, j] *= scale
    residual = max(system[TARGET, TARGET], 0.0)
    return math.sqrt(max(1 - residual / total_variance, 0.0)), residual / total_weight


@subroutine
def _remove_slight_distortion(transform: NDArray[np.float64], cell_width: float) -> bool:
    """Remove the shear and perspective of the (3, 3) `transform` if they are slight, and return whether so.

    They are then more often a fit to a subject that moved than an edit. `cell_width` is the query's.
    """
    xx, xy = transform[0, 0] * cell_width, transform[0, 1] * cell_width
    yx, yy = transform[1, 0] / cell_width, transform[1, 1] / cell_width
    shear = (xx * xy + yx * yy) / (xx * xx + xy * xy + yx * yx + yy * yy)
    perspective = (abs(transform[2, 0]) + abs(transform[2, 1])) * LUMA_CENTER / transform[2, 2]
    if (abs(shear) + perspective) * LUMA_CENTER > MIN_DISTORTION:
        return False
    for i in range(3):
        x = transform[i, 0] - transform[i, 2] * transform[2, 0] / transform[2, 2]
        y = transform[i, 1] - transform[i, 2] * transform[2, 1] / transform[2, 2]
        transform[i, 0], transform[i, 1] = x - shear * y, y - shear * x
    return True


@subroutine
def _refine_transform(
    query: QueryFeatures, luma: Plane, descriptor: int, transform: NDArray[np.float64]
) -> bool:
    """Refine the (3, 3) `transform` in place, by robust Lucas-Kanade steps over a growing region.

    It maps the stored `luma` to `query`. The region is centered on the stored `descriptor`. Returns
    whether the images then agree well enough for the edit test.
    """
    x0, y0, _, _ = unpack_geometry(descriptor)
    cell_width = query.cell_width
    zoom_x = math.hypot(transform[0, 0] * cell_width, transform[1, 0] / cell_width)
    zoom_y = math.hypot(transform[0, 1] * cell_width, transform[1, 1] / cell_width)
    zoom = math.sqrt(zoom_x * zoom_y)
    level = find_scale_level(ALIGNMENT_SIGMA * zoom)
    query_luma, sigma_x, sigma_y = query.scale_space[level], SIGMAS[level] / zoom_x, SIGMAS[level] / zoom_y
    stored_luma = blur_plane(
        luma,
        math.sqrt(max(sigma_x**2 - INTRINSIC_BLUR_SIGMA**2, 0.0)),
        math.sqrt(max(sigma_y**2 - INTRINSIC_BLUR_SIGMA**2, 0.0)),
    )
    stored_box, query_box = _find_content_box(luma), _find_content_box(query.scale_space[0])
    terms, system = np.empty((TERM_COUNT, MAX_SAMPLES), np.float32), np.empty((TERM_COUNT, TERM_COUNT))
    gain, offset, outlier_scale, is_rigid = 1.0, 0.0, 1e9, False
    for step in range(len(_REFINEMENT_STEPS)):
        if step == len(_REFINEMENT_STEPS) - 2:
            is_rigid = _remove_slight_distortion(transform, cell_width)
        radius = _REFINEMENT_STEPS[step, 0]
        stride = max(int(_REFINEMENT_STEPS[step, 1] / max(zoom, 1.0) + 0.7), 2)
        center_x, center_y = transform_point(transform, x0, y0)
        left, right = max(x0 - radius, stored_box[0]), min(x0 + radius, stored_box[1])
        top, bottom = max(y0 - radius, stored_box[2]), min(y0 + radius, stored_box[3])
        count = 0
        for row in range(int(top + LUMA_SIDE / 2), int(bottom + LUMA_SIDE / 2), stride):
            for column in range(int(left + LUMA_SIDE / 2), int(right + LUMA_SIDE / 2), stride):
                x, y = transform_point(transform, column - LUMA_CENTER, row - LUMA_CENTER)
                if not (query_box[0] < x < query_box[1] and query_box[2] < y < query_box[3]):
                    continue
                value, gradient_x, gradient_y = sample_bilinear(query_luma, x, y)
                value, source = value - 128, stored_luma[row, column] - 128
                # An edge that only one image has belongs to an overlay, and no misalignment explains it.
                stored_energy = (stored_luma[row, column + 1] - stored_luma[row, column - 1]) ** 2 + (
                    stored_luma[row + 1, column] - stored_luma[row - 1, column]
                ) ** 2
                edge_energy = min(stored_energy, 4 * (gradient_x**2 + gradient_y**2))
                tolerance = outlier_scale + _REFINEMENT_STEPS[step, 3] * edge_energy
                weight = tolerance / (tolerance + (value - gain * source - offset) ** 2)
                # Motion is measured from the center, in the query's proportions.
                u, v = (x - center_x) * cell_width, (y - center_y) / cell_width
                along_u, along_v = -gradient_x * weight / cell_width, -gradient_y * weight * cell_width
                radial = along_u * u + along_v * v
                terms[0, count], terms[1, count], terms[2, count] = along_u, along_v, radial
                terms[3, count], terms[4, count] = along_v * u - along_u * v, along_u * u - along_v * v
                terms[5, count] = along_u * v + along_v * u
                terms[6, count], terms[7, count] = radial * u / LUMA_CENTER, radial * v / LUMA_CENTER
                terms[GAIN, count], terms[OFFSET, count] = source * weight, weight
                terms[TARGET, count] = value * weight
                count += 1
        if count < 20:
            return False
        correlation, squared_residual = _solve_regression(terms, count, is_rigid, system)
        gain, offset, outlier_scale = system[GAIN, TARGET], system[OFFSET, TARGET], 6 * squared_residual + 4
        if not (correlation >= _REFINEMENT_STEPS[step, 2] and gain > 0.2):
            return False
        scale, angle, stretch, shear = (
            1 + system[2, TARGET],
            system[3, TARGET],
            system[4, TARGET],
            system[5, TARGET],
        )
        for j in range(3):
            w = transform[2, j]
            u, v = (
                (transform[0, j] - center_x * w) * cell_width,
                (transform[1, j] - center_y * w) / cell_width,
            )
            moved_u = (scale + stretch) * u + (shear - angle) * v + system[0, TARGET] * w
            moved_v = (scale - stretch) * v + (shear + angle) * u + system[1, TARGET] * w
            w -= (system[6, TARGET] * u + system[7, TARGET] * v) / LUMA_CENTER
            transform[0, j], transform[1, j] = (
                moved_u / cell_width + center_x * w,
                moved_v * cell_width + center_y * w,
            )
            transform[2, j] = w
    # Heavy noise or blur destroys the agreement, and a pair whose frames coincide is rarely a chance match.
    return (
        _is_frame_preserved(transform)
        or _measure_agreement(stored_luma, query_luma, transform) >= MIN_AGREEMENT
    )


@subroutine
def _is_frame_preserved(transform: NDArray[np.float64]) -> bool:
    """Return whether the (3, 3) `transform` is within `MAX_FRAME_SHIFT` of one of the eight orientations."""
    for i in range(2):
        x, y = abs(transform[i, 0]), abs(transform[i, 1])
        if (abs(max(x, y) - 1) + min(x, y)) * LUMA_CENTER + abs(transform[i, 2]) > MAX_FRAME_SHIFT:
            return False
    return True


@subroutine
def _measure_agreement(stored_luma: Plane, query_luma: Plane, transform: NDArray[np.float64]) -> float:
    """Return the fraction of the overlap in which fine detail of `stored_luma` and `query_luma` correlates.

    The (3, 3) `transform` maps the first to the second. Detail is the second differences within a block, and
    flat blocks have less weight.
    """
    side = BLOCK_SIDE + 1
    first, second = np.empty((side, side)), np.empty((side, side))
    agreeing_weight, total_weight = 0.0, 1e-9
    for top in range(3, LUMA_SIDE - 2 * side, 2 * BLOCK_SIDE - 2):
        for left in range(3, LUMA_SIDE - 2 * side, 2 * BLOCK_SIDE - 2):
            extent = 0.0
            for i in range(side):
                for j in range(side):
                    row, column = top + 2 * i, left + 2 * j
                    x, y = transform_point(transform, column - LUMA_CENTER, row - LUMA_CENTER)
                    extent = max(extent, abs(x), abs(y))
                    first[i, j], second[i, j] = stored_luma[row, column], sample_bilinear(query_luma, x, y)[0]
            if extent > LUMA_CENTER:
                continue
            first_energy = second_energy = product = 0.0
            for i in range(1, BLOCK_SIDE):
                for j in range(1, BLOCK_SIDE):
                    for di in range(2):
                        a = first[i - di, j - 1 + di] + first[i + di, j + 1 - di] - 2 * first[i, j]
                        b = second[i - di, j - 1 + di] + second[i + di, j + 1 - di] - 2 * second[i, j]
                        first_energy += a * a
                        second_energy += b * b
                        product += a * b
            weight = min(math.sqrt(min(first_energy, second_energy)), 20.0)
            total_weight += weight
            agreeing_weight += weight * (
                product > MIN_BLOCK_CORRELATION * math.sqrt(first_energy * second_energy)
            )
    return agreeing_weight / total_weight


@kernel
def estimate_transform(query: QueryFeatures, stored: StoredImage, transform: NDArray[np.float64]) -> bool:
    """Set the (3, 3) `transform` to map `stored` to `query`, and return whether that succeeded.

    The best proposals are tried first and their scores set to 0, so another call tries others.
    """
    for _ in range(MAX_ATTEMPTS):
        best = 0
        for index in range(DESCRIPTOR_COUNT):
            if stored.scores[index] > stored.scores[best]:
                best = index
        if stored.scores[best] == 0:
            break
        stored.scores[best] = 0
        for j in range(3):
            transform[0, j], transform[1, j] = stored.transforms[best, 0, j], stored.transforms[best, 1, j]
            transform[2, j] = j == 2
        if _refine_transform(query, stored.luma, stored.descriptors[best], transform):
            return True
    return False
