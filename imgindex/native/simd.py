"""A SIMD vector of eight float32 lanes for kernels, with arithmetic, `exp2` and `log2`.

LLVM vectorizes neither a loop as short as a mixture's eight components nor a call to `exp`. Explicit vectors
work on any processor, and round a value identically at every array index. Only `as_float32` can be called
from Python. Each nested `emit_` function is a Numba lowering callback.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import ArrayLike, NDArray

LANE_COUNT = 8
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANE_COUNT), ir.VectorType(ir.IntType(32), LANE_COUNT)
# Numba puts the kernel's fast-math flags on any operation that has none, and reordering would undo `exp2`.
_CONTRACT_FLAGS = ("contract",)


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


def as_float32(array: ArrayLike) -> NDArray[np.float32]:
    """Return `array` as the one type that kernels are compiled for: float32, contiguous and writable."""
    result = np.ascontiguousarray(array, np.float32)
    return result if result.flags.writeable else result.copy()


def _emit_shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    """Emit, with `builder`, the permutation of `vector` whose lane i is lane `order`[i]."""
    return builder.shuffle_vector(vector, vector, _INTEGERS(order))


def _emit_as_lanes(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Return `value`, of `numba_type`, as a vector. A scalar is cast by `context`, broadcast by `builder`."""
    if numba_type == _LANES:
        return value
    number = context.cast(builder, value, numba_type, types.float32)
    return _emit_shuffle(
        builder, builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0)), [0] * LANE_COUNT
    )


def _register_operator(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Overload the binary `function` for two vectors, or a vector and a scalar. `emit` generates its IR."""

    def emit_operator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        """Broadcast any scalar among `values`, then emit the operation."""
        pairs = zip(values, signature.args, strict=True)
        return emit(
            builder, *(_emit_as_lanes(context, builder, value, numba_type) for value, numba_type in pairs)
        )

    type_callable(function)(lambda _: lambda left, right: _LANES if _LANES in (left, right) else None)
    for operand_types in (_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType):
        lower_builtin(function, *operand_types)(emit_operator)


def _emit_add(builder: Any, left: Any, right: Any) -> Any:
    """Emit `left` + `right` with `builder`."""
    return builder.fadd(left, right, flags=_CONTRACT_FLAGS)


def _emit_subtract(builder: Any, left: Any, right: Any) -> Any:
    """Emit `left` - `right` with `builder`."""
    return builder.fsub(left, right, flags=_CONTRACT_FLAGS)


def _emit_multiply(builder: Any, left: Any, right: Any) -> Any:
    """Emit `left` * `right` with `builder`."""
    return builder.fmul(left, right, flags=_CONTRACT_FLAGS)


def _emit_divide(builder: Any, left: Any, right: Any) -> Any:
    """Emit `left` / `right` with `builder`."""
    return builder.fdiv(left, right, flags=_CONTRACT_FLAGS)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    """Emit the lane-wise maximum of `left` and `right` with `builder`."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


_register_operator(operator.add, _emit_add)
_register_operator(operator.iadd, _emit_add)
_register_operator(operator.sub, _emit_subtract)
_register_operator(operator.mul, _emit_multiply)
_register_operator(operator.truediv, _emit_divide)


@intrinsic
def _compute_maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise maximum of the vector `left` and the vector or scalar `right`."""

    def emit_maximum(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _emit_maximum(builder, values[0], _emit_as_lanes(context, builder, values[1], right))

    return _LANES(_LANES, right), emit_maximum


@intrinsic
def _broadcast_scalar(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return _LANES(number), lambda context, builder, _, values: _emit_as_lanes(
        context, builder, values[0], number
    )


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit, with `builder`, a pointer to the vector that `values` (array, vector index) selects.

    `context` and `signature` are those of the lowering callback.
    """
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(builder.bitcast(array.data, _FLOATS.as_pointer()), [values[1]])


def _is_vector_array(array: Any) -> bool:
    """Return whether the Numba type `array` is C-contiguous float32."""
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def _load_vector(_: Any, array: Any, index: Any) -> Any:
    """Return vector number `index` of `array`, which may have any shape. Bounds are not checked."""

    def emit_vector_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, values), align=4, typ=_FLOATS)

    return (_LANES(array, types.intp), emit_vector_load) if _is_vector_array(array) else None


