"""A file's first image at full size, with what is known about the precision of its encoding."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, JpegImagePlugin

from imgindex.imaging import formats
from imgindex.imaging.decode import decode_full_size
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_plugins import translate_decoder_errors
from imgindex.imaging.render import convert_to_8bit


@dataclass(frozen=True)
class StoredImage:
    """Pixels in their stored orientation and color space."""

    frame: Frame
    image: Image.Image  # `frame.image` in mode RGB or RGBa
    is_lossless: bool  # false for JPEG, WebP and the like
    bit_depth: int  # of each stored sample
    quantization: NDArray[np.float32] | None  # a JPEG's (2, 8, 8) DCT steps, for luma and chroma
    chroma_sample_area: int  # the pixels that one chroma sample of a JPEG covers; 0 for other formats
    dpi: float  # the horizontal print resolution, or 0 if the file states none

    def convert_colors(self, profile: bytes | None) -> Image.Image | None:
        """Return `image` in the color space of the ICC `profile` (None is sRGB), or None if that fails."""
        if profile == self.frame.icc_profile:
            return self.image
        stored = self.frame.image
        source, target = (
            io.BytesIO(data) if data else ImageCms.createProfile("sRGB")
            for data in (self.frame.icc_profile, profile)
        )
        image = stored if stored.mode == "CMYK" else self.image.convert(self.image.mode.upper())
        try:
            converted = ImageCms.profileToProfile(image, source, target, outputMode=self.image.mode.upper())  # type: ignore[arg-type]
        except ImageCms.PyCMSError:
            return None
        return converted and converted.convert(self.image.mode)


def read_stored_image(data: bytes, is_lossless: bool, bit_depth: int) -> StoredImage:
    """Decode the file `data`, given `is_lossless` and `bit_depth` from its header. Raises ImageError."""
    quantization, chroma_sample_area, header_info = None, 0, {}
    with translate_decoder_errors("image"):
        if formats.detect_format(data) == "JPEG":
            header = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
            formats.check_dimensions(*header.size)
            tables = [header.quantization[table_id] for *_, table_id in header.layer]
            quantization = np.array([tables[0], tables[-1]], np.float32).reshape(2, 8, 8)
            chroma_sample_area, header_info = header.layer[0][1] * header.layer[0][2], header.info
        frame = decode_full_size(data)
        dpi = float((header_info or frame.image.info).get("dpi", (0,))[0])
        image = convert_to_8bit(frame.image)
    return StoredImage(frame, image, is_lossless, bit_depth, quantization, chroma_sample_area, dpi)
