"""Column groups: per-image features that are stored beside the base record, and can be added later."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from imgindex.features.extraction import SourceImage

type Parameters = Mapping[str, Any]  # MessagePack values, such as a model's name and width

SUPPLIED_VERSION = 0  # of a record that the user supplied: it is primary data, and is never recomputed


class State(IntEnum):
    """The state of a row's value in a column group."""

    PENDING = 0  # not yet computed: the row has no record
    PRESENT = 1
    ABSENT = 2  # the image has no such feature
    FAILED = 3  # the computation raised `ImageError`; it is retried only by a later version


@dataclass(frozen=True)
class ColumnGroup:
    """The definition of a column group. Its functions run on workers, so they must be picklable."""

    name: str
    # From 1. Incrementing it makes the backfill replace the stored records. Other columns need another name.
    version: int
    # Returns the columns, as a structured dtype without "row", "version", "state" or "checksum".
    make_dtype: Callable[[Parameters], np.dtype[np.void]]
    # Returns each column's value by name, or None if the image has no such feature.
    compute: Callable[[SourceImage, Parameters], Mapping[str, Any] | None]
    # Returns False if only the user can supply values, or if a dependency is missing. Rows then stay pending.
    can_compute: Callable[[Parameters], bool] = lambda _: True
    # If given, every index has the group. Otherwise `IndexEditor.create_group` adds it to one.
    default_parameters: Parameters | None = None


COLUMN_GROUPS: list[ColumnGroup] = []
