"""Binary patch descriptors: the signs of low-frequency cosine coefficients, in a canonical orientation."""

import math

import numpy as np
from numpy.typing import NDArray

from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.keypoints import BASE_SIGMA, LEVELS_PER_OCTAVE, PATCH_RADIUS_SIGMAS
from imgindex.features.copies.luma import LUMA_CENTER, blur_plane, sample_bilinear
from imgindex.features.copies.records import CHROMA_SIDE, CODE_BITS, GEOMETRY_BITS, LUMA_SIDE
from imgindex.native.kernels import count_bits, kernel, subroutine

PATCH_SIDE = 12  # samples along a patch's side
FREQUENCY_COUNT = 8
MAX_BUCKET_BITS = 20  # the leading bits of a code, by which the largest tables are bucketed

FRAME_SIZE = 31  # the value of the size field that marks the frame descriptor
SIZES_PER_LEVEL = 6
MIN_KEYPOINT_LEVEL = 2.0

# The columns of a query descriptor: the descriptor, masks of its most confident 75%, 50% and 25% of code
# bits, a mask of the least confident bits of its bucket key, and the index of its keypoint.
DESCRIPTOR_COLUMN, TOP_75_COLUMN, TOP_50_COLUMN, TOP_25_COLUMN, PROBE_MASK_COLUMN, KEYPOINT_COLUMN = range(6)
KEYPOINT_PROBE_BITS = 3  # a lookup tries both values of this many of the least confident key bits
FRAME_PROBE_BITS = 6
# A query also tries orientations within this margin of the canonical one. Doubling it found no more copies.
ORIENTATION_MARGIN = 0.12
# The largest code distance of a match. 99.7% of hard crops have a match, and 1% of unrelated images.
MAX_CODE_DISTANCE = 10

_PADDED_CODE_BITS = 48  # a multiple of the SIMD width
_OFFSETS = (np.arange(PATCH_SIDE) + 0.5) / PATCH_SIDE * 2 - 1


def _build_basis() -> NDArray[np.float64]:
    """Return a (FREQUENCY_COUNT, PATCH_SIDE) basis of tapered cosines, decorrelated for photographs.

    Tapering alone correlates neighboring frequencies, which gave twenty times as many false matches.
    """
    taper = np.exp(-0.7 * _OFFSETS**2)
    basis = np.cos(np.pi / 2 * np.outer(np.arange(FREQUENCY_COUNT), _OFFSETS + 1))
    basis[1:] -= np.average(basis[1:], axis=1, weights=taper)[:, None]  # invariant to brightness
    basis *= taper
    covariance = 0.85 ** np.abs(np.subtract.outer(np.arange(PATCH_SIDE), np.arange(PATCH_SIDE)))
    basis[1:] = np.linalg.solve(np.linalg.cholesky(basis[1:] @ covariance @ basis[1:].T), basis[1:])
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True) / PATCH_SIDE**0.5).round(6)


_BASIS = _build_basis()

# The frequency of each code bit, lowest first. Excludes the mean, and the two gradients that define the
# orientation.
_U, _V = np.array(
    sorted(np.ndindex(FREQUENCY_COUNT, FREQUENCY_COUNT), key=lambda f: f[0] ** 2 + f[1] ** 2)[
        3 : 3 + CODE_BITS
    ]
).T.copy()

# Flat and symmetric images have zero coefficients, whose signs are noise. A small dither derived from the
# mean color makes those bits stable, and sends flat images of different colors to different buckets.
_DITHER_AMPLITUDE = 0.25
_DITHER_FREQUENCIES = np.sin(np.outer(np.arange(1, CODE_BITS + 1) ** 2, [1.0, 2.0, 3.0])) / 16


@subroutine
def read_query_descriptor(query_descriptors: NDArray[np.int64], index: int) -> tuple[int, int, int, int]:
    """Return the descriptor and three confidence masks in row `index` of `query_descriptors`.

    Unlike array elements, a tuple stays in registers through a loop that writes to an array.
    """
    return (
        query_descriptors[index, DESCRIPTOR_COLUMN],
        query_descriptors[index, TOP_75_COLUMN],
        query_descriptors[index, TOP_50_COLUMN],
        query_descriptors[index, TOP_25_COLUMN],
    )


@subroutine
def compute_code_distance(query_descriptor: tuple[int, int, int, int], descriptor: int) -> int:
    """Return the weighted Hamming distance between the codes of `query_descriptor` and `descriptor`.

    A bit weighs 1 to 4, by the query's confidence in it.
    """
    differing_bits = query_descriptor[DESCRIPTOR_COLUMN] ^ descriptor
    return (
        count_bits(differing_bits & -(1 << GEOMETRY_BITS))
        + count_bits(differing_bits & query_descriptor[TOP_75_COLUMN])
        + count_bits(differing_bits & query_descriptor[TOP_50_COLUMN])
        + count_bits(differing_bits & query_descriptor[TOP_25_COLUMN])
    )


