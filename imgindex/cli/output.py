"""Print results to stdout and messages to stderr, escaping user-supplied text in every format."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from imgindex import Progress
from imgindex.cli import csv_output
from imgindex.formatting.escaping import encode_text, escape_field, escape_unprintable

MAX_TABLE_ROWS = 500  # the layout of a longer table delays output noticeably
REDRAW_INTERVAL_SECONDS = 0.1


def escape_value(value: object) -> str:
    """Return `value` as text that is safe in a terminal or a tab-separated field."""
    return escape_field(value) if isinstance(value, str) else str(value)


def print_message(message: str) -> None:
    """Print `message` to stderr, with unprintable characters escaped."""
    print(escape_unprintable(message), file=sys.stderr)


def is_terminal() -> bool:
    """Return whether stdout is a terminal."""
    return sys.stdout.isatty()


def print_json_lines(records: Iterable[dict[str, Any]]) -> None:
    """Print each of `records` as one line of JSON."""
    for record in records:
        print(json.dumps(record))


def print_null_separated(keys: Iterable[str]) -> None:
    """Write `keys` to stdout, each terminated by a NUL: escaped on a terminal, else as raw bytes."""
    for key in keys:
        sys.stdout.buffer.write(encode_text(escape_value(key) if is_terminal() else key) + b"\0")


def print_names(column: str, names: Iterable[str], json: bool, null: bool, csv: bool) -> None:
    """Print `names` as the field `column`: JSON Lines if `json`, NUL-terminated if `null`, CSV if `csv`.

    The default is one per line.
    """
    if json:
        print_json_lines({column: name} for name in names)
    elif null:
        print_null_separated(names)
    else:
        (csv_output.print_rows if csv else print_table)((column,), ((name,) for name in names))


def print_table(columns: Sequence[str], lines: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print `lines` as a table with the headers `columns` and an optional `title`.

    If stdout is not a terminal, or there are over `MAX_TABLE_ROWS` lines, print only tab-separated values.
    """
    lines = iter(lines)
    first_lines = list(itertools.islice(lines, MAX_TABLE_ROWS + 1)) if is_terminal() else []
    if 0 < len(first_lines) <= MAX_TABLE_ROWS:
        _print_rich_table(columns, first_lines, title)
        return
    for line in itertools.chain(first_lines, lines):
        sys.stdout.buffer.write("\t".join(map(escape_value, line)).encode() + b"\n")


def _print_rich_table(columns: Sequence[str], lines: list[Sequence[object]], title: str | None) -> None:
    """Print non-empty `lines` as an aligned table with the headers `columns`, below `title` if given."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    if title:
        console.print(Text(escape_value(title), "bold"), soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, first_value in zip(columns, lines[0], strict=True):
        table.add_column(
            Text(column), justify="left" if isinstance(first_value, str) else "right", overflow="fold"
        )
    for line in lines:
        table.add_row(
            *(Text(f"{value:.3f}" if isinstance(value, float) else escape_value(value)) for value in line)
        )
    console.print(table, "")


def format_size(size_bytes: float) -> str:
    """Return `size_bytes` in decimal units, such as "1.5 MB"."""
    from rich.filesize import decimal

    return decimal(int(size_bytes))


@contextmanager
def show_progress() -> Iterator[Callable[[Progress], None] | None]:
    """Yield a callback that draws a progress bar on stderr, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task_by_stage: dict[str, Any] = {}
        last_redraw_time = 0.0

        def update_bar(state: Progress) -> None:
            """Show `state`, replacing the bar when the stage changes and throttling other updates."""
            nonlocal last_redraw_time
            if state.stage not in task_by_stage:
                for task in task_by_stage.values():
                    bar.remove_task(task)
                task_by_stage.clear()
                task_by_stage[state.stage] = bar.add_task(state.stage, total=state.total)
            if time.monotonic() > last_redraw_time + REDRAW_INTERVAL_SECONDS:
                last_redraw_time = time.monotonic()
                bar.update(task_by_stage[state.stage], completed=state.done, total=state.total)

        yield update_bar
