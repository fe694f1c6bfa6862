"""Benchmarks of adding (against ImageHash, by format, by core count), writer throughput and start-up."""

import hashlib
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import imagehash
import numpy as np
from PIL import Image
from sklearn.mixture import GaussianMixture

import imgindex
from bench import images
from bench.measure import (
    IMGINDEX_COMMAND,
    format_duration,
    format_megabytes,
    measure_process,
    pin_to_one_core,
    print_table_header,
    print_table_row,
    time_call,
    time_each_call,
)

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000")


def time_add_to_empty_index(
    directory: Path, work_directory: Path, workers: int | None = None, **options: Any
) -> float:
    """Return the seconds to add `directory`, with `options`, to a new index in `work_directory`.

    The pool of `workers` is started beforehand, as it is for the peers.
    """
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        with imgindex.open(Path(temporary_directory, "warm"), "a", workers=workers) as index:
            index.add(images.list_image_files(directory)[:16])
        with imgindex.open(Path(temporary_directory, "index"), "a", workers=workers) as index:
            return time_call(lambda: index.add(directory, **options))


def _compute_phash(path: Path) -> None:
    """Compute and discard ImageHash's pHash of the file at `path`."""
    imagehash.phash(Image.open(path))


def _hash_and_reduced_decode(path: Path) -> None:
    """Hash the file at `path` and decode it at reduced size: the baseline cost of an add."""
    content = path.read_bytes()
    hashlib.sha256(content).digest()
    image = Image.open(io.BytesIO(content))
    image.draft("RGB", (128, 128))
    image.load()


def _time_on_all_cores(task: Callable[[Path], None], files: list[Path]) -> float:
    """Return the seconds to run `task` on all `files` in a warm process pool."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(task, files[:16]))
        return time_call(lambda: list(pool.map(task, files, chunksize=8)))


def compare_with_imagehash(image_sets: dict[str, Path], work_directory: Path) -> None:
    """Print the per-image add time of each of `image_sets` against pHash, using `work_directory`."""
    columns = (
        "Library",
        "Command",
        "pHash",
        "pHash's time over the library's",
        "Library's over a hash and reduced decode",
    )
    print_table_header("Adding, for each image, on every core", "Images", *columns)
    for name, directory in image_sets.items():
        files = images.list_image_files(directory)
        with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
            command_seconds = measure_process(
                IMGINDEX_COMMAND, "add", directory, "-i", temporary_directory
            ).seconds
        imgindex_seconds, phash_seconds, baseline_seconds = (
            time_add_to_empty_index(directory, work_directory),
            _time_on_all_cores(_compute_phash, files),
            _time_on_all_cores(_hash_and_reduced_decode, files),
        )
        times = (
            format_duration(seconds / len(files))
            for seconds in (imgindex_seconds, command_seconds, phash_seconds)
        )
        print_table_row(
            f"{len(files):,} {name}",
            *times,
            f"{phash_seconds / imgindex_seconds:.2f}",
            f"{imgindex_seconds / baseline_seconds:.2f}",
        )


def benchmark_formats(photos: list[Path], work_directory: Path) -> None:
    """Print the time to add `photos` in each of `FORMATS`, converted into `work_directory`."""
    print_table_header(
        f"Adding {len(photos)} photos in each format", "Format", "Library, for each", "Command, in all"
    )
    for format in FORMATS:
        directory = images.convert_images(photos, format, work_directory / f"as-{format.lower()}")
        with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
            command_seconds = measure_process(
                IMGINDEX_COMMAND, "add", directory, "-i", temporary_directory
            ).seconds
        print_table_row(
            format,
            format_duration(time_add_to_empty_index(directory, work_directory) / len(photos)),
            format_duration(command_seconds),
        )


def benchmark_scaling(directory: Path, index_path: Path, queries: list[Path], work_directory: Path) -> None:
    """Compare one core with all: adding `directory` in `work_directory`, and `queries` on `index_path`."""

    def time_query_batch(workers: int | None) -> float:
        """Return the seconds for a warm batch of queries with `workers` processes."""
        with imgindex.open(index_path, workers=workers) as index:
            list(index.query_many(queries * 2))
            return time_call(lambda: list(index.query_many(queries * 16)))

    print_table_header(f"One core against {len(os.sched_getaffinity(0))}", "Work", "One", "All", "Ratio")
    for name, time_operation in [
        ("add", lambda workers: time_add_to_empty_index(directory, work_directory, workers)),
        (f"{16 * len(queries):,} default queries", time_query_batch),
    ]:
        with pin_to_one_core():
            one_core_seconds = time_operation(0)
        all_cores_seconds = time_operation(None)
        print_table_row(
            name,
            format_duration(one_core_seconds),
            format_duration(all_cores_seconds),
            f"{one_core_seconds / all_cores_seconds:.2f}",
        )


class _CachingExecutor(Executor):
    """An executor that caches each path's result, so that a second add simulates unlimited workers."""

    def __init__(self) -> None:
        """Start with an empty cache. `seconds` accumulates the extraction time."""
        self.result_by_path: dict[str, Any] = {}
        self.seconds = 0.0

    def submit(self, function: Any, task: Any, paths: list[str], *rest: Any) -> Future[Any]:  # type: ignore[override]
        """Return a completed future of the results for `paths`.

        Uncached paths are computed by `function`, which also receives `task` and `rest`.
        """
        if uncached_paths := [path for path in paths if path not in self.result_by_path]:
            start_time = time.perf_counter()
            self.result_by_path.update(
                zip(uncached_paths, function(task, uncached_paths, *rest), strict=True)
            )
            self.seconds += time.perf_counter() - start_time
        future: Future[Any] = Future()
        future.set_result([self.result_by_path[path] for path in paths])
        return future


