"""Identifies the clients that need no token.

The peer's address and user are not enough: a proxy or tunnel connects from loopback, may run as the
server's user, and need not add a header. So the peer's program is checked too. curl does not relay for
others, and a curl of the server's user could read the image files directly.
"""

import os
import re
from contextlib import suppress

import psutil
from starlette.types import Scope

# Servers and middleware rewrite the scope's client address from such headers, so it is no evidence then.
_PROXY_HEADER = re.compile(rb"forwarded|^via$|-ip$")


def is_owner_client(scope: Scope) -> bool:
    """Return whether the request in the ASGI `scope` comes directly from the user who runs the server.

    That is a curl process of that user, or an in-process `TestClient`. Returns False wherever the operating
    system does not give the evidence. It blocks while it lists the processes.
    """
    client, server = scope.get("client"), scope.get("server")
    if not client or not server or any(_PROXY_HEADER.search(name) for name, _ in scope["headers"]):
        return False
    if "http.response.debug" in (scope.get("extensions") or {}):  # ASGI reserves it for test clients
        return True
    with suppress(psutil.Error, OSError):
        return psutil.POSIX and any(
            _is_owner_curl(pid, tuple(client), tuple(server)) for pid in psutil.pids()
        )
    return False


def _is_owner_curl(pid: int, client: tuple[str, int], server: tuple[str, int]) -> bool:
    """Return whether process `pid` is this user's curl, with a TCP connection from `client` to `server`."""
    try:
        process = psutil.Process(pid)
        return (
            process.name() == "curl"
            and set(process.uids()) == {os.geteuid()}
            and any((item.laddr, item.raddr) == (client, server) for item in process.net_connections("tcp"))
        )
    except psutil.Error:  # it has exited, or may not be inspected
        return False
