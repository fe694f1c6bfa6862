"""The secondary indexes: derived data that each commit keeps consistent with the records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from imgindex.indexes import descriptor_tables
from imgindex.indexes.dendrogram import incremental_update
from imgindex.indexes.dendrogram.verification import find_dendrogram_problems
from imgindex.indexes.tree import specs
from imgindex.indexes.tree.editor import TreeEditor
from imgindex.indexes.tree.verification import find_tree_problems
from imgindex.storage import keyspace
from imgindex.storage.manifest import Manifest
from imgindex.storage.transactions import Snapshot, Transaction


class RecordChanges(NamedTuple):
    """One commit's changes to the `State.PRESENT` records of a group, by ascending id.

    The id of a base record is its row. A record that is added and deleted in one commit is in neither array.
    """

    added_ids: NDArray[np.uint32]
    removed_ids: NDArray[np.uint32]  # still readable
    recluster: bool  # False if reorganizing can be left for a later commit


class SecondaryIndex(Protocol):
    """Derived data over the records of one column group."""

    @property
    def name(self) -> str:
        """The name in `check`'s report, and of its root in `Manifest.trees` if it has one."""

    @property
    def group_name(self) -> str | None:
        """The column group that it covers, or None for the base records."""

    @property
    def prefixes(self) -> tuple[bytes, ...]:
        """Its `Role.DERIVED` LMDB prefixes, which are deleted with the group."""

    def update(self, transaction: Transaction, changes: RecordChanges) -> None:
        """Apply `changes` in `transaction`. After a compaction, it starts empty and every record is added."""

    def rebuild(self, transaction: Transaction) -> None:
        """Replace its contents in `transaction` with ones built from all live records."""

    def find_problems(self, snapshot: Snapshot) -> Iterator[str]:
        """Yield a message for each way in which it differs from the records of `snapshot`."""


@dataclass(frozen=True)
class ClusterTreeIndex:
    """A cluster tree and, if it `has_dendrogram`, the dendrogram that is built on its nodes."""

    name: str
    prefixes: tuple[bytes, ...]
    make_spec: Callable[[Manifest], specs.TreeSpec]
    has_dendrogram: bool = False
    group_name: str | None = None

    def update(self, transaction: Transaction, changes: RecordChanges) -> None:
        """Apply `changes` in `transaction`."""
        tree = TreeEditor(transaction, self.make_spec(transaction.manifest))
        tree.remove_rows(changes.removed_ids)
        tree.insert_rows(changes.added_ids)
        tree.write_changes(changes.recluster)
        if self.has_dendrogram:
            changed_count = len(changes.added_ids) + len(changes.removed_ids)
            incremental_update.update_dendrogram(transaction, tree, changed_count)

    def rebuild(self, transaction: Transaction) -> None:
        """Cluster all live rows of `transaction` again."""
        spec = self.make_spec(transaction.manifest)
        tree = TreeEditor(transaction, spec)
        tree.rebuild_tree(spec.list_rows(transaction))
        tree.write_changes()
        if self.has_dendrogram:
            incremental_update.update_dendrogram(transaction, tree, 0)

    def find_problems(self, snapshot: Snapshot) -> Iterator[str]:
        """Yield a message for each way in which the tree or dendrogram differs from `snapshot`'s rows."""
        yield from find_tree_problems(snapshot, self.make_spec(snapshot.manifest))
        if self.has_dendrogram:
            yield from (f"dendrogram: {problem}" for problem in find_dendrogram_problems(snapshot))


class DescriptorTableIndex:
    """The descriptor tables. They cover deleted rows too, so they depend only on the row count."""

    name, group_name, prefixes = "copy tables", None, ()

    def update(self, transaction: Transaction, changes: RecordChanges) -> None:
        """Write the tables that `transaction` lacks. `changes` is not needed."""
        descriptor_tables.update_tables(transaction)

    def rebuild(self, transaction: Transaction) -> None:
        """Write the tables that `transaction` lacks. Rebuilding the others would give the same bytes."""
        descriptor_tables.update_tables(transaction)

    def find_problems(self, snapshot: Snapshot) -> Iterator[str]:
        """Yield a message for each way in which the tables of `snapshot` differ from its rows."""
        if [table.row_range for table in snapshot.manifest.tables] != descriptor_tables.plan_table_ranges(
            snapshot.manifest.row_count
        ):
            yield "the tables' row ranges do not match the row count"
        for table, file in zip(snapshot.manifest.tables, snapshot.row_reader.tables, strict=True):
            file.verify_size()
            if file.mapping[:] != descriptor_tables.build_table_for_rows(snapshot, table.row_range):
                yield f"{file.path} differs from its rows"


SECONDARY_INDEXES: list[SecondaryIndex] = [
    ClusterTreeIndex(
        "layout", (keyspace.LAYOUT_NODES,), lambda manifest: specs.make_layout_spec(manifest.settings)
    ),
    ClusterTreeIndex(
        "appearance",
        (keyspace.APPEARANCE_NODES, keyspace.FEATURES, keyspace.MERGES, keyspace.MODELS),
        lambda _: specs.APPEARANCE_SPEC,
        has_dendrogram=True,
    ),
    DescriptorTableIndex(),
    ClusterTreeIndex(
        "vector",
        (keyspace.VECTOR_NODES,),
        lambda _: specs.VECTOR_SPEC,
        group_name=specs.VECTOR_SPEC.group_name,
    ),
]


def get_indexes(group_name: str | None) -> list[SecondaryIndex]:
    """Return the secondary indexes over the group `group_name`, or over the base records for None."""
    return [index for index in SECONDARY_INDEXES if index.group_name == group_name]
