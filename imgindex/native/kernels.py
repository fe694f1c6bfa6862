"""The decorators that every kernel uses, and the only user of Numba's private API.

Importing this module is slow, so import it lazily.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite.binding import ffi
from numba import extending
from numba.core import caching, compiler_lock, event, runtime, serialize

from imgindex.core.forking import hold_during_fork
from imgindex.native.source_stamps import compute_source_stamp

hold_during_fork(compiler_lock.global_compiler_lock._lock)  # held while a kernel is loaded or compiled
hold_during_fork(ffi.lib._lock._lock)  # held during each call to LLVM

# Sums may be reordered, so that loops vectorize. Infinities and NaNs keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "no_cfunc_wrapper": True,
}


_DIGEST_SIZE = hashlib.sha256().digest_size


class _KernelCache(caching.FunctionCache):
    """The machine code of one kernel on disk, in one file per signature and processor.

    Numba's own cache watches only the kernel's file, so it misses changes to subroutines and constants, and
    it trusts its index and data files. Here a file starts with a digest of the source stamp and the payload,
    so a stale or damaged file is a cache miss. Numba still chooses the directory and serializes the code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._source_stamp = compute_source_stamp(function.__module__)
        self._file_prefix = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def _get_entry_path(self, signature: Any, codegen: Any) -> Path:
        """Return the cache file for the argument types `signature` on `codegen`'s target processor."""
        variant = repr((signature, codegen.magic_tuple(), sys.implementation.cache_tag, sys.flags.optimize))
        return Path(self.cache_path, f"{self._file_prefix}.{zlib.crc32(variant.encode()):08x}.nbc")

    def _compute_digest(self, payload: bytes) -> bytes:
        """Return the SHA-256 of the source stamp and `payload`."""
        return hashlib.sha256(self._source_stamp + payload).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compile result for `signature` in the target `context`, or None on a miss."""
        # Numba's version refreshes `context`, which imports its whole compiler and SciPy: half of the run
        # time of a one-query process.
        runtime.rtsys.initialize(context)
        try:
            entry = self._get_entry_path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        digest, payload = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
        if digest != self._compute_digest(payload):
            return None
        key, serialized = pickle.loads(payload)
        if key != self._index_key(signature, context.codegen()):
            return None
        return self._impl.rebuild(context, serialized)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the result `compiled` for `signature` atomically. A failed write only causes a recompile."""
        if not self._impl.check_cachable(compiled):
            return
        payload = serialize.dumps((self._index_key(signature, compiled.codegen), self._impl.reduce(compiled)))
        path = self._get_entry_path(signature, compiled.codegen)
        temporary_path = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary_path.write_bytes(self._compute_digest(payload) + payload)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a `function` that Python calls: compile it on first use, and cache the machine code."""
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError, OSError):  # no writable cache directory, or no source file
        dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a `function` that only kernels call. Calling it from Python crashes: it has no wrapper."""
    return cast(Function, numba.njit(**{**_OPTIONS, "no_cpython_wrapper": True})(function))


def inline_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate an inner-loop `function`: always inlined, with no reference counting or allocation."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": True, "_nrt": False}
    return cast(Function, numba.njit(**options)(function))


intrinsic: Any = extending.intrinsic  # its stubs take the typing context for an argument


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """Return the number of set bits in the integer `word`."""
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


def has_cpu_feature(context: Any, name: str) -> bool:
    """Return whether the lowering `context` compiles for a processor with the LLVM feature `name`."""
    return f"+{name}" in context.codegen().magic_tuple()[2].split(",")


class _CompileListener(event.Listener):
    """Logs the first compilation of one of our kernels, so that an interface can explain the wait."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        """Log the notice if `compile_event` is the first for an imgindex function."""
        if not self.has_logged and compile_event.data["dispatcher"].py_func.__module__.startswith(
            "imgindex."
        ):
            self.has_logged = True
            logging.getLogger("imgindex").info(
                "Compiling kernels for this machine. Each is compiled only once."
            )

    def on_end(self, compile_event: Any) -> None:
        """Ignore `compile_event`. The listener interface requires this method."""
        pass


event.register("numba:compile", _CompileListener())
