"""The parts and variants of a query image that are searched for copies in addition to the whole."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from imgindex.features.copies.fingerprint import compute_detail
from imgindex.features.copies.rectangles import propose_rectangles
from imgindex.imaging import decode
from imgindex.imaging.source import ImageContent

MIN_PART_SIDE = 40  # pixels of the original; a smaller part has too little detail to verify
MAX_DECODED_SIDE = 1024
BACKGROUND_COLORS = ("white", "black")  # onto which programs flatten transparency


class QueryPart(NamedTuple):
    """A rectangle of a query, or the whole query on another background."""

    detail: np.ndarray  # a (1,) "detail" record
    rectangle: tuple[float, ...]  # left, top, right and bottom, as fractions of the query's sides


def extract_query_parts(content: ImageContent, image: decode.DecodedImage) -> tuple[QueryPart, ...]:
    """Return the parts of the query `content`, whose decoded form is `image`. Most photos have none."""
    variants = (
        decode.decode_image(content, background=color)
        for color in BACKGROUND_COLORS
        if image.has_transparency
    )
    return (
        *(QueryPart(compute_detail(variant), (0.0, 0.0, 1.0, 1.0)) for variant in variants),
        *_extract_rectangles(content, image),
    )


def _extract_rectangles(content: ImageContent, image: decode.DecodedImage) -> list[QueryPart]:
    """Return a part for each rectangle of `image` that may be a separate image, decoded from `content`."""
    if max(image.width, image.height) < 2 * MIN_PART_SIDE:
        return []
    side = decode.DECODED_SIDE
    rectangles = np.reshape(propose_rectangles(image.pixels, image.width / image.height), (-1, 2, 2)) / side
    sizes = (rectangles[:, 1] - rectangles[:, 0]) * (image.width, image.height)
    is_large = sizes.min(axis=1) >= MIN_PART_SIDE
    if not is_large.any():
        return []
    required_side = side * max(image.width, image.height) / sizes[is_large].min()
    whole = decode.decode_thumbnail(content, min(round(required_side), MAX_DECODED_SIDE))
    parts = []
    for rectangle, size in zip(rectangles[is_large], sizes[is_large], strict=True):
        pixels = whole.resize(
            (side, side), Image.Resampling.BILINEAR, (rectangle * whole.size).ravel().tolist()
        )
        part = decode.DecodedImage(np.array(pixels), round(size[0]), round(size[1]), is_raw=False)
        parts.append(QueryPart(compute_detail(part), tuple(rectangle.ravel().tolist())))
    return parts
