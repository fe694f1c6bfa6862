"""Parsing the arguments `under`, `where` and `near` into conditions."""

import json
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from imgindex.core.errors import UsageError
from imgindex.core.metadata import MAX_METADATA_DEPTH, normalize_json
from imgindex.core.paths import get_separator, make_absolute
from imgindex.storage.fields.columns import is_number
from imgindex.storage.fields.names import FILE_FIELD_NAMES, FILE_METADATA, METADATA, Field
from imgindex.storage.filters import predicates
from imgindex.storage.filters.conditions import (
    Condition,
    FieldCondition,
    Junction,
    NearCondition,
    UnderCondition,
)
from imgindex.storage.filters.dates import parse_period

PathLike = str | os.PathLike[str]
Under = PathLike | Iterable[PathLike] | None
Where = Mapping[str, Any] | Iterable[tuple[str, Any]] | None
Near = tuple[float, float, float] | None

_FILE_PREFIX = "file."
_CAPTURE_TIME_FIELD = Field(FILE_METADATA, "capture_time")
_SYMBOL_BY_OPERATOR = {
    **{"$eq": "=", "$ne": "!=", "$lt": "<", "$lte": "<=", "$gt": ">", "$gte": ">=", "$contains": "~"},
    **{"$in": " in ", "$nin": " not in ", "$exists": " exists: "},
}


def list_directories(under: PathLike | Iterable[PathLike]) -> list[str]:
    """Return `under`, a directory or several, as a list of text. Raises `UsageError` if it is neither."""
    try:
        directories = list(map(os.fsdecode, [under] if isinstance(under, str | os.PathLike) else under))
    except TypeError:
        raise UsageError(f"under must be a directory or several, got {under!r:.80}") from None
    if not directories:
        raise UsageError("'under' names no directory: give one, or leave it out")
    return directories


def parse_under(directories: list[str]) -> UnderCondition:
    """Return the condition that a key is in any of `directories`.

    Each counts both as an absolute path, for files' keys, and as written, for applications' keys and for
    files that were added on another operating system.
    """
    prefix_by_key = {}
    for directory in directories:
        path = make_absolute(directory)
        separator = get_separator(directory)
        prefix_by_key[directory.rstrip(separator) or separator] = directory.rstrip(separator) + separator
        prefix_by_key[path] = path.rstrip(os.sep) + os.sep
    prefixes = predicates.StartsWith(tuple(prefix_by_key.values()))
    return UnderCondition(tuple(prefix_by_key), prefixes, "under " + " or ".join(directories))


def parse_near(near: Any) -> NearCondition:
    """Return the condition for `near`, which is (latitude, longitude, radius_km), or raise `UsageError`."""
    values = list(near) if isinstance(near, Iterable) and not isinstance(near, bytes) else []
    if len(values) == 3 and all(isinstance(value, numbers.Real) for value in values):
        latitude, longitude, radius_km = values
        if abs(latitude) <= 90 and abs(longitude) <= 180 and 0 <= radius_km <= 1e9:
            return NearCondition(*map(float, values))
    raise UsageError(
        "near must be a latitude from -90 to 90, a longitude from -180 to 180 and a radius in km of at least "
        f"0, got {near!r:.80}"
    )


def parse_where(where: Any, depth: int = 0) -> Iterator[Condition]:
    """Yield the conditions of `where`, a mapping or (name, value) pairs, inside `depth` levels of "$or"."""
    is_collection = isinstance(where, Iterable) and not isinstance(where, str | bytes)
    pairs = list(where.items() if isinstance(where, Mapping) else where) if is_collection else [None]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise UsageError(f"'where' must be a mapping, or (name, value) pairs, not {where!r:.80}")
        name, value = pair
        if name == "$or":
            yield _parse_alternatives(value, depth)
        elif isinstance(value, Mapping) and any(str(operator).startswith("$") for operator in value):
            yield from (_parse_operator(name, operator, operand) for operator, operand in value.items())
        else:
            yield _parse_operator(name, "$eq", value)


