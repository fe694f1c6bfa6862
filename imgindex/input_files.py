"""Public helpers that find and name input files as `Index.add` does.

Each imports its implementation on first use, to keep `import imgindex` fast.
"""

import os
from collections.abc import Iterator

from imgindex.core.arguments import validate_arguments
from imgindex.core.paths import make_absolute
from imgindex.core.results import ImageFile


@validate_arguments
def get_file_key(path: str | os.PathLike[str]) -> str:
    """Return the key that `Index.add` gives the file at `path`: its absolute path, with links unresolved."""
    return make_absolute(path)


@validate_arguments
def find_images(path: str | os.PathLike[str]) -> Iterator[ImageFile]:
    """Yield the image files at or under `path`, and the paths that cannot be read. Nothing is decoded."""
    from imgindex.ingest.walk import IgnoredFile, WalkFailure, walk_paths

    for entry in walk_paths([path]):
        if not isinstance(entry, IgnoredFile):
            yield ImageFile(entry.path, entry.named, entry.reason if isinstance(entry, WalkFailure) else None)


@validate_arguments
def parse_path_list(data: bytes) -> list[str]:
    """Return the paths in `data`, a list in any format that `--from-file` accepts, or raise `UsageError`."""
    from imgindex.ingest import path_list

    return path_list.parse_path_list(data)