@subroutine
def compute_patch_radius(level: float) -> float:
    """Return half the side, in samples, of the patch around a keypoint at the scale `level`."""
    return PATCH_RADIUS_SIGMAS * BASE_SIGMA * 2 ** (level / LEVELS_PER_OCTAVE)


@subroutine
def unpack_geometry(descriptor: int) -> tuple[float, float, float, int]:
    """Return the (x, y, patch radius, orientation) of `descriptor`, in samples. The frame's radius is 0."""
    size = descriptor >> 3 & 31
    if size == FRAME_SIZE:
        return 0.0, 0.0, 0.0, descriptor & 7
    radius = compute_patch_radius(MIN_KEYPOINT_LEVEL + size / SIZES_PER_LEVEL)
    return (descriptor >> 14 & 63) - LUMA_CENTER, (descriptor >> 8 & 63) - LUMA_CENTER, radius, descriptor & 7


@subroutine
def _set_confidence_masks(
    margins: NDArray[np.float32], probe_bit_count: int, query_descriptor: NDArray[np.int64]
) -> None:
    """Set the masks of the row `query_descriptor`, from the `margins` by which its code bits were decided.

    `margins` is padded with infinity. The probe mask gets `probe_bit_count` bits.
    """
    top_75 = top_50 = top_25 = probe_mask = 0
    for bit in range(CODE_BITS):
        rank = np.int32(0)  # narrow, so that the loop vectorizes
        for other in range(_PADDED_CODE_BITS):
            rank = np.int32(rank + (margins[other] < margins[bit]))
        top_75 |= int(4 * rank >= CODE_BITS) << 63 - bit
        top_50 |= int(2 * rank >= CODE_BITS) << 63 - bit
        top_25 |= int(4 * rank >= 3 * CODE_BITS) << 63 - bit
    for bit in range(MAX_BUCKET_BITS):
        rank = np.int32(0)
        for other in range(MAX_BUCKET_BITS):
            rank = np.int32(rank + (margins[other] < margins[bit]))
        probe_mask |= int(rank < probe_bit_count) << MAX_BUCKET_BITS - 1 - bit
    query_descriptor[TOP_75_COLUMN], query_descriptor[TOP_50_COLUMN] = top_75, top_50
    query_descriptor[TOP_25_COLUMN], query_descriptor[PROBE_MASK_COLUMN] = top_25, probe_mask


