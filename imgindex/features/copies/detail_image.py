"""An unpacked "detail" record."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.luma import Plane, orient_planes, unpack_luma
from imgindex.features.copies.records import LUMA_SIDE


@dataclass(frozen=True)
class DetailImage:
    """An image's (64, 64) luma and its chroma, with the original's width and height in pixels."""

    luma: Plane
    chroma: NDArray[np.float32]  # (2, 8, 8) Cb and Cr, zero for gray
    width: int
    height: int

    @classmethod
    def from_record(cls, detail: np.void) -> DetailImage:
        """Unpack `detail`, one `DETAIL_DTYPE` record."""
        chroma = np.subtract(detail["chroma"], 128, dtype=np.float32)
        return cls(unpack_luma(detail["luma"].copy()), chroma, int(detail["width"]), int(detail["height"]))

    @property
    def equivalent_side(self) -> float:
        """The side, in pixels, of a square with the original's area."""
        return (self.width * self.height) ** 0.5

    def apply_orientation(self, orientation: NDArray[np.float64]) -> DetailImage:
        """Return a copy rotated or mirrored by `orientation`, a matrix from `ORIENTATIONS`."""
        size = (self.width, self.height) if orientation[0, 0] else (self.height, self.width)
        return DetailImage(
            orient_planes(self.luma, orientation), orient_planes(self.chroma, orientation), *size
        )


def estimate_blur_sigma(original_side: float) -> float:
    """Return the blur sigma, in luma samples, along an axis that had `original_side` pixels."""
    return 0.45 * LUMA_SIDE / min(original_side, 2 * LUMA_SIDE)
