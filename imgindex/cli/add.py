"""`imgindex add` and `backfill`."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import imgindex
from imgindex.cli import csv_output, options, output

app = typer.Typer()

COUNT_NAMES = ("added", "unchanged", "updated", "moved", "skipped", "pruned", "ignored")

SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Extract features on this Dask cluster.")
]


@app.command()
def add(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH...", help="Files and directories. Default: rescan the earlier directories."
        ),
    ] = None,
    index: options.IndexOption = None,
    from_file: options.FromFileOption = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Skip matching names or paths.")
    ] = None,
    meta: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Metadata for each image.")
    ] = None,
    label_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="Store each file's directory name in this field.")
    ] = None,
    manifest: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.csv", help="Also the files in its path column; other columns are metadata."
        ),
    ] = None,
    workers: options.WorkersOption = None,
    scheduler: SchedulerOption = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 1 if any file is skipped.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Then remove missing files under these paths.")
    ] = False,
    color_space: Annotated[
        str | None, typer.Option(help="For a new index: lab (default), rgb or hsv.")
    ] = None,
    size: Annotated[int | None, typer.Option(help="For a new index: the pyramid's finest side (32).")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="For a new index: the cluster tolerance (4).")
    ] = None,
    leaf_size: Annotated[
        int | None, typer.Option(help="For a new index: maximum images per leaf (192).")
    ] = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
) -> None:
    """Add images, creating the index if it does not exist."""
    input_paths = options.collect_paths(paths, from_file) if paths or from_file is not None else None
    metadata = dict(options.parse_metadata_pairs(meta))
    is_rescan = input_paths is None and manifest is None
    if is_rescan and not os.path.exists(index or imgindex.default_path()):
        raise imgindex.UsageError("name the files or directories to add, or use --from-file or --manifest")
    settings: dict[str, Any] = {
        "color_space": color_space,
        "size": size,
        "tolerance": tolerance,
        "leaf_size": leaf_size,
    }
    mode: Literal["a", "r+"] = "r+" if is_rescan else "a"
    with (
        open_with_executor(index, mode, workers, scheduler, **settings) as (opened_index, executor),
    ):
        if opened_index.created:
            output.print_message(f"Created an index at {opened_index.path}")
        try:
            with output.show_progress() as progress:
                report = opened_index.add(
                    input_paths,
                    exclude=exclude or (),
                    metadata=metadata,
                    label_field=label_field,
                    manifest=manifest,
                    prune=prune,
                    executor=executor,
                    progress=progress,
                )
        except imgindex.RefusedError as error:
            if error.report:
                _print_add_report(error.report, opened_index, json, csv)
            raise
    _print_add_report(report, opened_index, json, csv)
    if any(strict or skipped.named for skipped in report.skipped):
        raise typer.Exit(1)


@app.command()
def backfill(
    index: options.IndexOption = None,
    under: options.UnderOption = None,
    workers: options.WorkersOption = None,
    scheduler: SchedulerOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
) -> None:
    """Read the indexed files that have pending values, such as file metadata after an upgrade."""
    with (
        open_with_executor(index, "r+", workers, scheduler) as (opened_index, executor),
        output.show_progress() as progress,
    ):
        report = opened_index.backfill(under=under, executor=executor, progress=progress)
    for skipped in report.skipped:
        output.print_message(f"skipped {skipped.path}: {skipped.reason}")
    counts = [("updated", report.updated), ("offline", report.offline), ("skipped", len(report.skipped))]
    counts += [(f"pending_{name}", count) for name, count in report.pending.items()]
    if json:
        output.print_json_lines([report.to_json()])
    else:
        (csv_output.print_rows if csv else output.print_table)(("name", "count"), counts)


@contextmanager
def open_with_executor(
    path: Path | None, mode: Literal["a", "r+"], workers: int | None, scheduler: str | None, **settings: Any
) -> Iterator[tuple[imgindex.Index, Any]]:
    """Yield the index at `path`, opened with `mode` and `settings`, and the Dask executor of `scheduler`.

    Without a `scheduler`, the executor is None. With one, `workers` defaults to the cluster's thread count.
    """
    with (
        _connect_dask(scheduler) as (executor, thread_count),
        imgindex.open(path, mode, workers=thread_count if workers is None else workers, **settings) as index,
    ):
        yield index, executor


@contextmanager
def _connect_dask(address: str | None) -> Iterator[tuple[Any, int | None]]:
    """Yield an executor for the Dask scheduler at `address`, and the cluster's thread count.

    Both are None if `address` is None. The count is None if no worker has joined yet.
    """
    if address is None:
        yield None, None
        return
    try:
        from distributed import Client
    except ImportError:
        raise imgindex.MissingExtraError("--scheduler", "dask") from None
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise imgindex.Error(
            f"cannot reach a Dask scheduler at {address} ({error}): check the address"
        ) from error
    with client:
        thread_count = sum(client.nthreads().values())
        if not thread_count:
            output.print_message(f"Waiting for a worker to join {address}")
        yield client.get_executor(pure=False), thread_count or None


def _print_add_report(report: imgindex.AddReport, index: imgindex.Index, json: bool, csv: bool) -> None:
    """Print the skipped files of `report` to stderr, and its counts for `index` to stdout, as JSON if
    `json` and as CSV if `csv`.
    """
    for skipped in report.skipped:
        if skipped.extra is None:
            output.print_message(f"skipped {skipped.path}: {skipped.reason}")
    for extra, file_count in Counter(skipped.extra for skipped in report.skipped if skipped.extra).items():
        error = imgindex.MissingExtraError("reading them", extra)
        output.print_message(f"skipped {file_count:,} {extra.upper()} files: {error}")
    counts = report.to_json() | {"skipped": len(report.skipped)}
    if json:
        output.print_json_lines([report.to_json() | {"index": str(index.path)}])
    elif csv:
        csv_output.print_rows(("name", "count"), [(name, counts[name]) for name in COUNT_NAMES])
    elif output.is_terminal():
        summary = ", ".join(
            f"{counts[name]:,} {name}" for name in COUNT_NAMES if counts[name] or name == "added"
        )
        print(f"{summary}, in {output.escape_value(str(index.path))}")
    else:
        output.print_table((), [(name, counts[name]) for name in COUNT_NAMES])
