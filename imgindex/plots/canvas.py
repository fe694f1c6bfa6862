"""The base class and style of all Matplotlib figures. Does not use pyplot or the global style."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

from imgindex.core.errors import MissingExtraError
from imgindex.plots import output_files

try:
    import matplotlib.figure
    from matplotlib.axes import Axes
    from matplotlib.ticker import LogLocator, NullFormatter
except ImportError as error:
    raise MissingExtraError("drawing figures", "plot") from error

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
TEXT_COLOR, MUTED_COLOR, GRID_COLOR, ACCENT_COLOR = "#1f2328", "#656d76", "#e4e2dd", "#0b62c4"
# For keys, which may contain $ or a backslash.
LITERAL_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure that displays in a notebook without pyplot."""

    def __init__(self, width: float, height: float) -> None:
        """Create a figure of `width` by `height` inches."""
        super().__init__((width, height), dpi=110, layout="constrained")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure to `path` (.png, .svg or .pdf). Overwrites only a file that imgindex drew."""
        path = Path(path)
        output_files.check_output_path(path, FIGURE_SUFFIXES)
        path.write_bytes(self._encode_figure(path.suffix[1:].lower()))

    def _repr_png_(self) -> bytes:
        """Return the figure as PNG bytes, for IPython."""
        return self._encode_figure("png")

    def _encode_figure(self, format: str) -> bytes:
        """Return the figure encoded in `format`, with `CREATOR_TAG` in its metadata."""
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
            self.savefig(buffer, format=format, metadata={"Creator": output_files.CREATOR_TAG})
        return buffer.getvalue()


def style_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    """Apply the shared style to `axes`, and set its `title`, `x_label` and `y_label`."""
    axes.set_title(title, loc="left", fontsize=11, color=TEXT_COLOR)
    axes.set_xlabel(x_label, color=MUTED_COLOR)
    axes.set_ylabel(y_label, color=MUTED_COLOR)
    axes.tick_params(which="both", colors=MUTED_COLOR, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED_COLOR)
    axes.grid(color=GRID_COLOR, linewidth=0.6)
    axes.set_axisbelow(True)


def set_cluster_count_axis(axes: Axes) -> None:
    """Give `axes` a logarithmic x axis of cluster counts, descending as in the merge order."""
    axes.set_xscale("log")
    axes.xaxis.set_inverted(True)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
