"""`imgindex duplicates`, `mark-distinct` and `trash-duplicates`."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

import imgindex
from imgindex.cli import csv_output, options, output
from imgindex.formatting.labels import format_count

app = typer.Typer()

IdenticalFlag = Annotated[bool, typer.Option("--identical", help="Only files with the same bytes.")]
EditsFlag = Annotated[bool, typer.Option("--edits", help="Also related files that are worth keeping.")]
KeepUnderOption = Annotated[
    list[str] | None, typer.Option(metavar="DIR", help="Files in this directory are never redundant.")
]
RedundantUnderOption = Annotated[
    list[str] | None, typer.Option(metavar="DIR", help="Only files in this directory may be redundant.")
]

STATUS_STYLES = {"keep": "green", "redundant": "red", "unverified": "yellow"}


@app.command("duplicates")
def list_duplicates(
    index: options.IndexOption = None,
    identical: IdenticalFlag = False,
    edits: EditsFlag = False,
    connected: Annotated[
        bool, typer.Option("--connected", help="Whole connected components, for splitting a data set.")
    ] = False,
    max_distance: options.MaxDistanceOption = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Read no file, so that none is verified as redundant.")
    ] = False,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    keep_under: KeepUnderOption = None,
    redundant_under: RedundantUnderOption = None,
    redundant_only: Annotated[
        bool, typer.Option("--redundant-only", help="Print only the redundant files.")
    ] = False,
    sheet: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Also draw a contact sheet.")] = None,
    workers: options.WorkersOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Group copies of one image, and report which are redundant. No file is changed."""
    if redundant_only and offline:
        raise imgindex.UsageError("--redundant-only needs the files to be read: leave out --offline")
    if redundant_only and connected:
        raise imgindex.UsageError(
            "--redundant-only cannot be combined with --connected, which keeps every file"
        )
    summary = _GroupSummary()
    with imgindex.open(index, workers=workers) as opened_index, ExitStack() as progress_stack:
        groups: Iterable[imgindex.Group] = opened_index.duplicates(
            identical=identical,
            edits=edits,
            connected=connected,
            max_distance=max_distance,
            offline=offline,
            **options.parse_filters(under, where, near),
            keep_under=keep_under,
            redundant_under=redundant_under,
            on_left_out=_print_excluded_file,
            progress=progress_stack.enter_context(output.show_progress()),
        )
        if sheet:
            groups = _draw_sheet(opened_index, groups, sheet)
        if output.is_terminal():  # the bar and the results would overwrite each other
            groups = list(groups)
            progress_stack.close()
        if csv:
            _print_groups_as_csv(summary.count_groups(groups), redundant_only)
        else:
            _print_groups(summary.count_groups(groups), redundant_only, json, null)
    output.print_message(summary.format_totals())


@app.command()
def mark_distinct(
    keys: Annotated[list[str], typer.Argument(metavar="KEY KEY...", help="Exact keys, or files' paths.")],
    index: options.IndexOption = None,
    undo: Annotated[bool, typer.Option("--undo", help="Delete the marks between these keys.")] = False,
    json: options.JsonFlag = False,
) -> None:
    """Store that these images are not duplicates of each other."""
    with imgindex.open(index, "r+") as opened_index:
        pair_count = opened_index.mark_distinct(
            [options.resolve_key(opened_index, key) for key in keys], undo=undo
        )
    output.print_json_lines([{"changed_pairs": pair_count}] if json else [])
    output.print_message(
        f"{format_count(pair_count, 'pair')} {'unmarked' if undo else 'newly marked distinct'}"
    )


