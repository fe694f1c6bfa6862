"""The implementation for Windows. `posix` documents what each function is for."""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"  # so that mypy skips the rest on other systems

import _winapi
import ctypes
import faulthandler
import glob
import mmap
import msvcrt
import os
import signal
import stat
import time
import winreg
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from ctypes import byref, c_int64, c_void_p, create_string_buffer, create_unicode_buffer, wintypes
from pathlib import Path
from typing import Any

from imgindex.core.system.volumes import Mount

IS_WINDOWS = True
HAS_OFD_LOCKS = LMDB_USES_SEMAPHORES = False
READ_FLAGS = os.O_RDONLY | os.O_BINARY

_SHARE_ALL, _FLAG_BACKUP_SEMANTICS = 7, 0x02000000
_LOCK_FAIL_IMMEDIATELY, _LOCK_EXCLUSIVE = 1, 2
_ERROR_LOCK_VIOLATION, _ERROR_HANDLE_EOF = 33, 38
_FSCTL_SET_SPARSE, _FILE_STANDARD_INFO, _FILE_END_OF_FILE_INFO = 0x900C4, 1, 6
_DRIVE_FIXED, _DRIVE_REMOTE = 3, 4
_MAX_PATH_LENGTH = 32768
_FILE_LOCK_OFFSET = 1 << 40  # locks are mandatory, so this one lies past any data
_EXPLORER_KEY = r"Software\Microsoft\Windows\CurrentVersion\Explorer"
_EXPLORER_POLICY_KEY = r"Software\Microsoft\Windows\CurrentVersion\Policies\Explorer"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.FindFirstFileW.restype = ctypes.c_ssize_t


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_void_p * 2), ("offset", c_int64), ("event", c_void_p))


def _check_result(result: int) -> None:
    """Raise this thread's last error as an `OSError` if `result`, from a kernel32 function, is 0."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())


def _get_handle(descriptor: int) -> c_void_p:
    """Return the Win32 handle of `descriptor`."""
    return c_void_p(msvcrt.get_osfhandle(descriptor))


def _enable_long_paths() -> None:
    """Lift the 260-character limit on paths for this process, whatever the machine's setting.

    It sets the `IsLongPathAwareProcess` bit of the process environment block, as Go's runtime does.
    """
    get_block = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
    get_block.restype = ctypes.POINTER(ctypes.c_ubyte)
    get_block()[3] |= 0x80


_enable_long_paths()

# Files


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Return up to `size` bytes at `offset` of `descriptor`. It moves the file position."""
    buffer, read_count = create_string_buffer(size), wintypes.DWORD()
    position = _Overlapped(offset=offset)
    result = _kernel32.ReadFile(_get_handle(descriptor), buffer, size, byref(read_count), byref(position))
    _check_result(result or ctypes.get_last_error() == _ERROR_HANDLE_EOF)
    return buffer.raw[: read_count.value]


def stat_entry(entry: os.DirEntry[str]) -> os.stat_result:
    """Return the stat result of `entry`. That of the listing has no inode, and its times can be stale."""
    return os.stat(entry.path)


def can_write(path: Path) -> bool:
    """Return whether this process may write to `path`. `os.access` ignores ACLs and write protection."""
    with suppress(OSError), _open_handle(path, _winapi.GENERIC_WRITE):
        return os.access(path, os.W_OK)
    return False


def open_deletable(path: str | os.PathLike[str], flags: int) -> int:
    """Open `path` for reading with `flags`, as an `opener`, without preventing its deletion."""
    return msvcrt.open_osfhandle(_create_handle(path, _winapi.GENERIC_READ), flags)


def _create_handle(path: str | os.PathLike[str], access: int) -> int:
    """Return a handle with `access` to the existing file or directory `path`, shared in every mode."""
    return _winapi.CreateFile(
        os.fspath(path), access, _SHARE_ALL, 0, _winapi.OPEN_EXISTING, _FLAG_BACKUP_SEMANTICS, 0
    )


@contextmanager
def _open_handle(path: str | os.PathLike[str], access: int) -> Iterator[c_void_p]:
    """Yield the result of `_create_handle` for `path` and `access`, and close it."""
    handle = _create_handle(path, access)
    try:
        yield c_void_p(handle)
    finally:
        _winapi.CloseHandle(handle)


@contextmanager
def _make_writable(path: Path) -> Iterator[None]:
    """Clear the read-only attribute of the file `path`, and restore it afterwards if the file remains."""
    is_read_only = not os.access(path, os.W_OK)
    if is_read_only:
        path.chmod(stat.S_IWRITE)
    try:
        yield
    finally:
        if is_read_only and path.exists():
            path.chmod(stat.S_IREAD)


def delete_file(path: Path) -> None:
    """Delete `path`, even if it is marked read-only."""
    with _make_writable(path):
        os.unlink(path)


