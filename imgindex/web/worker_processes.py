"""The processes that decode uploads and run searches. Unlike a thread, a process can be killed."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import Request

import imgindex
from imgindex.web.cancellation import run_while_connected

WORKER_COUNT = min(max(os.process_cpu_count() or 1, 2), 4)
MAX_WORKER_MEMORY_BYTES = 1_500_000_000
UPLOAD_TIMEOUT_SECONDS = 60
ABANDONED_CALL_TIMEOUT_SECONDS = 1.0  # about what it costs to start another worker

_WORKER_SCRIPT = Path(__file__).with_name("worker_main.py")
_PIPE_ERRORS = OSError, EOFError, pickle.UnpicklingError


class _Worker:
    """One process that runs `worker_main.py`."""

    def __init__(self, index_path: Path) -> None:
        """Start the process, and wait until it has loaded the kernels by a query of `index_path`."""
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", _WORKER_SCRIPT, str(os.getpid()), str(MAX_WORKER_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is the server's to handle
        )
        try:
            self.send_call(index_path, "query", {"image": np.zeros((8, 8), np.uint8)})
        except _PIPE_ERRORS as error:
            self.stop_process()
            raise imgindex.Error(f"cannot start a worker process with {sys.executable}") from error

    def send_call(self, index_path: Path, method_name: str, arguments: dict[str, Any]) -> Any:
        """Return the result, or the exception, of `method_name(**arguments)` on the index at `index_path`."""
        assert self.process.stdin and self.process.stdout
        pickle.dump((index_path, method_name, arguments), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def stop_process(self) -> None:
        """Kill the process, close its pipes and wait for it."""
        with suppress(OSError), self.process:
            self.process.kill()


class _Watchdog:
    """Kills the worker of one call if that exceeds its timeout, or runs on after being abandoned."""

    def __init__(self, timeout_seconds: float | None) -> None:
        """Allow the call `timeout_seconds`, or any time if None."""
        self._timeout_seconds = timeout_seconds
        self.is_unneeded = threading.Event()  # the call has finished, or its client has left
        self.is_finished = threading.Event()
        self.has_killed = False

    def watch_worker(self, worker: _Worker) -> None:
        """Block until the call finishes, or kill `worker`."""
        if not (
            self.is_unneeded.wait(self._timeout_seconds)
            and self.is_finished.wait(ABANDONED_CALL_TIMEOUT_SECONDS)
        ):
            self.has_killed = True
            worker.process.kill()


class WorkerProcesses:
    """Up to `WORKER_COUNT` workers, started on demand. Further calls are queued."""

    def __init__(self) -> None:
        self._thread_pool = ThreadPoolExecutor(WORKER_COUNT, "imgindex-worker")
        self._idle_workers: list[_Worker] = []
        atexit.register(self.stop_idle_workers)

    def start_worker(self, index_path: Path) -> None:
        """Have a worker ready for `index_path`, so that the first search does not wait."""
        self._idle_workers.append(self._acquire_worker(index_path))

    def stop_idle_workers(self) -> None:
        """Stop the workers that are not running a call."""
        while self._idle_workers:
            self._idle_workers.pop().stop_process()

    async def call_method(
        self, request: Request, index_path: Path, method_name: str, arguments: dict[str, Any]
    ) -> Any:
        """Return `method_name(**arguments)` of the index at `index_path`, unless `request` is abandoned.

        An "image" among `arguments` is an upload. Raises `ImageError` if it exceeds a worker's limits.
        """
        has_upload = arguments.get("image") is not None
        is_scan = arguments.get("exact", False)
        if has_upload and is_scan:  # a scan may take any time, so decoding is timed separately
            await self.call_method(request, index_path, "describe", {"image": arguments["image"]})
        watchdog = _Watchdog(UPLOAD_TIMEOUT_SECONDS if has_upload and not is_scan else None)
        try:
            result = await run_while_connected(
                request, self._thread_pool, self._run_call, watchdog, index_path, method_name, arguments
            )
        finally:
            watchdog.is_unneeded.set()
        if isinstance(result, (MemoryError, *_PIPE_ERRORS)):
            if has_upload:
                raise imgindex.ImageError(
                    f"cannot read the image: its decoder crashed, or needed over {UPLOAD_TIMEOUT_SECONDS} s "
                    f"or {MAX_WORKER_MEMORY_BYTES:,} bytes of memory"
                )
            raise imgindex.Error("the search's worker process crashed or ran out of memory")
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result  # a cycle through the traceback would keep the upload in memory
        return result

    def _run_call(
        self, watchdog: _Watchdog, index_path: Path, method_name: str, arguments: dict[str, Any]
    ) -> Any:
        """Return a worker's `send_call(index_path, method_name, arguments)`, or its pipe's error.

        `watchdog` may kill the worker meanwhile.
        """
        worker = self._acquire_worker(index_path)
        watchdog_thread = threading.Thread(target=watchdog.watch_worker, args=[worker], daemon=True)
        watchdog_thread.start()
        is_reusable = False
        try:
            result = worker.send_call(index_path, method_name, arguments)
            is_reusable = True
            return result
        except _PIPE_ERRORS as error:
            return error.with_traceback(None)
        finally:
            watchdog.is_finished.set()
            watchdog.is_unneeded.set()
            watchdog_thread.join()
            if is_reusable and not watchdog.has_killed:
                self._idle_workers.append(worker)
            else:
                worker.stop_process()

    def _acquire_worker(self, index_path: Path) -> _Worker:
        """Return the most recently used idle worker that is alive, or else a new one for `index_path`."""
        with suppress(IndexError):
            while (worker := self._idle_workers.pop()).process.poll() is not None:
                worker.stop_process()
            return worker
        return _Worker(index_path)


@functools.cache
def get_worker_processes() -> WorkerProcesses:
    """Return the workers that all applications in this process share, which bounds their total memory."""
    return WorkerProcesses()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=get_worker_processes.cache_clear)
