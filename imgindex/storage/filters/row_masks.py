"""Computing which rows have a matching entry, and updating that from one commit to the next."""

from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from imgindex.storage import catalog
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.fields import blocks
from imgindex.storage.fields.blocks import FieldIndexState
from imgindex.storage.filters.conditions import Condition, Mask
from imgindex.storage.transactions import Snapshot

MAX_CACHED_MASK_BYTES, MAX_CACHED_MASKS = 64 << 20, 1024
MAX_CACHED_ENTRIES = 1024


class _CachedMask(NamedTuple):
    state: FieldIndexState
    mask: Mask


# Shared by all commits and indexes, since versions are random. They have no lock, which a fork could inherit:
# each operation is atomic, and a lost item costs only a recomputation.
_cached_masks: OrderedDict[tuple[object, Condition], _CachedMask] = OrderedDict()
_cached_entries: dict[tuple[int, int | None], list[CatalogEntry]] = {}  # by logged row and version


def compute_row_mask(snapshot: Snapshot, condition: Condition) -> Mask:
    """Return whether each row of `snapshot` has an entry that satisfies `condition`.

    Evaluates only the blocks and rows that have changed since the last call with `condition`.
    """
    mask = np.zeros(snapshot.manifest.row_count, bool)
    state = snapshot.get_cached("field index state", blocks.read_state)
    if state is None:  # format 1
        for entry in catalog.scan_row_range(snapshot, 0, len(mask)):
            if condition.matches_entry(snapshot, entry):
                mask[entry.row] = True
        return mask
    cache_key = snapshot.directory, condition
    cached = _cached_masks.pop(cache_key, None) or _CachedMask(FieldIndexState({}, {}), mask)
    mask[: len(cached.mask)] = cached.mask[: len(mask)]
    stale_blocks = _find_changed_keys(state.version_by_block, cached.state.version_by_block)
    for block_number in stale_blocks:
        block_rows = blocks.get_block_rows(snapshot, block_number)
        mask[block_rows.start : block_rows.stop] = False
        if block_number in state.version_by_block:
            block = blocks.Block(snapshot, block_number, state.version_by_row)
            mask[block.rows.compress(condition.compute_mask(block))] = True
    stale_rows = _find_changed_keys(state.version_by_row, cached.state.version_by_row)
    if stale_blocks:
        stale_rows.update(row for row in state.version_by_row if row // blocks.BLOCK_ROWS in stale_blocks)
    for row in stale_rows:
        if row in state.version_by_row or (row < len(mask) and row // blocks.BLOCK_ROWS not in stale_blocks):
            mask[row] = False
            for entry in _read_row_entries(snapshot, row, state.version_by_row.get(row)):
                if condition.matches_entry(snapshot, entry):
                    mask[row] = True
    _cached_masks[cache_key] = _CachedMask(state, mask)
    with suppress(KeyError):  # another thread emptied it
        while len(_cached_masks) > min(MAX_CACHED_MASKS, MAX_CACHED_MASK_BYTES // max(1, mask.nbytes)):
            _cached_masks.popitem(last=False)
    return mask


def _find_changed_keys(versions: dict[int, int], other_versions: dict[int, int]) -> set[int]:
    """Return the keys that differ between `versions` and `other_versions`, or are in only one."""
    return {key for key, _ in versions.items() ^ other_versions.items()}


def _read_row_entries(snapshot: Snapshot, row: int, version: int | None) -> list[CatalogEntry]:
    """Return the entries of `row` in `snapshot`. If it is logged with `version`, they are cached."""
    entries = _cached_entries.get((row, version))
    if entries is None:
        entries = catalog.get_row_entries(snapshot, row)
        if version is not None and len(entries) == 1:  # a row may have any number of keys
            if len(_cached_entries) >= MAX_CACHED_ENTRIES:
                _cached_entries.clear()
            _cached_entries[row, version] = entries
    return entries
