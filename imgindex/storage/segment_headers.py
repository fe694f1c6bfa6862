"""What a segment says about itself, which is all that a repair has once `data.mdb` is lost."""

import json
import mmap
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from imgindex.core.settings import COLOR_SPACES, SIZES, Settings
from imgindex.features.record import SIGNATURE_VERSION, Records, get_pyramid_column, get_record_dtype
from imgindex.storage.manifest import Segment, StoredGroup
from imgindex.storage.recovered import BASE_RECORDS, RecoveredFile
from imgindex.storage.segments import DESCRIPTION_ATTRIBUTE

_MANIFEST_START = msgpack.packb("settings")  # follows its CRC-32 and its map's one-byte header
_MAX_MANIFEST_BYTES = 1 << 20


def read_header(directory: Path, path: Path) -> RecoveredFile | None:
    """Return the layout of the segment at `path` in the index `directory`, or None if it is unreadable.

    The parameters of base records are the settings: for a format 1 segment, only `size`.
    """
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            description = json.loads(file.attrs.get(DESCRIPTION_ATTRIBUTE, "{}"))
            if description.get("signature_version", SIGNATURE_VERSION) != SIGNATURE_VERSION:
                return None
            if "group" in description:
                parameters = description["parameters"]
                dtype = np.dtype(
                    [(name, file[name].dtype, file[name].shape[1:]) for name in description["columns"]]
                )
            else:
                parameters = description.get("settings") or {"size": 1 << len(file["pyramid"]) - 1}
                dtype = get_record_dtype(Settings(**parameters))
            offsets = {name: int(file[name].id.get_offset()) for name in dtype.names or ()}
            name, first_row = path.relative_to(directory).as_posix(), int(file.attrs["first_row"])
            segment = Segment(name, first_row, len(file["checksum"]), path.stat().st_size, offsets, 0)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        if getattr(error, "errno", None):  # a system call failed, so the file may be intact
            raise
        return None
    return RecoveredFile(
        description.get("group", BASE_RECORDS),
        StoredGroup(0, parameters, dtype, segments=[segment]),
        description.get("has_format_1_rows", True),
    )


def find_stored_settings(data_file: Path) -> dict[str, Any] | None:
    """Return the settings in any intact manifest, of any commit, in the damaged `data_file`, or None."""
    if not data_file.stat().st_size:
        return None
    with open(data_file, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = 4
        while (offset := content.find(_MANIFEST_START, offset + 1)) > 0:
            packed, unpacker = content[offset - 1 : offset + _MAX_MANIFEST_BYTES], msgpack.Unpacker()
            unpacker.feed(packed)
            with suppress(ValueError, msgpack.UnpackException):
                fields = unpacker.unpack()
                if zlib.crc32(packed[: unpacker.tell()]).to_bytes(4) == content[offset - 5 : offset - 1]:
                    return dict(fields["settings"])
    return None


def infer_color_space(records: Records) -> str:
    """Return the color space in which the pyramids of the intact base `records` match their mixtures.

    A mixture is always in L*a*b*, and its weighted mean is the image's mean color.
    """
    from imgindex.features import color

    mixtures = records["mixture"]
    mean_colors = np.einsum("nk,nck->nc", mixtures[:, 0], mixtures[:, 1:4])
    expected = mean_colors * (color.LIGHTNESS_SCALE, 1, 1) + (0, color.CHROMA_OFFSET, color.CHROMA_OFFSET)
    pixels = records[get_pyramid_column(SIZES[0].bit_length() - 1)].reshape(len(records), -1, 3)

    def compute_error(space: str) -> float:
        """Return the mean difference from `expected`, if `pixels` are in the color `space`."""
        lab = pixels if space == "lab" else color.convert_to_lab(color.convert_to_rgb(pixels, space).copy())
        return float(np.abs(lab.mean(axis=1) - expected).mean())

    return min(COLOR_SPACES, key=compute_error)
