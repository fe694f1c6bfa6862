"""Detects new, changed and deleted XMP sidecars by their file stats, without reading them."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress

from imgindex.core.paths import list_sidecar_paths
from imgindex.storage.catalog import FileStat


def stat_sidecars(path: str, listed_paths: Collection[str] | None = None) -> list[FileStat]:
    """Return the file stat of each sidecar of the image file `path`.

    `listed_paths`, if given, holds the lower-case paths of its directory's sidecars, to save system calls.
    """
    file_stats: list[FileStat] = []
    if listed_paths is not None and not listed_paths:
        return file_stats
    for sidecar in list_sidecar_paths(path):
        if listed_paths is None or sidecar.lower() in listed_paths:
            with suppress(OSError):
                file_stats.append(FileStat.from_stat(os.stat(sidecar)))
    return file_stats


def compute_sidecar_digest(file_stats: list[FileStat]) -> bytes:
    """Return an 8-byte digest of the sizes and timestamps in `file_stats`, or empty bytes for no sidecar."""
    if not file_stats:
        return b""
    versions = ",".join(f"{stat.size} {stat.mtime_ns} {stat.ctime_ns}" for stat in file_stats)
    return hashlib.blake2b(versions.encode(), digest_size=8).digest()
