"""The `Index` methods that read entries, statistics, clusters and thumbnails."""

import builtins
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import UsageError
from imgindex.core.progress import ProgressCallback, ignore_progress
from imgindex.core.reports import Outlier
from imgindex.core.results import Branch, Clusters, Entry, Info
from imgindex.core.type_aliases import DendrogramName, OutlierMeasureName, PillowImage
from imgindex.index.maintenance import MaintenanceMethods
from imgindex.indexes.tree import specs, statistics
from imgindex.search import browse
from imgindex.storage import catalog, vectors
from imgindex.storage.filters import EntryFilter, Near, PathLike, Under, Where


class BrowseMethods(MaintenanceMethods):
    """A part of `Index`. It extends `MaintenanceMethods` because `clusters` calls `rebuild`."""

    def __len__(self) -> int:
        """Return the number of keys."""
        with self._store.open_snapshot() as snapshot:
            return snapshot.manifest.key_count

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | os.PathLike) and self.get(key) is not None

    def get(self, key: PathLike) -> Entry | None:
        """Return the entry for `key`, or None if there is none."""
        with self._store.open_snapshot() as snapshot:
            entry = catalog.find_entry(snapshot, os.fspath(key))
            return browse.make_entry(snapshot, entry) if entry else None

    def keys(
        self,
        *,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> builtins.list[str]:
        """Return the sorted keys of the matching entries.

        - `under`, `where`, `near`: a directory or several, field conditions, and (latitude, longitude, km).
        - `offset`, `limit`: the number of keys to skip, and the maximum number to return.
        """
        entry_filter = EntryFilter.from_arguments(under, where, near)
        with self._store.open_snapshot() as snapshot:
            return [entry.key for entry in browse.select_page(snapshot, entry_filter, offset, limit)]

    def list(
        self,
        *,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> Iterator[Entry]:
        """Lazily yield one commit's entries, by key.

        - `under`, `where`, `near`, `offset`, `limit`: as in `keys`.
        """
        entry_filter = EntryFilter.from_arguments(under, where, near)
        with self._store.open_snapshot() as snapshot:
            for entry in browse.select_page(snapshot, entry_filter, offset, limit):
                yield browse.make_entry(snapshot, entry)

    def info(self) -> Info:
        """Return the index's counts, disk usage in bytes, versions, settings, tree statistics and model."""
        from imgindex.ingest.backfill_tasks import count_pending

        with self._store.open_snapshot() as snapshot:
            manifest, model = snapshot.manifest, vectors.find_model(snapshot)
            return Info(
                path=str(self.path),
                images=manifest.key_count,
                distinct=manifest.live_row_count,
                removed=manifest.row_count - manifest.live_row_count,
                bytes=self._store.measure_disk_usage(),
                format_version=manifest.format_version,
                signature_version=manifest.signature_version,
                settings=self.settings,
                tree=statistics.count_clusters_by_level(snapshot, specs.make_layout_spec(self.settings)),
                pending=count_pending(snapshot),
                model=model.name if model else None,
                vector_width=model.width if model else None,
                missing_vectors=vectors.count_keys_without_vector(snapshot) if model else None,
            )

    def clusters(
        self,
        n: int | None = None,
        *,
        by: DendrogramName = "visual",
        rebuild: bool = False,
        under: Under = None,
        where: Where = None,
        near: Near = None,
    ) -> Clusters:
        """Cut the dendrogram into clusters, and return them, largest first.

        - `n`: the number of clusters. By default, the cut is where the information loss jumps.
        - `by`: "visual" for color and texture, or "semantic" for the vectors.
        - `rebuild`: rebuild the tree and the dendrogram first.
        - `under`, `where`, `near`: cluster only the entries that match, as in `keys`.
        """
        if n is not None and n < 1:
            raise UsageError(f"n, the number of clusters, must be at least 1, got {n}")
        entry_filter = EntryFilter.from_arguments(under, where, near)
        if rebuild:
            self.rebuild()
        with self._store.open_snapshot() as snapshot:
            clusters = browse.list_clusters(snapshot, by, n, entry_filter)
        return Clusters(
            cluster._with_index_directory(self.path) for cluster in clusters
        )._with_index_directory(self.path)

    def linkage(
        self, *, by: DendrogramName = "visual"
    ) -> tuple[NDArray[np.float64], builtins.list[builtins.list[str]]]:
        """Return the dendrogram `by` as a SciPy linkage matrix (heights in bits), and each leaf's keys."""
        with self._store.open_snapshot() as snapshot:
            return browse.get_linkage(snapshot, by)

    def branch(
        self,
        node: int | None = None,
        *,
        by: DendrogramName = "visual",
        width: int = 12,
        offset: int = 0,
        limit: int = 60,
    ) -> Branch | None:
        """Return a dendrogram node with its ancestors, children and keys, or None if the index is empty.

        - `node`: a `Node.id`, or None for the root.
        - `by`: as in `clusters`.
        - `width`: the maximum number of children to split it into.
        - `offset`, `limit`: the start and the maximum length of the page of keys.
        """
        if width < 2 or offset < 0 or limit < 0:
            raise UsageError(
                "width must be at least 2, and offset and limit at least 0, "
                f"got width={width}, offset={offset}, limit={limit}"
            )
        with self._store.open_snapshot() as snapshot:
            return browse.get_branch(snapshot, by, node, width, offset, limit)

    def find_outliers(
        self,
        k: int = 20,
        by: OutlierMeasureName = "auto",
        *,
        label_field: str | None = None,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        progress: ProgressCallback | None = None,
    ) -> builtins.list[Outlier]:
        """Return the `k` keys that are farthest from their nearest neighbors, highest score first.

        - `by`: the measure of distance. "auto" is "semantic" if the index has vectors, or else "visual".
        - `label_field`: instead rank the keys whose neighbors vote for another value of this metadata field.
        - `under`, `where`, `near`: use only the entries that match, as in `keys`, also as neighbors.
        - `progress`: called with each `Progress`.
        """
        from imgindex.search.outliers import find_outliers

        entry_filter = EntryFilter.from_arguments(under, where, near)
        with self._store.open_snapshot() as snapshot:
            return find_outliers(snapshot, k, by, label_field, entry_filter, progress or ignore_progress)

    def thumbnail(self, key: str, side: int = 256) -> PillowImage:
        """Return the image `key`, scaled to at most `side` pixels on its longer edge.

        It is decoded from the file if that is available and unchanged, or else rendered from the pyramid.
        """
        from imgindex.search import thumbnails

        if side < 1:
            raise UsageError(f"side must be at least 1, got {side}")
        return thumbnails.load_thumbnail(self._store, os.fspath(key), side)
