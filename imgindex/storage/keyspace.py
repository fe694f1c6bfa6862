"""The one-byte prefix and the role of each type of LMDB record. docs/format.md has the layouts."""

from enum import Enum, auto


class Role(Enum):
    """How compaction, backup and repair treat the records of a prefix."""

    STRUCTURAL = auto()  # the manifest and the entries, which they decode and write again
    PRIMARY = auto()  # copied unchanged
    KEYED_BY_ROW = auto()  # the key starts with `make_key(prefix, row)`: renumbered and deleted with the row
    DERIVED = auto()  # not copied: inserting the entries and records again rebuilds them


ROLE_BY_PREFIX: dict[bytes, Role] = {}


def _declare(prefix: bytes, role: Role) -> bytes:
    """Add the unused `prefix` to `ROLE_BY_PREFIX` with `role`, and return it."""
    assert prefix not in ROLE_BY_PREFIX
    ROLE_BY_PREFIX[prefix] = role
    return prefix


VERSION = _declare(b"V", Role.STRUCTURAL)
MANIFEST = _declare(b"M", Role.STRUCTURAL)

# The catalog.
ENTRIES = _declare(b"E", Role.STRUCTURAL)
KEYS = _declare(b"K", Role.DERIVED)
CONTENT_IDS = _declare(b"C", Role.DERIVED)
METADATA_HASHES = _declare(b"T", Role.DERIVED)  # format 1 only: the field index replaces them
FIELD_INDEX = _declare(b"F", Role.DERIVED)
TOMBSTONES = _declare(b"X", Role.DERIVED)
ORPHANED_METADATA = _declare(b"O", Role.PRIMARY)
LOCATIONS = _declare(b"L", Role.PRIMARY)  # where `add` last saw each directory
SOURCE_DIRECTORIES = _declare(b"S", Role.PRIMARY)  # what `add` with no paths rescans
DISTINCT_MARKS = _declare(b"D", Role.PRIMARY)
VERIFIED_ROWS = _declare(b"R", Role.KEYED_BY_ROW)  # format 1 rows that the current decoders agree with

# What a repair recovered from old segments, until an add relinks it.
RECOVERED_RECORDS = _declare(b"U", Role.PRIMARY)
RECOVERED_FILES = _declare(b"W", Role.PRIMARY)

# Column groups.
RECORD_IDS = _declare(b"G", Role.DERIVED)
RECORD_TOMBSTONES = _declare(b"Y", Role.DERIVED)

# Secondary indexes.
LAYOUT_NODES = _declare(b"l", Role.DERIVED)
APPEARANCE_NODES = _declare(b"a", Role.DERIVED)
VECTOR_NODES = _declare(b"v", Role.DERIVED)
FEATURES = _declare(b"f", Role.DERIVED)
MERGES = _declare(b"m", Role.DERIVED)
MODELS = _declare(b"d", Role.DERIVED)


def get_prefixes(role: Role) -> list[bytes]:
    """Return the prefixes that have `role`."""
    return [prefix for prefix, declared_role in ROLE_BY_PREFIX.items() if declared_role is role]


def make_key(prefix: bytes, number: int) -> bytes:
    """Return the LMDB key made of `prefix` and `number` as a big-endian uint32."""
    return prefix + number.to_bytes(4)
