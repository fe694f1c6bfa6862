"""Computes an image's fingerprint: its "anchors" and "detail" records."""

import numpy as np

from imgindex.features.copies.descriptors import (
    DESCRIPTOR_COLUMN,
    compute_frame_descriptors,
    compute_keypoint_descriptors,
)
from imgindex.features.copies.detail_image import DetailImage
from imgindex.features.copies.keypoints import KeypointSpec, build_scale_space, detect_keypoints
from imgindex.features.copies.luma import compute_cell_widths, pack_detail
from imgindex.features.copies.records import DESCRIPTOR_COUNT, DESCRIPTORS_DTYPE, DETAIL_DTYPE
from imgindex.imaging.decode import DecodedImage

# Narrower than a query's range, so that a stored keypoint stays within it when either image is cropped.
STORED_KEYPOINTS = KeypointSpec(2.8, 6.0, DESCRIPTOR_COUNT - 1, 0.75)


def compute_detail(image: DecodedImage) -> np.ndarray:
    """Return the `DETAIL_DTYPE` record of a 128x128 `image`, of shape (1,)."""
    detail = np.zeros(1, DETAIL_DTYPE)
    detail["width"], detail["height"] = image.width, image.height
    pack_detail(image.pixels, detail["luma"][0], detail["chroma"][0])
    return detail


def compute_fingerprint(image: DecodedImage) -> tuple[np.ndarray, np.ndarray]:
    """Return the `DESCRIPTORS_DTYPE` and `DETAIL_DTYPE` records of a 128x128 `image`, each of shape (1,)."""
    anchors, detail = np.zeros(1, DESCRIPTORS_DTYPE), compute_detail(image)
    descriptors = anchors["words"][0].view(np.int64)
    detail_image, cell_width = DetailImage.from_record(detail[0]), compute_cell_widths(detail).item()
    scale_space = build_scale_space(detail_image.luma, cell_width, STORED_KEYPOINTS.max_level)
    keypoints = detect_keypoints(scale_space, cell_width, STORED_KEYPOINTS)
    descriptors[0] = compute_frame_descriptors(detail_image, 0.0)[0, DESCRIPTOR_COLUMN]
    descriptors[1 : 1 + len(keypoints)] = compute_keypoint_descriptors(
        scale_space, keypoints, cell_width, 0.0
    )[:, DESCRIPTOR_COLUMN]
    return anchors, detail