def _parse_alternatives(alternatives: Any, depth: int) -> Junction:
    """Return the condition that any of `alternatives` holds, which are inside `depth` levels of "$or"."""
    if depth >= MAX_METADATA_DEPTH:
        raise UsageError(f"$or is nested over the limit of {MAX_METADATA_DEPTH} levels")
    if isinstance(alternatives, list | tuple) and alternatives:
        parts = tuple(Junction(tuple(parse_where(part, depth + 1))) for part in alternatives)
        if all(part.conditions for part in parts):  # an empty one would make `remove` match everything
            return Junction(parts, is_any=True)
    raise UsageError(f"$or must be a non-empty list of non-empty filters, got {alternatives!r:.80}")


def _parse_field(name: str) -> Field:
    """Return the field that `name` refers to, or raise `UsageError` if it is reserved or unknown."""
    if name.startswith("$"):
        raise UsageError(f"where has the unknown operator {name!r:.80}: only $or can replace a field's name")
    if not name.startswith(_FILE_PREFIX):
        return Field(METADATA, name)
    if name.removeprefix(_FILE_PREFIX) not in FILE_FIELD_NAMES:
        known_names = ", ".join(_FILE_PREFIX + known_name for known_name in FILE_FIELD_NAMES)
        raise UsageError(f"where has the unknown field {name!r:.80}: use one of {known_names}")
    return Field(FILE_METADATA, name.removeprefix(_FILE_PREFIX))


def _parse_operator(name: str, operator: Any, operand: Any) -> FieldCondition:
    """Return the condition that the field `name` satisfies `operator` with `operand`."""
    field = _parse_field(name)
    if operator not in _SYMBOL_BY_OPERATOR:
        raise UsageError(
            f"where has the unknown operator {operator!r:.80} on {name!r:.80}: use one of "
            f"{', '.join(_SYMBOL_BY_OPERATOR)}, or $eq to compare with a mapping"
        )

    def require_operand(is_valid: bool, expected_type: str) -> None:
        """Raise `UsageError` naming `expected_type` unless the operand `is_valid`."""
        if not is_valid:
            raise UsageError(f"{operator} on {name!r:.80} takes {expected_type}, got {operand!r:.80}")

    is_date = field == _CAPTURE_TIME_FIELD and operator not in ("$contains", "$exists")
    parse_value = parse_period if is_date else normalize_json
    if operator in ("$in", "$nin"):
        require_operand(
            isinstance(operand, Iterable) and not isinstance(operand, str | bytes | Mapping), "a list"
        )
        operand = values = list(map(parse_value, operand))
    else:
        operand = parse_value(operand)
        values = [operand]
    predicate: predicates.Predicate
    if operator == "$exists":
        require_operand(isinstance(operand, bool), "true or false")
        predicate = predicates.Exists()
    elif operator == "$contains":
        require_operand(operand != "", "a non-empty value")  # an unset shell variable must not match all text
        predicate = predicates.Contains.from_value(operand)
    elif operator in predicates.COMPARE_BY_OPERATOR:
        require_operand(isinstance(operand, str) or is_number(operand), "a number or text")
        is_period_end = is_date and operator in ("$lte", "$gt")  # "~" sorts after every character of a date
        predicate = predicates.Comparison(operator, operand + "~" if is_period_end else operand)
    else:
        predicate = predicates.StartsWith(tuple(values)) if is_date else predicates.OneOf.from_values(values)
    is_negated = operator in ("$ne", "$nin") or (operator == "$exists" and not operand)
    return FieldCondition(
        field, predicate, is_negated, name + _SYMBOL_BY_OPERATOR[operator] + format_value(operand)
    )


def format_value(value: Any) -> str:
    """Return `value` as JSON for a message, truncated to 80 characters."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."
