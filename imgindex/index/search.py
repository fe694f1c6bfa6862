"""The `Index` methods that extract signatures and run queries."""

import os
from collections.abc import Iterable, Iterator, Sequence

from numpy.typing import ArrayLike

from imgindex.core.arguments import check_arguments
from imgindex.core.errors import ImageError, UsageError
from imgindex.core.results import Matches
from imgindex.core.type_aliases import ImageLike, MeasureName, OnError
from imgindex.core.workers import WorkerPool
from imgindex.features.extraction import Signature
from imgindex.index.base import IndexBase, should_raise
from imgindex.search import query as queries
from imgindex.search.measures import Measure, list_available_measures
from imgindex.storage.filters import EntryFilter, Near, Under, Where


class SearchMethods(IndexBase):
    """A part of `Index`."""

    def describe(self, image: ImageLike) -> Signature:
        """Return the signature of `image`, which any number of queries can use without decoding again."""
        try:
            return queries.load_or_extract_signature(self._store, image)
        except ImageError as error:
            raise _add_image_name(error, image) from error

    def list_measures(self) -> list[Measure]:
        """Return the measures that this index can search by, each with a `name` and a `description`."""
        with self._store.open_snapshot() as snapshot:
            return list_available_measures(snapshot)

    def signature(self, key: str) -> Signature:
        """Return the stored signature of `key`, or raise `UnknownKeyError`."""
        with self._store.open_snapshot() as snapshot:
            return queries.load_signature(snapshot, os.fspath(key))

    def query(
        self,
        image: ImageLike | Signature | None = None,
        k: int = 10,
        by: MeasureName = "auto",
        exact: bool = False,
        *,
        key: str | None = None,
        text: str | None = None,
        negative_text: str | None = None,
        vector: ArrayLike | None = None,
        effort: float = 1.0,
        max_distance: float | None = None,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        offset: int = 0,
        crop: Sequence[int] | None = None,
    ) -> Matches:
        """Return the nearest matches for `image`, the stored image `key`, `text` or `vector`, in order.

        - `image`: an image or its `Signature`.
        - `k`: the maximum number of matches.
        - `by`: the name of one of the measures that `list_measures` returns.
        - `exact`: search exactly instead of approximately.
        - `key`: a stored key to query instead of `image`. It is excluded from the matches.
        - `text`, `vector`: words in any language, and a vector of the index's model. They rank by cosine
          distance, alone or added to each other and to `image` or `key`.
        - `negative_text`: words to steer such a query, or one by `image` or `key`, away from.
        - `effort`: scales an approximate search. Larger values raise recall and latency.
        - `max_distance`: omit the matches with a larger distance.
        - `under`, `where`, `near`: a directory or several, field conditions, and (latitude, longitude, km).
        - `offset`: the number of matches to skip, for paging.
        - `crop`: (left, top, right, bottom) in pixels of the upright `image`, to search with that part alone.
        """
        if type(exact) is not bool:  # the only argument whose wrong type would not raise below
            check_arguments(SearchMethods.query, {"exact": exact})
        try:
            options = queries.QueryOptions(
                k,
                by,
                exact,
                effort,
                max_distance,
                EntryFilter.from_arguments(under, where, near),
                offset,
                crop,
            )
            if crop is not None and image is None:
                raise UsageError(
                    "crop needs an image's pixels, which the index does not store: pass the image"
                )
            if image is not None and key is not None:
                raise UsageError("query takes image or key, not both")
            has_image = image is not None or key is not None
            if not has_image and text is None and vector is None:
                raise UsageError("query needs an image, a key, a text or a vector")
            if text is not None or negative_text is not None or (has_image and vector is not None):
                queries.add_query_terms(self._store, options, text, negative_text, vector)
                vector = options.added_vector
            if key is not None:
                return queries.query_by_key(self._store, os.fspath(key), options)._with_index_directory(
                    self.path
                )
            if image is None:
                assert vector is not None
                return queries.query_by_vector(self._store, vector, options)._with_index_directory(self.path)
            try:
                return queries.query_by_image(self._store, image, options)._with_index_directory(self.path)
            except ImageError as error:
                raise _add_image_name(error, image) from error
        except Exception:
            check_arguments(SearchMethods.query, locals())
            raise

    def query_many(
        self,
        images: Iterable[ImageLike | Signature],
        k: int = 10,
        by: MeasureName = "auto",
        exact: bool = False,
        *,
        text: str | None = None,
        negative_text: str | None = None,
        vector: ArrayLike | None = None,
        effort: float = 1.0,
        max_distance: float | None = None,
        under: Under = None,
        where: Where = None,
        near: Near = None,
        offset: int = 0,
        crop: Sequence[int] | None = None,
        on_error: OnError = "raise",
    ) -> Iterator[Matches]:
        """Lazily yield the matches for each of `images`, in order. Long batches use worker processes.

        - `k`, `by`, `exact`, `effort`, `max_distance`, `under`, `where`, `near`, `offset`, `crop`: as in
          `query`.
        - `text`, `negative_text`, `vector`: combined with each image, as in `query`.
        - `on_error`: for an unreadable image, "raise", or "report" to yield empty matches with `error` set.
        """
        from imgindex.search import batch

        if batch.is_single_image(images):
            raise UsageError("query_many takes a collection of images: use query for one")
        options = queries.QueryOptions(
            k, by, exact, effort, max_distance, EntryFilter.from_arguments(under, where, near), offset, crop
        )
        if text is not None or negative_text is not None or vector is not None:
            queries.add_query_terms(self._store, options, text, negative_text, vector)
        results = batch.query_many(
            self._store, images, options, WorkerPool(self._worker_count), should_raise(on_error)
        )
        return (matches._with_index_directory(self.path) for matches in results)


def _add_image_name(error: ImageError, image: object) -> ImageError:
    """Return a copy of `error` whose message names `image`, by its path if it is one."""
    return ImageError(
        f"cannot read {os.fsdecode(image) if isinstance(image, str | os.PathLike) else 'the image'}: {error}"
    )
