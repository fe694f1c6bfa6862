"""Path functions shared by file reading, directory walking and key naming."""

import errno
import ntpath
import os
import posixpath
import re
from contextlib import suppress

from imgindex.core import system
from imgindex.core.errors import UsageError

INDEX_MARKER_FILE = "imgindex.lock"

_REASON_BY_ERRNO = {
    errno.ENOENT: "no such file or directory",
    errno.ELOOP: "a loop of symbolic links",
    errno.EMFILE: "too many open files: raise 'ulimit -n'",
}
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def make_absolute(path: str | os.PathLike[str]) -> str:
    """Return `path` as a key: absolute, with links unresolved, even those in the working directory."""
    path = os.fsdecode(path)
    if not path or "\0" in path:  # an unset shell variable must not mean the working directory
        raise UsageError(f"{path!r} is not a path")
    if system.IS_WINDOWS:  # which removes `..` before it follows links
        return system.normalize_path(os.path.abspath(path))
    if not os.path.isabs(path):
        with suppress(KeyError, OSError):
            if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], os.curdir):
                path = os.path.join(os.environ["PWD"], path)
    normalized = os.path.abspath(path)
    prefix, parent_component, suffix = f"/{path}/".rpartition("/../")
    if parent_component and os.path.realpath(path) != os.path.realpath(normalized):  # the `..` follows a link
        return os.path.normpath(os.path.realpath(prefix[1:] + parent_component) + "/" + suffix)
    return normalized


def make_stored_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as a key of this system or, if it is absolute only on another, as a key of that one."""
    path = os.fsdecode(path)
    if os.path.isabs(path):
        return make_absolute(path)
    if _WINDOWS_ROOT.match(path):
        return ntpath.normpath(path[0].upper() + path[1:])
    return posixpath.normpath(path) if path.startswith("/") else make_absolute(path)


def get_separator(path: str) -> str:
    """Return the separator of the system on which `path` is absolute, or "/" if there is none."""
    return "\\" if _WINDOWS_ROOT.match(path) else "/"


def is_under_directory(path: str, directory: str) -> bool:
    """Return whether `path` equals `directory` or is below it. They may be another system's."""
    separator = get_separator(directory)
    return path == directory or path.startswith(directory.rstrip(separator) + separator)


def replace_prefix(path: str, old_prefix: str, new_prefix: str) -> str:
    """Return `path`, which is under `old_prefix`, under `new_prefix` and with that system's separator."""
    if path == old_prefix:
        return new_prefix
    old_separator, new_separator = get_separator(old_prefix), get_separator(new_prefix)
    suffix = path.removeprefix(old_prefix.rstrip(old_separator))
    return new_prefix.rstrip(new_separator) + suffix.replace(old_separator, new_separator)


def convert_to_slashes(path: str) -> str:
    """Return `path`, or a glob, with "/" for this system's separator."""
    return path.replace(os.sep, "/")


def get_inode(stat_result: os.stat_result) -> int:
    """Return the inode number of `stat_result`, folded to 64 bits: those of ReFS have 128."""
    return stat_result.st_ino % (1 << 64) ^ stat_result.st_ino >> 64


def list_sidecar_paths(path: str) -> list[str]:
    """Return the possible XMP sidecars of the file `path`. For a.jpg, a.xmp precedes a.jpg.xmp."""
    return [base + suffix for base in (os.path.splitext(path)[0], path) for suffix in (".XMP", ".xmp")]


def is_index_directory(directory: str) -> bool:
    """Return whether `directory` contains an index.

    No file in it may be opened as an image: closing the file would release this process's LMDB locks.
    """
    return os.access(os.path.join(directory, INDEX_MARKER_FILE), os.F_OK)


def format_os_error(error: OSError) -> str:
    """Return the cause of `error` as a lowercase phrase, without the path."""
    return _REASON_BY_ERRNO.get(error.errno or 0) or (error.strerror or "unreadable").lower()
