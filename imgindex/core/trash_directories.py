"""Recognizing files in trash directories, which may be emptied at any time and so never count as a copy."""

import os
import re
from pathlib import Path

from imgindex.core.paths import convert_to_slashes

# freedesktop.org, macOS, digiKam, Android, Windows, Samba, Synology and QNAP.
_TRASH_PATTERN = re.compile(
    r"/(Trash/files|\.Trash(-\d+|es)?|\.dtrash|\$Recycle\.Bin|Recycler|[.#@]recycle)/"
    r"|/\.trashed-\d+-",
    re.IGNORECASE,
)


def is_in_trash(path: str) -> bool:
    """Return whether the absolute `path`, or its target, is in a system's trash or a marked directory."""
    return any(
        _TRASH_PATTERN.search(convert_to_slashes(variant))
        or any(map(_has_trash_marker, Path(variant).parents[:-2]))
        for variant in {path, os.path.realpath(path)}
    )


def get_marker_path(directory: Path) -> Path:
    """Return the path whose existence makes `directory` a trash directory.

    It is beside `directory`, so that restoring the files does not carry it into the library.
    """
    return directory.with_name(f".{directory.name}.imgindex-trash")


def _has_trash_marker(directory: Path) -> bool:
    """Return whether a marker file makes `directory` a trash directory."""
    return os.path.lexists(get_marker_path(directory))