@app.command()
def trash_duplicates(
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY...]", help="Default: every redundant file.")
    ] = None,
    index: options.IndexOption = None,
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="Move them here, each under its own path.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    dry_run: options.DryRunFlag = False,
    identical: IdenticalFlag = False,
    edits: EditsFlag = False,
    max_distance: options.MaxDistanceOption = None,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    keep_under: KeepUnderOption = None,
    redundant_under: RedundantUnderOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Move redundant files to the system's trash, and remove their keys."""
    if not (yes or dry_run or sys.stdin.isatty()):
        raise imgindex.UsageError("stdin is not a terminal, so there is no prompt: pass --yes or --dry-run")
    destination_name = to or "the trash"
    is_declined = False
    with imgindex.open(index, "r" if dry_run else "r+") as opened_index, ExitStack() as progress_stack:
        update_bar = progress_stack.enter_context(output.show_progress())

        def confirm_moves(files: list[imgindex.TrashedFile]) -> bool:
            """Prompt for the moves of `files` with the progress bar hidden, and return whether to proceed."""
            nonlocal update_bar, is_declined
            progress_stack.close()  # the bar would overwrite the prompt
            is_declined = not _prompt_for_moves(files, destination_name)
            update_bar = progress_stack.enter_context(output.show_progress())
            return not is_declined

        report = opened_index.trash_duplicates(
            [options.resolve_key(opened_index, key) for key in keys] if keys else None,
            to=to,
            dry_run=dry_run,
            confirm=None if yes else confirm_moves,
            identical=identical,
            edits=edits,
            max_distance=max_distance,
            **options.parse_filters(under, where, near),
            keep_under=keep_under,
            redundant_under=redundant_under,
            on_left_out=_print_excluded_file,
            progress=lambda state: update_bar(state) if update_bar else None,
        )
    _print_trash_report(report, json, null, csv)
    moved_files = _format_file_totals([file.bytes for file in report.moved])
    output.print_message(f"{moved_files} {'would be ' * dry_run}moved to {destination_name}")
    if is_declined or report.failed or any(skipped.named for skipped in report.skipped):
        raise typer.Exit(1)


class _GroupSummary:
    """Totals over groups that are printed as they are found."""

    def __init__(self) -> None:
        """Start with zero groups."""
        self._group_count = 0
        self._sizes_by_status: defaultdict[str, list[int]] = defaultdict(list)

    def count_groups(self, groups: Iterable[imgindex.Group]) -> Iterator[imgindex.Group]:
        """Yield `groups` unchanged, adding each to the totals."""
        for group in groups:
            self._group_count += 1
            for member in group.members:
                self._sizes_by_status[member.status].append(member.bytes)
            yield group

    def format_totals(self) -> str:
        """Return one line with the group count and the totals of redundant and unverified files."""
        redundant_files = _format_file_totals(self._sizes_by_status["redundant"])
        totals = f"{format_count(self._group_count, 'group')}; {redundant_files} redundant"
        if unverified_sizes := self._sizes_by_status["unverified"]:
            totals += f"; {_format_file_totals(unverified_sizes)} unverified"
        return totals


def _draw_sheet(index: imgindex.Index, groups: Iterable[imgindex.Group], path: Path) -> list[imgindex.Group]:
    """Save a contact sheet of `groups`, with thumbnails from `index`, to `path`. Return the groups."""
    from imgindex.plots import output_files, sheet

    output_files.check_output_path(path, sheet.SHEET_SUFFIXES)
    groups = list(groups)
    contact_sheet = sheet.ContactSheet(index, side=200, columns=6)
    for group in groups:
        contact_sheet.add_group(group)
    contact_sheet.save(path)
    if contact_sheet.is_truncated:
        output.print_message(f"{path} shows only the first {sheet.MAX_SHEET_ROWS} rows of groups")
    return groups