@kernel
def _compute_descriptors(
    scale_space: NDArray[np.float32],
    keypoints: NDArray[np.float64],
    cell_width: float,
    dither: NDArray[np.float64],
    orientation_margin: float,
) -> NDArray[np.int64]:
    """Return (n, 6) query descriptors for the (x, y, level, angle) rows of `keypoints` in `scale_space`.

    A negative level means the whole frame of `scale_space[0]`. `cell_width` is the image's, and `dither` is
    added to the coefficient of each code bit. There is one row per orientation within `orientation_margin` of
    the canonical one; a margin of 0 gives one row per keypoint, without masks.
    """
    query_descriptors, descriptor_count = np.zeros((8 * len(keypoints), 6), np.int64), 0
    row_spectra, spectrum = (
        np.empty((PATCH_SIDE, FREQUENCY_COUNT)),
        np.empty((FREQUENCY_COUNT, FREQUENCY_COUNT)),
    )
    margins = np.full(_PADDED_CODE_BITS, np.inf, np.float32)
    for index in range(len(keypoints)):
        x, y, level = keypoints[index, 0], keypoints[index, 1], keypoints[index, 2]
        if level < 0:
            plane, radius_x, radius_y, size, probe_bit_count = (
                scale_space[0],
                LUMA_SIDE / 2,
                LUMA_SIDE / 2,
                FRAME_SIZE,
                FRAME_PROBE_BITS,
            )
        else:
            radius = compute_patch_radius(level)
            plane, radius_x, radius_y = (
                scale_space[max(int(level - 2.5), 0)],
                radius / cell_width,
                radius * cell_width,
            )
            size, probe_bit_count = (
                min(int((level - MIN_KEYPOINT_LEVEL) * SIZES_PER_LEVEL + 0.5), FRAME_SIZE - 1),
                KEYPOINT_PROBE_BITS,
            )
        cosine, sine = math.cos(keypoints[index, 3]), math.sin(keypoints[index, 3])
        for row in range(PATCH_SIDE):
            for u in range(FREQUENCY_COUNT):
                row_spectra[row, u] = 0
            for column in range(PATCH_SIDE):
                offset_x = cosine * _OFFSETS[column] - sine * _OFFSETS[row]
                offset_y = sine * _OFFSETS[column] + cosine * _OFFSETS[row]
                value = sample_bilinear(plane, x + radius_x * offset_x, y + radius_y * offset_y)[0]
                for u in range(FREQUENCY_COUNT):
                    row_spectra[row, u] += value * _BASIS[u, column]
        energy = 0.0
        for u in range(FREQUENCY_COUNT):
            for v in range(FREQUENCY_COUNT):
                total = 0.0
                for row in range(PATCH_SIDE):
                    total += row_spectra[row, u] * _BASIS[v, row]
                spectrum[u, v] = total
                energy += total * total if u + v else 0.0

        # In the canonical orientation both gradients are positive, and the larger is along x.
        gradient_x, gradient_y = abs(spectrum[1, 0]), abs(spectrum[0, 1])
        min_score = (
            gradient_x
            + gradient_y
            + max(gradient_x, gradient_y)
            - orientation_margin * (math.sqrt(energy) + 1)
            - 1e-9
        )
        for orientation in range(8):
            sign_x, sign_y = 1 - 2 * (orientation & 1), 1 - (orientation & 2)
            gradient_x, gradient_y = sign_x * spectrum[1, 0], sign_y * spectrum[0, 1]
            if gradient_x + gradient_y + (gradient_y if orientation & 4 else gradient_x) < min_score:
                continue
            descriptor = int(x + LUMA_SIDE / 2) << 14 | int(y + LUMA_SIDE / 2) << 8 | size << 3 | orientation
            for bit in range(CODE_BITS):
                u, v = (_V[bit], _U[bit]) if orientation & 4 else (_U[bit], _V[bit])
                value = spectrum[u, v] * (sign_x if u & 1 else 1) * (sign_y if v & 1 else 1) + dither[bit]
                descriptor |= int(value > 0) << 63 - bit
                margins[bit] = abs(value) + 1e-6 * bit
            query_descriptors[descriptor_count, DESCRIPTOR_COLUMN] = descriptor
            query_descriptors[descriptor_count, KEYPOINT_COLUMN] = index
            descriptor_count += 1
            if orientation_margin == 0:
                break
            _set_confidence_masks(margins, probe_bit_count, query_descriptors[descriptor_count - 1])
    return query_descriptors[:descriptor_count]


FRAME_KEYPOINT = np.array([[0.0, 0.0, -1.0, 0.0]])
_NO_DITHER = np.zeros(CODE_BITS)


def compute_frame_descriptors(detail_image: DetailImage, orientation_margin: float) -> NDArray[np.int64]:
    """Return (n, 6) query descriptors for the whole frame of `detail_image`.

    There is one per orientation within `orientation_margin` of the canonical one. A margin of 0 gives one,
    without masks.
    """
    blurred = blur_plane(detail_image.luma, 2.0, 2.0)
    blue, red = detail_image.chroma.reshape(2, -1).sum(axis=1).tolist()
    color = (float(blurred.sum()) / LUMA_SIDE**2, blue / CHROMA_SIDE**2, red / CHROMA_SIDE**2)
    return _compute_descriptors(
        blurred[None],
        FRAME_KEYPOINT,
        1.0,
        _DITHER_AMPLITUDE * np.sin(_DITHER_FREQUENCIES @ color),
        orientation_margin,
    )


def compute_keypoint_descriptors(
    scale_space: NDArray[np.float32],
    keypoints: NDArray[np.float64],
    cell_width: float,
    orientation_margin: float,
) -> NDArray[np.int64]:
    """Return (n, 6) query descriptors for the patches around `keypoints` in `scale_space`.

    `cell_width` is the image's, and `orientation_margin` is as in `compute_frame_descriptors`.
    """
    return _compute_descriptors(scale_space, keypoints, cell_width, _NO_DITHER, orientation_margin)


def match_frame_orientations(query_descriptors: NDArray[np.int64], frame_descriptor: int) -> list[int]:
    """Return the orientations of the `query_descriptors` near a stored `frame_descriptor`, nearest first."""
    descriptors = query_descriptors[:, DESCRIPTOR_COLUMN].view(np.uint64)
    hamming_distances = np.bitwise_count(
        (descriptors ^ np.int64(frame_descriptor).view(np.uint64)) >> GEOMETRY_BITS
    )
    order = np.argsort(hamming_distances, kind="stable")
    return (
        descriptors[order][hamming_distances[order] <= hamming_distances.min() + MAX_CODE_DISTANCE // 2] & 7
    ).tolist()
