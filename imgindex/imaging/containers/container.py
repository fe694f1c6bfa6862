"""What every container parser produces."""

from dataclasses import dataclass, field
from typing import Any

type Bytes = bytes | memoryview


@dataclass(slots=True)
class Container:
    """The parts of one file. Parsers omit technical parts, which any re-save regenerates."""

    is_exhaustive: bool = False  # an input: false lets parsers skip what `read_file_metadata` does not use
    format: str = ""
    frame_count: int = 1
    bit_depth: int = 8
    is_lossless: bool = True
    exif: dict[str, list[Any]] = field(default_factory=dict)  # "exif:271" or "gps:2", to each occurrence
    xmp: list[bytes] = field(default_factory=list)
    iptc: list[bytes] = field(default_factory=list)
    texts: list[tuple[str, bytes]] = field(default_factory=list)  # (lower-case keyword, text)
    blocks: list[tuple[str, Bytes]] = field(default_factory=list)  # (user-facing label, opaque content)

    def add_block(self, label: str, *parts: Bytes) -> None:
        """Record each of `parts` as an opaque block named `label`."""
        self.blocks += [(label, part) for part in parts]

    def add_trailer(self, data: bytes, start: int) -> None:
        """Record the bytes of `data` from offset `start`, which follow the image, unless they are padding."""
        if self.is_exhaustive and (trailer := data[start:].rstrip(b"\0")).strip(b"\0\xff\r\n "):
            label = next((label for marker, label in _TRAILER_LABELS if marker in trailer), "appended data")
            self.add_block(label, trailer)


_TRAILER_LABELS = [
    (b"ftypmp4", "motion video"),
    (b"ftypiso", "motion video"),
    (b"ftypqt", "motion video"),
    (b"hdr-gain-map", "HDR gain map"),
    (b"HDRGainMap", "HDR gain map"),
    (b"DepthMap", "depth map"),
    (b"\xff\xd8\xff\xe1", "second picture"),
    (b"\xff\xd8\xff\xe0", "second picture"),
    (b"\xff\xd8\xff\xdb", "second picture"),
]
