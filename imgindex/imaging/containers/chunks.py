"""PNG, WebP, GIF and BMP."""

import struct
import zlib

from imgindex.imaging.containers.container import Container
from imgindex.imaging.containers.photoshop import parse_resources
from imgindex.imaging.containers.tiff import parse_exif

_PNG_IMAGE_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT"}
_PNG_TECHNICAL_CHUNKS = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI", b"sBIT", b"bKGD"}
_PNG_TECHNICAL_CHUNKS |= {b"hIST", b"sPLT", b"pHYs", b"tIME", b"iDOT", b"vpAg", b"caNv", b"orNT", b"IEND"}
_MAX_TEXT_BYTES = 64 << 20  # decompressed, in all of a file's chunks: Pillow's limit
_GIF_EXTENSION, _GIF_IMAGE, _GIF_END = b"!,;"
_GIF_CONTROL, _GIF_COMMENT = 0xF9, 0xFE
_GIF_LOOP_PREFIXES = b"\x0bNETSCAPE2.0", b"\x0bANIMEXTS1.0"
_GIF_TECHNICAL_PREFIXES = b"\x0bICCRGBG1012", b"\x0bImageMagick"
_GIF_XMP_PREFIX, _GIF_XMP_TRAILER_BYTES = b"\x0bXMP DataXMP", 258


def parse_png(data: bytes, container: Container) -> None:
    """Add the metadata, animation frames and unknown chunks of the PNG file `data` to `container`."""
    view, end, name, image_chunks, remaining_bytes = memoryview(data), 8, b"", [], _MAX_TEXT_BYTES
    container.bit_depth = 8 if data[25] == 3 else data[24]  # color type 3 has a palette of 8-bit samples
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, end)
        body, end = view[end + 8 : end + 8 + length], end + 12 + length
        if name in _PNG_IMAGE_CHUNKS:
            image_chunks.append((name, body))
        elif name == b"eXIf":
            parse_exif(bytes(body), container)
        elif name in (b"tEXt", b"zTXt", b"iTXt"):
            try:
                keyword, text = decode_png_text(name, bytes(body), remaining_bytes)
                remaining_bytes -= len(text)
                _add_png_text(keyword, text, container)
            except ValueError, zlib.error:
                container.add_block("malformed text", body)
        elif name not in _PNG_TECHNICAL_CHUNKS:
            container.add_block(f"{ascii(name)[2:-1]} chunk", body)
    if len(names := [name for name, _ in image_chunks]) > 2 and b"fcTL" in names:
        # The default image is a further image, unless a frame control chunk precedes it.
        container.frame_count = names.count(b"fcTL") + (names.index(b"IDAT") < names.index(b"fcTL"))
    if container.frame_count > 1:
        container.add_block("frames", *(body for _, body in image_chunks))
    container.add_trailer(data, end)


def decode_png_text(name: bytes, body: bytes, max_bytes: int = _MAX_TEXT_BYTES) -> tuple[str, bytes]:
    """Return the lower-case keyword and the text, up to `max_bytes`, in the `body` of a `name` chunk.

    An embedded profile is returned as binary, under its type, such as "exif" or "xmp".
    """
    raw_keyword, text = body.split(b"\0", 1)
    is_compressed = name == b"zTXt"
    if name == b"iTXt":
        is_compressed = text.startswith(b"\1")
        _language, _translated_keyword, text = text[2:].split(b"\0", 2)
    elif is_compressed:
        text = text[1:]
    if is_compressed:
        decompressor = zlib.decompressobj()
        text = decompressor.decompress(text, max(max_bytes, 1))
        if not decompressor.eof:
            raise ValueError(f"the text is truncated or larger than {max_bytes} bytes")
    keyword = raw_keyword.decode("latin-1").lower().replace("xml:com.adobe.xmp", "xmp")
    if keyword.startswith("raw profile type "):  # ImageMagick's: a name, a length and hexadecimal digits
        _name, _length, digits = text.split(None, 2)
        return keyword.removeprefix("raw profile type "), bytes.fromhex(digits.decode("ascii"))
    return keyword, text


