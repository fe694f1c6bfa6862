"""Semantic vectors of images and text, from a SigLIP model on ONNX Runtime.

Only `prepare_model` uses the network. Importing this package does not import the `semantic` extra.
"""

from imgindex.features.embedding.cache import DEFAULT_MODEL, ModelInfo, check_fingerprint, check_model
from imgindex.features.embedding.encoders import (
    ImageEncoder,
    TextEncoder,
    load_image_encoder,
    load_text_encoder,
)
from imgindex.features.embedding.preparation import prepare_model

__all__ = [
    "DEFAULT_MODEL",
    "ImageEncoder",
    "ModelInfo",
    "TextEncoder",
    "check_fingerprint",
    "check_model",
    "load_image_encoder",
    "load_text_encoder",
    "prepare_model",
]
