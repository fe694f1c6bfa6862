import hashlib
import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from embedding_models import INPUT_SIDE, WIDTH, make_pixels, make_tiny_weights
from huggingface_hub import constants, hf_hub_url
from safetensors.numpy import save_file

from imgindex import MissingExtraError, ModelError, StorageError, UsageError
from imgindex.features.embedding import (
    ModelInfo,
    cache,
    check_model,
    load_image_encoder,
    load_text_encoder,
    prepare_model,
)

HUB_MODEL = "example/tiny"
CACHED_FILES = [cache.MANIFEST_FILE, cache.TOKENIZER_FILE, cache.TOKEN_TABLE_FILE]
CACHED_FILES += [*cache.IMAGE_FILES, *cache.TEXT_FILES]


def compute_vectors(name):
    image_vectors = load_image_encoder(name).encode_images(make_pixels(INPUT_SIDE, 1))
    return np.concatenate([image_vectors, load_text_encoder(name).encode_texts(["cat"])])


def list_cache_directories(model_cache):
    return [path for path in model_cache.iterdir() if path.is_dir()]


def assert_not_cached(name):
    with pytest.raises(ModelError, match="not in the cache"):
        check_model(name, "")


class HubHandler(BaseHTTPRequestHandler):
    """Serves the files of `server.directory` as HUB_MODEL, with the Hugging Face protocol."""

    def do_GET(self):
        directory, file_name = self.server.directory, self.path.rpartition("/")[2]
        status, content = 200, b""
        if HUB_MODEL not in self.path:
            status = 404
        elif self.path.startswith("/api/"):
            files = [{"rfilename": path.name, "size": path.stat().st_size} for path in directory.iterdir()]
            content = json.dumps({"id": HUB_MODEL, "sha": "a" * 40, "siblings": files}).encode()
        elif file_name == self.server.failing_file:
            status = 403
        else:
            content = (directory / file_name).read_bytes()
            self.server.downloaded_files += [file_name] * (self.command == "GET")
        self.server.request_count += 1
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def hub(checkpoint_directory, monkeypatch):
    """A local server that takes the place of Hugging Face, for a client with default settings."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.failing_file = checkpoint_directory, None
        server.downloaded_files, server.request_count = [], 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        assert hf_hub_url(HUB_MODEL, "config.json").startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_download_logs_its_size_first_and_fetches_only_needed_files(hub, model_cache, caplog):
    needed_files = sorted(path.name for path in hub.directory.iterdir())
    for file_name in ("pytorch_model.bin", "modeling_siglip.py", "tokenizer.json"):
        (hub.directory / file_name).write_text("unused")
    with (hub.directory / "config.json").open("a") as file:
        file.write(" " * 2_000_000)
    megabytes = round(sum((hub.directory / item).stat().st_size for item in needed_files) / 1e6)
    caplog.set_level("INFO", "imgindex")
    events = []
    info = prepare_model(HUB_MODEL, lambda state: events.append((state, caplog.text)))
    assert f"Downloading example/tiny from Hugging Face: {megabytes} MB" in events[0][1]
    last_by_stage = {state.stage: (state.done, state.total) for state, _ in events}
    assert last_by_stage == {"downloading (MB)": (megabytes, megabytes), "converting": (4, 4)}
    assert sorted(hub.downloaded_files) == needed_files
    fingerprint = hashlib.sha256((hub.directory / "model.safetensors").read_bytes()).hexdigest()
    assert info == ModelInfo(HUB_MODEL, fingerprint, WIDTH, INPUT_SIDE)
    assert list_cache_directories(model_cache) == [cache.get_model_directory(HUB_MODEL)]
    hub.request_count = 0
    assert prepare_model(HUB_MODEL) == info
    assert compute_vectors(HUB_MODEL).shape == (2, WIDTH)
    assert hub.request_count == 0


def test_a_failed_download_names_the_remedy_and_keeps_complete_files(hub):
    hub.failing_file = "model.safetensors"
    with pytest.raises(ModelError, match=r"(?s)cannot download.*run `imgindex embed` again"):
        prepare_model(HUB_MODEL)
    assert_not_cached(HUB_MODEL)
    hub.failing_file, hub.downloaded_files = None, []
    prepare_model(HUB_MODEL)
    assert hub.downloaded_files == ["model.safetensors"]


def test_a_damaged_download_is_discarded(hub):
    path = hub.directory / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-100])
    with pytest.raises(UsageError, match="download them again"):
        prepare_model(HUB_MODEL)
    path.write_bytes(content)
    assert prepare_model(HUB_MODEL).vector_width == WIDTH


@pytest.mark.parametrize("stage", ["downloading (MB)", "converting"])
def test_an_exception_from_the_progress_callback_propagates_unchanged(hub, stage):
    def cancel(state):
        if state.stage == stage:
            raise TimeoutError("canceled")

    with pytest.raises(TimeoutError, match="canceled"):
        prepare_model(HUB_MODEL, cancel)


@pytest.mark.parametrize("name", ["example/absent", "not a/valid/name", "./absent", ""])
def test_an_unknown_model_is_refused(hub, name):
    with pytest.raises(UsageError, match=r"model must be|not a path"):
        prepare_model(name)


@pytest.mark.parametrize(
    "config",
    ['{"model_type": "clip"}', '{"model_type": "siglip2"}', "[]", "{"],
)
def test_another_architecture_is_refused_before_its_weights_download(hub, config):
    (hub.directory / "config.json").write_text(config)
    with pytest.raises(UsageError, match="fixed-resolution SigLIP"):
        prepare_model(HUB_MODEL)
    assert "model.safetensors" not in hub.downloaded_files


def test_pickled_weights_are_refused(checkpoint_directory):
    (checkpoint_directory / "model.safetensors").rename(checkpoint_directory / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"it has no model\.safetensors"):
        prepare_model(checkpoint_directory)


@pytest.mark.parametrize("tensor", [None, np.zeros(3, np.float32), np.full(WIDTH, np.nan, np.float32)])
def test_a_missing_or_invalid_tensor_is_refused(checkpoint_directory, model_cache, tensor):
    tensors = make_tiny_weights(0) | {"text_model.head.bias": tensor}
    tensors = {key: value for key, value in tensors.items() if value is not None}
    save_file(tensors, checkpoint_directory / "model.safetensors")
    with pytest.raises(UsageError, match="cannot be converted"):
        prepare_model(checkpoint_directory)
    assert list_cache_directories(model_cache) == []


def test_sharded_bfloat16_weights_are_read(tiny_model, checkpoint_directory):
    expected = compute_vectors(tiny_model)
    (checkpoint_directory / "model.safetensors").unlink()
    bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    tensors = [(key, value.astype(bfloat16)) for key, value in make_tiny_weights(0).items()]
    for index in range(2):
        save_file(dict(tensors[index::2]), checkpoint_directory / f"model-{index}-of-2.safetensors")
    assert np.vecdot(compute_vectors(prepare_model(checkpoint_directory).name), expected).min() > 0.99


@pytest.mark.parametrize("name", [HUB_MODEL, "../checkpoint", "a\0\x1b\udcff"])
def test_loading_an_unprepared_model_makes_no_request(hub, name):
    assert_not_cached(name)
    for load in (load_image_encoder, load_text_encoder):
        with pytest.raises(ModelError, match=r"not in the cache.*run `imgindex embed") as raised:
            load(name)
        assert str(raised.value).isprintable()
    assert hub.request_count == 0


@pytest.mark.parametrize("damage", ["delete", "truncate", "overwrite"])
@pytest.mark.parametrize("file_name", CACHED_FILES)
def test_a_damaged_cache_is_detected_and_repaired(tiny_model, file_name, damage):
    path = cache.get_model_directory(tiny_model) / file_name
    content = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[:100] if damage == "truncate" else content[:100].ljust(len(content), b"\0"))
    with pytest.raises(ModelError, match="run `imgindex embed --model "):
        compute_vectors(tiny_model)
    prepare_model(tiny_model)
    assert np.isfinite(compute_vectors(tiny_model)).all()
    assert file_name == cache.MANIFEST_FILE or path.read_bytes() == content


def test_a_changed_directory_is_converted_and_loaded_again(tiny_model, checkpoint_directory):
    old_info = load_text_encoder(tiny_model).info
    save_file(make_tiny_weights(1), checkpoint_directory / "model.safetensors")
    new_info = prepare_model(checkpoint_directory)
    assert new_info.fingerprint != old_info.fingerprint
    assert load_text_encoder(tiny_model).info == new_info


def test_a_prepared_model_does_not_need_its_directory(checkpoint_directory, monkeypatch):
    monkeypatch.chdir(checkpoint_directory.parent)
    info = prepare_model("checkpoint")
    shutil.rmtree(checkpoint_directory)
    assert info.name == str(checkpoint_directory)
    assert prepare_model(info.name) == load_text_encoder(info.name).info == info


def test_a_kill_during_conversion_leaves_no_partial_model(checkpoint_directory, model_cache):
    script = """
