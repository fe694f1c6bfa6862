"""Feature extraction: computes an image's record and signature."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from imgindex.core.errors import UsageError
from imgindex.core.metadata import Metadata
from imgindex.core.settings import Settings
from imgindex.features.record import (
    Records,
    compute_checksums,
    get_content_ids,
    get_pyramid_column,
    get_record_dtype,
)

if TYPE_CHECKING:
    from imgindex.features.copies.query_parts import QueryPart
    from imgindex.features.mixture import Mixture
    from imgindex.imaging.decode import DecodedImage
    from imgindex.imaging.source import ImageContent

_MIXTURE_SIDE = 32  # mixtures are fitted to an image of this many pixels per side


FeatureName = Literal["pyramid", "mixture", "fingerprint"]  # the separately computed parts of a base record
ALL_FEATURES: tuple[FeatureName, ...] = get_args(FeatureName)


class SourceImage:
    """An image's content, which is decoded at most once for all the features that are computed from it."""

    def __init__(self, content: ImageContent) -> None:
        """Wrap `content`, without decoding it."""
        self.content = content

    @cached_property
    def decoded(self) -> DecodedImage:
        """The result of `decode_image`. Raises `ImageError` if it cannot be decoded."""
        from imgindex.imaging import decode

        return decode.decode_image(self.content)

    def decode_pixels(self, side: int) -> NDArray[np.uint8]:
        """Return (`side`, `side`, 3) sRGB pixels. Call it before reading `decoded`, which it also sets."""
        from imgindex.imaging import decode

        self.decoded, pixels = decode.decode_at_two_sizes(self.content, side)
        return pixels


class Embedding(NamedTuple):
    """An image's vector, from the model whose weights have `fingerprint`."""

    fingerprint: str
    vector: NDArray[np.float32]


class Signature:
    """Everything that an index keeps about one image. `Index.query` takes it in place of the image."""

    __slots__ = ("content_id", "embedding", "file_metadata", "parts", "record", "record_address", "settings")

    def __init__(
        self,
        record: Records,
        settings: Settings,
        file_metadata: Metadata | None = None,
        parts: tuple[QueryPart, ...] = (),
        embedding: Embedding | None = None,
    ) -> None:
        """Wrap the length-1 `record` array of an index with `settings`. `file_metadata` is None if unread.

        `parts` are searched for copies too. They come from pixels, and are never stored.
        `embedding` is from the index's model, if it has one that can run.
        """
        self.parts, self.embedding = parts, embedding
        self.record, self.settings, self.file_metadata = record, settings, file_metadata
        self.record_address: int = record.ctypes.data
        self.content_id = get_content_ids(record["source"])[0]

    @property
    def pyramid(self) -> tuple[NDArray[np.uint8], ...]:
        """(side, side, 3) levels in the index's color space, 1x1 first."""
        return tuple(
            self.record[get_pyramid_column(level)][0].copy() for level in range(self.settings.level_count)
        )

    @property
    def mixture(self) -> Mixture:
        """The Gaussian mixture over the image's colors and positions."""
        from imgindex.features.mixture import Mixture

        return Mixture(self.record["mixture"][0].copy())

    @property
    def width(self) -> int:
        """The width of the upright original, in pixels."""
        return int(self.record["source"]["width"][0])

    @property
    def height(self) -> int:
        """The height of the upright original, in pixels."""
        return int(self.record["source"]["height"][0])

    def check_settings(self, settings: Settings) -> None:
        """Raise `UsageError` unless an index with `settings` has the same color space and size."""
        if (self.settings.color_space, self.settings.size) != (settings.color_space, settings.size):
            raise UsageError(
                "the signature is from an index with another color space or size: describe the image again"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.settings, self.file_metadata, self.parts, self.embedding
        return _unpickle_signature, (self.record.tobytes(), *fields)

    def __repr__(self) -> str:
        return f"<Signature of a {self.width}x{self.height} image>"


def _unpickle_signature(record: bytes, settings: Settings, *fields: Any) -> Signature:
    """Rebuild a signature from `record` bytes, the `settings` of their layout, and its other `fields`."""
    return Signature(np.frombuffer(bytearray(record), get_record_dtype(settings)), settings, *fields)


def get_content_size(content: ImageContent) -> int:
    """Return the file size of `content` in bytes, or 0 for an array or Pillow image."""
    return len(content) if isinstance(content, bytes) else 0


def estimate_memory_bytes(image: object) -> int:
    """Return the approximate memory that `image` occupies, in bytes; 0 for a path or a signature."""
    if isinstance(image, bytes | np.ndarray):
        return len(image) if isinstance(image, bytes) else image.nbytes
    return 4 * image.width * image.height if hasattr(image, "getbands") else 0  # type: ignore[attr-defined]


def extract_record(
    source: SourceImage, digest: bytes, settings: Settings, features: Collection[FeatureName] = ALL_FEATURES
) -> Records:
    """Decode `source`, whose SHA-256 is `digest`, and return a length-1 record array for `settings`.

    Only the columns of `features` are computed.
    """
    from imgindex.features import color, pyramid
    from imgindex.imaging import decode

    content, image = source.content, source.decoded
    record = np.zeros(1, get_record_dtype(settings))
    record["source"] = (
        np.frombuffer(digest, np.uint8),
        get_content_size(content),
        image.width,
        image.height,
        image.is_raw,
    )
    lab = color.convert_to_lab(pyramid.downsample_image(image.pixels, _MIXTURE_SIDE))
    if "pyramid" in features:
        from imgindex.features.sketch import compute_sketch

        if (settings.color_space, settings.size) == ("lab", _MIXTURE_SIDE):
            finest = lab
        else:
            pixels = (
                image.pixels
                if settings.size <= decode.DECODED_SIDE
                else decode.decode_image(content, settings.size).pixels
            )
            finest = color.convert_from_rgb(
                pyramid.downsample_image(pixels, settings.size), settings.color_space
            )
        for level, values in enumerate(pyramid.build_pyramid(finest)):
            record[get_pyramid_column(level)] = values
        record["sketch"], record["sketch_bounds"] = compute_sketch(finest, settings.color_space)
    if "mixture" in features:
        from imgindex.features.appearance import compute_appearance
        from imgindex.features.mixture import fit_mixture

        mixture = fit_mixture(lab)
        record["mixture"], record["appearance"] = mixture.packed, compute_appearance(image, lab, mixture)
    if "fingerprint" in features:
        from imgindex.features.copies.fingerprint import compute_fingerprint

        record["anchors"], record["detail"] = compute_fingerprint(image)
    record["checksum"] = compute_checksums(record)
    return record
