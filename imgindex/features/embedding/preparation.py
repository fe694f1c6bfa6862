"""Puts a model into the cache, atomically and under a lock."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imgindex.core.errors import Error, ModelError, StorageError, UsageError
from imgindex.core.paths import format_os_error, make_absolute
from imgindex.core.progress import Progress, ProgressCallback, ignore_progress
from imgindex.features.embedding import cache
from imgindex.features.embedding.extra import require_extra


class _CallbackInterrupt(BaseException):
    """Carries a progress callback's exception past the handlers that translate errors."""


def prepare_model(
    model: str | os.PathLike[str] = cache.DEFAULT_MODEL, progress: ProgressCallback = ignore_progress
) -> cache.ModelInfo:
    """Make `model` loadable under the `name` of the returned info, and report the work to `progress`.

    `model` is a checkpoint's directory, or a name on Hugging Face. It is downloaded and converted only if the
    cached copy is missing or damaged, or the directory's files have changed.
    """
    require_extra()
    path = make_absolute(os.path.expanduser(model))
    is_local = not isinstance(model, str) or model.startswith((".", "~")) or os.path.isabs(model)
    is_local = is_local or os.path.isdir(path)
    name = path if is_local else str(model)

    def report_progress(state: Progress) -> None:
        """Pass `state` to the caller's callback."""
        try:
            progress(state)
        except Exception as error:
            raise _CallbackInterrupt(error) from error

    try:
        signature = _compute_source_signature(name) if os.path.isdir(path) else None
        if info := _find_intact_model(name, signature):  # before locking, which needs write access
            return info
        if is_local and not signature:
            raise UsageError(f"model must be an existing directory, got {name!r}")
        with _lock_model(name):
            return _find_intact_model(name, signature) or _install_model(name, signature, report_progress)
    except _CallbackInterrupt as interrupt:
        raise interrupt.args[0] from None
    except OSError as error:
        raise StorageError(
            f"cannot prepare model {name!r}: {format_os_error(error)} "
            f"({error.filename or cache.get_model_directory(name).parent}): free some space, correct the "
            "permissions, or set IMGINDEX_MODEL_CACHE to another directory"
        ) from error


def _compute_source_signature(directory: str) -> str:
    """Return the names, sizes and modification times of the checkpoint's files in `directory`."""
    from imgindex.features.embedding.checkpoint import select_files

    stat_by_file = {
        file_name: Path(directory, file_name).stat()
        for file_name in select_files(directory, os.listdir(directory))
    }
    return " ".join(f"{key}:{value.st_size}:{value.st_mtime_ns}" for key, value in stat_by_file.items())


def _find_intact_model(name: str, source_signature: str | None) -> cache.ModelInfo | None:
    """Return the info of model `name` if its cached copy is intact and matches any `source_signature`."""
    with suppress(ModelError):
        manifest = cache.read_manifest(name)
        if source_signature in (None, manifest.source_signature):
            cache.verify_files(manifest, manifest.crc_by_file)
            return manifest.info
    return None


@contextmanager
def _lock_model(name: str) -> Iterator[None]:
    """Exclude other threads and processes from preparing model `name`. A kill releases the lock."""
    import filelock

    lock = filelock.FileLock(cache.get_model_directory(name).with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        logging.getLogger("imgindex").info("Waiting for another process to prepare %s", name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _install_model(name: str, source_signature: str | None, progress: ProgressCallback) -> cache.ModelInfo:
    """Convert model `name` into the cache, downloading it if it has no `source_signature`.

    Reports to `progress`, and returns the info. Nothing is flushed: checksums detect a write lost in a crash.
    """
    from imgindex.features.embedding.checkpoint import Checkpoint, make_unsupported_error
    from imgindex.features.embedding.conversion import convert_checkpoint

    directory = cache.get_model_directory(name)
    download_directory, staging_directory = directory.with_suffix(".download"), directory.with_suffix(".tmp")
    shutil.rmtree(staging_directory, ignore_errors=True)
    if not source_signature:
        from imgindex.features.embedding.download import download_checkpoint

        download_checkpoint(name, download_directory, progress)
    staging_directory.mkdir()
    try:
        checkpoint = Checkpoint(name, Path(name) if source_signature else download_directory)
        manifest = convert_checkpoint(checkpoint, staging_directory, source_signature, progress)
        shutil.rmtree(directory, ignore_errors=True)
        staging_directory.rename(directory)
    except Error, OSError:
        raise
    except Exception as error:  # safetensors, SentencePiece and ONNX Runtime share no base class
        shutil.rmtree(download_directory, ignore_errors=True)
        reason = f"its files cannot be converted ({error!r}); if they are damaged, download them again"
        raise make_unsupported_error(name, reason) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    shutil.rmtree(download_directory, ignore_errors=True)
    return manifest.info
