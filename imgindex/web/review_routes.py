"""The routes that review one group of duplicates. Each reads the files as they are at that moment."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Response

import imgindex
from imgindex.web import schemas
from imgindex.web.access_control import require_write_access
from imgindex.web.api import MAX_ID_LIST_BYTES, MAX_RESULTS
from imgindex.web.schemas import AsciiJsonResponse, decode_image_id

ImageIds = Annotated[list[str], Body(min_length=1, max_length=MAX_RESULTS)]
KeptId = Annotated[str, Body(description="The id of the file to keep.")]
Flag = Annotated[bool, Body(strict=True)]


@dataclass(frozen=True)
class TrashResult:
    """The files that were moved, or would be, and those that stay, each with the reason."""

    moved: list[imgindex.TrashedFile]
    skipped: list[imgindex.Skipped]

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {
            "moved": [file.to_json() for file in self.moved],
            "skipped": [file.to_json() for file in self.skipped],
        }


def create_router(index: imgindex.Index) -> APIRouter:
    """Return the review routes for `index`."""
    api = APIRouter(
        prefix="/api/duplicates",
        responses={"4XX": {"model": schemas.Problem}},
        max_body_size=MAX_ID_LIST_BYTES,
    )
    require_write = Depends(require_write_access)

    @api.post("/verify", response_model=list[schemas.Member])
    def verify_group(keep: KeptId, ids: ImageIds) -> Response:
        """Return `keep`, then each of `ids` with its status relative to `keep`. Nothing is changed."""
        group = index.verify_group(decode_image_id(keep), map(decode_image_id, ids))
        return AsciiJsonResponse(schemas.build_members(index, group))

    @api.post("/distinct", status_code=204, dependencies=[require_write])
    def mark_distinct(ids: ImageIds, undo: Flag = False) -> None:
        """Record that no two of `ids` are duplicates, or `undo` that.

        A new mark is refused if a file has changed since it was indexed, since it would mark other content.
        """
        keys = [*map(decode_image_id, ids)]
        for key in () if undo else keys:
            if index.get_file_state(key) == "changed":
                raise imgindex.UsageError(f"{key!r} has changed since it was indexed: add it again")
        index.mark_distinct(keys, undo=undo)

    @api.post("/trash", response_model=TrashResult, dependencies=[require_write])
    def trash_duplicates(keep: KeptId, ids: ImageIds, confirm: Flag = False) -> Response:
        """List those of `ids` that are redundant to `keep`. With `confirm`, move them to the trash."""
        report = index.trash_duplicates(
            map(decode_image_id, ids), keep=decode_image_id(keep), dry_run=not confirm
        )
        return AsciiJsonResponse(TrashResult(report.moved, report.skipped + report.failed))

    return api
