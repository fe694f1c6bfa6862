"""Time every feature through the library and the command line, and beside peers. Prints Markdown.

    pip install ".[peers]"
    python tools/benchmark.py DIR --sizes 1000 50000 1000000 --photos DIR --camera DIR

Sizes beyond what DIR holds are reached with crops, rotations and tints of its images. Queries are never among
the indexed images or their sources. It runs on Linux, and a million images need about 35 GB in --work.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from bench import features, images, ingest, search_peers
from bench.measure import IMGINDEX_COMMAND, format_megabytes, measure_process, time_call

import imgindex

QUERY_COUNT = 500
PARTS = ("features", "search", "adding", "startup")


def main() -> None:
    """Parse the command line, and run the benchmarks."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="images to index and to query with")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 50_000, 1_000_000])
    parser.add_argument("--photos", type=Path, help="medium-sized photos, to time adding and to derive from")
    parser.add_argument("--camera", type=Path, help="a few full-sized camera JPEGs, likewise")
    parser.add_argument(
        "--work", type=Path, help="keeps image sets and indexes; by default a temporary directory"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--graphs", action="store_true", help="build HNSW and USearch at every size, and keep them in --work"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (options.work or Path(temporary_directory)).absolute()
        work_directory.mkdir(parents=True, exist_ok=True)
        run_benchmarks(options, work_directory)


def run_benchmarks(options: argparse.Namespace, work_directory: Path) -> None:
    """Run the parts that `options` selects, caching image sets and indexes in `work_directory`."""
    queries, sources = images.split_queries(options.directory, QUERY_COUNT)
    extra_sources = images.list_image_files(*filter(None, [options.photos, options.camera]))
    directory_by_size, index_path_by_size = {}, {}
    for size in options.sizes:
        has_enough_sources = size <= len(sources) + len(queries)
        image_directory = work_directory / f"images-{size}"
        directory_by_size[size] = (
            images.copy_images(sources[:size], image_directory)
            if has_enough_sources
            else images.derive_images(sources + extra_sources, size, image_directory)
        )
        index_path_by_size[size] = index_path = work_directory / f"index-{size}"
        if "features" in options.parts:
            features.print_results_header(
                f"{min(size, len(sources)):,} images" if has_enough_sources else f"{size:,} derived images"
            )
            (benchmark_single_add if has_enough_sources else benchmark_staged_add)(
                image_directory, index_path, queries, work_directory
            )
            features.benchmark_cold_queries(index_path, queries)
            features.benchmark_reads(index_path)  # its check reloads the index into the page cache
            features.benchmark_queries(index_path, queries)
            features.benchmark_updates(index_path, image_directory, queries)
        elif not index_path.exists():
            measure_process(IMGINDEX_COMMAND, "add", image_directory, "-i", index_path)
        if "search" in options.parts and size >= 10_000:
            search_peers.compare_with_peers(index_path, queries, options.graphs)
    if "adding" in options.parts:
        photos = images.list_image_files(options.photos) if options.photos else sources
        image_sets = {"photos": images.repeat_images(photos, 10_000, work_directory / "photos")}
        if options.camera:
            image_sets["camera JPEGs"] = images.repeat_images(
                images.list_image_files(options.camera), 500, work_directory / "camera"
            )
        ingest.compare_with_imagehash(image_sets, work_directory)
        ingest.benchmark_formats(photos[:300], work_directory)
        ingest.benchmark_scaling(
            image_sets["photos"],
            index_path_by_size[sorted(index_path_by_size)[len(index_path_by_size) // 2]],
            queries,
            work_directory,
        )
        ingest.benchmark_writer_throughput(image_sets, work_directory)
        ingest.benchmark_mixture_fit(photos[:: max(1, len(photos) // 20)])
    if "startup" in options.parts:
        ingest.benchmark_startup(index_path_by_size, queries[:20], work_directory)


def benchmark_single_add(
    image_directory: Path, index_path: Path, queries: list[Path], work_directory: Path
) -> None:
    """Time adding `image_directory` to a new index at `index_path`, and to one in `work_directory`.

    `queries` is unused: the signature matches `benchmark_staged_add`.
    """
    shutil.rmtree(index_path, ignore_errors=True)
    process_stats = measure_process(IMGINDEX_COMMAND, "add", image_directory, "-i", index_path)
    features.print_result(
        "add",
        ingest.time_add_to_empty_index(image_directory, work_directory),
        process_stats,
        format_disk_usage(index_path),
    )


def benchmark_staged_add(
    image_directory: Path, index_path: Path, queries: list[Path], work_directory: Path
) -> None:
    """Time adding `image_directory` to `index_path` in stages of 10%, 85% and 5%.

    The last stage is compared with an empty index in `work_directory`, and `queries` are timed at 10% and
    at full size. The first two stages are slow, so they are skipped if `index_path` exists.
    """
    subdirectories, tenth_index_path = (
        sorted(image_directory.iterdir()),
        index_path.with_name(f"{index_path.name}-tenth"),
    )
    first, last = len(subdirectories) // 10, len(subdirectories) - len(subdirectories) // 20
    if not index_path.exists():
        features.print_result(
            "add the first tenth",
            None,
            measure_process(IMGINDEX_COMMAND, "add", *subdirectories[:first], "-i", index_path),
        )
        measure_process(IMGINDEX_COMMAND, "backup", tenth_index_path, "-i", index_path)
        features.print_result(
            "add the next 85%",
            None,
            measure_process(IMGINDEX_COMMAND, "add", *subdirectories[first:last], "-i", index_path),
        )
    with (
        imgindex.open(index_path, "r+") as full,
        tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory,
    ):
        if existing_keys := [
            key for subdirectory in subdirectories[last:] for key in full.keys(under=subdirectory)
        ]:
            full.remove(existing_keys)
        with imgindex.open(temporary_directory, "a") as empty:
            empty.add(queries[:16])
            empty_index_seconds = time_call(lambda: empty.add(subdirectories[last:]))
        full_index_seconds = time_call(lambda: full.add(subdirectories[last:]))
        rate_ratio = empty_index_seconds / full_index_seconds
        note = f"{rate_ratio:.2f} of the rate into an empty index; {format_disk_usage(index_path)}"
        features.print_result("add the last 5%", full_index_seconds, None, note)
        with imgindex.open(tenth_index_path) as smaller:
            before, after = (features.time_warm_queries(index, queries)[0] for index in (smaller, full))
        features.print_result(
            "default query from a file, at a tenth", before, None, f"{after / before:.1f} times at full size"
        )


def format_disk_usage(index_path: Path) -> str:
    """Return the total and per-image size of the index at `index_path`, as text."""
    with imgindex.open(index_path) as index:
        info = index.info()
    return f"{format_megabytes(info.bytes)} on disk, {info.bytes / info.images:,.0f} bytes an image"


if __name__ == "__main__":
    main()
