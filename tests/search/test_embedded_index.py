"""`embed`, and the queries that it enables, with a tiny model of random weights."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from embedding_models import INPUT_SIDE, write_tiny_checkpoint
from fastapi.testclient import TestClient
from PIL import Image, ImageOps
from synthetic_images import make_test_image
from synthetic_vectors import compute_cosine_distances

import imgindex
from imgindex.features import embedding
from imgindex.features.embedding import cache, extra
from imgindex.imaging import decode
from imgindex.search import semantic_query
from imgindex.web import create_app
from imgindex.web.worker_processes import get_worker_processes


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """A tiny checkpoint and an empty model cache. A download fails the test before it connects."""
    monkeypatch.setenv("IMGINDEX_MODEL_CACHE", str(tmp_path / "models"))
    monkeypatch.setattr(
        "imgindex.features.embedding.download.download_checkpoint", lambda *_: pytest.fail("a download began")
    )
    return write_tiny_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def embedded_index(index, photo_directory, checkpoint):
    index.add(photo_directory)
    index.embed_images(checkpoint)
    return index


def encode_image(checkpoint, path):
    pixels = np.asarray(Image.open(path).resize((INPUT_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=3))
    return embedding.load_image_encoder(str(checkpoint)).encode_images(pixels[None])[0]


def encode_text(checkpoint, text):
    return embedding.load_text_encoder(str(checkpoint)).encode_texts([text])[0]


def assert_ranked_by(matches, index, vector, excluded_key=None, base_distance=0):
    keys = [key for key in index.keys() if key != excluded_key]  # noqa: SIM118
    distances = compute_cosine_distances(index.get_vectors(keys), vector)
    assert [match.key for match in matches] == [keys[i] for i in distances.argsort()[:10]]
    expected = base_distance + np.sort(distances)[:10]
    assert [match.distance for match in matches] == pytest.approx(expected, abs=1e-3)


def test_embed_stores_each_files_vector_once(index, photo_directory, checkpoint, run_cli):
    index.add(photo_directory)
    index.add_images([("upload", make_test_image(50))])
    (photo_directory / "11.png").unlink()
    result = run_cli("embed", "--model", checkpoint, "--workers", 0, "--json")
    assert result.json == [
        {"model": str(checkpoint), "embedded": 11, "missing": 2, "offline": 1, "skipped": []}
    ]
    assert "add_images" in result.stderr
    keys = index.keys()[:11]
    expected = np.array([encode_image(checkpoint, key) for key in keys])
    assert index.get_vectors(keys) == pytest.approx(expected, abs=1e-3)
    assert "embedded\t0\n" in run_cli("embed").stdout
    index.add_images([("upload", make_test_image(50))])
    assert index.info().missing_vectors == 1 and index.check().ok


def test_a_killed_embed_resumes_on_worker_processes(index, photo_directory, checkpoint):
    index.add(photo_directory)
    script = """
import os, signal, sys, imgindex, imgindex.ingest.backfill as backfill
backfill.MAX_KEYS_PER_COMMIT = 2
def kill_midway(state):
    if state.stage == "backfilling" and state.done == 5:
        os.kill(os.getpid(), signal.SIGKILL)
