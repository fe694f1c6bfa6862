"""Options that several commands share."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import imgindex

IndexOption = Annotated[
    Path | None,
    typer.Option(
        "--index", "-i", metavar="DIR", help="The index. Default: $IMGINDEX_INDEX, or your data directory."
    ),
]
# Eager, so that `--csv` can check for a conflict wherever they are on the command line.
JsonFlag = Annotated[bool, typer.Option("--json", is_eager=True, help="Print JSON Lines.")]
NullFlag = Annotated[
    bool, typer.Option("--null", "-0", is_eager=True, help="Print only keys, each terminated by a NUL.")
]
UnderOption = Annotated[
    list[str] | None, typer.Option(metavar="DIR", help="Only keys under this directory, or any of several.")
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CONDITION",
        help="Only images with NAME=VALUE, or !=, <, <=, >, >=, ~ (contains); or a JSON object. "
        "NAME is a metadata field, or file.FIELD.",
    ),
]
NearOption = Annotated[
    str | None, typer.Option(metavar="LAT,LON,KM", help="Only images captured within this distance.")
]
OffsetOption = Annotated[int, typer.Option(min=0, metavar="N", help="Skip the first N results.")]
FromFileOption = Annotated[
    str | None,
    typer.Option(
        metavar="LIST", help="Also the paths in this file, one per line or NUL-separated; - for stdin."
    ),
]
WorkersOption = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Worker processes. Default: one per core; 0 for none.")
]
DendrogramOption = Annotated[
    Literal["visual", "semantic"], typer.Option(help="Cluster by color and texture, or by vector.")
]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Print what would change, and change nothing.")]
MaxDistanceOption = Annotated[float | None, typer.Option(min=0, help="Exclude results beyond this distance.")]

_OPERATOR_BY_SYMBOL = {
    "!=": "$ne",
    "<=": "$lte",
    ">=": "$gte",
    "=": "$eq",
    "<": "$lt",
    ">": "$gt",
    "~": "$contains",
}
_CONDITION_PATTERN = rf"(?s)(.*?)({'|'.join(_OPERATOR_BY_SYMBOL)})(.*)"
_UNKNOWN_OPERATOR_PATTERN = r"!~|!==|==|=[<>]-?\d|=~(?!/)|[<>][<>]|[<>]=[<>=]|~[=~]"  # at the first operator
_TEXT_FIELDS = {"file.camera", "file.lens", "file.caption", "file.format"}


def parse_filters(under: list[str] | None, where: list[str] | None, near: str | None) -> dict[str, Any]:
    """Return the library's keyword arguments for the options `under`, `where` and `near`."""
    try:
        circle = None if near is None else tuple(map(float, near.split(",")))
    except ValueError:
        raise imgindex.UsageError(f"--near takes LAT,LON,KM, such as 48.86,2.35,10, got {near!r}") from None
    conditions = [pair for text in where or () for pair in _parse_condition(text)]
    return {"under": under, "where": conditions, "near": circle}


def _parse_condition(text: str) -> list[tuple[str, Any]]:
    """Return the (name, condition) pairs of `text`, a value of --where."""
    if text.lstrip().startswith("{"):
        try:  # a repeated name would otherwise lose all its conditions but the last
            return list(json.loads(text, object_pairs_hook=_make_unique_mapping).items())
        except (ValueError, RecursionError) as error:
            raise imgindex.UsageError(f"--where {text!r:.80} is not a valid JSON object: {error}") from None
    match = re.fullmatch(_CONDITION_PATTERN, text)
    if not match or not match[1]:
        raise imgindex.UsageError(
            f"--where takes NAME=VALUE, another of the operators {' '.join(_OPERATOR_BY_SYMBOL)}, "
            f"or a JSON object, got {text!r:.80}"
        )
    name, symbol, value_text = match.groups()
    if re.match(_UNKNOWN_OPERATOR_PATTERN, text[len(name.removesuffix("!")) :]):
        raise imgindex.UsageError(
            f"--where {text!r:.80} has an unknown operator: use one of {' '.join(_OPERATOR_BY_SYMBOL)}, "
            "and put a value that starts with such a character in double quotes"
        )
    if symbol != "=":  # which has always kept spaces
        name, value_text = name.rstrip(), value_text.lstrip()
    value = _parse_value(value_text)
    is_reformatted = symbol == "~" and not isinstance(value, list | dict) and json.dumps(value) != value_text
    if not isinstance(value, str) and (name in _TEXT_FIELDS or is_reformatted):
        value = value_text
    return [(name, {_OPERATOR_BY_SYMBOL[symbol]: value})]


def _make_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the JSON object with `pairs`, or raise `ValueError` if a name is repeated."""
    if len(dict(pairs)) < len(pairs):
        raise ValueError("it repeats a name")
    return dict(pairs)


def _parse_value(text: str) -> Any:
    """Return `text` parsed as JSON or, if it is not valid JSON, unchanged."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # "NaN" and "12e345" are strings, not numbers
    except ValueError, RecursionError:
        return text
    return value


def parse_metadata_pairs(pairs: list[str] | None) -> list[tuple[str, Any]]:
    """Parse KEY=VALUE `pairs` into (name, value) tuples. A value that is not valid JSON stays a string."""
    parsed = []
    for pair in pairs or ():
        name, separator, text = pair.partition("=")
        if not name or not separator:
            raise imgindex.UsageError(f"expected KEY=VALUE, not {pair!r}")
        parsed.append((name, _parse_value(text)))
    return parsed


def collect_paths(argument_paths: list[str] | None, from_file: str | None) -> list[str]:
    """Return `argument_paths`, then the paths listed in the file `from_file` ("-" for stdin), if any."""
    if from_file is None:
        return argument_paths or []
    data = sys.stdin.buffer.read() if from_file == "-" else Path(from_file).read_bytes()
    return [*(argument_paths or []), *imgindex.parse_path_list(data)]


def resolve_key(index: imgindex.Index, key: str) -> str:
    """Return `key`, or its absolute path if `index` contains only that form."""
    if key and key not in index and (file_key := imgindex.get_file_key(key)) in index:
        return file_key
    return key
