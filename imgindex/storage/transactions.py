"""The read-only view of one commit, and the transaction that makes the next."""

import zlib
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import DamagedError
from imgindex.features.record import Records
from imgindex.storage import disk, keyspace, segments
from imgindex.storage.commit_cache import CommitCache
from imgindex.storage.manifest import Manifest, TableFile
from imgindex.storage.rows import REPAIR_HINT, RecordReader, RowReader

CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any value that ends with its own


def append_crc(value: bytes, seed: int = 0) -> bytes:
    """Return `value` followed by its CRC-32, started from `seed`. LMDB keeps no checksums of its own."""
    return value + zlib.crc32(value, seed).to_bytes(4, "little")


def read_manifest(lmdb_transaction: Any, directory: Path) -> Manifest:
    """Return the manifest that `lmdb_transaction` sees. `directory` is for error messages."""
    return Manifest.from_bytes(
        lmdb_transaction.get(keyspace.VERSION), lmdb_transaction.get(keyspace.MANIFEST), str(directory)
    )


class Snapshot:
    """A consistent view of one commit. Values point into LMDB's map, and are invalid once it ends."""

    __slots__ = ("_cache", "directory", "get", "lmdb_transaction", "manifest", "row_reader")

    def __init__(
        self,
        lmdb_transaction: Any,
        directory: Path,
        manifest: Manifest,
        row_reader: RowReader,
        cache: CommitCache,
    ) -> None:
        """Wrap `lmdb_transaction` on the index in `directory`.

        `manifest`, `row_reader` and `cache` are shared by all snapshots of the commit.
        """
        self.lmdb_transaction, self.directory, self.manifest = lmdb_transaction, directory, manifest
        self.row_reader, self._cache = row_reader, cache
        self.get: Callable[[bytes], memoryview | None] = lmdb_transaction.get

    def get_required(self, key: bytes) -> memoryview:
        """Return the value of `key`, which another record refers to. Raises `DamagedError` if absent."""
        value = self.get(key)
        if value is None:
            raise DamagedError(f"{self.directory} is missing the record {key.hex()}: {REPAIR_HINT}")
        return value

    def strip_crc(self, value: memoryview, seed: int = 0) -> bytes:
        """Return `value` without its CRC-32, started from `seed`. Raises `DamagedError` on a mismatch."""
        if zlib.crc32(value, seed) != CRC_RESIDUE:
            raise DamagedError(f"a record in {self.directory} fails its checksum: {REPAIR_HINT}")
        return value.tobytes()[:-4]

    def scan_prefix(self, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, memoryview]]:
        """Yield (key, value) for each key that starts with `prefix`, in order from the key `start`."""
        cursor = self.lmdb_transaction.cursor()
        if cursor.set_range(start or prefix):
            for view, value in cursor:
                key = view.tobytes()
                if not key.startswith(prefix):
                    return
                yield key, value

    def find_previous_key(self, key: bytes) -> bytes:
        """Return the greatest LMDB key below `key`, or empty bytes if there is none."""
        cursor = self.lmdb_transaction.cursor()
        has_previous = cursor.prev() if cursor.set_range(key) else cursor.last()
        return bytes(cursor.key()) if has_previous else b""

    def count_records(self, prefix: bytes) -> int:
        """Return the number of LMDB records whose keys start with `prefix`."""
        return sum(1 for _ in self.scan_prefix(prefix))

    def get_cached[Value](self, key: Hashable, compute: Callable[[Snapshot], Value]) -> Value:
        """Return `compute(self)`, cached under `key` for this commit until its `nbytes` get it evicted."""
        value = self._cache.values.get(key)
        if value is None:
            self._cache.store_value(key, value := compute(self))
        return value

    def get_pinned[Value](self, key: Hashable, compute: Callable[[Snapshot], Value]) -> Value:
        """Return `compute(self)`, kept under `key` for this commit, within which no page moves.

        It is never evicted, so `key` must be one of a few constants.
        """
        value = self._cache.pinned_values.get(key)
        if value is None:
            value = self._cache.pinned_values[key] = compute(self)
        return value

    def get_group_reader(self, name: str) -> RecordReader:
        """Return the reader of the column group `name`, after verifying the sizes of its files.

        Call it for each snapshot before a kernel uses the group's addresses.
        """
        reader = self.row_reader.groups[name]
        reader.verify_sizes()
        return reader

    def get_live_rows(self) -> NDArray[np.uint32]:
        """Return the rows that have a key, ascending."""
        is_live = np.ones(self.manifest.row_count, bool)
        is_live[[int.from_bytes(key[1:]) for key, _ in self.scan_prefix(keyspace.TOMBSTONES)]] = False
        return np.flatnonzero(is_live).astype(np.uint32)


class Transaction(Snapshot):
    """Changes that become visible and durable atomically. A write invalidates values read before it."""

    __slots__ = ("changed_rows",)

    def __init__(self, *arguments: Any) -> None:
        """Take the `arguments` of a `Snapshot`."""
        super().__init__(*arguments)
        self.changed_rows: set[int] = set()  # whose entries were written or deleted, for the field index

    def put(self, key: bytes, value: bytes) -> None:
        """Set the LMDB record `key` to `value`."""
        self.lmdb_transaction.put(key, value)

    def delete(self, key: bytes) -> None:
        """Delete the LMDB record `key`, if it exists."""
        self.lmdb_transaction.delete(key)

    def delete_prefix(self, prefix: bytes) -> None:
        """Delete every LMDB record whose key starts with `prefix`."""
        cursor = self.lmdb_transaction.cursor()
        if cursor.set_range(prefix):
            while cursor.key()[: len(prefix)] == prefix:
                cursor.delete()

    def append_records(self, records: Records) -> None:
        """Store `records` as new rows. They are synced to disk before the commit."""
        manifest = self.manifest
        description = {
            "settings": manifest.settings.to_json(),
            "signature_version": manifest.signature_version,
            "has_format_1_rows": manifest.format_1_row_count > 0,
        }
        manifest.segments = segments.write_records(
            self.directory, manifest.segments, manifest.row_count, records, manifest.generation, description
        )
        manifest.row_count += len(records)
        self.remap_files()

    def remap_files(self) -> None:
        """Update `row_reader` after a change to the manifest's segments or groups."""
        self.row_reader = RowReader(self.directory, self.manifest, self.row_reader)

    def write_table(self, row_range: range, content: bytes) -> TableFile:
        """Write `content` as the descriptor table of `row_range`, and return its manifest entry.

        The caller must add that to the manifest.
        """
        path = (
            self.directory
            / f"table-{self.manifest.generation:04}-{row_range.start:08}-{len(row_range):06}.bin"
        )
        path.with_suffix(".tmp").write_bytes(content)
        disk.rename_atomically(path.with_suffix(".tmp"), path)
        return TableFile(path.name, row_range.start, len(row_range), len(content))

    def reset_index(self, environment: Any) -> None:
        """Delete every record of the LMDB `environment`, and start a new generation.

        New rows go to new files, so the old files stay intact until the commit.
        """
        self.lmdb_transaction.drop(environment.open_db(None), delete=False)
        self.manifest = Manifest(self.manifest.settings, generation=self.manifest.generation + 1)
        self.row_reader = RowReader(self.directory, self.manifest)
