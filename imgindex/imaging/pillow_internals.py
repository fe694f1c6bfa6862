"""The only user of Pillow's private API: decoding that ignores the host application's Pillow settings.

Those settings are process-wide, so changing them during a decode would affect other threads. Instead,
subclasses hold copies of Pillow's methods whose globals are replaced.
"""

import importlib
import io
from collections.abc import Iterable
from functools import cache
from inspect import isfunction
from types import FunctionType, SimpleNamespace
from typing import IO, Any

from PIL import Image, ImageFile

from imgindex.imaging import formats

_PLUGINS = {
    "PNG": "Png",
    "WebP": "WebP",
    "GIF": "Gif",
    "BMP": "Bmp",
    "TIFF": "Tiff",
    "AVIF": "Avif",
    "JPEG2000": "Jpeg2K",
    "PSD": "Psd",
    "TGA": "Tga",
    "ICO": "Ico",
    "PNM": "Ppm",
}


def _copy_with_globals(function: Any, **replacements: object) -> Any:
    """Return a copy of `function` in which `replacements` override its module's globals."""
    scope = function.__globals__ | replacements
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _StrictImageFile(ImageFile.ImageFile):
    """An image file whose `load` always raises on truncated data."""

    load = _copy_with_globals(ImageFile.ImageFile.load, LOAD_TRUNCATED_IMAGES=False)


class _SharedBytesIO(io.BytesIO):
    """A file in memory whose size Pillow can measure without a copy."""

    def getbuffer(self) -> memoryview:
        """Return a read-only view. The inherited method copies the bytes, to make them writable."""
        return memoryview(self.getvalue())


def load_strictly(image: Image.Image) -> None:
    """Load the caller's `image` in place, raising on truncation regardless of `LOAD_TRUNCATED_IMAGES`."""
    if type(image).load is ImageFile.ImageFile.load and getattr(image, "tile", None):
        if image.format in ("JPEG", "MPO"):  # their reader would append an end marker
            vars(image)["load_read"] = image.fp.read  # type: ignore[attr-defined]
        try:
            _StrictImageFile.load(image)
        finally:
            vars(image).pop("load_read", None)
    image.load()


@cache
def _make_plugin_class(format_name: str) -> type:
    """Return a subclass of Pillow's plugin for `format_name` that enforces imgindex's pixel limit.

    Pillow's own limit rejects a TIFF at 179 megapixels and an AVIF at 45.
    """
    name = _PLUGINS[format_name]
    plugin_module = importlib.import_module(f"PIL.{name}ImagePlugin")
    limits = {"MAX_IMAGE_PIXELS": None, "_decompression_bomb_check": _check_size}
    replacements: dict[str, object] = {"Image": SimpleNamespace(**vars(Image) | limits)}
    if format_name == "ICO":  # which opens its images in a second class
        replacements["IcoFile"] = _subclass_with_globals((plugin_module.IcoFile,), replacements)
    return _subclass_with_globals(
        (getattr(plugin_module, f"{name}ImageFile"), _StrictImageFile), replacements
    )


def _subclass_with_globals(bases: tuple[type, ...], replacements: dict[str, object]) -> type:
    """Return a subclass of `bases` in which `replacements` override the globals of the first's methods."""
    methods = {
        key: _copy_with_globals(value, **replacements)
        for key, value in vars(bases[0]).items()
        if isfunction(value)
    }
    return type(bases[0].__name__, bases, methods)


def _check_size(size: tuple[int, int], *_: object, **__: object) -> None:
    """Raise ImageError if `size` (width, height) exceeds the limits. Replaces Pillow's bomb check."""
    if min(size) > 0:
        formats.check_dimensions(*size)


def open_with_plugin(data: bytes | IO[bytes], format_name: str) -> Any:
    """Open `data` as `format_name`, under imgindex's pixel limit, without loading its pixels."""
    image = _make_plugin_class(format_name)(_SharedBytesIO(data) if isinstance(data, bytes) else data)
    formats.check_dimensions(*image.size)
    return image


def load_jpeg2000_level(data: bytes, level: int) -> Image.Image:
    """Decode the JPEG 2000 file `data` at 1 / 2 ** `level` of its size.

    Pillow's `reduce` rounds the size to nearest, and so fails where the codec rounds it up.
    """
    image = open_with_plugin(data, "JPEG2000")
    image._size = tuple(-(-length >> level) for length in image.size)
    tile = image.tile[0]
    image.tile = [tile._replace(extents=(0, 0, *image.size), args=(tile.args[0], level, *tile.args[2:]))]
    _StrictImageFile.load(image)
    return image


def decode_scaled_jpeg(
    parts: Iterable[bytes | memoryview], mode: str, raw_mode: str, size: tuple[int, int], scale: int
) -> Image.Image:
    """Decode the concatenated `parts`, a JPEG of `size` pixels, at 1/`scale`, by calling the codec directly.

    `mode` is the result's, and `raw_mode` the codec's pixel layout. Raises EOFError if the data is truncated,
    and ValueError if it is corrupt.
    """
    image = Image.new(mode, (-(-size[0] // scale), -(-size[1] // scale)), None)
    decoder, remainder = Image._getdecoder(mode, "jpeg", (raw_mode, "", scale, 0)), b""
    decoder.setimage(image.im, (0, 0, *image.size))
    for part in parts:
        buffer = remainder + part if remainder else part
        consumed_bytes, error_code = decoder.decode(buffer)
        if error_code:
            raise ValueError(f"the JPEG codec failed with code {error_code}")
        if consumed_bytes < 0:
            return image
        remainder = bytes(buffer[consumed_bytes:])
    raise EOFError("the JPEG data ends before its last pixel")
