"""Rejects images that are copies of indexed ones, atomically with their insertion.

The search runs on a snapshot, before the write lock is taken. Under the lock, only the rows added since then,
by other writers or by the same batch, are compared.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from imgindex.features.copies.copy_query import CopyQuery, compute_copy_distances
from imgindex.features.extraction import Signature
from imgindex.features.record import Records, get_record_dtype
from imgindex.ingest.pending_images import PendingImage
from imgindex.storage import catalog
from imgindex.storage.transactions import Snapshot

MAX_UNSEARCHED_ROWS = 512  # with more new rows than this, another search is faster than comparing each


class DuplicatePolicy(NamedTuple):
    """How an add finds copies, and whether the first one stops it."""

    find_copy_rows: Callable[[Snapshot, Signature], list[int]]  # nearest first
    should_raise: bool


class DuplicateCheck:
    """The copies of one pending image."""

    def __init__(self, policy: DuplicatePolicy, snapshot: Snapshot, pending_image: PendingImage) -> None:
        """Search `snapshot`, as `policy` says, for copies of `pending_image`, which must have its record."""
        assert pending_image.record is not None
        settings = snapshot.manifest.settings
        self._policy, self._key = policy, pending_image.key
        self._signature = Signature(
            np.frombuffer(bytearray(pending_image.record), get_record_dtype(settings)), settings
        )
        self._search_snapshot(snapshot)

    def _search_snapshot(self, snapshot: Snapshot) -> None:
        """Find the copies in `snapshot`, and note which rows that covers."""
        self._generation, self._searched_row_count = snapshot.manifest.generation, snapshot.manifest.row_count
        self._copy_rows = self._policy.find_copy_rows(snapshot, self._signature)

    def find_existing_key(
        self, transaction: Snapshot, identical_row: int | None, batch_records: list[bytes]
    ) -> str | None:
        """Return another key in `transaction` that holds a copy of the image, or None.

        `identical_row` has the same content, if any row does. `batch_records` await appending as new rows.
        """
        for row in self._iterate_copy_rows(transaction, identical_row, batch_records):
            for entry in catalog.get_row_entries(transaction, row):
                if entry.key != self._key:
                    return entry.key
        return None

    def _iterate_copy_rows(
        self, transaction: Snapshot, identical_row: int | None, batch_records: list[bytes]
    ) -> Iterator[int]:
        """Yield `identical_row`, then the rows of the copies in `transaction` and in `batch_records`."""
        if identical_row is not None:
            yield identical_row
        manifest = transaction.manifest
        if (
            manifest.generation != self._generation  # a compaction has renumbered the rows
            or manifest.row_count > self._searched_row_count + MAX_UNSEARCHED_ROWS
        ):
            self._search_snapshot(transaction)
        yield from self._copy_rows
        new_rows = range(self._searched_row_count, manifest.row_count)
        new_records = [transaction.row_reader.read_record(row).tobytes() for row in new_rows] + batch_records
        if new_records:
            query = self._signature.record
            records: Records = np.frombuffer(b"".join(new_records), query.dtype)
            distances, _ = compute_copy_distances(
                CopyQuery(query["detail"].copy(), edits=True),
                records["anchors"].copy(),
                records["detail"].copy(),
            )
            yield from (
                new_rows.start + int(index) for index in np.argsort(distances) if distances[index] < 1
            )
