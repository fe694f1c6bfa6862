"""The program of a worker process: it answers pickled calls of `Index` methods, one at a time.

It is run by its path, because importing `imgindex.web` would load FastAPI into every worker.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import imgindex

IDLE_CLOSE_SECONDS = 10  # then the indexes are closed, so that segments deleted since do not stay mapped
POLL_SECONDS = 0.5


class _CallHandler:
    """Keeps indexes open, for reading, between calls."""

    def __init__(self) -> None:
        self._index_by_path: dict[Path, imgindex.Index] = {}
        self._last_call_time = time.monotonic()

    def run_call(self, path: Path, method_name: str, arguments: dict[str, Any]) -> Any:
        """Return the result, or the exception, of `method_name(**arguments)` on the index at `path`."""
        self._last_call_time = time.monotonic()
        try:
            index = self._index_by_path.get(path)
            if index is None:
                index = self._index_by_path[path] = imgindex.open(path, workers=0)
            index.reopen_if_replaced()
            return getattr(index, method_name)(**arguments)
        except (imgindex.Error, MemoryError) as error:
            return error
        except Exception:
            return RuntimeError(traceback.format_exc())

    def monitor_process(self, parent_pid: int) -> None:
        """Release idle indexes until the process `parent_pid` has ended, then exit, even during a call."""
        while os.getppid() == parent_pid:
            time.sleep(POLL_SECONDS)
            if time.monotonic() > self._last_call_time + IDLE_CLOSE_SECONDS:
                self._index_by_path.clear()  # a running call keeps its own reference
        os._exit(0)


def serve_calls(parent_pid: int, max_memory_bytes: int) -> None:
    """Answer the calls of `parent_pid` on stdin until it closes, allocating at most `max_memory_bytes`."""
    if sys.platform == "linux":  # where this limit covers every allocation, and no read-only mapped file
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= soft_limit < max_memory_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (max_memory_bytes, hard_limit))
    handler = _CallHandler()
    threading.Thread(target=handler.monitor_process, args=[parent_pid], daemon=True).start()
    with open(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # some decoders print warnings
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            pickle.dump(handler.run_call(*pickle.load(sys.stdin.buffer)), results)
            results.flush()


if __name__ == "__main__":
    serve_calls(*map(int, sys.argv[1:]))
