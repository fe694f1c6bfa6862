"""Moving one file, so that it exists whole under at least one path at every instant."""

import errno
import hashlib
import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from imgindex.core import system
from imgindex.core.trash_directories import get_marker_path

PARTIAL_COPY_NAME = ".imgindex.partial"  # fixed, so that a rerun replaces an interrupted copy


def move_to_system_trash(path: Path) -> None:
    """Rename `path` into the system's trash. Raises `OSError` if that would copy or delete it."""
    from send2trash import send2trash

    system.require_system_trash(path)
    send2trash(path)
    system.sync_path(path.parent)


def move_to_directory(path: Path, trash_directory: Path) -> Path:
    """Move the absolute `path` to the same path below `trash_directory`, and return its new path.

    A drive letter, or a server and its share, become directories. If the name is taken, a number is added
    to it. The caller holds the lock on the directory of `path`.
    """
    names = [*re.findall(r"[^\\:?]+", path.drive), *path.parts[1:]]
    _create_directory(get_marker_path(trash_directory / names[0]))
    destination_directory = trash_directory.joinpath(*names[:-1])
    _create_directory(destination_directory)
    numbered_names = (f"{path.stem}.{number}{path.suffix}" for number in itertools.count(1))
    for name in itertools.chain([path.name], numbered_names):
        destination = destination_directory / name
        if not os.path.lexists(destination):
            _move_file(path, destination)
            break
        if system.are_on_different_mounts(path.parent, destination_directory) and _is_copy(path, destination):
            _delete_source(path, destination)  # an interrupted run made the copy
            break
    system.sync_path(path.parent)
    return destination


def _move_file(source: Path, destination: Path) -> None:
    """Rename `source` to the unused path `destination` or, across mounts, copy, verify and delete it."""
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    else:
        system.sync_path(destination.parent)
        return
    if not os.access(source.parent, os.W_OK):
        raise OSError(f"{source.parent} is not writable")
    partial_copy = destination.with_name(PARTIAL_COPY_NAME)
    try:
        _delete_if_present(partial_copy)
        shutil.copyfile(source, partial_copy)
        with suppress(OSError):  # FAT and some network file systems store no permissions
            shutil.copystat(source, partial_copy)
        system.sync_path(partial_copy)
        if not _is_copy(source, partial_copy):
            raise OSError(f"its copy in {destination.parent} differs from it")
        if os.path.lexists(destination):
            raise OSError(f"{destination} was created during the copy")
        os.rename(partial_copy, destination)
    finally:
        _delete_if_present(partial_copy)
    _delete_source(source, destination)


def _delete_if_present(path: Path) -> None:
    """Delete the file `path`, if it exists."""
    with suppress(FileNotFoundError):
        system.delete_file(path)


def _delete_source(source: Path, verified_copy: Path) -> None:
    """Sync `verified_copy` and its directory, then delete `source`."""
    system.sync_path(verified_copy)
    system.sync_path(verified_copy.parent)
    system.delete_file(source)


def _is_copy(source: Path, other: Path) -> bool:
    """Return whether `other` is a separate regular file with the bytes of `source`."""
    if other.is_symlink() or not other.is_file() or other.samefile(source):
        return False
    return _compute_digest(other) == _compute_digest(source)


def _compute_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _create_directory(directory: Path) -> None:
    """Create `directory` and its ancestors durably, and for the owner alone: the files may be private."""
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(0o700, exist_ok=True)
        system.sync_path(directory.parent)
