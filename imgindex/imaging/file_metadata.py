"""What a file says about itself, from its EXIF, XMP and IPTC and from XMP sidecars."""

import json
import os
from contextlib import suppress
from typing import Any

from imgindex.core.paths import list_sidecar_paths
from imgindex.imaging import tags as tag_values
from imgindex.imaging.containers import parse_container
from imgindex.imaging.containers.container import Container
from imgindex.imaging.tags import Tags, list_texts, read_tags

_MAX_SIDECAR_BYTES = 64 << 20  # edit histories with masks reach a few megabytes
_MAX_FIELD_BYTES = 15 << 10  # as JSON, so that the four text fields fit in the 64 KiB that an entry stores


def read_file_metadata(data: bytes, path: str | None = None) -> dict[str, Any]:
    """Return the metadata fields of the image file `data`, without those that are absent, malformed or huge.

    The fields are capture_time, camera, lens, latitude, longitude, rating, keywords, caption, format and
    frame_count. An XMP sidecar next to `path` overrides the fields that it has. Never raises.
    """
    container = Container()
    with suppress(Exception):  # malformed data raises many types, and leaves what was read before it
        parse_container(data, container)
    fields = _extract_fields(container)
    if path is not None:
        for packet in _read_sidecars(path):
            fields |= _extract_fields(Container(xmp=[packet]))
    if container.format:
        fields |= {"format": container.format, "frame_count": container.frame_count}
    return fields


def read_image_metadata(image: object, content: object) -> dict[str, Any]:
    """Return the file metadata of the argument `image`, which was read as `content`. Pixels have none."""
    if not isinstance(content, bytes):
        return {}
    return read_file_metadata(content, os.fsdecode(image) if isinstance(image, str | os.PathLike) else None)


def _read_sidecars(path: str) -> list[bytes]:
    """Return the contents of a.xmp, then of the more specific a.jpg.xmp, for the `path` a.jpg."""
    packets = []
    for sidecar in list_sidecar_paths(path):
        with suppress(OSError, ValueError):
            if os.access(sidecar, os.R_OK) and os.path.isfile(sidecar):  # `access` fails faster
                with open(sidecar, "rb") as file:
                    packets.append(file.read(_MAX_SIDECAR_BYTES))
    return packets


def _extract_fields(container: Container) -> dict[str, Any]:
    """Return the metadata fields (capture time, camera and so on) in the tags of `container`, by name."""
    if not (container.exif or container.xmp or container.iptc or container.texts):
        return {}
    tags = read_tags(container)
    times = tag_values.list_times(tags, tag_values.CAPTURE_TIME_TAGS + tag_values.CREATION_TIME_TAGS)
    positions = tag_values.list_positions(tags)
    keywords = list(dict.fromkeys(list_texts(tags, tag_values.KEYWORD_TAGS)))
    candidates: dict[str, list[Any]] = {
        "capture_time": [time.partition(".")[0] for time in times],
        "camera": _list_products(tags, tag_values.MAKE_TAGS, tag_values.MODEL_TAGS),
        "lens": _list_products(tags, tag_values.LENS_MAKE_TAGS, tag_values.LENS_TAGS),
        "latitude": [latitude for latitude, _ in positions],
        "longitude": [longitude for _, longitude in positions],
        "rating": tag_values.list_ratings(tags),
        "keywords": [keywords] if keywords else [],
        "caption": tag_values.list_captions(tags),
    }
    fields = {name: values[0] for name, values in candidates.items() if values}
    return {name: value for name, value in fields.items() if _count_json_bytes(value) <= _MAX_FIELD_BYTES}


def _count_json_bytes(value: Any) -> int:
    """Return the size of `value` as UTF-8 JSON."""
    return len(json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass"))


def _list_products(tags: Tags, make_names: tuple[str, ...], model_names: tuple[str, ...]) -> list[str]:
    """Return each "make model" in `tags` under `make_names` and `model_names`.

    The make is omitted where the model repeats it, as in "NIKON D70".
    """
    makes, models = list_texts(tags, make_names), list_texts(tags, model_names)
    if not (makes and models):
        return makes or models
    brand = makes[0].split()[0].casefold()
    return [model if model.casefold().startswith(brand) else f"{makes[0]} {model}" for model in models]
