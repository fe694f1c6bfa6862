"""Runs the encoders of a converted model. Nothing here uses the network."""

import os
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from imgindex.core import system
from imgindex.core.errors import UsageError
from imgindex.core.forking import hold_during_fork
from imgindex.features.embedding import cache
from imgindex.features.embedding.cache import Manifest
from imgindex.features.embedding.extra import require_extra
from imgindex.features.embedding.tokenizer import Tokenizer


class Graph:
    """The ONNX graph at `path`, which maps one image or one text to a unit vector.

    It runs on the calling thread. ONNX Runtime's own thread pool would not survive a fork.
    """

    def __init__(self, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # by default, it uploads usage events
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # The graph already uses the fused operators, so optimizing it would only slow loading.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def compute_vector(self, tensor: np.ndarray) -> np.ndarray:
        """Return the float32 vector, of shape (width,), for the input `tensor`."""
        return self._session.run(None, {"input": np.ascontiguousarray(tensor)})[0][0]


class ImageEncoder:
    """Embeds images with the `graph` of the model that `info` describes, `thread_count` at a time."""

    def __init__(self, info: cache.ModelInfo, graph: Graph, thread_count: int) -> None:
        self.info, self.input_side = info, info.input_side
        self._graph, self._thread_count = graph, thread_count

    def encode_images(self, pixels: np.ndarray) -> np.ndarray:
        """Return unit float32 vectors (n, width) for uint8 sRGB `pixels` (n, input_side, input_side, 3).

        Each image runs alone, so its vector depends on neither the batch nor the thread count.
        """
        side = self.input_side
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (side, side, 3):
            raise UsageError(
                f"pixels must be uint8 of shape (n, {side}, {side}, 3), got {pixels.dtype} of {pixels.shape}"
            )
        if self._thread_count == 1 or len(pixels) == 1:
            vectors = [self._graph.compute_vector(image) for image in pixels]
        else:
            with ThreadPoolExecutor(self._thread_count) as executor:
                vectors = list(executor.map(self._graph.compute_vector, pixels))
        return np.array(vectors, np.float32).reshape(-1, self.info.vector_width)


class TextEncoder:
    """Embeds text with the cached model that `manifest` describes."""

    def __init__(self, manifest: Manifest) -> None:
        cache.verify_files(manifest, [*cache.TEXT_FILES, cache.TOKENIZER_FILE])
        self.info = manifest.info
        directory = cache.get_model_directory(self.info.name)
        self._tokenizer = Tokenizer(directory / cache.TOKENIZER_FILE, manifest.tokenizer)
        self._graph = Graph(directory / cache.TEXT_FILES[0])
        # The table is most of the model, so only the rows that a text uses are read and verified.
        self._table_path = directory / cache.TOKEN_TABLE_FILE
        row_dtype = make_token_dtype(manifest.token_width)
        self._token_table = np.memmap(self._table_path, row_dtype, "r")

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit float32 vectors (n, width) for `texts`. Raise `UsageError` for an empty or long one."""
        if isinstance(texts, str):
            raise UsageError("texts must be a sequence of strings, got one string")
        id_lists = [self._tokenizer.tokenize_text(text) for text in texts]
        vectors = [self._graph.compute_vector(self._read_embeddings(ids)) for ids in id_lists]
        return np.array(vectors, np.float32).reshape(-1, self.info.vector_width)

    def _read_embeddings(self, token_ids: list[int]) -> np.ndarray:
        """Return the float32 embeddings of `token_ids`, after verifying the checksum of each."""
        rows = self._token_table[token_ids]
        if compute_token_crcs(rows["embedding"], token_ids) != rows["crc"].tolist():
            raise cache.make_cache_error(self.info.name, f"has a damaged file, {self._table_path}")
        return rows["embedding"].astype(np.float32)


def make_token_dtype(embedding_width: int) -> np.dtype:
    """Return the dtype of a token table's row, which holds `embedding_width` values and their checksum."""
    return np.dtype([("embedding", "<f2", (embedding_width,)), ("crc", "<u4")])


def compute_token_crcs(embeddings: np.ndarray, token_ids: Sequence[int]) -> list[int]:
    """Return the CRC-32 of each row of `embeddings`, seeded with its id in `token_ids`."""
    return list(map(zlib.crc32, embeddings, token_ids, strict=True))


def load_image_encoder(name: str, thread_count: int = 1) -> ImageEncoder:
    """Return the image encoder of the prepared model `name`, which runs on up to `thread_count` threads.

    Raises `ModelError` if the cached model is missing or damaged. The weights are loaded once per process.
    """
    if thread_count < 1:
        raise UsageError(f"thread_count must be at least 1, got {thread_count}")
    manifest, graph = _load_once(name, _load_image_graph)
    return ImageEncoder(manifest.info, graph, thread_count)


def load_text_encoder(name: str) -> TextEncoder:
    """Return the text encoder of the prepared model `name`.

    Raises `ModelError` if the cached model is missing or damaged. The weights are loaded once per process.
    """
    return _load_once(name, TextEncoder)[1]


def _load_image_graph(manifest: Manifest) -> Graph:
    """Verify and load the image graph of the model that `manifest` describes."""
    cache.verify_files(manifest, cache.IMAGE_FILES)
    return Graph(cache.get_model_directory(manifest.info.name) / cache.IMAGE_FILES[0])


def _load_once[T](name: str, load: Callable[[Manifest], T]) -> tuple[Manifest, T]:
    """Return the manifest of model `name` and `load(manifest)`, reused until the model is converted again."""
    require_extra()
    manifest = cache.read_manifest(name)
    with _lock:
        if (name, load) not in _loaded or _loaded[name, load][0] != manifest:
            _loaded[name, load] = manifest, load(manifest)
        return _loaded[name, load]


_loaded: dict[tuple[str, Callable[[Manifest], Any]], tuple[Manifest, Any]] = {}
_lock = threading.Lock()
hold_during_fork(_lock)
# Other threads may have held the internal mutexes of the sessions.
system.register_at_fork(after_in_child=_loaded.clear)
