"""Validation of the output paths of figures and contact sheets."""

from collections.abc import Collection
from pathlib import Path

from imgindex.core.errors import RefusedError, UsageError

CREATOR_TAG = "Drawn by imgindex"  # in each saved file's metadata
_TAG_SEARCH_BYTES = 1 << 20  # the tag is within this distance of the start or, in a PDF, the end


def check_output_path(path: Path, suffixes: Collection[str]) -> None:
    """Raise unless `path` has one of `suffixes`, is in an existing directory, and is safe to write.

    Only an empty file or one that imgindex drew is overwritten: `--sheet *.png` must not destroy a photo.
    """
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"cannot draw to {path}: the name must end in one of {', '.join(suffixes)}")
    if not path.parent.is_dir():
        raise UsageError(f"cannot draw to {path}: there is no directory {path.parent}")
    if path.exists() and not (path.is_file() and _is_replaceable(path)):
        raise RefusedError(f"{path} exists and imgindex did not draw it: choose another name, or delete it")


def _is_replaceable(path: Path) -> bool:
    """Return whether the file at `path` is empty or has `CREATOR_TAG` near its start or end."""
    with path.open("rb") as file:
        header = file.read(_TAG_SEARCH_BYTES)
        file.seek(max(0, path.stat().st_size - _TAG_SEARCH_BYTES))
        return not header or CREATOR_TAG.encode() in header + file.read()
