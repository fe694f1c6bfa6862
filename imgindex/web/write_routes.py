"""The routes that add, update and remove keys. A key is only a name here: no file is read or deleted."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

import imgindex
from imgindex.web import schemas
from imgindex.web.access_control import require_write_access
from imgindex.web.cancellation import run_while_connected
from imgindex.web.parameters import parse_json_object
from imgindex.web.schemas import AsciiJsonResponse, decode_image_id, encode_image_id
from imgindex.web.uploads import UPLOAD_OPENAPI, read_upload
from imgindex.web.worker_processes import get_worker_processes

MAX_METADATA_BODY_BYTES = 1 << 20  # above 64 KiB of metadata with every character escaped
_JSON_OPENAPI = {
    "requestBody": {"required": True, "content": {"application/json": {"schema": {"type": "object"}}}}
}


@dataclass(frozen=True)
class PutResult:
    """What a PUT did. If it was "skipped", `existing_key` and `existing_id` name the image's copy."""

    outcome: Literal["added", "updated", "unchanged", "skipped"]
    existing_key: str | None = None
    existing_id: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {"outcome": self.outcome, "existing_key": self.existing_key, "existing_id": self.existing_id}


@dataclass(frozen=True)
class DuplicateProblem(schemas.Problem):
    """`existing_key` and `existing_id` name the indexed copy of the image."""

    existing_key: str
    existing_id: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON object."""
        return {**super().to_json(), "existing_key": self.existing_key, "existing_id": self.existing_id}


def create_router(index: imgindex.Index) -> APIRouter:
    """Return the `/api` routes that change `index`. Each responds once its change is durable."""
    api = APIRouter(
        prefix="/api",
        responses={"4XX": {"model": schemas.Problem}},
        dependencies=[Depends(require_write_access)],
    )
    write_pool = ThreadPoolExecutor(1, "imgindex-write")  # the index admits one writer at a time

    @api.put(
        "/images/{id}",
        response_model=PutResult,
        responses={201: {"model": PutResult}, 409: {"model": DuplicateProblem}},
        openapi_extra=UPLOAD_OPENAPI,
    )
    async def put_image(
        request: Request,
        id: str,
        metadata: Annotated[str | None, Query(description="Fields to merge, as a JSON object.")] = None,
        on_duplicate: Literal["add", "skip", "raise"] = "add",
    ) -> Response:
        """Store the image file in the request body under `id`, as `Index.add_images` does.

        For a copy of another key's image, `on_duplicate` says whether to add it, skip it, or respond 409.
        """
        key, fields = _decode_key(id), parse_json_object("metadata", metadata)
        async with read_upload(request) as content:
            signature = await get_worker_processes().call_method(
                request, index.path, "describe", {"image": content}
            )
        del content  # it has left the budget, and the write may be queued

        def add_image() -> Response:
            """Commit the signature, and return the response for the outcome."""
            try:
                report = index.add_images([(key, signature, fields)], on_duplicate=on_duplicate)
            except imgindex.DuplicateError as error:
                existing_id = encode_image_id(error.existing_key)
                return AsciiJsonResponse(DuplicateProblem(str(error), error.existing_key, existing_id), 409)
            if report.skipped and (existing_key := report.skipped[0].existing_key):
                return AsciiJsonResponse(PutResult("skipped", existing_key, encode_image_id(existing_key)))
            if report.added:
                return AsciiJsonResponse(PutResult("added"), 201)
            return AsciiJsonResponse(PutResult("updated" if report.updated else "unchanged"))

        return await run_while_connected(request, write_pool, add_image)

    @api.patch("/images/{id}", response_model=schemas.Image, openapi_extra=_JSON_OPENAPI)
    async def patch_image(request: Request, id: str, replace: bool = False) -> Response:
        """Merge the JSON object in the request body into the metadata of `id`, or `replace` all of that."""
        key = _decode_key(id)
        async with read_upload(request) as content:
            if len(content) > MAX_METADATA_BODY_BYTES:
                raise HTTPException(413, f"the body is over the limit of {MAX_METADATA_BODY_BYTES:,} bytes")
            fields = parse_json_object("the body", content)

        def update_metadata() -> Response:
            """Commit the fields, and return the response with the image."""
            index.update_metadata(key, fields, replace=replace)
            return AsciiJsonResponse(schemas.make_image(index, key))

        return await run_while_connected(request, write_pool, update_metadata)

    @api.delete("/images/{id}", status_code=204)
    async def delete_image(request: Request, id: str) -> None:
        """Remove the key of `id` from the index. Its file, if any, stays."""
        key = _decode_key(id)
        if not await run_while_connected(request, write_pool, index.remove, [key]):
            raise imgindex.UnknownKeyError(f"the index has no key {key!r}")

    return api


def _decode_key(image_id: str) -> str:
    """Return the key of `image_id`. Raises `UsageError` unless that is its exact encoding.

    Base64 decoding skips foreign characters, so a key sent unencoded could otherwise name another key.
    """
    with suppress(imgindex.UnknownKeyError):
        if encode_image_id(key := decode_image_id(image_id)) == image_id.rstrip("="):
            return key
    raise imgindex.UsageError(f"id must be a UTF-8 key in URL-safe Base64, got {image_id!r:.80}")
