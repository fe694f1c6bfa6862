"""The composite image of a Photoshop document.

Pillow reads only 8-bit PSD, and takes a saved selection for transparency. psd-tools copies every layer.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from imgindex.core.errors import ImageError
from imgindex.imaging import formats
from imgindex.imaging.containers.photoshop import PsdLayout, iterate_resources, read_psd_layout
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_plugins import read_with_plugin
from imgindex.imaging.sample_ranges import convert_samples, get_type_range, scale_to_8bit

_MODE_BY_COLOR_MODE = {1: "L", 3: "RGB", 4: "CMYK", 7: "L", 8: "L", 9: "LAB"}  # 7: multichannel; 8: duotone
_DTYPE_BY_BIT_DEPTH = {8: "u1", 16: ">u2", 32: ">f4"}
_ICC_PROFILE, _VERSION_INFO = 1039, 1057
_UNCOMPRESSED, _PACKBITS = 0, 1


def read_psd(data: bytes) -> Frame:
    """Decode the composite of the PSD or PSB file `data`. Raises ImageError if it was saved without one."""
    layout = read_psd_layout(data)
    formats.check_dimensions(layout.width, layout.height)
    resources = {resource_id: body for resource_id, body, _, _ in iterate_resources(layout.resources)}
    if resources.get(_VERSION_INFO, b"")[4:5] == b"\0":
        raise ImageError("the PSD file has no composite image: save it with Maximize Compatibility")
    if layout.color_mode not in _MODE_BY_COLOR_MODE:  # 1-bit or indexed
        return read_with_plugin(data, "PSD")
    mode = _MODE_BY_COLOR_MODE[layout.color_mode]
    has_alpha = layout.has_transparency and mode in ("L", "RGB") and layout.channel_count > len(mode)
    samples = np.moveaxis(_read_channels(data, layout, len(mode) + has_alpha), 0, -1)
    pixels = scale_to_8bit(samples, get_type_range(samples.dtype))
    if has_alpha:  # the colors are composited on white, so subtracting that leaves them premultiplied
        white = 255 - pixels[..., -1:]
        image = convert_samples(
            np.dstack([np.maximum(pixels[..., :-1], white) - white, pixels[..., -1]]), mode + "a"
        )
    elif mode == "LAB":
        image = Image.merge(mode, convert_samples(pixels).split())
    else:
        image = convert_samples(pixels, mode)
    if mode == "CMYK":  # Adobe stores inks inverted
        image = ImageChops.invert(image)
    image.info["icc_profile"] = resources.get(_ICC_PROFILE)
    return Frame.from_image(image)


def _read_channels(data: bytes, layout: PsdLayout, channel_count: int) -> NDArray[np.generic]:
    """Return the first `channel_count` channels of the composite of `data`, shaped (channels, H, W)."""
    offset, shape = layout.composite_offset + 2, (channel_count, layout.height, layout.width)
    compression, dtype = int.from_bytes(data[offset - 2 : offset]), _DTYPE_BY_BIT_DEPTH[layout.bit_depth]
    if compression not in (_UNCOMPRESSED, _PACKBITS):
        raise ValueError(f"compression method {compression}")
    size = np.prod(shape) * layout.bit_depth // 8
    if compression == _PACKBITS:  # each row's compressed size comes first
        size_bytes, row_count = 4 if layout.is_large else 2, layout.channel_count * layout.height
        row_sizes = np.frombuffer(data, f">u{size_bytes}", row_count, offset)
        offset, size = offset + row_sizes.nbytes, row_sizes[: channel_count * layout.height].sum()
    if offset + size > len(data):
        raise ImageError("the PSD file is truncated")
    stream = memoryview(data)[offset : offset + int(size)]
    if compression == _PACKBITS:
        import imagecodecs

        samples = np.empty(shape, dtype)
        if (
            len(imagecodecs.packbits_decode(stream, out=samples.reshape(-1).view(np.uint8).data))
            < samples.nbytes
        ):
            raise ImageError("the PSD file is corrupt: part of the image is missing")
        return samples
    return np.frombuffer(stream, dtype).reshape(shape)