def benchmark_writer_throughput(image_sets: dict[str, Path], work_directory: Path) -> None:
    """Print the writer's rate on each of `image_sets` with extraction cached, using `work_directory`."""
    print_table_header(
        "The writer's ceiling",
        "Images",
        "Describing one",
        "Writing one",
        "Images a second",
        "Workers that it can feed",
    )
    for name, directory in image_sets.items():
        executor = _CachingExecutor()
        time_add_to_empty_index(directory, work_directory, executor=executor)
        write_seconds, image_count = (
            time_add_to_empty_index(directory, work_directory, executor=executor),
            len(executor.result_by_path),
        )
        times = format_duration(executor.seconds / image_count), format_duration(write_seconds / image_count)
        print_table_row(
            f"{image_count:,} {name}",
            *times,
            f"{image_count / write_seconds:,.0f}",
            f"{executor.seconds / write_seconds:.0f}",
        )


def benchmark_mixture_fit(photos: list[Path]) -> None:
    """Print the median single-core time to fit a mixture to `photos`, against scikit-learn."""
    from imgindex.features import color, mixture, pyramid
    from imgindex.imaging import decode

    labs = [
        color.convert_to_lab(pyramid.downsample_image(decode.decode_image(path.read_bytes()).pixels, 32))
        for path in photos
    ]
    positions = np.mgrid[:32, :32].reshape(2, -1).T / 32

    def fit_with_sklearn(lab: Any) -> None:
        """Fit and score mixtures of 3 to 8 components to the 32x32 Lab image `lab`."""
        pixels = np.hstack([lab.reshape(-1, 3) / [2.55, 1, 1], positions])
        for component_count in range(3, 9):
            GaussianMixture(component_count, random_state=0).fit(pixels).bic(pixels)

    print_table_header(
        "Fitting one mixture, on one core", "imgindex", "scikit-learn, 3 to 8 components", "Ratio"
    )
    with pin_to_one_core():
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1):
            imgindex_seconds, sklearn_seconds = (
                time_each_call(mixture.fit_mixture, labs * 5)[0],
                time_each_call(fit_with_sklearn, labs)[0],
            )
    print_table_row(
        format_duration(imgindex_seconds),
        format_duration(sklearn_seconds),
        f"{sklearn_seconds / imgindex_seconds:.0f}",
    )


def benchmark_startup(indexes: dict[int, Path], image_paths: list[Path], work_directory: Path) -> None:
    """Print the start-up time of commands on `indexes` (paths by image count), using `image_paths`.

    The first runs, which compile the kernels, use an empty cache in `work_directory`.
    """
    print_table_header("Start-up", "Command", "Time", "Times `import numpy`", "Memory")
    numpy_import_seconds = measure_process(sys.executable, "-c", "import numpy", repeat_count=15).seconds

    def benchmark_command(name: str, *arguments: object, **options: Any) -> None:
        """Print the row `name` for the command line `arguments`. `options` go to `measure_process`."""
        process_stats = measure_process(*arguments, **options)
        print_table_row(
            name,
            format_duration(process_stats.seconds),
            f"{process_stats.seconds / numpy_import_seconds:.1f}",
            format_megabytes(process_stats.private_bytes),
        )

    print_table_row('`python -c "import numpy"`', format_duration(numpy_import_seconds), 1, "")
    benchmark_command("`--help`", IMGINDEX_COMMAND, "--help", repeat_count=9)
    for size, path in indexes.items():
        benchmark_command(f"`info`, {size:,} images", IMGINDEX_COMMAND, "info", "-i", path, repeat_count=9)
        benchmark_command(
            f"`query`, {size:,} images", IMGINDEX_COMMAND, "query", image_paths[0], "-i", path, repeat_count=9
        )
    first_run_directory = work_directory / "first-run"
    shutil.rmtree(first_run_directory, ignore_errors=True)
    empty_cache_environment = {"NUMBA_CACHE_DIR": str(first_run_directory / "kernels")}
    benchmark_command(
        "The first `add`, which compiles",
        IMGINDEX_COMMAND,
        "add",
        *image_paths[1:],
        "-i",
        first_run_directory / "index",
        env=empty_cache_environment,
    )
    benchmark_command(
        "The first `query`, which compiles more",
        IMGINDEX_COMMAND,
        "query",
        image_paths[0],
        "-i",
        first_run_directory / "index",
        env=empty_cache_environment,
    )
