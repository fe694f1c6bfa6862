"""Access control, tested with real clients, users and a proxy on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import uvicorn
from fastapi import FastAPI

import imgindex
from imgindex.web import create_app

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on the PATH")

OTHER_UID = 65534


def get_curl_status(port, *arguments, **process_options):
    """Return the HTTP status that a real curl process gets from `api/status` on `port`."""
    command = ["curl", "-qs", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}", *arguments]
    url = f"http://127.0.0.1:{port}/api/status"
    return int(subprocess.check_output([*command, url], cwd="/", timeout=60, **process_options))


@contextmanager
def run_tunnel(server_port):
    """Yield the port of a tunnel that relays one connection byte for byte, as this user."""

    def copy_bytes(source, destination):
        with suppress(OSError):
            while chunk := source.recv(65536):
                destination.sendall(chunk)
            destination.shutdown(socket.SHUT_WR)

    def relay_connection():
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", server_port)) as server:
            replies = threading.Thread(target=copy_bytes, args=(server, client))
            replies.start()
            copy_bytes(client, server)
            replies.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = threading.Thread(target=relay_connection, daemon=True)
        relay.start()
        yield listener.getsockname()[1]
        relay.join()


@contextmanager
def run_serve(directory, *arguments, stdout=subprocess.PIPE):
    """Yield a running `imgindex serve` process, with an empty index in `directory`."""
    imgindex.open(directory, "a", workers=0).close()
    command = [sys.executable, "-m", "imgindex", "serve", "-i", directory, "--port", "0", *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "IMGINDEX_TOKEN"}
    with subprocess.Popen(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def parse_url(line):
    """Return the port and the token in the address that `serve` prints."""
    url, token = line.strip().split("#token=")
    return httpx.URL(url).port, token


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    """The port and the generated token of `imgindex serve` with its defaults."""
    with run_serve(tmp_path_factory.mktemp("index")) as process:
        yield parse_url(process.stdout.readline())


@pytest.fixture
def mounted_port(index):
    """The port of an application that mounts `create_app(index)`, under uvicorn's defaults."""
    parent_app = FastAPI()
    parent_app.mount("/", create_app(index))
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(parent_app, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    yield listener.getsockname()[1]
    server.should_exit = True
    thread.join()


@pytest.fixture(params=["serve", "mounted"])
def endpoint(request):
    """A server's port, and the status with which it refuses a client that has no token."""
    if request.param == "serve":
        return request.getfixturevalue("default_server")[0], 401
    return request.getfixturevalue("mounted_port"), 403


def test_only_the_owners_direct_curl_needs_no_token(endpoint):
    port, refused_status = endpoint
    assert get_curl_status(port) == 200
    with run_tunnel(port) as tunnel_port:
        assert get_curl_status(tunnel_port, "-H", f"Host: 127.0.0.1:{port}") == refused_status
    response = httpx.get(
        f"http://127.0.0.1:{port}/api/status", headers={"User-Agent": "curl/8.0"}, trust_env=False
    )
    assert response.status_code == refused_status


def test_forwarded_requests_need_the_token(endpoint):
    port, refused_status = endpoint
    for header in (
        "X-Real-IP: 127.0.0.1",
        "Forwarded: for=127.0.0.1",
        "X-Forwarded-For: 127.0.0.1",
        "Via: 1.1 a",
    ):
        assert get_curl_status(port, "-H", header) == refused_status


@pytest.mark.skipif(os.geteuid() != 0, reason="system limit: only root can run curl as another user")
def test_another_user_needs_the_token(endpoint):
    port, refused_status = endpoint
    assert get_curl_status(port, user=OTHER_UID) == refused_status


def test_the_printed_token_works_through_a_tunnel(default_server):
    port, token = default_server
    with run_tunnel(port) as tunnel_port:
        assert get_curl_status(tunnel_port, "-H", f"Authorization: Bearer {token}") == 200
    assert get_curl_status(port, "-H", "Authorization: Bearer wrong") == 401


@pytest.mark.parametrize("error", [psutil.AccessDenied(), PermissionError()])
def test_an_unidentifiable_peer_is_refused(mounted_port, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(psutil.Process, "net_connections", raise_error)
    assert get_curl_status(mounted_port) == 403


def test_an_explicit_token_applies_to_the_owner_too(tmp_path):
    with run_serve(tmp_path, "--token", "secret") as process:
        port, token = parse_url(process.stdout.readline())
        assert (token, get_curl_status(port)) == ("secret", 401)
        assert "process list: set IMGINDEX_TOKEN" in process.stderr.readline()


def test_the_token_stays_out_of_a_log_that_others_can_read(tmp_path):
    log = tmp_path / "serve.log"
    log.touch()
    log.chmod(0o644)
    with log.open("w") as stdout, run_serve(tmp_path / "index", stdout=stdout) as process:
        message = next(line for line in process.stderr if " is in " in line)
        url_file = Path(message.strip().partition(" is in ")[2])
        port, token = parse_url(url_file.read_text())
        assert url_file.stat().st_mode & 0o077 == 0
        assert get_curl_status(port, "-H", f"Authorization: Bearer {token}") == 200
        assert token not in message
    assert log.read_text() == f"http://127.0.0.1:{port}/\n"
    assert not url_file.exists()
