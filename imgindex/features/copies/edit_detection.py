"""Decides whether one aligned image is an edit of another.

The edit is predicted from the original by a tone curve and a blur. The residual must be noise or an
overlay, and the images must share enough detail to rule out a coincidence.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.detail_image import DetailImage, estimate_blur_sigma
from imgindex.features.copies.luma import LUMA_CENTER, Plane, PlaneStack, blur_plane, warp_plane
from imgindex.features.copies.occlusion import MIN_OVERLAY_COLOR, is_occlusion
from imgindex.features.copies.overlays import find_border_strips, is_text_overlay
from imgindex.features.copies.records import CHROMA_SIDE, LUMA_SIDE
from imgindex.features.copies.residual import (
    Mask,
    compute_gradient,
    compute_local_contrast,
    compute_local_residual,
    compute_noise,
    find_flat_regions,
    fit_least_squares,
    has_axis_aligned_edges,
    is_graphic,
    is_icon_pair,
    select_quantile,
)

# The overlap without margins, as a fraction of each image. A quarter-area crop has 0.2 and 0.85.
MIN_OVERLAP_OF_BOTH = 0.15
MIN_OVERLAP_OF_EITHER = 0.4

# Limits on the median local residual (the noise), and on its peak as (base, multiple of the noise).
MAX_PHOTO_NOISE = 0.2
MAX_GRAPHIC_NOISE = 0.15
MAX_UNCOVERED_NOISE = 0.135  # outside any overlay; one product in two colors, in one pose, had 0.15
PHOTO_PEAK_LIMIT = (0.23, 5.5)
DOCUMENT_PEAK_LIMIT = (0.1, 3.0)

# Unrelated Tiny ImageNet photos that passed every other test had under 0.04. Most copies have over 1.
MIN_EVIDENCE = 0.08
MAX_DISAGREEMENT = 1.4  # different scanned pages start at 1.8
# The noise times the disagreement. Two photos of one aircraft type in one pose had 0.15.
MAX_JOINT_ERROR = 0.13
# Where an overlay may excuse any difference, the rest must match more closely.
MAX_OCCLUDED_NOISE = 0.08
MIN_OCCLUDED_EVIDENCE = 0.5
MAX_OCCLUDED_DISAGREEMENT = 0.6

MAX_DOCUMENT_TONE_CHANGE = 8.0  # gray levels; a document with a larger tone change gets the photo limit
MIN_GAIN = 0.3
MAX_TINT = 25.0  # in Cb or Cr; sepia is about 20

_AXIS = (np.arange(LUMA_SIDE) - LUMA_CENTER).astype(np.float32)
_GRID = np.array([np.tile(_AXIS, LUMA_SIDE), _AXIS.repeat(LUMA_SIDE), np.ones(LUMA_SIDE**2)], np.float32)
_CHROMA_STRIDE = LUMA_SIDE // CHROMA_SIDE
_UPSAMPLING_MATRIX = np.array(  # (8, 64): linear interpolation
    [np.interp(_AXIS, _AXIS.reshape(-1, _CHROMA_STRIDE).mean(axis=1), unit) for unit in np.eye(CHROMA_SIDE)],
    np.float32,
)
_DOWNSAMPLING_MATRIX = _UPSAMPLING_MATRIX * np.float32(1 / _CHROMA_STRIDE)


@dataclass(frozen=True)
class _AlignedPair:
    """Two images resampled to the edit's grid, with equal blur."""

    edited: Plane
    original: Plane
    original_chroma: PlaneStack
    overlap_mask: Mask
    zoom: float  # samples of the edit per sample of the original
    window_sigma: float  # of the Gaussian window for local statistics
    original_side: float  # the side of the edit's frame, in pixels of the lower-resolution file