def delete_mapped_file(path: Path) -> None:
    """Free the name `path`, and delete the file unless a process prevents that.

    A mapped file may outlive its deletion, so it is first renamed to end in `-DIGITS.tmp`.
    """
    with suppress(PermissionError, FileNotFoundError):
        if path.suffix != ".tmp":
            path = path.rename(path.with_name(f"{path.stem}-{time.time_ns()}.tmp"))
        os.unlink(path)


def write_at(descriptor: int, content: memoryview, offset: int) -> int:
    """Write `content` to `descriptor` at the byte `offset`, and return the number of bytes written."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, content)


def resize_sparse_file(descriptor: int, size: int) -> None:
    """Set the length of the file open at `descriptor` to `size` bytes. `os.truncate` would write zeros."""
    handle = _get_handle(descriptor)
    # FAT and exFAT have no sparse files, so this may fail.
    _kernel32.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, byref(wintypes.DWORD()), None)
    _check_result(
        _kernel32.SetFileInformationByHandle(handle, _FILE_END_OF_FILE_INFO, byref(c_int64(size)), 8)
    )


def preallocate_file(path: Path, size: int) -> None:
    """Ignore `path` and `size`: Windows allocates a file that is not sparse as it is extended."""


def read_allocated_bytes(path: str) -> int:
    """Return the disk space of the file `path`, which is less than its length if it is sparse."""
    info = (c_int64 * 3)()  # FILE_STANDARD_INFO, which starts with the allocation size
    try:
        with _open_handle(path, 0) as handle:
            _check_result(_kernel32.GetFileInformationByHandleEx(handle, _FILE_STANDARD_INFO, info, 24))
    except PermissionError:  # it is deleted, and waits for its last reader
        return 0
    return info[0]


def sync_file(descriptor: int) -> None:
    """Flush the file open at `descriptor` to stable storage."""
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path`. Not every file system or user can flush a directory."""
    with (
        suppress(OSError) if path.is_dir() else _make_writable(path),
        _open_handle(path, _winapi.GENERIC_WRITE) as handle,
    ):
        _check_result(_kernel32.FlushFileBuffers(handle))


def disable_readahead(mapping: mmap.mmap) -> None:
    """Ignore `mapping`: a page fault reads only a small cluster."""


