"""Runs many queries, in worker processes if the batch is long enough."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from imgindex.core.errors import Error, ImageError, MissingExtraError
from imgindex.core.results import Matches
from imgindex.core.workers import Job, WorkerPool
from imgindex.features.extraction import Signature, estimate_memory_bytes
from imgindex.imaging import source
from imgindex.search import query
from imgindex.search.store_task import StoreTask
from imgindex.storage.store import Store


def query_many(
    store: Store,
    images: Iterable[Any],
    options: query.QueryOptions,
    worker_pool: WorkerPool,
    raise_errors: bool,
) -> Iterator[Matches]:
    """Yield the matches in `store` for each of `images`, in order, using `options` and `worker_pool`.

    An unreadable image raises `ImageError` if `raise_errors`, or else gives empty matches with `error` set.
    """
    with store.open_snapshot() as snapshot:
        options.filter.log_warnings(snapshot)  # a worker's log is not shown
    results = worker_pool.map_jobs(
        StoreTask(store, query.query_by_image, options),
        map(_make_job, images),
        expected_job_count=length_hint(images),
    )
    with closing(results):
        for image_index, ((name, read_error), result) in enumerate(results):
            result = read_error or result
            if isinstance(result, ImageError | MissingExtraError):
                if raise_errors:
                    raise ImageError(
                        f"cannot read {name or f'the image at position {image_index}'}: {result}"
                    )
                reason, result = str(result), Matches()
                result.error = reason
            if isinstance(result, Error):
                raise result
            yield result


def is_single_image(images: object) -> bool:
    """Return whether `images` is one image rather than a collection.

    An (N, H, W) array is a stack of gray images, unless its last axis is short enough to be channels.
    """
    if isinstance(images, np.ndarray):
        return images.dtype.kind == "u" and (images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4))
    return isinstance(images, str | bytes | bytearray | os.PathLike | io.IOBase | Image.Image | Signature)


def _make_job(image: Any) -> Job[tuple[str | None, ImageError | None]]:
    """Return the query job for `image`, with the context (path or None, read error or None).

    Workers read paths themselves. Any other image is read here, because it may not be picklable.
    """
    if isinstance(image, str | os.PathLike):
        return Job((os.fsdecode(image), None), Path(os.fsdecode(image)).absolute())
    try:
        content = image if isinstance(image, Signature) else source.read_content(image)
    except ImageError as error:
        return Job((None, error), None)
    return Job((None, None), content, estimate_memory_bytes(content))
