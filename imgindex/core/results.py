"""What the library returns. Each `to_json` gives the object that `--json` prints, whose keys are fixed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from imgindex.core.metadata import Metadata, decode_metadata
from imgindex.core.settings import Settings

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom, in pixels
Relation = Literal["identical", "copy", "similar"]
Status = Literal["keep", "redundant", "unverified"]


class _NotebookDisplay:
    """A result that a notebook displays as thumbnails, once its index directory is set.

    Subclasses store the directory in a slot, which comparison, `vars` and pickling ignore.
    """

    __slots__ = ()

    html_renderer: ClassVar[Callable[[object, Path], str | None]]  # set by `imgindex`, from a higher layer

    def _with_index_directory(self, index_directory: Path) -> Self:
        """Set the `index_directory` from which thumbnails are loaded, and return this result."""
        object.__setattr__(self, "_index_directory", index_directory)
        return self

    def __getstate__(self) -> object:
        """Return the attributes to pickle, which exclude the index directory."""
        return vars(self) or None

    def _repr_html_(self) -> str | None:
        """Return HTML for a notebook, or None if the result is to be shown as plain text."""
        index_directory = getattr(self, "_index_directory", None)
        return _NotebookDisplay.html_renderer(self, index_directory) if index_directory else None


def set_html_renderer(renderer: Callable[[object, Path], str | None]) -> None:
    """Make notebooks display results as `renderer(result, index_directory)`: HTML, or None for plain text."""
    _NotebookDisplay.html_renderer = renderer


def merge_file_metadata(stored: Metadata | None, width: int, height: int, size_bytes: int) -> Metadata:
    """Return the `stored` file metadata, if any, together with `width`, `height` and `size_bytes`."""
    return (stored or {}) | {"width": width, "height": height, "bytes": size_bytes}


@dataclass(init=False)  # not frozen, which would cost a tenth of a search by layout
class Match:
    """One result of a query. `width` and `height` are those of the upright image, in pixels.

    `rectangle` is the part of the upright query that a copy matches, and None for a similar image.
    """

    __slots__ = (
        "_file_metadata",
        "_size_bytes",
        "distance",
        "height",
        "key",
        "metadata",
        "rectangle",
        "relation",
        "width",
    )

    key: str
    distance: float
    relation: Relation
    metadata: Metadata
    width: int
    height: int
    rectangle: Rectangle | None

    def __init__(
        self,
        key: str,
        distance: float,
        relation: Relation,
        metadata: Metadata,
        width: int = 0,
        height: int = 0,
        size_bytes: int = 0,
        encoded_file_metadata: bytes = b"",
    ) -> None:
        """Set the fields. `size_bytes` and the JSON `encoded_file_metadata` are kept for `file_metadata`."""
        self.key, self.distance, self.relation = key, distance, relation
        self.metadata, self.width, self.height = metadata, width, height
        self._size_bytes, self.rectangle = size_bytes, None
        self._file_metadata: bytes | Metadata = encoded_file_metadata

    @property
    def file_metadata(self) -> Metadata:
        """What the file says about itself. It is decoded on first use, which most queries never make."""
        fields = self._file_metadata
        if isinstance(fields, bytes):
            fields = merge_file_metadata(decode_metadata(fields), self.width, self.height, self._size_bytes)
            self._file_metadata = fields
        return fields

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "key": self.key,
            "distance": self.distance,
            "relation": self.relation,
            "metadata": self.metadata,
            "width": self.width,
            "height": self.height,
            "rectangle": self.rectangle and list(self.rectangle),
            "file_metadata": self.file_metadata,
        }


class Matches(list[Match], _NotebookDisplay):
    """A query's matches, best first."""

    __slots__ = ("__dict__", "_index_directory")

    error: str | None = None  # why the image could not be read, from `query_many(on_error="report")`


