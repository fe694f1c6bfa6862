"""Reads a CSV manifest: a `path` column of files, and other columns of metadata."""

import csv
import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from imgindex.core.errors import UsageError
from imgindex.core.metadata import Metadata
from imgindex.core.paths import format_os_error, make_absolute

PATH_COLUMN, TEXT_SUFFIX = "path", ":text"
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 100  # rows searched for the header

# What spreadsheets and data frames write for a missing value. In a text column these are text.
_MISSING_VALUES = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "-", "\u2013", "\u2014"})
# Without leading zeros, and within a double's precision, so that an id keeps every digit.
_INTEGER = r"-?(0|[1-9][0-9]{0,14})"
_PARSERS: list[tuple[re.Pattern[str], Callable[[str], Any]]] = [
    (re.compile("true|false", re.IGNORECASE), lambda text: text.lower() == "true"),
    (re.compile(_INTEGER), int),
    # A larger exponent is how a spreadsheet truncates a long id.
    (re.compile(rf"{_INTEGER}(\.[0-9]+)?|-?[0-9](\.[0-9]+)?[eE](-[0-9]+|\+0[0-9])"), float),
    # Three digits after a comma may be thousands.
    (re.compile(rf"{_INTEGER}(,(?![0-9]{{3}}$)[0-9]+)?"), lambda text: float(text.replace(",", "."))),
]
# A column of these holds numbers or dates in a display format, which is ambiguous or has lost digits.
_CURRENCY = r"[$€£¥]"
_FORMATTED_NUMBER = re.compile(
    rf"[-(\u2212]?{_CURRENCY}?\s?-?(\d+|[1-9]\d{{0,2}}([,.'\u2019\s]\d{{3}})+)([.,]\d+)?([eE][-+]\d+)?"
    rf"\s?({_CURRENCY}|%)?[-)]?"
)
_LOCAL_DATE = re.compile(
    r"(\d\d?/\d\d?/(\d\d){1,2}|\d\d?[-.]\d\d?[-.]\d{4}|\d{4}/\d\d?/\d\d?"
    r"|\d\d?[- ](Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[- ]\d+)(,? \d\d?:.*)?"
)
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_POINT_GROUPED_INTEGER = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")

type _CellByLine = dict[int, str]


def read_manifest(manifest_path: str) -> dict[str, Metadata]:
    """Return the metadata of each absolute file path in the CSV file `manifest_path`.

    Raises `UsageError`, naming the line, for anything ambiguous. docs/files.md gives the rules.
    """
    try:
        with open(manifest_path, encoding="utf-8-sig", newline="") as file:
            cells_by_column = _read_columns(file.read())
        return _build_metadata(cells_by_column, os.path.dirname(manifest_path))
    except OSError as error:
        problem = format_os_error(error)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"line {line} is not UTF-8: save the file as 'CSV UTF-8'"
    except ValueError as error:
        problem = str(error)
    raise UsageError(f"cannot read the manifest {manifest_path}: {problem}")


def _read_columns(text: str) -> dict[str, _CellByLine]:
    """Return the non-empty cells of each column of the CSV `text`, by column name."""
    delimiter, header_line, header = _find_header(text)
    names = [PATH_COLUMN if name.lower() == PATH_COLUMN else name for name in header]
    fields = [name.removesuffix(TEXT_SUFFIX) for name in names if name]
    if repeated_field := next((field for field in fields if fields.count(field) > 1), None):
        raise UsageError(f"line {header_line} has two columns named {repeated_field!r}: rename one")
    cells_by_column: dict[str, _CellByLine] = {name: {} for name in names if name}
    reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            line, cells = reader.line_num, [cell.strip() for cell in row]
            if line <= header_line or cells == header:
                continue
            for index, cell in enumerate(cells):
                if cell and index < len(names) and names[index]:
                    cells_by_column[names[index]][line] = cell
                elif cell and not (index == 0 and cell.isdecimal()):  # pandas and R number the rows there
                    raise UsageError(
                        f"line {line} has {cell[:40]!r} in column {index + 1}, which has no name: "
                        f"name the column, or quote the values that contain {delimiter!r}"
                    )
    except csv.Error as error:
        raise UsageError(f"line {reader.line_num} is not valid CSV ({error}): check its quotes") from None
    if delimiter == ";":  # the delimiter of locales in which a point separates thousands
        for name, cell_by_line in cells_by_column.items():
            _check_point_grouping(name, cell_by_line)
    return cells_by_column


