"""The cache of converted models: one directory for each, with a manifest that checksums its files."""

import hashlib
import json
import mmap
import os
import shlex
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from imgindex.core.errors import ModelError
from imgindex.features.embedding.extra import require_extra
from imgindex.features.embedding.tokenizer import TokenizerConfig

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
CACHE_VERSION = 1  # increment when the converted files change
MANIFEST_FILE = "manifest"
TOKENIZER_FILE = "tokenizer.model"
TOKEN_TABLE_FILE = "tokens.table"
IMAGE_FILES = ("image.onnx", "image.weights")
TEXT_FILES = ("text.onnx", "text.weights")


@dataclass(frozen=True)
class ModelInfo:
    """Identifies a model and the shapes that it takes and returns."""

    name: str  # on Hugging Face, or the absolute path of a directory
    fingerprint: str  # SHA-256 of the checkpoint's weights, in hexadecimal
    vector_width: int
    input_side: int  # pixels


@dataclass(frozen=True)
class Manifest:
    """Describes one converted model."""

    info: ModelInfo
    tokenizer: TokenizerConfig
    token_width: int  # values in a token embedding
    image_variant: str
    text_variant: str
    source_signature: str | None  # the sizes and times of a directory's files; None for a download
    conversion_id: str  # unique, so that a running process reloads a repaired model
    size_by_file: dict[str, int]
    crc_by_file: dict[str, int]


def get_model_directory(name: str) -> Path:
    """Return the cache directory of model `name`, which is hashed because it may be any untrusted string."""
    import platformdirs

    root = os.environ.get("IMGINDEX_MODEL_CACHE") or platformdirs.user_cache_path("imgindex") / "models"
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return Path(root, f"{digest[:32]}-v{CACHE_VERSION}").absolute()


def compute_file_crc(path: Path) -> int:
    """Return the CRC-32 of the non-empty file at `path`."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return zlib.crc32(content)


def make_cache_error(name: str, problem: str) -> ModelError:
    """Return the error that states `problem` with model `name`, and the command that solves it."""
    command = f"imgindex embed --model {shlex.quote(name)}" if name.isprintable() else "imgindex embed"
    return ModelError(f"model {name!r} {problem}: run `{command}` to prepare it")


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` into `directory`, as a line with a CRC-32 followed by JSON."""
    content = json.dumps(asdict(manifest), indent=2).encode()
    (directory / MANIFEST_FILE).write_bytes(b"%d\n%b" % (zlib.crc32(content), content))


def read_manifest(name: str) -> Manifest:
    """Return the manifest of model `name`. Raise `ModelError` if it is missing or damaged."""
    directory = get_model_directory(name)
    try:
        crc, _, content = (directory / MANIFEST_FILE).read_bytes().partition(b"\n")
    except OSError as error:
        raise make_cache_error(name, f"is not in the cache at {directory.parent}") from error
    if not content or crc != b"%d" % zlib.crc32(content):
        raise make_cache_error(name, f"has a damaged file, {directory / MANIFEST_FILE}")
    fields = json.loads(content)
    info, tokenizer = ModelInfo(**fields.pop("info")), TokenizerConfig(**fields.pop("tokenizer"))
    return Manifest(info, tokenizer, **fields)


def verify_files(manifest: Manifest, checksummed_files: Iterable[str] = ()) -> None:
    """Raise `ModelError` unless `manifest` has every file's size, and the CRC of `checksummed_files`."""
    name, crc_by_file = manifest.info.name, manifest.crc_by_file
    directory, checksummed_files = get_model_directory(name), set(checksummed_files)
    for file_name, size in manifest.size_by_file.items():
        path = directory / file_name
        try:
            is_intact = path.stat().st_size == size and (
                file_name not in checksummed_files or compute_file_crc(path) == crc_by_file[file_name]
            )
        except OSError:
            is_intact = False
        if not is_intact:
            raise make_cache_error(name, f"has a missing or damaged file, {path}")


def check_model(name: str, fingerprint: str) -> None:
    """Raise unless the extra is installed and model `name` is cached with the weights `fingerprint`.

    Raises `MissingExtraError` or `ModelError`. Only loading an encoder verifies checksums.
    """
    require_extra()
    manifest = read_manifest(name)
    check_fingerprint(manifest.info, fingerprint)
    verify_files(manifest)


def check_fingerprint(info: ModelInfo, fingerprint: str) -> None:
    """Raise `ModelError` unless the cached model `info` has the weights `fingerprint`."""
    if info.fingerprint != fingerprint:
        raise ModelError(
            f"model {info.name!r} has other weights than the index's vectors are from: run `imgindex embed` "
            "with --model a directory that holds the old ones, or with --replace to compute new vectors"
        )
