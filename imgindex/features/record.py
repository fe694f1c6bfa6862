"""The fixed-size record that is stored for each distinct image. Each column is an HDF5 dataset."""

import functools
import zlib

import numpy as np
from numpy.typing import NDArray

from imgindex.core.settings import Settings
from imgindex.features.copies.records import DESCRIPTORS_DTYPE, DETAIL_DTYPE

# Incremented when feature extraction changes enough that stored records must be extracted again.
SIGNATURE_VERSION = 1

APPEARANCE_BYTES = 128
SKETCH_BYTES = 64
SKETCH_WEIGHT = 16  # a sketch byte is its cell's mean, times this, times its fraction of the image

# `bytes` is 0 for an array or a Pillow image.
_SOURCE_DTYPE = np.dtype(
    [("digest", "u1", 32), ("bytes", "<u8"), ("width", "<u4"), ("height", "<u4"), ("raw", "u1")]
)
SOURCE_SIZE_DTYPE = _SOURCE_DTYPE[["bytes", "width", "height"]]  # a view whose `tolist` is fast

Records = NDArray[np.void]


def get_pyramid_column(level: int) -> str:
    """Return the column name of pyramid `level`, whose side is 2 ** `level`."""
    return f"pyramid/{level}"


@functools.cache
def get_record_dtype(settings: Settings) -> np.dtype[np.void]:
    """Return the record dtype for `settings`. A record starts with its concatenated pyramid levels."""
    return np.dtype(
        [
            *(
                (get_pyramid_column(level), "u1", (1 << level, 1 << level, 3))
                for level in range(settings.level_count)
            ),
            ("sketch", "u1", SKETCH_BYTES),
            ("sketch_bounds", "u1", (2, SKETCH_BYTES)),
            ("mixture", "<f4", (21, 8)),
            ("appearance", "u1", APPEARANCE_BYTES),
            ("anchors", DESCRIPTORS_DTYPE),
            ("detail", DETAIL_DTYPE),
            ("source", _SOURCE_DTYPE),
            ("checksum", "<u4"),
        ]
    )


def compute_checksums(records: Records) -> NDArray[np.uint32]:
    """Return the CRC-32 of each of `records`, excluding its trailing checksum column."""
    content = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-4]
    return np.array([zlib.crc32(record) for record in content], np.uint32)


def make_content_id(size_bytes: int, digest: bytes) -> bytes:
    """Return the id that identical images share: `size_bytes` (first, for prefix lookup), then `digest`."""
    return size_bytes.to_bytes(8) + digest


def get_content_ids(sources: Records) -> list[bytes]:
    """Return the content id of each of `sources`, which are values of the "source" column."""
    return [make_content_id(size, digest.tobytes()) for digest, size, *_ in sources.tolist()]
