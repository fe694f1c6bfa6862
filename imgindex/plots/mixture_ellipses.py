"""A mixture's Gaussians as colored ellipses."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from imgindex.features.extraction import Signature

# In standard deviations. At 2 the ellipses occluded each other, and at 1 most of the image was uncovered.
ELLIPSE_RADIUS_SIGMAS = 1.5


@dataclass(frozen=True)
class Ellipse:
    """One Gaussian of a mixture. Coordinates are in the image scaled to the unit square, with y downward."""

    weight: float
    color: str  # #rrggbb
    x: float
    y: float
    major: float  # the radii
    minor: float
    angle: float  # of the major axis, in degrees from x toward y

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dict."""
        return {
            "weight": self.weight,
            "color": self.color,
            "x": self.x,
            "y": self.y,
            "major": self.major,
            "minor": self.minor,
            "angle": self.angle,
        }


def compute_ellipses(signature: Signature) -> list[Ellipse]:
    """Return an ellipse per Gaussian of `signature`, largest first to minimize occlusion when drawn."""
    from imgindex.features import color

    mixture = signature.mixture
    lab = mixture.means[:, :3] * [color.LIGHTNESS_SCALE, 1, 1] + [0, color.CHROMA_OFFSET, color.CHROMA_OFFSET]
    colors = color.convert_to_rgb(np.rint(lab).clip(0, 255).astype(np.uint8), "lab")
    variances, eigenvectors = np.linalg.eigh(mixture.covariances[:, 3:, 3:])
    angles = np.degrees(np.arctan2(eigenvectors[:, 1, 1], eigenvectors[:, 0, 1]))
    geometries = np.column_stack(
        [mixture.means[:, 3:], ELLIPSE_RADIUS_SIGMAS * np.sqrt(variances[:, ::-1]), angles]
    )
    ellipses = [
        Ellipse(weight, f"#{rgb.tobytes().hex()}", *geometry)
        for weight, rgb, geometry in zip(mixture.weights.tolist(), colors, geometries.tolist(), strict=True)
    ]
    return sorted(ellipses, key=lambda ellipse: -ellipse.major * ellipse.minor)
