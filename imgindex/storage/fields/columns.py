"""One field's values for the entries of one block, and their stored bytes.

A position is an entry's index within its block, in slot order.
"""

import bisect
import hashlib
import itertools
import json
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from imgindex.core.metadata import decode_key, encode_key, format_canonical_json

Positions = NDArray[np.uint32]

# The first byte of a term, which is the encoding of any value that is not a float64.
HASHED_TAG, JSON_TAG, TEXT_TAG = b"h", b"j", b"s"
MAX_TERM_BYTES = 512  # a longer term is hashed, which bounds a column's size

_HEADER = struct.Struct("<3I4x")  # the counts of numbers, of other values, and of distinct terms


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_float64(value: Any) -> bool:
    """Return whether `value` is a number that a float64 holds exactly."""
    return is_number(value) and abs(value) <= sys.float_info.max and float(value) == value


def encode_value(value: Any) -> float | bytes:
    """Return the JSON `value` as a float or a term. Two values are equal if their encodings are.

    Unhashed text terms sort as their text does.
    """
    if isinstance(value, str):
        term = TEXT_TAG + encode_key(value)
    elif is_float64(value):
        return float(value)
    else:
        term = JSON_TAG + format_canonical_json(value).encode()
    return (
        term if len(term) <= MAX_TERM_BYTES else HASHED_TAG + hashlib.blake2b(term, digest_size=16).digest()
    )


def pack_column(positions: Sequence[int], values: Iterable[Any]) -> bytes:
    """Return the stored bytes of a column that has `values` at `positions`."""
    numbers, number_positions = [], []
    positions_by_term: dict[bytes, list[int]] = {}
    positions_by_text: dict[str, list[int]] = {}  # so that each distinct text is encoded once
    for position, value in zip(positions, values, strict=True):
        if type(value) is str:
            positions_by_text.setdefault(value, []).append(position)
        elif isinstance(encoded := value if type(value) is float else encode_value(value), bytes):
            positions_by_term.setdefault(encoded, []).append(position)
        else:
            numbers.append(encoded)
            number_positions.append(position)
    for text, text_positions in positions_by_text.items():
        positions_by_term[encode_value(text)] = text_positions  # type: ignore[index]
    return pack_arrays(numbers, number_positions, positions_by_term)


def pack_arrays(numbers: Any, number_positions: Any, positions_by_term: dict[bytes, list[int]]) -> bytes:
    """Return the stored bytes of a column with `numbers` at `number_positions`, and `positions_by_term`."""
    terms = sorted(positions_by_term)
    postings = [positions_by_term[term] for term in terms]
    integer_arrays = (
        number_positions,
        list(itertools.chain.from_iterable(postings)),
        list(itertools.accumulate(map(len, postings), initial=0)),
        list(itertools.accumulate(map(len, terms), initial=0)),
    )
    return b"".join(
        [
            _HEADER.pack(len(numbers), len(integer_arrays[1]), len(terms)),
            np.asarray(numbers, "<f8").tobytes(),
            *(np.asarray(array, "<u4").tobytes() for array in integer_arrays),
            *terms,
        ]
    )


class Column:
    """A view of a stored column: its numbers, and its sorted terms with the positions of each."""

    def __init__(
        self, content: bytes | memoryview, read_values: Callable[[Positions], Iterator[Any]]
    ) -> None:
        """View `content`. `read_values` reads the values at positions from entries, for hashed terms."""
        number_count, posting_count, term_count = _HEADER.unpack_from(content)
        self.numbers = np.frombuffer(content, "<f8", number_count, _HEADER.size)
        integers_offset, position_count = _HEADER.size + 8 * number_count, number_count + posting_count
        integers = np.frombuffer(content, "<u4", position_count + 2 * (term_count + 1), integers_offset)
        self.positions: Positions = integers[:position_count]  # of every entry that has the field
        self.number_positions, self._postings = integers[:number_count], integers[number_count:position_count]
        self._posting_offsets = integers[position_count : position_count + term_count + 1]
        self._term_offsets = integers[position_count + term_count + 1 :]
        self._terms = content[integers_offset + integers.nbytes :]
        self._term_indices, self._read_values = range(term_count), read_values

    def _get_term(self, index: int) -> bytes:
        """Return the term at `index` in sorted order."""
        return bytes(self._terms[self._term_offsets[index] : self._term_offsets[index + 1]])

    def _find_terms(self, start: bytes, stop: bytes) -> tuple[int, int]:
        """Return the index range of the terms in [`start`, `stop`)."""
        first = bisect.bisect_left(self._term_indices, start, key=self._get_term)
        return first, bisect.bisect_left(self._term_indices, stop, first, key=self._get_term)

    def _get_postings(self, first: int, last: int) -> Positions:
        """Return the positions of the terms with indices in [`first`, `last`)."""
        return self._postings[self._posting_offsets[first] : self._posting_offsets[last]]

    def list_items(self) -> Iterator[tuple[int, float | bytes]]:
        """Yield (position, value as `encode_value` gives it) for every entry that has the field."""
        yield from zip(self.number_positions.tolist(), self.numbers.tolist(), strict=True)
        for index in self._term_indices:
            yield from zip(
                self._get_postings(index, index + 1).tolist(), itertools.repeat(self._get_term(index))
            )

    def select_range(self, start: bytes, stop: bytes) -> Positions:
        """Return the positions of the terms in [`start`, `stop`)."""
        return self._get_postings(*self._find_terms(start, stop))

    def select_decoded(self, start: bytes, stop: bytes, predicate: Callable[[Any], bool]) -> Positions:
        """Return the positions of the unhashed terms in [`start`, `stop`) whose values pass `predicate`."""
        first, last = self._find_terms(start, stop)
        terms = bytes(self._terms) if first < last else b""
        is_match = [
            predicate(decode_key(term[1:]) if term[:1] == TEXT_TAG else json.loads(term[1:]))
            for begin, end in itertools.pairwise(self._term_offsets[first : last + 1].tolist())
            if (term := terms[begin:end])
        ]
        counts = np.diff(self._posting_offsets[first : last + 1])
        return self._get_postings(first, last)[np.repeat(np.array(is_match, bool), counts)]

    def select_hashed(self, predicate: Callable[[Any], bool]) -> Positions:
        """Return the positions of the hashed terms whose values pass `predicate`. Reads entries."""
        matches = [self._postings[:0]]
        for index in self._term_indices:  # hashed terms sort first
            if not self._get_term(index).startswith(HASHED_TAG):
                break
            postings = self._get_postings(index, index + 1)
            if any(map(predicate, itertools.islice(self._read_values(postings), 1))):
                matches.append(postings)
        return np.concatenate(matches)
