"""Reading the vector column group."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import UsageError
from imgindex.features.column_groups import State
from imgindex.features.vectors import VECTOR_GROUP, VectorModel, Vectors, dequantize_vectors
from imgindex.storage import catalog, groups
from imgindex.storage.transactions import Snapshot

BATCH_COMPONENT_COUNT = 1 << 20  # of the vectors that are converted at once, which then fit in the CPU cache
MISSING_VECTOR_HINT = "run `imgindex embed`, or store vectors with Index.set_vectors"


def find_model(snapshot: Snapshot) -> VectorModel | None:
    """Return the model of the vectors in `snapshot`, or None if it has no vector group."""
    group = snapshot.manifest.groups.get(VECTOR_GROUP.name)
    return VectorModel.from_parameters(group.parameters) if group else None


def require_model(snapshot: Snapshot) -> VectorModel:
    """Return the model of the vectors in `snapshot`, or raise `UsageError` if it has no vector group."""
    model = find_model(snapshot)
    if model is None:
        raise UsageError(f"{snapshot.directory} has no vectors: {MISSING_VECTOR_HINT}")
    return model


def find_vector(snapshot: Snapshot, row: int) -> Vectors | None:
    """Return the (width,) vector of `row` in `snapshot` as it was given, or None. Verifies its checksum."""
    record = groups.find_record(snapshot, VECTOR_GROUP.name, row)
    if record is None or record["state"][0] != State.PRESENT:
        return None
    return dequantize_vectors(record, require_model(snapshot).width, normalize=False)[0]


def select_record_ids(snapshot: Snapshot, rows: NDArray[np.uint32] | None = None) -> groups.IdArray:
    """Return the ascending ids of the vectors of `rows` in `snapshot`, or by default of all live rows."""
    record_ids, record_rows = snapshot.get_cached("vector ids", _list_records)
    if rows is None:
        return record_ids
    is_selected = np.zeros(snapshot.manifest.row_count + 1, bool)
    is_selected[rows] = True
    return record_ids[is_selected.take(record_rows, mode="clip")]  # a damaged row may be out of range


def _list_records(snapshot: Snapshot) -> tuple[groups.IdArray, NDArray[np.uint32]]:
    """Return the ascending ids of the live vectors in `snapshot`, and the row of each."""
    record_ids = groups.get_present_ids(snapshot, VECTOR_GROUP.name)
    return record_ids, snapshot.get_group_reader(VECTOR_GROUP.name).read_range(
        "row", 0, snapshot.manifest.groups[VECTOR_GROUP.name].record_count
    )[record_ids]


def read_vector_batches(
    snapshot: Snapshot, rows: NDArray[np.uint32] | None = None
) -> Iterator[tuple[NDArray[np.uint32], Vectors]]:
    """Yield (rows, unit vectors) in batches, for those of `rows` that have a vector in `snapshot`.

    By default, that is all live rows. The order is the stored one. No checksum is verified.
    """
    width, reader = require_model(snapshot).width, snapshot.get_group_reader(VECTOR_GROUP.name)
    record_ids, batch_size = (
        select_record_ids(snapshot, rows),
        BATCH_COMPONENT_COUNT // reader.dtype["code"].itemsize,
    )
    for start in range(0, len(record_ids), batch_size):
        batch_ids = record_ids[start : start + batch_size]
        columns = {
            name: reader.read_column(name, batch_ids) for name in ("code", "residual", "scales", "row")
        }
        yield columns["row"], dequantize_vectors(columns, width, normalize=True)


def count_rows_without_vector(snapshot: Snapshot) -> int:
    """Return the number of live rows that have no vector in `snapshot`, which must have the group."""
    vector_count = snapshot.get_pinned("vector count", lambda _: len(select_record_ids(snapshot)))
    return snapshot.manifest.live_row_count - vector_count


def count_keys_without_vector(snapshot: Snapshot) -> int:
    """Return the number of keys whose image has no vector in `snapshot`, which must have the group."""
    manifest, (_, rows) = snapshot.manifest, snapshot.get_cached("vector ids", _list_records)
    if manifest.key_count == manifest.live_row_count:
        return manifest.key_count - len(rows)
    if 2 * len(rows) < manifest.live_row_count:  # some keys share a row, so count those of the smaller set
        return manifest.key_count - _count_keys(snapshot, rows)
    return _count_keys(snapshot, np.setdiff1d(snapshot.get_live_rows(), rows, assume_unique=True))


def _count_keys(snapshot: Snapshot, rows: NDArray[np.uint32]) -> int:
    """Return the number of keys that `rows` have in `snapshot`."""
    return sum(len(catalog.get_row_entries(snapshot, row)) for row in rows.tolist())
