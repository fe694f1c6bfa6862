"""Goldberger, Gordon and Greenspan's experiments, and the index's own measures, on labeled images."""

import os
import tempfile

from imgindex import open_index
from imgindex.core.progress import Progress, ProgressCallback, ignore_progress
from imgindex.evaluation import clustering, dataset, retrieval
from imgindex.evaluation.results import Clustering, Evaluation, Experiment, Retrieval

__all__ = ["Clustering", "Evaluation", "Experiment", "Retrieval", "evaluate"]


def evaluate(folder: str | os.PathLike[str], progress: ProgressCallback | None = None) -> Evaluation:
    """Score clustering and retrieval against the classes that the subdirectories of `folder` define.

    `progress`, if given, is called with a `Progress` during each stage. Raises `UsageError` unless there are
    at least two classes, and two readable images in one of them.
    """
    progress = progress or ignore_progress
    sample = dataset.sample_dataset(os.path.abspath(folder))
    with (
        tempfile.TemporaryDirectory() as index_directory,
        open_index.open(index_directory, "a", workers=0) as index,
    ):
        images = dataset.load_dataset(sample, index, progress)
        runs: dict[str, clustering.Agglomeration] = {}
        for method, agglomerate in clustering.CLUSTERING_METHODS.items():
            progress(Progress("clustering", len(runs), len(clustering.CLUSTERING_METHODS)))
            runs[method] = agglomerate(images)
        progress(Progress("clustering", len(runs), len(runs)))
        return Evaluation(
            folder=sample.directory,
            found=sample.labeled_count,
            unlabeled=sample.unlabeled_count,
            skipped=images.skipped,
            images=len(images.keys),
            classes=images.classes,
            queries=len(images.query_indices),
            label_bits=clustering.compute_mutual_information(images.labels, images.labels),
            index_bits=clustering.score_index_clusters(images, index),
            clusterings=[clustering.score_clustering(method, run, images) for method, run in runs.items()],
            depths=retrieval.RETRIEVAL_DEPTHS,
            experiments=[
                retrieval.evaluate_mixtures(images, runs),
                retrieval.evaluate_histograms(images, runs),
                retrieval.evaluate_index(images, index, progress),
            ],
        )
