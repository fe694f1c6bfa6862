"""Values that are computed once for a commit, and shared by its snapshots."""

import threading
from collections.abc import Hashable
from typing import Any

MAX_CACHED_BYTES = 64 << 20
ITEM_OVERHEAD_BYTES = 1024  # roughly a key and an array's header, so that empty values are bounded too


class CommitCache:
    """`pinned_values` are never evicted. `values` are, oldest first, once they exceed `MAX_CACHED_BYTES`."""

    def __init__(self) -> None:
        self.pinned_values: dict[Hashable, Any] = {}
        self.values: dict[Hashable, Any] = {}
        self._bytes_by_key: dict[Hashable, int] = {}
        self._total_bytes = 0
        self._lock = threading.Lock()

    def store_value(self, key: Hashable, value: Any) -> None:
        """Add `value` to `values` under `key`, and evict others as needed."""
        size_bytes = ITEM_OVERHEAD_BYTES + _count_bytes(value)
        with self._lock:
            self._total_bytes += size_bytes - self._bytes_by_key.pop(key, 0)
            self.values.pop(key, None)
            while self.values and self._total_bytes > MAX_CACHED_BYTES:
                oldest_key = next(iter(self.values))
                self._total_bytes -= self._bytes_by_key.pop(oldest_key)
                del self.values[oldest_key]
            self.values[key], self._bytes_by_key[key] = value, size_bytes


def _count_bytes(value: Any) -> int:
    """Return the `nbytes` of `value`, or the total of its items if it is a tuple, or else 0."""
    return getattr(value, "nbytes", 0) or (sum(map(_count_bytes, value)) if isinstance(value, tuple) else 0)
