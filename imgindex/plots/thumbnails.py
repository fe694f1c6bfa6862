"""Thumbnails for sheets, figures, notebooks and the web page."""

import base64
import io
from collections.abc import Sequence

from PIL import Image

from imgindex.core.errors import UnknownKeyError
from imgindex.core.type_aliases import ImageLike
from imgindex.features.extraction import Signature
from imgindex.imaging import decode, source
from imgindex.index import Index
from imgindex.search.thumbnails import render_pyramid_level


def load_key_thumbnail(index: Index, key: str, side: int) -> Image.Image:
    """Return a thumbnail of `key` in `index`, at most `side` pixels per edge. Gray if `key` was removed."""
    try:
        return index.thumbnail(key, side)
    except UnknownKeyError:
        return Image.new("RGB", (side, side), "lightgray")


def make_image_thumbnail(image: ImageLike, side: int) -> Image.Image:
    """Decode `image` to a thumbnail of at most `side` pixels per edge."""
    return decode.decode_thumbnail(source.read_content(image), side)


def render_pyramid(signature: Signature) -> list[Image.Image]:
    """Return each level of `signature`'s pyramid in sRGB, 1x1 first."""
    return [render_pyramid_level(level, signature.settings.color_space) for level in signature.pyramid]


def encode_thumbnail(image: Image.Image, format: str, quality: int = 85) -> bytes:
    """Return `image` encoded in the Pillow `format`, at the JPEG `quality`."""
    buffer = io.BytesIO()
    image.save(buffer, format, quality=quality)
    return buffer.getvalue()


def make_data_url(image: Image.Image, format: str) -> str:
    """Return a base64 data URL of `image` encoded in `format`, such as "jpeg"."""
    return f"data:image/{format};base64,{base64.b64encode(encode_thumbnail(image, format)).decode()}"


def sample_evenly[Item](items: Sequence[Item], sample_count: int) -> list[Item]:
    """Return up to `sample_count` evenly spaced elements of `items`."""
    sample_count = min(sample_count, len(items))
    return [items[step * len(items) // sample_count] for step in range(sample_count)]


def sample_cluster_keys(representative: str, keys: Sequence[str], sample_count: int) -> list[str]:
    """Return up to `sample_count` keys: `representative`, then an even sample of the other `keys`."""
    return [representative, *sample_evenly([key for key in keys if key != representative], sample_count - 1)]