def compute_edit_distance(
    edited: DetailImage, original: DetailImage, transform: NDArray[np.float64], cell_width: float
) -> float:
    """Return a distance below 1 if `edited` is an edit of `original`, else infinity.

    A lighter edit has a smaller distance. `transform` (3, 3) maps the edit's positions to the original's, and
    `cell_width` is the edit's.
    """
    pair = _align_pair(edited, original, transform)
    if pair is None:
        return math.inf
    gradient, overlap_mask = compute_gradient(pair.original), pair.overlap_mask
    predicted, gain, tone_change = _predict_edit(pair, gradient)
    if gain < MIN_GAIN:
        return math.inf

    # Channels clip per pixel, which no luma curve predicts. Allow for it in proportion to the tone change.
    clipped = np.maximum(np.abs(predicted - 128) / 64 - 1, 0)
    local_contrast = compute_local_contrast(
        compute_gradient(predicted), pair.window_sigma, pair.original_side
    ) * (1 + tone_change / 25)
    local_contrast += tone_change * (0.6 + 0.7 * clipped)
    edited_luma = np.where(overlap_mask, pair.edited, predicted)  # without its border
    local_residual, noise = compute_local_residual(
        edited_luma - predicted, local_contrast, overlap_mask, pair.window_sigma
    )
    are_graphics = is_graphic(gradient, overlap_mask) and is_graphic(
        compute_gradient(pair.edited), overlap_mask
    )
    if noise > (MAX_GRAPHIC_NOISE if are_graphics else MAX_PHOTO_NOISE):
        return math.inf
    are_documents = are_graphics and has_axis_aligned_edges(gradient)
    base, per_noise = (
        DOCUMENT_PEAK_LIMIT if are_documents and tone_change < MAX_DOCUMENT_TONE_CHANGE else PHOTO_PEAK_LIMIT
    )
    peak_limit = base + per_noise * noise
    changed_mask = (local_residual > 0.7 * peak_limit) & (local_residual.max() > peak_limit)
    overlap_mask = overlap_mask & ~changed_mask
    if changed_mask.any() and overlap_mask.any():
        noise = compute_noise(local_residual, local_contrast, overlap_mask)
    if noise > MAX_UNCOVERED_NOISE:
        return math.inf
    overlay_color = _measure_overlay_color(pair, edited.chroma, overlap_mask, tone_change)
    if overlay_color == math.inf:
        return math.inf
    evidence, disagreement = _measure_shared_detail(edited_luma, predicted, overlap_mask, pair.zoom)
    if (
        evidence < MIN_EVIDENCE * (1 + tone_change / 25)
        or disagreement >= MAX_DISAGREEMENT
        or noise * disagreement > MAX_JOINT_ERROR
    ):
        return math.inf
    # Neutral marks on a flat background are new content, such as another bullet on a slide.
    is_new_content = (
        are_graphics
        and overlay_color < MIN_OVERLAY_COLOR
        and np.count_nonzero(find_flat_regions(gradient) & changed_mask)
        > 0.5 * np.count_nonzero(changed_mask)
    )
    if changed_mask.any() and not (
        is_text_overlay(changed_mask, edited_luma, predicted, cell_width, are_graphics, overlay_color)
        or (
            not (are_documents or is_new_content or is_icon_pair(edited, original))
            and noise < MAX_OCCLUDED_NOISE
            and evidence > MIN_OCCLUDED_EVIDENCE
            and disagreement < MAX_OCCLUDED_DISAGREEMENT
            and is_occlusion(changed_mask, edited_luma, predicted, overlay_color)
        )
    ):
        return math.inf
    retained_fraction = np.count_nonzero(overlap_mask) / (LUMA_SIDE * max(pair.zoom, 1)) ** 2
    return 0.4 * noise / MAX_PHOTO_NOISE + 0.4 * (1 - retained_fraction) + 0.19 * min(tone_change / 40, 1)


