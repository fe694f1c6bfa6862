"""The checks on paths and links that keep a move from taking the last copy of an image.

Each raises `RefusedError` with the reason. `search/duplicates/redundancy.py` compares the files' contents.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from imgindex.core.errors import RefusedError
from imgindex.core.trash_directories import is_in_trash
from imgindex.maintenance.mark_distinct import get_content_id
from imgindex.storage import catalog, distinct_marks
from imgindex.storage.transactions import Snapshot


def check_movable(snapshot: Snapshot, key: str, primary_key: str, trash_directory: Path | None) -> None:
    """Check that moving `key` leaves `primary_key` and every other path in `snapshot` intact.

    `trash_directory` is the destination, or None for the system's trash. Changes nothing.
    """
    entry, primary = catalog.find_entry(snapshot, key), catalog.find_entry(snapshot, primary_key)
    if not (entry and entry.file_stat and primary and primary.file_stat):
        raise RefusedError(f"it or {primary_key} is no longer an indexed file")
    if distinct_marks.are_distinct(
        snapshot, get_content_id(snapshot, key), get_content_id(snapshot, primary_key)
    ):
        raise RefusedError(f"marked distinct from {primary_key}")
    if os.path.islink(key):
        raise RefusedError("a symbolic link, not a file")
    for path in (primary_key, key):
        if is_in_trash(path) or (trash_directory and _is_inside(path, trash_directory)):
            raise RefusedError(f"{path} is in a trash directory")
    stat_result = os.stat(key)
    for other in (primary, *catalog.get_row_entries(snapshot, entry.row)):
        if other.key != key and other.file_stat and _has_inode(other.key, stat_result):
            raise RefusedError(f"{other.key} is the same file, through a link or a mount")


def check_not_aliased(key: str, primary_key: str) -> None:
    """Check that `key` and `primary_key` are not one directory entry, seen through two file systems.

    FUSE, overlay and network mounts give a file new device and inode numbers, so this creates a temporary
    directory beside one path and looks for it beside the other.
    """
    path, primary_path = Path(key).resolve(), Path(primary_key).resolve()
    if path.name.casefold() != primary_path.name.casefold() or path.parent.samefile(primary_path.parent):
        return
    with tempfile.TemporaryDirectory(prefix=".imgindex-probe-", dir=path.parent) as probe_directory:
        if os.path.lexists(primary_path.with_name(os.path.basename(probe_directory))):
            raise RefusedError(f"{primary_key} is the same file, through another mount")


def _is_inside(path: str, directory: Path) -> bool:
    """Return whether `path` is below `directory`. Compares inodes, to see through links and bind mounts."""
    if not directory.exists():
        return False
    directory_stat = directory.stat()
    ancestors = {*Path(path).parents, *Path(path).resolve().parents}
    return any(_has_inode(ancestor, directory_stat) for ancestor in ancestors)


def _has_inode(path: str | Path, stat_result: os.stat_result) -> bool:
    """Return whether `path` exists and has the device and inode of `stat_result`."""
    with suppress(OSError):
        return os.path.samestat(os.stat(path), stat_result)
    return False
