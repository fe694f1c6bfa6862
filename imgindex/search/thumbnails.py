"""Thumbnails of indexed images, from the original file if it is available, or else from the pyramid."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imgindex.core.errors import ImageError, MissingExtraError
from imgindex.imaging import decode, source
from imgindex.search.file_states import get_file_state
from imgindex.search.query import load_signature
from imgindex.storage.store import Store


def load_thumbnail(store: Store, key: str, side: int) -> Image.Image:
    """Return a thumbnail of `key` in `store`, at most `side` pixels on its longer edge.

    A file is used only if it was added by path and is unchanged. Otherwise the stored pyramid is rendered.
    The result's `info["origin"]` is "file", "offline" for a file that was not used, or else "pyramid".
    """
    file_state = get_file_state(store, key)
    if file_state == "unchanged":
        with suppress(ImageError, MissingExtraError, OSError):
            thumbnail = decode.decode_thumbnail(source.read_content(key), side)
            thumbnail.info["origin"] = "file"
            return thumbnail
    with store.open_snapshot() as snapshot:
        signature = load_signature(snapshot, key)
    scale = min(1, side / max(signature.width, signature.height))
    size = max(1, round(signature.width * scale)), max(1, round(signature.height * scale))
    thumbnail = render_pyramid_level(signature.pyramid[-1], store.settings.color_space).resize(
        size, Image.Resampling.BICUBIC
    )
    thumbnail.info["origin"] = "pyramid" if file_state == "no_file" else "offline"
    return thumbnail


def render_pyramid_level(level: NDArray[np.uint8], color_space: str) -> Image.Image:
    """Return `level`, a (side, side, 3) pyramid level in `color_space`, as an sRGB image."""
    from imgindex.features import color

    return Image.fromarray(color.convert_to_rgb(level, color_space))
