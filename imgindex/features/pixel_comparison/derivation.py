"""Decide whether one image follows from another by rotating, resizing and encoding, and nothing else."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imgindex.features.copies.equivalence import compute_aspect_ratio_error
from imgindex.features.pixel_comparison import prediction, tolerances
from imgindex.features.pixel_comparison.block_errors import LUMA_WEIGHTS, BlockErrors, compute_block_errors
from imgindex.imaging.stored_image import StoredImage

MIRRORED_ORIENTATIONS = (2, 4, 5, 7)  # EXIF values
MIN_RESIZED_SIDE = 48  # pixels on the longer side; a smaller image could come from many sources
MIN_SCAN_DPI = 150  # lower resolutions are encoders' defaults
MAX_DECODER_ERROR, MIN_DECODED_STEP = 2.5, 4  # gray levels, and the mean luma step of JPEG quality 96
MAX_PLAIN_ERROR = 0.03  # the typical error up to which Lanczos predicts well enough without a fit
MAX_ENERGY_GAIN = 0.25  # AC energy over that of a Lanczos resize, beyond which the image was sharpened
MAX_DETAIL_GAIN = -0.2  # for unknown codecs: added energy over squared error, which is -1 for a pure loss

# A JPEG's squared errors, relative to those that its quantization causes. True derivatives have about 1.
MIN_ERROR_RATIO = 0.55
ROUNDING_ERROR_RATIO = 0.2  # smaller ratios differ only by rounding
PRIOR_COUNT = 20  # coefficients with a ratio of 1, so that a few real ones decide nothing

# Other codecs declare no quantization steps, so these stand in for them.
LOSSLESS_STEPS = np.ones((2, 8, 8), np.float32)
UNKNOWN_CODEC_STEPS = np.float32(4) + np.float32(2) * np.indices((2, 8, 8), np.float32)[1:].sum(axis=0)
ROUNDING_ENERGY = 8.0  # a block's squared error from rounding two images to 8 bits
UNKNOWN_CODEC_FIT_ERROR = 0.9  # above that of a true JPEG derivative


class Derivation(NamedTuple):
    """The result of comparing an image with a possible source."""

    difference: str | None  # what the source does not explain, or None if it explains the whole image
    # The log of the factor by which the errors differ from the encoder's own, so the derivative of a pair has
    # the lower. It is finite for a plausible enlargement even if `difference` is set.
    fit_error: float = math.inf
    is_rotated: bool = False


IS_SOURCE = Derivation("is an earlier generation")


def check_derivation(source: StoredImage, target: StoredImage) -> Derivation:
    """Decide whether `target` follows from `source`, at its own resolution and precision."""
    if target.image.mode != source.image.mode:
        return Derivation("has other transparency")
    if target.frame.image.mode == "CMYK" != source.frame.image.mode:
        return Derivation("is in CMYK")
    is_mirrored = (source.frame.orientation in MIRRORED_ORIENTATIONS) != (
        target.frame.orientation in MIRRORED_ORIENTATIONS
    )
    result = Derivation("has another color profile")
    for image in _generate_color_variants(source, target):
        aligned = prediction.align_orientation(image, target.image, is_mirrored)
        result = _check_pixels(aligned, source, target)
        if result.difference is None:
            if aligned is image and target.frame.orientation not in (1, source.frame.orientation):
                return Derivation("has its own orientation")
            upright = source.frame.apply_orientation(image.resize((16, 16), Image.Resampling.BOX))
            expected = target.frame.apply_orientation(aligned.resize((16, 16), Image.Resampling.BOX))
            is_rotated = prediction.align_orientation(upright, expected, False) is not upright
            return result._replace(is_rotated=is_rotated)
    return result


def _generate_color_variants(source: StoredImage, target: StoredImage) -> Iterator[Image.Image]:
    """Yield `source` unconverted if `target` may have lost its profile, then in the profile of `target`."""
    if target.frame.icc_profile is None and source.frame.icc_profile is not None:
        yield source.image
    if converted := source.convert_colors(target.frame.icc_profile):
        yield converted


def _check_pixels(image: Image.Image, source: StoredImage, target: StoredImage) -> Derivation:
    """As `check_derivation`, where `image` is `source` in the orientation and color space of `target`."""
    size = target.image.size
    is_palettized = target.frame.image.mode == "P" and source.is_lossless and image.getcolors(256) is None
    comparison = _Comparison(source, target, is_palettized)
    if image.size == size:
        return comparison.compare_same_size(np.asarray(image))
    if compute_aspect_ratio_error(*map(float, image.size), *map(float, size)) > 1:
        return Derivation("has other proportions")
    if min(max(size), max(image.size)) < MIN_RESIZED_SIDE:
        return Derivation("is too small to verify")
    resizers = prediction.list_resizers(image, size)
    if max(size) > max(image.size):
        return comparison.compare_enlargement(resizers)
    return comparison.compare_reduction(resizers)


class _Comparison:
    """The tests of `target` against predictions made from `source`."""

    def __init__(self, source: StoredImage, target: StoredImage, is_palettized: bool) -> None:
        """`is_palettized` means that `target` is `source` with fewer colors, which is a lossy encoding."""
        self._source, self._target, self._is_palettized = source, target, is_palettized
        self._pixels = np.asarray(target.image)
        self._is_lossless = target.is_lossless and not is_palettized
        self._is_unknown_codec = target.quantization is None and not self._is_lossless
        default_steps = LOSSLESS_STEPS if self._is_lossless else UNKNOWN_CODEC_STEPS
        self._steps = default_steps if target.quantization is None else target.quantization

    def compare_same_size(self, source_pixels: NDArray[np.uint8]) -> Derivation:
        """Compare the target with `source_pixels`, which have its shape."""
        source, target = self._source, self._target
        if target.dpi >= MIN_SCAN_DPI > source.dpi:
            return Derivation("has its own print size")
        if self._is_lossless and _has_own_hidden_colors(source, target):
            return Derivation("has other colors under its transparency")
        if np.array_equal(source_pixels, self._pixels):
            return IS_SOURCE if source.is_lossless and not target.is_lossless else Derivation(None, 0.0)
        if self._is_lossless and not _is_decoded_copy(source_pixels, self._pixels, source):
            return Derivation("has other pixel values")
        step_ratio = 0 if source.quantization is None else source.quantization[0].sum() / self._steps[0].sum()
        if 0 < step_ratio <= 1 and 0 < target.chroma_sample_area < source.chroma_sample_area:
            return Derivation("has finer color detail")
        planes = self._compare_box(partial(prediction.crop_pixels, source_pixels))
        result = self._judge_errors(planes, tolerances.EXACT, is_source_coarser=step_ratio >= 1)
        if result.difference is None and self._is_lossless:
            return Derivation(None, -math.inf)
        return result if self._is_palettized else self._require_detail_loss(result, planes[0])

    def compare_reduction(self, resizers: list[prediction.Resizer]) -> Derivation:
        """Compare the target with the larger source, given `resizers` from `prediction.list_resizers`."""
        resizer, tile = resizers[0], prediction.find_detailed_tile(self._pixels)
        luma = self._compare_box(resizer, tile)[0]
        if luma.added_energy.sum() > MAX_ENERGY_GAIN * np.square(8 * luma.contrast).sum():
            return Derivation("is sharper")
        if tolerances.measure_errors(luma)[0] <= MAX_PLAIN_ERROR:
            result = self._judge_errors(self._compare_box(resizer), tolerances.INEXACT)
            if result.difference is None or result is IS_SOURCE:
                return result
        resizer = prediction.fit_resizer(resizers, self._pixels, tile)
        return self._judge_errors(self._compare_box(resizer), tolerances.INEXACT)

    def compare_enlargement(self, resizers: list[prediction.Resizer]) -> Derivation:
        """Compare the target with the smaller source, given `resizers` from `prediction.list_resizers`.

        Most targets are originals, which one tile rules out. A fit to a quantized image only approximates a
        plain filter, so those are tried too.
        """
        tile = prediction.find_detailed_tile(self._pixels)
        fit_errors, passing = [], []
        for resizer in (*resizers[:3], prediction.fit_resizer(resizers, self._pixels, tile)):
            planes = self._compare_box(resizer, tile)
            result = self._require_detail_loss(self._judge_errors(planes, tolerances.INEXACT), planes[0])
            fit_errors.append(result.fit_error)
            if not (result.difference or tolerances.find_difference(planes, tolerances.ENLARGED)):
                passing.append((result.fit_error, resizer))
        if any(
            tolerances.find_difference(self._compare_box(resizer), tolerances.ENLARGED) is None
            for _, resizer in sorted(passing, key=lambda pair: pair[0])
        ):
            return Derivation(None, min(fit_errors))
        return Derivation("has more detail", min(fit_errors))

    def _compare_box(
        self, resizer: prediction.Resizer, box: prediction.Box | None = None
    ) -> list[BlockErrors]:
        """Return each plane's errors against the prediction of `resizer`, in `box` or the whole target."""
        box = box or (0, 0, *self._target.image.size)
        return compute_block_errors(self._pixels, resizer, box, self._steps)

    def _require_detail_loss(self, result: Derivation, luma: BlockErrors) -> Derivation:
        """Return `result`, unless the target's codec is unknown and `luma` does not show a loss of detail."""
        detail_gain = luma.added_energy.sum() / (luma.squared_error.sum() + 1)
        if result.difference is None and self._is_unknown_codec and detail_gain > MAX_DETAIL_GAIN:
            return Derivation("may have more detail")
        return result

    def _judge_errors(
        self, planes: list[BlockErrors], tolerance: tolerances.Tolerance, is_source_coarser: bool = False
    ) -> Derivation:
        """Test `planes` against `tolerance`, and measure how well the target's encoding explains them.

        Quantizing leaves errors that fill the steps. Far smaller ones mean that the source was made from the
        target, unless `is_source_coarser`: it is a JPEG of the same size with steps at least as coarse.
        """
        luma, tolerance = planes[0], tolerances.INEXACT if self._is_unknown_codec else tolerance
        if difference := tolerances.find_difference(planes, tolerance):
            return Derivation(difference)
        if self._is_unknown_codec:
            return Derivation(None, UNKNOWN_CODEC_FIT_ERROR)
        if self._is_lossless:
            return Derivation(None, math.log(max(float(luma.squared_error.mean()) / ROUNDING_ENERGY, 1)))
        error_ratio = float((luma.coded_error.sum() + PRIOR_COUNT) / (luma.coded_count.sum() + PRIOR_COUNT))
        if error_ratio < MIN_ERROR_RATIO and not is_source_coarser:
            return IS_SOURCE
        return Derivation(None, abs(math.log(max(error_ratio, ROUNDING_ERROR_RATIO))))


def _has_own_hidden_colors(source: StoredImage, target: StoredImage) -> bool:
    """Return whether `target` has varied colors under transparency, and other samples than `source`."""
    if target.image.mode != "RGBa":
        return False
    source_pixels, pixels = (np.asarray(each.frame.image.convert("RGBA")) for each in (source, target))
    hidden = pixels[pixels[..., 3] == 0]
    return bool((hidden != hidden[:1]).any()) and not np.array_equal(source_pixels, pixels)


def _is_decoded_copy(pixels: NDArray[np.uint8], copy: NDArray[np.uint8], source: StoredImage) -> bool:
    """Return whether the lossless `copy` can be another decoder's output for `source`, which gives `pixels`.

    A JPEG with fine steps could just as well have been made from `copy`.
    """
    steps = source.quantization
    if source.bit_depth <= 8 and (steps is None or steps[0].mean() < MIN_DECODED_STEP):
        return False
    return all(
        np.abs(np.subtract(*rows, dtype=np.float32)[:, :3] @ LUMA_WEIGHTS).max() <= MAX_DECODER_ERROR
        for rows in zip(pixels, copy, strict=True)
    )
