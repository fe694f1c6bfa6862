"""The page and the API as one ASGI application."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

import imgindex
from imgindex.web import api, catalog_routes, review_routes, write_routes
from imgindex.web.access_control import AccessControlMiddleware, AccessPolicy
from imgindex.web.duplicate_scans import DuplicateScanner
from imgindex.web.parameters import reject_unknown_parameters
from imgindex.web.public_index import hide_gps_fields
from imgindex.web.schemas import AsciiJsonResponse, Problem
from imgindex.web.uploads import RETRY_HEADERS, UploadBudget

MAX_UPLOAD_BYTES = 200_000_000  # above a 200-megapixel JPEG and a medium-format RAW file
STATIC_DIRECTORY = Path(__file__).with_name("static")

_STATUS_BY_ERROR_TYPE = {
    imgindex.UnknownKeyError: 404,
    imgindex.UsageError: 400,
    imgindex.ImageError: 422,
    imgindex.MissingExtraError: 415,
    imgindex.BusyError: 503,
    imgindex.NotFoundError: 503,  # deleted, and not yet rebuilt
    ClientDisconnect: 400,
}


def create_app(
    index: imgindex.Index,
    *,
    token: str | None = None,
    hosts: Iterable[str] = (),
    public: bool = False,
    write: bool = False,
    max_upload_bytes: int = MAX_UPLOAD_BYTES,
) -> FastAPI:
    """Return an application that serves `index`, to run or to mount under any prefix of another.

    With a `token`, every client must send it. With `public`, the enclosing application authenticates.
    With neither, it accepts only a direct curl of the process's user, and FastAPI's `TestClient`.
    `hosts` are the allowed host names, besides localhost and IP addresses. `max_upload_bytes` limits the
    size of an upload. With `write`, which requires a `token`, clients may change the index.
    """
    access = AccessPolicy(token, normalize_hosts(hosts), public, exempts_owner=token is None, write=write)
    return build_app(index, access, max_upload_bytes)


def normalize_hosts(hosts: Iterable[str]) -> frozenset[str]:
    """Return the names in `hosts`, which may be a single string, in lower case."""
    return frozenset(host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts))


def build_app(index: imgindex.Index, access: AccessPolicy, max_upload_bytes: int) -> FastAPI:
    """Return the application that serves `index` under the policy `access` and `max_upload_bytes`."""
    if access.write and not index.is_writable:
        raise imgindex.ReadOnlyError(f"write=True requires an index in mode 'a' or 'r+': reopen {index.path}")
    if access.public:
        index = hide_gps_fields(index)
    app = FastAPI(
        title="imgindex",
        summary="Search, browse and change an image index.",
        version=version("imgindex"),
        docs_url=None,  # FastAPI's viewers load their code from a CDN
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.upload_budget = UploadBudget(max_upload_bytes)
    app.state.access = access
    app.state.scanner = DuplicateScanner(index)
    app.add_middleware(AccessControlMiddleware, access=access)

    async def reopen_replaced_index() -> None:
        """Switch to the index that is now at the served path, so that no answer comes from a deleted one."""
        index.reopen_if_replaced()

    dependencies = [
        Depends(access.authorize_request),
        Depends(reject_unknown_parameters),
        Depends(reopen_replaced_index),
    ]
    for router in (
        api.create_router(index, app.state.scanner, max_upload_bytes),
        catalog_routes.create_router(index),
        review_routes.create_router(index),
        write_routes.create_router(index),
    ):
        app.include_router(router, dependencies=dependencies)
    # Some installers symlink a package's files.
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY, follow_symlink=True))
    for error_type in (imgindex.Error, ClientDisconnect, RequestValidationError):
        app.add_exception_handler(error_type, _make_error_response)

    @app.get("/", name="page", include_in_schema=False)
    async def get_page() -> Response:
        """Return the HTML document."""
        return FileResponse(STATIC_DIRECTORY / "index.html")

    return app


async def _make_error_response(request: Request, error: Exception) -> Response:
    """Return the `Problem` response for `error`, with the HTTP status of its type. `request` is unused."""
    if isinstance(error, RequestValidationError):
        return AsciiJsonResponse(
            Problem("; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())), 400
        )
    status = next(
        (status for error_type, status in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type)), 500
    )
    return AsciiJsonResponse(Problem(str(error)), status, RETRY_HEADERS if status == 503 else None)
