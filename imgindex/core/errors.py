"""Every exception type that the library defines."""

from imgindex.core.reports import AddReport


class Error(Exception):
    """Base class. The message names the cause and, where possible, how to fix it."""


class UsageError(Error, ValueError):
    """An argument is out of range, or contradicts the index's settings."""


class NotFoundError(Error):
    """There is no index at that path."""


class UnknownKeyError(Error, KeyError):
    """The index holds no such key."""

    __str__ = Error.__str__  # KeyError would quote the message


class ImageError(Error):
    """An image cannot be read, or exceeds a limit."""


class MissingExtraError(Error):
    """A feature needs an optional dependency."""

    def __init__(self, feature: str, extra: str) -> None:
        """Record that `feature` requires the package extra named `extra`."""
        super().__init__(feature, extra)
        self.feature, self.extra = feature, extra

    def __str__(self) -> str:
        return (
            f"{self.feature} needs the '{self.extra}' extra: "
            f"run pip install '.[{self.extra}]' in the imgindex source directory"
        )


class ModelError(Error):
    """An embedding model cannot be downloaded, or its cached copy is missing or damaged."""


class ReadOnlyError(Error):
    """A write was attempted on an index that is open for reading."""


class BusyError(Error):
    """Another writer held the lock for longer than the timeout."""


class RefusedError(Error):
    """The operation would probably lose data, so it was not performed."""

    report: AddReport | None = None  # what an add did before its pruning was refused


class DuplicateError(RefusedError):
    """An image was not added, because another key holds a copy of it."""

    def __init__(self, key: str, existing_key: str) -> None:
        """Record that the image given for `key` is a copy of that of `existing_key`."""
        super().__init__(key, existing_key)
        self.key, self.existing_key = key, existing_key

    def __str__(self) -> str:
        return f"cannot add {self.key[:200]}: it is a copy of {self.existing_key[:200]}"


class StorageError(Error):
    """A disk read or write failed. Everything committed is intact."""


class FormatError(Error):
    """The directory is not an index, or has a format that this release cannot read."""


class DamagedError(Error):
    """One of the index's files is missing, truncated or altered."""
