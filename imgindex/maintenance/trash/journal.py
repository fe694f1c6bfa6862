"""The write-ahead journal of keys whose files are being moved.

A move and a commit cannot be atomic together. After a crash between them, the journal tells a key whose
file was moved from one whose drive is merely unmounted.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from imgindex.core import system
from imgindex.indexes.editor import edit_index
from imgindex.maintenance.trash.locks import acquire_lock
from imgindex.storage import catalog
from imgindex.storage.file_presence import is_path_missing
from imgindex.storage.store import Store

JOURNAL_FILE = "trash.journal"


class Journal:
    """A file of NUL-terminated keys, which `open_journal` opens."""

    def __init__(self, store: Store, file: BinaryIO) -> None:
        """Use the open, locked `file` as the journal of `store`."""
        self._store, self._file = store, file

    def append_key(self, key: str) -> None:
        """Record durably that the file of `key` is about to be moved."""
        self._file.write(os.fsencode(key) + b"\0")
        self._file.flush()
        system.sync_file(self._file.fileno())

    def remove_moved_keys(self) -> list[str]:
        """Remove and return the recorded keys whose files are missing, and empty the journal."""
        self._file.seek(0)
        *encoded_keys, _incomplete_key = self._file.read().split(b"\0")
        entries = []
        if moved_keys := sorted(filter(is_path_missing, set(map(os.fsdecode, encoded_keys)))):
            with edit_index(self._store) as editor:
                candidates = (catalog.find_entry(editor.transaction, key) for key in moved_keys)
                entries = [entry for entry in candidates if entry and entry.file_stat]
                for entry in entries:
                    editor.delete_entry(entry)
        self._file.truncate(0)
        return [entry.key for entry in entries]


@contextmanager
def open_journal(store: Store) -> Iterator[Journal]:
    """Open or create the journal of `store`, and lock it against other runs."""
    store.require_writable()
    path = store.directory / JOURNAL_FILE
    with open(path, "a+b") as file:
        acquire_lock(file.fileno(), path, store.timeout)
        system.sync_path(store.directory)
        yield Journal(store, file)
