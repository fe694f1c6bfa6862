"""The `Index` methods that compute, store and read vectors."""

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.core.reports import EmbedReport
from imgindex.core.type_aliases import Executor
from imgindex.core.workers import WorkerPool
from imgindex.index.base import IndexBase
from imgindex.search import semantic
from imgindex.storage.filters import PathLike


class VectorMethods(IndexBase):
    """A part of `Index`."""

    def embed_images(
        self,
        model: PathLike | None = None,
        *,
        replace: bool = False,
        from_file: PathLike | None = None,
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
    ) -> EmbedReport:
        """Give each indexed file a vector, committing every few seconds. Later adds keep them current.

        - `model`: a name on Hugging Face or a directory. The default is the index's, or else SigLIP 2.
          It is downloaded and converted unless it is in the cache.
        - `replace`: if the index has another model, delete all of its vectors instead of raising.
        - `from_file`: an .npz file whose `keys` and `vectors` are stored as by `set_vectors`. No model runs.
        - `executor`: runs the model instead of the local worker processes.
        - `progress`: called with each `Progress`.
        """
        from imgindex.ingest import embedding

        if from_file is not None:
            name = None if model is None else os.fspath(model)
            return embedding.import_vectors(self._store, from_file, name, replace)
        worker_pool = WorkerPool(self._worker_count, executor)
        return embedding.embed_images(self._store, model, replace, worker_pool, progress or ignore_progress)

    def set_vectors(
        self, keys: Iterable[PathLike], vectors: ArrayLike, *, model: str, replace: bool = False
    ) -> None:
        """Store a vector for each of `keys`, in one commit. After an error, nothing has changed.

        - `keys`: stored keys. Those of one image share a vector, so different ones raise `RefusedError`.
        - `vectors`: a (len(keys), width) array, with a width up to 4,096. Each must be finite and not zero.
        - `model`: a name for the source of the vectors. An index has one model and one width.
        - `replace`: if the index has another model or width, delete all of its vectors instead of raising.
        """
        from imgindex.ingest.vectors import set_vectors

        set_vectors(self._store, _list_keys(keys), vectors, model, replace)

    def get_vectors(self, keys: Iterable[PathLike], *, allow_missing: bool = False) -> NDArray[np.float32]:
        """Return the (len(keys), width) vectors of `keys`, each within 0.01% of its norm of the one stored.

        A key without a vector raises `UsageError` or, with `allow_missing`, gets a row of NaNs.
        """
        key_list = _list_keys(keys)
        with self._store.open_snapshot() as snapshot:
            return semantic.load_vectors(snapshot, key_list, allow_missing)


def _list_keys(keys: Iterable[PathLike]) -> list[str]:
    """Return `keys`, which may be a single key, as a list of plain strings."""
    return [str(os.fspath(key)) for key in ([keys] if isinstance(keys, str | os.PathLike) else keys)]
