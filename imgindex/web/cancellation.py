"""Runs blocking work for a request, and drops it if the client disconnects."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect


async def run_while_connected[Result](
    request: Request, executor: Executor, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Return `function(*arguments)`, run on `executor`. The body of `request` must have been read, if needed.

    Raises `ClientDisconnect` as soon as its client disconnects. A call that is still queued then never runs.
    """
    task = asyncio.current_task()
    assert task
    result_future = asyncio.get_running_loop().run_in_executor(executor, function, *arguments)
    disconnect_task = asyncio.create_task(_cancel_on_disconnect(request, result_future))
    try:
        return await result_future
    except asyncio.CancelledError:
        if task.cancelling():  # by the server, at shutdown
            raise
        raise ClientDisconnect from None
    finally:
        disconnect_task.cancel()
        del result_future  # its exception's traceback refers to this frame, and so to `arguments`


async def _cancel_on_disconnect(request: Request, future: asyncio.Future[Any]) -> None:
    """Cancel `future` when the client of `request` disconnects."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    future.cancel()
