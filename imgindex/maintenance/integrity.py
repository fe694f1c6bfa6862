"""Verifying every checksum and invariant of an index."""

import logging
from collections import Counter
from collections.abc import Iterator

from imgindex.core.errors import DamagedError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.reports import CheckReport
from imgindex.features.record import compute_checksums, get_content_ids, get_record_dtype
from imgindex.indexes import secondary
from imgindex.maintenance.scanning import (
    find_dangling_keys,
    find_keyspace_problems,
    scan_entries,
    scan_group_records,
    scan_records,
)
from imgindex.storage import catalog, distinct_marks, keyspace, recovered, source_directories
from imgindex.storage.connection import RESTORE_HINT
from imgindex.storage.fields import blocks
from imgindex.storage.rows import REPAIR_HINT, MappedSegment
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot, append_crc

MAX_PROBLEMS_PER_COMPONENT = 100

logger = logging.getLogger(__name__)


def check_index(store: Store, progress: ProgressCallback) -> CheckReport:
    """Verify all of `store`, reporting to `progress`, and return the problems and lost keys.

    Raises `DamagedError` if LMDB's own pages are malformed.
    """
    verify_data_file(store)
    store.invalidate_cache()
    try:
        with store.open_snapshot() as snapshot:
            return _check_snapshot(snapshot, [], progress)
    except DamagedError as error:
        with store.open_snapshot(with_rows=False) as snapshot:
            return _check_snapshot(
                snapshot, list(_find_segment_problems(snapshot)) or [format_error(error)], progress
            )


def verify_data_file(store: Store) -> None:
    """Raise `DamagedError` if the LMDB pages of `store` are malformed."""
    with store.lock_writers() as connection:
        if problems := connection.find_structural_problems():  # reading such a file could crash
            raise DamagedError(f"{store.directory}/data.mdb is damaged ({problems[0]}): {RESTORE_HINT}")


def format_error(error: Exception) -> str:
    """Return the message of `error` without the repair hint."""
    return str(error).removesuffix(f": {REPAIR_HINT}").removesuffix(f": {RESTORE_HINT}")


def _check_snapshot(snapshot: Snapshot, problems: list[str], progress: ProgressCallback) -> CheckReport:
    """Check `snapshot`, reporting to `progress`, and return a report that extends `problems`."""
    lost_keys: list[str] = []
    problems += _collect_problems("catalog", _find_row_problems(snapshot, lost_keys, progress))
    if lost_keys:
        problems.append(f"{len(lost_keys):,} images are damaged, such as {lost_keys[0]}")
    for name in snapshot.manifest.groups:
        problems += _collect_problems(f"{name} columns", _find_group_problems(snapshot, name))
    if not problems:  # derived data can only be compared with intact primary data
        progress(Progress("checking the hierarchies", 0))
        problems += _collect_problems("field index", blocks.find_problems(snapshot))
        for group_name in (None, *snapshot.manifest.groups):
            for index in secondary.get_indexes(group_name):
                problems += _collect_problems(f"{index.name} index", index.find_problems(snapshot))
    problems += _collect_problems("keyspace", find_keyspace_problems(snapshot))
    problems += _collect_problems("distinct marks", distinct_marks.find_problems(snapshot))
    problems += _collect_problems("directories", source_directories.find_problems(snapshot))
    if unlinked_count := recovered.count_images(snapshot):
        logger.warning("%s recovered images have no key until they are added again", f"{unlinked_count:,}")
    return CheckReport(problems, sorted(lost_keys))


def _collect_problems(component: str, problems: Iterator[str]) -> list[str]:
    """Return up to `MAX_PROBLEMS_PER_COMPONENT` of `problems`, each prefixed by `component`.

    An error that damaged data raises during iteration is included as one more.
    """
    messages: list[str] = []
    try:
        for problem in problems:
            if len(messages) < MAX_PROBLEMS_PER_COMPONENT:
                messages.append(f"{component}: {problem}")
    except (DamagedError, ValueError, IndexError) as error:
        messages.append(f"{component}: {format_error(error)}")
    return messages


