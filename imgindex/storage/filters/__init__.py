"""Selecting entries by directory, metadata and file metadata."""

from imgindex.storage.filters.entry_filter import EMPTY_FILTER, EntryFilter
from imgindex.storage.filters.parsing import Near, PathLike, Under, Where

__all__ = ["EMPTY_FILTER", "EntryFilter", "Near", "PathLike", "Under", "Where"]
