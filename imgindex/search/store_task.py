"""A function of a store that worker processes can run."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from imgindex.storage.store import Store


@dataclass
class StoreTask:
    """A picklable call of `function(store, argument, options)`. A worker reopens the store."""

    store: Store
    function: Callable[[Store, Any, Any], Any]
    options: Any
    batch_id: bytes = field(default_factory=lambda: os.urandom(8))

    def __call__(self, argument: Any) -> Any:
        """Return the result for a job's `argument`."""
        return self.function(self.store, argument, self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the store's directory instead of the open store."""
        return _restore_task, (self.store.directory, self.function, self.options, self.batch_id)


def _restore_task(directory: Path, function: Callable[..., Any], options: Any, batch_id: bytes) -> StoreTask:
    """Unpickle the task of `batch_id`, which calls `function` with `options` on the index at `directory`."""
    return StoreTask(_open_store(directory, batch_id), function, options, batch_id)


@lru_cache(maxsize=1)
def _open_store(directory: Path, batch_id: bytes) -> Store:
    """Return a read-only store for `directory`, cached for the batch `batch_id`.

    The cache lasts one batch because another index may have replaced this one by the next.
    """
    return Store(directory, is_writable=False, timeout=0)