def prefetch_range(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Ignore `mapping`, `offset` and `size`, since readahead is still enabled."""


# Locks


def try_lock_byte(descriptor: int, offset: int) -> bool:
    """Try to lock the byte at `offset` of `descriptor` exclusively, without blocking. Returns success."""
    result = _lock_byte(descriptor, offset, _LOCK_EXCLUSIVE | _LOCK_FAIL_IMMEDIATELY)
    _check_result(result or ctypes.get_last_error() == _ERROR_LOCK_VIOLATION)
    return bool(result)


def lock_byte(descriptor: int, offset: int, is_shared: bool) -> None:
    """Wait for a lock on the byte at `offset` of `descriptor`, which is exclusive unless `is_shared`."""
    _check_result(_lock_byte(descriptor, offset, 0 if is_shared else _LOCK_EXCLUSIVE))


def _lock_byte(descriptor: int, offset: int, flags: int) -> int:
    """Return the result of `LockFileEx` with `flags` on the byte at `offset` of `descriptor`."""
    return _kernel32.LockFileEx(_get_handle(descriptor), flags, 0, 1, 0, byref(_Overlapped(offset=offset)))


def unlock_byte(descriptor: int, offset: int) -> None:
    """Release the lock on the byte at `offset` of `descriptor`."""
    _check_result(_kernel32.UnlockFileEx(_get_handle(descriptor), 0, 1, 0, byref(_Overlapped(offset=offset))))


def try_lock_file(descriptor: int) -> bool:
    """Try to lock `descriptor` against all others, without blocking. Returns success."""
    return try_lock_byte(descriptor, _FILE_LOCK_OFFSET)


def open_directory_lock(directory: str) -> int:
    """Return a descriptor of the user's one lock file, since `directory` itself cannot be locked."""
    import tempfile

    return os.open(Path(tempfile.gettempdir(), "imgindex-directories.lock"), os.O_RDWR | os.O_CREAT)


# Paths and volumes


def normalize_path(path: str) -> str:
    r"""Return the absolute `path` without a `\\?\` prefix, and with each name as its directory stores it.

    Links are not resolved. A drive letter is in upper case, and a server and its share are in lower case.
    """
    if path[:8].upper() == "\\\\?\\UNC\\":
        path = "\\" + path[7:]
    elif path.startswith("\\\\?\\") and path[5:6] == ":":
        path = path[4:]
    drive, _, relative_path = os.path.splitroot(path)
    normalized = (drive.upper() if drive.endswith(":") else drive.lower()) + os.sep
    for name in filter(None, relative_path.split(os.sep)):
        normalized = os.path.join(normalized, "") + (_find_stored_name(normalized, name) or name)
    return normalized


def _find_stored_name(directory: str, name: str) -> str | None:
    """Return the name in `directory` that equals `name` but for case, or has it as its 8.3 alias."""
    if not set(name).isdisjoint('*?<>":'):  # a wildcard or a stream
        return None
    found = wintypes.WIN32_FIND_DATAW()
    handle = _kernel32.FindFirstFileW(os.path.join(directory, name), byref(found))
    if handle == -1:
        return None
    _kernel32.FindClose(c_void_p(handle))
    return found.cFileName


def expand_wildcards(path: str) -> list[str]:
    """Return the matches of `*` and `?` in `path`, which no shell expands and no name has, or else `path`."""
    if "*" in path or "?" in path.removeprefix("\\\\?\\"):
        return sorted(glob.glob(path.replace("[", "[[]"))) or [path]
    return [path]


def _find_mount_point(path: str | os.PathLike[str]) -> str:
    """Return the root of the volume that holds `path`, with a trailing backslash."""
    buffer = create_unicode_buffer(_MAX_PATH_LENGTH)
    return buffer.value if _kernel32.GetVolumePathNameW(str(path), buffer, len(buffer)) else Path(path).anchor


def _is_share(path: str) -> bool:
    """Return whether the normalized `path` is a UNC path."""
    return path.startswith("\\\\") and not path.startswith("\\\\?\\")


def read_mounts(path: str) -> dict[str, Mount]:
    """Return, by its mount point, only the mount that holds `path`: a disconnected drive answers slowly."""
    mount_point, type_name = _find_mount_point(path), create_unicode_buffer(64)
    if _is_share(path) or _kernel32.GetDriveTypeW(mount_point) == _DRIVE_REMOTE:
        return {Path(path).anchor: Mount(Path(path).drive.lower(), "remote drive", os.sep)}
    _kernel32.GetVolumeInformationW(mount_point, None, 0, None, None, None, type_name, len(type_name))
    return {str(Path(mount_point)): Mount("", type_name.value.lower(), os.sep)}


def read_volume_id(path: str, device: int, mount: Mount) -> str:
    """Return an identifier of the volume at `path`, from its serial number `device` and its `mount`."""
    return f"source {mount.source}" if mount.is_remote else f"serial {device}"


def are_on_different_mounts(directory: Path, other_directory: Path) -> bool:
    """Return whether `directory` and `other_directory` are on different volumes or shares."""
    return Path(_find_mount_point(directory.resolve())) != Path(_find_mount_point(other_directory.resolve()))


def require_system_trash(path: Path) -> None:
    """Raise `OSError` unless the Recycle Bin would keep the file `path`. Otherwise the shell deletes it."""
    mount_point, volume_name = _find_mount_point(path.parent.resolve()), create_unicode_buffer(64)
    if _is_share(str(path)) or _kernel32.GetDriveTypeW(mount_point) != _DRIVE_FIXED:
        raise OSError("it is on a network or removable drive, with no Recycle Bin: use --to DIR")
    _kernel32.GetVolumeNameForVolumeMountPointW(mount_point, volume_name, len(volume_name))
    volume_key = rf"{_EXPLORER_KEY}\BitBucket\Volume\{volume_name.value[10:-1]}"  # from \\?\Volume{GUID}\
    if _read_setting(_EXPLORER_POLICY_KEY, "NoRecycleFiles") or _read_setting(volume_key, "NukeOnDelete"):
        raise OSError(f"the Recycle Bin of {mount_point} is disabled: use --to DIR")
    capacity_mib = _read_setting(volume_key, "MaxCapacity")
    if capacity_mib is not None and path.stat().st_size >= capacity_mib << 20:
        raise OSError(f"the Recycle Bin of {mount_point} holds only {capacity_mib} MiB: use --to DIR")


def _read_setting(key_path: str, name: str) -> Any:
    """Return the registry value `name` under `key_path`, for the machine or else the user, or None."""
    for hive in (winreg.HKEY_LOCAL_MACHINE, winreg.HKEY_CURRENT_USER):
        with suppress(OSError), winreg.OpenKey(hive, key_path) as key:
            return winreg.QueryValueEx(key, name)[0]
    return None


# Processes


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Ignore `hooks`: there is no fork."""


def get_address_space_limit() -> int | None:
    """Return None: there is no `ulimit -v`."""
    return None


def set_kill_timer(seconds: int) -> None:
    """Kill this process after `seconds`, from a thread that needs no GIL. 0 cancels the timer."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    else:
        faulthandler.cancel_dump_traceback_later()


def reset_worker_signals() -> None:
    """Leave Ctrl-C to the parent process, and let a crash end this one without a dialog."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)


def block_interrupts() -> AbstractContextManager[None]:
    """Return a context that does nothing: Ctrl-C can be discarded, but not deferred."""
    return nullcontext()


def wait_for_parent_exit(parent_pid: int) -> None:
    """Return once `parent_pid`, which started this process, has exited."""
    with suppress(OSError):  # it already has
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent_pid)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
