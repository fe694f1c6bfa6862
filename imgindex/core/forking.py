"""Delays `os.fork` until no other thread is importing for this library, or holds one of its locks.

A child has only the thread that forked, so it would wait forever for a lock that another thread held. That
includes the lock of each module whose import was in progress, and first calls import lazily.
"""

import _imp
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from imgindex.core import system

POLL_SECONDS = 0.002
# Ends the wait for an import that itself waits for the forking thread. Imports take a few seconds at most.
IMPORT_TIMEOUT_SECONDS = 60

# The (module, attribute path) of the locks that lazily imported libraries hold in their own fork hooks.
_HDF5_LOCK = "h5py._objects", "phil"
_THREAD_POOL_LOCK = "concurrent.futures.thread", "_global_shutdown_lock"

_locks: list[Any] = []
_held_locks_by_thread: dict[int, ExitStack] = {}


def hold_during_fork(lock: Any) -> None:
    """Make every `fork` acquire `lock`, a `threading` lock, and then release it in both processes."""
    _locks.append(lock)


def _is_other_thread_importing() -> bool:
    """Return whether another thread is in an import that a function of this library started."""
    for thread_id, innermost_frame in sys._current_frames().items():
        if thread_id == threading.get_ident():
            continue
        is_importing = False
        for frame, _ in traceback.walk_stack(innermost_frame):
            is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if is_importing and frame.f_globals.get("__name__", "").startswith("imgindex"):
                return True
    return False


def _get_library_lock(module_name: str, attribute_path: str) -> Any:
    """Return the lock at `attribute_path` in `module_name`, or None unless that module is fully imported."""
    module: Any = sys.modules.get(module_name)
    return None if module is None or module.__spec__._initializing else attrgetter(attribute_path)(module)


def _try_acquire_locks(held_locks: ExitStack, wait_for_imports: bool) -> bool:
    """Acquire every lock into `held_locks`, and return whether all were available.

    With `wait_for_imports`, an import in progress counts as an unavailable lock.
    """
    _imp.acquire_lock()  # no import can start while this is held
    held_locks.callback(_imp.release_lock)
    if wait_for_imports and _is_other_thread_importing():
        return False
    for lock in _locks:
        if not lock.acquire(timeout=POLL_SECONDS):
            return False
        held_locks.callback(lock.release)
    hdf5_lock = _get_library_lock(*_HDF5_LOCK)  # h5py's own hooks release it after the fork
    return hdf5_lock is None or hdf5_lock.acquire(False)


def _acquire_locks() -> None:
    """Acquire all locks at once. None is held between attempts, so their order cannot cause a deadlock."""
    # h5py's own hook may have run already, and the rest of h5py's import needs this lock.
    if (hdf5_lock := _get_library_lock(*_HDF5_LOCK)) and hdf5_lock._is_owned():
        hdf5_lock.release()
    has_thread_pool_hooks = _THREAD_POOL_LOCK[0] in sys.modules
    deadline = time.monotonic() + IMPORT_TIMEOUT_SECONDS
    while True:
        with ExitStack() as held_locks:
            if _try_acquire_locks(held_locks, wait_for_imports=time.monotonic() < deadline):
                _held_locks_by_thread[threading.get_ident()] = held_locks.pop_all()
                break
        time.sleep(POLL_SECONDS)
    # Of the hooks registered during the wait, Python runs only the one after the fork, which releases this.
    if not has_thread_pool_hooks and (thread_pool_lock := _get_library_lock(*_THREAD_POOL_LOCK)):
        thread_pool_lock.acquire()


def _release_locks() -> None:
    """Release what `_acquire_locks` acquired in this thread, which is nothing if it was interrupted."""
    _held_locks_by_thread.pop(threading.get_ident(), ExitStack()).close()


system.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