def _find_segment_problems(snapshot: Snapshot) -> Iterator[str]:
    """Yield a message for each segment of `snapshot` that cannot be mapped."""
    manifest = snapshot.manifest
    for segments, dtype in [
        (manifest.segments, get_record_dtype(manifest.settings)),
        *((group.segments, group.dtype) for group in manifest.groups.values()),
    ]:
        for segment in segments:
            try:
                MappedSegment(snapshot.directory, segment, dtype)
            except DamagedError as error:
                yield format_error(error)


def _find_group_problems(snapshot: Snapshot, name: str) -> Iterator[str]:
    """Yield a message for each damaged or inconsistent record of the column group `name` in `snapshot`."""
    problems: list[str] = []
    for records in scan_group_records(snapshot, name, problems.append):
        for row in records["row"].tolist():
            if row >= snapshot.manifest.row_count or not catalog.is_row_live(snapshot, row):
                problems.append(f"row {row} is removed, but its record is not")
    yield from problems


def _find_row_problems(snapshot: Snapshot, lost_keys: list[str], progress: ProgressCallback) -> Iterator[str]:
    """Yield a message for each inconsistency between the rows and the catalog of `snapshot`.

    Appends to `lost_keys` the keys whose rows or entries fail their checksums, and reports to `progress`.
    """
    manifest = snapshot.manifest
    expected_counts: Counter[bytes] = Counter()
    file_metadata_count = 0
    for start, records in scan_records(snapshot):
        progress(Progress("checking", start, manifest.row_count))
        is_intact = (compute_checksums(records) == records["checksum"]).tolist()
        referenced_rows = set()
        for entry in filter(None, scan_entries(snapshot, start, start + len(records))):
            expected_counts.update((keyspace.ENTRIES, keyspace.KEYS))
            file_metadata_count += entry.file_metadata is not None
            if not is_intact[entry.row - start]:
                lost_keys.append(entry.key)
            slot = bytes(snapshot.get(catalog.make_lookup_key(entry.key)) or b"")
            if slot[:4] != entry.row.to_bytes(4) or snapshot.get(
                keyspace.ENTRIES + slot
            ) != catalog.pack_entry(entry):
                yield f"{entry.key} cannot be found by its key"
            if (
                entry.row in referenced_rows
                and snapshot.get(catalog.make_sole_entry_key(entry.row)) is not None
            ):
                yield f"row {entry.row} has several keys, of which queries find only one"
            referenced_rows.add(entry.row)
        for row, content_id in enumerate(get_content_ids(records["source"]), start):
            expected_counts[keyspace.CONTENT_IDS if row in referenced_rows else keyspace.TOMBSTONES] += 1
            if catalog.is_row_live(snapshot, row) != (row in referenced_rows):
                yield f"row {row} is wrongly marked as {'removed' if row in referenced_rows else 'in use'}"
            stored_row = snapshot.get(keyspace.CONTENT_IDS + content_id)
            if (
                row in referenced_rows
                and is_intact[row - start]
                and stored_row != append_crc(row.to_bytes(4))
            ):
                yield f"row {row} cannot be found by its content"
    if expected_counts[keyspace.ENTRIES] < manifest.key_count:
        lost_keys += find_dangling_keys(snapshot)
        missing_count = manifest.key_count - expected_counts[keyspace.ENTRIES]
        yield f"{missing_count:,} entries are missing or fail their checksums"
    for prefix in (keyspace.CONTENT_IDS, keyspace.ENTRIES, keyspace.KEYS, keyspace.TOMBSTONES):
        if (count := snapshot.count_records(prefix)) != expected_counts[prefix]:
            yield f"found {count:,} records of type {prefix.decode()}, expected {expected_counts[prefix]:,}"
    if (manifest.key_count, manifest.live_row_count, manifest.file_metadata_count) != (
        expected_counts[keyspace.ENTRIES],
        expected_counts[keyspace.CONTENT_IDS],
        file_metadata_count,
    ):
        yield "the manifest's count of keys, of live rows or of entries with file metadata is wrong"
