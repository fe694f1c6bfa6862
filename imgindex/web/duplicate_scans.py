"""Duplicate scans that run on a thread pool and stream their events."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import imgindex
from imgindex.web import schemas

MAX_CONCURRENT_SCANS = 2  # further scans are queued, which leaves CPU time for searches


class _ScanCancelled(Exception):
    """Raised in a scan's callbacks to cancel it."""


class DuplicateScanner:
    """Runs `Index.duplicates` on `index` for HTTP clients."""

    def __init__(self, index: imgindex.Index) -> None:
        self._index = index
        self._scan_pool = ThreadPoolExecutor(MAX_CONCURRENT_SCANS, "imgindex-scan")
        self._is_stopped = False

    def stop_scans(self) -> None:
        """Cancel every scan, so that server shutdown does not wait for them."""
        self._is_stopped = True

    async def stream_events(self, **scan_options: Any) -> AsyncIterator[bytes]:
        """Yield a JSON line for each `ScanEvent` of `Index.duplicates(**scan_options)`.

        Closing the iterator, as when the client disconnects, cancels the scan.
        """
        loop, disconnected = asyncio.get_running_loop(), threading.Event()
        queue: asyncio.Queue[bytes] = asyncio.Queue()  # unbounded: a stalled reader must not pin a snapshot

        def emit_event(**event: Any) -> None:
            """Queue `event` as a JSON line. Raises `_ScanCancelled` after a disconnect or `stop_scans`."""
            if disconnected.is_set() or self._is_stopped:
                raise _ScanCancelled
            loop.call_soon_threadsafe(queue.put_nowait, schemas.encode_json(event) + b"\n")

        def run_scan() -> None:
            """Emit the scan's progress, skipped files and groups, then `done` or `error`."""
            try:
                for group in self._index.duplicates(
                    on_left_out=lambda skipped: emit_event(left_out=skipped),
                    progress=lambda progress: emit_event(progress=progress),
                    **scan_options,
                ):
                    members = schemas.build_members(self._index, group)
                    if len(members) > 1 and members[0].key == group.keys[0]:  # unless since removed
                        emit_event(group=members)
                emit_event(done=True)
            except imgindex.Error as error:
                emit_event(error=str(error))

        scan_future = loop.run_in_executor(self._scan_pool, _run_until_cancelled, run_scan)
        scan_future.add_done_callback(lambda _: queue.put_nowait(b""))
        try:
            while line := await queue.get():
                yield line
            await scan_future
        finally:
            disconnected.set()


def _run_until_cancelled(run_scan: Callable[[], None]) -> None:
    """Call `run_scan`, and return normally if it raises `_ScanCancelled`."""
    with suppress(_ScanCancelled):
        run_scan()
