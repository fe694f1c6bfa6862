"""Integer SIMD loops over bytes at memory addresses: dot products, and sums of 4-bit table lookups."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from imgindex.native.kernels import has_cpu_feature, intrinsic
from imgindex.native.memory import emit_load

BLOCK_SIZE = 16  # codes whose lookups are summed at once
MAX_TABLE_VALUE = 31  # so that the 8 lookups of 32 bits sum within a byte

_INT8, _INT16, _INT32, _INT64 = map(ir.IntType, (8, 16, 32, 64))
_BYTES = ir.VectorType(_INT8, 2 * BLOCK_SIZE)


def emit_broadcast(builder: Any, value: Any, vector_type: Any) -> Any:
    """Emit with `builder` a vector of `vector_type` that has `value` in every lane."""
    vector = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), vector_type.count)(None))


def _emit_select(builder: Any, vector: Any, lanes: range) -> Any:
    """Emit, with `builder`, the vector of the `lanes` of `vector`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _emit_offset(builder: Any, address: Any, index: Any, stride: int, offset: int = 0) -> Any:
    """Emit `address` + `index` * `stride` + `offset` with `builder`."""
    return builder.add(address, builder.add(builder.mul(index, _INT64(stride)), _INT64(offset)))


def _emit_loop(builder: Any, count: Any, initial: Any, emit_step: Callable[[Any, Any], Any]) -> Any:
    """Emit, with `builder`, `value = emit_step(index, value)` from `initial`, max(1, `count`) times."""
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index, value = builder.phi(_INT64), builder.phi(initial.type)
    next_value, next_index = emit_step(index, value), builder.add(index, _INT64(1))
    for variable, first, following in (index, _INT64(0), next_index), (value, initial, next_value):
        variable.add_incoming(first, entry)
        variable.add_incoming(following, body)
    builder.cbranch(builder.icmp_signed("<", next_index, count), body, end)
    builder.position_at_end(end)
    return next_value


@intrinsic
def compute_dot_product(_: Any, first: Any, second: Any, word_count: Any) -> Any:
    """Return the dot product of 64 * `word_count` int16s at the address `first` and uint8s at `second`.

    `word_count` must be at least 1, and the result must fit in an int32.
    """

    def emit_dot_product(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit, with `builder`, a loop of the pairwise multiply-adds that LLVM has instructions for."""
        wide, sums_type = ir.VectorType(_INT32, 16), ir.VectorType(_INT32, 8)

        def emit_word(index: Any, sums: Any) -> Any:
            """Emit `sums` plus the products of word `index`."""
            for start in range(0, 64, 16):
                left = _emit_offset(builder, arguments[0], index, 128, 2 * start)
                right = _emit_offset(builder, arguments[1], index, 64, start)
                products = builder.mul(
                    builder.sext(emit_load(builder, left, ir.VectorType(_INT16, 16)), wide),
                    builder.zext(emit_load(builder, right, ir.VectorType(_INT8, 16)), wide),
                )
                even, odd = (_emit_select(builder, products, range(i, 16, 2)) for i in (0, 1))
                sums = builder.add(sums, builder.add(even, odd))
            return sums

        reduce_add = builder.module.declare_intrinsic(
            "llvm.vector.reduce.add.v8i32", fnty=ir.FunctionType(_INT32, [sums_type])
        )
        sums = _emit_loop(builder, arguments[2], sums_type(None), emit_word)
        return builder.sext(builder.call(reduce_add, [sums]), _INT64)

    return types.int64(types.int64, types.int64, types.int64), emit_dot_product


def _emit_lookup(context: Any, builder: Any, tables: Any, indices: Any) -> Any:
    """Emit, with `builder` for `context`, a lookup of each half of `indices` in that half of `tables`."""
    if has_cpu_feature(context, "avx2"):
        shuffle = builder.module.declare_intrinsic(
            "llvm.x86.avx2.pshuf.b", fnty=ir.FunctionType(_BYTES, [_BYTES, _BYTES])
        )
        return builder.call(shuffle, [tables, indices])
    halves = []
    for lanes in (range(BLOCK_SIZE), range(BLOCK_SIZE, 2 * BLOCK_SIZE)):  # LLVM has patterns for these
        table, half_indices = (_emit_select(builder, vector, lanes) for vector in (tables, indices))
        values = table.type(None)
        for lane in map(_INT32, range(BLOCK_SIZE)):
            value = builder.extract_element(table, builder.extract_element(half_indices, lane))
            values = builder.insert_element(values, value, lane)
        halves.append(values)
    return builder.shuffle_vector(*halves, ir.VectorType(_INT32, _BYTES.count)(list(range(_BYTES.count))))


@intrinsic
def sum_lookups(_: Any, block: Any, tables: Any, word_count: Any, sums: Any) -> Any:
    """Write to the address `sums` a uint16 for each code of `block`: the sum of its nibbles' table values.

    `block` is the address of (8 * `word_count`, BLOCK_SIZE) bytes, a column for each code. `tables` is that
    of (4 * `word_count`, 2, 2, 16) bytes, by pair of code bytes, low or high nibble, byte, and nibble value.
    """

    def emit_sums(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the loop over the words of `arguments` with `builder`, for `context`'s CPU."""
        wide = ir.VectorType(_INT16, _BYTES.count)

        def emit_word(index: Any, totals: Any) -> Any:
            """Emit `totals` plus the lookups of word `index`."""
            byte_totals = _BYTES(None)
            for pair in range(4):
                codes = emit_load(builder, _emit_offset(builder, arguments[0], index, 128, 32 * pair), _BYTES)
                nibbles = builder.and_(codes, _BYTES([15] * 32)), builder.lshr(codes, _BYTES([4] * 32))
                for i, indices in enumerate(nibbles):
                    address = _emit_offset(builder, arguments[1], index, 256, 64 * pair + 32 * i)
                    values = _emit_lookup(context, builder, emit_load(builder, address, _BYTES), indices)
                    byte_totals = builder.add(byte_totals, values)
            return builder.add(totals, builder.zext(byte_totals, wide))

        totals = _emit_loop(builder, arguments[2], wide(None), emit_word)
        result = builder.add(
            *(_emit_select(builder, totals, range(i, i + BLOCK_SIZE)) for i in (0, BLOCK_SIZE))
        )
        builder.store(result, builder.inttoptr(arguments[3], result.type.as_pointer()), align=2)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit_sums
