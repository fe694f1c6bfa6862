"""The return type of every format's reader."""

from dataclasses import dataclass

from PIL import Image

from imgindex.imaging.color_profiles import make_adobe_rgb_profile
from imgindex.imaging.display_tags import DisplayTags, read_display_tags

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Frame:
    """Pixels as stored, possibly at a reduced size, with the metadata needed to display them."""

    image: Image.Image
    size: tuple[int, int]  # of the original, before applying `orientation`
    box: tuple[float, float, float, float]  # the valid area of `image`; edge pixels may be partial
    orientation: int = 1  # as in EXIF
    icc_profile: bytes | None = None
    is_raw: bool = False

    @classmethod
    def from_image(cls, image: Image.Image, tags: DisplayTags | None = None) -> Frame:
        """Return a frame that covers the loaded `image`, with the ICC profile in its `info`.

        `tags` are by default those of the EXIF and XMP in its `info`.
        """
        exif, xmp, profile = (
            value if isinstance(value := image.info.get(key), bytes) else b""
            for key in ("exif", "xmp", "icc_profile")
        )
        tags = tags or read_display_tags(exif, xmp)
        if tags.is_adobe_rgb and not profile and image.mode in ("RGB", "RGBA"):
            profile = make_adobe_rgb_profile()
        return cls(image, image.size, (0, 0, *image.size), tags.orientation, profile or None)

    @property
    def upright_size(self) -> tuple[int, int]:
        """The original's (width, height) after applying the orientation."""
        return self.size[::-1] if self.orientation > 4 else self.size

    def apply_orientation(self, image: Image.Image) -> Image.Image:
        """Return `image`, which is this frame's image or a resized copy, rotated and mirrored upright."""
        return (
            image.transpose(_TRANSPOSE_BY_ORIENTATION[self.orientation])
            if self.orientation in _TRANSPOSE_BY_ORIENTATION
            else image
        )
