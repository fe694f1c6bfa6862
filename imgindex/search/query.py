"""Runs one query, from an image or a key to sorted matches."""

import math
import numbers
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike

from imgindex.core.errors import ImageError, MissingExtraError, UsageError
from imgindex.core.results import Match, Matches, Relation
from imgindex.core.type_aliases import ImageLike, MeasureName
from imgindex.features import record
from imgindex.features.extraction import (
    ALL_FEATURES,
    Signature,
    SourceImage,
    extract_record,
    get_content_size,
)
from imgindex.features.vectors import Vectors
from imgindex.search import semantic_query
from imgindex.search.crop import check_crop, convert_to_pixels, crop_image
from imgindex.search.measures import MEASURES, Searcher
from imgindex.search.semantic import find_nearest_rows
from imgindex.storage import catalog
from imgindex.storage.filters import EntryFilter
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

_MATCH_SORT_KEY = attrgetter("distance", "key")
_MAX_IDENTICAL_DISTANCE = 0.02  # covers `MIN_COPY_DISTANCE`, which the query's own row would get


@dataclass(slots=True)
class QueryOptions:
    """The arguments of `Index.query`. `filter` combines `under`, `where` and `near`."""

    k: int
    by: MeasureName
    exact: bool
    effort: float
    max_distance: float | None
    filter: EntryFilter
    offset: int = 0
    crop: Sequence[int] | None = None
    added_vector: Vectors | None = None  # from `add_query_terms`; added to the query image's unit vector

    def __post_init__(self) -> None:
        """Raise `UsageError` if an option is out of range."""
        if self.by not in MEASURES:
            raise UsageError(f"by must be one of {', '.join(MEASURES)}, got {self.by!r}")
        if not isinstance(self.k, (int, numbers.Integral)) or self.k < 1:
            raise UsageError(f"k must be an integer of at least 1, got {self.k!r}")
        if not 0 < self.effort <= 1e9:
            raise UsageError(f"effort must be above 0 and at most 1e9, got {self.effort!r}")
        check_max_distance(self.max_distance)
        if self.offset != 0:
            check_count("offset", self.offset)
        if self.crop is not None:
            self.crop = check_crop(self.crop)


def check_count(name: str, value: int) -> int:
    """Return `value`, the parameter `name`, or raise `UsageError` unless it is an integer of at least 0."""
    if not isinstance(value, numbers.Integral) or value < 0:
        raise UsageError(f"{name} must be an integer of at least 0, got {value!r:.80}")
    return min(int(value), 1 << 48)  # more than any index holds, and few enough for `islice`


def check_max_distance(max_distance: float | None) -> None:
    """Raise `UsageError` if `max_distance` is negative or NaN. None means no limit."""
    if max_distance is not None and not max_distance >= 0:
        raise UsageError(f"max_distance must be at least 0, got {max_distance!r}")


def load_or_extract_signature(store: Store, image: ImageLike, by: MeasureName | None = None) -> Signature:
    """Return the signature of `image`: from `store` if it has the same content, or else newly extracted.

    If `by` is given, only the features that this measure needs are extracted, and no file metadata.
    """
    from imgindex.imaging import source

    content = source.read_content(image)
    digest, file_metadata = source.compute_digest(content), None
    if by is None:
        from imgindex.imaging.file_metadata import read_image_metadata

        file_metadata = read_image_metadata(image, content)
    source_image, features = SourceImage(content), MEASURES[by].features if by else ALL_FEATURES
    content_id, embedding = record.make_content_id(get_content_size(content), digest), None
    if by in (None, "auto", "semantic"):
        embedding = semantic_query.load_or_compute_embedding(
            store, source_image, content_id, by == "semantic"
        )
    with store.open_snapshot() as snapshot:
        row = catalog.find_row_by_content(snapshot, content_id)
        records = None if row is None else snapshot.row_reader.read_record(row)
    if records is None:
        records = extract_record(source_image, digest, store.settings, features)
    signature = Signature(records, store.settings, file_metadata, embedding=embedding)
    if "fingerprint" in features:
        from imgindex.features.copies.query_parts import extract_query_parts

        with suppress(ImageError, MissingExtraError):  # stored content remains a valid query
            signature.parts = extract_query_parts(content, source_image.decoded)
    return signature


def load_signature(snapshot: Snapshot, key: str) -> Signature:
    """Return the signature of `key` in `snapshot`, or raise `UnknownKeyError`."""
    entry = catalog.require_entry(snapshot, key)
    return Signature(
        snapshot.row_reader.read_record(entry.row), snapshot.manifest.settings, entry.file_metadata
    )


def query_by_image(store: Store, image: ImageLike | Signature, options: QueryOptions) -> Matches:
    """Return the matches for `image` in the latest commit of `store`, as `options` specifies."""
    if options.crop:
        image = crop_image(image, options.crop)
    if not isinstance(image, Signature):
        image = load_or_extract_signature(store, image, options.by)
    elif image.settings is not store.settings:
        image.check_settings(store.settings)
    with store.open_snapshot() as snapshot:
        return _find_matches(snapshot, image, options)


def query_by_key(store: Store, key: str, options: QueryOptions) -> Matches:
    """Return the matches in `store` for the stored image `key`, excluding it, as `options` specifies."""
    with store.open_snapshot() as snapshot:
        return _find_matches(snapshot, load_signature(snapshot, key), options, excluded_key=key)


