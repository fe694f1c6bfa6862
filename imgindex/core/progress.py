"""Progress reporting for long operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    """The number of items that a stage has completed, out of its total."""

    stage: str  # such as "adding"
    done: int
    total: int | None = None  # None while unknown

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {"stage": self.stage, "done": self.done, "total": self.total}


ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """Discard `progress`. This is the default callback."""
