"""The routes that list images by directory or by filter, and report the state of their files."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Response

import imgindex
from imgindex.formatting.escaping import escape_unprintable
from imgindex.web import schemas
from imgindex.web.api import MAX_ID_LIST_BYTES, MAX_RESULTS, Filters
from imgindex.web.schemas import AsciiJsonResponse, decode_image_id, encode_image_id

Offset = Annotated[int, Query(ge=0, lt=1 << 32)]
Limit = Annotated[int, Query(ge=0, le=MAX_RESULTS)]


@dataclass(frozen=True)
class DirectoryPath:
    """`id` encodes the path as an image's id encodes its key. `label` is the path escaped for display."""

    id: str
    label: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {"id": self.id, "label": self.label}


@dataclass(frozen=True)
class Subdirectory(DirectoryPath):
    """`size` counts its keys at any depth, and `sample` is the first of them."""

    size: int
    sample: schemas.Image

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {**super().to_json(), "size": self.size, "sample": self.sample.to_json()}


@dataclass(frozen=True)
class Directory(DirectoryPath):
    """One page of a directory's `item_count` items: its subdirectories, then its images."""

    ancestors: list[DirectoryPath]
    item_count: int
    subdirectories: list[Subdirectory]
    images: list[schemas.Image]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            **super().to_json(),
            "ancestors": [ancestor.to_json() for ancestor in self.ancestors],
            "item_count": self.item_count,
            "subdirectories": [subdirectory.to_json() for subdirectory in self.subdirectories],
            "images": [image.to_json() for image in self.images],
        }


@dataclass(frozen=True)
class FileStatus:
    """The state of an image's file. `thumbnail` changes with the image's indexed content."""

    id: str
    state: imgindex.FileState
    thumbnail: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {"id": self.id, "state": self.state, "thumbnail": self.thumbnail}


def create_router(index: imgindex.Index) -> APIRouter:
    """Return the `/api` routes that list the entries of `index`."""
    api = APIRouter(
        prefix="/api", responses={"4XX": {"model": schemas.Problem}}, max_body_size=MAX_ID_LIST_BYTES
    )

    @api.get("/images", response_model=list[schemas.Image])
    def list_images(filters: Filters, offset: Offset = 0, limit: Limit = 60) -> Response:
        """Return `limit` of the images that match `filters`, from `offset`, sorted by key."""
        keys = index.keys(offset=offset, limit=limit, **filters)
        return AsciiJsonResponse(schemas.make_images(index, keys))

    @api.get("/directory", response_model=Directory)
    def list_directory(
        id: Annotated[str, Query(description="A directory's id, or an image's. Default: the root.")] = "",
        offset: Offset = 0,
        limit: Limit = 60,
    ) -> Response:
        """Return `limit` items from `offset` of the directory that is, or contains, `id`."""
        path = decode_image_id(id)
        path = path[: max(path.rfind("/"), path.rfind(os.sep)) + 1]
        directory = index.list_directory(path or None, offset=offset, limit=limit)
        ancestors = [DirectoryPath(*_encode_path(ancestor)) for ancestor in directory.ancestors]
        subdirectories = [
            Subdirectory(*_encode_path(subdirectory.path), subdirectory.key_count, sample)
            for subdirectory in directory.subdirectories
            for sample in schemas.make_images(index, [subdirectory.first_key])
        ]
        images = schemas.make_images(index, directory.keys)
        return AsciiJsonResponse(
            Directory(*_encode_path(directory.path), ancestors, directory.item_count, subdirectories, images)
        )

    @api.post("/file-states", response_model=list[FileStatus])
    def get_file_states(ids: Annotated[list[str], Body(embed=True, max_length=MAX_RESULTS)]) -> Response:
        """Return the current state of the file of each of `ids`, omitting those not in the index."""
        return AsciiJsonResponse(
            [
                FileStatus(image.id, state, image.thumbnail)
                for image in schemas.make_images(index, map(decode_image_id, ids))
                if (state := index.get_file_state(image.key))
            ]
        )

    return api


def _encode_path(path: str) -> tuple[str, str]:
    """Return the id and the label of the directory `path`."""
    return encode_image_id(path), escape_unprintable(path)
