"""Sampling and loading a directory that has one subdirectory for each class."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import ImageError, UsageError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import Skipped
from imgindex.imaging import decode, source
from imgindex.index import Index
from imgindex.ingest.walk import FoundFile, WalkFailure, walk_paths

MAX_SAMPLED_IMAGES = 2000  # the experiments compare every pair; the paper's larger set has 1,460
MAX_SAMPLED_CLASSES = 200  # so that a sample leaves each image others of its class to retrieve
MAX_QUERIES = 1000


@dataclass(frozen=True)
class DatasetSample:
    """The files chosen for scoring, and counts of the files found."""

    directory: str
    labeled_count: int
    unlabeled_count: int
    skipped: list[Skipped]
    class_by_path: dict[str, str]  # each chosen file's class


@dataclass(frozen=True)
class LabeledDataset:
    """The sampled images' labels and features, in the order of `keys`."""

    keys: list[str]
    classes: list[str]
    labels: NDArray[np.intp]  # indices into `classes`
    query_indices: NDArray[np.intp]  # indices into `keys`
    mixtures: NDArray[np.float32]  # (n, 21, 8)
    histograms: NDArray[np.float32]  # (n, bins), rows summing to 1, less the bins that no image uses
    skipped: list[Skipped]


def sample_dataset(directory: str) -> DatasetSample:
    """Find the images under `directory` without decoding any, and sample them evenly by class."""
    if not os.path.isdir(directory):
        raise UsageError(f"{directory} is not a directory")
    paths_by_class: dict[str, list[str]] = defaultdict(list)
    skipped, unlabeled_count = [], 0
    for entry in walk_paths([directory]):
        if isinstance(entry, WalkFailure):
            skipped.append(Skipped(entry.path, entry.reason))
        elif isinstance(entry, FoundFile):
            name, separator, _ = entry.path[len(directory) :].lstrip(os.sep).partition(os.sep)
            if separator:
                paths_by_class[name].append(entry.path)
            else:
                unlabeled_count += 1
    _require_classes(directory, [len(paths) for paths in paths_by_class.values()])

    labeled_count = sum(map(len, paths_by_class.values()))
    rng = np.random.default_rng(0)
    class_names = _shuffle_items(sorted(paths_by_class), rng)
    if labeled_count > MAX_SAMPLED_IMAGES:
        class_names = sorted(class_names, key=lambda name: len(paths_by_class[name]) < 2)[
            :MAX_SAMPLED_CLASSES
        ]
    groups = ([(path, name) for path in _shuffle_items(paths_by_class[name], rng)] for name in class_names)
    return DatasetSample(
        directory,
        labeled_count,
        unlabeled_count,
        skipped,
        dict(sorted(_interleave_groups(groups)[:MAX_SAMPLED_IMAGES])),
    )


def load_dataset(sample: DatasetSample, index: Index, progress: ProgressCallback) -> LabeledDataset:
    """Add `sample` to the empty `index`, reporting to `progress`, and return its labels and features."""
    skipped = sample.skipped + index.add(sample.class_by_path, progress=progress).skipped
    added_keys, histograms = index.keys(), {}
    for done_count, key in enumerate(added_keys, 1):
        try:
            histograms[key] = compute_histogram(decode.decode_image(source.read_content(key)).pixels)
        except ImageError as error:  # it changed after it was added
            skipped.append(Skipped(key, str(error)))
            index.remove([key])
        progress(Progress("counting colors", done_count, len(added_keys)))

    keys = list(histograms)
    classes = sorted({sample.class_by_path[key] for key in keys})
    labels = np.array([classes.index(sample.class_by_path[key]) for key in keys], np.intp)
    _require_classes(sample.directory, np.bincount(labels).tolist())
    rng = np.random.default_rng(0)
    members = (np.flatnonzero(labels == label).tolist() for label in range(len(classes)))
    queries = _interleave_groups(_shuffle_items(group, rng) for group in members if len(group) > 1)[
        :MAX_QUERIES
    ]
    mixtures = np.array([index.signature(key).mixture.packed for key in keys])
    counts = np.array(list(histograms.values()))
    return LabeledDataset(
        keys, classes, labels, np.sort(queries), mixtures, counts[:, counts.any(axis=0)], skipped
    )


def compute_histogram(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the (4096,) fractions of the sRGB `pixels` in 16x16x16 bins."""
    bins = (pixels.reshape(-1, 3) >> 4) @ np.array([256, 16, 1])
    return (np.bincount(bins, minlength=4096) / len(bins)).astype(np.float32)


def _require_classes(directory: str, class_sizes: list[int]) -> None:
    """Raise `UsageError` for `directory` unless `class_sizes` has two classes, one with two images."""
    if len(class_sizes) < 2 or max(class_sizes) < 2:
        raise UsageError(
            f"{directory} needs a subdirectory of readable images for each class: "
            "at least two classes, and at least two images in one of them"
        )


def _shuffle_items[Item](items: list[Item], rng: np.random.Generator) -> list[Item]:
    """Return a copy of `items`, shuffled by `rng`."""
    return [items[i] for i in rng.permutation(len(items))]


def _interleave_groups[Item](groups: Iterable[list[Item]]) -> list[Item]:
    """Return the items of `groups` in round-robin order, so that every prefix is as balanced as possible."""
    return [item for items in zip_longest(*groups) for item in items if item is not None]
