"""Tests of one field's value. Each has two forms that agree: on a single value, and on a block's column."""

import json
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from imgindex.core.metadata import encode_key
from imgindex.storage.fields.columns import (
    JSON_TAG,
    TEXT_TAG,
    Column,
    Positions,
    encode_value,
    is_float64,
    is_number,
)

COMPARE_BY_OPERATOR = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}

_AFTER_PREFIX = b"\xff"  # sorts after every byte of UTF-8
_AFTER_TERM = b"\0"  # appended to a term, gives the next possible one
_MAX_BISECTED_TERMS = 64  # beyond this, decoding all of a column's terms is about as fast


class Predicate(Protocol):
    def matches_value(self, value: Any) -> bool:
        """Return whether the JSON `value` passes."""

    def select_positions(self, column: Column) -> Iterator[Positions]:
        """Yield arrays of the positions in `column` whose values pass."""


@dataclass(frozen=True)
class Exists:
    """Any value passes."""

    def matches_value(self, value: Any) -> bool:
        """Return True for any `value`."""
        return True

    def select_positions(self, column: Column) -> Iterator[Positions]:
        """Yield every position of `column`."""
        yield column.positions


@dataclass(frozen=True)
class OneOf:
    """The value equals one of a set, given by `encode_value`."""

    numbers: frozenset[float]
    terms: frozenset[bytes]

    @classmethod
    def from_values(cls, values: list[Any]) -> OneOf:
        """Return the predicate for the JSON `values`."""
        encodings = list(map(encode_value, values))
        return cls(
            frozenset(encoded for encoded in encodings if isinstance(encoded, float)),
            frozenset(encoded for encoded in encodings if isinstance(encoded, bytes)),
        )

    def matches_value(self, value: Any) -> bool:
        """Return whether `value` is in the set."""
        encoded = encode_value(value)
        return encoded in (self.terms if isinstance(encoded, bytes) else self.numbers)

    def select_positions(self, column: Column) -> Iterator[Positions]:
        """Yield the positions in `column` whose values are in the set."""
        if self.numbers:
            yield column.number_positions[np.isin(column.numbers, list(self.numbers))]
        if len(self.terms) > _MAX_BISECTED_TERMS:
            yield column.select_decoded(JSON_TAG, _AFTER_PREFIX, self.matches_value)
            yield column.select_hashed(self.matches_value)
        else:
            yield from (column.select_range(term, term + _AFTER_TERM) for term in self.terms)


@dataclass(frozen=True)
class Comparison:
    """Orders numbers against a number, or text against text, by code point."""

    operator: str  # a key of COMPARE_BY_OPERATOR
    operand: float | str

    def matches_value(self, value: Any) -> bool:
        """Return whether `value` has the operand's type, and compares as the operator requires."""
        is_comparable = isinstance(value, str) if isinstance(self.operand, str) else is_number(value)
        return is_comparable and COMPARE_BY_OPERATOR[self.operator](value, self.operand)

    def select_positions(self, column: Column) -> Iterator[Positions]:
        """Yield the positions in `column` whose values pass."""
        if isinstance(self.operand, str):
            bound = TEXT_TAG + encode_key(self.operand) + _AFTER_TERM * (self.operator in ("$lte", "$gt"))
            is_upper_bound = self.operator in ("$lt", "$lte")
            yield column.select_range(*((TEXT_TAG, bound) if is_upper_bound else (bound, _AFTER_PREFIX)))
        else:
            # NumPy would round an integer operand that no float64 holds; Python objects compare exactly.
            numbers = column.numbers if is_float64(self.operand) else column.numbers.astype(object)
            yield column.number_positions.compress(COMPARE_BY_OPERATOR[self.operator](numbers, self.operand))
            if len(column.positions) == len(numbers):
                return
            yield column.select_decoded(JSON_TAG + b"-", JSON_TAG + b":", self.matches_value)  # such integers
        yield column.select_hashed(self.matches_value)


@dataclass(frozen=True)
class StartsWith:
    """The value is text that starts with one of `prefixes`."""

    prefixes: tuple[str, ...]

    def matches_value(self, value: Any) -> bool:
        """Return whether `value` is text with one of the prefixes."""
        return isinstance(value, str) and value.startswith(self.prefixes)

    def select_positions(self, column: Column) -> Iterator[Positions]:
        """Yield the positions in `column` whose values pass."""
        for prefix in self.prefixes:
            start = TEXT_TAG + encode_key(prefix)
            yield column.select_range(start, start + _AFTER_PREFIX)
        yield column.select_hashed(self.matches_value)


@dataclass(frozen=True)
class Contains:
    """The value is text that has the operand as a substring, or a list that has it as an element."""

    encoded: float | bytes  # the operand, by `encode_value`
    folded_text: str  # the operand as case-folded text, so that 2008 is found in "July 2008"

    @classmethod
    def from_value(cls, value: Any) -> Contains:
        """Return the predicate for the JSON `value`."""
        return cls(encode_value(value), (value if isinstance(value, str) else json.dumps(value)).casefold())

    def matches_value(self, value: Any) -> bool:
        """Return whether `value` contains the operand. Letter case is ignored."""
        if isinstance(value, str):
            return self.folded_text in value.casefold()
        return isinstance(value, list) and any(
            item.casefold() == self.folded_text
            if isinstance(item, str)
            else encode_value(item) == self.encoded
            for item in value
        )

    def select_positions(self, column: Column) -> Iterator[Positions]:
        """Yield the positions in `column` whose values pass. Each distinct value is tested once."""
        yield column.select_decoded(JSON_TAG, _AFTER_PREFIX, self.matches_value)
        yield column.select_hashed(self.matches_value)