def _print_groups(groups: Iterable[imgindex.Group], redundant_only: bool, json: bool, null: bool) -> None:
    """Print `groups` as JSON Lines if `json`, as NUL-terminated keys if `null`, or else as a table.

    `redundant_only` omits the other members. Group numbers and ranks stay those of the full output.
    """
    for group_number, group in enumerate(groups, 1):
        members_by_rank = {
            rank: member
            for rank, member in enumerate(group.members, 1)
            if member.status == "redundant" or not redundant_only
        }
        if not members_by_rank:
            continue
        printed_group = imgindex.Group(list(members_by_rank.values()))
        if json:
            output.print_json_lines([printed_group.to_json()])
        elif null:
            output.print_null_separated(printed_group.keys if redundant_only else [*printed_group.keys, ""])
        elif output.is_terminal():
            _print_group_table(group_number, printed_group)
        else:
            lines = (
                (group_number, rank, m.key, m.relation, m.width, m.height, m.bytes, m.status, m.reason)
                for rank, m in members_by_rank.items()
            )
            output.print_table((), lines)


def _print_groups_as_csv(groups: Iterable[imgindex.Group], redundant_only: bool) -> None:
    """Print a CSV row for each member of `groups`, or for each redundant one if `redundant_only`."""
    records = (
        {"group": group_number, "rank": rank, **member.to_json()}
        for group_number, group in enumerate(groups, 1)
        for rank, member in enumerate(group.members, 1)
        if member.status == "redundant" or not redundant_only
    )
    csv_output.print_records(["group", "rank", *csv_output.get_columns(imgindex.Member)], records)


def _print_group_table(group_number: int, group: imgindex.Group) -> None:
    """Print `group` as a terminal table under the heading `group_number`.

    Each member takes two lines, since a path and a reason do not fit side by side in 80 columns.
    """
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(Column(width=len("unverified")), Column(overflow="fold"), padding=(0, 1))
    for member in group.members:
        details = f"{member.width}x{member.height}, {output.format_size(member.bytes)}: {member.reason}"
        table.add_row(
            Text(member.status, STATUS_STYLES[member.status]), Text(output.escape_value(member.key))
        )
        table.add_row("", Text(output.escape_value(details), "dim"))
    Console().print(Text(f"Group {group_number:,}", "bold"), table, "")


def _print_excluded_file(skipped: imgindex.Skipped) -> None:
    """Print the path and reason of `skipped`, a file excluded from the groups, to stderr."""
    output.print_message(f"left out {skipped.path}: {skipped.reason}")


def _prompt_for_moves(files: list[imgindex.TrashedFile], destination_name: str) -> bool:
    """List the moves of `files` to `destination_name`, and return whether the user confirms on stdin."""
    for file in files:
        output.print_message(f"move {file.key}")
        output.print_message(f"  keep {file.primary} ({file.reason})")
    output.print_message(
        f"Move {_format_file_totals([file.bytes for file in files])} to {destination_name}? [y/N]"
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print_trash_report(report: imgindex.TrashReport, json: bool, null: bool, csv: bool) -> None:
    """Print the moved files of `report` to stdout, and its pruned, skipped and failed keys to stderr.

    `json` selects JSON Lines, `null` NUL-terminated keys, and `csv` CSV.
    """
    if json:
        output.print_json_lines(file.to_json() for file in report.moved)
    elif csv:
        columns = csv_output.get_columns(imgindex.TrashedFile)
        csv_output.print_records(columns, (file.to_json() for file in report.moved))
    elif null:
        output.print_null_separated(file.key for file in report.moved)
    elif output.is_terminal():
        output.print_table(("key", "primary"), [(file.key, file.primary) for file in report.moved])
    else:
        output.print_table(
            (), ((f.key, f.primary, f.bytes, f.reason, f.destination or "") for f in report.moved)
        )
    for key in report.pruned:
        output.print_message(f"removed the key {key}, whose file an interrupted run had moved")
    for skipped in report.skipped:
        output.print_message(f"{'error: ' * skipped.named}did not move {skipped.path}: {skipped.reason}")
    for failed in report.failed:
        output.print_message(f"error: cannot move {failed.path}: {failed.reason}")


def _format_file_totals(sizes: list[int]) -> str:
    """Return the count and total of file `sizes` in bytes, such as "2 files (1.5 MB)"."""
    return f"{format_count(len(sizes), 'file')} ({output.format_size(sum(sizes))})"
