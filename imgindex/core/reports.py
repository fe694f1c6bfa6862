"""Reports of operations. They are separate from `results`, because an error can carry one."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Skipped:
    """A file or item that an operation did not process, and the reason."""

    path: str  # or the key, for `add_images`
    reason: str
    named: bool = False  # given directly, not found in a directory
    extra: str | None = None  # the optional dependency that would have read it
    existing_key: str | None = None  # the key that holds a copy, with `on_duplicate="skip"`

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "path": self.path,
            "reason": self.reason,
            "named": self.named,
            "extra": self.extra,
            "existing_key": self.existing_key,
        }


@dataclass
class AddReport:
    """The number of images with each outcome of an add."""

    added: int = 0
    unchanged: int = 0
    updated: int = 0
    moved: int = 0
    pruned: int = 0
    ignored: int = 0  # files that are not images
    skipped: list[Skipped] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "added": self.added,
            "unchanged": self.unchanged,
            "updated": self.updated,
            "moved": self.moved,
            "pruned": self.pruned,
            "ignored": self.ignored,
            "skipped": [skipped.to_json() for skipped in self.skipped],
        }


@dataclass
class BackfillReport:
    """The result of `Index.backfill`."""

    updated: int = 0  # files whose pending values were computed
    offline: int = 0  # files that are missing, or on an unmounted volume
    skipped: list[Skipped] = field(default_factory=list)  # unreadable, or changed since they were added
    pending: dict[str, int] = field(default_factory=dict)  # afterwards, as in `Info`

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "updated": self.updated,
            "offline": self.offline,
            "skipped": [skipped.to_json() for skipped in self.skipped],
            "pending": self.pending,
        }


@dataclass(frozen=True)
class EmbedReport:
    """The result of `Index.embed_images`."""

    model: str
    embedded: int  # keys that were given a vector
    missing: int  # keys that still have none
    offline: int = 0  # files that are missing, or on an unmounted volume
    skipped: list[Skipped] = field(default_factory=list)  # unreadable, or changed since they were added

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "model": self.model,
            "embedded": self.embedded,
            "missing": self.missing,
            "offline": self.offline,
            "skipped": [skipped.to_json() for skipped in self.skipped],
        }


@dataclass(frozen=True)
class Outlier:
    """One result of `Index.find_outliers`. The labels are None without its `label_field`."""

    key: str
    score: float  # the mean distance from its neighbors or, for a label, the vote against it from 0 to 1
    label: Any = None
    suggested_label: Any = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "key": self.key,
            "score": self.score,
            "label": self.label,
            "suggested_label": self.suggested_label,
        }


@dataclass(frozen=True)
class CheckReport:
    """The result of `Index.check`."""

    problems: list[str]
    lost: list[str]  # keys whose signatures are damaged, and which must be added again
    repaired: bool = False
    # If `data.mdb` was replaced: the counts of "signatures" and of each column group's records that were
    # recovered, and a description of each thing that was not.
    recovered: dict[str, int] = field(default_factory=dict)
    unrecovered: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the check found no problems."""
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "ok": self.ok,
            "problems": self.problems,
            "lost": self.lost,
            "repaired": self.repaired,
            "recovered": self.recovered,
            "unrecovered": self.unrecovered,
        }


@dataclass(frozen=True)
class TrashedFile:
    """A redundant file that was moved, or that would be."""

    key: str
    primary: str  # the key of the file that is kept
    bytes: int
    reason: str  # why it is redundant
    destination: str | None = None  # its new path; None for the system's trash, and before the move

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "key": self.key,
            "primary": self.primary,
            "bytes": self.bytes,
            "reason": self.reason,
            "destination": self.destination,
        }


@dataclass
class TrashReport:
    """The result of `Index.trash_duplicates`."""

    moved: list[TrashedFile] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)  # not redundant, or not safe to move
    failed: list[Skipped] = field(default_factory=list)  # the file system returned an error
    pruned: list[str] = field(default_factory=list)  # keys whose files an interrupted run had moved
