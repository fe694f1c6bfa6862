"""`imgindex query` and `clusters`."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import imgindex
from imgindex.cli import csv_output, match_table, options, output

app = typer.Typer()

QueryResult = tuple[str, Any, imgindex.Matches]  # the query's name, the image or None, and its matches


@app.command()
def query(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="IMAGE...", help="Files, directories, or - for stdin.")
    ] = None,
    index: options.IndexOption = None,
    k: Annotated[int, typer.Option("-k", min=1, help="Matches per query.")] = 10,
    by: Annotated[
        str, typer.Option(metavar="MEASURE", help=f"One of {', '.join(imgindex.MEASURES)}.")
    ] = "auto",
    exact: Annotated[
        bool, typer.Option("--exact", help="Return the result of an exhaustive search.")
    ] = False,
    effort: Annotated[float, typer.Option(help="Above 1 raises recall; below 1 is faster.")] = 1.0,
    max_distance: options.MaxDistanceOption = None,
    from_file: options.FromFileOption = None,
    key: Annotated[
        list[str] | None, typer.Option("--key", metavar="KEY", help="Query by a stored image.")
    ] = None,
    text: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Query by a description, alone or with each image.")
    ] = None,
    negative_text: Annotated[str | None, typer.Option(metavar="WORDS", help="Steer away from this.")] = None,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    offset: options.OffsetOption = 0,
    crop: Annotated[
        str | None,
        typer.Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="Search with these pixels of the query."),
    ] = None,
    matched: Annotated[
        bool, typer.Option("--matched", help="Print only the queries with a copy, or within --max-distance.")
    ] = False,
    unmatched: Annotated[bool, typer.Option("--unmatched", help="Print only the other queries.")] = False,
    sheet: Annotated[Path | None, typer.Option(metavar="OUT.png", help="Also draw a contact sheet.")] = None,
    workers: options.WorkersOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Rank the indexed images that match each query image, or a text."""
    has_images = bool(images or key) or from_file is not None
    if not has_images and text is None:
        raise imgindex.UsageError(
            "name an image or a directory to query with, or use --text, --key or --from-file"
        )
    if by == "auto" and (text is not None or negative_text is not None):
        by = "semantic"
    if from_file == "-" and "-" in (images or ()):
        raise imgindex.UsageError("stdin can hold an image or a list, not both")
    if matched and unmatched:
        raise imgindex.UsageError("--matched cannot be combined with --unmatched")
    needs_copy = max_distance is None and by in ("auto", "copy", "visual")
    if (matched or unmatched) and max_distance is None and not needs_copy:
        raise imgindex.UsageError(
            f"--matched and --unmatched need --max-distance with --by {by}, which ranks every image"
        )

    if (matched or unmatched) and needs_copy and by == "auto" and not sheet:
        by = "visual"  # it finds the same copies without running a model

    def has_match(matches: imgindex.Matches) -> bool:
        """Return whether `matches` holds a match. `auto` always ranks similar images, which do not count."""
        return any(match.relation != "similar" or not needs_copy for match in matches)

    query_options: dict[str, Any] = {
        "k": k,
        "by": by,
        "exact": exact,
        "effort": effort,
        "max_distance": max_distance,
        "text": text,
        "negative_text": negative_text,
    }
    query_options |= options.parse_filters(under, where, near) | {"offset": offset, "crop": _parse_crop(crop)}
    failed_queries: list[str] = []
    with imgindex.open(index, workers=workers) as opened_index:
        query_results: Iterable[QueryResult] = itertools.chain(
            (
                _query_by_key(
                    opened_index, options.resolve_key(opened_index, name), query_options, failed_queries
                )
                for name in key or ()
            ),
            _query_by_paths(
                opened_index, options.collect_paths(images, from_file), query_options, failed_queries
            ),
        )
        if not has_images:
            query_results = [(str(text), b"", opened_index.query(**query_options))]
        if matched or unmatched:
            query_results = (
                result
                for result in _skip_errors(opened_index, query_results)
                if has_match(result[2]) == matched
            )
        if sheet:
            query_results = _save_contact_sheet(opened_index, query_results, sheet, has_match)
        if matched or unmatched:
            output.print_names("query", (name for name, _, _ in query_results), json, null, csv)
        elif csv:
            records = (
                {"query": name, "rank": rank, **match.to_json()}
                for name, _, matches in _skip_errors(opened_index, query_results)
                for rank, match in enumerate(matches, offset + 1)
            )
            csv_output.print_records(
                ["query", "rank", *csv_output.get_columns(imgindex.Match), "file_metadata"], records
            )
        else:
            for name, _, matches in query_results:
                _print_matches(opened_index, name, matches, offset + 1, json, null)
    if failed_queries:
        raise typer.Exit(1)


def _parse_crop(text: str | None) -> list[int] | None:
    """Return the integers in `text`, the value of `--crop`, or None if it is None."""
    try:
        return None if text is None else [int(value) for value in text.split(",")]
    except ValueError:
        raise imgindex.UsageError(
            f"--crop must be LEFT,TOP,RIGHT,BOTTOM in pixels, got {text!r:.80}"
        ) from None


def _query_by_key(
    index: imgindex.Index, key: str, query_options: dict[str, Any], failed_queries: list[str]
) -> QueryResult:
    """Query `index` by the stored image `key`, with `query_options`, and return the result.

    An unknown `key` is appended to `failed_queries`, and gives empty matches with `error` set.
    """
    try:
        return key, None, index.query(key=key, **query_options)
    except imgindex.UnknownKeyError as error:
        failed_queries.append(key)
        empty_matches = imgindex.Matches()
        empty_matches.error = str(error)
        return key, None, empty_matches


