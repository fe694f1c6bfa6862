"""The `--csv` option: rows in a form that pandas and Excel read without import settings."""

import csv
import dataclasses
import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

import imgindex
from imgindex.formatting.escaping import escape_unprintable

# Text that a spreadsheet would evaluate. Apostrophes are included so that the escaping can be reversed.
_FORMULA_PATTERN = re.compile(r"'*\s*(?:[=+@]|-.)", re.DOTALL)


def _check_single_format(context: typer.Context, is_requested: bool) -> bool:
    """Return `is_requested`, or raise `UsageError` if `context` has another output format as well."""
    if is_requested and (context.params.get("json") or context.params.get("null")):
        raise imgindex.UsageError("--csv cannot be combined with --json or -0")
    return is_requested


CsvFlag = Annotated[
    bool, typer.Option("--csv", callback=_check_single_format, help="Print CSV with a header.")
]


def get_columns(result_type: Any) -> list[str]:
    """Return the field names of the dataclass `result_type`, which are also the keys of its `to_json`."""
    return [field.name for field in dataclasses.fields(result_type)]


def print_records(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> None:
    """Print the header `columns`, then those fields of each of `records`."""
    print_rows(columns, ([record[column] for column in columns] for record in records))


def print_rows(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print the header `columns`, then `rows`, as UTF-8 with the byte order mark that Excel needs."""
    rows = iter(rows)
    first_row = next(rows, None)  # a command that fails at once prints no header
    _write_row(columns, "utf-8-sig", csv.QUOTE_MINIMAL)
    if first_row is not None:
        _write_row(first_row)
    for row in rows:
        _write_row(row)


def _write_row(row: Iterable[object], encoding: str = "utf-8", quoting: Any = csv.QUOTE_STRINGS) -> None:
    """Write `row` to stdout as one CSV record in `encoding`, with the `csv` module's `quoting`."""
    line = io.StringIO()
    csv.writer(line, quoting=quoting).writerow(map(_format_cell, row))
    sys.stdout.buffer.write(line.getvalue().encode(encoding))


def _format_cell(value: object) -> object:
    """Return `value` as a cell: a list or mapping as JSON, and text escaped so that it is not evaluated."""
    if isinstance(value, dict | list):
        text = json.dumps(value, ensure_ascii=False)
        return text if escape_unprintable(text) == text else json.dumps(value)
    if not isinstance(value, str):
        return value
    text = re.sub(r"[^\t\n]+", lambda match: escape_unprintable(match[0]), value)
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text
