"""The standalone server."""

import secrets
import socket
from collections.abc import Callable, Iterable
from types import FrameType
from urllib.parse import quote

import uvicorn

from imgindex import Index, RefusedError
from imgindex.web.access_control import AccessPolicy, is_loopback
from imgindex.web.app import MAX_UPLOAD_BYTES, build_app, normalize_hosts
from imgindex.web.worker_processes import get_worker_processes

MAX_REQUEST_HEAD_BYTES = 512 << 10  # a 22 KB id, and 64 KiB of percent-encoded metadata


def serve(
    index: Index,
    host: str = "127.0.0.1",
    port: int = 8765,
    *,
    token: str | None = None,
    hosts: Iterable[str] = (),
    write: bool = False,
    max_upload_bytes: int = MAX_UPLOAD_BYTES,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Serve `index` on `host` and `port` until interrupted.

    `on_ready` is called with the page's URL, which has the token in its fragment. `hosts`, `write` and
    `max_upload_bytes` are as in `create_app`.

    Without a `token`, a random one is generated. On loopback and with no `hosts`, a direct curl of the
    process's user may read without a generated token. Every other client, and every write, must send it.
    """
    with _create_listener(host, port) as listener:
        address, port = listener.getsockname()[:2]
        allowed_hosts = list(normalize_hosts(hosts))
        if not is_loopback(address):
            machine_name = socket.gethostname()
            host = machine_name if address in ("0.0.0.0", "::") else host
            allowed_hosts += host, machine_name, f"{machine_name.partition('.')[0]}.local"
        elif not is_loopback(host):
            host = address
        exempts_owner = token is None and not allowed_hosts
        token = secrets.token_urlsafe(24) if token is None else token
        access = AccessPolicy(
            token, normalize_hosts(allowed_hosts), public=False, exempts_owner=exempts_owner, write=write
        )
        app = build_app(index, access, max_upload_bytes)

        class Server(uvicorn.Server):
            def handle_exit(self, sig: int, frame: FrameType | None) -> None:
                """Cancel the duplicate scans, then pass the signal `sig` and `frame` to uvicorn."""
                app.state.scanner.stop_scans()
                super().handle_exit(sig, frame)

        get_worker_processes().start_worker(index.path)
        if on_ready:
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
            on_ready(f"{url}#token={quote(token, safe='')}")
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            http="h11",
            h11_max_incomplete_event_size=MAX_REQUEST_HEAD_BYTES,
            ws="none",
            timeout_graceful_shutdown=2,
        )
        Server(config).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket listening on `host` and `port`. Raises `RefusedError` if it cannot bind."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise RefusedError(f"cannot listen on {host} port {port} ({reason}): choose another") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids a 40 ms delayed ACK per reply
    return listener
