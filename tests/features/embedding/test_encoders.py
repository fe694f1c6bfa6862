import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from embedding_models import INPUT_SIDE, MULTILINGUAL_TEXTS, REFERENCE_PATH, TINY_TEXTS, WIDTH, make_pixels
from PIL import Image

from imgindex import UsageError
from imgindex.features.embedding import (
    DEFAULT_MODEL,
    cache,
    conversion,
    load_image_encoder,
    load_text_encoder,
    prepare_model,
)
from imgindex.features.embedding.encoders import Graph
from imgindex.features.embedding.graph_builder import GraphBuilder, quantize_weights

REFERENCE = dict(np.load(REFERENCE_PATH))  # from tools/make_embedding_reference.py
PIXELS = make_pixels(INPUT_SIDE)


def run_script(script, *arguments):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True, timeout=300)


def test_inaccurate_variants_fall_back_to_float32_which_matches_transformers(
    checkpoint_directory, monkeypatch
):
    monkeypatch.setattr(conversion, "MIN_MEAN_COSINE", 1.1)
    name = prepare_model(checkpoint_directory).name
    assert load_image_encoder(name).encode_images(PIXELS) == pytest.approx(REFERENCE["tiny_images"], abs=1e-5)
    text_vectors = load_text_encoder(name).encode_texts(TINY_TEXTS)
    assert text_vectors == pytest.approx(REFERENCE["tiny_texts"], abs=1e-3)  # the token table is float16


def test_the_default_model_is_quantized_and_close_to_transformers():
    info = prepare_model(DEFAULT_MODEL)
    manifest = cache.read_manifest(DEFAULT_MODEL)
    assert (info.name, info.vector_width, info.input_side) == (DEFAULT_MODEL, 768, 224)
    assert (manifest.image_variant, manifest.text_variant) == ("int8 with token merging", "int8")
    image_vectors = load_image_encoder(DEFAULT_MODEL).encode_images(make_pixels(224))
    text_vectors = load_text_encoder(DEFAULT_MODEL).encode_texts(MULTILINGUAL_TEXTS)
    assert np.vecdot(image_vectors, REFERENCE["default_images"]).min() > 0.97
    assert np.vecdot(text_vectors, REFERENCE["default_texts"]).min() > 0.995


def test_the_default_model_matches_photos_to_text_in_several_scripts(get_dataset):
    prepare_model(DEFAULT_MODEL)
    text_by_class = {"elephant": "an elephant", "airplanes": "самолёт", "chair": "椅子", "camera": "Kamera"}
    paths = [min((get_dataset("objects") / class_name).iterdir()) for class_name in text_by_class]
    pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
    text_vectors = load_text_encoder(DEFAULT_MODEL).encode_texts(list(text_by_class.values()))
    cosines = text_vectors @ load_image_encoder(DEFAULT_MODEL).encode_images(pixels).T
    assert cosines.argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_extreme_activations_do_not_saturate_int8_products(tmp_path):
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.9, 1, (64, 32)).astype(np.float32) * np.tile(np.float32([1, -1]), 16)
    codes = quantize_weights(weights)[0].astype(int)
    assert 255 * np.abs(codes[::2] + codes[1::2]).max() <= np.iinfo(np.int16).max
    rows = np.ones((1, 64), np.float32)
    with (tmp_path / "weights").open("wb") as file:
        builder = GraphBuilder(file)
        output = builder.add_linear("input", weights, np.zeros(32, np.float32), is_quantized=True)
    builder.save(tmp_path / "graph.onnx", rows.dtype, rows.shape, output)
    assert Graph(tmp_path / "graph.onnx").compute_vector(rows) == pytest.approx(weights.sum(axis=0), rel=0.01)


def test_vectors_are_unit_float32_and_independent_of_batch_and_threads(tiny_model):
    pixels = np.concatenate([PIXELS, np.zeros_like(PIXELS[:1]), np.full_like(PIXELS[:1], 255)])
    encode_texts = load_text_encoder(tiny_model).encode_texts
    encode_images = load_image_encoder(tiny_model, thread_count=3).encode_images
    for encode, inputs in [(encode_images, pixels), (encode_texts, TINY_TEXTS)]:
        vectors = encode(inputs)
        assert vectors.dtype == np.float32
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
        with ThreadPoolExecutor(4) as executor:
            singles = executor.map(encode, [inputs[index : index + 1] for index in range(len(inputs))])
        assert np.array_equal(np.concatenate(list(singles)), vectors)
        assert encode(inputs[:0]).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([" \n"], "must contain a word"),
        (["x" * 23], "at most 23 tokens, got 24"),
        (["x" * 10_001], "at most 10000 characters, got 10001"),
        (["\udcff"], "valid Unicode"),
        ([b"cat"], "must be a string, got bytes"),
        ("cat", "sequence of strings"),
    ],
)
def test_invalid_text_is_refused(tiny_model, texts, message):
    with pytest.raises(UsageError, match=message):
        load_text_encoder(tiny_model).encode_texts(texts)


def test_invalid_pixels_and_thread_counts_are_refused(tiny_model):
    for pixels in (PIXELS[0], PIXELS[:, 1:], PIXELS / 255):
        with pytest.raises(UsageError, match=r"uint8 of shape \(n, 34, 34, 3\)"):
            load_image_encoder(tiny_model).encode_images(pixels)
    with pytest.raises(UsageError, match="thread_count must be at least 1, got 0"):
        load_image_encoder(tiny_model, 0)


def test_an_encoder_is_loaded_once(tiny_model):
    assert load_text_encoder(tiny_model) is load_text_encoder(tiny_model)


def test_encoders_work_in_a_forked_child(tiny_model):
    script = """
import os, sys, numpy as np
from imgindex.features.embedding import load_image_encoder
pixels = np.zeros((4, 34, 34, 3), np.uint8)
inherited = load_image_encoder(sys.argv[1], 2)
expected = inherited.encode_images(pixels)
if os.fork() == 0:
    for encoder in (inherited, load_image_encoder(sys.argv[1], 2)):
        print(np.array_equal(encoder.encode_images(pixels), expected))
else:
    print(os.wait()[1])
"""
    assert run_script(script, tiny_model).split() == ["True", "True", "0"]


def test_a_query_imports_only_the_runtime_and_disables_its_telemetry(tiny_model, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = """
import os, sys
from imgindex.features.embedding import cache, check_model, load_text_encoder
libraries = {"huggingface_hub", "onnx", "onnxruntime", "safetensors", "sentencepiece"}
check_model(sys.argv[1], cache.read_manifest(sys.argv[1]).info.fingerprint)
print(True, *libraries & set(sys.modules))
load_text_encoder(sys.argv[1]).encode_texts(["cat"])
print(*sorted(libraries & set(sys.modules)), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert run_script(script, tiny_model).splitlines() == ["True", "onnxruntime sentencepiece 1"]
