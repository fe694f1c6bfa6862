"""Immutable lookup tables from descriptor codes to rows. docs/copies.md gives the layout."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.descriptors import (
    DESCRIPTOR_COLUMN,
    MAX_BUCKET_BITS,
    MAX_CODE_DISTANCE,
    PROBE_MASK_COLUMN,
    TOP_75_COLUMN,
    compute_code_distance,
    read_query_descriptor,
)
from imgindex.features.copies.records import GEOMETRY_BITS
from imgindex.native.kernels import count_bits, kernel

SHORTLIST_SIZE = 32
MAX_BUCKETS_PER_ROW = 4  # limits the bucket offsets to 16 bytes per image
MAX_TABLE_ROWS = 1 << GEOMETRY_BITS
_UNLIMITED = 1 << 62
_HEADER_FIELD_COUNT = 3
_ROW_MASK = MAX_TABLE_ROWS - 1


def build_table(descriptors: NDArray[np.uint64], first_row: int) -> bytes:
    """Return the serialized table of the (n, 24) `descriptors` of consecutive rows from `first_row`. n is at
    most `MAX_TABLE_ROWS`.
    """
    rows = np.arange(len(descriptors), dtype=np.uint64)[:, None]
    entries = np.sort((descriptors & ~np.uint64(_ROW_MASK) | rows)[descriptors != 0])
    bucket_bits = min(max((MAX_BUCKETS_PER_ROW * len(descriptors)).bit_length() - 1, 1), MAX_BUCKET_BITS)
    bucket_offsets = np.searchsorted(
        entries, np.arange(1 << bucket_bits, dtype=np.uint64) << np.uint64(64 - bucket_bits)
    )
    header = np.concatenate([[first_row, bucket_bits, len(entries)], bucket_offsets, [len(entries)]])
    return header.astype("<u4").tobytes() + entries.astype("<u8", copy=False).tobytes()


def has_valid_header(table: NDArray[np.uint8], first_row: int) -> bool:
    """Return whether the header of `table` agrees with its length and with `first_row`.

    A table is too large to checksum on loading, but the kernel trusts its header.
    """
    stored_first_row, bucket_bits, entry_count = struct.unpack_from(f"<{_HEADER_FIELD_COUNT}I", table.data)
    return bool(
        stored_first_row == first_row
        and bucket_bits <= 32
        and len(table) == 4 * (_HEADER_FIELD_COUNT + (1 << bucket_bits) + 1) + 8 * entry_count
    )


@kernel
def _scan_table(
    table: NDArray[np.uint8],
    query_descriptors: NDArray[np.int64],
    max_matches: int,
    hits: NDArray[np.int64],
    hit_count: int,
) -> int:
    """Append (row, query index, code distance) to `hits` for each match of `query_descriptors` in `table`.

    Writes from index `hit_count` and returns the new count, which keeps increasing when `hits` is full. A
    query descriptor adds at most `max_matches`, starting with the bucket of its own code.
    """
    header = table.view(np.uint32)
    first_row, bucket_bits = np.int64(header[0]), np.int64(header[1])
    entries = table[4 * (_HEADER_FIELD_COUNT + (1 << bucket_bits) + 1) :].view(np.int64)
    for query_index in range(len(query_descriptors)):
        query_descriptor, initial_hit_count = read_query_descriptor(query_descriptors, query_index), hit_count
        key = query_descriptor[DESCRIPTOR_COLUMN] >> 64 - bucket_bits & (1 << bucket_bits) - 1
        probe_mask = query_descriptors[query_index, PROBE_MASK_COLUMN] >> MAX_BUCKET_BITS - bucket_bits
        flipped_bits = 0
        while True:  # over every subset of the uncertain bits
            bucket = _HEADER_FIELD_COUNT + (key ^ flipped_bits)
            for entry_index in range(header[bucket], min(header[bucket + 1], np.uint32(len(entries)))):
                entry = entries[entry_index]
                differing_bits = (entry ^ query_descriptor[DESCRIPTOR_COLUMN]) & query_descriptor[
                    TOP_75_COLUMN
                ]
                if 2 * count_bits(differing_bits) > MAX_CODE_DISTANCE:  # each weighs at least 2
                    continue
                code_distance = compute_code_distance(query_descriptor, entry)
                if code_distance <= MAX_CODE_DISTANCE:
                    if hit_count < len(hits):
                        hits[hit_count, 0] = first_row + (entry & _ROW_MASK)
                        hits[hit_count, 1], hits[hit_count, 2] = query_index, code_distance
                    hit_count += 1
                    if hit_count - initial_hit_count == max_matches:
                        flipped_bits = probe_mask
                        break
            if flipped_bits == probe_mask:
                break
            flipped_bits = flipped_bits - probe_mask & probe_mask
    return hit_count


def find_code_matches(
    query_descriptors: NDArray[np.int64], tables: Sequence[NDArray[np.uint8]], max_matches: int = _UNLIMITED
) -> NDArray[np.int64]:
    """Return (n, 3) rows of (row, query index, code distance): the matches of `query_descriptors` in
    `tables`.

    A query descriptor gets at most `max_matches` matches from each table.
    """
    capacity = 1 << 15
    while True:
        hits, hit_count = np.empty((capacity, 3), np.int64), 0
        for table in tables:
            hit_count = _scan_table(table, query_descriptors, max_matches, hits, hit_count)
        if hit_count <= capacity:
            return hits[:hit_count]
        capacity = hit_count


def rank_rows_by_votes(
    query_descriptors: NDArray[np.int64], tables: Sequence[NDArray[np.uint8]], max_matches: int = _UNLIMITED
) -> NDArray[np.uint32]:
    """Return the rows in `tables` that match any of `query_descriptors`, by descending vote total.

    `max_matches` is as in `find_code_matches`.
    """
    return rank_matched_rows(find_code_matches(query_descriptors, tables, max_matches))


def rank_matched_rows(hits: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Return the rows in `hits`, from `find_code_matches`, by descending vote total."""
    rows, query_indices, code_distances = hits.T
    if len(rows) < 2:
        return rows.astype(np.uint32)
    # A descriptor with many matches, such as the corner of a border, is weak evidence.
    votes = (1.6 * MAX_CODE_DISTANCE - code_distances) / (np.bincount(query_indices)[query_indices] + 2)
    rows, row_indices = np.unique(rows, return_inverse=True)
    return rows[np.argsort(-np.bincount(row_indices, votes), kind="stable")].astype(np.uint32)
