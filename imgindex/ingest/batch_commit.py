"""Writes a batch of pending images in one commit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from imgindex.core.errors import DuplicateError, Error
from imgindex.core.metadata import Metadata, check_key, encode_metadata
from imgindex.features.record import get_record_dtype
from imgindex.indexes.editor import IndexEditor, edit_index
from imgindex.ingest import relink
from imgindex.ingest.backfill import Backfill
from imgindex.ingest.backfill_tasks import ComputedValues, store_results
from imgindex.ingest.pending_images import PendingImage, read_and_extract
from imgindex.ingest.planner import AddJob
from imgindex.storage import catalog, source_directories
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.file_presence import is_path_missing
from imgindex.storage.locations import Location
from imgindex.storage.store import Store

if TYPE_CHECKING:
    from imgindex.ingest.duplicate_check import DuplicateCheck, DuplicatePolicy


def defer_replacements(jobs: Iterable[AddJob]) -> Iterator[AddJob]:
    """Yield `jobs`, with those whose file replaces another file at the same path last.

    The replaced file can then be detected at its new path first. So when files are swapped or renumbered,
    each keeps its metadata, and none is decoded again.
    """
    deferred: list[tuple[PendingImage, AddJob]] = []
    moved_keys: set[str] = set()
    for job in jobs:
        pending_image = job.context
        if isinstance(pending_image, PendingImage):
            if pending_image.is_moved and pending_image.previous_entry:
                moved_keys.add(pending_image.previous_entry.key)
            if pending_image.replaces_other_file:
                deferred.append((pending_image, job))
                continue
        yield job
    for pending_image, job in sorted(deferred, key=lambda item: not item[0].is_moved):
        # A new image at an existing path is an edit, whose original some programs keep beside it.
        pending_image.inherits_metadata = not (pending_image.is_moved and pending_image.key in moved_keys)
        yield job


def commit_batch(
    store: Store,
    backfill: Backfill,
    pending_images: list[PendingImage],
    location_records: dict[bytes, Location],
    source_changes: source_directories.SourceChanges,
    recluster: bool,
    duplicate_policy: DuplicatePolicy | None,
) -> tuple[Counter[str], list[tuple[PendingImage, Error]]]:
    """Write `pending_images`, `location_records` and `source_changes` to `store` in one commit.

    `recluster` is whether to rebuild stale subtrees too, and a `duplicate_policy` rejects copies. Returns the
    count of each outcome, and each rejected image with its error. A rejected image changes nothing.
    Files that still have pending values are queued in `backfill`.
    """
    count_by_outcome: Counter[str] = Counter()
    errors = []
    previous_keys = (
        pending_image.previous_entry.key
        for pending_image in pending_images
        if pending_image.previous_entry and pending_image.is_moved
    )
    # Checked before taking the lock, because the files' disk may be slow.
    missing_paths = set(filter(is_path_missing, previous_keys))
    duplicate_checks: list[DuplicateCheck | None] = [None] * len(pending_images)
    if duplicate_policy:
        from imgindex.ingest import duplicate_check

        with store.open_snapshot() as snapshot:
            duplicate_checks = [
                duplicate_check.DuplicateCheck(duplicate_policy, snapshot, image) for image in pending_images
            ]
    with edit_index(store, recluster=recluster) as editor:
        for record_key, location in location_records.items():
            editor.transaction.put(record_key, location.to_bytes())
        source_directories.write_changes(editor.transaction, source_changes)
        batch = _Batch(editor, missing_paths)
        for pending_image, check in zip(pending_images, duplicate_checks, strict=True):
            try:
                count_by_outcome[batch.add_image(pending_image, check)] += 1
            except _RejectedImageError as rejected:
                errors.append((pending_image, rejected.args[0]))
                if (
                    duplicate_policy
                    and duplicate_policy.should_raise
                    and isinstance(errors[-1][1], DuplicateError)
                ):
                    break
        if batch.records:
            editor.append_records(np.frombuffer(b"".join(batch.records), get_record_dtype(store.settings)))
            relink.restore_group_records(editor, batch.new_row_by_content_id)
        if backfill.tasks:
            _apply_backfill(editor, backfill, pending_images)
    return count_by_outcome, errors


def _apply_backfill(editor: IndexEditor, backfill: Backfill, pending_images: list[PendingImage]) -> None:
    """Store the computed values of `pending_images` through `editor`, and queue the rest in `backfill`."""
    results = [ComputedValues(image.key, image.content_id, image.value_by_name) for image in pending_images]
    store_results(editor, backfill.tasks, results)
    for image in pending_images:
        if image.file_stat and (entry := catalog.find_entry(editor.transaction, image.key)):
            backfill.queue_entry(editor.transaction, entry)


def _make_entry(
    pending_image: PendingImage, row: int, metadata: Metadata, existing_entry: CatalogEntry | None
) -> CatalogEntry:
    """Return the entry for `pending_image`, with `row` and `metadata`, that replaces `existing_entry`."""
    file_stat, file_metadata = pending_image.file_stat, pending_image.file_metadata
    if existing_entry and existing_entry.row == row:
        # An application that gives a file's own bytes under its key is only labeling it.
        if existing_entry.file_stat and not file_stat:
            return existing_entry._replace(metadata=metadata)
        if file_metadata is None:
            file_metadata = existing_entry.file_metadata
    return CatalogEntry(
        pending_image.key, row, metadata, file_stat, file_metadata, pending_image.sidecar_digest
    )


class _RejectedImageError(Exception):
    """Wraps the error of one image, to distinguish it from an error of the index."""


class _Batch:
    """Writes the catalog entries of one commit, and collects the new `records` to append."""

    def __init__(self, editor: IndexEditor, missing_paths: set[str]) -> None:
        """Write through `editor`. `missing_paths` are the moved files' old paths that no longer exist."""
        self._editor, self._transaction, self._missing_paths = editor, editor.transaction, missing_paths
        self.new_row_by_content_id: dict[bytes, int] = {}
        self.records: list[bytes] = []

    def add_image(self, pending_image: PendingImage, duplicate_check: DuplicateCheck | None) -> str:
        """Write the entry for `pending_image`, and return "added", "updated", "unchanged" or "moved".

        Other writers may have committed since planning, so every lookup is repeated. A `duplicate_check`
        rejects a copy of another key's image, unless the key already holds this content.
        """
        existing_entry = catalog.find_entry(self._transaction, pending_image.key)
        current_previous_entry = self._find_current_entry(pending_image.previous_entry)
        previous_entry = current_previous_entry or pending_image.previous_entry
        inherited_metadata = (
            existing_entry.metadata
            if existing_entry
            else self._editor.get_orphaned_metadata(pending_image.key)
        )
        metadata = inherited_metadata if pending_image.inherits_metadata else {}
        metadata = metadata | (previous_entry.metadata if previous_entry else {}) | pending_image.metadata
        try:
            check_key(pending_image.key)
            encode_metadata(metadata)
            # Another writer may have removed the content since planning.
            if pending_image.record is None and self._find_row(pending_image.content_id) is None:
                assert pending_image.source is not None
                result = read_and_extract(self._transaction.manifest.settings, pending_image.source)
                pending_image.content_id, pending_image.record, pending_image.file_metadata, _ = result
        except Error as error:
            raise _RejectedImageError(error) from error

        if duplicate_check:
            identical_row = self._find_row(pending_image.content_id)
            if (existing_entry is None or existing_entry.row != identical_row) and (
                existing_key := duplicate_check.find_existing_key(
                    self._transaction, identical_row, self.records
                )
            ):
                raise _RejectedImageError(DuplicateError(pending_image.key, existing_key))

        entry = _make_entry(
            pending_image, self._find_or_allocate_row(pending_image), metadata, existing_entry
        )
        if existing_entry:
            self._editor.delete_entry(existing_entry)
        self._editor.insert_entry(entry)
        if (
            pending_image.is_moved
            and current_previous_entry
            and current_previous_entry.key in self._missing_paths
        ):
            self._editor.delete_entry(current_previous_entry)
        if pending_image.is_moved:
            return "moved"
        if existing_entry is None:
            return "added"
        has_same_file_metadata = existing_entry.file_metadata in (None, entry.file_metadata)
        return "unchanged" if existing_entry.row == entry.row and has_same_file_metadata else "updated"

    def _find_current_entry(self, planned_entry: CatalogEntry | None) -> CatalogEntry | None:
        """Return the current version of `planned_entry`, or None if it is removed or its file changed."""
        current_entry = catalog.find_entry(self._transaction, planned_entry.key) if planned_entry else None
        return (
            current_entry
            if current_entry and planned_entry and current_entry.file_stat == planned_entry.file_stat
            else None
        )

    def _find_row(self, content_id: bytes) -> int | None:
        """Return the row with `content_id` in this batch or in the index, or None."""
        row = self.new_row_by_content_id.get(content_id)
        return catalog.find_row_by_content(self._transaction, content_id) if row is None else row

    def _find_or_allocate_row(self, pending_image: PendingImage) -> int:
        """Return the row with the content of `pending_image`, queuing its record if there is none yet."""
        row = self._find_row(pending_image.content_id)
        if row is None:
            assert pending_image.record is not None
            row = self.new_row_by_content_id[pending_image.content_id] = (
                self._transaction.manifest.row_count + len(self.records)
            )
            self.records.append(pending_image.record)
        return row
