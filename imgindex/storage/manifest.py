"""The record that lists an index's contents. Rows become part of the index when it is committed."""

import zlib
from dataclasses import dataclass, field
from typing import Any, Self

import msgpack
import numpy as np

from imgindex.core.errors import DamagedError, FormatError
from imgindex.core.settings import Settings
from imgindex.features.record import SIGNATURE_VERSION

FORMAT_VERSION = 2  # what every commit writes
_READABLE_VERSIONS = [b"%d" % version for version in range(1, FORMAT_VERSION + 1)]


@dataclass(frozen=True)
class Segment:
    """One HDF5 file, which holds the rows, or a group's record ids, `first_row` to `first_row + capacity`."""

    name: str
    first_row: int
    capacity: int
    size: int
    offsets: dict[str, int]  # each dataset's byte offset in the file
    checksum: int  # of HDF5's own metadata

    def to_fields(self) -> dict[str, Any]:
        """Return the map that is stored in the manifest."""
        return {
            "name": self.name,
            "first_row": self.first_row,
            "capacity": self.capacity,
            "size": self.size,
            "offsets": self.offsets,
            "checksum": self.checksum,
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Return the instance for `fields`, a map that `to_fields` produced."""
        return cls(
            fields["name"],
            fields["first_row"],
            fields["capacity"],
            fields["size"],
            fields["offsets"],
            fields["checksum"],
        )


@dataclass(frozen=True)
class TableFile:
    """A file derived from some rows. It is not in LMDB, whose binding reads the whole of any value."""

    name: str
    first_row: int
    row_count: int
    size: int

    @property
    def row_range(self) -> range:
        """The row numbers that the table covers."""
        return range(self.first_row, self.first_row + self.row_count)

    def to_fields(self) -> dict[str, Any]:
        """Return the map that is stored in the manifest."""
        return {"name": self.name, "first_row": self.first_row, "count": self.row_count, "size": self.size}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Return the instance for `fields`, a map that `to_fields` produced."""
        return cls(fields["name"], fields["first_row"], fields["count"], fields["size"])


@dataclass(frozen=True)
class TreeRoot:
    node_id: int = 0
    next_number: int = 1

    def to_fields(self) -> dict[str, Any]:
        """Return the map that is stored in the manifest."""
        return {"node": self.node_id, "next_number": self.next_number}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Return the instance for `fields`, a map that `to_fields` produced."""
        return cls(fields["node"], fields["next_number"])


@dataclass(frozen=True)
class StoredGroup:
    """A column group in one index. It includes the dtype, so copying a group needs no definition of it."""

    number: int  # in its file names and LMDB keys; never reused within a generation
    parameters: dict[str, Any]
    dtype: np.dtype[np.void]  # of a whole record
    record_count: int = 0  # tombstoned ones included
    segments: list[Segment] = field(default_factory=list)

    def to_fields(self) -> dict[str, Any]:
        """Return the map that is stored in the manifest."""
        return {
            "number": self.number,
            "parameters": self.parameters,
            "dtype": self.dtype.descr,
            "records": self.record_count,
            "segments": [segment.to_fields() for segment in self.segments],
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Return the instance for `fields`, a map that `to_fields` produced."""
        dtype = np.lib.format.descr_to_dtype(fields["dtype"])
        if dtype.hasobject:  # stored bytes would be read as pointers
            raise FormatError(f"a column group has the dtype {dtype}, which no imgindex writes")
        segments = [Segment.from_fields(segment) for segment in fields["segments"]]
        return cls(fields["number"], fields["parameters"], dtype, fields["records"], segments)


@dataclass
class Manifest:
    settings: Settings
    signature_version: int = SIGNATURE_VERSION
    generation: int = 0  # incremented whenever rows are renumbered
    row_count: int = 0
    live_row_count: int = 0
    key_count: int = 0
    segments: list[Segment] = field(default_factory=list)
    tables: list[TableFile] = field(default_factory=list)
    trees: dict[str, TreeRoot] = field(default_factory=dict)
    distinct_mark_count: int = 0
    format_version: int = FORMAT_VERSION  # stored in its own record
    format_1_row_count: int = 0  # the rows below this were extracted by a format 1 release
    file_metadata_count: int = 0  # entries whose file metadata is not pending
    groups: dict[str, StoredGroup] = field(default_factory=dict)
    last_group_number: int = 0

    def get_file_names(self) -> set[str]:
        """Return the names of all segments and tables."""
        group_segments = [segment for group in self.groups.values() for segment in group.segments]
        return {segment.name for segment in self.segments + group_segments} | {
            table.name for table in self.tables
        }

    def to_bytes(self) -> bytes:
        """Return the stored bytes. The keys are part of the format, which docs/format.md describes."""
        settings = self.settings
        fields = {
            "settings": {
                "color_space": settings.color_space,
                "size": settings.size,
                "tolerance": settings.tolerance,
                "leaf_size": settings.leaf_size,
            },
            "signature_version": self.signature_version,
            "generation": self.generation,
            "rows": self.row_count,
            "live_rows": self.live_row_count,
            "keys": self.key_count,
            "segments": [segment.to_fields() for segment in self.segments],
            "tables": [table.to_fields() for table in self.tables],
            "trees": {name: root.to_fields() for name, root in self.trees.items()},
            "distinct_mark_count": self.distinct_mark_count,
            "format_1_rows": self.format_1_row_count,
            "file_metadata_count": self.file_metadata_count,
            "groups": {name: group.to_fields() for name, group in self.groups.items()},
            "last_group_number": self.last_group_number,
        }
        content: bytes = msgpack.packb(fields)
        return zlib.crc32(content).to_bytes(4) + content

    @classmethod
    def from_bytes(cls, version: memoryview | None, packed: memoryview | None, directory: str) -> Manifest:
        """Decode the `version` and `packed` manifest records of the index in `directory`.

        Raises `FormatError` for an unknown version, and `DamagedError` if either is None or is corrupt.
        """
        if version is not None and version not in _READABLE_VERSIONS:
            stored_version = bytes(version).decode(errors="replace")
            raise FormatError(
                f"{directory} has format version {stored_version}, which needs a newer imgindex: upgrade it"
            )
        if version is None or packed is None or zlib.crc32(packed[4:]).to_bytes(4) != packed[:4]:
            raise DamagedError(
                f"the manifest in {directory}/data.mdb is damaged: restore the index from a backup, "
                "or run 'imgindex check --repair' to recover its signatures"
            )
        fields = msgpack.unpackb(packed[4:])
        if fields["signature_version"] != SIGNATURE_VERSION:
            stored_version = fields["signature_version"]
            raise FormatError(
                f"{directory} has signature version {stored_version}, "
                "which needs a newer imgindex: upgrade it"
            )
        settings = fields["settings"]
        return cls(
            settings=Settings(
                settings["color_space"], settings["size"], settings["tolerance"], settings["leaf_size"]
            ),
            signature_version=fields["signature_version"],
            generation=fields["generation"],
            row_count=fields["rows"],
            live_row_count=fields["live_rows"],
            key_count=fields["keys"],
            segments=[Segment.from_fields(segment) for segment in fields["segments"]],
            tables=[TableFile.from_fields(table) for table in fields["tables"]],
            trees={name: TreeRoot.from_fields(root) for name, root in fields["trees"].items()},
            distinct_mark_count=fields.get("distinct_mark_count", 0),
            format_version=int(bytes(version)),
            format_1_row_count=fields.get("format_1_rows", fields["rows"]),
            file_metadata_count=fields.get("file_metadata_count", 0),
            groups={name: StoredGroup.from_fields(group) for name, group in fields.get("groups", {}).items()},
            last_group_number=fields.get("last_group_number", 0),
        )
