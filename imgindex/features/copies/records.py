"""The record types of a stored fingerprint. docs/copies.md describes every field."""

import numpy as np

LUMA_SIDE = 64  # samples; the luma is the image stretched to a square
LUMA_BLOCK_SIDE = 4  # luma is quantized between the darkest and lightest sample of each block
BLOCKS_PER_SIDE = LUMA_SIDE // LUMA_BLOCK_SIDE
CHROMA_SIDE = 8
DESCRIPTOR_COUNT = 24  # the most that fit, with their table entries, in 3,100 bytes per image

# A descriptor is 64 bits: a patch's code in the high bits, and its geometry in the low bits.
CODE_BITS = 44
GEOMETRY_BITS = 20

DESCRIPTORS_DTYPE = np.dtype([("words", "<u8", (DESCRIPTOR_COUNT,))])
DETAIL_DTYPE = np.dtype(
    [
        ("width", "<u4"),
        ("height", "<u4"),
        ("luma", "u1", (BLOCKS_PER_SIDE, BLOCKS_PER_SIDE, 2 + LUMA_BLOCK_SIDE * LUMA_BLOCK_SIDE // 2)),
        ("chroma", "u1", (2, CHROMA_SIDE, CHROMA_SIDE)),
    ]
)
