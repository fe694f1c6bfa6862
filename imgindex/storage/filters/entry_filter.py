"""A parsed filter, and the entries and rows that it selects."""

import heapq
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import UsageError
from imgindex.core.metadata import encode_key
from imgindex.storage import catalog, keyspace
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.filters import diagnosis, parsing
from imgindex.storage.filters.conditions import Condition, Junction, Mask, UnderCondition
from imgindex.storage.filters.parsing import Near, Under, Where
from imgindex.storage.filters.row_masks import compute_row_mask
from imgindex.storage.transactions import Snapshot

# Decoding an entry costs about this many steps of a key scan. Below 1/this of the keys, sorting is cheaper.
_SCAN_STEPS_PER_ENTRY = 16


@dataclass(frozen=True)
class EntryFilter(Junction):
    """Conditions that must all hold. An empty filter matches every entry and is falsy."""

    conditions: tuple[Condition, ...] = ()
    directories: tuple[str, ...] = field(default=(), compare=False)  # `under`, as it was written

    @classmethod
    def from_arguments(cls, under: Under = None, where: Where = None, near: Near = None) -> EntryFilter:
        """Return the filter for the directories `under`, the field conditions `where` and the circle `near`.

        Raises `UsageError` if any is malformed.
        """
        if under is None and where is None and near is None:
            return EMPTY_FILTER
        directories = [] if under is None else parsing.list_directories(under)
        conditions: list[Condition] = [parsing.parse_under(directories)] if directories else []
        if where is not None:
            conditions += parsing.parse_where(where)
        if near is not None:
            conditions.append(parsing.parse_near(near))
        return cls(tuple(conditions), directories=tuple(directories)) or EMPTY_FILTER

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def check_not_nested(self) -> None:
        """Raise `UsageError` if one `under` directory is inside another.

        In version 0.1 that meant the inner one, so a command that deletes must not take it for the outer.
        """
        prefixes = {name: parsing.parse_under([name]).directories.prefixes for name in self.directories}
        for inner, outer in itertools.permutations(prefixes, 2):
            is_same = not set(prefixes[inner]).isdisjoint(prefixes[outer])
            if not is_same and any(prefix.startswith(prefixes[outer]) for prefix in prefixes[inner]):
                raise UsageError(
                    f"under has {inner!r} inside {outer!r}, and several directories mean any of them: "
                    "give only one of the two"
                )

    def get_row_mask(self, snapshot: Snapshot) -> Mask:
        """Return whether each row of `snapshot` has a matching entry. Cached per commit."""
        return snapshot.get_cached(("mask", self), lambda _: compute_row_mask(snapshot, self))

    def select_rows(self, snapshot: Snapshot) -> NDArray[np.uint32]:
        """Return the rows of `snapshot` that have a matching entry, ascending. Cached per commit."""
        return snapshot.get_cached(self, self._compute_rows)

    def _compute_rows(self, snapshot: Snapshot) -> NDArray[np.uint32]:
        """Compute the uncached result of `select_rows` for `snapshot`."""
        return (
            np.flatnonzero(self.get_row_mask(snapshot)).astype(np.uint32)
            if self
            else snapshot.get_live_rows()
        )

    def select_entries(
        self, snapshot: Snapshot, offset: int = 0, limit: int | None = None
    ) -> Iterator[CatalogEntry]:
        """Iterate over the matching entries in `snapshot`, by key: `limit` of them from `offset`."""
        stop = None if limit is None else offset + limit
        if self:
            return itertools.islice(self._find_entries(snapshot), offset, stop)
        records = itertools.islice(snapshot.scan_prefix(keyspace.KEYS), offset, stop)
        return (catalog.get_entry_at_slot(snapshot, slot.tobytes()) for _, slot in records)

    def _find_entries(self, snapshot: Snapshot) -> Iterator[CatalogEntry]:
        """Yield the matching entries in `snapshot`, by key. The field index only proposes candidates."""
        candidates: Iterator[CatalogEntry]
        match self.conditions:
            case [UnderCondition() as under]:
                candidates = _scan_directories(snapshot, under)
            case _ if (
                len(rows := self.select_rows(snapshot)) * _SCAN_STEPS_PER_ENTRY < snapshot.manifest.key_count
            ):
                entries = (entry for row in rows.tolist() for entry in catalog.get_row_entries(snapshot, row))
                candidates = iter(sorted(entries, key=attrgetter("key")))
            case _:
                mask = self.get_row_mask(snapshot).tobytes()
                candidates = (
                    catalog.get_entry_at_slot(snapshot, slot.tobytes())
                    for _, slot in snapshot.scan_prefix(keyspace.KEYS)
                    if (row := int.from_bytes(slot[:4])) >= len(mask) or mask[row]  # a damaged slot raises
                )
        return (entry for entry in candidates if self.matches_entry(snapshot, entry))

    def matches_key(self, snapshot: Snapshot, key: str) -> bool:
        """Return whether `key` is in `snapshot` and its entry matches."""
        entry = catalog.find_entry(snapshot, key)
        return entry is not None and self.matches_entry(snapshot, entry)

    def log_warnings(self, snapshot: Snapshot) -> None:
        """Warn, once per commit of `snapshot`, if the filter matches nothing or reads pending fields."""
        if self and snapshot.manifest.key_count:
            snapshot.get_cached(("warned", self), self._log_warnings)

    def _log_warnings(self, snapshot: Snapshot) -> bool:
        """Log the warnings of `log_warnings` for `snapshot`, and return True for the cache."""
        logger = logging.getLogger("imgindex")
        match self.conditions:
            case [UnderCondition()]:  # which needs no field index, even in format 1
                is_empty = next(self._find_entries(snapshot), None) is None
            case _:
                is_empty = not self.get_row_mask(snapshot).any()
        if is_empty:
            logger.warning("%s", diagnosis.explain_empty_result(snapshot, self.conditions))
        if message := diagnosis.explain_pending_fields(snapshot, self):
            logger.warning("%s", message)
        return True


EMPTY_FILTER = EntryFilter()


def _scan_directories(snapshot: Snapshot, under: UnderCondition) -> Iterator[CatalogEntry]:
    """Yield, by key, the entries of `snapshot` that `under` matches, and perhaps some with long keys."""
    streams = [
        snapshot.scan_prefix(keyspace.KEYS + encode_key(prefix)[: catalog.MAX_UNHASHED_KEY_BYTES])
        for prefix in under.directories.prefixes
    ]
    for lookup_key in map(catalog.make_lookup_key, under.keys):
        if slot := snapshot.get(lookup_key):
            streams.append(iter([(lookup_key, slot)]))
    slots = (slot.tobytes() for _, slot in heapq.merge(*streams, key=itemgetter(0)))
    return (catalog.get_entry_at_slot(snapshot, slot) for slot, _ in itertools.groupby(slots))  # no repeats
