"""Builders of image files, and the comparison that the decoding tests share."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageOps
from synthetic_images import encode_image, make_test_image

from imgindex.imaging.decode import DECODED_SIDE, decode_image

PHOTO = make_test_image(1, (301, 203))
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "TGA", "PPM"]


def compute_decode_error(content, expected):
    """Mean absolute difference, in levels of 255, from a plain Pillow resize of the expected image."""
    reference = np.asarray(
        expected.convert("RGB").resize((DECODED_SIDE, DECODED_SIDE), Image.Resampling.BILINEAR), float
    )
    return np.abs(decode_image(content).pixels - reference).mean()


def make_exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def apply_orientation(image, orientation):
    image = image.copy()
    image.info["exif"] = make_exif(orientation)
    return ImageOps.exif_transpose(image)


def make_png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def make_flat_jpeg(width, height):
    """A baseline JPEG of any size, without ever holding its pixels: one flat block, repeated."""
    small = encode_image(Image.new("L", (8, 8), 128), "JPEG", optimize=True)  # a block is two zero bits
    frame, scan = small.index(b"\xff\xc0") + 5, small.index(b"\xff\xda") + 10
    blocks = bytes(width * height // 64 // 4)
    return small[:frame] + struct.pack(">HH", height, width) + small[frame + 4 : scan] + blocks + b"\xff\xd9"


def make_raw_file(orientation=1, is_dng=True, preview="bitmap"):
    """Laid out as cameras do: a preview first, and the 900 x 600 sensor image in a subdirectory."""
    tags = [(271, "s", 0, "NIKON CORPORATION"), (272, "s", 0, "NIKON D750"), (274, "H", 1, orientation)]
    tags += [(50706, "B", 4, (1, 4, 0, 0))] * is_dng
    sensor_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    sensor = np.asarray(PHOTO.convert("L").resize((900, 600)), np.uint16) * (257 if is_dng else 16)
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as tiff:
        if preview:
            tiff.write(np.asarray(PHOTO), subfiletype=1, subifds=1, extratags=tags, metadata=None)
        tiff.write(sensor, photometric="cfa", extratags=sensor_tags + tags * (not preview), metadata=None)
    if preview == "jpeg":  # tifffile cannot encode one by itself
        jpeg = encode_image(PHOTO, "JPEG", quality=95)
        buffer.seek(0)
        with tifffile.TiffFile(buffer) as tiff:
            page = tiff.pages[0]
            for tag, value in (
                ("Compression", 7),
                ("PhotometricInterpretation", 6),
                ("StripByteCounts", len(jpeg)),
            ):
                page.tags[tag].overwrite(value)
            buffer.seek(page.dataoffsets[0])
            buffer.write(jpeg)
    return buffer.getvalue()


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, metadata=None, **options)
    return buffer.getvalue()


def insert_png_chunks(data, *chunks):
    return data[:33] + b"".join(make_png_chunk(*chunk) for chunk in chunks) + data[33:]


def make_xmp(attribute):
    return f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
        <rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
        {attribute}/></rdf:RDF></x:xmpmeta>""".encode()


def make_psd(channels, color_mode=3, is_compressed=False, is_large=False, layer_count=0, resources=()):
    """A Photoshop document whose composite is the (channels, H, W) array `channels`."""
    length_bytes, rows = 8 if is_large else 4, [row.tobytes() for plane in channels for row in plane]
    header = struct.pack(
        ">4sH6xHIIHH", b"8BPS", 1 + is_large, *channels.shape, 8 * channels.itemsize, color_mode
    )
    block = b"".join(
        struct.pack(">4sHHI", b"8BIM", resource_id, 0, len(body)) + body + bytes(len(body) % 2)
        for resource_id, body in resources
    )
    layers = (2).to_bytes(length_bytes) + struct.pack(">h", layer_count) if layer_count else b""
    if is_compressed:
        rows = [bytes(imagecodecs.packbits_encode(row)) for row in rows]
        rows = [len(row).to_bytes(length_bytes // 2) for row in rows] + rows
    sections = [bytes(4), len(block).to_bytes(4), block, len(layers).to_bytes(length_bytes), layers]
    return b"".join([header, *sections, int(is_compressed).to_bytes(2), *rows])
