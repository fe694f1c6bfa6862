"""Sign codes: one bit per component of each vector in a leaf, which estimate its dot product with a query.

A vector's offset r from the leaf's centroid c is approximated by its signs s times a factor f, as in RaBitQ
(Gao and Long, 2024). The part of the query q along c is corrected exactly by a stored bias, so the error
depends only on the rest:

    q.x = q.c + f q.s + (q.c / c.c) bias,   where   f = r.r / r.s   and   bias = c.r - f c.s

q.s is a sum of table lookups, one for each four bits, for 16 vectors at once.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from imgindex.features.vectors import WORD_WIDTH, ZERO_BYTE
from imgindex.indexes.tree.constants import (
    NODE_ADDRESS,
    NODE_ENTRY_COUNT,
    NODE_HEADER_BYTES,
    compute_centroids,
)
from imgindex.indexes.tree.priority_queues import Int64Array
from imgindex.native.byte_simd import BLOCK_SIZE, MAX_TABLE_VALUE, emit_broadcast, sum_lookups
from imgindex.native.kernels import count_bits, inline_subroutine, intrinsic, kernel
from imgindex.native.memory import emit_load, load_uint32, prefetch_bytes

ERROR_SIGMA = 0.6  # of an estimate, over f times the query's norm across c: sqrt(1 - 2 / pi)


class LeafQuery(NamedTuple):
    """The terms of the estimate for one query and one leaf, in units of distance."""

    center_distance: float  # of the leaf's centroid
    lookup_step: float  # the dot product's increase for each unit of a sum of lookups, per unit of f
    lookup_offset: float  # its value for a sum of 0, plus the error margin
    bias_weight: float
    cutoff: float  # the largest distance to keep


@kernel
def _sum_offsets(vectors: NDArray[np.uint8], center: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Return r.r, r.s, c.r and c.s, shaped (4, n), for (n, W) `vectors` around (W,) `center`."""
    totals = np.empty((4, len(vectors)), np.int32)
    for i, vector in enumerate(vectors):
        squares = magnitudes = products = signed = np.int32(0)
        for j in range(len(center)):
            offset, value = np.int32(vector[j]) - np.int32(center[j]), np.int32(center[j]) - ZERO_BYTE
            squares, magnitudes = np.int32(squares + offset * offset), np.int32(magnitudes + abs(offset))
            products = np.int32(products + value * offset)
            signed = np.int32(signed + (value if offset > 0 else -value))
        totals[0, i], totals[1, i], totals[2, i], totals[3, i] = squares, magnitudes, products, signed
    return totals


