"""Assigns a copy that matches several similar images to the group of its source."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from imgindex.search.copies import CopyMatch, NearDuplicateFinder

MAX_CONSECUTIVE_MISMATCHES = 16  # file comparisons; avoids quadratic cost on a run of screenshots


class GroupAssigner:
    """Excludes a copy from a group if a better-ranked image, distinct from the primary, fits it as well.

    Such a copy becomes unavailable, or every similar image would score it again. It is deferred to the image
    that fits it best. If that is the current primary, it is ambiguous and joins no group.
    """

    def __init__(
        self,
        finder: NearDuplicateFinder,
        is_available: np.ndarray,
        ranks: np.ndarray,
        pixel_counts: np.ndarray,
    ) -> None:
        """Search with `finder`.

        `is_available` (modified in place), `ranks` (lower is better) and `pixel_counts` are indexed by row.
        """
        self._finder, self._is_available, self._ranks = finder, is_available, ranks
        self._pixel_counts = pixel_counts
        self._deferred_rows_by_source: defaultdict[int, list[int]] = defaultdict(list)
        self._withheld_rows: set[int] = set()

    def find_copies(self, primary: int) -> Iterator[CopyMatch]:
        """Yield the near-duplicates of the row `primary`, starting with those that were deferred to it."""
        deferred_rows = self._deferred_rows_by_source.pop(primary, [])
        if primary in self._withheld_rows:  # it would match the copies of all similar images
            return
        # if the primary's file is missing, another copy can replace it
        self._is_available[deferred_rows] = True
        self._withheld_rows.difference_update(deferred_rows)
        yield from self._finder.match_rows(primary, deferred_rows)
        matched_rows = set(deferred_rows)
        yield from (copy for copy in self._finder(primary) if copy.row not in matched_rows)

    def take_deferred_copies(self, primary: int, candidates: list[CopyMatch]) -> list[CopyMatch]:
        """Remove the rows deferred to any of `candidates`, and return those that match `primary`."""
        deferred_rows = [
            row for copy in candidates for row in self._deferred_rows_by_source.pop(copy.row, [])
        ]
        return self._finder.match_rows(primary, deferred_rows)

    def filter_members(
        self, primary: int, candidates: list[CopyMatch], has_different_image: Callable[[int, int], bool]
    ) -> list[CopyMatch]:
        """Return those of `candidates` that have no plausible source other than `primary`.

        `has_different_image` compares the files of two rows.
        """
        if not candidates:
            return []
        similar_rows = self._finder.find_similar_rows(
            primary, excluded_rows=[copy.row for copy in candidates]
        )

        @cache
        def is_distinct(other_row: int) -> bool:
            """Return whether `other_row` differs from the primary. If not, remove it from `similar_rows`."""
            nonlocal similar_rows
            if not self._finder.match_rows(primary, [other_row]) or has_different_image(primary, other_row):
                return True
            similar_rows = similar_rows[similar_rows != other_row]
            return False

        def is_contested(row: int) -> bool:
            """Return whether `row` has a competing source.

            If so, withhold it, and defer it to a better fit.
            """
            # Another thumbnail of the same size is a sibling, not a source.
            min_pixel_count = min(2 * self._pixel_counts[row], self._pixel_counts[primary])
            is_better = (self._ranks[similar_rows] < self._ranks[row]) & (
                self._pixel_counts[similar_rows] >= min_pixel_count
            )
            competing_sources = self._finder.find_competing_sources(row, primary, similar_rows[is_better])
            for other_row, fits_better in islice(
                (pair for pair in competing_sources if is_distinct(pair[0])), MAX_CONSECUTIVE_MISMATCHES
            ):
                if not has_different_image(other_row, row):
                    self._is_available[row] = False
                    self._withheld_rows.add(row)
                    if fits_better:
                        self._deferred_rows_by_source[other_row].append(row)
                    return True
            return False

        return [candidate for candidate in candidates if not is_contested(candidate.row)]
