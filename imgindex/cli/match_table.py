"""The table of a query's matches on a terminal."""

import os

import imgindex
from imgindex.cli import output


def print_match_table(name: str, matches: imgindex.Matches, index: imgindex.Index) -> None:
    """Print the `matches` in `index` of the query `name`, with a capture time column if any has one."""
    cells_by_column: dict[str, list[object]] = {
        "rank": [*range(1, len(matches) + 1)],
        "distance": [match.distance for match in matches],
        "relation": [match.relation for match in matches],
        "size": [f"{match.width}x{match.height}" for match in matches],
        "captured": [match.file_metadata.get("capture_time", "")[:16].replace("T", " ") for match in matches],
        "key": [match.key + " (missing)" * _is_file_missing(index, match.key) for match in matches],
    }
    if not any(cells_by_column["captured"]):
        del cells_by_column["captured"]
    output.print_table(list(cells_by_column), zip(*cells_by_column.values(), strict=True), title=name)


def _is_file_missing(index: imgindex.Index, key: str) -> bool:
    """Return whether `key` is a file entry of `index` whose path does not exist."""
    entry = index.get(key)
    return entry is not None and entry.is_file and not os.path.exists(key)
