"""Checks the arguments of public calls against their type annotations.

Ranges are checked where the values are used. Annotations are evaluated at the first call that needs them.
"""

import functools
import numbers
import os
import reprlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal, TypeAliasType, Union, cast, get_args, get_origin

import numpy as np

from imgindex.core.errors import UsageError

# Their items are checked one at a time, so that `on_error="report"` can skip the invalid ones.
_BATCH_PARAMETERS = frozenset({"items", "images"})
# Their values may be path objects, but an invalid path there is an unknown key or an unreadable image.
_NON_PATH_PARAMETERS = frozenset({"key", "keys", "image"})
_HINT_BY_PARAMETER = {"paths": ": use add_images for images in memory"}
_TYPE_NAMES = {
    type(None): "None",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    IO: "a binary file",
    Callable: "a callable",
    Mapping: "a mapping with string keys",
}


def validate_arguments[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` to raise `UsageError` for an argument that does not match its annotation."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    check_argument = functools.partial(_check_argument, function)

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        """Call `function` with `args` and `kwargs`, once they are checked."""
        args = (*map(check_argument, names, args, strict=False), *args[len(names) :])
        return function(*args, **{name: check_argument(name, kwargs[name]) for name in kwargs})

    return cast(Function, call_function)


def check_arguments(function: Callable[..., Any], value_by_name: Mapping[str, Any]) -> None:
    """Raise `UsageError` if a value in `value_by_name` does not match its annotation in `function`."""
    for name, value in value_by_name.items():
        _check_argument(function, name, value)


def format_value(value: object) -> str:
    """Return a short `repr` of `value` for an error message, even if it is a huge integer."""
    return reprlib.Repr(maxstring=80, maxother=80).repr(value)


def _check_argument(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Return `value`, the argument `name` of `function`, or raise `UsageError`.

    An iterator is returned wrapped, so that each item is checked when it is read.
    """
    if name == "self" or (name == "key" and type(value) is str):  # a fast path for loops over `get`
        return value
    annotation = function.__annotations__.get(name, Any)
    if isinstance(value, Iterator) and name not in _BATCH_PARAMETERS and not hasattr(value, "read"):
        _check_value(name, [], annotation, value)
        return (_check_value(name, [item], annotation, item)[0] for item in value)
    return _check_value(name, value, annotation, value)


def _check_value(name: str, value: Any, annotation: Any, reported_value: object) -> Any:
    """Return `value` if it matches `annotation`, or raise an error that shows `name` and `reported_value`."""
    if not _matches_type(value, annotation, check_items=name not in _BATCH_PARAMETERS):
        raise UsageError(
            f"{name} must be {_format_type(annotation)}, got {format_value(reported_value)}"
            + _HINT_BY_PARAMETER.get(name, "")
        )
    if name not in _NON_PATH_PARAMETERS | _BATCH_PARAMETERS:
        for path in value if isinstance(value, list | tuple | set) else [value]:
            is_invalid = isinstance(path, str | os.PathLike) and not _is_valid_path(path)
            if is_invalid and os.PathLike[str] in _iterate_alternatives(annotation):
                raise UsageError(f"{name}: {format_value(path)} is not a path")
    return value


def _is_valid_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is not empty, has no NUL and can be encoded for the file system."""
    try:
        return bool(encoded := os.fsencode(path)) and b"\0" not in encoded
    except UnicodeEncodeError:
        return False


def _iterate_alternatives(annotation: Any) -> Iterator[Any]:
    """Lazily yield the members of the union `annotation`, or else itself, with aliases resolved."""
    if isinstance(annotation, TypeAliasType):
        yield from _iterate_alternatives(annotation.__value__)
    elif get_origin(annotation) is Union:
        for member in get_args(annotation):
            yield from _iterate_alternatives(member)
    else:
        yield annotation


def _matches_type(value: Any, annotation: Any, check_items: bool = True) -> bool:
    """Return whether `value` matches `annotation`, including a collection's items if `check_items`."""
    if value is None and type(None) in get_args(annotation):  # avoids importing the types of lazy aliases
        return True
    return any(_matches_member(value, member, check_items) for member in _iterate_alternatives(annotation))


def _matches_member(value: Any, annotation: Any, check_items: bool) -> bool:
    """Return whether `value` matches `annotation`, not a union. `check_items` is as in `_matches_type`."""
    origin, parameters = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return isinstance(value, str) and value in parameters
    if origin is bool:
        return isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)
    if origin in (int, float):
        if isinstance(value, int):
            return not isinstance(value, bool) and abs(value) <= sys.float_info.max
        return isinstance(value, numbers.Integral if origin is int else numbers.Real)
    if origin is str:  # a file's key may be given as a path object
        return isinstance(value, str | os.PathLike)
    if origin is IO:
        return hasattr(value, "read")
    if origin is tuple:
        if not isinstance(value, tuple | list | np.ndarray):
            return False
        return ... in parameters or (
            len(value) == len(parameters) and all(map(_matches_type, value, parameters, strict=True))
        )
    if origin in (Iterable, Sequence, Collection, list):
        if isinstance(value, str | os.PathLike):  # one key or path may stand for a list of one
            return _matches_type(value, parameters[0])
        if isinstance(value, bytes) or not np.iterable(value):
            return False
        return not (check_items and isinstance(value, Collection)) or all(
            _matches_type(item, parameters[0]) for item in value
        )
    if origin is Mapping and parameters[0] is str:
        return isinstance(value, Mapping) and all(isinstance(name, str | os.PathLike) for name in value)
    if getattr(origin, "__name__", "") == "Executor":  # not all libraries' executors inherit from it
        return hasattr(value, "submit")
    return origin is Any or not isinstance(origin, type) or isinstance(value, origin)


def _format_type(annotation: Any) -> str:
    """Return `annotation` in words, such as "an integer or None"."""
    names = []
    for member in _iterate_alternatives(annotation):
        origin, parameters = get_origin(member) or member, get_args(member)
        if origin is Literal:
            names.append(f"one of {', '.join(parameters)}")
        elif origin in (Iterable, Sequence, Collection, list):
            names.append(f"an iterable (each item {_format_type(parameters[0])})")
        elif origin is tuple:
            names.append(f"a tuple of {len(parameters)} values" if ... not in parameters else "a tuple")
        else:
            names.append(_TYPE_NAMES.get(origin) or getattr(origin, "__name__", str(origin)))
    return " or ".join(dict.fromkeys(names))
