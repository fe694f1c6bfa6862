"""Checks for the libraries of the `semantic` extra, without importing them."""

from importlib.util import find_spec

from imgindex.core.errors import MissingExtraError

_MODULES = ("filelock", "huggingface_hub", "onnx", "onnxruntime", "safetensors", "sentencepiece")


def is_extra_installed() -> bool:
    """Return whether every library of the extra can be imported."""
    return all(map(find_spec, _MODULES))


def require_extra() -> None:
    """Raise `MissingExtraError` unless the extra is installed."""
    if not is_extra_installed():
        raise MissingExtraError("Running an embedding model", "semantic")
