"""The view of an index that a public application serves."""

from dataclasses import replace
from typing import Any, cast

import imgindex

GPS_FIELDS = ("latitude", "longitude")


def hide_gps_fields(index: imgindex.Index) -> imgindex.Index:
    """Return a proxy for `index` whose `get` omits GPS, as does `filter_file_metadata` with it."""
    return cast(imgindex.Index, _PublicIndex(index))


def filter_file_metadata(index: object, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the file metadata `fields`, without `GPS_FIELDS` if `index` is from `hide_gps_fields`."""
    hidden_names = GPS_FIELDS if isinstance(index, _PublicIndex) else ()
    return {name: value for name, value in fields.items() if name not in hidden_names}


class _PublicIndex:
    """Delegates everything but `get` to an index."""

    def __init__(self, index: imgindex.Index) -> None:
        """Wrap `index`."""
        self._index = index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._index, name)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: str) -> bool:
        return key in self._index

    def get(self, key: str) -> imgindex.Entry | None:
        """Return the entry for `key` without `GPS_FIELDS`, or None if there is none."""
        entry = self._index.get(key)
        if entry is None:
            return None
        return replace(entry, file_metadata=filter_file_metadata(self, entry.file_metadata))