def _check_point_grouping(name: str, cell_by_line: _CellByLine) -> None:
    """Raise `UsageError` if every point in `cell_by_line`, of the column `name`, may separate thousands."""
    cells_with_point = [(line, cell) for line, cell in cell_by_line.items() if "." in cell]
    if name.endswith(TEXT_SUFFIX) or not cells_with_point:
        return
    if all(_POINT_GROUPED_INTEGER.fullmatch(cell) for _, cell in cells_with_point):
        line, cell = cells_with_point[0]
        raise UsageError(
            f"line {line} has the ambiguous value {cell!r} in column {name!r}: write {cell.replace('.', '')} "
            f"or {cell}0, or name the column {name + TEXT_SUFFIX!r} to store it as text"
        )


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter of the CSV `text`, and the line number and cells of its header."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # with the wrong delimiter, a quote can start an oversized field
            for _, row in zip(range(MAX_TITLE_ROWS), reader, strict=False):
                cells = [cell.strip() for cell in row]
                if PATH_COLUMN in map(str.lower, cells):
                    return delimiter, reader.line_num, cells
    if "\0" in text:
        raise UsageError("it contains NUL characters, as UTF-16 does: save the file as 'CSV UTF-8'")
    first_line = text.lstrip().partition("\n")[0].strip()
    raise UsageError(f"no column is named {PATH_COLUMN!r}, and the first line is {first_line[:80]!r}")


def _build_metadata(cells_by_column: dict[str, _CellByLine], directory: str) -> dict[str, Metadata]:
    """Return the metadata of each file in `cells_by_column`, the columns of a manifest in `directory`."""
    path_by_line = cells_by_column.pop(PATH_COLUMN)
    metadata_by_line: dict[int, Metadata] = {line: {} for line in path_by_line}
    for name, cell_by_line in cells_by_column.items():
        if line := min(cell_by_line.keys() - path_by_line.keys(), default=None):
            raise UsageError(f"line {line} has values but no path: fill it in, or delete the line")
        for line, value in _parse_column(name, cell_by_line).items():
            metadata_by_line[line][name.removesuffix(TEXT_SUFFIX)] = value
    if not any(os.path.exists(_resolve_path(directory, path)) for path in path_by_line.values()) and any(
        os.path.exists(_resolve_path("", path)) for path in path_by_line.values()
    ):
        directory = ""
    metadata_by_path: dict[str, Metadata] = {}
    for line, cell in path_by_line.items():
        path, metadata = _resolve_path(directory, cell), metadata_by_line[line]
        if os.path.isdir(path):
            raise UsageError(f"line {line} names the directory {path}: list each file")
        if metadata_by_path.setdefault(path, metadata) != metadata:
            raise UsageError(f"line {line} repeats {cell!r} with other values: keep one line for each file")
    return metadata_by_path


def _resolve_path(directory: str, cell: str) -> str:
    """Return the absolute path that `cell` names relative to `directory`, accepting Windows separators."""
    path = os.path.join(directory, cell)
    if "\\" in cell and not os.path.lexists(path):
        path = os.path.join(directory, cell.replace("\\", "/"))
    return make_absolute(path)


def _parse_column(name: str, cell_by_line: _CellByLine) -> dict[int, Any]:
    """Return the values in `cell_by_line`, of the column `name`: all booleans, all numbers or all text."""
    present_by_line = {
        line: cell for line, cell in cell_by_line.items() if cell.lower() not in _MISSING_VALUES
    }
    cells = present_by_line.values()
    if name.endswith(TEXT_SUFFIX) or not cells:
        return cell_by_line
    for pattern, parse_cell in _PARSERS:
        if all(map(pattern.fullmatch, cells)):
            return {line: parse_cell(cell) for line, cell in present_by_line.items()}
    # One cell such as #DIV/0! must not turn a column of prices into text. Integers beside text may be ids.
    plain_numbers = [*filter(_PLAIN_NUMBER.fullmatch, cells)]
    is_numeric = all(map(_FORMATTED_NUMBER.fullmatch, cells)) or (
        2 * len(plain_numbers) > len(cells) and "." in "".join(plain_numbers)
    )
    for line, cell in present_by_line.items():
        if is_numeric and not _PLAIN_NUMBER.fullmatch(cell):
            expected_format = "plain numbers, such as 1234.5"
        elif _LOCAL_DATE.fullmatch(cell):
            expected_format = "YYYY-MM-DD"
        else:
            continue
        raise UsageError(
            f"line {line} has the ambiguous value {cell[:40]!r} in column {name!r}: format the column as "
            f"{expected_format}, or name it {name + TEXT_SUFFIX!r} to store it as text"
        )
    return cell_by_line