def encode_leaf(vectors: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the stored codes of (n, W) `vectors`: n factors, n biases, then blocks of sign bits."""
    center = compute_centroids(vectors.sum(axis=0, dtype=np.uint32), len(vectors))
    squares, magnitudes, products, signed = _sum_offsets(vectors, center)
    factors = squares / np.maximum(magnitudes, 1)
    bits = np.zeros((len(vectors) + -len(vectors) % BLOCK_SIZE, len(center) // 8), np.uint8)
    bits[: len(vectors)] = np.packbits(vectors > center, axis=1, bitorder="little")
    blocks = bits.reshape(-1, BLOCK_SIZE, bits.shape[1]).swapaxes(1, 2)
    return np.append(np.array([factors, products - factors * signed], "<f4").view(np.uint8), blocks)


@inline_subroutine
def fill_lookup_tables(query: NDArray[np.int16], tables: NDArray[np.uint8]) -> Any:
    """Fill (4 * W,) `tables` for `sum_lookups` from (W,) `query`.

    Returns (step, offset): the query's dot product with a code's signs is about step * sum + offset.
    """
    max_total, offset = 1, 0
    for first in range(0, len(query), 4):
        total: Any = 0
        for j in range(4):
            total += abs(np.int64(query[np.uint64(first + j)]))
        max_total, offset = max(max_total, total), offset - total
    scale = np.float32(MAX_TABLE_VALUE / max_total)
    for nibble in range(len(query) // 4):
        i, start = np.uint64(4 * nibble), np.uint64(64 * (nibble >> 2) + 32 * (nibble & 1) + 8 * (nibble & 2))
        a, b, c, d = (query[i] * scale, query[i + 1] * scale, query[i + 2] * scale, query[i + 3] * scale)
        base = np.float32(0.5) - np.float32(min(a, 0) + min(b, 0) + min(c, 0) + min(d, 0))
        for bits in range(16):
            value = base + a * np.float32(bits & 1) + b * np.float32(bits >> 1 & 1)
            value += c * np.float32(bits >> 2 & 1) + d * np.float32(bits >> 3)
            tables[start + np.uint64(bits)] = np.int32(value)
    return 2 * max_total / MAX_TABLE_VALUE, offset


@intrinsic
def _estimate_block(_: Any, query: Any, sums: Any, factors: Any, biases: Any, distances: Any) -> Any:
    """Write a block's estimates for the `LeafQuery` `query`, and return a bit for each within its cutoff.

    The rest are addresses of BLOCK_SIZE values: uint16 `sums`, and float32 `factors`, `biases` and the
    resulting `distances`.
    """

    def emit_estimates(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the intrinsic's LLVM IR for its `arguments` with `builder`."""
        lanes = ir.VectorType(ir.FloatType(), BLOCK_SIZE)
        center_distance, step, offset, bias_weight, cutoff = (
            emit_broadcast(
                builder, builder.fptrunc(builder.extract_value(arguments[0], i), lanes.element), lanes
            )
            for i in range(len(LeafQuery._fields))
        )
        totals = emit_load(builder, arguments[1], ir.VectorType(ir.IntType(16), BLOCK_SIZE))
        products = builder.fadd(builder.fmul(builder.uitofp(totals, lanes), step), offset)
        similarities = builder.fadd(
            builder.fmul(emit_load(builder, arguments[2], lanes), products),
            builder.fmul(emit_load(builder, arguments[3], lanes), bias_weight),
        )
        estimates = builder.fsub(center_distance, similarities)
        builder.store(estimates, builder.inttoptr(arguments[4], lanes.as_pointer()), align=4)
        is_within = builder.fcmp_ordered("<=", estimates, cutoff)
        return builder.zext(builder.bitcast(is_within, ir.IntType(BLOCK_SIZE)), ir.IntType(64))

    return types.int64(query, types.int64, types.int64, types.int64, types.int64), emit_estimates


@inline_subroutine
def scan_leaf(
    leaf: Int64Array,
    query: LeafQuery,
    tables: NDArray[np.uint8],
    scratch: NDArray[np.float32],
    packed_candidates: Int64Array,
    count: int,
    next_leaf: Int64Array,
) -> int:
    """Append to `packed_candidates[:count]` the vectors of `leaf` that may be within the cutoff of `query`.

    `leaf` is a row of the node table, and so is `next_leaf`, which is prefetched. `tables` comes from
    `fill_lookup_tables`, and `scratch` is (BLOCK_SIZE,). Returns the new count.
    """
    entry_count, ids_address = leaf[NODE_ENTRY_COUNT], leaf[NODE_ADDRESS] + NODE_HEADER_BYTES
    word_count, scratch_address = len(tables) // (4 * WORD_WIDTH), np.int64(scratch.ctypes.data)
    block_address, block_bytes = ids_address + 12 * entry_count, 8 * BLOCK_SIZE * word_count
    for start in range(0, entry_count, BLOCK_SIZE):
        if start + BLOCK_SIZE < entry_count:
            prefetch_bytes(block_address + block_bytes, block_bytes)
        else:
            prefetch_bytes(next_leaf[NODE_ADDRESS], 12 * next_leaf[NODE_ENTRY_COUNT] + block_bytes)
        sum_lookups(block_address, np.int64(tables.ctypes.data), word_count, scratch_address)
        block_address += block_bytes
        factors_address = ids_address + 4 * (entry_count + start)  # a last block's excess lanes are ignored
        mask = _estimate_block(
            query, scratch_address, factors_address, factors_address + 4 * entry_count, scratch_address
        )
        mask &= (1 << min(BLOCK_SIZE, entry_count - start)) - 1
        while mask:
            i, mask = count_bits(~mask & mask - 1), mask & mask - 1
            lower_bound = np.int64(max(scratch[np.uint64(i)], np.float32(-(2**30))))
            packed_candidates[np.uint64(count)] = lower_bound << 32 | load_uint32(
                ids_address + 4 * (start + i)
            )
            count += 1
    return count
