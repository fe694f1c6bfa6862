"""What Linux can reproduce of macOS. tools/run_semaphore_tests.py tests LMDB's own semaphores."""

import ctypes
import errno
import fcntl
import os

import pytest

from imgindex.core.system import posix
from imgindex.core.system.semaphores import release_semaphore

F_FULLFSYNC = 51


class DarwinFlock(ctypes.Structure):
    """`struct flock`, from XNU's bsd/sys/fcntl.h."""

    _fields_ = (
        *(("l_start", ctypes.c_int64), ("l_len", ctypes.c_int64), ("l_pid", ctypes.c_int32)),
        *(("l_type", ctypes.c_short), ("l_whence", ctypes.c_short)),
    )


def test_a_lock_request_has_the_layout_of_darwin():
    expected = DarwinFlock(l_start=4321, l_len=1, l_type=1, l_whence=os.SEEK_SET)
    assert posix._pack_flock(1, 4321, "darwin") == bytes(expected)


@pytest.mark.parametrize(
    ("error_number", "expected_calls"),
    [(0, [F_FULLFSYNC]), (errno.ENOTSUP, [F_FULLFSYNC, "fsync"]), (errno.EIO, [F_FULLFSYNC, "error"])],
)
def test_a_sync_flushes_the_drive_where_the_file_system_can(
    tmp_path, monkeypatch, error_number, expected_calls
):
    def record_fcntl(descriptor, command):
        calls.append(command)
        if error_number:
            raise OSError(error_number, "")

    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    try:
        posix.sync_path(tmp_path)
    except OSError:
        calls.append("error")
    assert calls == expected_calls


@pytest.mark.parametrize("initial_value", [0, 1])
def test_a_released_semaphore_admits_exactly_one_holder(initial_value):
    libc, name = ctypes.CDLL(None), b"/imgindex-test-%d" % os.getpid()
    libc.sem_open.restype = ctypes.c_void_p
    release_semaphore(name)  # which does not exist yet
    semaphore = ctypes.c_void_p(libc.sem_open(name, os.O_CREAT | os.O_EXCL, 0o600, initial_value))
    try:
        release_semaphore(name)
        assert [libc.sem_trywait(semaphore) for _ in range(2)] == [0, -1]
    finally:
        libc.sem_unlink(name)
