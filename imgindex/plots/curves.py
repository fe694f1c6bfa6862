"""`evaluate`'s results as curves, after Figures 6 to 9 of Goldberger, Gordon and Greenspan."""

import math
import textwrap
from typing import TYPE_CHECKING

from imgindex.core.arguments import validate_arguments
from imgindex.evaluation import Evaluation, Experiment
from imgindex.formatting.labels import format_count
from imgindex.plots.canvas import MUTED_COLOR, TEXT_COLOR, Figure, set_cluster_count_axis, style_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


COLUMN_COUNT = 3
# Okabe and Ito's colors, distinguishable with color blindness. Open markers show curves that coincide.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", TEXT_COLOR, MUTED_COLOR]
MARKERS = ["o", "+", "s", "x", "D", "1", "^", "*"]


@validate_arguments
def evaluation_curves(evaluation: Evaluation) -> Figure:
    """Return a figure of `evaluation`: three clustering panels, then precision-recall per experiment."""
    row_count = 1 + math.ceil(len(evaluation.experiments) / COLUMN_COUNT)
    figure = Figure(4.6 * COLUMN_COUNT, 4.7 * row_count)
    figure.suptitle(
        f"{format_count(evaluation.images, 'image')} in {len(evaluation.classes)} classes", color=TEXT_COLOR
    )
    grid = figure.add_gridspec(2, 1, height_ratios=(1, 1.25 * (row_count - 1)))
    upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _plot_clusterings(upper.subplots(1, COLUMN_COUNT), evaluation)
    upper.legend(
        *upper.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    for number, experiment in enumerate(evaluation.experiments, 1):
        _plot_retrievals(lower.add_subplot(row_count - 1, COLUMN_COUNT, number), experiment)
    return figure


def _plot_clusterings(panels: list[Axes], evaluation: Evaluation) -> None:
    """Plot the label information, feature information and their trade-off of `evaluation` on three
    `panels`.
    """
    label_axes, feature_axes, tradeoff_axes = panels
    for axes in panels:
        axes.set_prop_cycle(color=COLORS)
    for clustering in evaluation.clusterings:
        cluster_counts = range(1, len(clustering.label_bits) + 1)
        label_axes.plot(cluster_counts, clustering.label_bits, label=clustering.method)
        feature_axes.plot(cluster_counts, clustering.feature_bits)
        tradeoff_axes.plot(clustering.image_bits, clustering.feature_bits)
    label_axes.axvline(
        len(evaluation.classes), color=MUTED_COLOR, linestyle=":", label="one cluster for each class"
    )
    style_axes(label_axes, "Information shared with the labels", "clusters left", "bits")
    style_axes(feature_axes, "Information kept about the features", "clusters left", "I(C;Y), bits")
    style_axes(tradeoff_axes, "Relevance against compression", "I(C;X), bits", "I(C;Y), bits")
    set_cluster_count_axis(label_axes)
    set_cluster_count_axis(feature_axes)


def _plot_retrievals(axes: Axes, experiment: Experiment) -> None:
    """Plot precision against recall on `axes` for each retrieval method of `experiment`."""
    axes.set_prop_cycle(color=COLORS, marker=MARKERS)
    for retrieval in experiment.retrievals:
        savings_suffix = f" (saves {retrieval.comparisons_saved:.0%})" if retrieval.comparisons_saved else ""
        axes.plot(
            retrieval.recall,
            retrieval.precision,
            fillstyle="none",
            linewidth=1.2,
            label=retrieval.method + savings_suffix,
        )
    title = experiment.title[0].upper() + experiment.title[1:]
    style_axes(axes, textwrap.fill(title, 48), "recall", "precision")
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False, fontsize=8.5, borderaxespad=0)
