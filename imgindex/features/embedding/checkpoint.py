"""Reads a SigLIP checkpoint in the Hugging Face layout: JSON, safetensors and SentencePiece files only."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from imgindex.core.errors import UsageError
from imgindex.features.embedding.cache import DEFAULT_MODEL
from imgindex.features.embedding.tokenizer import TokenizerConfig

CONFIG_FILES = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
_TOKENIZER_PATTERNS = ("tokenizer.model", "spiece.model")
_WEIGHT_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors")
_TOKENIZER_CLASSES = ("SiglipTokenizer", "Siglip2Tokenizer", "GemmaTokenizer")


@dataclass(frozen=True)
class EncoderConfig:
    """The fields of `vision_config` or `text_config`, with the defaults that config.json omits."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-6
    hidden_act: str = "gelu_pytorch_tanh"
    image_size: int = 224
    patch_size: int = 16
    max_position_embeddings: int = 64


@dataclass(frozen=True)
class ModelConfig:
    """The architecture and preprocessing of a checkpoint."""

    vision: EncoderConfig
    text: EncoderConfig
    tokenizer: TokenizerConfig
    pixel_mean: np.ndarray  # for each channel, on a scale of 0 to 255
    pixel_std: np.ndarray


def make_unsupported_error(name: str, reason: str) -> UsageError:
    """Return the error which says that model `name` cannot be used, because of `reason`."""
    return UsageError(
        f"model must be a fixed-resolution SigLIP or SigLIP 2 checkpoint, such as {DEFAULT_MODEL}, "
        f"got {name!r}: {reason}"
    )


def select_files(name: str, file_names: Iterable[str]) -> list[str]:
    """Return which of model `name`'s `file_names` are needed: `CONFIG_FILES`, tokenizer, then weights."""
    available, selected = sorted(file_names), []
    for patterns in [*zip(CONFIG_FILES), _TOKENIZER_PATTERNS, _WEIGHT_PATTERNS]:
        for pattern in patterns:
            if matches := [item for item in available if fnmatchcase(item, pattern) and "/" not in item]:
                selected += matches
                break
        else:
            raise make_unsupported_error(name, f"it has no {patterns[0]}")
    return selected


def read_config(name: str, directory: Path) -> ModelConfig:
    """Parse the `CONFIG_FILES` of model `name` in `directory`. Raise `UsageError` for any other model."""
    try:
        model, pixels, tokenizer = (json.loads((directory / item).read_bytes()) for item in CONFIG_FILES)
        _require_value("model_type", model["model_type"], ["siglip"])  # "siglip2" has a variable resolution
        tokenizer_class = tokenizer["tokenizer_class"].removesuffix("Fast")
        _require_value("tokenizer_class", tokenizer_class, _TOKENIZER_CLASSES)
        vision, text = (_parse_encoder_config(model.get(key, {})) for key in ("vision_config", "text_config"))
        is_siglip1 = tokenizer_class == "SiglipTokenizer"
        return ModelConfig(
            vision,
            text,
            TokenizerConfig(text.max_position_embeddings, "</s>" if is_siglip1 else "<pad>", is_siglip1),
            *(np.array(pixels[key], np.float32) * 255 for key in ("image_mean", "image_std")),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise make_unsupported_error(name, f"its configuration is unusable ({error})") from error


def _parse_encoder_config(values: dict[str, Any]) -> EncoderConfig:
    """Return the `EncoderConfig` for the JSON object `values`."""
    config = EncoderConfig(
        **{item.name: values[item.name] for item in fields(EncoderConfig) if item.name in values}
    )
    _require_value("hidden_act", config.hidden_act, [EncoderConfig.hidden_act])
    return config


def _require_value(key: str, value: object, supported_values: Sequence[str]) -> None:
    """Raise `ValueError` unless the `value` of `key` is one of `supported_values`."""
    if value not in supported_values:
        raise ValueError(f"{key} must be {' or '.join(supported_values)}, got {value!r}")


class Checkpoint:
    """The configuration, tokenizer and weights of model `name` in `directory`."""

    def __init__(self, name: str, directory: Path) -> None:
        import onnx  # noqa: F401 (it registers bfloat16 with NumPy)
        from safetensors import safe_open

        file_names = select_files(name, (path.name for path in directory.iterdir()))
        self.name, self.config = name, read_config(name, directory)
        self.tokenizer_path, *self._weight_paths = (
            directory / item for item in file_names[len(CONFIG_FILES) :]
        )
        files = [safe_open(path, "numpy") for path in self._weight_paths]
        self._file_by_tensor = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    def read_tensor(self, key: str) -> np.ndarray:
        """Return the tensor `key` as float32."""
        return self._file_by_tensor[key].get_tensor(key).astype(np.float32, copy=False)

    def get_lazy_tensor(self, key: str) -> Any:
        """Return a view of the tensor `key` that has `get_shape()`, and reads only the rows sliced."""
        return self._file_by_tensor[key].get_slice(key)

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of the concatenated weight files, in hexadecimal."""
        digest = hashlib.sha256()
        for path in self._weight_paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()
