"""Timing calls and processes, and printing what was measured."""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

IMGINDEX_COMMAND = str(Path(sys.executable).with_name("imgindex"))


@dataclass(frozen=True)
class ProcessStats:
    """The wall time, memory and disk reads of one process run."""

    seconds: float
    private_bytes: int  # the peak, worker processes included
    bytes_read: int  # from disk


def time_call(call: Callable[[], object]) -> float:
    """Return the wall time of `call()`, in seconds."""
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def time_each_call(call: Callable[[Any], Any], inputs: Iterable[Any]) -> tuple[float, list[Any]]:
    """Apply `call` to each of `inputs`, and return the median seconds and the results."""
    times, results = [], []
    for argument in inputs:
        start_time = time.perf_counter()
        results.append(call(argument))
        times.append(time.perf_counter() - start_time)
    return statistics.median(times), results


def measure_process(*command: object, repeat_count: int = 1, **options: Any) -> ProcessStats:
    """Run `command` `repeat_count` times, and return the stats of the run with the median time.

    `options` may hold `env`, a dict of extra environment variables.
    """
    return sorted(
        (_measure_single_run(command, options) for _ in range(repeat_count)), key=lambda stats: stats.seconds
    )[repeat_count // 2]


def _measure_single_run(command: Sequence[object], options: dict[str, Any]) -> ProcessStats:
    """Run `command` once with any `env` in `options`, and return its stats. Raise if it fails."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= options.get("env", {})
    peak_bytes, exit_event = 0, threading.Event()
    start_time = time.perf_counter()
    child = psutil.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
    )

    def sample_memory() -> None:
        """Track the peak private memory of the process tree until it exits."""
        nonlocal peak_bytes
        while not exit_event.wait(min(0.5, 0.02 + (time.perf_counter() - start_time) / 50)):
            with suppress(psutil.Error):
                memory_infos = [process.memory_info() for process in [child, *child.children(recursive=True)]]
                peak_bytes = max(peak_bytes, sum(memory.rss - memory.shared for memory in memory_infos))

    sampler_thread = threading.Thread(target=sample_memory)
    sampler_thread.start()
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start_time
    exit_event.set()
    sampler_thread.join()
    if status:
        raise RuntimeError(f"{' '.join(map(str, command[:6]))} failed")
    return ProcessStats(seconds, peak_bytes, 512 * usage.ru_inblock)


def evict_page_cache(directory: Path) -> None:
    """Drop the files of the closed index in `directory` from the page cache."""
    for path in directory.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """Restrict this process, and those that it starts, to one core within the context."""
    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(original_cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, original_cores)


def compute_recall(results: Iterable[Iterable[object]], expected: Iterable[Iterable[object]]) -> float:
    """Return the fraction of `expected` items that are in `results`. Both hold one iterable per query."""
    pairs = [
        (set(result_set), set(expected_set))
        for result_set, expected_set in zip(results, expected, strict=True)
    ]
    return sum(len(result_set & expected_set) for result_set, expected_set in pairs) / max(
        1, sum(len(expected_set) for _, expected_set in pairs)
    )


def format_duration(seconds: float) -> str:
    """Return `seconds` in µs, ms or s, to about three significant digits."""
    scale, unit = (1e6, "µs") if seconds < 999.5e-6 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    value = seconds * scale
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def format_megabytes(size_bytes: float) -> str:
    """Return `size_bytes` in whole megabytes, such as "12 MB"."""
    return f"{size_bytes / 1e6:,.0f} MB"


def print_table_header(title: str, *columns: str) -> None:
    """Print the Markdown heading `title`, and a table header of `columns`."""
    print(f"\n### {title}\n")
    print_table_row(*columns)
    print("|---" * len(columns) + "|")


def print_table_row(*cells: object) -> None:
    """Print `cells` as a Markdown table row."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
