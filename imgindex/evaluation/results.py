"""What `evaluate` returns. C stands for the clusters, X for the images and Y for their features."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from imgindex.core.reports import Skipped

_TABLE_CLUSTER_COUNTS = (2, 5, 10, 20, 50, 100, 200)  # shown in the tables, beside the number of classes


class ReportTable(NamedTuple):
    """A table of formatted cells."""

    title: str
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Clustering:
    """One agglomeration. Item i of each list is for i + 1 clusters."""

    method: str
    label_bits: list[float]  # shared between the clusters and the classes (Figure 6)
    feature_bits: list[float]  # I(C;Y), whose last item is I(X;Y) (Figure 9, Table 1)
    image_bits: list[float]  # I(C;X) (Figure 9)
    natural_count: int  # clusters left when the information loss jumps
    relaxed_bits: float | None  # `label_bits` with a cluster for each class, after relaxation passes

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {
            "method": self.method,
            "label_bits": list(self.label_bits),
            "feature_bits": list(self.feature_bits),
            "image_bits": list(self.image_bits),
            "natural_count": self.natural_count,
            "relaxed_bits": self.relaxed_bits,
        }


@dataclass(frozen=True)
class Retrieval:
    """One way of searching, averaged over the queries. The lists follow `Evaluation.depths`."""

    method: str
    precision: list[float]
    recall: list[float]
    comparisons_saved: (
        float | None
    )  # as a fraction of an exhaustive search's; None where they are not counted

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {
            "method": self.method,
            "precision": list(self.precision),
            "recall": list(self.recall),
            "comparisons_saved": self.comparisons_saved,
        }


@dataclass(frozen=True)
class Experiment:
    """Retrieval methods that are compared with each other."""

    title: str
    retrievals: list[Retrieval]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {"title": self.title, "retrievals": [retrieval.to_json() for retrieval in self.retrievals]}


@dataclass(frozen=True)
class Evaluation:
    """The results of all experiments on one labeled directory."""

    folder: str
    found: int  # image files in the class directories
    unlabeled: int  # image files outside those directories, which are excluded
    skipped: list[Skipped]
    images: int  # those scored
    classes: list[str]
    queries: int
    label_bits: float  # the entropy of the classes, which is the most that clusters can share with them
    index_bits: float  # what `Index.clusters` shares with them, given their number
    clusterings: list[Clustering]
    depths: list[int]  # numbers of images retrieved
    experiments: list[Experiment]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {
            "folder": self.folder,
            "found": self.found,
            "unlabeled": self.unlabeled,
            "skipped": [skipped.to_json() for skipped in self.skipped],
            "images": self.images,
            "classes": list(self.classes),
            "queries": self.queries,
            "label_bits": self.label_bits,
            "index_bits": self.index_bits,
            "clusterings": [clustering.to_json() for clustering in self.clusterings],
            "depths": list(self.depths),
            "experiments": [experiment.to_json() for experiment in self.experiments],
        }

    def tables(self) -> list[ReportTable]:
        """Return the results as formatted tables, in display order."""
        return [
            self._make_summary_table(),
            self._make_label_table(),
            *(self._make_retrieval_table(experiment) for experiment in self.experiments),
            self._make_feature_table(),
        ]

    @property
    def _cluster_counts(self) -> list[int]:
        """The cluster counts that the tables show, ascending."""
        return sorted({len(self.classes), *(count for count in _TABLE_CLUSTER_COUNTS if count < self.images)})

    def _make_summary_table(self) -> ReportTable:
        """Return the table of image counts and label entropy."""
        is_sampled = self.images + len(self.skipped) < self.found
        rows = [
            ["Images found", f"{self.found:,}"],
            ["Images scored" + (", sampled evenly by class" if is_sampled else ""), f"{self.images:,}"],
            ["Skipped as unreadable", f"{len(self.skipped):,}"],
            ["Left out, being in no class folder", f"{self.unlabeled:,}"],
            ["Classes", f"{len(self.classes):,}"],
            ["Queries", f"{self.queries:,}"],
            ["Bits in the labels", f"{self.label_bits:.2f}"],
            [f"Bits shared with the index's {len(self.classes)} clusters", f"{self.index_bits:.2f}"],
        ]
        return ReportTable("The collection", ["Measure", "Value"], rows)

    def _make_label_table(self) -> ReportTable:
        """Return the table of mutual information between clusters and labels (Figure 6)."""
        rows = [
            [
                clustering.method,
                *(f"{clustering.label_bits[count - 1]:.2f}" for count in self._cluster_counts),
                "" if clustering.relaxed_bits is None else f"{clustering.relaxed_bits:.2f}",
            ]
            for clustering in self.clusterings
        ]
        columns = ["Method", *map(str, self._cluster_counts), f"{len(self.classes)}, relaxed"]
        return ReportTable("Bits shared with the labels, by number of clusters (Figure 6)", columns, rows)

    def _make_retrieval_table(self, experiment: Experiment) -> ReportTable:
        """Return the table of precision, recall and comparisons saved for `experiment`."""
        rows = [
            [
                retrieval.method,
                *(f"{p:.2f}/{r:.2f}" for p, r in zip(retrieval.precision, retrieval.recall, strict=True)),
                "" if retrieval.comparisons_saved is None else f"{retrieval.comparisons_saved:.0%}",
            ]
            for retrieval in experiment.retrievals
        ]
        columns = ["Search", *(f"At {depth}" for depth in self.depths), "Saved"]
        return ReportTable(f"Precision/recall: {experiment.title}", columns, rows)

    def _make_feature_table(self) -> ReportTable:
        """Return the table of I(C;Y) and I(C;X) by cluster count (Figure 9, Table 1)."""
        rows = [
            [
                clustering.method,
                *(
                    f"{clustering.feature_bits[n - 1]:.2f}/{clustering.image_bits[n - 1]:.2f}"
                    for n in self._cluster_counts
                ),
                f"{clustering.feature_bits[-1]:.2f}",
            ]
            for clustering in self.clusterings
        ]
        columns = ["Method", *map(str, self._cluster_counts), "I(X;Y)"]
        return ReportTable("I(C;Y)/I(C;X) in bits, by number of clusters (Figure 9, Table 1)", columns, rows)
