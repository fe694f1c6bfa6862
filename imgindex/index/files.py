"""The `Index` methods that a viewer needs: directories, file states, previews and the current revision."""

import os
import zlib

from imgindex.core.errors import UsageError
from imgindex.core.type_aliases import ImageLike, PillowImage
from imgindex.index.base import IndexBase
from imgindex.search import directories, file_states
from imgindex.search.query import check_count
from imgindex.storage.filters import PathLike


class FileMethods(IndexBase):
    """A part of `Index`."""

    def get_revision(self) -> str:
        """Return an opaque string that changes with every commit."""
        with self._store.open_snapshot() as snapshot:
            return f"{snapshot.lmdb_transaction.id()}-{zlib.crc32(snapshot.manifest.to_bytes()[:-4]):x}"

    def list_directory(
        self, path: PathLike | None = None, *, offset: int = 0, limit: int = 60
    ) -> directories.Directory:
        """Return `limit` items from `offset` of the key prefix `path` (None: the root)."""
        offset, limit = check_count("offset", offset), check_count("limit", limit)
        with self._store.open_snapshot() as snapshot:
            return directories.list_directory(snapshot, os.fspath(path or ""), offset, limit)

    def get_file_state(self, key: str) -> file_states.FileState | None:
        """Return whether the file of `key` still has its indexed content, or None if there is no such key."""
        return file_states.get_file_state(self._store, os.fspath(key))

    def render_preview(self, image: ImageLike, side: int = 256) -> PillowImage:
        """Return `image`, which need not be indexed, upright and at most `side` pixels on its longer edge."""
        from imgindex.imaging import decode, source

        if side < 1:
            raise UsageError(f"side must be at least 1, got {side}")
        return decode.decode_thumbnail(source.read_content(image), side)
