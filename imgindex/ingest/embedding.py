"""Giving an index a model, and its images their vectors, through the backfill."""

import os
import zipfile
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import MissingExtraError, ModelError, UsageError
from imgindex.core.paths import format_os_error, make_absolute
from imgindex.core.progress import ProgressCallback
from imgindex.core.reports import EmbedReport
from imgindex.core.workers import WorkerPool
from imgindex.features.column_groups import State
from imgindex.features.embedding import DEFAULT_MODEL, cache, prepare_model
from imgindex.features.embedding.extra import require_extra
from imgindex.features.extraction import SourceImage
from imgindex.features.vectors import MAX_VECTOR_WIDTH, VECTOR_GROUP, VectorModel
from imgindex.indexes.editor import edit_index
from imgindex.ingest.backfill import Backfill
from imgindex.ingest.backfill_tasks import GroupTask, GroupValue
from imgindex.ingest.vectors import set_vectors
from imgindex.storage import catalog, vectors
from imgindex.storage.filters import EMPTY_FILTER
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot


@dataclass(frozen=True)
class _RequiredVectorTask(GroupTask):
    """Computes vectors on request, so a worker that lacks the model prepares it, or fails the run."""

    def compute_value(self, image: SourceImage, path: str | None) -> GroupValue:
        """Return the vector columns for `image`, which was read from `path`, or raise `ModelError`."""
        value = super().compute_value(image, path)
        if value.state == State.PENDING:
            try:
                prepare_model(VectorModel.from_parameters(self.parameters).name)
            except (MissingExtraError, UsageError) as error:
                raise ModelError(f"a worker cannot run the model: {error}") from error
            value = super().compute_value(image, path)
        if value.state == State.PENDING:
            raise ModelError(f"a worker cannot run the model: {value.error_message}")
        return value


def embed_images(
    store: Store,
    model: str | os.PathLike[str] | None,
    replace_model: bool,
    worker_pool: WorkerPool,
    progress: ProgressCallback,
) -> EmbedReport:
    """Prepare `model`, record it in `store`, and compute the pending vectors on `worker_pool`.

    `model`, `replace_model` and `progress` are the `model`, `replace` and `progress` of `Index.embed_images`.
    """
    store.require_writable()
    require_extra()
    with store.open_snapshot() as snapshot:
        stored_model = vectors.find_model(snapshot)
    info = prepare_model(_select_model(stored_model, model, replace_model), progress)
    if info.vector_width > MAX_VECTOR_WIDTH:
        raise UsageError(f"model's width must be at most {MAX_VECTOR_WIDTH:,}, got {info.vector_width:,}")
    new_model = VectorModel(info.name, info.vector_width, info.fingerprint)
    _record_model(store, new_model, replace_model)
    backfill = Backfill(store)
    # The other tasks run too, since the file is read anyway, and a corrected signature replaces its row.
    backfill.tasks = [task for task in backfill.tasks if task.name != VECTOR_GROUP.name]
    backfill.tasks.append(_RequiredVectorTask(VECTOR_GROUP, new_model.to_parameters()))
    with store.open_snapshot() as snapshot:
        initial_missing_count = vectors.count_keys_without_vector(snapshot)
    report = backfill.run_matching(EMPTY_FILTER, worker_pool, progress)
    with store.open_snapshot() as snapshot:
        missing_count = vectors.count_keys_without_vector(snapshot)
    embedded_count = max(initial_missing_count - missing_count, 0)
    return EmbedReport(info.name, embedded_count, missing_count, report.offline, report.skipped)


