"""Expresses the other ways of declaring a color space as ICC profiles, so that one conversion serves all."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from imgindex.imaging.sample_ranges import convert_samples

type Chromaticities = tuple[float, ...]  # CIE x and y of white, red, green and blue

_D65 = (0.3127, 0.3290)
_SRGB = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_ADOBE_RGB, _ADOBE_RGB_GAMMA = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256
_P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
# Code points of ITU-T H.273. The primaries of standard-definition video are displayed as sRGB.
_CHROMATICITIES_BY_CODE = {
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3_PRIMARIES),
    12: (*_D65, *_P3_PRIMARIES),
}
_LINEAR, _PQ, _HLG = 8, 16, 18
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 203, 1000, 1.2  # ITU-R BT.2408 and BT.2100
_BT2020_LUMINANCE_WEIGHTS = 0.2627, 0.6780, 0.0593
_HLG_TABLE_SIDE, _HLG_OUTPUT_GAMMA = 33, 2.4  # of the table that converts HLG to display light
_TONE_CURVE_KNEE = 0.2  # of reference white: middle gray and darker tones are not compressed
_PEAK_SIDE = 64  # the peak is measured at this size, so that resolution and glints do not change it
_SRGB_GAMMA, _GAMMA_TOLERANCE, _CHROMATICITY_TOLERANCE = 2.2, 0.05, 0.005  # encoders round these
_MIN_GAMMA, _MAX_GAMMA = 0.1, 10  # anything else is a corrupt value


class CodePoints(NamedTuple):
    """A color space as HEIF's nclx box, PNG's cICP chunk and JPEG XL declare it (ITU-T H.273)."""

    primaries: int
    transfer: int
    peak_nits: int = 0  # the maximum content light level, if the file declares it

    @property
    def is_hdr(self) -> bool:
        """Whether the transfer function is PQ or HLG."""
        return self.transfer in (_PQ, _HLG)

    def overrides(self, has_icc_profile: bool) -> bool:
        """Return whether these change the colors of a file, given whether it `has_icc_profile`."""
        is_srgb = self.primaries not in _CHROMATICITIES_BY_CODE and self.transfer != _LINEAR
        return self.is_hdr or not (has_icc_profile or is_srgb)


def apply_code_points(image: Image.Image, code_points: CodePoints | None) -> Image.Image:
    """Return the loaded `image` with the ICC profile that `code_points` describe, if they take priority."""
    info = image.info
    if not (code_points and code_points.overrides(bool(info.get("icc_profile")))):
        return image
    chromaticities = _CHROMATICITIES_BY_CODE.get(code_points.primaries, _SRGB)
    curve: Any = 1.0 if code_points.transfer == _LINEAR else "srgb"
    if code_points.is_hdr:
        image = convert_samples(np.asarray(image)) if image.mode == "I;16" else image
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if code_points.transfer == _HLG:
            image = image.filter(_make_hlg_table())
        peak_level = np.asarray(image.resize((_PEAK_SIDE, _PEAK_SIDE), Image.Resampling.BOX))[..., :3].max()
        curve = tuple(_compute_tone_curve(code_points, int(peak_level)))
        info.pop("transparency", None)
    is_gray = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    image.info = info | {"icc_profile": _make_profile(is_gray, chromaticities, curve)}
    return image


def make_adobe_rgb_profile() -> bytes:
    """Return an ICC profile of Adobe RGB (1998)."""
    return _make_profile(False, _ADOBE_RGB, _ADOBE_RGB_GAMMA)


def make_gamma_profile(
    is_gray: bool, gamma: float | None, chromaticities: Chromaticities | None
) -> bytes | None:
    """Return a gray (`is_gray`) or RGB profile with the decoding exponent `gamma` and `chromaticities`.

    A value that is missing or invalid is taken to be sRGB's. Returns None if both are sRGB's.
    """
    if not (gamma and _MIN_GAMMA < gamma < _MAX_GAMMA and abs(gamma - _SRGB_GAMMA) > _GAMMA_TOLERANCE):
        gamma = None
    if (
        is_gray
        or not chromaticities
        or not all(0 < value < 1 for value in chromaticities[:2])
        or max(abs(a - b) for a, b in zip(chromaticities, _SRGB, strict=True)) < _CHROMATICITY_TOLERANCE
    ):
        chromaticities = _SRGB
    if gamma is None and chromaticities is _SRGB:
        return None
    try:
        return _make_profile(is_gray, chromaticities, gamma or "srgb")
    except RuntimeError:  # the primaries are collinear
        return None


@cache
def _make_hlg_table() -> Any:
    """Return a filter from HLG to gamma-encoded display light, which depends on all three channels."""
    from PIL import ImageFilter

    signal = np.indices((_HLG_TABLE_SIDE,) * 3)[::-1].reshape(3, -1).T / (_HLG_TABLE_SIDE - 1)
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12  # as in ITU-R BT.2100
    scene = np.where(signal <= 0.5, signal**2 / 3, highlights)
    display = scene * (scene @ _BT2020_LUMINANCE_WEIGHTS)[:, None] ** (_HLG_SYSTEM_GAMMA - 1)
    return ImageFilter.Color3DLUT(_HLG_TABLE_SIDE, (display ** (1 / _HLG_OUTPUT_GAMMA)).ravel().tolist())


def _compute_tone_curve(code_points: CodePoints, peak_level: int) -> NDArray[np.float64]:
    """Return the linear light, from 0 to 1, to display for each 8-bit level of the HDR `code_points`.

    Reference white maps to 1. If the declared peak or the level `peak_level` is brighter, an extended
    Reinhard curve maps that to 1 instead.
    """
    signal = np.linspace(0, 1, 256)
    if code_points.transfer == _PQ:  # the constants are those of ITU-R BT.2100
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        nits = _HLG_PEAK_NITS * signal**_HLG_OUTPUT_GAMMA  # the output of `_make_hlg_table`
    light, knee = nits / _REFERENCE_WHITE_NITS, _TONE_CURVE_KNEE
    excess = np.maximum(light - knee, 0) / (1 - knee)
    peak_excess = max(
        excess[peak_level], (code_points.peak_nits / _REFERENCE_WHITE_NITS - knee) / (1 - knee), 1
    )
    compressed = excess * (1 + excess / peak_excess**2) / (1 + excess)
    return np.minimum(np.minimum(light, knee) + (1 - knee) * compressed, 1)


@lru_cache(maxsize=64)
def _make_profile(is_gray: bool, chromaticities: Chromaticities, curve: float | str | tuple[float]) -> bytes:
    """Return a gray (`is_gray`) or RGB profile of `chromaticities` and `curve`: a gamma, name or table."""
    import imagecodecs

    options: dict[str, Any] = {"whitepoint": chromaticities[:2]}
    if not is_gray:
        options["primaries"] = chromaticities[2:]
    if isinstance(curve, float):
        options["gamma"] = curve
    else:
        options["transferfunction"] = curve if isinstance(curve, str) else np.array(curve, np.float32)
    profile = imagecodecs.cms_profile("gray" if is_gray else "rgb", **options)
    return profile[:24] + bytes(12) + profile[36:]  # without the creation time, so that profiles compare
