"""The fields that a filter can test, and their values on an entry."""

import os
from typing import Any, NamedTuple

from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.transactions import Snapshot

METADATA, FILE_METADATA, INTERNAL = "m", "f", "i"  # namespaces

SOURCE_FIELD_NAMES = ("width", "height", "bytes")  # from the row's "source" column, so never pending
FILE_FIELD_NAMES = (
    *("capture_time", "camera", "lens", "latitude", "longitude", "rating", "keywords", "caption"),
    *("format", "frame_count", *SOURCE_FIELD_NAMES),
)

ABSENT = object()  # the value of a field that an entry lacks


class Field(NamedTuple):
    namespace: str
    name: str

    @property
    def can_be_pending(self) -> bool:
        """Whether the value is unknown until the entry's file metadata has been read."""
        return self.namespace == FILE_METADATA and self.name not in SOURCE_FIELD_NAMES

    def get_value(self, snapshot: Snapshot, entry: CatalogEntry) -> Any:
        """Return this field's value for `entry` in `snapshot`, or `ABSENT`."""
        if self.namespace == METADATA:
            return entry.metadata.get(self.name, ABSENT)
        if self == DIRECTORY_FIELD:
            return get_key_directory(entry.key)
        if self == PENDING_FIELD:
            return entry.file_metadata is None or ABSENT
        if self.can_be_pending:
            return (entry.file_metadata or {}).get(self.name, ABSENT)
        return int(snapshot.row_reader.read_value("source", entry.row)[self.name][0]) or ABSENT


DIRECTORY_FIELD = Field(INTERNAL, "directory")
PENDING_FIELD = Field(INTERNAL, "pending")  # present if the entry's file metadata has not been read


def get_key_directory(key: str) -> str:
    """Return `key` up to and including its last separator."""
    return key[: max(key.rfind("/"), key.rfind(os.sep)) + 1]
