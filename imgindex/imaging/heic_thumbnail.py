"""Substitutes a phone photo's embedded thumbnail for its tiles, which take far longer to decode.

An editor can leave a stale thumbnail, so it is compared with the tiles that are most likely to expose one.
"""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imgindex.imaging.containers.boxes import HeifItems, is_box_truncated

_MIN_SIZE_RATIO = 1.5  # of the thumbnail's shorter side to the requested side; an iPhone's has 240 pixels
_MIN_TILE_COUNT = 12  # with fewer, the check costs a large fraction of a full decode
_PATCH_SIDE = 24  # a tile and its area of the thumbnail are aligned at this many pixels per side
_BLOCK_SIDE = 3  # and compared as averages of blocks of this side
# In levels of 255. Before alignment, an iPhone 8 photo's worst tile has about 5 and 23.
_MAX_MEAN_ERROR, _MAX_ERROR = 6, 32


def read_verified_thumbnail(data: bytes, file: Any, side: int) -> Image.Image | None:
    """Return the upright thumbnail of the HEIC `data`, which is open as the pillow-heif `file`.

    Returns None unless it is large enough to resize to `side` pixels and agrees with the primary image.
    """
    primary = file[file.primary_index]
    sizes = primary.info["thumbnails"]
    if not sizes or max(sizes) < side * _MIN_SIZE_RATIO or primary.mode != "RGB" or is_box_truncated(data):
        return None
    with suppress(ValueError, LookupError, EOFError, SyntaxError, RuntimeError):  # a full decode decides
        thumbnail = primary.get_thumbnail(sizes.index(max(sizes)))
        width, height = thumbnail.size
        scale = max(width, height) / max(primary.size)
        if (
            min(width, height) >= side * _MIN_SIZE_RATIO
            and abs(min(primary.size) * scale - min(width, height)) <= 1
            and thumbnail.info.get("icc_profile") in (None, primary.info.get("icc_profile"))
            and thumbnail.mode == "RGB"
        ):
            return _align_with_tiles(thumbnail.to_pillow(), bytearray(data))
    return None


