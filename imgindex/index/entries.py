"""The `Index` methods that update and remove entries."""

from collections.abc import Iterable, Mapping
from typing import Any

from imgindex.core.errors import UsageError
from imgindex.core.paths import make_stored_path
from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.index.base import IndexBase
from imgindex.storage.filters import EntryFilter, Near, PathLike, Under, Where


class EntryMethods(IndexBase):
    """A part of `Index`."""

    def update_metadata(
        self,
        key: str | Mapping[str, Mapping[str, Any] | None],
        metadata: Mapping[str, Any] | None = None,
        *,
        replace: bool = False,
    ) -> None:
        """Merge fields into the metadata of one key or many, in one commit. An error changes nothing.

        - `key`: a key, or a mapping from each key to its fields.
        - `metadata`: the fields, if `key` is a single key.
        - `replace`: overwrite all existing fields instead of merging.
        """
        from imgindex.maintenance import keys

        if isinstance(key, Mapping) == (metadata is not None):
            raise UsageError("update_metadata takes key and metadata, or one mapping from keys to metadata")
        keys.update_metadata(self._store, key if isinstance(key, Mapping) else {key: metadata}, replace)

    def remove(
        self,
        keys: Iterable[str] | None = None,
        *,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        dry_run: bool = False,
    ) -> list[str]:
        """Remove the entries that meet every given condition, and return their keys. No file is deleted.

        - `keys`: the keys to remove. Unknown keys are ignored.
        - `under`, `where`, `near`: a directory or several, field conditions, and (latitude, longitude, km).
        - `dry_run`: return the keys, and change nothing.

        With `under` alone, `add()` also stops rescanning those directories.
        """
        from imgindex.maintenance.keys import remove_entries

        entry_filter = EntryFilter.from_arguments(under, where, near)
        is_under_alone = keys is None and len(entry_filter.conditions) == 1
        directories = [*map(make_stored_path, entry_filter.directories)] if is_under_alone else []
        return remove_entries(self._store, keys, entry_filter, dry_run, directories)

    def prune(
        self,
        *,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        dry_run: bool = False,
        force: bool = False,
        progress: ProgressCallback | None = None,
    ) -> list[str]:
        """Remove the entries whose files are missing, and return their keys.

        - `under`, `where`, `near`: a directory or several, field conditions, and (latitude, longitude, km).
        - `dry_run`: return the keys, and change nothing.
        - `force`: prune even if a volume seems to be unmounted, which otherwise raises `RefusedError`.
        - `progress`: called with each `Progress`.
        """
        from imgindex.maintenance import keys

        entry_filter = EntryFilter.from_arguments(under, where, near)
        entry_filter.check_not_nested()
        with self._store.open_snapshot() as snapshot:
            entry_filter.log_warnings(snapshot)
        return keys.prune_entries(self._store, [entry_filter], dry_run, force, progress or ignore_progress)

    def relocate(self, old: PathLike, new: PathLike, *, dry_run: bool = False) -> list[tuple[str, str]]:
        """Replace the directory prefix `old` with `new` in file keys, and return (old key, new key) pairs.

        Either may be a path of another operating system. No file is read. With `dry_run`, nothing changes.
        """
        from imgindex.maintenance import keys

        return keys.relocate_entries(self._store, make_stored_path(old), make_stored_path(new), dry_run)
