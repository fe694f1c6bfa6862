"""Plans the minimum work for each image: none, a new key for indexed content, or feature extraction."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from imgindex.core.arguments import format_value
from imgindex.core.errors import Error, UsageError
from imgindex.core.metadata import Metadata, check_key, check_metadata, hash_metadata_field
from imgindex.core.reports import AddReport, Skipped
from imgindex.core.workers import Job
from imgindex.features import extraction, record
from imgindex.ingest import relink, sidecars
from imgindex.ingest.backfill import Backfill
from imgindex.ingest.backfill_tasks import make_embedding_values
from imgindex.ingest.file_selection import FileSelection
from imgindex.ingest.location_tracker import LocationTracker
from imgindex.ingest.move_detection import MoveDetector
from imgindex.ingest.pending_images import PendingImage
from imgindex.ingest.timestamps import SECOND_NS, compute_read_delay_ns
from imgindex.ingest.walk import FoundFile, WalkFailure, WalkResult
from imgindex.storage import catalog, recovered
from imgindex.storage.catalog import CatalogEntry, FileStat
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

WALK_BATCH_SIZE = 512  # files looked up in one snapshot
MAX_QUEUED_FILES = 100_000  # how far the walk may run ahead of the work, so that progress gets a total early
JOBS_PER_WALK_BATCH = 64  # interleaves the walk with the jobs that are ready

AddJob = Job[PendingImage | tuple[PendingImage, Error]]


class _QueuedFile(NamedTuple):
    """A file that needs work, and the earliest time at which it may be read."""

    pending_image: PendingImage
    may_be_indexed: bool  # whether the index has content of the same size
    readable_at_ns: int  # on the monotonic clock


class FilePlanner:
    """Turns the results of a directory walk into add jobs."""

    def __init__(
        self,
        store: Store,
        selection: FileSelection,
        report: AddReport,
        location_tracker: LocationTracker,
        backfill: Backfill,
        on_batch: Callable[[], None],
    ) -> None:
        """Plan the add of the files in `selection` to `store`.

        Files that need no job are counted in `report`, and passed to `backfill`. `location_tracker` receives
        every file's location, and `on_batch` is called after each batch of walk results.
        """
        self._backfill = backfill
        self._store, self._selection, self._report, self._on_batch = store, selection, report, on_batch
        self._move_detector, self._location_tracker = MoveDetector(store, selection.paths), location_tracker
        self._walked_count = 0
        self.total_count: int | None = None  # of the image files and walk failures, once the walk has ended

    def plan_jobs(self, entries: Iterator[WalkResult]) -> Iterator[AddJob]:
        """Yield a job for each file in `entries` that is new, changed or needs a metadata update."""
        queued_files: deque[_QueuedFile] = deque()
        for iteration in itertools.count():
            is_ready = bool(queued_files) and queued_files[0].readable_at_ns <= time.monotonic_ns()
            if (
                self.total_count is None
                and len(queued_files) < MAX_QUEUED_FILES
                and (not is_ready or iteration % JOBS_PER_WALK_BATCH == 0)
            ):
                batch = list(itertools.islice(entries, WALK_BATCH_SIZE))
                queued_files += self._plan_batch(batch)
                self.total_count = self._walked_count if len(batch) < WALK_BATCH_SIZE else None
                self._on_batch()
            elif queued_files:
                yield self._make_job(*queued_files.popleft())
            else:
                return

    def _plan_batch(self, entries: list[WalkResult]) -> list[_QueuedFile]:
        """Return the files in `entries` that need work, and count the others in the report."""
        report, queued_files = self._report, []
        with self._store.open_snapshot() as snapshot:
            for entry in entries:
                if type(entry) is FoundFile:
                    if queued_file := self._plan_file(snapshot, entry):
                        queued_files.append(queued_file)
                    else:
                        report.unchanged += 1
                elif type(entry) is WalkFailure:
                    report.skipped.append(Skipped(*entry))
                else:
                    report.ignored += 1
                    continue
                self._walked_count += 1
        return queued_files

    def _plan_file(self, snapshot: Snapshot, file: FoundFile) -> _QueuedFile | None:
        """Return the work for `file`, or None if `snapshot` has it with the same sidecars and metadata."""
        self._location_tracker.track_parent(snapshot, file.path)
        existing_entry = catalog.find_entry(snapshot, file.path)
        metadata = self._selection.get_metadata(file.path, existing_entry is not None)
        sidecar_stats = sidecars.stat_sidecars(file.path, file.sidecar_paths)
        sidecar_digest = sidecars.compute_sidecar_digest(sidecar_stats)
        is_unchanged = (
            existing_entry
            and existing_entry.file_stat
            and existing_entry.file_stat.matches_stat(file.stat_result)
            and existing_entry.sidecar_digest == sidecar_digest
        )
        if existing_entry and is_unchanged and (not metadata or _has_metadata(existing_entry, metadata)):
            self._backfill.queue_entry(snapshot, existing_entry)
            return None

        file_stat = FileStat.from_stat(file.stat_result)
        pending_image = PendingImage(
            file.path, metadata, file.path, file_stat, file.named, sidecar_digest=sidecar_digest
        )
        is_remote = self._location_tracker.track_file(snapshot, file.path, file_stat)
        if existing_entry and is_unchanged:
            source_value = snapshot.row_reader.read_value("source", existing_entry.row)
            pending_image.content_id = record.get_content_ids(source_value)[0]
        elif existing_entry:
            pending_image.replaces_other_file = (
                existing_entry.file_stat is None or existing_entry.file_stat.inode != file_stat.inode
            )
        delay_ns = max(
            compute_read_delay_ns(stat, time.time_ns(), is_remote) for stat in (file_stat, *sidecar_stats)
        )
        may_be_indexed = catalog.has_content_of_size(snapshot, file_stat.size) or recovered.has_records(
            snapshot, file_stat.size
        )
        return _QueuedFile(pending_image, may_be_indexed, time.monotonic_ns() + delay_ns)

    def _make_job(self, pending_image: PendingImage, may_be_indexed: bool, readable_at_ns: int) -> AddJob:
        """Return the job for `pending_image`, sleeping until `readable_at_ns` if its file must be read.

        If `may_be_indexed`, the file is hashed first, so that indexed content is not decoded again.
        """
        assert pending_image.file_stat is not None
        if pending_image.content_id:
            return Job(pending_image, None)
        if (delay_ns := readable_at_ns - time.monotonic_ns()) > 0:
            time.sleep(delay_ns / SECOND_NS)
        if may_be_indexed:
            try:
                is_indexed = _hash_and_look_up(self._store, self._backfill, pending_image, pending_image.key)
            except Error as error:
                return Job((pending_image, error), None)
            if is_indexed:
                self._move_detector.detect_move(pending_image)
                return Job(pending_image, None)
        return Job(pending_image, pending_image.key, pending_image.file_stat.size)


def _has_metadata(entry: CatalogEntry, metadata: Metadata) -> bool:
    """Return whether `entry` already has every field of `metadata`, with an equal JSON value."""
    return all(
        name in entry.metadata
        and (
            entry.metadata[name] == value
            if isinstance(value, str)
            else hash_metadata_field(name, entry.metadata[name]) == hash_metadata_field(name, value)
        )
        for name, value in metadata.items()
    )


def plan_image_jobs(store: Store, items: Iterable[Any], backfill: Backfill) -> Iterator[AddJob]:
    """Yield a job for each (key, image[, metadata]) in `items`.

    Content in `store` is extracted again only if it has pending values of `backfill`.
    """
    for item in items:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise UsageError(
                f"each of items must be (key, image) or (key, image, metadata), got {format_value(item)}"
            )
        pending_image = PendingImage(item[0] if isinstance(item[0], str) else format_value(item[0]), {}, None)
        try:
            check_key(item[0])
            pending_image.metadata = check_metadata(item[2] if len(item) == 3 else None)
            if isinstance(item[1], extraction.Signature):
                _copy_signature(store, pending_image, item[1])
                if item[1].embedding:
                    pending_image.value_by_name = make_embedding_values(backfill.tasks, item[1].embedding)
            else:
                _hash_and_look_up(store, backfill, pending_image, item[1])
        except Error as error:
            yield Job((pending_image, error), None)
        else:
            yield Job(
                pending_image, pending_image.source, extraction.estimate_memory_bytes(pending_image.source)
            )


def _copy_signature(store: Store, pending_image: PendingImage, signature: extraction.Signature) -> None:
    """Fill in `pending_image` from `signature`, or raise `UsageError` if `store` cannot hold its record."""
    signature.check_settings(store.settings)
    pending_image.content_id, pending_image.record = signature.content_id, signature.record.tobytes()
    pending_image.file_metadata = signature.file_metadata


def _hash_and_look_up(store: Store, backfill: Backfill, pending_image: PendingImage, image: Any) -> bool:
    """Hash `image` into `pending_image.content_id`, and return whether `store` has that content.

    Nothing is decoded. The file metadata is read too, unless a worker will read the file. An application's
    image keeps the stored record or, if there is none or `backfill` has pending values for it, its content
    in `pending_image.source`. Content that a repair recovered counts too, and keeps its record.
    """
    from imgindex.imaging import source
    from imgindex.imaging.file_metadata import read_image_metadata

    content = source.read_content(image)
    pending_image.content_id = record.make_content_id(
        extraction.get_content_size(content), source.compute_digest(content)
    )
    with store.open_snapshot() as snapshot:
        row = catalog.find_row_by_content(snapshot, pending_image.content_id)
        if row is None:
            pending_image.record = relink.find_base_record(snapshot, pending_image.content_id, content)
        is_indexed = row is not None or pending_image.record is not None
        if pending_image.file_stat is None and row is not None and not backfill.is_row_pending(snapshot, row):
            pending_image.record = snapshot.row_reader.read_record(row).tobytes()
        elif pending_image.file_stat is None and pending_image.record is None:
            pending_image.source = content
    if is_indexed or pending_image.file_stat is None:
        pending_image.file_metadata = read_image_metadata(image, content)
    return is_indexed
