"""Indexes of placeholder images with vectors, and a float64 reference search."""

import numpy as np
from synthetic_images import make_test_image

from imgindex.features.record import compute_checksums
from imgindex.indexes.editor import edit_index
from imgindex.storage.catalog import CatalogEntry


def add_placeholder_images(index, image_count):
    """Add rows that differ only in their content ids, without decoding, and return their keys."""
    records = index.describe(make_test_image(0)).record.repeat(image_count)
    with edit_index(index._store) as editor:
        first_row = editor.transaction.manifest.row_count
        records["source"]["digest"] = np.random.default_rng(first_row).integers(256, size=(image_count, 32))
        records["checksum"] = compute_checksums(records)
        editor.append_records(records)
        keys = [f"{row:05}" for row in range(first_row, first_row + image_count)]
        for row, key in enumerate(keys, first_row):
            editor.insert_entry(CatalogEntry(key, row, {"shard": row % 3}, None))
    return keys


def make_clustered_vectors(vector_count, width, seed=0):
    """Return vectors around 40 fixed centers, with a common offset and one large component."""
    centers = np.random.default_rng(width).normal(size=(40, width)) + 1
    centers[:, 0] *= 8
    rng = np.random.default_rng(seed)
    return centers[rng.integers(40, size=vector_count)] + 0.7 * rng.normal(size=(vector_count, width))


def make_labeled_vectors(vector_count, class_count):
    """Return vectors in well-separated classes, and their labels, which cycle from 0."""
    rng, labels = np.random.default_rng(0), np.arange(vector_count) % class_count
    return rng.normal(size=(class_count, 64))[labels] + 0.4 * rng.normal(size=(vector_count, 64)), labels


def compute_cosine_distances(vectors, query):
    return 1 - vectors @ query / np.linalg.norm(vectors, axis=1) / np.linalg.norm(query)


def measure_recall(index, keys, vectors, queries, **options):
    """Return the fraction of each query's ten nearest `vectors` that `index` finds."""
    hit_count = 0
    for query in queries:
        expected_keys = {keys[i] for i in compute_cosine_distances(vectors, query).argsort()[:10]}
        hit_count += len(expected_keys & {match.key for match in index.query(vector=query, **options)})
    return hit_count / (10 * len(queries))