imgindex.open(sys.argv[1], "r+", workers=0).embed_images(sys.argv[2], progress=kill_midway)
"""
    assert (
        subprocess.run([sys.executable, "-c", script, index.path, checkpoint]).returncode == -signal.SIGKILL
    )
    assert index.info().missing_vectors == 8 and index.check().ok
    from loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as executor:
        report = index.embed_images(executor=executor)
    assert (report.embedded, report.missing) == (8, 0)


def test_a_worker_without_the_model_prepares_it_or_fails_the_run(
    index, photo_directory, checkpoint, tmp_path
):
    index.add(photo_directory)

    def embed_after_deleting(*directories):
        def delete_directories(state):
            if state.stage == "finding pending images":
                for directory in directories:
                    shutil.rmtree(directory)

        with ThreadPoolExecutor(1) as executor:
            return index.embed_images(checkpoint, executor=executor, progress=delete_directories)

    with pytest.raises(imgindex.ModelError, match="a worker cannot run the model"):
        embed_after_deleting(tmp_path / "models", checkpoint)
    write_tiny_checkpoint(checkpoint)
    assert embed_after_deleting(tmp_path / "models").embedded == 12


def test_add_decodes_once_and_stores_the_same_signature(embedded_index, checkpoint, tmp_path, monkeypatch):
    make_test_image(60, (1200, 900)).save(path := tmp_path / "new.jpg")
    with imgindex.open(tmp_path / "plain", "a", workers=0) as plain_index:
        expected_record = plain_index.describe(path).record.tobytes()
    sides, read_frame = [], decode._read_frame
    monkeypatch.setattr(decode, "_read_frame", lambda *args: sides.append(args[2]) or read_frame(*args))
    embedded_index.add(path)
    assert sides == [decode.DECODED_SIDE]
    assert embedded_index.signature(str(path)).record.tobytes() == expected_record
    assert embedded_index.get_vectors([path])[0] @ encode_image(checkpoint, path) > 0.99


def test_a_jpeg_that_is_scaled_below_the_models_side_is_not_enlarged(tmp_path):
    make_test_image(1, (384, 256)).save(tmp_path / "small.jpg")
    content = (tmp_path / "small.jpg").read_bytes()
    decoded, pixels = decode.decode_at_two_sizes(content, 224)
    assert (decoded.pixels == decode.decode_image(content).pixels).all()
    assert (pixels == decode.decode_image(content, 224).pixels).all()


def test_a_signature_carries_its_vector(embedded_index):
    signature = embedded_index.describe(image := make_test_image(70))
    assert embedded_index.query(signature, by="semantic") == embedded_index.query(image, by="semantic")
    embedded_index.add_images([("described", signature), ("decoded", make_test_image(71))])
    assert embedded_index.info().missing_vectors == 0


@pytest.mark.parametrize("fault", ["no extra", "no model", "damaged model"])
def test_add_and_auto_work_without_a_usable_model(embedded_index, checkpoint, monkeypatch, caplog, fault):
    index, directory = embedded_index, cache.get_model_directory(str(checkpoint))
    with monkeypatch.context() as patch:
        if fault == "no extra":
            patch.setattr(extra, "is_extra_installed", lambda: False)
        elif fault == "no model":
            shutil.rmtree(directory)
        else:
            for name in (cache.IMAGE_FILES[0], cache.TEXT_FILES[0]):
                (directory / name).write_bytes(bytes((directory / name).stat().st_size))
            embedding.encoders._loaded.clear()
        make_test_image(80).save(path := checkpoint.parent / "new.png")
        assert index.add(path).added == 1 and index.info().missing_vectors == 1
        hint = "pip install" if fault == "no extra" else "imgindex embed"
        assert caplog.text.count("the vectors stay pending") == 1 and hint in caplog.text
        assert index.query(make_test_image(81)) == index.query(make_test_image(81), by="visual")
        assert len(index.query(key=index.keys()[-1], by="semantic")) == 10
        with pytest.raises((imgindex.MissingExtraError, imgindex.ModelError), match=hint):
            index.query(text="a dog")
    assert index.embed_images(checkpoint).embedded == 1


def test_a_stored_model_name_starts_no_download(embedded_index, checkpoint):
    shutil.rmtree(cache.get_model_directory(str(checkpoint)))
    with pytest.raises(imgindex.ModelError, match="imgindex embed --model"):
        embedded_index.embed_images()


def test_another_model_needs_replace_and_a_moved_one_does_not(embedded_index, checkpoint, tmp_path):
    index, other_checkpoint = embedded_index, write_tiny_checkpoint(tmp_path / "other", seed=1)
    report = index.embed_images(checkpoint.rename(tmp_path / "moved"))
    assert (report.embedded, report.missing, index.info().model) == (0, 0, str(tmp_path / "moved"))
    with pytest.raises(imgindex.UsageError, match="--replace"):
        index.embed_images(other_checkpoint)
    assert [index.embed_images(other_checkpoint, replace=True).embedded for _ in range(2)] == [12, 0]


def test_changed_weights_are_never_mixed_with_stored_vectors(embedded_index, checkpoint):
    shutil.rmtree(checkpoint)
    write_tiny_checkpoint(checkpoint, seed=1)
    with pytest.raises(imgindex.UsageError, match="other weights"):
        embedded_index.embed_images()
    with pytest.raises(imgindex.ModelError, match="--replace"):
        embedded_index.query(text="a dog")


def test_vectors_from_a_file_need_no_extra(index, photo_directory, checkpoint, run_cli, monkeypatch):
    index.add(photo_directory)
    monkeypatch.chdir(photo_directory.parent)
    np.savez("own.npz", keys=["photos/00.png", index.keys()[1]], vectors=np.eye(2, 32))
    with monkeypatch.context() as patch:
        patch.setattr(extra, "is_extra_installed", lambda: False)
        assert run_cli("embed", "--from-file", "own.npz").stdout.startswith("model\town.npz\nembedded\t2\n")
    assert "no model to run" in run_cli("query", "--text", "a dog").stderr
    assert "--replace" in run_cli("embed").stderr
    index.embed_images(checkpoint, from_file="own.npz", replace=True)
    assert index.embed_images(checkpoint).embedded == 10
    assert index.get_vectors(index.keys()[:2]) == pytest.approx(np.eye(2, 32), abs=1e-3)


@pytest.mark.parametrize(
    "arrays",
    [
        None,
        {"vectors": np.eye(1)},
        {"keys": np.array(["a"], object), "vectors": np.eye(1)},
        {"keys": [1], "vectors": np.eye(1)},
    ],
)
def test_an_invalid_vector_file_is_refused(index, tmp_path, arrays):
    (path := tmp_path / "own.npz").write_text("not an archive")
    if arrays:
        np.savez(path, **arrays)
    with pytest.raises(imgindex.UsageError, match="keys"):
        index.embed_images(from_file=path)
    assert index.info().model is None


def test_text_image_key_and_vector_combine(embedded_index, checkpoint, tmp_path):
    index, key = embedded_index, embedded_index.keys()[0]
    make_test_image(90).save(path := tmp_path / "query.png")
    image, dog, cat = (
        encode_image(checkpoint, path),
        *(encode_text(checkpoint, text) for text in ("dog", "cat")),
    )
    assert_ranked_by(index.query(text="dog"), index, dog)
    assert_ranked_by(index.query(path, by="semantic"), index, image)
    assert_ranked_by(index.query(text="dog", negative_text="cat"), index, 2 * dog - cat)
    assert_ranked_by(index.query(path, negative_text="cat"), index, image - cat)
    assert_ranked_by(index.query(vector=9 * image, text="dog"), index, image + 2 * dog)
    assert_ranked_by(index.query(key=key, vector=cat), index, encode_image(checkpoint, key) + cat, key)
    with closing(index.query_many([path], text="dog")) as results:
        assert_ranked_by(next(results), index, image + 2 * dog)
    index.update_metadata({key: {"shop": 1}})
    assert [match.key for match in index.query(text="dog", where={"shop": 1})] == [key]
    assert index.query(text="dog", k=3, offset=3) == index.query(text="dog")[3:6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"negative_text": "cat"}, "needs an image"),
        ({"text": " "}, "text must be"),
        ({"text": 5}, "text must be"),
        ({"text": "dog", "by": "layout"}, "by must be"),
        ({"text": "dog", "vector": [1, 2]}, "shape"),
        ({"text": "dog", "vector": np.zeros(32)}, "all zeros"),
    ],
)
def test_an_invalid_text_query_is_refused(embedded_index, arguments, message):
    with pytest.raises(imgindex.UsageError, match=message):
        embedded_index.query(**arguments)


def test_auto_ranks_copies_and_then_vectors(embedded_index, checkpoint, tmp_path, monkeypatch):
    index = embedded_index
    make_test_image(90).save(path := tmp_path / "query.png")
    with monkeypatch.context() as patch:
        patch.setattr(semantic_query, "MAX_DISTINCT_MATCH_RATIO", 0)
        assert_ranked_by(index.query(path), index, encode_image(checkpoint, path), base_distance=1)
    copy = ImageOps.mirror(make_test_image(3))
    assert index.query(copy)[0] == index.query(copy, by="visual")[0]
    assert (index.query(copy)[0].key, index.query(copy)[0].relation) == (index.keys()[3], "copy")


def test_an_undetected_copy_with_a_distant_vector_keeps_its_rank(embedded_index, checkpoint):
    index, key = embedded_index, embedded_index.keys()[3]
    index.set_vectors([key], -index.get_vectors([key]), model=str(checkpoint))
    signature = index.describe(make_test_image(3).resize((12, 9)))
    assert index.query(signature, by="semantic")[0].key != key
    assert [(match.key, match.relation) for match in index.query(signature, 1)] == [(key, "similar")]


def test_an_image_without_a_vector_is_found_by_auto_and_reported_by_text(
    index, photo_directory, checkpoint, caplog
):
    index.add(photo_directory)
    index.add_images((f"upload{seed}", make_test_image(seed)) for seed in range(20, 30))
    index.embed_images(checkpoint)
    nearest_keys = {seed: index.query(make_test_image(seed), 1, "visual")[0].key for seed in range(40, 46)}
    upload_by_seed = {seed: key for seed, key in nearest_keys.items() if key.startswith("upload")}
    assert upload_by_seed
    for seed, key in upload_by_seed.items():
        assert key in [match.key for match in index.query(make_test_image(seed), 2)]
    index.query(text="dog")
    assert "no vector, 10 of 22: run `imgindex embed`" in caplog.text


def test_the_command_and_the_api_take_text(embedded_index, run_cli, tmp_path):
    index, key = embedded_index, embedded_index.keys()[0]
    expected = [match.key for match in index.query(text="dog", negative_text="cat")]
    result = run_cli(
        "query", "--text", "dog", "--negative-text", "cat", "--json", "--sheet", tmp_path / "s.png"
    )
    assert [(line["query"], line["key"]) for line in result.json] == [("dog", key) for key in expected]
    combined = [line["key"] for line in run_cli("query", "--key", key, "--text", "dog", "--json").json]
    assert combined == [match.key for match in index.query(key=key, text="dog")]
    get_worker_processes().stop_idle_workers()  # those of earlier tests have another IMGINDEX_MODEL_CACHE
    client = TestClient(create_app(index), base_url="http://localhost", client=("127.0.0.1", 1))  # no socket
    response = client.get("/api/matches?text=dog&negative_text=cat")
    assert response.status_code == 200, response.text
    assert [match["key"] for match in response.json()] == expected
    assert client.get("/api/matches").status_code == 400


def test_the_default_model_finds_photos_by_text_and_by_subject(index, get_dataset, run_cli):
    text_by_class = {"elephant": "an elephant", "airplanes": "самолёт", "chair": "椅子"}
    paths_by_class = {name: sorted((get_dataset("objects") / name).iterdir()) for name in text_by_class}
    index.add(paths[0] for paths in paths_by_class.values())
    assert run_cli("embed", "--workers", 0, "--json").json[0]["embedded"] == 3
    for name, (indexed_path, query_path, *_) in paths_by_class.items():
        assert index.query(text=text_by_class[name])[0].key == str(indexed_path)
        assert index.query(query_path)[0].key == str(indexed_path)
