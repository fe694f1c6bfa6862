"""The image sets that the benchmark runs on. Each is cached in the work directory."""

import random
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image

from imgindex.ingest.walk import FoundFile, walk_paths

FILES_PER_DIRECTORY = 500
DERIVED_SIDE = 64


def list_image_files(*directories: Path) -> list[Path]:
    """Return the image files under `directories`, recursively."""
    return [Path(entry.path) for entry in walk_paths(directories) if isinstance(entry, FoundFile)]


def split_queries(directory: Path, max_query_count: int) -> tuple[list[Path], list[Path]]:
    """Shuffle the images in `directory` with a fixed seed, and return (queries, remaining files).

    The queries are a fifth of the files, up to `max_query_count`.
    """
    files = list_image_files(directory)
    random.Random(2027).shuffle(files)
    query_count = min(max_query_count, len(files) // 5)
    return files[:query_count], files[query_count:]


def copy_images(files: list[Path], output_directory: Path) -> Path:
    """Copy `files` in sorted order to `output_directory`, and return it."""
    ordered = sorted(files)
    return _create_image_set(
        output_directory, len(files), lambda file_index, path: shutil.copyfile(ordered[file_index], path)
    )


def repeat_images(files: list[Path], file_count: int, output_directory: Path) -> Path:
    """Write `file_count` copies of `files`, made distinct by zero padding, to `output_directory`. Return
    it.
    """
    return _create_image_set(
        output_directory,
        file_count,
        lambda n, path: path.write_bytes(files[n % len(files)].read_bytes() + bytes(n + 1)),
    )


def convert_images(files: list[Path], format: str, output_directory: Path) -> Path:
    """Re-encode `files` in the Pillow `format` to `output_directory`, and return it."""
    return _create_image_set(
        output_directory,
        len(files),
        lambda file_index, path: Image.open(files[file_index]).convert("RGB").save(path, format),
    )


def derive_images(files: list[Path], file_count: int, output_directory: Path) -> Path:
    """Write `file_count` random crops, reorientations and tints of `files` to `output_directory`. Return
    it.

    Each subdirectory holds one image from each of `FILES_PER_DIRECTORY` consecutive sources.
    """
    with ProcessPoolExecutor() as pool:
        directories = [
            output_directory / f"{file_index:04}" for file_index in range(file_count // FILES_PER_DIRECTORY)
        ]
        missing_directories = [directory for directory in directories if not directory.exists()]
        sources = (
            [files[(int(f.name) * FILES_PER_DIRECTORY + i) % len(files)] for i in range(FILES_PER_DIRECTORY)]
            for f in missing_directories
        )
        list(pool.map(_derive_directory, missing_directories, sources))
    return output_directory


def _derive_directory(directory: Path, sources: list[Path]) -> None:
    """Write one derived image for each of `sources` to `directory`, seeded by its name."""
    _create_image_set(
        directory,
        len(sources),
        partial(_write_derived_image, sources, random.Random(directory.name)),
        is_flat=True,
    )


def _write_derived_image(sources: list[Path], rng: random.Random, file_index: int, path: Path) -> None:
    """Save a JPEG of `sources[file_index]` to `path`, cropped, reoriented and tinted using `rng`."""
    image = Image.open(sources[file_index])
    image.draft("RGB", (2 * DERIVED_SIDE, 2 * DERIVED_SIDE))
    width, height = (side * rng.uniform(0.45, 1) for side in image.size)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    image = image.convert("RGB").resize(
        (DERIVED_SIDE, DERIVED_SIDE), box=(left, top, left + width, top + height)
    )
    if (orientation := rng.randrange(8)) < 7:
        image = image.transpose(Image.Transpose(orientation))
    brightness = rng.uniform(0.75, 1.2)
    red, green, blue = (brightness * rng.uniform(0.88, 1.12) for _ in range(3))
    image.convert("RGB", (red, 0, 0, 0, 0, green, 0, 0, 0, 0, blue, 0)).save(path, "JPEG", quality=85)


def _create_image_set(
    output_directory: Path, file_count: int, write_file: Callable[[int, Path], object], is_flat: bool = False
) -> Path:
    """Create `output_directory` atomically, unless it exists, and return it.

    Calls `write_file(file_index, path)` for `file_count` files, which go in subdirectories of
    `FILES_PER_DIRECTORY` unless `is_flat`.
    """
    if not output_directory.exists():
        staging_directory = output_directory.with_name(f".{output_directory.name}")
        for file_index in range(file_count):
            directory = (
                staging_directory
                if is_flat
                else staging_directory / f"{file_index // FILES_PER_DIRECTORY:04}"
            )
            directory.mkdir(parents=True, exist_ok=True)
            write_file(file_index, directory / f"{file_index:07}.jpg")
        staging_directory.rename(output_directory)
    return output_directory
