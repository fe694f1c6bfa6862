"""Query vectors from text and images, and the part of the `auto` ranking that uses vectors."""

import logging
import math

import numpy as np
from numpy.typing import ArrayLike

from imgindex.core.errors import ModelError, UsageError
from imgindex.features.extraction import Embedding, Signature, SourceImage
from imgindex.features.vectors import Vectors, check_vector, convert_to_array
from imgindex.storage import catalog, vectors
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

# A text's cosines with images vary about half as much as an image's do. On Caltech-101, with an image of one
# class and the name of another, this weight gives each class about half of the top ten.
TEXT_WEIGHT = 2.0
# Relative to a text. There it removes 82% of the unwanted class from the top 20, and precision does not fall.
NEGATIVE_TEXT_WEIGHT = 0.5
# Of the two smallest visual distances. On Caltech-101, 15 of 23 undetected copies that rank first visually
# are under it, and it lowers precision at 10 from 0.827 to 0.823.
MAX_DISTINCT_MATCH_RATIO = 0.85

logger = logging.getLogger("imgindex")


def sum_query_terms(
    store: Store, text: str | None, negative_text: str | None, vector: ArrayLike | None
) -> Vectors:
    """Return the weighted sum of the unit vectors of `text`, `negative_text` and `vector` for `store`.

    Those that are None are omitted. An image's unit vector can be added to the result.
    """
    with store.open_snapshot() as snapshot:
        model = vectors.require_model(snapshot)
    total = np.zeros(model.width, np.float32)
    if vector is not None:
        array = convert_to_array(vector, "vector").astype(np.float64)
        if array.shape != total.shape:
            raise UsageError(
                f"vector must have the shape {total.shape} of the index's model, got {array.shape}"
            )
        check_vector(array, "vector")
        total += normalize_vector(array)
    for name, value, weight in (("text", text, 1), ("negative_text", negative_text, -NEGATIVE_TEXT_WEIGHT)):
        if value is not None:
            if not isinstance(value, str) or not value.strip():
                raise UsageError(f"{name} must be a string with at least one word, got {value!r:.80}")
            total += TEXT_WEIGHT * weight * model.encode_text(value)
    return total


def normalize_vector(vector: np.ndarray) -> np.ndarray:
    """Return the nonzero `vector` scaled to unit length."""
    return vector / np.linalg.norm(vector.astype(np.float64))


def load_or_compute_embedding(
    store: Store, image: SourceImage, content_id: bytes, is_required: bool
) -> Embedding | None:
    """Return the vector that `store` has for `content_id`, or else that of `image`, if `store` has a model.

    If the model cannot run, raises its error if `is_required`, and otherwise returns None.
    """
    with store.open_snapshot() as snapshot:
        model = vectors.find_model(snapshot)
        if model is None or model.fingerprint is None or not (is_required or can_run_model(snapshot)):
            return None
        vector = _find_stored_vector(snapshot, content_id)
    try:
        return Embedding(model.fingerprint, model.encode_image(image) if vector is None else vector)
    except ModelError as error:
        if is_required:
            raise
        logger.warning("ranking without vectors, because %s", error)
        return None


def _find_stored_vector(snapshot: Snapshot, content_id: bytes) -> Vectors | None:
    """Return the vector of the image with `content_id` in `snapshot`, or None."""
    row = catalog.find_row_by_content(snapshot, content_id)
    return None if row is None else vectors.find_vector(snapshot, row)


def can_run_model(snapshot: Snapshot) -> bool:
    """Return whether `snapshot` has a model that is installed and cached here. Cached per commit."""
    return snapshot.get_pinned("can run model", _check_model)


def _check_model(snapshot: Snapshot) -> bool:
    """Compute `can_run_model` for `snapshot`, and warn if its model could run on another installation."""
    model = vectors.find_model(snapshot)
    if model is None or model.fingerprint is None:
        return False
    if problem := model.find_problem():
        logger.warning("ranking without vectors, because %s", problem)
    return not problem


def find_query_vector(snapshot: Snapshot, signature: Signature) -> Vectors | None:
    """Return the vector that `snapshot` stores for `signature`, or else the one that it carries, or None."""
    model, vector = vectors.require_model(snapshot), _find_stored_vector(snapshot, signature.content_id)
    if vector is None and signature.embedding and signature.embedding.fingerprint == model.fingerprint:
        return signature.embedding.vector
    return vector


def load_query_vector(snapshot: Snapshot, signature: Signature) -> Vectors:
    """Return `find_query_vector` for `snapshot` and `signature`, or raise `UsageError` if there is none."""
    vector = find_query_vector(snapshot, signature)
    if vector is None:
        raise UsageError(
            f"the index has no vector from {vectors.require_model(snapshot).name!r} for the query image: "
            f"query with vector=, or {vectors.MISSING_VECTOR_HINT}"
        )
    return vector


def merge_rankings(
    snapshot: Snapshot, visual_distances: dict[int, float], cosine_distances: dict[int, float]
) -> dict[int, float]:
    """Return, by row, the copies in `visual_distances`, and then the others at 1 + `cosine_distances`.

    A visually similar row that has no vector in `snapshot` keeps its rank: it takes the distance of the row
    that has that rank by vector. So does the visually nearest if it stands out, as it may be a copy.
    """
    copy_distances = {row: distance for row, distance in visual_distances.items() if distance < 1}
    distances = {row: 1 + distance for row, distance in cosine_distances.items() if row not in copy_distances}
    ranked_distances = sorted(distances.values())
    similar_rows = sorted(visual_distances.keys() - copy_distances, key=visual_distances.__getitem__)
    if len(similar_rows) > 1 and ranked_distances:
        first_distance, second_distance = (visual_distances[row] - 1 for row in similar_rows[:2])
        is_distinct = first_distance < MAX_DISTINCT_MATCH_RATIO * second_distance
        if is_distinct and distances.get(similar_rows[0]) != ranked_distances[0]:
            distances[similar_rows[0]] = max(math.nextafter(ranked_distances[0], 0), 1.0)
    if vectors.count_rows_without_vector(snapshot):
        for rank, row in enumerate(similar_rows):
            if row not in distances and vectors.find_vector(snapshot, row) is None:
                distances[row] = (ranked_distances[: rank + 1] or [visual_distances[row]])[-1]
    return distances | copy_distances


def warn_about_missing_vectors(snapshot: Snapshot) -> None:
    """Warn, once per commit, if `snapshot` has images that an operation on vectors omits."""
    snapshot.get_pinned("warned about vectors", _log_missing_vectors)


def _log_missing_vectors(snapshot: Snapshot) -> bool:
    """Log the warning of `warn_about_missing_vectors` for `snapshot`, and return True for the cache."""
    if missing_count := vectors.count_rows_without_vector(snapshot):
        logger.warning(
            "omitting the images that have no vector, %s of %s: %s",
            f"{missing_count:,}",
            f"{snapshot.manifest.live_row_count:,}",
            vectors.MISSING_VECTOR_HINT,
        )
    return True
