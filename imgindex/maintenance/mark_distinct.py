"""Marking keys as distinct, so that their images are not grouped as duplicates."""

import itertools
import os
from collections.abc import Iterable

from imgindex.core.errors import UsageError
from imgindex.features.record import get_content_ids
from imgindex.storage import catalog, distinct_marks
from imgindex.storage.filters import PathLike
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

MAX_KEYS_PER_CALL = 256  # each pair is one record, so this many keys make 32,640 records, or about 3 MB


def mark_distinct(store: Store, keys: Iterable[PathLike], undo: bool) -> int:
    """Mark every pair of `keys` in `store` as distinct in one commit or, with `undo`, delete the marks.

    Returns the number of marks stored or deleted.
    """
    unique_keys = get_unique_keys(keys)
    if not 2 <= len(unique_keys) <= MAX_KEYS_PER_CALL:
        raise UsageError(f"keys must hold 2 to {MAX_KEYS_PER_CALL} different keys, got {len(unique_keys):,}")
    with store.open_transaction() as transaction:
        pairs = itertools.combinations([get_content_id(transaction, key) for key in unique_keys], 2)
        return sum(distinct_marks.set_distinct(transaction, *pair, not undo) for pair in pairs)


def get_unique_keys(keys: PathLike | Iterable[PathLike]) -> list[str]:
    """Return `keys`, which is one key or several, as strings in their order and without repeats."""
    return list(dict.fromkeys(map(os.fsdecode, [keys] if isinstance(keys, str | os.PathLike) else keys)))


def get_content_id(snapshot: Snapshot, key: str) -> bytes:
    """Return the content id of `key` in `snapshot`, or raise `UnknownKeyError`."""
    entry = catalog.require_entry(snapshot, key)
    return get_content_ids(snapshot.row_reader.read_value("source", entry.row))[0]
