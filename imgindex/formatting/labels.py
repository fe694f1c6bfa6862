"""Short display labels for keys and counts."""

import os

from imgindex.formatting.escaping import escape_unprintable


def abbreviate_key(key: str, length: int = 60) -> str:
    """Return `key` (its base name if it is a path), escaped and elided mid-way to `length` characters."""
    name = escape_unprintable((os.path.basename(key) or key) if os.path.isabs(key) else key)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[-((length - 1) // 2) :]}"


def format_count(count: int, noun: str) -> str:
    """Return `count` with thousands separators, followed by `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
