"""The implementation for Linux and macOS."""

import errno
import fcntl
import mmap
import os
import re
import resource
import signal
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imgindex.core.system.volumes import Mount

IS_WINDOWS = False
HAS_OFD_LOCKS = hasattr(fcntl, "F_OFD_SETLK")
LMDB_USES_SEMAPHORES = sys.platform == "darwin" or "bsd" in sys.platform
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # opening a FIFO would wait for a writer

_MOUNTINFO_PATH = Path("/proc/self/mountinfo")
_UUID_DIRECTORY = Path("/dev/disk/by-uuid")
_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)

# Files

read_at = os.pread
stat_entry = os.DirEntry.stat


def can_write(path: Path) -> bool:
    """Return whether this process may write to the file or directory `path`."""
    return os.access(path, os.W_OK)


def open_deletable(path: str | os.PathLike[str], flags: int) -> int:
    """Open `path` for reading with `flags`, as an `opener`, without preventing its deletion."""
    return os.open(path, flags)


def delete_file(path: Path) -> None:
    """Delete `path`, even if it is marked read-only."""
    os.unlink(path)


def delete_mapped_file(path: Path) -> None:
    """Delete `path`, which any process may have mapped through `open_deletable`."""
    os.unlink(path)


def write_at(descriptor: int, content: memoryview, offset: int) -> int:
    """Write `content` to `descriptor` at the byte `offset`, and return the number of bytes written."""
    return os.pwrite(descriptor, content, offset)


def resize_sparse_file(descriptor: int, size: int) -> None:
    """Set the length of the file open at `descriptor` to `size` bytes, without allocating disk space."""
    os.truncate(descriptor, size)


def preallocate_file(path: Path, size: int) -> None:
    """Create `path` if it is missing, and allocate its first `size` bytes where the system can."""
    # Without `fallocate` in the file system, glibc reads and writes each block, which O_APPEND forbids.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if hasattr(os, "posix_fallocate") and os.fstat(descriptor).st_blocks * 512 < size:
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)


def read_allocated_bytes(path: str) -> int:
    """Return the disk space of the file `path`, which is less than its length if it is sparse."""
    return os.stat(path).st_blocks * 512


def sync_file(descriptor: int) -> None:
    """Flush the file open at `descriptor` to stable storage."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS, whose `fsync` leaves the data in the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path` to stable storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def disable_readahead(mapping: mmap.mmap) -> None:
    """Make a page fault in `mapping` read only that page."""
    mapping.madvise(mmap.MADV_RANDOM)


def prefetch_range(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Start reading `size` bytes of `mapping` from `offset`."""
    mapping.madvise(mmap.MADV_WILLNEED, offset - offset % mmap.PAGESIZE, offset % mmap.PAGESIZE + size)


# Locks. Closing the descriptor releases them, and so does the death of the process.


def try_lock_byte(descriptor: int, offset: int) -> bool:
    """Try to lock the byte at `offset` of `descriptor` exclusively, without blocking. Returns success."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except BlockingIOError, PermissionError:
        return False
    return True


def lock_byte(descriptor: int, offset: int, is_shared: bool) -> None:
    """Wait for a lock on the byte at `offset` of `descriptor`, which is exclusive unless `is_shared`."""
    fcntl.lockf(descriptor, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX, 1, offset)


def unlock_byte(descriptor: int, offset: int) -> None:
    """Release the lock on the byte at `offset` of `descriptor`."""
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def set_ofd_lock(descriptor: int, offset: int, is_locked: bool) -> None:
    """Take, if `is_locked`, or release a shared open file description lock at `offset` of `descriptor`."""
    lock = _pack_flock(fcntl.F_RDLCK if is_locked else fcntl.F_UNLCK, offset, sys.platform)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, lock)


def _pack_flock(lock_type: int, offset: int, platform: str) -> bytes:
    """Return the `struct flock` of `platform` for a lock of `lock_type` on the byte at `offset`."""
    if platform == "darwin":
        return struct.pack("qqihh", offset, 1, 0, lock_type, os.SEEK_SET)
    return struct.pack("hhqqi4x", lock_type, os.SEEK_SET, offset, 1, 0)


def try_lock_file(descriptor: int) -> bool:
    """Try to lock `descriptor` against all others, without blocking. Returns success."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def open_directory_lock(directory: str) -> int:
    """Return a descriptor with which `try_lock_file` locks `directory`."""
    return os.open(directory, os.O_RDONLY | os.O_DIRECTORY)


