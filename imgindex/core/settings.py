"""The settings that are fixed when an index is created."""

import math
from dataclasses import dataclass
from typing import Any

from imgindex.core.errors import UsageError

COLOR_SPACES = ("lab", "rgb", "hsv")
SIZES = (8, 16, 32, 64, 128, 256, 512)
MAX_LEAF_SIZE = 4096


@dataclass(frozen=True)
class Settings:
    """Parameters of the pyramid and its cluster tree. They affect only `by="layout"`."""

    color_space: str = "lab"
    size: int = 32  # side of the pyramid's finest level
    tolerance: float = 4.0  # a cluster tighter than this is split at the next resolution
    leaf_size: int = 192  # fills a 4 KiB page; 1 selects Bhatia's rule as published

    def __post_init__(self) -> None:
        """Raise `UsageError` if a setting is out of range."""
        if self.color_space not in COLOR_SPACES:
            raise UsageError(f"color_space must be lab, rgb or hsv, got {self.color_space!r}")
        if not isinstance(self.size, int) or self.size not in SIZES:
            raise UsageError(f"size must be a power of two from 8 to 512, got {self.size!r}")
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise UsageError(f"tolerance must be a finite number of at least 0, got {self.tolerance!r}")
        if not isinstance(self.leaf_size, int) or not 1 <= self.leaf_size <= MAX_LEAF_SIZE:
            raise UsageError(f"leaf_size must be from 1 to {MAX_LEAF_SIZE}, got {self.leaf_size!r}")

    @property
    def level_count(self) -> int:
        """The number of pyramid levels, from 1x1 to `size` x `size`."""
        return self.size.bit_length()

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "color_space": self.color_space,
            "size": self.size,
            "tolerance": self.tolerance,
            "leaf_size": self.leaf_size,
        }
