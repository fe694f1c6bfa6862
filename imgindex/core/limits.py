"""Recognizes exhausted file descriptors and address space, which libraries report in many ways."""

import errno
import os
from contextlib import ExitStack

from imgindex.core import system
from imgindex.core.errors import Error

# Below this, LLVM and OpenBLAS can abort the process instead of raising. Found by sweeping `ulimit -v`.
MIN_ADDRESS_SPACE_KIB = 1_000_000

_OPEN_FILES_MESSAGE = "too many open files: raise 'ulimit -n'"
# In lower case, from the dynamic loader, the C library, Python's threads and C++.
_MEMORY_PHRASES = ("failed to map segment", "cannot allocate memory", "can't start new thread", "bad_alloc")


def find_limit_message(error: BaseException | None) -> str | None:
    """Return a message with a hint if `error`, or one that led to it, comes from a resource limit."""
    while error:
        text = str(error).lower()
        if os.strerror(errno.EMFILE).lower() in text:
            return _OPEN_FILES_MESSAGE
        if isinstance(error, MemoryError) or any(phrase in text for phrase in _MEMORY_PHRASES):
            return f"out of memory{format_memory_hint() or ': close other programs, or use fewer workers'}"
        error = error.__cause__ or error.__context__
    return None


def format_memory_hint() -> str:
    """Return a suffix for the message of an error that `ulimit -v` may have caused. Empty if unlimited."""
    limit = system.get_address_space_limit()
    return "" if limit is None else f": raise 'ulimit -v', which is {limit >> 10}"


def require_address_space() -> None:
    """Raise `Error` if `ulimit -v` is below `MIN_ADDRESS_SPACE_KIB`."""
    limit = system.get_address_space_limit()
    if limit is not None and limit >> 10 < MIN_ADDRESS_SPACE_KIB:
        raise Error(f"too little address space{format_memory_hint()}, to at least {MIN_ADDRESS_SPACE_KIB}")


def require_descriptors(descriptor_count: int) -> None:
    """Raise `Error` unless this process can open `descriptor_count` more files, for worker processes."""
    try:
        with ExitStack() as stack:
            for _ in range(descriptor_count):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise Error(f"{_OPEN_FILES_MESSAGE}, or use 0 workers") from error
