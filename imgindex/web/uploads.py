"""Reads request bodies, within limits on the size of each and on their total."""

import asyncio
import io
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request

EXTRA_CAPACITY_BYTES = 100_000_000  # for other uploads, beside one of the maximum size
STALL_TIMEOUT_SECONDS = 30  # so that a stalled client cannot keep its reservation
RETRY_HEADERS = {"Retry-After": "1"}

BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
UPLOAD_OPENAPI = {"requestBody": {"required": True, "content": {"application/octet-stream": BINARY_SCHEMA}}}


class UploadBudget:
    """Counts the bytes of the uploads that are being received or processed."""

    def __init__(self, max_upload_bytes: int) -> None:
        """Allow each upload `max_upload_bytes`, and all together `EXTRA_CAPACITY_BYTES` more."""
        self.max_upload_bytes = max_upload_bytes
        self._capacity_bytes = max_upload_bytes + EXTRA_CAPACITY_BYTES
        self._reserved_bytes = 0
        self._lock = threading.Lock()

    def resize_reservation(self, old_bytes: int, new_bytes: float) -> int:
        """Change an upload's reservation from `old_bytes` to `new_bytes`, and return the latter.

        Raises `HTTPException` instead if the upload, or the total, would be over its limit.
        """
        if new_bytes > self.max_upload_bytes:
            raise HTTPException(413, f"the upload is over the limit of {self.max_upload_bytes:,} bytes")
        with self._lock:
            total_bytes = self._reserved_bytes - old_bytes + int(new_bytes)
            if total_bytes > self._capacity_bytes:
                detail = f"uploads in progress would exceed {self._capacity_bytes:,} bytes: try again"
                raise HTTPException(503, detail, RETRY_HEADERS)
            self._reserved_bytes = total_bytes
        return int(new_bytes)


@asynccontextmanager
async def read_upload(request: Request) -> AsyncIterator[bytes]:
    """Yield the body of `request`, which counts toward its application's `UploadBudget` within the block.

    Raises `HTTPException` if it is over a limit, stalls, or is a multipart form.
    """
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "send the file itself as the body, not a form: curl --data-binary @FILE")
    budget: UploadBudget = request.app.state.upload_budget
    content_length = request.headers.get("content-length", "")
    reserved_bytes = budget.resize_reservation(0, float(content_length) if content_length.isdecimal() else 0)
    try:
        with io.BytesIO() as body:
            chunks = request.stream()
            while chunk := await _read_chunk(chunks):
                if body.tell() + len(chunk) > reserved_bytes:
                    reserved_bytes = budget.resize_reservation(reserved_bytes, body.tell() + len(chunk))
                body.write(chunk)
            yield body.getvalue()
    finally:
        budget.resize_reservation(reserved_bytes, 0)


async def _read_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    """Return the next of `chunks`, which is empty at the end. Raises `HTTPException` if it is overdue."""
    try:
        async with asyncio.timeout(STALL_TIMEOUT_SECONDS):
            return await anext(chunks, b"")
    except TimeoutError:
        raise HTTPException(408, f"the upload sent nothing for {STALL_TIMEOUT_SECONDS} s") from None
