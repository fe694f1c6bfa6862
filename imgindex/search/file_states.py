"""Whether an indexed file still has the content that was indexed."""

import os
from typing import Literal

from imgindex.core.errors import ImageError
from imgindex.search.query import load_signature
from imgindex.storage import catalog
from imgindex.storage.store import Store

FileState = Literal["unchanged", "changed", "unreadable", "no_file"]  # the last is an application's key


def get_file_state(store: Store, key: str) -> FileState | None:
    """Return the state of the file of `key` in `store`, or None if there is no such key.

    The file is hashed only if its size or timestamps differ from the stored ones.
    """
    from imgindex.imaging import source

    with store.open_snapshot() as snapshot:
        entry = catalog.find_entry(snapshot, key)
        if entry is None:
            return None
        content_id = load_signature(snapshot, key).content_id
    if entry.file_stat is None:
        return "no_file"
    try:
        if entry.file_stat.matches_stat(os.stat(key)):
            return "unchanged"
        return (
            "unchanged" if content_id.endswith(source.compute_digest(source.read_file(key)[0])) else "changed"
        )
    except ImageError, OSError:
        return "unreadable"
