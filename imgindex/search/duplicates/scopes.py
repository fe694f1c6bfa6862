"""Validating the directories that limit which files may be redundant."""

import os

from imgindex.core.errors import UsageError
from imgindex.core.paths import make_absolute
from imgindex.storage.filters import Under


def resolve_scopes(keep_under: Under, redundant_under: Under) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return `keep_under` and `redundant_under`, each None, a path or several, as absolute directories."""
    redundant_directories = _resolve_directories("redundant_under", redundant_under)
    if redundant_under is not None and not redundant_directories:  # which would mean any directory
        raise UsageError("redundant_under is empty: give at least one directory, or None for no limit")
    return _resolve_directories("keep_under", keep_under), redundant_directories


def _resolve_directories(parameter_name: str, paths: Under) -> tuple[str, ...]:
    """Return `paths`, the value of `parameter_name`, as absolute directories.

    A path that is not a directory raises `UsageError`, since a typo would leave files unprotected.
    """
    directories = tuple(map(make_absolute, [paths] if isinstance(paths, str | os.PathLike) else paths or ()))
    for directory in directories:
        if not os.path.isdir(directory):
            raise UsageError(f"{parameter_name} must be an existing directory, got {directory!r}")
    return directories