def add_query_terms(
    store: Store, options: QueryOptions, text: str | None, negative_text: str | None, vector: ArrayLike | None
) -> None:
    """Make `options` add `text` and `vector` to the query in `store`, and subtract `negative_text`."""
    _select_semantic_measure(options)
    options.added_vector = semantic_query.sum_query_terms(store, text, negative_text, vector)


def _select_semantic_measure(options: QueryOptions) -> None:
    """Set `options.by` to "semantic", or raise `UsageError` if it excludes that."""
    if options.by not in ("auto", "semantic"):
        raise UsageError(f"by must be 'auto' or 'semantic' for a vector or text, got {options.by!r}")
    options.by = "semantic"


def query_by_vector(store: Store, vector: ArrayLike, options: QueryOptions) -> Matches:
    """Return the matches in `store` for `vector`, as `options` specifies."""
    _select_semantic_measure(options)
    with store.open_snapshot() as snapshot:
        return _find_matches(snapshot, vector, options)


def find_copy_rows(snapshot: Snapshot, signature: Signature) -> list[int]:
    """Return the rows of `snapshot` that a query by copy finds for `signature`, nearest first."""
    if not snapshot.manifest.live_row_count:
        return []
    searcher = Searcher(snapshot, signature, 1, False, 1.0, EntryFilter.from_arguments(None))
    distances = MEASURES["copy"].search(searcher)
    return sorted(distances, key=distances.__getitem__)


def _find_page(
    snapshot: Snapshot, query: Signature | ArrayLike, options: QueryOptions, excluded_key: str | None
) -> Matches:
    """Return `options.k` matches from `options.offset`. The arguments are as for `_find_matches`.

    An approximate search may find more neighbors at a larger k, which would shift the earlier pages. So the
    ranking is extended by searches of doubling size, which every page of one size repeats alike.
    """
    stop = int(options.offset) + int(options.k)
    match_count = stop if options.exact else int(options.k)
    match_by_key: dict[str, Match] = {}
    while True:
        matches = _find_matches(snapshot, query, replace(options, k=match_count, offset=0), excluded_key)
        for match in matches:
            if len(match_by_key) < match_count:
                match_by_key.setdefault(match.key, match)
        if match_count >= stop or len(matches) < match_count:
            return Matches(sorted([*match_by_key.values()][options.offset : stop], key=_MATCH_SORT_KEY))
        match_count *= 2


def _find_matches(
    snapshot: Snapshot, query: Signature | ArrayLike, options: QueryOptions, excluded_key: str | None = None
) -> Matches:
    """Return the `options.k` nearest entries to `query` in `snapshot`, other than `excluded_key`.

    `query` is a signature or a vector. The entries are sorted by distance, then by key.
    """
    if options.offset:
        return _find_page(snapshot, query, options, excluded_key)
    measure, entry_filter = MEASURES[options.by], options.filter or None
    if entry_filter:
        entry_filter.log_warnings(snapshot)
    row_count = min(int(options.k), snapshot.manifest.live_row_count) + (excluded_key is not None)
    if options.added_vector is not None and isinstance(query, Signature):
        image_vector = semantic_query.load_query_vector(snapshot, query)
        query = semantic_query.normalize_vector(image_vector) + options.added_vector
    if not isinstance(query, Signature):
        identical_row = None
        distances = find_nearest_rows(
            snapshot, query, row_count, options.exact, options.effort, options.filter
        )
        semantic_query.warn_about_missing_vectors(snapshot)
    elif row_count:
        identical_row = catalog.find_row_by_content(snapshot, query.content_id)
        searcher = Searcher(snapshot, query, row_count, options.exact, options.effort, options.filter)
        distances = measure.search(searcher)
        if identical_row is None and min(distances.values(), default=math.inf) <= _MAX_IDENTICAL_DISTANCE:
            near_rows = (row for row, distance in distances.items() if distance <= _MAX_IDENTICAL_DISTANCE)
            catalog.verify_content_is_absent(snapshot, query.content_id, near_rows)
    else:
        return Matches()
    if identical_row is not None and (
        entry_filter is None or entry_filter.get_row_mask(snapshot)[identical_row]
    ):
        distances[identical_row] = 0.0
    copy_threshold = measure.copy_threshold
    max_distance = math.inf if options.max_distance is None else options.max_distance
    matches = Matches()
    entries = catalog.get_match_fields(snapshot, distances)
    if entry_filter and len(entries) > len(distances):  # keys that share a row may differ in their fields
        entries = [fields for fields in entries if entry_filter.matches_key(snapshot, fields[1])]
    sources = snapshot.row_reader.read_column("source", np.array([entry[0] for entry in entries], np.uint32))
    sizes = sources.view(record.SOURCE_SIZE_DTYPE).tolist()
    for (row, key, metadata, file_metadata), (size_bytes, width, height) in zip(entries, sizes, strict=True):
        distance = distances[row]
        if distance <= max_distance and key != excluded_key:
            relation: Relation = (
                "identical" if row == identical_row else "copy" if distance < copy_threshold else "similar"
            )
            matches.append(Match(key, distance, relation, metadata, width, height, size_bytes, file_metadata))
            if relation != "similar":
                fractions = (0, 0, 1, 1) if row == identical_row else searcher.copy_by_row[row].rectangle
                matches[-1].rectangle = convert_to_pixels(fractions, searcher.signature, options.crop)
    matches.sort(key=_MATCH_SORT_KEY)
    del matches[options.k :]
    if measure.verifies_rows:
        returned_keys = {match.key for match in matches}
        for row in {row for row, key, *_ in entries if key in returned_keys}:
            snapshot.row_reader.read_record(row)  # raises DamagedError if the row fails its checksum
    return matches