@contextmanager
def hold_file_lock(path: Path) -> Iterator[None]:
    """Wait for and hold an exclusive lock on the file or directory `path`, against threads and processes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


# Paths and volumes


def normalize_path(path: str) -> str:
    """Return the one spelling of the absolute `path` that keys use."""
    return path


def expand_wildcards(path: str) -> list[str]:
    """Return the paths that the argument `path` names: itself, since the shell has expanded it."""
    return [path]


def read_mounts(path: str) -> dict[str, Mount]:
    """Return the topmost mount at each mount point, including the one that holds `path`."""
    if not _MOUNTINFO_PATH.exists():
        import psutil  # which omits `root`, so it would not do for Linux's bind mounts

        partitions = psutil.disk_partitions(all=True)
        return {mount.mountpoint: Mount(mount.device, mount.fstype, os.sep) for mount in partitions}
    mounts = {}
    for line in _MOUNTINFO_PATH.read_bytes().split(b"\n")[:-1]:
        fields = os.fsdecode(line).split(" ")
        file_system_type, source = fields[fields.index("-") + 1 :][:2]
        mounts[_unescape_octal(fields[4])] = Mount(source, file_system_type, _unescape_octal(fields[3]))
    return mounts


def _unescape_octal(field: str) -> str:
    """Return the mountinfo `field` with its three-digit octal escapes decoded."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def read_volume_id(path: str, device: int, mount: Mount) -> str:
    """Return the most specific reboot-stable identifier of the file system at `path`.

    `device` is its device number, and `mount` its entry in the mount table.
    """
    volume_stat = os.statvfs(path)
    if volume_stat.f_fsid not in (0, device):  # ext4, Btrfs and ZFS derive it from a UUID; XFS and FAT do not
        return f"fsid {volume_stat.f_fsid}"
    if not mount.source.startswith("/dev/"):
        return f"source {mount.source}"
    for link in _UUID_DIRECTORY.glob("*"):
        with suppress(OSError):
            if link.stat().st_rdev == device:
                return f"uuid {link.name}"
    return f"capacity {volume_stat.f_blocks * volume_stat.f_frsize}"


def are_on_different_mounts(directory: Path, other_directory: Path) -> bool:
    """Return whether `directory` and `other_directory` are on different mounts.

    Device numbers miss bind mounts. Renaming "." always fails, but across mounts Linux gives EXDEV.
    """
    try:
        os.rename(os.path.join(directory, "."), os.path.join(other_directory, "."))
    except OSError as error:
        if error.errno == errno.EXDEV:
            return True
    return directory.stat().st_dev != other_directory.stat().st_dev


def require_system_trash(path: Path) -> None:
    """Raise `OSError` unless Send2Trash would move the file `path` by renaming it.

    Across mounts on Linux it copies and deletes, with neither a sync nor a comparison between.
    """
    if sys.platform != "linux":
        return
    from send2trash import plat_other

    directory = path.parent.resolve()
    if directory.stat().st_dev != Path.home().stat().st_dev:
        trash_ancestor = Path(plat_other.find_mount_point(directory))
    else:
        files_directory = Path(plat_other.HOMETRASH, "files")
        trash_ancestor = next(filter(Path.exists, (files_directory, *files_directory.parents)))
    if are_on_different_mounts(directory, trash_ancestor):
        raise OSError("the system's trash is on another mount: use --to DIR")


# Processes

register_at_fork = os.register_at_fork


def get_address_space_limit() -> int | None:
    """Return `ulimit -v` in bytes, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def set_kill_timer(seconds: int) -> None:
    """Kill this process after `seconds`, even if it hangs while holding the GIL. 0 cancels the timer."""
    signal.alarm(seconds)


def reset_worker_signals() -> None:
    """Leave Ctrl-C to the parent process, and let `set_kill_timer` work whatever handler was inherited."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


@contextmanager
def block_interrupts() -> Iterator[None]:
    """Defer Ctrl-C, in this thread and in the processes that it starts meanwhile."""
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would unblock the signal
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def wait_for_parent_exit(parent_pid: int) -> None:
    """Return once `parent_pid`, which started this process, has exited."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
