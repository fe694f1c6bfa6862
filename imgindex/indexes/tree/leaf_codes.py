"""Leaf codes: two bits per byte of each image's vector, which exclude most images without a row read.

Three thresholds lie one quantization step apart around the leaf's center. The distance between two bytes is
then about the number of thresholds between them, which is counted for 64 bytes and 8 images at once.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from imgindex.indexes.tree.constants import (
    COMPARED_BYTES,
    DISTANCE_SCALE,
    LOWER_BOUND_OFFSET,
    NODE_ADDRESS,
    NODE_ENTRY_COUNT,
    NODE_HEADER_BYTES,
    ROW_STRIDE,
    UPPER_BOUND_OFFSET,
)
from imgindex.indexes.tree.priority_queues import Int64Array
from imgindex.indexes.tree.reranking import compute_level_distance
from imgindex.native.byte_simd import emit_broadcast
from imgindex.native.kernels import count_bits, inline_subroutine, intrinsic, kernel
from imgindex.native.memory import compute_l1_distance, emit_load, load_uint32, prefetch_bytes

WORD_BITS = 64  # bytes of a vector that make one word of bits
CENTER_OFFSET = 4  # after the step
BLOCK_SIZE = 8  # images per block, which stores for each word their sign bits, then their magnitude bits
STEP_RATIO = 1.3  # quantization step over mean deviation; this value ranked best
MAX_WORD_COUNT = 2
MASKS_PER_WORD = 6  # the query's side of each threshold, and whether its lower and upper bounds agree
MAX_QUERY_MASKS = MAX_WORD_COUNT * MASKS_PER_WORD

_INT64_TERNARY_SIGNATURE = types.int64(types.int64, types.int64, types.int64)


class CodeQuery(NamedTuple):
    """The query and its thresholds, as `filter_by_codes` takes them."""

    address: int  # of the query's record
    level: Int64Array  # the coded level's row of the level table
    cutoff: int  # the largest distance to keep
    error_margin: float  # quantization steps by which an estimate may exceed `cutoff`
    masks: Int64Array  # (MAX_QUERY_MASKS,) scratch space


def _emit_compare_bytes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the LLVM IR of `_compare_bytes` for its `arguments` with `builder`."""
    first, second, offset = arguments
    narrow, wide = ir.VectorType(ir.IntType(8), WORD_BITS), ir.VectorType(ir.IntType(16), WORD_BITS)
    differences = builder.sub(
        *(builder.zext(emit_load(builder, address, narrow), wide) for address in (first, second))
    )
    limits = emit_broadcast(builder, builder.trunc(offset, wide.element), wide)
    return builder.bitcast(builder.icmp_signed(">=", differences, limits), ir.IntType(WORD_BITS))


@intrinsic
def _compare_bytes(_: Any, first: Any, second: Any, offset: Any) -> Any:
    """Return a 64-bit mask whose bit i says whether byte i at `first` >= byte i at `second` + `offset`."""
    return _INT64_TERNARY_SIGNATURE, _emit_compare_bytes


def _make_block_filter(word_count: int) -> Any:
    """Return an intrinsic `(block, masks, limit)` for vectors of `word_count` words.

    It takes the addresses of a block and of the query masks, and returns one bit for each image of the block
    that is at most `limit` threshold crossings from the query.
    """
    int64 = ir.IntType(64)
    lanes = ir.VectorType(int64, BLOCK_SIZE)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the intrinsic's LLVM IR for its `arguments` with `builder`."""
        block, masks, limit = arguments

        def emit_word_address(start: Any, index: int) -> Any:
            return builder.add(start, int64(8 * index))

        popcount = builder.module.declare_intrinsic("llvm.ctpop.v8i64", fnty=ir.FunctionType(lanes, [lanes]))
        counts = lanes(None)
        for word in range(word_count):
            signs, magnitudes = (
                emit_load(builder, emit_word_address(block, BLOCK_SIZE * (2 * word + i)), lanes)
                for i in (0, 1)
            )
            sides = builder.or_(signs, builder.not_(magnitudes)), signs, builder.and_(signs, magnitudes)
            for threshold, side in enumerate(sides):
                pair = (
                    emit_load(
                        builder, emit_word_address(masks, MASKS_PER_WORD * word + 2 * threshold + i), int64
                    )
                    for i in (0, 1)
                )
                query_side, confident = (emit_broadcast(builder, mask, lanes) for mask in pair)
                crossed = builder.and_(builder.xor(side, query_side), confident)
                counts = builder.add(counts, builder.call(popcount, [crossed]))
        within = builder.icmp_signed("<=", counts, emit_broadcast(builder, limit, lanes))
        return builder.zext(builder.bitcast(within, ir.IntType(BLOCK_SIZE)), int64)

    return intrinsic(lambda _, block, masks, limit: (_INT64_TERNARY_SIGNATURE, emit))


_filter_one_word_block, _filter_two_word_block = map(_make_block_filter, (1, 2))


