"""Kernel access to mapped files by address, so that one call can read nodes and rows without copying them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from imgindex.native.kernels import inline_subroutine, intrinsic, kernel
from imgindex.native.paging import PAGE_SHIFT

_INT8, _INT32 = ir.IntType(8), ir.IntType(32)


def emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    """Emit, with the LLVM `builder`, an unaligned load of `value_type` from the integer `address`."""
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1, typ=value_type)


@intrinsic
def load_uint32(_: Any, address: Any) -> Any:
    """Return the uint32 at `address`, which may be unaligned, as an int64."""

    def emit_uint32_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the load from the address in `arguments` with `builder` (Numba's lowering callback)."""
        return builder.zext(emit_load(builder, arguments[0], _INT32), ir.IntType(64))

    return types.int64(types.int64), emit_uint32_load


@intrinsic
def load_float32(_: Any, address: Any) -> Any:
    """Return the float32 at `address`, which may be unaligned."""
    return types.float32(types.int64), lambda context, builder, signature, arguments: emit_load(
        builder, arguments[0], ir.FloatType()
    )


@intrinsic
def _prefetch_line(_: Any, address: Any) -> Any:
    """Prefetch the cache line at `address` for reading."""

    def emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the prefetch of the address in `arguments` with `builder` (Numba's lowering callback)."""
        pointer = builder.inttoptr(arguments[0], _INT8.as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        builder.call(
            prefetch, [pointer, _INT32(0), _INT32(3), _INT32(1)]
        )  # read access, highest locality, data cache

    return types.void(types.int64), emit_prefetch


def _make_l1_intrinsic(width: int) -> Any:
    """Return an intrinsic for the L1 distance of `width` bytes at two addresses, in a form LLVM optimizes."""
    byte_vector, int_vector = ir.VectorType(_INT8, width), ir.VectorType(_INT32, width)

    def emit_l1_distance(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the distance between the addresses in `arguments` with `builder` (a lowering callback)."""
        first, second = (
            builder.zext(emit_load(builder, address, byte_vector), int_vector) for address in arguments
        )
        declare = builder.module.declare_intrinsic
        absolute = declare(
            f"llvm.abs.v{width}i32", fnty=ir.FunctionType(int_vector, [int_vector, ir.IntType(1)])
        )
        reduce_add = declare(
            f"llvm.vector.reduce.add.v{width}i32", fnty=ir.FunctionType(_INT32, [int_vector])
        )
        differences = builder.call(absolute, [builder.sub(first, second), ir.IntType(1)(0)])
        return builder.zext(builder.call(reduce_add, [differences]), ir.IntType(64))

    return intrinsic(lambda _, first, second: (types.int64(types.int64, types.int64), emit_l1_distance))


_compute_l1_1, _compute_l1_16, _compute_l1_32, _compute_l1_64 = map(_make_l1_intrinsic, (1, 16, 32, 64))


@inline_subroutine
def compute_l1_distance(first: Any, second: Any, width: int) -> int:
    """Return the L1 distance between the `width` bytes at the addresses `first` and `second`.

    `width` must be under 64 or a multiple of 64.
    """
    if width == 64:  # 64 and 48 are the most frequent widths
        return _compute_l1_64(first, second)
    if width == 48:
        return _compute_l1_32(first, second) + _compute_l1_16(first + 32, second + 32)
    total = offset = 0
    while offset < width:
        if width < 64:
            total += _compute_l1_1(first + offset, second + offset)
            offset += 1
        else:
            total += _compute_l1_64(first + offset, second + offset)
            offset += 64
    return total


@inline_subroutine
def prefetch_bytes(address: int, width: int) -> None:
    """Prefetch the `width` bytes at `address` into the processor's cache."""
    for offset in range(0, width, 64):
        _prefetch_line(address + offset)


@intrinsic
def _copy_bytes(_: Any, target: Any, source: Any, width: Any) -> Any:
    """Copy `width` bytes from the address `source` to the address `target`."""

    def emit_memcpy(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a memcpy of `arguments` with `builder` (Numba's lowering callback)."""
        target_pointer, source_pointer = (
            builder.inttoptr(address, _INT8.as_pointer()) for address in arguments[:2]
        )
        memcpy = builder.module.declare_intrinsic(
            "llvm.memcpy", [target_pointer.type, source_pointer.type, ir.IntType(64)]
        )
        builder.call(memcpy, [target_pointer, source_pointer, arguments[2], ir.IntType(1)(0)])  # not volatile

    return types.void(types.int64, types.int64, types.int64), emit_memcpy


@inline_subroutine
def get_row_address(page_addresses: NDArray[np.int64], row: Any, width: int) -> int:
    """Return the address of `row` in a column of `width` bytes per row, given its `page_addresses`.

    `page_addresses` comes from `RowReader.get_page_addresses`.
    """
    return page_addresses[row >> PAGE_SHIFT] + (row & (1 << PAGE_SHIFT) - 1) * width


@kernel
def gather_rows(
    page_addresses: NDArray[np.int64], rows: NDArray[np.uint32], values: NDArray[np.uint8]
) -> None:
    """Copy `rows` of the column at `page_addresses` into `values`, of shape (len(rows), bytes per row)."""
    width = values.shape[1]
    for row in rows:
        if row >> PAGE_SHIFT >= len(page_addresses):
            raise IndexError("no such row")
    for i in range(len(rows)):
        if i + 4 < len(rows):
            prefetch_bytes(get_row_address(page_addresses, np.int64(rows[i + 4]), width), min(width, 768))
        _copy_bytes(
            np.int64(values.ctypes.data) + i * width,
            get_row_address(page_addresses, np.int64(rows[i]), width),
            width,
        )