def _add_png_text(keyword: str, text: bytes, container: Container) -> None:
    """Add a PNG text chunk's `text` to `container` as XMP, EXIF, IPTC or plain text, by its `keyword`."""
    if keyword == "xmp":
        container.xmp.append(text)
    elif keyword in ("exif", "app1"):
        parse_exif(text, container)
    elif keyword in ("iptc", "8bim") and text.startswith(b"\x1c"):
        container.iptc.append(text)
    elif keyword in ("iptc", "8bim"):
        parse_resources(text.removeprefix(b"Photoshop 3.0\0"), container)
    elif keyword not in ("icc", "icm") or text[36:40] != b"acsp":  # an ICC profile is technical
        container.texts.append((keyword, text))


def parse_webp(data: bytes, container: Container) -> None:
    """Add the metadata, animation frames and unknown chunks of the WebP file `data` to `container`."""
    view, end, frames = memoryview(data), 12, []
    riff_end = 8 + int.from_bytes(data[4:8], "little")
    while end < riff_end:
        name, length = struct.unpack_from("<4sI", data, end)
        body, end = view[end + 8 : end + 8 + length], end + 8 + length + length % 2
        if name in (b"ANIM", b"ANMF"):
            frames.append(body)
            if name == b"ANMF" and body[16:20] != b"VP8L":
                container.is_lossless = False
        elif name == b"VP8 ":
            container.is_lossless = False
        elif name == b"EXIF":
            parse_exif(bytes(body), container)
        elif name in (b"XMP ", b"XMP\0"):  # ImageMagick writes the second
            container.xmp.append(bytes(body))
        elif name not in (b"VP8X", b"VP8L", b"ALPH", b"ICCP"):
            container.add_block(f"{ascii(name)[2:-1]} chunk", body)
    if len(frames) > 2:
        container.frame_count = len(frames) - 1  # the first is the animation's header
        container.add_block("frames", *frames)
    container.add_trailer(data, end)


def parse_gif(data: bytes, container: Container) -> None:
    """Add the frames and extension blocks of the GIF file `data` to `container`."""
    view, end, frame_count = memoryview(data), 13 + _get_palette_size(data[10]), 0
    frames = [view[6:end]]
    while end < len(data) and data[end] in (_GIF_EXTENSION, _GIF_IMAGE):
        start, is_image = end, data[end] == _GIF_IMAGE
        end += 11 + _get_palette_size(data[end + 9]) if is_image else 2
        body_start = end
        while length := data[end]:
            end += length + 1
        end += 1
        frame_count += is_image
        container.frame_count = max(frame_count, 1)
        if is_image or data[start + 1] == _GIF_CONTROL or data.startswith(_GIF_LOOP_PREFIXES, body_start):
            frames.append(view[start:end])
        elif data[start + 1] == _GIF_COMMENT:
            container.texts.append(("comment", _join_gif_subblocks(data, body_start)))
        elif data.startswith(_GIF_XMP_PREFIX, body_start):  # stored whole, not in sub-blocks
            container.xmp.append(data[body_start + len(_GIF_XMP_PREFIX) : end - _GIF_XMP_TRAILER_BYTES])
        elif not data.startswith(_GIF_TECHNICAL_PREFIXES, body_start):
            container.add_block("GIF extension", view[start:end])
    if frame_count > 1:
        container.add_block("frames", *frames)
    container.add_trailer(data, end + (end < len(data) and data[end] == _GIF_END))


def _get_palette_size(flags: int) -> int:
    """Return the size in bytes of the color table that a GIF descriptor's `flags` announce."""
    return 6 << (flags & 7) if flags & 0x80 else 0


def _join_gif_subblocks(data: bytes, offset: int) -> bytes:
    """Return the concatenated length-prefixed sub-blocks that start at `offset` in `data`."""
    joined = bytearray()
    while length := data[offset]:
        joined += data[offset + 1 : offset + 1 + length]
        offset += length + 1
    return bytes(joined)


def parse_bmp(data: bytes, container: Container) -> None:
    """Add any bytes after the declared end of the BMP file `data` to `container`."""
    container.add_trailer(data, int.from_bytes(data[2:6], "little"))