def _align_pair(
    edited: DetailImage, original: DetailImage, transform: NDArray[np.float64]
) -> _AlignedPair | None:
    """Resample `original` to the grid of `edited` by the (3, 3) `transform`, and equalize their blur.

    Returns None if they overlap too little.
    """
    x, y, w = (transform.astype(np.float32) @ _GRID).reshape(3, LUMA_SIDE, LUMA_SIDE)
    extent = np.maximum(np.abs(x), np.abs(y))
    is_inside = extent < w * (LUMA_SIDE / 2)
    if not is_inside.any():
        return None
    zoom = math.sqrt(float(w[is_inside].mean()) ** 3 / abs(np.linalg.det(transform)))
    # Variances, in the edit's samples: the halving filter's, the file's, and for the original, the warp's.
    edited_variance, original_variance = (
        0.19 + estimate_blur_sigma(edited.equivalent_side) ** 2,
        (0.35 + estimate_blur_sigma(original.equivalent_side) ** 2) * zoom**2,
    )
    target_variance = max(edited_variance, original_variance) + 0.25
    # the distance that content beyond an edge is blurred inward
    margin = 1 + 1.5 * math.sqrt(target_variance)
    overlap_mask = extent < w * (LUMA_SIDE / 2 - margin / zoom)
    overlap_mask[:2] = overlap_mask[-2:] = overlap_mask[:, :2] = overlap_mask[:, -2:] = False

    sigma = math.sqrt(target_variance - original_variance) / zoom
    warped = warp_plane(blur_plane(original.luma, sigma, sigma), transform)
    overlap_mask &= ~find_border_strips(edited.luma, warped, overlap_mask, round(margin) + 1)
    overlap_fractions = [np.count_nonzero(overlap_mask) / side**2 for side in (LUMA_SIDE, LUMA_SIDE * zoom)]
    if min(overlap_fractions) < MIN_OVERLAP_OF_BOTH or max(overlap_fractions) < MIN_OVERLAP_OF_EITHER:
        return None
    sigma = math.sqrt(target_variance - edited_variance)
    return _AlignedPair(
        edited=blur_plane(edited.luma, sigma, sigma),
        original=warped,
        original_chroma=np.array(
            [warp_plane(plane, transform) for plane in _upsample_chroma(original.chroma)]
        ),
        overlap_mask=overlap_mask,
        zoom=zoom,
        window_sigma=max(1.0, math.sqrt(target_variance) / 0.9),
        original_side=math.inf
        if is_icon_pair(edited, original)
        else min(edited.equivalent_side, original.equivalent_side * zoom),
    )


def _predict_edit(pair: _AlignedPair, gradient: PlaneStack) -> tuple[Plane, float, float]:
    """Fit the original of `pair` to its edit by robust least squares, which ignores overlays.

    `gradient` is the original's. Returns (predicted luma, contrast gain, RMS tone change in gray levels).
    """
    source, mask = pair.original, pair.overlap_mask.astype(np.float32)
    tone, blurred = (source - 128) / 64, blur_plane(source, 1.5, 1.5)
    square = tone * tone
    tone_terms = [np.full_like(tone, 64), 64 * tone, 16 * square, 8 * square * tone, *pair.original_chroma]
    blur_terms = [
        source - blur_plane(source, 1.0, 0.0),
        source - blur_plane(source, 0.0, 1.0),
        source - blurred,
    ]
    terms = np.array([*tone_terms, *gradient, *blur_terms, blurred - blur_plane(blurred, 3.0, 3.0)])
    squared_contrast = compute_local_contrast(gradient, pair.window_sigma, pair.original_side) ** 2
    change = pair.edited - source
    residual = change - select_quantile(change[pair.overlap_mask], 0.5)
    for _ in range(3):
        energy = blur_plane(residual * residual * mask, 1.0, 1.0) / squared_contrast
        weights = mask / (1 + energy / (4 * select_quantile(energy[pair.overlap_mask], 0.6) + 0.1)) ** 2
        coefficients, residual = fit_least_squares(terms, change, weights)
    tone_shift, texture_weights = (
        coefficients[: len(tone_terms)] @ terms[: len(tone_terms)].reshape(len(tone_terms), -1),
        squared_contrast * weights,
    )
    return (
        pair.edited - residual,
        1 + float(coefficients[1]),
        math.sqrt(np.vdot(tone_shift * tone_shift, texture_weights) / texture_weights.sum()),
    )


