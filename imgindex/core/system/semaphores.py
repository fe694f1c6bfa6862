"""POSIX named semaphores. Importing ctypes is slow, so import this module lazily."""

import ctypes

_libc = ctypes.CDLL(None)
_libc.sem_open.restype = ctypes.c_ssize_t


def release_semaphore(name: bytes) -> None:
    """Set the binary semaphore `name`, if it exists, to unlocked. No live process may hold it."""
    address = _libc.sem_open(name, 0)
    if address not in (0, -1):  # SEM_FAILED, on Linux and on macOS
        semaphore = ctypes.c_void_p(address)
        _libc.sem_trywait(semaphore)  # macOS cannot read the value
        _libc.sem_post(semaphore)
        _libc.sem_close(semaphore)
