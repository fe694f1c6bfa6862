"""The conditions of a filter. Each has two forms that agree: on a single entry, and on a block of entries.

A condition on a pending field is false, even if it is negated. No condition negates another, so a filter
matches a pending entry only if it would match whatever the file turns out to hold.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from imgindex.storage import catalog
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.fields.blocks import Block
from imgindex.storage.fields.columns import is_number
from imgindex.storage.fields.names import ABSENT, DIRECTORY_FIELD, FILE_METADATA, PENDING_FIELD, Field
from imgindex.storage.filters.predicates import Exists, Predicate, StartsWith
from imgindex.storage.transactions import Snapshot

Mask = NDArray[np.bool_]

EARTH_RADIUS_KM = 6371.0088  # the mean radius
_COORDINATE_FIELDS = Field(FILE_METADATA, "latitude"), Field(FILE_METADATA, "longitude")


class Condition(Protocol):
    @property
    def description(self) -> str:
        """The condition as a message names it."""

    def get_fields(self) -> list[Field]:
        """Return the fields that the condition reads."""

    def matches_entry(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether `entry` of `snapshot` satisfies the condition."""

    def compute_mask(self, block: Block) -> Mask:
        """Return whether the entry at each position of `block` satisfies the condition."""


def _compute_field_mask(block: Block, tested_field: Field, predicate: Predicate) -> Mask:
    """Return whether each entry of `block` has `tested_field`, with a value that passes `predicate`."""
    mask = np.zeros(len(block.rows), bool)
    if column := block.read_column(tested_field):
        for positions in predicate.select_positions(column):
            mask[positions.astype(np.intp)] = True  # NumPy's own cast of an index is slower
    return mask


@dataclass(frozen=True)
class FieldCondition:
    """`tested_field` is present and passes `predicate` or, if `is_negated`, is absent or fails it."""

    tested_field: Field
    predicate: Predicate
    is_negated: bool
    description: str = field(compare=False)

    def get_fields(self) -> list[Field]:
        """Return the tested field."""
        return [self.tested_field]

    def matches_entry(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether `entry` of `snapshot` satisfies the condition."""
        if entry.file_metadata is None and self.tested_field.can_be_pending:
            return False
        value = self.tested_field.get_value(snapshot, entry)
        return (value is not ABSENT and self.predicate.matches_value(value)) != self.is_negated

    def compute_mask(self, block: Block) -> Mask:
        """Return whether each entry of `block` satisfies the condition."""
        mask = _compute_field_mask(block, self.tested_field, self.predicate)
        if self.is_negated and self.tested_field.can_be_pending:
            mask |= _compute_field_mask(block, PENDING_FIELD, Exists())
        return ~mask if self.is_negated else mask


@dataclass(frozen=True)
class UnderCondition:
    """The key is one of `keys`, or starts with one of the prefixes of `directories`."""

    keys: tuple[str, ...]
    directories: StartsWith
    description: str = field(compare=False)

    def get_fields(self) -> list[Field]:
        """Return the directory field."""
        return [DIRECTORY_FIELD]

    def matches_entry(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether the key of `entry` satisfies the condition. `snapshot` is unused."""
        return entry.key in self.keys or self.directories.matches_value(entry.key)

    def compute_mask(self, block: Block) -> Mask:
        """Return whether each entry of `block` satisfies the condition."""
        mask = _compute_field_mask(block, DIRECTORY_FIELD, self.directories)
        for key in self.keys:
            entry = catalog.find_entry(block.snapshot, key)
            if entry and (position := block.find_position(entry)) is not None:
                mask[position] = True
        return mask


@dataclass(frozen=True)
class NearCondition:
    """The file's GPS position is within `radius_km` of a point, along a great circle."""

    latitude: float
    longitude: float
    radius_km: float

    @property
    def description(self) -> str:
        """The condition as a message names it."""
        return f"near {self.latitude},{self.longitude},{self.radius_km}"

    def get_fields(self) -> list[Field]:
        """Return the latitude and longitude fields."""
        return list(_COORDINATE_FIELDS)

    def matches_entry(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether `entry` of `snapshot` has a position within the radius."""
        coordinates = [coordinate_field.get_value(snapshot, entry) for coordinate_field in _COORDINATE_FIELDS]
        return all(map(is_number, coordinates)) and bool(self._is_within_radius(*coordinates))

    def compute_mask(self, block: Block) -> Mask:
        """Return whether each entry of `block` has a position within the radius."""
        coordinates = np.full((2, len(block.rows)), np.nan)
        for values, coordinate_field in zip(coordinates, _COORDINATE_FIELDS, strict=True):
            if column := block.read_column(coordinate_field):
                values[column.number_positions] = column.numbers
        return self._is_within_radius(*coordinates)

    def _is_within_radius(self, latitude: Any, longitude: Any) -> Mask:
        """Return whether each `latitude` and `longitude`, in degrees, is within the radius. NaN is not."""
        haversine = (
            np.sin(np.radians(latitude - self.latitude) / 2) ** 2
            + np.cos(np.radians(latitude))
            * np.cos(np.radians(self.latitude))
            * np.sin(np.radians(longitude - self.longitude) / 2) ** 2
        )
        distance_km = 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
        return np.less_equal(distance_km, self.radius_km)


@dataclass(frozen=True)
class Junction:
    """All of `conditions` hold or, if `is_any`, at least one does."""

    conditions: tuple[Condition, ...]
    is_any: bool = False

    @property
    def description(self) -> str:
        """The condition as a message names it."""
        text = (" or " if self.is_any else " and ").join(part.description for part in self.conditions)
        return text if len(self.conditions) == 1 else f"({text})"

    def get_fields(self) -> list[Field]:
        """Return the fields that any of the conditions reads."""
        return [tested_field for part in self.conditions for tested_field in part.get_fields()]

    def matches_entry(self, snapshot: Snapshot, entry: CatalogEntry) -> bool:
        """Return whether `entry` of `snapshot` satisfies the condition."""
        for part in self.conditions:
            if part.matches_entry(snapshot, entry) == self.is_any:
                return self.is_any
        return not self.is_any

    def compute_mask(self, block: Block) -> Mask:
        """Return whether each entry of `block` satisfies the condition."""
        mask = np.full(len(block.rows), not self.is_any)
        for part in self.conditions:
            mask = mask | part.compute_mask(block) if self.is_any else mask & part.compute_mask(block)
        return mask