@intrinsic
def _store_vector(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write `lanes` to vector number `index` of `array`. Bounds are not checked."""

    def emit_vector_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        """Emit the store of `values` (array, vector index, vector)."""
        builder.store(values[2], _emit_vector_pointer(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return (types.none(array, types.intp, _LANES), emit_vector_store) if _is_vector_array(array) else None


def _make_reduction(combine: Callable[..., Any]) -> Any:
    """Return an intrinsic that reduces a vector to a scalar with the binary emitter `combine`."""

    def emit_reduction(context: Any, builder: Any, _: Any, values: Any) -> Any:
        """Emit a butterfly reduction of the vector in `values`."""
        vector = values[0]
        for step in 4, 2, 1:
            vector = combine(
                builder, vector, _emit_shuffle(builder, vector, [i ^ step for i in range(LANE_COUNT)])
            )
        return builder.extract_element(vector, ir.IntType(32)(0))

    return intrinsic(lambda _, lanes: (types.float32(_LANES), emit_reduction))


def _make_constant(number: float) -> Any:
    """Return an LLVM vector constant with `number` in every lane."""
    return _FLOATS([float(number)] * LANE_COUNT)


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Emit, with `builder`, the polynomial in `x` by Horner's rule. `coefficients` start at degree 0."""
    result = _make_constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = _emit_add(builder, _emit_multiply(builder, result, x), _make_constant(coefficient))
    return result


_MANTISSA_BITS = _INTEGERS([23] * LANE_COUNT)


@intrinsic
def _compute_exp2(_: Any, lanes: Any) -> Any:
    """Return 2 ** `lanes`, for lanes below 128. The result is at least 2 ** -60."""

    def emit_exp2(context: Any, builder: Any, _: Any, values: Any) -> Any:
        """Emit a polynomial in the fractional part of `values`, scaled by the integer part."""
        x = _emit_maximum(
            builder, values[0], _make_constant(-60)
        )  # products of smaller results turn denormal, and slow
        rounder = _make_constant(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
        shifted_integer = _emit_add(builder, x, rounder)
        fraction = _emit_subtract(builder, x, _emit_subtract(builder, shifted_integer, rounder))
        # Interpolates 2 ** x at the Chebyshev nodes of [-0.5, 0.5], to a relative 2e-7.
        power = _emit_polynomial(
            builder, fraction, [1, 0.69314719, 0.24022107, 0.05550357, 0.00967603, 0.00133909]
        )
        exponent = builder.shl(builder.bitcast(shifted_integer, _INTEGERS), _MANTISSA_BITS)
        return builder.bitcast(builder.add(builder.bitcast(power, _INTEGERS), exponent), _FLOATS)

    return _LANES(_LANES), emit_exp2


@intrinsic
def _compute_log2(_: Any, lanes: Any) -> Any:
    """Return log2 of the non-negative `lanes`, with -127 for 0."""

    def emit_log2(context: Any, builder: Any, _: Any, values: Any) -> Any:
        """Emit the exponent of `values` plus a series in the mantissa."""
        bits = builder.bitcast(values[0], _INTEGERS)
        exponent = builder.ashr(
            builder.sub(bits, builder.bitcast(_make_constant(0.5**0.5), _INTEGERS)), _MANTISSA_BITS
        )
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _MANTISSA_BITS)), _FLOATS)
        # The mantissa is now between 0.71 and 1.41, where the series for 2 atanh((m - 1) / (m + 1)) is short.
        ratio = _emit_divide(
            builder,
            _emit_subtract(builder, mantissa, _make_constant(1)),
            _emit_add(builder, mantissa, _make_constant(1)),
        )
        series = _emit_polynomial(
            builder, _emit_multiply(builder, ratio, ratio), [2 / np.log(2) / n for n in (1, 3, 5, 7)]
        )
        return _emit_add(builder, _emit_multiply(builder, ratio, series), builder.sitofp(exponent, _FLOATS))

    return _LANES(_LANES), emit_log2


# Kernels call these without the first argument, which Numba supplies.
load_lanes: Any = (
    _load_vector  # (array, i): the i-th group of eight in a contiguous array of any shape, unchecked
)
store_lanes: Any = _store_vector  # (array, i, lanes)
broadcast: Any = _broadcast_scalar  # (number): the same in every lane
maximum: Any = _compute_maximum  # (lanes, lanes or number), lane by lane
reduce_sum: Any = _make_reduction(_emit_add)  # (lanes): their sum
reduce_max: Any = _make_reduction(_emit_maximum)  # (lanes)
exp2: Any = _compute_exp2  # (lanes below 128); never less than 2 ** -60
log2: Any = _compute_log2  # (lanes that are not negative); -127 for 0, so that 0 log 0 is 0
