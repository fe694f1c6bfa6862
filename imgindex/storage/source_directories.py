"""The directories that `add` was given, with their options, so that it can rescan them. Primary data."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from zlib import crc32

from imgindex.core.metadata import Metadata, encode_key
from imgindex.core.paths import is_under_directory, replace_prefix
from imgindex.storage import keyspace
from imgindex.storage.transactions import CRC_RESIDUE, Snapshot, Transaction, append_crc


class SourceDirectory(NamedTuple):
    """A directory to rescan or, if `is_removed`, one inside it that a rescan skips."""

    path: str
    exclude: list[str]
    metadata: Metadata
    label_field: str | None = None
    is_removed: bool = False


# The new state of each path's record. None deletes the record.
SourceChanges = dict[str, SourceDirectory | None]


def load_sources(snapshot: Snapshot) -> dict[str, SourceDirectory]:
    """Return the records of `snapshot` by path, or raise `DamagedError` for a bad checksum."""
    records = snapshot.scan_prefix(keyspace.SOURCE_DIRECTORIES)
    sources = (SourceDirectory(**json.loads(snapshot.strip_crc(value))) for _, value in records)
    return {source.path: source for source in sources}


def find_problems(snapshot: Snapshot) -> Iterator[str]:
    """Yield a message for each damaged record in `snapshot`."""
    for _ in _list_damaged_keys(snapshot):
        yield "a directory to rescan fails its checksum: after a repair, add that directory again"


def delete_damaged_sources(transaction: Transaction) -> None:
    """Delete the records of `transaction` that fail their checksums."""
    for key in _list_damaged_keys(transaction):
        transaction.delete(key)


def _list_damaged_keys(snapshot: Snapshot) -> list[bytes]:
    """Return the LMDB keys of the records of `snapshot` that fail their checksums."""
    records = snapshot.scan_prefix(keyspace.SOURCE_DIRECTORIES)
    return [key for key, value in records if crc32(value) != CRC_RESIDUE]


def write_changes(transaction: Transaction, changes: SourceChanges) -> None:
    """Apply `changes` in `transaction`."""
    for path, source in changes.items():
        key = keyspace.SOURCE_DIRECTORIES + hashlib.blake2b(encode_key(path), digest_size=16).digest()
        if source is None:
            transaction.delete(key)
        else:
            transaction.put(key, append_crc(json.dumps(source._asdict()).encode()))


def plan_additions(snapshot: Snapshot, sources: list[SourceDirectory]) -> SourceChanges:
    """Return the changes to `snapshot` that record `sources`, and restore the removed directories in them."""
    stored_by_path = load_sources(snapshot) if sources else {}
    paths = {source.path for source in sources}
    changes: SourceChanges = {
        path: None for path, stored in stored_by_path.items() if stored.is_removed and _is_under(path, paths)
    }
    return changes | {source.path: source for source in sources if stored_by_path.get(source.path) != source}


def remove_sources(transaction: Transaction, directories: Iterable[str]) -> None:
    """Stop rescanning everything at or under `directories`, in `transaction`."""
    directories, source_by_path = set(directories), load_sources(transaction)
    changes: SourceChanges = {path: None for path in source_by_path if _is_under(path, directories)}
    remaining_paths = source_by_path.keys() - changes.keys()
    for directory in directories:
        if _is_under(directory, remaining_paths):
            changes[directory] = SourceDirectory(directory, [], {}, is_removed=True)
    write_changes(transaction, changes)


def relocate_sources(transaction: Transaction, old_prefix: str, new_prefix: str) -> None:
    """Replace the directory `old_prefix` with `new_prefix` in the paths and excludes in `transaction`."""

    def relocate_path(path: str) -> str:
        """Return `path`, or a glob, with its prefix replaced if it is at or under `old_prefix`."""
        if is_under_directory(path, old_prefix):
            return replace_prefix(path, old_prefix, new_prefix)
        return path

    deletions: SourceChanges = {}
    insertions: SourceChanges = {}
    for path, source in load_sources(transaction).items():
        relocated = source._replace(path=relocate_path(path), exclude=[*map(relocate_path, source.exclude)])
        if relocated != source:
            deletions[path], insertions[relocated.path] = None, relocated
    write_changes(transaction, deletions | insertions)


def _is_under(path: str, directories: set[str]) -> bool:
    """Return whether `path` is at or under any of `directories`."""
    return any(is_under_directory(path, directory) for directory in directories)