def _query_by_paths(
    index: imgindex.Index, paths: list[str], query_options: dict[str, Any], failed_queries: list[str]
) -> Iterator[QueryResult]:
    """Query `index` with `query_options`, and yield a result for each image in `paths`.

    A path is a file, a directory, or "-" for stdin. Unreadable queries that were named directly are
    appended to `failed_queries`.
    """

    if not paths:  # `query_many` would encode any text
        return

    def iterate_queries() -> Iterator[tuple[str, Any, bool, str | None]]:
        """Yield (name, image, whether it was named directly, error or None) for each query."""
        for path in paths:
            if path == "-":
                yield path, sys.stdin.buffer.read(), True, None
                continue
            entry = None
            for entry in imgindex.find_images(path):
                image = entry.path if entry.error is None else b""
                yield path if entry.named else entry.path, image, entry.named, entry.error
            if entry is None:
                yield path, b"", True, "it holds no images"

    queries_to_run, queries_to_report = itertools.tee(iterate_queries())
    results = index.query_many(
        (image for _, image, _, _ in queries_to_run), on_error="report", **query_options
    )
    for (name, image, is_named, walk_error), matches in zip(queries_to_report, results, strict=True):
        matches.error = walk_error or matches.error
        if matches.error and is_named:
            failed_queries.append(name)
        yield name, image, matches


def _skip_errors(index: imgindex.Index, query_results: Iterable[QueryResult]) -> Iterator[QueryResult]:
    """Yield the `query_results` from `index` that have no error, and print the others' errors."""
    for name, image, matches in query_results:
        if matches.error:
            _print_matches(index, name, matches, first_rank=1, json=False, null=False)
        else:
            yield name, image, matches


def _save_contact_sheet(
    index: imgindex.Index,
    query_results: Iterable[QueryResult],
    path: Path,
    has_match: Callable[[imgindex.Matches], bool],
) -> Iterator[QueryResult]:
    """Save a contact sheet of `query_results` from `index` to `path`, and return an iterator over them.

    Queries whose matches satisfy `has_match` come first, and the others get any remaining rows.
    The sheet is saved first because printing may end early, as in a pipe to `head`.
    """
    from imgindex.plots import output_files, sheet

    output_files.check_output_path(path, sheet.SHEET_SUFFIXES)
    contact_sheet = sheet.ContactSheet(index)
    first_pass, second_pass, to_print = itertools.tee(query_results, 3)
    for query_result in itertools.chain(
        (result for result in first_pass if has_match(result[2])),
        (result for result in second_pass if not has_match(result[2])),
    ):
        contact_sheet.add(*query_result)
        if contact_sheet.is_truncated:
            output.print_message(f"{path} shows only the first {sheet.MAX_SHEET_ROWS} rows of matches")
            break
    contact_sheet.save(path)
    return to_print


def _print_matches(
    index: imgindex.Index, name: str, matches: imgindex.Matches, first_rank: int, json: bool, null: bool
) -> None:
    """Print the `matches`, or the error, of the query `name` on `index`. Ranks start at `first_rank`.

    `json` selects JSON Lines, and `null` NUL-terminated keys. The default is a table.
    """
    ranked = list(enumerate(matches, first_rank))
    if matches.error:
        output.print_message(f"cannot read {name}: {matches.error}")
        output.print_json_lines([{"query": name, "error": matches.error}] if json else [])
    elif json:
        output.print_json_lines({"query": name, "rank": rank, **match.to_json()} for rank, match in ranked)
    elif null:
        output.print_null_separated(match.key for match in matches)
    elif not output.is_terminal():
        output.print_table(
            (), [(name, rank, match.key, match.distance, match.relation) for rank, match in ranked]
        )
    elif matches:
        match_table.print_match_table(name, matches, index)
    else:
        output.print_message(f"{name}: no matches")


@app.command()
def clusters(
    index: options.IndexOption = None,
    n: Annotated[
        int | None, typer.Option("-n", min=1, help="Default: where the information loss jumps.")
    ] = None,
    by: options.DendrogramOption = "visual",
    rebuild: Annotated[bool, typer.Option("--rebuild", help="First rebuild the hierarchies.")] = False,
    under: options.UnderOption = None,
    where: options.WhereOption = None,
    near: options.NearOption = None,
    json: options.JsonFlag = False,
    csv: csv_output.CsvFlag = False,
    null: options.NullFlag = False,
) -> None:
    """Partition the index into clusters of similar images."""
    with imgindex.open(index, "r+" if rebuild else "r") as opened_index:
        cluster_list = opened_index.clusters(
            n, by=by, rebuild=rebuild, **options.parse_filters(under, where, near)
        )
    if json:
        output.print_json_lines(cluster.to_json() for cluster in cluster_list)
    elif csv:
        rows = ((c.cluster, key, key == c.representative) for c in cluster_list for key in c.keys)
        csv_output.print_rows(("cluster", "key", "is_representative"), rows)
    elif null:
        output.print_null_separated(key for cluster in cluster_list for key in [*cluster.keys, ""])
    elif output.is_terminal():
        output.print_table(
            ("cluster", "size", "representative"),
            [(c.cluster, c.size, c.representative) for c in cluster_list],
        )
    else:
        output.print_table((), ((cluster.cluster, key) for cluster in cluster_list for key in cluster.keys))
