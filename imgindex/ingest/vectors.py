"""Storing vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imgindex.core.errors import RefusedError, UsageError
from imgindex.features import vectors as vector_columns
from imgindex.features.column_groups import SUPPLIED_VERSION
from imgindex.features.vectors import MAX_NORM, MAX_VECTOR_WIDTH, MIN_NORM, VECTOR_GROUP, VectorModel
from imgindex.indexes.editor import IndexEditor, edit_index
from imgindex.storage import catalog, groups
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot
from imgindex.storage.vectors import BATCH_COMPONENT_COUNT, find_model, find_vector

MAX_MODEL_NAME_LENGTH = 1024
MAX_RELATIVE_DIFFERENCE = 0.01  # between vectors that count as equal; covers float16 inference noise
BATCHES_PER_WRITE = 32  # each write syncs a file


def set_vectors(store: Store, keys: list[str], vectors: ArrayLike, model_name: str, replace: bool) -> None:
    """Store `vectors`, one for each of `keys`, in one commit to `store`, or raise and change nothing.

    `model_name` and `replace` are the `model` and `replace` of `Index.set_vectors`.
    """
    store.require_writable()
    if not (
        isinstance(model_name, str)
        and model_name.isprintable()
        and 0 < len(model_name) <= MAX_MODEL_NAME_LENGTH
    ):
        raise UsageError(
            f"model must be 1 to {MAX_MODEL_NAME_LENGTH:,} printable characters, got {model_name!r:.80}"
        )
    array = vector_columns.convert_to_array(vectors, "vectors")
    if not keys and not array.size:
        return
    _check_vectors(keys, array)
    with edit_index(store) as editor:
        transaction, model = editor.transaction, VectorModel(model_name, array.shape[1])
        rows = [catalog.require_entry(transaction, key).row for key in keys]
        stored_model = find_model(transaction)
        if stored_model is None or (stored_model.name, stored_model.width) != (model.name, model.width):
            if stored_model and not replace:
                raise _make_model_error(stored_model, model)
            editor.create_group(VECTOR_GROUP, model.to_parameters())
        index_by_row = _select_vector_for_each_row(transaction, keys, rows, array)
        put_vectors(editor, list(index_by_row), array, list(index_by_row.values()))


def put_vectors(
    editor: IndexEditor,
    rows: Sequence[int],
    vectors: NDArray[Any],
    indices: Sequence[int] | None = None,
    version: int = SUPPLIED_VERSION,
) -> None:
    """Store (n, width) `vectors`, or those at `indices`, as the vectors of `rows`, through `editor`.

    The group must exist, and each vector must pass `check_vector`. `version` is that of the records.
    """
    group = editor.transaction.manifest.groups[VECTOR_GROUP.name]
    selected_indices = np.arange(len(rows)) if indices is None else np.asarray(indices)
    batch_size = BATCH_COMPONENT_COUNT // group.dtype["code"].itemsize
    for first in range(0, len(rows), BATCHES_PER_WRITE * batch_size):
        records = groups.make_records(group, rows[first : first + BATCHES_PER_WRITE * batch_size], version)
        for start in range(0, len(records), batch_size):
            batch = vectors[selected_indices[first + start : first + start + batch_size]]
            for name, values in vector_columns.quantize_vectors(batch).items():
                records[name][start : start + batch_size] = values
        editor.put_records(VECTOR_GROUP.name, records)


def _check_vectors(keys: list[str], vectors: NDArray[Any]) -> None:
    """Raise `UsageError` unless `vectors` holds one valid vector for each of `keys`."""
    if vectors.ndim != 2 or len(vectors) != len(keys):
        raise UsageError(
            f"vectors must have the shape ({len(keys)}, width), a row for each key, got {vectors.shape}"
        )
    if not 1 <= vectors.shape[1] <= MAX_VECTOR_WIDTH:
        raise UsageError(
            f"vectors must have a width from 1 to {MAX_VECTOR_WIDTH:,}, got {vectors.shape[1]:,}"
        )
    norms = vector_columns.compute_norms(vectors)
    for index in np.flatnonzero(~((norms >= MIN_NORM) & (norms <= MAX_NORM))):
        vector_columns.check_vector(vectors[index], f"the vector of {keys[index]!r}")


def _make_model_error(stored_model: VectorModel, model: VectorModel) -> UsageError:
    """Return the error for vectors of `model` in an index that has `stored_model`."""
    difference = (
        f"model is {model.name!r}, but the index's vectors are from {stored_model.name!r}"
        if model.name != stored_model.name
        else f"vectors have width {model.width:,}, but the index's have {stored_model.width:,}"
    )
    return UsageError(f"{difference}: to change the model and delete every stored vector, pass replace=True")


def _select_vector_for_each_row(
    snapshot: Snapshot, keys: list[str], rows: list[int], vectors: NDArray[Any]
) -> dict[int, int]:
    """Return the index of each distinct row's vector, given the `rows` and `vectors` of `keys`.

    Raises `RefusedError` if a row would lose a different vector: one in `vectors`, or one in `snapshot` that
    also belongs to a key that is not in `keys`.
    """
    index_by_row: dict[int, int] = {}
    for index, row in enumerate(rows):
        first = index_by_row.setdefault(row, index)
        if first != index and not _are_equal(vectors[first], vectors[index]):
            subject = (
                f"{keys[index]!r} is repeated"
                if keys[first] == keys[index]
                else f"{keys[first]!r} and {keys[index]!r} are the same image"
            )
            raise RefusedError(
                f"{subject} with different vectors, but an image has one vector: omit one of them"
            )
    if snapshot.manifest.key_count > snapshot.manifest.live_row_count:
        given_keys = set(keys)
        for row, index in index_by_row.items():
            other_keys = [
                entry.key for entry in catalog.get_row_entries(snapshot, row) if entry.key not in given_keys
            ]
            stored_vector = find_vector(snapshot, row) if other_keys else None
            if stored_vector is not None and not _are_equal(stored_vector, vectors[index]):
                raise RefusedError(
                    f"{keys[index]!r} is the same image as {other_keys[0]!r}, which has a different vector: "
                    "omit it, or give all of the image's keys the new vector in one call"
                )
    return index_by_row


def _are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Return whether the vectors `first` and `second` differ by at most `MAX_RELATIVE_DIFFERENCE`."""
    reference = first.astype(np.float64)
    return bool(np.linalg.norm(reference - second) <= MAX_RELATIVE_DIFFERENCE * np.linalg.norm(reference))
