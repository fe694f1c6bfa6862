"""The values that can be pending for an indexed image, and how each is computed and stored."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from imgindex.core.errors import ImageError, MissingExtraError, ModelError
from imgindex.core.metadata import Metadata
from imgindex.core.settings import Settings
from imgindex.features.column_groups import COLUMN_GROUPS, ColumnGroup, Parameters, State
from imgindex.features.extraction import Embedding, SourceImage, extract_record
from imgindex.features.record import get_content_ids, get_record_dtype
from imgindex.features.vectors import VECTOR_GROUP, make_vector_columns
from imgindex.indexes.editor import IndexEditor
from imgindex.ingest import sidecars
from imgindex.storage import catalog, groups, keyspace
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.manifest import Manifest
from imgindex.storage.transactions import Snapshot

logger = logging.getLogger(__name__)


class BackfillTask(Protocol):
    """One value that is computed from an image's content. Instances are sent to workers."""

    @property
    def name(self) -> str:
        """The key in `Info.pending`."""

    def is_runnable(self, snapshot: Snapshot) -> bool:
        """Return False, in constant time, if nothing can be pending in `snapshot` or be computed here."""

    def count_pending(self, snapshot: Snapshot) -> int:
        """Return the number of entries, or for a per-row value of rows, that are pending in `snapshot`."""

    def is_pending(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether the value of `entry` in `snapshot` is missing or outdated."""

    def compute_value(self, image: SourceImage, path: str | None) -> Any:
        """Return the picklable value for `image`, read from `path` if it is a file. Runs on a worker."""

    def store_values(self, editor: IndexEditor, values: list[tuple[CatalogEntry, Any]]) -> None:
        """Write `values`, each with its current and pending entry, through `editor`."""


@dataclass(frozen=True)
class SignatureTask:
    """Replaces the base records that a format 1 release extracted from wrongly decoded pixels."""

    settings: Settings
    name = "signatures"

    def is_runnable(self, snapshot: Snapshot) -> bool:
        """Return whether `snapshot` has rows from format 1."""
        return snapshot.manifest.format_1_row_count > 0

    def count_pending(self, snapshot: Snapshot) -> int:
        """Return the number of live format 1 rows in `snapshot` that have not been verified."""
        row_count = snapshot.manifest.format_1_row_count
        live_count = int(snapshot.get_live_rows().searchsorted(row_count)) if row_count else 0
        return live_count - snapshot.count_records(keyspace.VERIFIED_ROWS)

    def is_pending(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether the row of `entry` in `snapshot` is from format 1 and has not been verified."""
        return (
            entry.row < snapshot.manifest.format_1_row_count
            and snapshot.get(keyspace.make_key(keyspace.VERIFIED_ROWS, entry.row)) is None
        )

    def compute_value(self, image: SourceImage, path: str | None) -> bytes | None:
        """Return the new base record of `image`, or None to keep the stored one. `path` is not needed."""
        from imgindex.imaging import revisions, source

        if not isinstance(image.content, bytes) or revisions.is_decoded_differently(image.content):
            with suppress(ImageError):
                return extract_record(image, source.compute_digest(image.content), self.settings).tobytes()
        return None

    def store_values(self, editor: IndexEditor, values: list[tuple[CatalogEntry, bytes | None]]) -> None:
        """Replace, through `editor`, each row whose record in `values` differs, and mark the others."""
        transaction, record_by_row = editor.transaction, {}
        for entry, record in values:
            if record is None or record == transaction.row_reader.read_record(entry.row).tobytes():
                transaction.put(keyspace.make_key(keyspace.VERIFIED_ROWS, entry.row), b"")
            else:
                record_by_row[entry.row] = record
        if record_by_row:
            records = np.frombuffer(b"".join(record_by_row.values()), get_record_dtype(self.settings))
            editor.replace_rows(list(record_by_row), records)


@dataclass(frozen=True)
class FileMetadataTask:
    """Reads the file metadata of entries that a format 1 release added."""

    name = "file_metadata"

    def is_runnable(self, snapshot: Snapshot) -> bool:
        """Return whether any entry in `snapshot` is pending."""
        return self.count_pending(snapshot) > 0

    def count_pending(self, snapshot: Snapshot) -> int:
        """Return the number of entries in `snapshot` whose file metadata has not been read."""
        return snapshot.manifest.key_count - snapshot.manifest.file_metadata_count

    def is_pending(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether the file metadata of `entry` has not been read. `snapshot` is not needed."""
        return entry.file_metadata is None

    def compute_value(self, image: SourceImage, path: str | None) -> tuple[Metadata, bytes]:
        """Return the file metadata of `image` and of the sidecars of `path`, and those sidecars' digest."""
        from imgindex.imaging.file_metadata import read_file_metadata

        digest = sidecars.compute_sidecar_digest(sidecars.stat_sidecars(path)) if path else b""
        return read_file_metadata(image.content, path) if isinstance(image.content, bytes) else {}, digest

    def store_values(
        self, editor: IndexEditor, values: list[tuple[CatalogEntry, tuple[Metadata, bytes]]]
    ) -> None:
        """Rewrite each entry of `values` through `editor`, with its file metadata and sidecar digest."""
        for entry, (file_metadata, digest) in values:
            editor.delete_entry(entry)
            editor.insert_entry(entry._replace(file_metadata=file_metadata, sidecar_digest=digest))


class GroupValue(NamedTuple):
    """The result of `ColumnGroup.compute`."""

    state: State  # PENDING if its model could not run
    columns: dict[str, Any]  # empty unless `state` is PRESENT
    error_message: str = ""


@dataclass(frozen=True)
class GroupTask:
    """Computes the records of the column `group`, which the index has with `parameters`."""

    group: ColumnGroup
    parameters: Parameters
    _logged_messages: set[str] = field(default_factory=set, compare=False)

    @property
    def name(self) -> str:
        """The group's name."""
        return self.group.name

    def is_runnable(self, snapshot: Snapshot) -> bool:
        """Return whether the group can be computed here. `snapshot` is not needed."""
        return self.group.can_compute(self.parameters)

    def count_pending(self, snapshot: Snapshot) -> int:
        """Return the number of live rows in `snapshot` whose record is missing or outdated."""
        return groups.count_states(snapshot, self.name, self.group.version)[State.PENDING]

    def is_pending(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether the record of the row of `entry` in `snapshot` is missing or outdated."""
        return groups.needs_computation(snapshot, self.name, entry.row, self.group.version)

    def compute_value(self, image: SourceImage, path: str | None) -> GroupValue:
        """Return the state and columns for `image`. `path` is not needed."""
        try:
            columns = self.group.compute(image, self.parameters)
        except ImageError as error:
            return GroupValue(State.FAILED, {}, str(error))
        except (MissingExtraError, ModelError) as error:
            return GroupValue(State.PENDING, {}, str(error))
        return GroupValue(State.ABSENT, {}) if columns is None else GroupValue(State.PRESENT, dict(columns))

    def store_values(self, editor: IndexEditor, values: list[tuple[CatalogEntry, GroupValue]]) -> None:
        """Append a record for each row in `values` through `editor`, unless the group was replaced since."""
        manifest = editor.transaction.manifest
        if _find_parameters(manifest, self.group) != self.parameters:
            return
        if self.name not in manifest.groups:
            editor.create_group(self.group, self.parameters)
        messages = {value.error_message for _, value in values if value.state == State.PENDING}
        for message in messages - self._logged_messages:
            logger.warning("the %s stay pending, because %s", self.name, message)
        self._logged_messages.update(messages)
        item_by_row = {
            entry.row: (entry.key, value) for entry, value in values if value.state != State.PENDING
        }
        records = groups.make_records(manifest.groups[self.name], item_by_row, self.group.version)
        for index, (key, value) in enumerate(item_by_row.values()):
            records["state"][index] = value.state
            for column, column_value in value.columns.items():
                records[column][index] = column_value
            if value.state == State.FAILED:
                logger.warning("cannot compute the %s columns of %s: %s", self.name, key, value.error_message)
        editor.put_records(self.name, records)


def _find_parameters(manifest: Manifest, group: ColumnGroup) -> Parameters | None:
    """Return the parameters of `group` in the index of `manifest`, or None if it does not have the group."""
    stored_group = manifest.groups.get(group.name)
    return stored_group.parameters if stored_group else group.default_parameters


def list_tasks(manifest: Manifest) -> list[BackfillTask]:
    """Return the tasks of the index of `manifest`. `SignatureTask` is first, since it can replace a row."""
    return [
        SignatureTask(manifest.settings),
        FileMetadataTask(),
        *(
            GroupTask(group, parameters)
            for group in COLUMN_GROUPS
            if (parameters := _find_parameters(manifest, group)) is not None
        ),
    ]


def list_runnable_tasks(snapshot: Snapshot) -> list[BackfillTask]:
    """Return the tasks of `snapshot` that can have work and that this installation can compute.

    It is usually empty, so that an add pays nothing for the backfill.
    """
    return [task for task in list_tasks(snapshot.manifest) if task.is_runnable(snapshot)]


def count_pending(snapshot: Snapshot) -> dict[str, int]:
    """Return the number of pending values in `snapshot`, by task name."""
    return {task.name: task.count_pending(snapshot) for task in list_tasks(snapshot.manifest)}


class ComputedValues(NamedTuple):
    """The values that were computed for the entry `key` from the content `content_id`."""

    key: str
    content_id: bytes
    value_by_name: dict[str, Any]


def compute_values(tasks: Iterable[BackfillTask], image: SourceImage, path: str | None) -> dict[str, Any]:
    """Return, by name, the value of each of `tasks` for `image`, which was read from `path` if it is a file.

    A task that needs a missing extra is omitted, so that it stays pending.
    """
    value_by_name = {}
    for task in tasks:
        with suppress(MissingExtraError):
            value_by_name[task.name] = task.compute_value(image, path)
    return value_by_name


def make_embedding_values(tasks: Iterable[BackfillTask], embedding: Embedding) -> dict[str, Any]:
    """Return `embedding` as a value by name, if one of `tasks` computes vectors with its model."""
    return {
        task.name: GroupValue(State.PRESENT, make_vector_columns(embedding.vector))
        for task in tasks
        if isinstance(task, GroupTask)
        and task.group is VECTOR_GROUP
        and task.parameters["fingerprint"] == embedding.fingerprint
    }


def store_results(editor: IndexEditor, tasks: Iterable[BackfillTask], results: list[ComputedValues]) -> None:
    """Write the values of `tasks` in `results` through `editor`.

    Other writers may have committed since they were computed, so a value is stored only if its key still has
    that content and is still pending.
    """
    transaction = editor.transaction
    for task in tasks:
        value_by_key = {}
        for key, content_id, value_by_name in results:
            entry = catalog.find_entry(transaction, key) if task.name in value_by_name else None
            if (
                entry
                and read_content_id(transaction, entry) == content_id
                and task.is_pending(transaction, entry)
            ):
                value_by_key[key] = entry, value_by_name[task.name]
        if value_by_key:
            task.store_values(editor, list(value_by_key.values()))


def read_content_id(snapshot: Snapshot, entry: CatalogEntry) -> bytes:
    """Return the content id of the row of `entry` in `snapshot`."""
    return get_content_ids(snapshot.row_reader.read_value("source", entry.row))[0]
