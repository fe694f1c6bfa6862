"""Connected components of the copy relation, for splitting a data set without leaks.

Only stored data is read: a missing file or a distinct mark must not separate an image from its copies.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from imgindex.core.progress import Progress, ProgressCallback
from imgindex.core.results import Group, Member
from imgindex.search import browse
from imgindex.storage import catalog
from imgindex.storage.store import Store
from imgindex.storage.transactions import Snapshot

if TYPE_CHECKING:
    from imgindex.search.copies import CopyFinder
    from imgindex.search.duplicates.grouping import DuplicateOptions

MAX_EXHAUSTIVE_ROWS = 1000  # up to here every pair is compared, at quadratic cost


def find_connected_groups(
    store: Store, options: DuplicateOptions, progress: ProgressCallback
) -> Iterator[Group]:
    """Yield each component of two or more keys that `options` select in `store`, reporting to `progress`."""
    with store.open_snapshot() as snapshot:
        options.filter.log_warnings(snapshot)
        rows = options.filter.select_rows(snapshot)
        labels, distances = _label_components(snapshot, rows, options, progress)
        rows_by_label = defaultdict(list)
        for row in rows.tolist():
            rows_by_label[labels[row]].append(row)
        for component_rows in rows_by_label.values():
            if len(members := _build_members(snapshot, component_rows, distances, options)) > 1:
                yield Group(members)


def _label_components(
    snapshot: Snapshot, rows: NDArray[np.uint32], options: DuplicateOptions, progress: ProgressCallback
) -> tuple[list[int], dict[int, float]]:
    """Return a component label for each row of `snapshot`, and each linked row's distance to a copy.

    Each of `rows` is a query, so a link in either direction counts. `options` limit the links, and `progress`
    is called for each query.
    """
    labels = list(range(snapshot.manifest.row_count))
    distances: dict[int, float] = {}
    if options.identical or len(rows) < 2:
        return labels, distances
    is_candidate = np.zeros(len(labels), bool)
    is_candidate[rows] = True
    finders = _make_finders(snapshot, is_candidate)
    rows_by_label = {row: [row] for row in rows.tolist()}
    for done, row in enumerate(rows.tolist()):
        progress(Progress("comparing", done, len(rows)))
        # Skipping the row's own component keeps a long burst from costing quadratic time.
        is_candidate[rows_by_label[labels[row]]] = False
        for find_copies in finders:
            for copy in filter(options.is_near_enough, find_copies(row)):
                if labels[copy.row] == labels[row]:
                    continue
                smaller, larger = sorted((labels[row], labels[copy.row]), key=lambda n: len(rows_by_label[n]))
                for merged_row in rows_by_label.pop(smaller):
                    labels[merged_row] = larger
                    rows_by_label[larger].append(merged_row)
                distances.setdefault(row, copy.distance)
                distances.setdefault(copy.row, copy.distance)
        is_candidate[rows_by_label[labels[row]]] = True
    progress(Progress("comparing", len(rows), len(rows)))
    return labels, distances


def _make_finders(snapshot: Snapshot, is_candidate: NDArray[np.bool_]) -> list[CopyFinder]:
    """Return the functions that find a row's copies in `snapshot`, among the rows set in `is_candidate`."""
    from imgindex.search import copies

    if np.count_nonzero(is_candidate) <= MAX_EXHAUSTIVE_ROWS:
        return [copies.make_exhaustive_finder(snapshot, is_candidate)]
    return [  # the second also covers images with too few keypoints for the descriptor tables
        copies.make_edit_finder(snapshot, is_candidate),
        copies.NearDuplicateFinder(snapshot, is_candidate, lambda done: None),
    ]


def _build_members(
    snapshot: Snapshot, rows: list[int], distances: dict[int, float], options: DuplicateOptions
) -> list[Member]:
    """Return a member for each entry of `rows` in `snapshot` that `options` select, largest image first.

    `distances` holds each row's distance to a copy among `rows`.
    """
    entries = [
        (browse.make_entry(snapshot, entry), row)
        for row in rows
        for entry in catalog.get_row_entries(snapshot, row)
        if options.filter.matches_entry(snapshot, entry)
    ]
    entries.sort(key=lambda pair: (-pair[0].width * pair[0].height, pair[0].key))
    members: list[Member] = []
    for entry, row in entries:
        relation: Literal["primary", "identical", "copy"] = (
            "primary" if not members else "identical" if row == entries[0][1] else "copy"
        )
        members.append(
            Member(
                key=entry.key,
                relation=relation,
                distance=distances[row] if relation == "copy" else 0.0,
                width=entry.width,
                height=entry.height,
                bytes=entry.bytes,
                status="keep",
                reason="is connected through copies" if members else "the largest image",
                metadata=entry.metadata,
                file_metadata=entry.file_metadata,
            )
        )
    return members
