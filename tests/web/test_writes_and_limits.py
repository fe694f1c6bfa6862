import gc
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.web import create_app, worker_processes
from imgindex.web.schemas import encode_image_id

CONTENT = encode_image(make_test_image(0))


def make_client(index, write=True):
    app = create_app(index, token="secret", write=write)
    return TestClient(app, "http://localhost", headers={"Authorization": "Bearer secret"})


def make_url(key):
    return f"/api/images/{encode_image_id(str(key))}"


def test_put_patch_and_delete_change_the_index(index):
    client, url = make_client(index), make_url("a")
    assert client.put(url, content=CONTENT, params={"metadata": '{"x": 1}'}).status_code == 201
    assert client.put(url, content=CONTENT).json()["outcome"] == "unchanged"
    copy = encode_image(make_test_image(0), "JPEG", quality=95)
    for policy, status in [("skip", 200), ("raise", 409)]:
        response = client.put(make_url("b"), content=copy, params={"on_duplicate": policy})
        assert (response.status_code, response.json()["existing_key"]) == (status, "a")
    assert client.patch(url, json={"y": 2}).json()["metadata"] == {"x": 1, "y": 2}
    assert client.patch(url, json=[]).status_code == 400
    assert client.put("/api/images/Y!Q", content=CONTENT).status_code == 400
    assert make_client(index, write=False).delete(url).status_code == 403
    assert [client.delete(url).status_code for _ in range(2)] == [204, 404]
    assert len(index) == 0


def test_writes_need_a_token_even_if_public(index):
    with pytest.raises(imgindex.UsageError, match="requires a token"):
        create_app(index, public=True, write=True)


def test_put_reads_no_file_that_its_key_or_body_names(index, tmp_path):
    client, path = make_client(index), tmp_path / "private.png"
    Image.new("RGB", (40, 40), "red").save(path)
    assert client.put(make_url(path), content=bytes(path)).status_code == 422
    client.put(make_url(path), content=encode_image(Image.new("RGB", (40, 40), "blue")))
    assert index.thumbnail(str(path)).getpixel((0, 0))[0] < 50


def test_every_route_rejects_an_unknown_parameter(index):
    client = make_client(index)
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for method in methods:
            response = client.request(method, path.format(id="eA"), params={"were": "1"})
            assert response.status_code == 400 and "'were'" in response.text


def test_uploads_over_the_total_get_503(index):
    client = make_client(index)
    budget = client.app.state.upload_budget
    budget.resize_reservation(0, 200_000_000)
    budget.resize_reservation(0, 100_000_000)
    for content in (CONTENT, iter([CONTENT])):
        response = client.post("/api/matches", content=content)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    budget.resize_reservation(len(CONTENT), 0)
    assert [client.post("/api/matches", content=CONTENT).status_code for _ in range(2)] == [200, 200]


def test_upload_over_the_timeout_gets_422_and_its_worker_is_replaced(index, monkeypatch):
    client = make_client(index)
    with monkeypatch.context() as patch:
        patch.setattr(worker_processes, "UPLOAD_TIMEOUT_SECONDS", 0)
        response = client.post("/api/matches", content=encode_image(Image.new("RGB", (3000, 3000))))
        assert response.status_code == 422
    assert client.post("/api/matches", content=CONTENT).status_code == 200


def test_rebuilt_index_replaces_the_deleted_one(index):
    index.add_images([("old", CONTENT)])
    client = make_client(index)
    assert client.post("/api/matches", content=CONTENT).json()[0]["key"] == "old"
    shutil.rmtree(index.path)
    assert client.get("/api/status").status_code == 503
    with imgindex.open(index.path, "a", workers=0) as new_index:
        new_index.add_images([("new", CONTENT)])
    assert client.post("/api/matches", content=CONTENT).json()[0]["key"] == "new"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux marks deleted mappings")
def test_branch_keeps_no_deleted_segment_mapped(index, photo_directory):
    index.add(photo_directory)
    gc.disable()
    try:
        for key in index.keys()[:3]:
            index.branch()
            index.remove([key])
            index.compact()
        index.branch()
        paths = [mapping.path for mapping in psutil.Process().memory_maps()]
    finally:
        gc.enable()
    segment_paths = {path for path in paths if path.startswith(f"{index.path}/segment")}
    assert segment_paths == set(map(str, index.path.glob("segment*")))


def test_long_url_works_in_several_packets(index):
    key = "x" * (16 << 10)
    index.add_images([(key, CONTENT)])
    command = [sys.executable, "-m", "imgindex", "serve", "-i", index.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, token = process.stdout.readline().strip().split("/#token=")
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as connection:
                connection.sendall(f"GET {make_url(key)}".encode())
                time.sleep(1)  # so that the server reads the incomplete request
                connection.sendall(
                    f" HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
                )
                assert connection.recv(12) == b"HTTP/1.1 200"
        finally:
            process.kill()
