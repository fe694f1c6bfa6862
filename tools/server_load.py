"""Start `imgindex serve --write` on loopback, and load it with clients that search, view and write.

    python tools/server_load.py PHOTOS [--clients 32] [--seconds 300]

Each client writes only its own keys, so it knows what the index must hold. At the end the server is killed,
and every acknowledged write is compared with the index.
"""

import argparse
import base64
import hashlib
import io
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from PIL import Image

import imgindex

KEYS_PER_CLIENT = 8
MAX_PHOTO_COUNT = 1000


def get_image_path(key: str) -> str:
    """Return the URL path of the image with `key`."""
    return f"api/images/{base64.urlsafe_b64encode(key.encode()).decode().rstrip('=')}"


class Client:
    """One client, which counts its requests by outcome."""

    def __init__(self, number: int, http: httpx.Client, photo_paths: list[str]) -> None:
        """Seed client `number`, which sends through `http`. `photo_paths` are indexed and never change."""
        self.number, self.http, self.photo_paths = number, http, photo_paths
        self.rng, self.counts = random.Random(number), Counter()
        self.metadata_by_key: dict[str, dict] = {}  # of its acknowledged writes

    def run_until(self, deadline: float) -> None:
        """Send random requests until `time.monotonic()` passes `deadline`."""
        while time.monotonic() < deadline:
            action = self.rng.choice([self.search_photo, self.fetch_thumbnail, self.write_key])
            try:
                self.counts[action.__name__ if action() else "wrong answers"] += 1
            except httpx.HTTPStatusError as error:
                self.counts[f"status {error.response.status_code}"] += 1

    def search_photo(self) -> bool:
        """Upload an indexed photo, and return whether its own key is among the identical matches."""
        path = self.rng.choice(self.photo_paths)
        matches = self.http.post("api/matches", content=Path(path).read_bytes()).raise_for_status().json()
        return path in [match["key"] for match in matches if match["relation"] == "identical"]

    def fetch_thumbnail(self) -> bool:
        """Fetch a thumbnail, and return whether it decodes within the requested size."""
        url = f"{get_image_path(self.rng.choice(self.photo_paths))}/thumbnail?side=64"
        return max(Image.open(io.BytesIO(self.http.get(url).raise_for_status().content)).size) <= 64

    def write_key(self) -> bool:
        """Put, patch or delete one of this client's keys, and return whether a read then agrees."""
        key = f"client{self.number}/{self.rng.randrange(KEYS_PER_CLIENT)}"
        url, metadata = get_image_path(key), {"version": self.counts.total()}
        if key not in self.metadata_by_key:
            # The suffix makes new content, which the server must decode.
            suffix = hashlib.sha256(f"{key} {metadata}".encode()).digest()
            content = Path(self.rng.choice(self.photo_paths)).read_bytes() + suffix
            self.http.put(url, content=content, params={"metadata": json.dumps(metadata)}).raise_for_status()
        elif self.rng.random() < 0.5:
            self.http.patch(url, json=metadata).raise_for_status()
        else:
            self.http.delete(url).raise_for_status()
            del self.metadata_by_key[key]
            return self.http.get(url).status_code == 404
        self.metadata_by_key[key] = metadata
        return self.http.get(url).raise_for_status().json()["metadata"] == metadata


def measure_memory_bytes(server: psutil.Process) -> int:
    """Return the summed resident memory of `server` and its workers, which counts shared pages repeatedly."""
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def run_load(photo_directory: Path, client_count: int, seconds: float) -> tuple[Counter, int]:
    """Run `client_count` clients for `seconds` on an index of `photo_directory`.

    Returns the count of each outcome, and the server's peak memory in bytes.
    """
    with tempfile.TemporaryDirectory() as index_directory:
        with imgindex.open(index_directory, "a", workers=0) as index:
            index.add([file.path for file in imgindex.find_images(photo_directory)][:MAX_PHOTO_COUNT])
            photo_paths = index.keys()
        token = secrets.token_urlsafe()
        command = [sys.executable, "-m", "imgindex", "serve", "--write", "--port", "0", "-i", index_directory]
        server = psutil.Popen(
            command, env=os.environ | {"IMGINDEX_TOKEN": token}, stdout=subprocess.PIPE, text=True
        )
        try:
            url, headers = (
                server.stdout.readline().strip().split("#")[0],
                {"Authorization": f"Bearer {token}"},
            )
            with (
                httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
                ThreadPoolExecutor(client_count) as threads,
            ):
                clients = [Client(number, http, photo_paths) for number in range(client_count)]
                futures = [threads.submit(client.run_until, time.monotonic() + seconds) for client in clients]
                peak_bytes = measure_memory_bytes(server)
                while wait(futures, timeout=0.5).not_done:
                    peak_bytes = max(peak_bytes, measure_memory_bytes(server))
                for future in futures:
                    future.result()
        finally:
            server.kill()
            server.communicate()
        expected = {key: value for client in clients for key, value in client.metadata_by_key.items()}
        with imgindex.open(index_directory) as index:
            stored = {entry.key: entry.metadata for entry in index.list() if not entry.is_file}
        counts = sum((client.counts for client in clients), Counter())
        counts["lost writes"] = sum(stored.get(key) != expected.get(key) for key in stored | expected)
        return counts, peak_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a directory of images")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    outcome_counts, peak_memory_bytes = run_load(options.photos, options.clients, options.seconds)
    print(dict(outcome_counts), f"peak memory {peak_memory_bytes / 1e6:.0f} MB")
