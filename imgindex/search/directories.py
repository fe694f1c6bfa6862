"""The index's keys as a tree of directories. No file system is read."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.core.metadata import decode_key, encode_key
from imgindex.storage import catalog, keyspace
from imgindex.storage.transactions import Snapshot

_SEPARATORS = re.escape("/" + os.sep).encode()
_FIRST_COMPONENT = re.compile(b"[^%s]*[%s]" % (_SEPARATORS, _SEPARATORS))
_ALL_COMPONENTS = re.compile(b"(.*[%s])?" % _SEPARATORS, re.DOTALL)


@dataclass(frozen=True)
class Subdirectory:
    """A directory inside a `Directory`."""

    path: str  # ends with a separator
    key_count: int  # at any depth
    first_key: str


@dataclass(frozen=True)
class Directory:
    """One page of a directory's items, which are its subdirectories and then its keys."""

    path: str  # ends with a separator, or is empty if the index's keys have no common directory
    ancestors: list[str]  # paths, from the root
    item_count: int  # on all pages
    subdirectories: list[Subdirectory]
    keys: list[str]


class _Listing(NamedTuple):
    """A directory's items in key order, as arrays, whose sizes the per-commit cache counts."""

    subdirectories: NDArray[np.uint64]  # (n, 2): the slot of each one's first key, and its key count
    key_slots: NDArray[np.uint64]


def list_directory(snapshot: Snapshot, path: str, offset: int, limit: int) -> Directory:
    """Return `limit` items from `offset` of the directory `path` in `snapshot`. An empty `path` is the root.

    A directory that holds nothing but one subdirectory is replaced by that subdirectory.
    """
    is_terminated = not path or path.endswith(("/", os.sep))
    separator = "" if is_terminated else os.sep if os.path.isabs(path) else "/"
    prefix = _extend_prefix(snapshot, encode_key(path + separator))
    listing = snapshot.get_cached(("directory", prefix), lambda _: _scan_directory(snapshot, prefix))

    def get_key(slot: int) -> str:
        """Return the key at `slot`."""
        return catalog.get_entry_at_slot(snapshot, slot.to_bytes(8)).key

    subdirectories = []
    for slot, key_count in listing.subdirectories[offset : offset + limit].tolist():
        first_key = get_key(slot)
        child_prefix = _find_child_prefix(snapshot, prefix, encode_key(first_key))
        subdirectories.append(Subdirectory(decode_key(child_prefix), key_count, first_key))
    start, stop = (max(0, bound - len(listing.subdirectories)) for bound in (offset, offset + limit))
    ancestors, ancestor = [], _extend_prefix(snapshot, b"")
    while ancestor != prefix and prefix.startswith(ancestor):
        ancestors.append(decode_key(ancestor))
        ancestor = _find_child_prefix(snapshot, ancestor, prefix)
    item_count = len(listing.subdirectories) + len(listing.key_slots)
    keys = [get_key(slot) for slot in listing.key_slots[start:stop].tolist()]
    return Directory(decode_key(prefix), ancestors, item_count, subdirectories, keys)


def _scan_directory(snapshot: Snapshot, prefix: bytes) -> _Listing:
    """Return the items of the directory `prefix` in `snapshot`, in one pass over the keys below it."""
    subdirectory_by_name: dict[bytes, list[int]] = {}
    key_slots = bytearray()
    start = len(keyspace.KEYS) + len(prefix)
    max_length = len(keyspace.KEYS) + catalog.MAX_UNHASHED_KEY_BYTES
    for lookup_key, slot in snapshot.scan_prefix((keyspace.KEYS + prefix)[:max_length]):
        if len(lookup_key) > max_length or start > max_length:  # the lookup key does not determine the path
            lookup_key = keyspace.KEYS + encode_key(catalog.get_entry_at_slot(snapshot, slot.tobytes()).key)
            if not lookup_key.startswith(keyspace.KEYS + prefix):
                continue
        if not (component := _FIRST_COMPONENT.match(lookup_key, start)):
            key_slots += slot
        elif subdirectory := subdirectory_by_name.get(component[0]):
            subdirectory[1] += 1
        else:
            subdirectory_by_name[component[0]] = [int.from_bytes(slot), 1]
    subdirectories = np.array(list(subdirectory_by_name.values()), np.uint64).reshape(-1, 2)
    return _Listing(subdirectories, np.frombuffer(key_slots, ">u8"))


def _find_child_prefix(snapshot: Snapshot, prefix: bytes, descendant: bytes) -> bytes:
    """Return the subdirectory of `prefix` in `snapshot` that is or contains the path `descendant`."""
    component = _FIRST_COMPONENT.match(descendant, len(prefix))
    assert component
    return _extend_prefix(snapshot, prefix + component[0])


def _extend_prefix(snapshot: Snapshot, prefix: bytes) -> bytes:
    """Return the deepest directory that contains every key of `snapshot` below the directory `prefix`."""
    lookup_prefix = keyspace.KEYS + prefix
    is_unhashed = len(prefix) < catalog.MAX_UNHASHED_KEY_BYTES
    first_record = next(snapshot.scan_prefix(lookup_prefix), None) if is_unhashed else None
    if first_record is None:
        return prefix
    last_key = snapshot.find_previous_key(lookup_prefix + b"\xff")  # a byte that UTF-8 never contains
    common_prefix = os.path.commonprefix((first_record[0], last_key))  # noqa: RUF071 (trimmed to a separator)
    assert isinstance(common_prefix, bytes)
    components = _ALL_COMPONENTS.match(common_prefix[len(keyspace.KEYS) :][: catalog.MAX_UNHASHED_KEY_BYTES])
    assert components
    return components[0]
