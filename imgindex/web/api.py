"""The API's routes. Each is a thin layer over a library call, and none takes a path to read."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from imgindex import MEASURES, Index, UsageError
from imgindex.plots.thumbnails import encode_thumbnail
from imgindex.web import branches, schemas
from imgindex.web.cancellation import run_while_connected
from imgindex.web.duplicate_scans import DuplicateScanner
from imgindex.web.parameters import parse_json_object
from imgindex.web.schemas import AsciiJsonResponse, decode_image_id
from imgindex.web.uploads import BINARY_SCHEMA, UPLOAD_OPENAPI, read_upload
from imgindex.web.worker_processes import get_worker_processes

MAX_RESULTS = 1000
MAX_ID_LIST_BYTES = 4_000_000  # of a JSON body: `MAX_RESULTS` ids of paths that are 3,000 bytes long
MAX_CONCURRENT_THUMBNAILS = 4  # bounds memory use
THUMBNAIL_MAX_AGE_SECONDS = 600

_CROP_PATTERN = "^[0-9]{1,9}(,[0-9]{1,9}){3}$"
_JPEG_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": BINARY_SCHEMA}}}
_GPS_FIELD_PATTERN = r'"file\.(latitude|longitude)"'  # in JSON, at any depth


async def _parse_filters(
    request: Request,
    under: Annotated[list[str] | None, Query(description="Only keys under any of these directories.")] = None,
    where: Annotated[str | None, Query(description="Conditions on fields, as a JSON object.")] = None,
    near: Annotated[str | None, Query(description="Only images captured within LAT,LON,KM.")] = None,
) -> dict[str, Any]:
    """Return `under`, the JSON object `where` and the numbers `near` as keyword arguments for the library.

    Refuses conditions on GPS fields if the application of `request` is public.
    """
    metadata_filter = parse_json_object("where", where)
    if request.app.state.access.public and (
        near is not None or re.search(_GPS_FIELD_PATTERN, json.dumps(metadata_filter))
    ):
        raise UsageError("near, file.latitude and file.longitude cannot be used on a public server")
    try:
        circle = None if near is None else tuple(map(float, near.split(",")))
    except ValueError:
        raise UsageError(f"near must be LAT,LON,KM, such as 48.86,2.35,10, got {near!r:.80}") from None
    return {"under": under, "where": metadata_filter, "near": circle}


Filters = Annotated[dict[str, Any], Depends(_parse_filters)]
MaxDistance = Annotated[float | None, Query(ge=0)]


async def _get_search_options(
    filters: Filters,
    k: Annotated[int, Query(ge=1, le=MAX_RESULTS)] = 10,
    by: Literal[*MEASURES] = "auto",  # type: ignore[valid-type]
    exact: bool = False,
    effort: Annotated[float, Query(gt=0, le=100)] = 1.0,
    max_distance: MaxDistance = None,
    offset: Annotated[int, Query(ge=0, le=MAX_RESULTS)] = 0,
    text: Annotated[str | None, Query(description="Words to search for, in any language.")] = None,
    negative_text: Annotated[str | None, Query(description="Words to steer away from.")] = None,
) -> dict[str, Any]:
    """Return the arguments of `Index.query` as a mapping.

    They are `k`, `by`, `exact`, `effort`, `max_distance`, `offset`, `text`, `negative_text` and `filters`.
    """
    return {
        "k": k,
        "by": by,
        "exact": exact,
        "effort": effort,
        "max_distance": max_distance,
        "offset": offset,
        "text": text,
        "negative_text": negative_text,
        **filters,
    }


SearchOptions = Annotated[dict[str, Any], Depends(_get_search_options)]


def create_router(index: Index, scanner: DuplicateScanner, max_upload_bytes: int) -> APIRouter:
    """Return the `/api` routes for `index`.

    `scanner` runs the duplicate scans, and `max_upload_bytes` limits the size of a request body.
    """
    api = APIRouter(prefix="/api", responses={"4XX": {"model": schemas.Problem}})
    # Not shared with any other route, so that a thumbnail never waits for a search.
    thumbnail_pool = ThreadPoolExecutor(MAX_CONCURRENT_THUMBNAILS, "imgindex-thumbnail")

    async def run_search(request: Request, **arguments: Any) -> Response:
        """Return the response to `request` with the matches of `Index.query(**arguments)`, from a worker."""
        matches = await get_worker_processes().call_method(request, index.path, "query", arguments)
        return await run_in_threadpool(lambda: AsciiJsonResponse(schemas.make_matches(index, matches)))

    @api.get("/status", response_model=schemas.Status)
    def status(request: Request) -> Response:
        """Return the key count, the upload limit in bytes, the measures, write mode and the revision."""
        measures = [
            schemas.Measure(measure.name, measure.label, measure.description)
            for measure in index.list_measures()
        ]
        is_writable = request.app.state.access.write
        return AsciiJsonResponse(
            schemas.Status(len(index), max_upload_bytes, measures, is_writable, index.get_revision())
        )

    @api.get("/matches", response_model=list[schemas.Match])
    async def match_text(request: Request, search_options: SearchOptions) -> Response:
        """Return ranked matches for `text`, in an index that has a model."""
        if search_options["text"] is None:
            raise UsageError("text is required: to search by an image, POST the file to this path")
        return await run_search(request, **search_options)

    @api.post("/matches", response_model=list[schemas.Match], openapi_extra=UPLOAD_OPENAPI)
    async def match_upload(
        request: Request,
        search_options: SearchOptions,
        crop: Annotated[
            str | None, Query(description="LEFT,TOP,RIGHT,BOTTOM in pixels.", pattern=_CROP_PATTERN)
        ] = None,
    ) -> Response:
        """Return ranked matches for the image file in the request body, or its `crop`. It is not stored."""
        rectangle = tuple(map(int, crop.split(","))) if crop else None
        async with read_upload(request) as content:
            return await run_search(request, image=content, crop=rectangle, **search_options)

    @api.post("/thumbnail", response_class=Response, responses=_JPEG_RESPONSES, openapi_extra=UPLOAD_OPENAPI)
    async def preview_upload(request: Request, side: Annotated[int, Query(ge=1, le=1024)] = 320) -> Response:
        """Return the image file in the request body as an upright JPEG, at most `side` pixels per edge."""
        async with read_upload(request) as content:
            preview = await get_worker_processes().call_method(
                request, index.path, "render_preview", {"image": content, "side": side}
            )
        return Response(await run_in_threadpool(encode_thumbnail, preview, "jpeg"), media_type="image/jpeg")

    @api.post("/signature", response_model=schemas.Signature, openapi_extra=UPLOAD_OPENAPI)
    async def describe_upload(request: Request) -> Response:
        """Return the pyramid and mixture of the image file in the request body."""
        async with read_upload(request) as content:
            signature = await get_worker_processes().call_method(
                request, index.path, "describe", {"image": content}
            )
        return await run_in_threadpool(lambda: AsciiJsonResponse(schemas.make_signature(signature)))

    @api.get("/images/{id}", response_model=schemas.Image)
    def image(id: str) -> Response:
        """Return the indexed image `id`. An id is the key in UTF-8, then in unpadded URL-safe Base64."""
        return AsciiJsonResponse(schemas.make_image(index, decode_image_id(id)))

    @api.get("/images/{id}/matches", response_model=list[schemas.Match])
    async def match_image(request: Request, id: str, search_options: SearchOptions) -> Response:
        """Return ranked matches for the indexed image `id`, excluding that image."""
        return await run_search(request, key=decode_image_id(id), **search_options)

    @api.get("/images/{id}/signature", response_model=schemas.Signature)
    def signature(id: str) -> Response:
        """Return the pyramid and mixture of the indexed image `id`."""
        return AsciiJsonResponse(schemas.make_signature(index.signature(decode_image_id(id))))

    @api.get("/images/{id}/thumbnail", response_class=Response, responses=_JPEG_RESPONSES)
    async def thumbnail(
        request: Request,
        id: str,
        side: Annotated[int, Query(ge=1, le=4096)] = 320,
        quality: Annotated[int, Query(ge=1, le=100)] = 85,
        v: Annotated[str | None, Query(description="Set in `thumbnail` URLs, which may be cached.")] = None,
    ) -> Response:
        """Return a JPEG of image `id`, at most `side` pixels wide and high. `v` makes it cacheable.

        It is rendered from the original file or, if that is unavailable, from the stored pyramid.
        `quality` is the JPEG's.
        """

        def make_response() -> Response:
            """Render and encode the thumbnail. One of an offline file is not cached."""
            pixels = index.thumbnail(decode_image_id(id), side)
            headers = {"Thumbnail-Origin": pixels.info["origin"]}
            if v and pixels.info["origin"] != "offline":
                headers["Cache-Control"] = f"private, max-age={THUMBNAIL_MAX_AGE_SECONDS}"
            return Response(encode_thumbnail(pixels, "jpeg", quality), 200, headers, "image/jpeg")

        return await run_while_connected(request, thumbnail_pool, make_response)

    @api.get("/branch", response_model=schemas.Branch)
    def branch(
        node: Annotated[str | None, Query(description="A node's id. Default: the root.")] = None,
        by: Literal["visual", "semantic"] = "visual",
        width: Annotated[int, Query(ge=2, le=100)] = 12,
        offset: Annotated[int, Query(ge=0, lt=1 << 32)] = 0,
        limit: Annotated[int, Query(ge=0, le=MAX_RESULTS)] = 60,
    ) -> Response:
        """Return `node` of the dendrogram `by`, `width` children, and `limit` of its images from `offset`."""
        return AsciiJsonResponse(branches.resolve_branch(index, by, node, width, offset, limit))

    @api.get("/duplicates", response_class=_JsonLinesResponse, response_model=schemas.ScanEvent)
    def duplicates(
        filters: Filters,
        kind: Literal["identical", "copies", "edits"] = "copies",
        offline: bool = False,
        max_distance: MaxDistance = None,
        keep_under: Annotated[list[str] | None, Query(description="Files there are never redundant.")] = None,
        redundant_under: Annotated[
            list[str] | None, Query(description="Only files there may be redundant.")
        ] = None,
    ) -> Response:
        """Stream duplicate groups, best first, as JSON Lines. The last line is `done` or `error`.

        `kind` selects identical files, near-duplicates, or edits too. `offline`, `max_distance`,
        `keep_under`, `redundant_under`, `under` and `where` are as in `Index.duplicates`.
        """
        for name, directories in {"keep_under": keep_under, "redundant_under": redundant_under}.items():
            for directory in directories or ():
                # The library's own check would tell a client which other directories exist on the server.
                if not index.keys(under=directory, limit=1):
                    raise UsageError(f"{name} must be a directory with indexed images, got {directory!r}")
        scan_options = {
            "identical": kind == "identical",
            "edits": kind == "edits",
            "offline": offline,
            **filters,
        }
        lines = scanner.stream_events(
            max_distance=max_distance, keep_under=keep_under, redundant_under=redundant_under, **scan_options
        )
        return StreamingResponse(lines, media_type=_JsonLinesResponse.media_type)

    return api


class _JsonLinesResponse(AsciiJsonResponse):
    media_type = "application/jsonl"