def _measure_shared_detail(
    edited_luma: Plane, predicted: Plane, overlap_mask: Mask, zoom: float
) -> tuple[float, float]:
    """Return the evidence that `edited_luma` and `predicted` share detail in `overlap_mask`, and their
    disagreement relative to that detail.

    `zoom` is edit samples per original sample. Any two straight edges agree, so only agreement along the
    weaker direction of the local structure tensor counts as evidence.
    """
    first, second = (
        compute_gradient(plane - blur_plane(plane, 2.5, 2.5)) * overlap_mask
        for plane in (predicted, edited_luma)
    )
    (x, y), (error_x, error_y) = (first + second) * 0.5, first - second
    xx, yy, xy, errors = (
        blur_plane(product, 2.5, 2.5)[overlap_mask]
        for product in (x * x, y * y, x * y, error_x**2 + error_y**2)
    )
    min_eigenvalue = np.maximum((xx + yy) / 2 - np.sqrt((xx - yy) ** 2 / 4 + xy * xy), 0)
    evidence = (
        np.log2((min_eigenvalue + 0.02) / (errors + 0.02)).clip(0, 3).sum() / (LUMA_SIDE * max(zoom, 1)) ** 2
    )
    return float(evidence), float(np.sqrt(errors).sum() / (np.sqrt(min_eigenvalue).sum() + 1e-6))


def _measure_overlay_color(
    pair: _AlignedPair, chroma: NDArray[np.float32], unchanged_mask: Mask, tone_change: float
) -> float:
    """Return the Cb or Cr that the edit's `chroma` adds to the original of `pair` outside `unchanged_mask`.

    Returns infinity if the colors inside the mask differ by more than a change of saturation and a tint that
    varies with lightness. The tolerance grows with `tone_change`, in gray levels.
    """
    overlap_cells, unchanged_cells = (
        _downsample_planes(pair.overlap_mask.astype(np.float32)) > 0.6,
        _downsample_planes(unchanged_mask.astype(np.float32)) > 0.85,
    )
    if np.count_nonzero(unchanged_cells) < 6:
        return 0.0
    original_chroma, edited_chroma, lightness = (
        _downsample_planes(pair.original_chroma),
        _downsample_planes(_upsample_chroma(chroma)),
        _downsample_planes(pair.edited) / 128,
    )
    zero, one = np.zeros_like(lightness), np.ones_like(lightness)
    terms = np.array([original_chroma, [one, zero], [zero, one], [lightness, zero], [zero, lightness]])
    fitted = terms[:, :, unchanged_cells].reshape(5, -1)
    system = fitted @ fitted.T + np.diag([10, 0.1, 0.1, 0.1, 0.1])
    coefficients = np.linalg.solve(system, fitted @ edited_chroma[:, unchanged_cells].ravel())
    expected = (coefficients @ terms.reshape(5, -1)).reshape(edited_chroma.shape)
    error = np.abs(edited_chroma - expected)[:, unchanged_cells].max()
    if (
        coefficients[0] < -0.2
        or np.abs(coefficients[1:] @ fitted[1:]).mean() > MAX_TINT
        or error > 6 + np.abs(original_chroma[:, unchanged_cells]).max() * (0.12 + tone_change / 40)
    ):
        return math.inf
    fade_factor = np.clip(
        (expected * edited_chroma).sum(axis=0) / ((expected**2).sum(axis=0) + 1), 0.5, 1
    )  # desaturation by a white or black overlay
    return float(np.abs(edited_chroma - fade_factor * expected)[:, overlap_cells].max() - error)


def _upsample_chroma(chroma: NDArray[np.float32]) -> PlaneStack:
    """Interpolate (..., 8, 8) `chroma` linearly to (..., 64, 64)."""
    return _UPSAMPLING_MATRIX.T @ chroma @ _UPSAMPLING_MATRIX


def _downsample_planes(planes: PlaneStack) -> NDArray[np.float32]:
    """Reduce (..., 64, 64) `planes` to (..., 8, 8) with a triangle filter."""
    return _DOWNSAMPLING_MATRIX @ planes @ _DOWNSAMPLING_MATRIX.T
