"""The API's response types. The OpenAPI schemas are generated from these classes."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Literal

from fastapi.responses import JSONResponse

import imgindex
from imgindex import Relation
from imgindex import Status as MemberStatus
from imgindex.formatting.escaping import escape_unprintable
from imgindex.formatting.labels import abbreviate_key
from imgindex.plots.mixture_ellipses import Ellipse, compute_ellipses
from imgindex.plots.thumbnails import make_data_url, render_pyramid
from imgindex.web.public_index import filter_file_metadata


@dataclass(frozen=True)
class Measure:
    name: str
    label: str
    description: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object with fixed keys."""
        return {"name": self.name, "label": self.label, "description": self.description}


@dataclass(frozen=True)
class Status:
    images: int
    max_upload_bytes: int
    measures: list[Measure]
    writable: bool
    revision: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            "images": self.images,
            "max_upload_bytes": self.max_upload_bytes,
            "measures": [measure.to_json() for measure in self.measures],
            "writable": self.writable,
            "revision": self.revision,
        }


@dataclass(frozen=True)
class Problem:
    detail: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {"detail": self.detail}


@dataclass(frozen=True)
class Image:
    """`id` encodes the key for URLs. `label` is the key escaped for display, and `name` abbreviates it."""

    id: str
    key: str
    label: str
    name: str
    width: int
    height: int
    bytes: int
    metadata: dict[str, Any]
    file_metadata: dict[str, Any]
    thumbnail: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            "id": self.id,
            "key": self.key,
            "label": self.label,
            "name": self.name,
            "width": self.width,
            "height": self.height,
            "bytes": self.bytes,
            "metadata": self.metadata,
            "file_metadata": self.file_metadata,
            "thumbnail": self.thumbnail,
        }


@dataclass(frozen=True)
class Match(Image):
    distance: float
    relation: Relation
    rectangle: list[int] | None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            **super().to_json(),
            "distance": self.distance,
            "relation": self.relation,
            "rectangle": self.rectangle,
        }


@dataclass(frozen=True)
class Member(Image):
    """An image in a group of duplicates. Only one whose `status` is "redundant" is safe to delete."""

    distance: float
    relation: Literal["primary", "identical", "copy"]
    status: MemberStatus
    reason: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            **super().to_json(),
            "distance": self.distance,
            "relation": self.relation,
            "status": self.status,
            "reason": self.reason,
        }


@dataclass(frozen=True)
class Signature:
    """The pyramid's levels as PNG data URLs, 1x1 first, and the mixture's Gaussians, largest first."""

    width: int
    height: int
    pyramid: list[str]
    mixture: list[Ellipse]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            "width": self.width,
            "height": self.height,
            "pyramid": self.pyramid,
            "mixture": [ellipse.to_json() for ellipse in self.mixture],
        }


@dataclass(frozen=True)
class Node:
    """`size` counts distinct images. `samples` represent its subtrees, and are set for children only."""

    id: str
    size: int
    information_loss: float
    representative: Image
    samples: list[Image]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            "id": self.id,
            "size": self.size,
            "information_loss": self.information_loss,
            "representative": self.representative.to_json(),
            "samples": [image.to_json() for image in self.samples],
        }


@dataclass(frozen=True)
class Branch:
    """`moved` is true if the index has changed, and `node` is the closest match to the requested node."""

    node: Node | None
    moved: bool
    ancestors: list[Node]
    children: list[Node]
    images: list[Image]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            "node": self.node.to_json() if self.node else None,
            "moved": self.moved,
            "ancestors": [node.to_json() for node in self.ancestors],
            "children": [node.to_json() for node in self.children],
            "images": [image.to_json() for image in self.images],
        }


@dataclass(frozen=True)
class ScanEvent:
    """One line of a duplicate scan. Exactly one field is present."""

    progress: imgindex.Progress | None = None
    group: list[Member] | None = None
    left_out: imgindex.Skipped | None = None
    error: str | None = None
    done: bool | None = None


def encode_json(content: Any) -> bytes:
    """Return `content` as ASCII JSON, because UTF-8 cannot encode the lone surrogates in some keys."""
    return json.dumps(content, default=methodcaller("to_json"), separators=(",", ":")).encode()


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Return the response body: `content` as ASCII JSON."""
        return encode_json(content)


def encode_image_id(key: str) -> str:
    """Return the image id of `key`: its UTF-8 bytes in unpadded URL-safe Base64."""
    return base64.urlsafe_b64encode(key.encode("utf-8", "surrogatepass")).decode().rstrip("=")


def decode_image_id(image_id: str) -> str:
    """Return the key that `image_id` encodes. Raises `UnknownKeyError` if it is malformed."""
    try:
        return base64.urlsafe_b64decode(image_id + "==").decode("utf-8", "surrogatepass")
    except ValueError as error:
        raise imgindex.UnknownKeyError(
            f"id must be a key in URL-safe Base64, got {image_id!r:.80}"
        ) from error


def make_image(index: imgindex.Index, key: str) -> Image:
    """Return the `Image` for `key` in `index`. Raises `UnknownKeyError` if there is none."""
    # New content gets a new thumbnail URL, so caching is safe.
    content_version = index.signature(key).content_id[-6:].hex()
    entry = index.get(key)
    if entry is None:
        raise imgindex.UnknownKeyError(f"{key!r} has just been removed")
    image_id = encode_image_id(key)
    entry_fields = entry.width, entry.height, entry.bytes, entry.metadata, entry.file_metadata
    return Image(
        image_id,
        key,
        escape_unprintable(key),
        abbreviate_key(key),
        *entry_fields,
        f"api/images/{image_id}/thumbnail?v={content_version}",
    )


def make_images(index: imgindex.Index, keys: Iterable[str]) -> list[Image]:
    """Return an `Image` for each of `keys`, skipping any that a writer has removed from `index`."""
    images = []
    for key in keys:
        try:
            images.append(make_image(index, key))
        except imgindex.UnknownKeyError:
            continue
    return images


def make_matches(index: imgindex.Index, matches: Iterable[imgindex.Match]) -> list[Match]:
    """Return the response records of `matches`, skipping any that a writer has removed from `index`.

    The fields are those that were searched, even if a later commit has changed the entry.
    """
    return [
        Match(
            image.id,
            image.key,
            image.label,
            image.name,
            match.width,
            match.height,
            match.file_metadata.get("bytes", 0),
            match.metadata,
            filter_file_metadata(index, match.file_metadata),
            image.thumbnail,
            match.distance,
            match.relation,
            list(match.rectangle) if match.rectangle else None,
        )
        for match in matches
        for image in make_images(index, [match.key])
    ]


def build_members(index: imgindex.Index, group: imgindex.Group) -> list[Member]:
    """Return the records of `group`'s members, skipping any that a writer has removed from `index`."""
    return [
        Member(
            **vars(image),
            distance=member.distance,
            relation=member.relation,
            status=member.status,
            reason=member.reason,
        )
        for member in group.members
        for image in make_images(index, [member.key])
    ]


def make_signature(signature: imgindex.Signature) -> Signature:
    """Return the response record of `signature`: its pyramid as PNG data URLs, its mixture as ellipses."""
    levels = [make_data_url(level, "png") for level in render_pyramid(signature)]
    return Signature(signature.width, signature.height, levels, compute_ellipses(signature))