import os, signal, sys
from imgindex.features.embedding import prepare_model
prepare_model(sys.argv[1], lambda state: state.done == 3 and os.kill(os.getpid(), signal.SIGKILL))
"""
    assert subprocess.run([sys.executable, "-c", script, checkpoint_directory]).returncode == -signal.SIGKILL
    assert_not_cached(str(checkpoint_directory))
    name = prepare_model(checkpoint_directory).name
    assert list_cache_directories(model_cache) == [cache.get_model_directory(name)]


def test_concurrent_calls_convert_once(checkpoint_directory):
    states = []
    with ThreadPoolExecutor(4) as executor:
        infos = set(executor.map(lambda _: prepare_model(checkpoint_directory, states.append), range(4)))
    assert len(infos) == 1
    assert [state.done for state in states] == [0, 1, 2, 3, 4]


def test_an_unusable_cache_directory_names_the_remedy(checkpoint_directory, model_cache):
    model_cache.write_text("a file")
    with pytest.raises(StorageError, match="set IMGINDEX_MODEL_CACHE"):
        prepare_model(checkpoint_directory)


def test_the_extra_is_required(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for function in (
        lambda name: check_model(name, ""),
        prepare_model,
        load_image_encoder,
        load_text_encoder,
    ):
        with pytest.raises(MissingExtraError, match="'semantic' extra"):
            function(tiny_model)
