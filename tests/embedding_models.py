"""A tiny SigLIP checkpoint with seeded random weights, and the inputs of the stored reference vectors."""

import io
import json
import string
from pathlib import Path

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from synthetic_images import make_test_image

REFERENCE_PATH = Path(__file__).parent / "fixtures" / "embedding-reference.npz"
WIDTH, MLP_WIDTH, LAYER_COUNT, SEQUENCE_LENGTH = 32, 48, 3, 24
INPUT_SIDE, PATCH_SIDE = 34, 8  # with a partial patch, as in the checkpoints with 384 pixels and patch 14
TINY_TEXTS = ["A red bicycle!", "two  dogs,\tone cat", "x"]
MULTILINGUAL_TEXTS = [
    "A red bicycle, leaning on a wall.",
    "Größere Häuser am Fluss",
    "Собака на пляже",
    "雪の積もった山",
    "قطة سوداء",
    "समुद्र पर सूर्यास्त 🌅",
]


def make_pixels(side, image_count=3):
    return np.stack([make_test_image(seed, (side, side)) for seed in range(image_count)])


def write_tiny_checkpoint(directory, seed=0):
    """Write a checkpoint that `transformers` also loads into the new `directory`, and return that."""
    directory.mkdir()
    tokenizer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(string.ascii_lowercase)]),
        model_writer=tokenizer,
        model_type="char",
        vocab_size=30,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    (directory / "spiece.model").write_bytes(tokenizer.getvalue())
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 4,
    }
    content_by_file = {
        "config.json": {
            "model_type": "siglip",
            "vision_config": sizes | {"image_size": INPUT_SIDE, "patch_size": PATCH_SIDE},
            "text_config": sizes | {"vocab_size": 30, "max_position_embeddings": SEQUENCE_LENGTH},
        },
        "preprocessor_config.json": {
            "image_processor_type": "SiglipImageProcessor",
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.5, 0.3, 0.4],
            "size": {"height": INPUT_SIDE, "width": INPUT_SIDE},
        },
        "tokenizer_config.json": {"tokenizer_class": "SiglipTokenizer"},
    }
    for file_name, content in content_by_file.items():
        (directory / file_name).write_text(json.dumps(content))
    save_file(make_tiny_weights(seed), directory / "model.safetensors")
    return directory


def make_tiny_weights(seed):
    rng = np.random.default_rng(seed)
    tensors = {}

    def add_tensor(key, *shape, mean=0):
        deviation = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2
        tensors[key] = rng.normal(mean, deviation, shape).astype(np.float32)

    def add_layer(key, *shape):
        add_tensor(f"{key}.weight", *shape, mean=len(shape) == 1)
        add_tensor(f"{key}.bias", shape[0])

    def add_mlp(key, norm):
        add_layer(f"{key}.{norm}", WIDTH)
        add_layer(f"{key}.mlp.fc1", MLP_WIDTH, WIDTH)
        add_layer(f"{key}.mlp.fc2", WIDTH, MLP_WIDTH)

    for model in ("vision_model", "text_model"):
        for index in range(LAYER_COUNT):
            layer = f"{model}.encoder.layers.{index}"
            add_layer(f"{layer}.layer_norm1", WIDTH)
            for part in ("q", "k", "v", "out"):
                add_layer(f"{layer}.self_attn.{part}_proj", WIDTH, WIDTH)
            add_mlp(layer, "layer_norm2")
    add_layer("vision_model.embeddings.patch_embedding", WIDTH, 3, PATCH_SIDE, PATCH_SIDE)
    add_tensor("vision_model.embeddings.position_embedding.weight", (INPUT_SIDE // PATCH_SIDE) ** 2, WIDTH)
    add_layer("vision_model.post_layernorm", WIDTH)
    add_tensor("vision_model.head.probe", 1, 1, WIDTH)
    add_tensor("vision_model.head.attention.in_proj_weight", 3 * WIDTH, WIDTH)
    add_tensor("vision_model.head.attention.in_proj_bias", 3 * WIDTH)
    add_layer("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    add_mlp("vision_model.head", "layernorm")
    add_tensor("text_model.embeddings.token_embedding.weight", 30, WIDTH)
    add_tensor("text_model.embeddings.position_embedding.weight", SEQUENCE_LENGTH, WIDTH)
    add_layer("text_model.final_layer_norm", WIDTH)
    add_layer("text_model.head", WIDTH, WIDTH)
    return tensors
