"""Converts any accepted image argument to content that can be hashed, sent to a worker and decoded.

An ImageError raised here gives only the reason. The caller adds the image's name.
"""

import hashlib
import io
import os
import stat
from typing import IO

import numpy as np
from PIL import Image

from imgindex.core import paths, system
from imgindex.core.errors import ImageError
from imgindex.core.type_aliases import ImageLike
from imgindex.imaging import formats
from imgindex.imaging.frame import Frame
from imgindex.imaging.pillow_internals import load_strictly
from imgindex.imaging.pillow_plugins import translate_decoder_errors

ImageContent = bytes | Image.Image | np.ndarray

_ARRAY_MODES = ("L", "LA", "RGB", "RGBA", "I;16")  # the modes that an array can represent
_DISPLAY_KEYS = "exif", "xmp", "icc_profile", "transparency"
_SINGLE_READ_BYTES = 1 << 20  # up to here a second read costs more than checking the header first saves


def read_content(image: ImageLike) -> ImageContent:
    """Return a picklable copy of `image`, so that the caller may reuse a buffer or seek to another frame."""
    if isinstance(image, str | os.PathLike):
        return read_file(image)[0]
    if isinstance(image, bytes | bytearray | memoryview):
        formats.check_file_size(memoryview(image).nbytes)
        return bytes(image)
    if isinstance(image, np.ndarray):
        array = check_array(image)
        return np.array(array, array.dtype.newbyteorder("="), order="C")
    if isinstance(image, Image.Image):
        return _copy_image(image)
    if hasattr(image, "read"):
        return _read_stream(image)
    raise ImageError(
        f"expected a path, bytes, a binary file, a Pillow image or a NumPy array, not {type(image).__name__}"
    )


def compute_digest(content: ImageContent) -> bytes:
    """Return the SHA-256 of `content`: a file's bytes, or a decoded image's shape and upright pixels."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    mode = ""
    if isinstance(content, Image.Image):
        image = _copy_image(content)
        if image.mode not in _ARRAY_MODES and not image.mode.startswith("I;16"):
            mode = image.mode
        content = np.asarray(Frame.from_image(image).apply_orientation(image))
    else:
        content = check_array(content)
    pixels = np.ascontiguousarray(content, content.dtype.newbyteorder("<"))
    hasher = hashlib.sha256(f"pixels {mode} {pixels.dtype.str} {pixels.shape}".encode())
    hasher.update(pixels.data)
    return hasher.digest()


def read_file(path: str | os.PathLike[str]) -> tuple[bytes, os.stat_result]:
    """Return the bytes and stat result of the image file `path`.

    Raises ImageError if it is unreadable, too large or not an image, or changes during the read.
    """
    try:
        _check_openable(path)
        # The path may have become a FIFO since.
        with open(os.open(path, system.READ_FLAGS), "rb", buffering=formats.HEADER_BYTES) as file:
            before = os.fstat(file.fileno())
            _check_regular_file(before)
            formats.check_file_size(before.st_size)
            if before.st_size > _SINGLE_READ_BYTES:
                formats.require_image_format(os.read(file.fileno(), formats.HEADER_BYTES))
                os.lseek(file.fileno(), 0, os.SEEK_SET)
            # Buffered, so that one allocation is filled although a system call returns less than 2 GiB.
            data = file.read(before.st_size)
        after = os.stat(path)
    except OSError as error:
        raise ImageError(paths.format_os_error(error)) from error
    except ValueError as error:
        raise ImageError("not a valid path") from error
    if len(data) != before.st_size or _get_file_version(before) != _get_file_version(after):
        raise ImageError("the file changed while it was being read")
    formats.require_image_format(data)
    return data, after


def check_array(array: np.ndarray) -> np.ndarray:
    """Return `array` without a length-1 channel axis. Raises ImageError for an ambiguous dtype or shape."""
    if array.dtype.kind != "u" or array.itemsize > 2:
        hint = {
            "f": "(array * 255).round().astype('uint8') if its values run from 0 to 1",
            "b": "array.astype('uint8') * 255",
        }.get(array.dtype.kind, "array.astype('uint8') if its values run from 0 to 255")
        raise ImageError(f"an array must be uint8 or uint16, not {array.dtype}: use {hint}")
    if array.ndim != 2 and not (array.ndim == 3 and 1 <= array.shape[2] <= 4):
        hint = {
            1: "use array.tobytes() if it holds an encoded file",
            3: "use array.transpose(1, 2, 0) if its channels come first",
        }.get(array.ndim, "pass one image at a time, such as array[0]")
        raise ImageError(
            f"an array must be shaped (H, W) or (H, W, C) with up to 4 channels, not {array.shape}: " + hint
        )
    formats.check_dimensions(array.shape[1], array.shape[0])
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def _check_openable(path: str | os.PathLike[str]) -> None:
    """Raise ImageError unless `path` resolves to a regular file outside any index directory."""
    stat_result = os.lstat(path)
    if stat.S_ISLNK(stat_result.st_mode):
        path, stat_result = os.path.realpath(path), os.stat(path)
    _check_regular_file(stat_result)
    if paths.is_index_directory(os.path.dirname(path)):
        raise ImageError("part of an index, not an image")


def _check_regular_file(stat_result: os.stat_result) -> None:
    """Raise ImageError unless `stat_result` is that of a regular file."""
    if not stat.S_ISREG(stat_result.st_mode):
        raise ImageError(
            "a directory, not a file" if stat.S_ISDIR(stat_result.st_mode) else "not a regular file"
        )


def _get_file_version(stat_result: os.stat_result) -> tuple[int, int, int]:
    """Return the (inode, size, mtime) of `stat_result`, which changes when the file is modified."""
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns


def _read_stream(file: IO[bytes]) -> bytes:
    """Return all bytes of a seekable `file`, restoring its position, or the remaining bytes of a pipe."""
    if isinstance(file, io.TextIOBase):
        raise ImageError("the file is open as text: open it with mode 'rb'")
    try:
        if not (hasattr(file, "seekable") and file.seekable()):
            return _read_to_end(file)
        position = file.tell()
        try:
            file.seek(0, os.SEEK_END)
            formats.check_file_size(file.tell())
            file.seek(0)
            return _read_to_end(file)
        finally:
            file.seek(position)
    except (OSError, ValueError) as error:
        raise ImageError(f"the file cannot be read ({error})") from error


def _read_to_end(file: IO[bytes]) -> bytes:
    """Return the remaining bytes of `file`. Raises ImageError as soon as it is too large or not an image."""
    buffer = io.BytesIO()
    while chunk := file.read(_SINGLE_READ_BYTES):
        start = buffer.tell()
        formats.check_file_size(start + buffer.write(chunk))
        if start < formats.HEADER_BYTES <= buffer.tell():
            formats.require_image_format(buffer.getvalue())
    return buffer.getvalue()


def _copy_image(image: Image.Image) -> Image.Image:
    """Return a loaded copy of `image` without a palette or color key, and with only display metadata."""
    formats.check_dimensions(*image.size)
    with translate_decoder_errors("image"):
        load_strictly(image)
        has_color_key = image.mode in ("1", "L", "RGB") and "transparency" in image.info
        if has_color_key or image.mode in ("P", "PA"):
            mode = "LA" if image.mode in ("1", "L") else "RGBA" if image.has_transparency_data else "RGB"
            copy = image.convert(mode)
        else:
            copy = image.convert("L") if image.mode == "1" else image.copy()
    copy.info = {key: copy.info[key] for key in _DISPLAY_KEYS if key in copy.info}
    return copy