@dataclass(frozen=True)
class ImageFile:
    """A path that `find_images` yields."""

    path: str  # absolute, with links unresolved
    named: bool  # given directly, not found in a directory
    error: str | None  # why it cannot be read


@dataclass(frozen=True)
class Entry:
    """A key with its image's size in pixels and bytes, and its metadata."""

    key: str
    width: int
    height: int
    bytes: int  # 0 for an image that was given as pixels
    metadata: Metadata
    is_file: bool  # added by path, not under an application's key
    file_metadata: Metadata = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "key": self.key,
            "width": self.width,
            "height": self.height,
            "bytes": self.bytes,
            "metadata": self.metadata,
            "is_file": self.is_file,
            "file_metadata": self.file_metadata,
        }


@dataclass(frozen=True)
class Member:
    """One image in a group of duplicates."""

    key: str
    relation: Literal["primary", "identical", "copy"]  # "primary" for the first member, else relative to it
    distance: float
    width: int
    height: int
    bytes: int
    status: Status
    reason: str  # one line that explains `status`
    metadata: Metadata
    file_metadata: Metadata = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "key": self.key,
            "relation": self.relation,
            "distance": self.distance,
            "width": self.width,
            "height": self.height,
            "bytes": self.bytes,
            "status": self.status,
            "reason": self.reason,
            "metadata": self.metadata,
            "file_metadata": self.file_metadata,
        }


@dataclass(frozen=True)
class Group:
    """Copies of one image, with the primary first."""

    members: list[Member]

    @property
    def keys(self) -> list[str]:
        """The members' keys, in order."""
        return [member.key for member in self.members]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {"keys": self.keys, "members": [member.to_json() for member in self.members]}


@dataclass(frozen=True)
class Cluster(_NotebookDisplay):
    """One cluster of a cut through the dendrogram."""

    __slots__ = ("__dict__", "_index_directory")

    cluster: int  # from 1, largest first
    size: int
    representative: str
    keys: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "cluster": self.cluster,
            "size": self.size,
            "representative": self.representative,
            "keys": self.keys,
        }


class Clusters(list[Cluster], _NotebookDisplay):
    """A cut through the dendrogram."""

    __slots__ = ("__dict__", "_index_directory")


@dataclass(frozen=True)
class Node:
    """A node of the dendrogram. Its id is valid until the index next changes."""

    id: int
    size: int  # in distinct images
    information_loss: float  # bits lost by the merge that made it
    representative: str


@dataclass(frozen=True)
class Branch:
    """A dendrogram node with its ancestors, its children and one page of its keys."""

    node: Node
    ancestors: list[Node]  # the path from the root
    children: list[Node]
    keys: list[str]  # one page of the images below it, each by its first key


@dataclass(frozen=True)
class TreeLevel:
    """Statistics for one depth of the cluster tree."""

    level: int  # depth below the root
    side: int  # of the finest centroids at that depth
    clusters: int

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {"level": self.level, "side": self.side, "clusters": self.clusters}


@dataclass(frozen=True)
class Info:
    """The result of `Index.info`."""

    path: str
    images: int  # keys
    distinct: int  # signatures in use
    removed: int  # signatures that `compact` would reclaim
    bytes: int
    format_version: int
    signature_version: int
    settings: Settings
    tree: list[TreeLevel]
    pending: dict[str, int]  # the number of values that are not yet computed, by name
    model: str | None = None  # the source of the vectors. Without one, the next two fields are None too.
    vector_width: int | None = None
    missing_vectors: int | None = None  # keys without a vector

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {
            "path": self.path,
            "images": self.images,
            "distinct": self.distinct,
            "removed": self.removed,
            "bytes": self.bytes,
            "format_version": self.format_version,
            "signature_version": self.signature_version,
            "settings": self.settings.to_json(),
            "tree": [level.to_json() for level in self.tree],
            "pending": self.pending,
            "model": self.model,
            "vector_width": self.vector_width,
            "missing_vectors": self.missing_vectors,
        }
