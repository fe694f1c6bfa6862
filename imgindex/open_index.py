"""Finding, creating, opening and repairing an index."""

import os
from pathlib import Path
from typing import Any

from imgindex.core.arguments import validate_arguments
from imgindex.core.errors import DamagedError, RefusedError, UsageError
from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.core.reports import CheckReport
from imgindex.core.settings import Settings
from imgindex.core.type_aliases import OpenMode
from imgindex.index import Index
from imgindex.storage.disk import resolve_path
from imgindex.storage.filters import PathLike
from imgindex.storage.mounts import require_local_file_system
from imgindex.storage.store import Store, create_store


def default_path() -> Path:
    """Return `$IMGINDEX_INDEX` if it is set, or else a directory in the user's data directory."""
    import platformdirs

    return Path(os.environ.get("IMGINDEX_INDEX") or platformdirs.user_data_path("imgindex"))


@validate_arguments
def open(
    path: PathLike | None = None,
    mode: OpenMode = "r",
    *,
    timeout: float = 30,
    workers: int | None = None,
    color_space: str | None = None,
    size: int | None = None,
    tolerance: float | None = None,
    leaf_size: int | None = None,
) -> Index:
    """Open an index, and return it.

    - `path`: its directory, by default `default_path()`.
    - `mode`: "r" to read, "a" to write and create it if it is missing, "r+" to write an existing one.
    - `timeout`: the seconds that a write waits for other writers before raising `BusyError`.
    - `workers`: the number of processes for bulk work. None is one per core; 0 uses the calling process.
    - `color_space`, `size`, `tolerance`, `leaf_size`: the `Settings`, fixed at creation. A value that differs
      from the stored one raises `RefusedError`.
    """
    if not timeout >= 0:
        raise UsageError(f"timeout must be at least 0, got {timeout!r}")
    if workers is not None and workers < 0:
        raise UsageError(f"workers must be at least 0, got {workers!r}")
    directory = resolve_path(default_path() if path is None else path)
    arguments: dict[str, Any] = {
        "color_space": color_space,
        "size": size,
        "tolerance": tolerance,
        "leaf_size": leaf_size,
    }
    explicit_settings = {name: value for name, value in arguments.items() if value is not None}
    settings = Settings(**explicit_settings)
    if mode != "r":
        require_local_file_system(directory)
    created = mode == "a" and create_store(directory, settings, timeout)
    store = Store(directory, mode != "r", timeout)
    for name, stored_value in store.settings.to_json().items():
        if explicit_settings.get(name, stored_value) != stored_value:
            store.close()
            raise RefusedError(
                f"{directory} was created with {name} {stored_value}, which cannot change: "
                f"use a new index for {explicit_settings[name]}"
            )
    return Index(store, workers, created)


@validate_arguments
def repair(
    path: PathLike | None = None, *, timeout: float = 30, progress: ProgressCallback | None = None
) -> CheckReport:
    """Run `Index.check(repair=True)` or, if `data.mdb` is unusable, recover the records from the segments.

    - `path`, `timeout`: as for `open`.
    - `progress`: called with each `Progress`.
    """
    from imgindex.maintenance.recovery import recover_index

    try:
        with open(path, "r+", timeout=timeout) as index:
            return index.check(repair=True, progress=progress)
    except DamagedError as error:
        message = str(error)  # the traceback would keep the files open
    directory = resolve_path(default_path() if path is None else path)
    if report := recover_index(directory, timeout, progress or ignore_progress):
        return report
    raise DamagedError(message)
