"""Every feature of one index, through the library and through the command line."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import imgindex
from bench.measure import (
    IMGINDEX_COMMAND,
    ProcessStats,
    compute_recall,
    evict_page_cache,
    format_duration,
    format_megabytes,
    measure_process,
    print_table_header,
    print_table_row,
    time_call,
    time_each_call,
)

EXACT_BUDGET_SECONDS, MIN_EXACT_QUERIES = 20, 30  # for the exact queries of each measure


def print_result(
    name: str, library_seconds: float | None, process_stats: ProcessStats | None, note: str = ""
) -> None:
    """Print a table row for the operation `name`: `library_seconds`, the command's `process_stats`, and
    `note`.
    """
    command_cells = (
        (format_duration(process_stats.seconds), format_megabytes(process_stats.private_bytes))
        if process_stats
        else ("", "")
    )
    print_table_row(name, format_duration(library_seconds) if library_seconds else "", *command_cells, note)


def print_results_header(title: str) -> None:
    """Print `title` and the column headers for `print_result`."""
    print_table_header(title, "Work", "Library", "Command", "Command's memory", "")


def get_match_keys(results: list[imgindex.Matches]) -> list[list[str]]:
    """Return the keys of each query's matches in `results`."""
    return [[match.key for match in matches] for matches in results]


def time_warm_queries(
    index: imgindex.Index, queries: list[Any], **options: Any
) -> tuple[float, list[imgindex.Matches]]:
    """Run `queries` twice on `index` with `options`. Return the second pass's median seconds and results."""
    time_each_call(partial(index.query, **options), queries)
    return time_each_call(partial(index.query, **options), queries)


def benchmark_queries(index_path: Path, queries: list[Path]) -> None:
    """Print the latency and recall of `queries`, for each measure, on the index at `index_path`."""

    def measure_command(*arguments: object, repeat_count: int = 3) -> ProcessStats:
        """Return the median of `repeat_count` runs of `query` with `arguments`."""
        return measure_process(
            IMGINDEX_COMMAND, "query", "-i", index_path, *arguments, repeat_count=repeat_count
        )

    with imgindex.open(index_path) as index:
        signatures = [index.describe(query) for query in queries]
        for by in ("layout", "regions", "auto", "copy"):
            query_exact = partial(index.query, by=by, exact=True)
            query_exact(signatures[0])
            sample = signatures[
                : max(
                    3 if by == "copy" else MIN_EXACT_QUERIES,
                    int(EXACT_BUDGET_SECONDS / time_call(partial(query_exact, signatures[1]))),
                )
            ]
            exact_seconds, expected = time_each_call(query_exact, sample)
            seconds, results = time_warm_queries(index, signatures, by=by)
            recall = compute_recall(get_match_keys(results[: len(expected)]), get_match_keys(expected))
            recall_note = f"recall {recall:.3f} over {len(expected)} queries"
            print_result(
                f"query by {by}",
                seconds,
                measure_command(queries[0], "--by", by),
                recall_note if any(expected) else "",
            )
            print_result(
                f"query by {by}, exact",
                exact_seconds,
                measure_command(queries[0], "--by", by, "--exact", repeat_count=1),
            )
        print_result("default query, from a file", time_warm_queries(index, queries)[0], None)
        directory = Path(next(index.list()).key).parent
        print_result(
            "query under one directory",
            time_warm_queries(index, signatures, under=directory)[0],
            measure_command(queries[0], "--under", directory),
        )
        batch = queries * 4
        seconds = time_call(lambda: list(index.query_many(batch)))
        print_result(f"{len(batch):,} default queries", seconds, measure_command(*batch, repeat_count=1))


def benchmark_cold_queries(index_path: Path, queries: list[Path]) -> None:
    """Time one of `queries` on the index at `index_path`, after evicting it from the page cache.

    No process may have the index open: mapped pages cannot be evicted.
    """
    with imgindex.open(index_path) as index:
        index.query(queries[0])  # loads the kernels
        index_bytes = index.info().bytes
    evict_page_cache(index_path)
    with imgindex.open(index_path) as index:
        seconds = time_call(partial(index.query, queries[2]))
    evict_page_cache(index_path)
    process_stats = measure_process(IMGINDEX_COMMAND, "query", "-i", index_path, queries[2])
    note = f"reads {format_megabytes(process_stats.bytes_read)}, {process_stats.bytes_read / index_bytes:.1%}"
    print_result("default query, cold", seconds, process_stats, note)


def benchmark_reads(index_path: Path) -> None:
    """Time each read-only operation other than a query on the index at `index_path`."""

    def benchmark_operation(
        name: str, call: Callable[[imgindex.Index], object], *arguments: object, repeat_count: int = 1
    ) -> None:
        """Print the row `name`: the time of `call`, and the median of `repeat_count` commands with
        `arguments`.
        """
        process_stats = measure_process(
            IMGINDEX_COMMAND, *arguments, "-i", index_path, repeat_count=repeat_count
        )
        with imgindex.open(index_path) as index:
            print_result(name, time_call(lambda: call(index)), process_stats)

    def open_and_close(_: object) -> None:
        """Open the index, read its length, and close it. The argument is unused."""
        with imgindex.open(index_path) as index:
            len(index)

    benchmark_operation("check", lambda index: index.check(), "check")
    print_result("open", time_each_call(open_and_close, range(20))[0], None)
    benchmark_operation("info", lambda index: index.info(), "info", repeat_count=5)
    benchmark_operation("list", lambda index: index.keys(), "list")
    with imgindex.open(index_path) as index:
        index.clusters(2)  # loads its kernels
    benchmark_operation("clusters", lambda index: index.clusters(10), "clusters", "-n", 10)
    benchmark_operation("duplicates", lambda index: list(index.duplicates()), "duplicates")


def benchmark_updates(index_path: Path, directory: Path, new_images: list[Path]) -> None:
    """Time each write operation on the index at `index_path`, then restore its contents.

    `directory` holds the indexed images, and `new_images` are files that are not indexed.
    """

    def measure_command(*arguments: object) -> ProcessStats:
        return measure_process(IMGINDEX_COMMAND, *arguments, "-i", index_path)

    with imgindex.open(index_path, "r+") as index:
        print_result(
            "add, unchanged", time_call(lambda: index.add(directory)), measure_command("add", directory)
        )
        print_result(
            "add one image",
            time_each_call(index.add, new_images[1:101])[0],
            measure_command("add", new_images[0]),
        )
        removal_seconds = time_each_call(lambda key: index.remove([str(key)]), new_images[1:101])[0]
        print_result("remove one image", removal_seconds, measure_command("remove", new_images[0]))
        print_result("prune", time_call(index.prune), measure_command("prune"))
        print_result("rebuild", time_call(index.rebuild), measure_command("clusters", "--rebuild", "-n", 1))
        backup_path = index_path.with_name("backup")
        seconds = time_call(lambda: index.backup(backup_path))
        shutil.rmtree(backup_path, ignore_errors=True)
        print_result("backup", seconds, measure_command("backup", backup_path))
        shutil.rmtree(backup_path)
        keys = index.keys()
        removal_seconds, seconds = time_call(lambda: index.remove(keys[::20])), time_call(index.compact)
        print_result("remove one in twenty", removal_seconds, None)
        index.remove(keys[1:2])
        print_result("compact", seconds, measure_command("compact"))
        index.add([*keys[::20], keys[1]])  # restores the original contents
