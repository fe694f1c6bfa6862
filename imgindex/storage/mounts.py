"""Identifies the file system that holds a path, independently of its device number and mount point."""

import os
from pathlib import Path
from typing import NamedTuple

from imgindex.core import system
from imgindex.core.errors import RefusedError
from imgindex.core.paths import get_inode
from imgindex.core.system import Mount

UNSTABLE_INODE_FILE_SYSTEMS = ("vfat", "msdos", "exfat", "fat", "fat32")  # they store no inode numbers


class ResolvedPath(NamedTuple):
    volume_id: str
    internal_path: str  # relative to the file system's root, so it is the same through any bind mount
    inode: int  # 0 if the path does not exist, or the file system has no stable inode numbers
    is_remote: bool  # whether another machine's clock sets the timestamps


class MountTable:
    """Caches the mounts that it has read, so use one instance for one operation."""

    def __init__(self) -> None:
        self._mounts: dict[str, Mount] = {}
        self._volume_ids: dict[tuple[str, int], str] = {}  # by drive, which is empty on POSIX, and device

    def resolve_path(self, path: str) -> ResolvedPath:
        """Return where the absolute `path` is now, or would be if it existed. Raises `OSError` on failure."""
        real_path = os.path.realpath(path)
        existing_path = find_existing_ancestor(real_path)
        stat_result = os.stat(existing_path)
        volume = os.path.splitdrive(real_path)[0], stat_result.st_dev
        if volume not in self._volume_ids:  # an automounter may have just mounted it
            self._mounts |= system.read_mounts(existing_path)
        mount_point, mount = _find_mount(self._mounts, existing_path)
        if volume not in self._volume_ids:
            self._volume_ids[volume] = system.read_volume_id(existing_path, stat_result.st_dev, mount)
        has_inode = existing_path == real_path and mount.file_system_type not in UNSTABLE_INODE_FILE_SYSTEMS
        internal_path = os.path.join(mount.root, real_path.removeprefix(mount_point).lstrip(os.sep))
        return ResolvedPath(
            self._volume_ids[volume],
            os.path.normcase(os.path.normpath(internal_path)),
            get_inode(stat_result) if has_inode else 0,
            mount.is_remote,
        )


def find_existing_ancestor(path: str) -> str:
    """Return `path` if it exists, or else its nearest ancestor that does, or else its missing drive."""
    while not os.path.lexists(path) and (parent := os.path.dirname(path)) != path:
        path = parent
    return path


def require_local_file_system(directory: Path) -> None:
    """Raise `RefusedError` if the index `directory`, which need not exist, is on a network file system.

    LMDB's locks and shared memory do not work across machines.
    """
    real_path = os.path.realpath(directory)
    _, mount = _find_mount(system.read_mounts(real_path), real_path)
    if mount.is_remote:
        raise RefusedError(
            f"{directory} is on a network file system ({mount.file_system_type}), where locks and mapped "
            "files are unreliable: keep the index on a local disk; the images can stay where they are"
        )


def _find_mount(mounts: dict[str, Mount], path: str) -> tuple[str, Mount]:
    """Return the innermost mount point in `mounts` that holds the real `path`, and its mount."""
    while path not in mounts and (parent := os.path.dirname(path)) != path:
        path = parent
    return path, mounts.get(path, Mount("", "", os.sep))  # a chroot has no entry for "/"