def _select_model(
    stored_model: VectorModel | None, model: str | os.PathLike[str] | None, replace_model: bool
) -> str | os.PathLike[str]:
    """Return the model to prepare, given the index's `stored_model` and the requested `model`, if any.

    Raises before any download if the change needs `replace_model`, or if only the index names the model.
    """
    if stored_model is None:
        return model or DEFAULT_MODEL
    if model is None and stored_model.fingerprint is None:
        model = DEFAULT_MODEL
    if model is None:
        # The name is untrusted, unless this user has prepared it before.
        if stored_model.name != DEFAULT_MODEL and not cache.get_model_directory(stored_model.name).is_dir():
            raise cache.make_cache_error(stored_model.name, "is the index's, but is not in the cache")
        return stored_model.name
    # A directory may hold the same weights under another name, which only their fingerprint shows.
    may_be_renamed = os.path.isdir(os.path.expanduser(model)) or os.path.isabs(stored_model.name)
    if model != stored_model.name and not replace_model and not may_be_renamed:
        raise _make_replace_error(stored_model, str(model))
    return model


def _record_model(store: Store, model: VectorModel, replace_model: bool) -> None:
    """Make `model` the model of `store`. Another model's vectors are deleted only if `replace_model`."""
    with edit_index(store) as editor:
        stored_model = vectors.find_model(editor.transaction)
        # Supplied vectors have no fingerprint, so their model's name identifies them.
        if stored_model and (
            stored_model.fingerprint == model.fingerprint or stored_model == model._replace(fingerprint=None)
        ):
            groups = editor.transaction.manifest.groups
            groups[VECTOR_GROUP.name] = replace(
                groups[VECTOR_GROUP.name], parameters=dict(model.to_parameters())
            )
        elif stored_model and not replace_model:
            raise _make_replace_error(stored_model, model.name)
        else:
            editor.create_group(VECTOR_GROUP, model.to_parameters())


def _make_replace_error(stored_model: VectorModel, name: str) -> UsageError:
    """Return the error for the model `name` in an index that has `stored_model`."""
    source = "other weights of that name" if name == stored_model.name else repr(stored_model.name)
    return UsageError(
        f"model is {name!r}, but the index's vectors are from {source}: "
        "to change the model and delete every stored vector, pass --replace (replace=True)"
    )


def import_vectors(
    store: Store, path: str | os.PathLike[str], model_name: str | None, replace_model: bool
) -> EmbedReport:
    """Store the `keys` and `vectors` arrays of the .npz file at `path` in `store`, in one commit.

    `model_name` and `replace_model` are as in `set_vectors`. The default name is that of the index's supplied
    vectors, or else the file's.
    """
    keys, array = _read_npz(path)
    with store.open_snapshot() as snapshot:
        stored_model = vectors.find_model(snapshot)
        keys = [_resolve_key(snapshot, key) for key in keys]
    if model_name is None:
        is_supplied = stored_model and stored_model.fingerprint is None and not replace_model
        model_name = stored_model.name if stored_model and is_supplied else os.path.basename(path)
    set_vectors(store, keys, array, model_name, replace_model)
    with store.open_snapshot() as snapshot:
        has_model = vectors.find_model(snapshot) is not None
        missing_count = (
            vectors.count_keys_without_vector(snapshot) if has_model else snapshot.manifest.key_count
        )
    return EmbedReport(model_name, len(set(keys)), missing_count)


def _resolve_key(snapshot: Snapshot, key: str) -> str:
    """Return `key`, or its absolute path if `snapshot` contains only that form."""
    if key and not catalog.find_entry(snapshot, key) and catalog.find_entry(snapshot, make_absolute(key)):
        return make_absolute(key)
    return key


def _read_npz(path: str | os.PathLike[str]) -> tuple[list[str], NDArray[Any]]:
    """Return the `keys` and `vectors` of the .npz file `path`, without unpickling, or raise `UsageError`."""
    try:
        with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            keys, array = np.asarray(file["keys"]), np.asarray(file["vectors"])
    except (OSError, EOFError, KeyError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        reason = format_os_error(error) if isinstance(error, OSError) else error
        raise UsageError(
            f"cannot read {os.fspath(path)} ({reason}): "
            "write it with numpy.savez(file, keys=list_of_strings, vectors=array)"
        ) from error
    if keys.ndim != 1 or (keys.size and keys.dtype.kind != "U"):
        raise UsageError(f"keys must be a list of strings, got {keys.dtype} of shape {keys.shape}")
    return keys.tolist(), array