def _align_with_tiles(thumbnail: Image.Image, data: bytearray) -> Image.Image | None:
    """Return the upright `thumbnail` aligned with two tiles of the HEIC file `data`, or None if they differ.

    `data` is edited, to decode one tile at a time.

    The tile with the most detail exposes a change to the whole image. The tile whose compressed size the
    thumbnail predicts worst is the likeliest to hold a local change.
    """
    items = HeifItems(memoryview(data))
    tiles, properties = items.references[b"dimg"][items.primary], items.properties[items.primary]
    streams = [items.extents[tile] for tile in tiles]
    # An HEVC stream starts with a length and ends with a stop bit, so zeros there are an unfinished download.
    is_intact = all(any(stream[0][:4]) and stream[-1][-1] for stream in streams)
    if len(tiles) < _MIN_TILE_COUNT or b"clap" in properties or not is_intact:
        return None
    stored = _apply_transforms(thumbnail, properties, is_inverse=True)
    size, tile_size = _get_size(properties), _get_size(items.properties[tiles[0]])
    column_count = -(-size[0] // tile_size[0])
    corners = np.array([divmod(index, column_count)[::-1] for index in range(len(tiles))]) * tile_size
    # Tiles in the last row and column are padded past the image's edge.
    boxes = np.hstack([corners, np.minimum(corners + tile_size, size)])
    thumbnail_boxes = boxes * np.tile(stored.size, 2) / np.tile(size, 2)
    detail = _measure_detail(stored, thumbnail_boxes)
    log_sizes = np.log([sum(map(len, stream)) for stream in streams])
    coverage = np.prod(boxes[:, 2:] - corners, axis=1) / np.prod(tile_size)
    predictors = np.stack([np.ones(len(tiles)), np.log1p(detail), np.log(coverage)], axis=1)
    residuals = np.abs(log_sizes - predictors @ np.linalg.lstsq(predictors, log_sizes)[0])
    residuals[detail.argmax()] = -1
    patches = []
    for index in residuals.argmax(), detail.argmax():
        items.set_primary(tiles[index])
        tile = _decode_primary(data)
        patch = _resample_patch(tile, (0, 0, *(boxes[index, 2:] - corners[index])))
        patches.append((patch, thumbnail_boxes[index]))
    aligned = _shift_to_patches(stored, patches)
    for patch, box in patches:
        difference = patch - _resample_patch(aligned, box)
        blocks = difference.reshape(-1, _BLOCK_SIDE, _PATCH_SIDE // _BLOCK_SIDE, _BLOCK_SIDE, 3)
        errors = np.abs(blocks.mean(axis=(1, 3)))
        if errors.mean() > _MAX_MEAN_ERROR or errors.max() > _MAX_ERROR:
            return None
    return _apply_transforms(aligned, properties, is_inverse=False)


def _shift_to_patches(image: Image.Image, patches: list[tuple[NDArray[np.float32], Any]]) -> Image.Image:
    """Return `image` shifted by under a pixel to fit `patches`, each with its box in `image` (Lucas-Kanade).

    An iPhone's thumbnail is offset by half a pixel, which `duplicates` would take for a different framing.
    """
    gradients, differences = [], []
    for patch, box in patches:
        expected, actual = patch[..., 1], _resample_patch(image, box)[..., 1]
        spacing = (box[2:] - box[:2]) / _PATCH_SIDE
        gradient = np.dstack([np.gradient(expected + actual, axis=axis) for axis in (1, 0)]) / (2 * spacing)
        gradients.append(gradient[1:-1, 1:-1].reshape(-1, 2))  # a tile's border lacks its neighbors
        differences.append((expected - actual)[1:-1, 1:-1].ravel())
    gradient, difference = np.vstack(gradients), np.hstack(differences)
    normal_matrix = gradient.T @ gradient + len(gradient) * np.eye(2)  # flat patches give no shift
    left, top = 1 + np.linalg.solve(normal_matrix, gradient.T @ difference).clip(-1, 1)
    padded = Image.fromarray(np.pad(np.asarray(image), ((1, 1), (1, 1), (0, 0)), "edge"))
    return padded.resize(
        image.size, Image.Resampling.BICUBIC, (left, top, left + image.width, top + image.height)
    )


def _apply_transforms(
    image: Image.Image, properties: dict[bytes, memoryview], is_inverse: bool
) -> Image.Image:
    """Return `image` with the rotation and mirroring in `properties` applied, or undone if `is_inverse`."""
    direction = -1 if is_inverse else 1
    for name, body in list(properties.items())[::direction]:
        if name == b"irot":
            image = image.rotate(direction * 90 * (body[0] & 3), expand=True)
        elif name == b"imir":
            is_horizontal = body[0] & 1
            image = image.transpose(
                Image.Transpose.FLIP_LEFT_RIGHT if is_horizontal else Image.Transpose.FLIP_TOP_BOTTOM
            )
    return image


def _get_size(properties: dict[bytes, memoryview]) -> tuple[int, int]:
    """Return the stored (width, height) of the image item with `properties`."""
    return int.from_bytes(properties[b"ispe"][4:8]), int.from_bytes(properties[b"ispe"][8:12])


def _measure_detail(image: Image.Image, boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the mean gradient magnitude of `image` in each of the (left, top, right, bottom) `boxes`."""
    gradient = np.hypot(*np.gradient(np.asarray(image.convert("L"), np.float32)))
    bounds = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int)
    return np.array([gradient[top:bottom, left:right].mean() for left, top, right, bottom in bounds], float)


def _decode_primary(data: bytearray) -> Image.Image:
    """Decode the primary item of the HEIC file `data`."""
    import pillow_heif

    return pillow_heif.open_heif(io.BytesIO(data)).to_pillow()


def _resample_patch(image: Image.Image, box: Any) -> NDArray[np.float32]:
    """Return the (left, top, right, bottom) `box` of `image`, resized to `_PATCH_SIDE` pixels per side."""
    patch = image.resize((_PATCH_SIDE, _PATCH_SIDE), Image.Resampling.BILINEAR, tuple(box), reducing_gap=3)
    return np.asarray(patch, np.float32)
