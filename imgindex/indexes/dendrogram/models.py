"""Each unit's stored model: the running average of its images' distributions, times their number."""

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes.dendrogram import features
from imgindex.storage import keyspace
from imgindex.storage.transactions import Snapshot, Transaction, append_crc

MAX_SAMPLE_SIZE = 2048  # images that the features are fitted to


def refit_feature_space(transaction: Transaction) -> None:
    """Fit and store the feature space for the live rows of `transaction`. This invalidates every model."""
    live_rows = transaction.get_live_rows()
    sample = live_rows[np.linspace(0, len(live_rows) - 1, min(len(live_rows), MAX_SAMPLE_SIZE)).astype(int)]
    fitted = features.fit_feature_space(*_read_feature_columns(transaction, sample))
    transaction.put(keyspace.FEATURES, append_crc(fitted.table.tobytes()))


def compute_row_distributions(snapshot: Snapshot, rows: NDArray[np.uint32]) -> NDArray[np.float32]:
    """Return the (n, 384) p(y|x) of `rows`, over the feature space stored in `snapshot`."""
    table = np.frombuffer(snapshot.strip_crc(snapshot.get_required(keyspace.FEATURES)), np.float32).copy()
    return features.compute_feature_distributions(
        features.FeatureSpace(table), *_read_feature_columns(snapshot, rows)
    )


def load_models(snapshot: Snapshot, unit_ids: list[int]) -> NDArray[np.float32]:
    """Return the (n, 384) models of `unit_ids` in `snapshot`."""
    stored = (
        snapshot.strip_crc(snapshot.get_required(keyspace.make_key(keyspace.MODELS, unit_id)))
        for unit_id in unit_ids
    )
    return np.frombuffer(bytearray().join(stored), np.float32).reshape(len(unit_ids), -1)


def save_model(transaction: Transaction, unit_id: int, model: NDArray[np.float32]) -> None:
    """Store the (384,) `model` of `unit_id` in `transaction`."""
    transaction.put(keyspace.make_key(keyspace.MODELS, unit_id), append_crc(model.tobytes()))


def _read_feature_columns(
    snapshot: Snapshot, rows: NDArray[np.uint32]
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Return the (n, 21, 8) mixtures and (n, 128) appearances of `rows` in `snapshot`."""
    return snapshot.row_reader.read_column("mixture", rows), snapshot.row_reader.read_column(
        "appearance", rows
    )
