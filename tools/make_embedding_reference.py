"""Write tests/fixtures/embedding-reference.npz: the vectors that `transformers` computes for the tests.

Usage: python tools/make_embedding_reference.py [DIRECTORY_OF_THE_DEFAULT_MODEL]

It needs torch, transformers, pillow, protobuf and sentencepiece, and does not import imgindex.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer, SiglipImageProcessorPil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from embedding_models import (
    MULTILINGUAL_TEXTS,
    REFERENCE_PATH,
    TINY_TEXTS,
    make_pixels,
    write_tiny_checkpoint,
)


@torch.no_grad()
def compute_vectors(name, texts):
    """Return the unit vectors of model `name` for the test images and for `texts`."""
    model = AutoModel.from_pretrained(name)
    images = list(make_pixels(model.config.vision_config.image_size))
    pixels = SiglipImageProcessorPil.from_pretrained(name)(images, return_tensors="pt").pixel_values
    token_ids = AutoTokenizer.from_pretrained(name)(
        [text.lower() for text in texts],  # as in training
        padding="max_length",
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    ).input_ids
    output = model(input_ids=token_ids, pixel_values=pixels)
    return output.image_embeds.numpy(), output.text_embeds.numpy()


def main():
    """Write the reference vectors of the tiny checkpoint and of the default model."""
    default_model = sys.argv[1] if len(sys.argv) > 1 else "google/siglip2-base-patch16-224"
    with tempfile.TemporaryDirectory() as directory:
        tiny_images, tiny_texts = compute_vectors(write_tiny_checkpoint(Path(directory, "tiny")), TINY_TEXTS)
    default_images, default_texts = compute_vectors(default_model, MULTILINGUAL_TEXTS)
    np.savez(
        REFERENCE_PATH,
        tiny_images=tiny_images,
        tiny_texts=tiny_texts,
        default_images=default_images.astype(np.float16),
        default_texts=default_texts.astype(np.float16),
    )


if __name__ == "__main__":
    main()
