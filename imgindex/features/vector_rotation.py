"""A fixed pseudorandom rotation, which spreads any vector's energy evenly over its components.

Embeddings have a few components that are far larger than the rest. After the rotation all have about the same
Gaussian distribution, so one quantization step suits them all, and L1 distance is proportional to L2.
It is part of the format: docs/format.md defines it.
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from imgindex.native.kernels import inline_subroutine, kernel

BUTTERFLY_COUNT = 6  # in each round; together they are a Hadamard transform of order 64
ROUND_COUNT = 3  # two connect every pair of 4,096 components, and the third makes the result Gaussian


class Rotation(NamedTuple):
    """Each round permutes the components, flips signs, and applies a Hadamard transform."""

    permutations: NDArray[np.uint32]  # (rounds, W)
    signs: NDArray[np.float32]  # (rounds, W), divided by the transform's gain


@functools.cache
def make_rotation(code_width: int) -> Rotation:
    """Return the rotation of `code_width` components, from a hash so that no library version changes it."""
    stream = hashlib.shake_128(b"imgindex rotation").digest(8 * ROUND_COUNT * code_width)
    words = np.frombuffer(stream, "<u8").reshape(ROUND_COUNT, code_width)
    signs = np.where(words & 1, -1, 1) / np.sqrt(2**BUTTERFLY_COUNT)
    return Rotation(words.argsort(kind="stable").astype(np.uint32), signs.astype(np.float32))


@inline_subroutine
def _apply_butterfly(source: NDArray[np.float32], target: NDArray[np.float32]) -> None:
    """Write to `target` the interleaved sums and differences of the two halves of `source`."""
    half = np.uint64(len(source) // 2)
    for i in range(half):
        first, second = source[i], source[i + half]
        target[2 * i], target[2 * i + 1] = first + second, first - second


@inline_subroutine
def _undo_butterfly(source: NDArray[np.float32], target: NDArray[np.float32]) -> None:
    """Write to `target` twice the values that `_apply_butterfly` turned into `source`."""
    half = np.uint64(len(source) // 2)
    for i in range(half):
        first, second = source[2 * i], source[2 * i + 1]
        target[i], target[i + half] = first + second, first - second


@inline_subroutine
def rotate_vector(
    values: NDArray[np.float32],
    permutations: NDArray[np.uint32],
    signs: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> None:
    """Rotate (W,) `values` in place by a `Rotation`'s `permutations` and `signs`. `scratch` is (W,)."""
    for round_index in range(ROUND_COUNT):
        for i in range(len(values)):
            scratch[i] = values[permutations[round_index, i]]
        for i in range(len(values)):
            values[i] = scratch[i] * signs[round_index, i]
        for _ in range(BUTTERFLY_COUNT // 2):
            _apply_butterfly(values, scratch)
            _apply_butterfly(scratch, values)


@kernel
def rotate_vectors(
    vectors: NDArray[np.float32], permutations: NDArray[np.uint32], signs: NDArray[np.float32]
) -> None:
    """Rotate (n, W) `vectors` in place by a `Rotation`'s `permutations` and `signs`."""
    scratch = np.empty(vectors.shape[1], np.float32)
    for values in vectors:
        rotate_vector(values, permutations, signs, scratch)


@kernel
def unrotate_vectors(
    vectors: NDArray[np.float32], permutations: NDArray[np.uint32], signs: NDArray[np.float32]
) -> None:
    """Undo `rotate_vectors` with the same `permutations` and `signs` on (n, W) `vectors`, in place."""
    scratch = np.empty(vectors.shape[1], np.float32)
    for values in vectors:
        for round_index in range(ROUND_COUNT - 1, -1, -1):
            for _ in range(BUTTERFLY_COUNT // 2):
                _undo_butterfly(values, scratch)
                _undo_butterfly(scratch, values)
            for i in range(len(values)):
                scratch[i] = values[i] * signs[round_index, i]
            for i in range(len(values)):
                values[permutations[round_index, i]] = scratch[i]
