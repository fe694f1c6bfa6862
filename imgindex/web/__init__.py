"""The web page and its HTTP API. Both require the `web` extra."""

from imgindex import MissingExtraError

try:
    from imgindex.web.app import create_app
    from imgindex.web.server import serve
except ModuleNotFoundError as error:
    raise MissingExtraError("the web server", "web") from error

__all__ = ["create_app", "serve"]
