"""Detects overlays: borders, caption strips, lines of text and logos."""

from dataclasses import dataclass

import numpy as np

from imgindex.features.copies.luma import Plane, blur_plane
from imgindex.features.copies.records import LUMA_SIDE
from imgindex.features.copies.residual import (
    Mask,
    compute_gradient,
    compute_rms,
    find_flat_regions,
    has_axis_aligned_edges,
)

# Lengths are in samples, of 64 a side.
MAX_STRIP_DEPTH = 22
SUBTITLE_ZONE = 18  # from the top or the bottom
LOGO_ZONE = 20  # from a corner
MAX_OVERLAY_FRACTION = 0.3  # of the image's area

STRIP_TONE_TOLERANCE = 6  # gray levels
MAX_FAINT_CHANGE = 25  # gray levels; replacing words in small print changes the luma by less
MAX_NEUTRAL_COLOR = 2.5  # in Cb or Cr; white or black text adds less
MAX_OVERLAY_COLOR = 14.0  # yellow or red text adds less
# A watermark's cubed change has one sign to this degree. A moved subject both lightens and darkens.
MIN_SIGN_CONSISTENCY = 0.97


def find_border_strips(edited: Plane, original: Plane, overlap_mask: Mask, margin: int) -> Mask:
    """Return a mask of the uniform strips along the edges of `edited` that hide content of `original`.

    Content is compared within `overlap_mask`, and each strip is extended by `margin` samples.
    """
    strip_mask = np.zeros((LUMA_SIDE, LUMA_SIDE), bool)
    planes: tuple[np.ndarray, ...] = (edited, original, overlap_mask, strip_mask)
    for swap, step in ((False, 1), (False, -1), (True, 1), (True, -1)):
        edited_view, original_view, overlap_view, strip_view = (
            (plane.T if swap else plane)[::step] for plane in planes
        )
        edge = np.sort(edited_view[0])
        if edge[-5] - edge[4] > 2 * STRIP_TONE_TOLERANCE:
            continue
        strip_tone = edge[LUMA_SIDE // 2]
        tone_fractions = (np.abs(edited_view[: MAX_STRIP_DEPTH + 3] - strip_tone) < STRIP_TONE_TOLERANCE).sum(
            axis=1
        ) / LUMA_SIDE
        # the first may be where its text starts
        ends = np.flatnonzero(tone_fractions[:-3] - tone_fractions[3:] > 0.4) + 1
        if len(ends) == 0:
            continue
        depth = ends[-1] if tone_fractions[: ends[-1]].mean() >= 0.5 else ends[0]
        has_strip_tone = (
            np.abs(original_view[:depth][overlap_view[:depth]] - strip_tone) < STRIP_TONE_TOLERANCE
        )
        if (
            np.count_nonzero(has_strip_tone) <= (tone_fractions[:depth].mean() - 0.45) * has_strip_tone.size
        ):  # not a page's margin
            strip_view[: depth + margin] = True
    return strip_mask


@dataclass(frozen=True)
class _BoundingBox:
    """The bounding box of a mask, and the fractions of its columns and of its area that are set."""

    left: int
    top: int
    width: int
    height: int
    column_coverage: float
    area_coverage: float

    @classmethod
    def from_mask(cls, mask: Mask) -> _BoundingBox:
        """Return the bounding box of the non-empty `mask`."""
        columns, rows = (np.flatnonzero(mask.any(axis=axis)).tolist() for axis in (0, 1))
        width, height = columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1
        return cls(columns[0], rows[0], width, height, len(columns) / width, mask.sum() / (width * height))

    def is_line(self, cell_width: float, min_width: int, min_aspect_ratio: float) -> bool:
        """Return whether the box is a line of text of at least `min_width` samples and `min_aspect_ratio`.

        `cell_width` converts the ratio to the original's proportions.
        """
        return (
            self.width >= max(min_width, min_aspect_ratio * self.height / cell_width**2)
            and self.column_coverage > 0.85
        )

    def is_pattern(self) -> bool:
        """Return whether the box is wide and sparsely filled, as with slanted or tiled text."""
        return self.width >= LUMA_SIDE / 2 and self.column_coverage > 0.85 and self.area_coverage < 0.45

    def is_in_corner(self) -> bool:
        """Return whether the box lies within `LOGO_ZONE` samples of a corner."""
        extents = (
            min(self.left + self.width, LUMA_SIDE - self.left),
            min(self.top + self.height, LUMA_SIDE - self.top),
        )
        return max(extents) <= LOGO_ZONE


def is_text_overlay(
    changed_mask: Mask,
    edited: Plane,
    original: Plane,
    cell_width: float,
    is_graphic: bool,
    overlay_color: float,
) -> bool:
    """Return whether `edited` differs from `original` by a watermark or subtitle, not by other content.

    `changed_mask` marks the differences, and `overlay_color` is the Cb or Cr that they add. `cell_width` is
    the edit's, and `is_graphic` says whether both images are graphics.
    """
    change, gradient = (edited - original)[changed_mask], compute_gradient(original)
    is_axis_aligned, is_faint = has_axis_aligned_edges(gradient), np.abs(change).max() < MAX_FAINT_CHANGE
    is_in_subtitle_zones = not changed_mask[SUBTITLE_ZONE:-SUBTITLE_ZONE].any()
    if change.size > MAX_OVERLAY_FRACTION * changed_mask.size or (is_graphic and is_axis_aligned):
        return False
    if (
        is_graphic
        and not (is_in_subtitle_zones or is_faint)
        and (find_flat_regions(gradient) | find_flat_regions(compute_gradient(edited)))[changed_mask].mean()
        > 0.3
    ):
        return False  # new content on a flat background

    # Include the surroundings: the far edge of a subject that has barely moved may be below the threshold.
    cubed_change = (edited - original)[blur_plane(changed_mask.astype(np.float32), 4.0, 4.0) > 0.002] ** 3
    if abs(cubed_change.sum()) > MIN_SIGN_CONSISTENCY * np.abs(cubed_change).sum():
        box = _BoundingBox.from_mask(changed_mask)
        if overlay_color > MAX_NEUTRAL_COLOR:  # colored, as most subjects are
            return overlay_color < MAX_OVERLAY_COLOR and (
                box.is_in_corner() or box.is_line(cell_width, 16, 4.0)
            )
        if box.is_in_corner() or box.is_line(cell_width, 8, 2.0) or box.is_pattern():
            return True

    # Outlined text both lightens and darkens, so it must be a long line near the top or the bottom.
    if is_graphic or not is_in_subtitle_zones or overlay_color > MAX_OVERLAY_COLOR:
        return False
    if is_axis_aligned:  # possibly a page in which one line was replaced
        edited_contrast, original_contrast = (
            compute_rms((plane - blur_plane(plane, 3.0, 3.0))[changed_mask]) for plane in (edited, original)
        )
        if is_faint or edited_contrast < 1.15 * original_contrast:
            return False
    zones = changed_mask[:SUBTITLE_ZONE], changed_mask[-SUBTITLE_ZONE:]
    return all(_BoundingBox.from_mask(zone).is_line(cell_width, 16, 4.0) for zone in zones if zone.any())
