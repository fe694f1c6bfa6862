"""Records of the file system on which `add` last saw each directory. They are optional.

A file has its directory's location, unless it has a record of its own: a symbolic link does, and so does a
file that was absent when its directory was seen on another file system.
"""

import hashlib
import os
from typing import NamedTuple

from imgindex.core.metadata import encode_key
from imgindex.storage import keyspace
from imgindex.storage.catalog import FileStat, pack_file_stat
from imgindex.storage.mounts import ResolvedPath
from imgindex.storage.transactions import Snapshot

DIGEST_SIZE = 16


class Location(NamedTuple):
    digest: bytes  # of a directory's volume id and internal path
    inode: int

    @classmethod
    def from_path(cls, directory: ResolvedPath) -> Location:
        """Return the location of the resolved `directory`."""
        identity = encode_key(f"{directory.volume_id}\0{directory.internal_path}")
        return cls(_compute_digest(identity), directory.inode)

    def to_bytes(self) -> bytes:
        """Return the 24 stored bytes: the digest, then the inode."""
        return self.digest + self.inode.to_bytes(8, "little")


UNKNOWN_LOCATION = Location(bytes(DIGEST_SIZE), 0)


def make_directory_key(directory: str) -> bytes:
    """Return the LMDB key of the location record of `directory`."""
    return keyspace.LOCATIONS + _compute_digest(encode_key(directory))


def make_file_key(path: str, file_stat: FileStat) -> bytes:
    """Return the LMDB key of the location record of the file at `path`.

    It includes `file_stat`, so the record does not apply to a later file at `path`.
    """
    return keyspace.LOCATIONS + _compute_digest(encode_key(path) + b"\0" + pack_file_stat(file_stat))


def read_location(snapshot: Snapshot, record_key: bytes) -> Location | None:
    """Return the location under `record_key` in `snapshot`, or None.

    It needs no checksum: a damaged one matches no directory.
    """
    value = snapshot.get(record_key)
    if value is None:
        return None
    return Location(bytes(value[:DIGEST_SIZE]), int.from_bytes(value[DIGEST_SIZE:], "little"))


def read_file_location(snapshot: Snapshot, path: str, file_stat: FileStat) -> Location:
    """Return the location, in `snapshot`, of the file that was indexed at `path` with `file_stat`."""
    return (
        read_location(snapshot, make_file_key(path, file_stat))
        or read_location(snapshot, make_directory_key(os.path.dirname(path)))
        or UNKNOWN_LOCATION
    )


def _compute_digest(content: bytes) -> bytes:
    """Return the BLAKE2b digest of `content`, `DIGEST_SIZE` bytes long."""
    return hashlib.blake2b(content, digest_size=DIGEST_SIZE).digest()
