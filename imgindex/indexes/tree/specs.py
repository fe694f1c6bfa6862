"""The trees that an index keeps, and what each is built over."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgindex.core.settings import Settings
from imgindex.features.record import SKETCH_WEIGHT, get_pyramid_column
from imgindex.features.vectors import VECTOR_GROUP
from imgindex.indexes.tree.constants import CODED_LEVEL
from imgindex.storage import groups, keyspace
from imgindex.storage.transactions import Snapshot

# How far beyond the kth distance a candidate may lie at a level, as a fraction of the coded level's.
# Among photos, each loses about 1 in 300 of the ten nearest.
SKETCH_MARGIN, PYRAMID_MARGIN = 0.1, 0.02


@dataclass(frozen=True)
class LevelSpec:
    """A column of the record that images are compared by."""

    column: str
    side: int = 1  # the resolution that it stands for
    scale: int = 1  # converts its L1 distances to the finest level's units
    # The query's lower and upper bounds, which replace `column` on its side. Their distances are averaged.
    bounds_column: str | None = None


@dataclass(frozen=True)
class TreeSpec:
    """The parameters of one cluster tree."""

    name: str
    key_prefix: bytes
    levels: tuple[LevelSpec, ...]  # the last is the finest
    split_levels: tuple[int, ...]  # the levels that branches may cluster by, coarse to fine
    margins: dict[int, float]  # by level, for the levels at which a tree search reranks its candidates
    lower_bound_levels: tuple[int, ...]  # those for an exact search: each is a lower bound on the next
    leaf_size: int
    root_leaf_size: int
    tolerance: float
    group_name: str | None = None  # the column group whose record ids stand in for rows; None for the rows
    has_sign_codes: bool = False  # whether leaves hold `sign_codes` instead of `leaf_codes`

    @property
    def has_unbounded_fanout(self) -> bool:
        """Whether the tree follows Bhatia's rule as published, with no limit on fanout."""
        return self.leaf_size == 1

    def read_vectors(self, snapshot: Snapshot, level: int, rows: NDArray[np.uint32]) -> NDArray[np.uint8]:
        """Return the (n, W) vectors of `rows` in `snapshot`, at the level with index `level`."""
        column = self.levels[level].column
        reader = snapshot.get_group_reader(self.group_name) if self.group_name else snapshot.row_reader
        return reader.read_column(column, rows).reshape(len(rows), reader.dtype[column].itemsize)

    def list_rows(self, snapshot: Snapshot) -> NDArray[np.uint32]:
        """Return the rows of `snapshot` that the tree must contain, ascending."""
        return (
            groups.get_present_ids(snapshot, self.group_name) if self.group_name else snapshot.get_live_rows()
        )


def make_layout_spec(settings: Settings) -> TreeSpec:
    """Return the spec of the layout tree for `settings`. Its levels are the sketch, then the pyramid."""
    pixel_count, leaf_size = settings.size**2, settings.leaf_size
    levels = (
        LevelSpec("sketch", 6, pixel_count // SKETCH_WEIGHT, "sketch_bounds"),
        *(
            LevelSpec(get_pyramid_column(n), 1 << n, pixel_count >> 2 * n)
            for n in range(settings.level_count)
        ),
    )

    def select_levels(min_side: int, max_side: int = settings.size) -> tuple[int, ...]:
        """Return the indices of the pyramid levels whose side is from `min_side` to `max_side`."""
        return tuple(n for n in range(1, len(levels)) if min_side <= levels[n].side <= max_side)

    return TreeSpec(
        "layout",
        keyspace.LAYOUT_NODES,
        levels,
        split_levels=select_levels(1) if leaf_size == 1 else (CODED_LEVEL, *select_levels(8, 16)),
        margins={
            CODED_LEVEL: SKETCH_MARGIN,
            **dict.fromkeys(select_levels(16), PYRAMID_MARGIN),
            len(levels) - 1: 0,
        },
        lower_bound_levels=select_levels(4),
        leaf_size=leaf_size,
        root_leaf_size=leaf_size,
        tolerance=settings.tolerance,
    )


# The dendrogram is built on this tree. Up to the size of Goldberger's collection it is one leaf, and the
# dendrogram is agglomerated from single images, as in the paper.
APPEARANCE_SPEC = TreeSpec(
    "appearance",
    keyspace.APPEARANCE_NODES,
    (LevelSpec("appearance"),),
    split_levels=(CODED_LEVEL,),
    margins={CODED_LEVEL: 0},
    lower_bound_levels=(CODED_LEVEL,),
    leaf_size=61,
    root_leaf_size=1536,
    tolerance=0,
)

# Codes are rotated, so their L1 distance is proportional to their L2 distance, and clusters as cosine would.
VECTOR_SPEC = TreeSpec(
    "vector",
    keyspace.VECTOR_NODES,
    (LevelSpec("code"),),
    split_levels=(CODED_LEVEL,),
    margins={},
    lower_bound_levels=(),
    leaf_size=192,
    root_leaf_size=512,
    tolerance=0,
    group_name=VECTOR_GROUP.name,
    has_sign_codes=True,
)