@kernel
def encode_leaf(vectors: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the bytes of the step, center and code blocks for (n, W) `vectors`, where W is 64 or 128."""
    entry_count, width = vectors.shape
    if width % WORD_BITS or width > MAX_WORD_COUNT * WORD_BITS:  # a search would write past its query masks
        raise ValueError("leaf codes need vectors of 64 or 128 bytes")
    padded_count = (entry_count + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE
    codes, sums = (
        np.zeros(CENTER_OFFSET + width + padded_count * width // 4, np.uint8),
        np.zeros(width, np.uint32),
    )
    for vector in vectors:
        for j in range(width):
            sums[j] += vector[j]
    for j in range(width):
        codes[CENTER_OFFSET + j] = sums[j] / entry_count + 0.5
    vectors_address, center_address, deviation = (
        np.int64(vectors.ctypes.data),
        np.int64(codes.ctypes.data) + CENTER_OFFSET,
        0,
    )
    for i in range(entry_count):
        deviation += compute_l1_distance(vectors_address + i * width, center_address, width)
    codes[0] = step = max(1, int(STEP_RATIO * deviation / vectors.size + 0.5))
    blocks = codes[CENTER_OFFSET + width :].view(np.int64)
    for i in range(entry_count):
        for word in range(width // WORD_BITS):
            vector_word, center_word = (
                vectors_address + i * width + word * WORD_BITS,
                center_address + word * WORD_BITS,
            )
            sign_index = (i // BLOCK_SIZE * (width // WORD_BITS) + word) * 2 * BLOCK_SIZE + i % BLOCK_SIZE
            blocks[sign_index] = _compare_bytes(vector_word, center_word, 0)
            blocks[sign_index + BLOCK_SIZE] = _compare_bytes(
                vector_word, center_word, step
            ) | ~_compare_bytes(vector_word, center_word, -step)
    return codes


@inline_subroutine
def get_codes_address(leaf: Int64Array) -> Any:
    """Return the address of the codes of `leaf`, a row of the node table."""
    return leaf[NODE_ADDRESS] + NODE_HEADER_BYTES + 4 * leaf[NODE_ENTRY_COUNT]


@inline_subroutine
def filter_by_codes(
    query: CodeQuery,
    leaf: Int64Array,
    row_addresses: Int64Array,
    count: int,
    prefetch_address: int,
) -> int:
    """Select the images of `leaf`, a row of the node table, that may lie within `query.cutoff`.

    Writes the addresses of their row numbers to `row_addresses` from index `count`, and returns the new
    count. `row_addresses` needs one spare element. An image's distance is estimated as the center's, plus
    one step for each additional threshold between it and the query. The next leaf's codes are prefetched
    from `prefetch_address`.
    """
    query_address, level, cutoff, error_margin, masks = query
    rows_address, entry_count, width = (
        leaf[NODE_ADDRESS] + NODE_HEADER_BYTES,
        leaf[NODE_ENTRY_COUNT],
        level[ROW_STRIDE],
    )
    step, center_address = load_uint32(get_codes_address(leaf)), get_codes_address(leaf) + CENTER_OFFSET
    crossings = 0.0  # between the query and the center, which lies half a unit over the middle threshold
    for word in range(level[COMPARED_BYTES] // WORD_BITS):
        query_word, center_word = query_address + word * WORD_BITS, center_address + word * WORD_BITS
        for threshold in range(3):
            mask_index, offset = MASKS_PER_WORD * word + 2 * threshold, (threshold - 1) * step
            side = masks[mask_index] = _compare_bytes(
                query_word + level[LOWER_BOUND_OFFSET], center_word, offset
            )
            confident = masks[mask_index + 1] = ~(
                side ^ _compare_bytes(query_word + level[UPPER_BOUND_OFFSET], center_word, offset)
            )
            above_count, below_count = count_bits(confident & side), count_bits(confident & ~side)
            middle_crossings = (above_count + below_count + (below_count - above_count) / step) / 2
            crossings += (
                below_count if threshold == 0 else middle_crossings if threshold == 1 else above_count
            )
    limit = int(
        (cutoff - compute_level_distance(query_address, level, center_address))
        / (step * level[DISTANCE_SCALE])
        + crossings
        + error_margin
    )
    masks_address = np.int64(masks.ctypes.data)
    for block_start in range(0, entry_count, BLOCK_SIZE):
        block_address = center_address + width + block_start * width // 4
        prefetch_bytes(prefetch_address + block_start * width // 4, 2 * width)
        lanes = (
            _filter_one_word_block(block_address, masks_address, limit)
            if level[COMPARED_BYTES] == WORD_BITS
            else _filter_two_word_block(block_address, masks_address, limit)
        )
        while lanes:
            entry = block_start + count_bits(~lanes & (lanes - 1))
            row_addresses[np.uint64(count)] = rows_address + 4 * entry
            prefetch_bytes(rows_address + 4 * entry, 4)
            count += entry < entry_count
            lanes &= lanes - 1
    return count
