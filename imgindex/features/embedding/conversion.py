"""Converts a checkpoint into the files that the encoders load, choosing the fastest accurate variants."""

import logging
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from imgindex.core.progress import Progress, ProgressCallback
from imgindex.features.embedding import cache
from imgindex.features.embedding.checkpoint import Checkpoint
from imgindex.features.embedding.encoders import Graph, compute_token_crcs, make_token_dtype
from imgindex.features.embedding.graph_builder import GraphBuilder
from imgindex.features.embedding.siglip import Variant, add_image_encoder, add_text_encoder
from imgindex.features.embedding.tokenizer import Tokenizer

FLOAT32 = Variant("float32")
INT8 = Variant("int8", is_quantized=True)
INT8_MERGED = Variant("int8 with token merging", is_quantized=True, merges_tokens=True)

# To float32. The base models reach 0.97 on the samples, which are harder to merge than photos.
MIN_MEAN_COSINE = 0.95
SAMPLE_IMAGE_COUNT = 4
SAMPLE_TEXTS = ("a red bicycle", "two dogs on a beach", "ein altes haus", "雪の山")
TOKEN_CHUNK_ROWS = 8192
TOKEN_EMBEDDINGS_KEY = "text_model.embeddings.token_embedding.weight"


def convert_checkpoint(
    checkpoint: Checkpoint, directory: Path, source_signature: str | None, progress: ProgressCallback
) -> cache.Manifest:
    """Write `checkpoint`'s converted files into the empty `directory`, and report steps to `progress`.

    Returns the manifest, which records `source_signature`.
    """
    config = checkpoint.config

    def report_step(step: int) -> None:
        """Report that `step` of the four steps are complete."""
        progress(Progress("converting", step, 4))

    report_step(0)
    shutil.copyfile(checkpoint.tokenizer_path, directory / cache.TOKENIZER_FILE)
    tokenizer = Tokenizer(directory / cache.TOKENIZER_FILE, config.tokenizer)
    token_table = _write_token_table(
        checkpoint, directory / cache.TOKEN_TABLE_FILE, tokenizer.vocabulary_size
    )
    texts = [token_table[tokenizer.tokenize_text(text)]["embedding"].astype("f4") for text in SAMPLE_TEXTS]
    report_step(1)
    text_paths = [directory / file_name for file_name in cache.TEXT_FILES]
    text_variant, text_width = _write_encoder(checkpoint, add_text_encoder, [INT8], texts, text_paths)
    report_step(2)
    images = [_make_sample_image(seed, config.vision.image_size) for seed in range(SAMPLE_IMAGE_COUNT)]
    image_paths = [directory / file_name for file_name in cache.IMAGE_FILES]
    image_variant, width = _write_encoder(
        checkpoint, add_image_encoder, [INT8_MERGED, INT8], images, image_paths
    )
    if width != text_width:
        raise ValueError(f"image vectors have width {width}, and text vectors {text_width}")
    report_step(3)
    paths = sorted(directory.iterdir())
    manifest = cache.Manifest(
        info=cache.ModelInfo(
            checkpoint.name, checkpoint.compute_fingerprint(), width, config.vision.image_size
        ),
        tokenizer=config.tokenizer,
        token_width=config.text.hidden_size,
        image_variant=image_variant.name,
        text_variant=text_variant.name,
        source_signature=source_signature,
        conversion_id=uuid.uuid4().hex,
        size_by_file={path.name: path.stat().st_size for path in paths},
        crc_by_file={path.name: cache.compute_file_crc(path) for path in paths},
    )
    cache.write_manifest(directory, manifest)
    report_step(4)
    return manifest


def _write_token_table(checkpoint: Checkpoint, path: Path, token_count: int) -> np.ndarray:
    """Write the first `token_count` token embeddings of `checkpoint` to `path`. Return the mapped table."""
    embeddings = checkpoint.get_lazy_tensor(TOKEN_EMBEDDINGS_KEY)
    row_dtype = make_token_dtype(checkpoint.config.text.hidden_size)
    with path.open("wb") as file:
        for start in range(0, token_count, TOKEN_CHUNK_ROWS):
            token_ids = range(start, min(start + TOKEN_CHUNK_ROWS, token_count))
            rows = np.empty(len(token_ids), row_dtype)
            rows["embedding"] = embeddings[start : token_ids.stop]
            rows["crc"] = compute_token_crcs(rows["embedding"], token_ids)
            file.write(rows.tobytes())
    return np.memmap(path, row_dtype, "r")


def _write_encoder(
    checkpoint: Checkpoint,
    add_encoder: Callable[[GraphBuilder, Checkpoint, Variant], str],
    variants: Sequence[Variant],
    samples: Sequence[np.ndarray],
    paths: Sequence[Path],
) -> tuple[Variant, int]:
    """Write the first of `variants` that agrees with float32 on `samples` on this processor, else float32.

    `add_encoder` builds the graph from `checkpoint`, and `paths` are the graph's and the weights' files.
    Returns the variant and the vector width.
    """
    graph_path, weights_path = paths

    def write_and_run(variant: Variant) -> np.ndarray:
        """Write `variant`, and return its vectors for the samples."""
        weights_path.unlink(missing_ok=True)  # truncating would invalidate an earlier session's mapping
        with weights_path.open("wb") as weights_file:
            builder = GraphBuilder(weights_file)
            output = add_encoder(builder, checkpoint, variant)
        builder.save(graph_path, samples[0].dtype, samples[0].shape, output)
        return np.array(list(map(Graph(graph_path).compute_vector, samples)))

    expected = write_and_run(FLOAT32)
    if not np.allclose(np.linalg.norm(expected, axis=1), 1, atol=1e-3):
        raise ValueError("its weights produce vectors that are zero or not finite")
    for variant in variants:
        cosine = np.vecdot(write_and_run(variant), expected).mean()
        logging.getLogger("imgindex").debug("%s, %s: cosine %.4f", graph_path.name, variant.name, cosine)
        if cosine >= MIN_MEAN_COSINE:
            return variant, expected.shape[1]
    return FLOAT32, write_and_run(FLOAT32).shape[1]


def _make_sample_image(seed: int, side: int) -> np.ndarray:
    """Return uint8 pixels (`side`, `side`, 3) of noise from `seed`, with detail at every scale of a photo."""
    rng = np.random.default_rng(seed)
    pixels = np.zeros((side, side, 3))
    for octave in range(1, 7):
        noise = Image.fromarray(rng.integers(0, 256, (2**octave, 2**octave, 3), np.uint8))
        pixels += np.asarray(noise.resize((side, side), Image.Resampling.BICUBIC)) / 2**octave
    return pixels.astype(np.uint8)
