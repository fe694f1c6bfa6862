"""The state and the argument checks that the parts of `Index` share."""

from types import FunctionType
from typing import Self

from imgindex.core.arguments import validate_arguments
from imgindex.core.errors import DamagedError, UsageError
from imgindex.core.type_aliases import OnError
from imgindex.storage.store import Store


class IndexBase:
    """Owns the store and closes it."""

    def __init_subclass__(cls) -> None:
        """Make each public method of `cls` validate its arguments.

        `query` validates its own only after a failure, which costs a valid call nothing.
        """
        for name, method in list(vars(cls).items()):
            if isinstance(method, FunctionType) and not name.startswith("_") and name != "query":
                setattr(cls, name, validate_arguments(method))

    def __init__(self, store: Store, workers: int | None, created: bool) -> None:
        """Wrap `store`. `workers` is as in `imgindex.open`; `created` is whether opening created it."""
        self._store, self._worker_count = store, workers
        self.path, self.settings = store.directory, store.settings
        self.created = created  # whether opening it created it
        self.is_writable = store.is_writable  # false in mode "r"

    def close(self) -> None:
        """Release the index's files. Later calls raise `UsageError`."""
        self._store.close()

    def reopen_if_replaced(self) -> bool:
        """Switch to the index that is now at `path`, if the open one was deleted, moved or replaced.

        Returns whether it switched. Raises `NotFoundError` while there is no index there.
        """
        store = self._store
        try:
            store.verify_identity()
        except DamagedError:
            self._store = Store(self.path, store.is_writable, store.timeout)
            self.settings = self._store.settings
        return self._store is not store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<imgindex.Index at {str(self.path)!r}>"


def should_raise(on_error: OnError) -> bool:
    """Return whether `on_error` is "raise". Raise `UsageError` if it is not a valid value."""
    if on_error not in ("raise", "report"):
        raise UsageError(f"on_error must be 'raise' or 'report', got {on_error!r}")
    return on_error == "raise"
