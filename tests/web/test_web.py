import base64
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image
from pydantic import TypeAdapter
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.web import create_app, schemas, server

# TestClient calls the application directly, so these addresses are only labels: nothing connects to them.
LOCAL_PEER, REMOTE_PEER = ("127.0.0.1", 5000), ("192.0.2.7", 5000)
UNUSUAL_KEYS = ["<b>$x^$</b>", "../a//b?c#d%2F", "line\nbreak", "caf\udce9", "\ud83d" + "\ude00", "é" * 8192]


def make_client(app, peer=LOCAL_PEER):
    return TestClient(app, base_url="http://localhost", client=peer)


def encode_image_id(key):
    return base64.urlsafe_b64encode(str(key).encode("utf-8", "surrogatepass")).decode().rstrip("=")


def decode_pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), float)


@pytest.fixture
def client(index, photo_directory):
    index.add(photo_directory)
    return make_client(create_app(index))


@pytest.mark.parametrize("by", ["auto", "copy", "layout", "regions"])
def test_upload_matches_equal_library_query(client, index, by):
    upload = encode_image(make_test_image(3), "JPEG", quality=95)
    matches = client.post("/api/matches", params={"by": by, "k": 5}, content=upload).json()
    expected = index.query(upload, 5, by)
    assert expected
    assert [(m["key"], m["distance"], m["relation"]) for m in matches] == [
        (m.key, m.distance, m.relation) for m in expected
    ]


def test_query_by_image_id_applies_filters(client, index, photo_directory):
    index.update_metadata(str(photo_directory / "05.png"), {"shop": 7})
    url = f"/api/images/{encode_image_id(photo_directory / '00.png')}/matches"
    assert [m["key"] for m in client.get(url).json()] == [
        m.key for m in index.query(key=str(photo_directory / "00.png"))
    ]
    [match] = client.get(url, params={"where": '{"shop": 7}'}).json()
    assert (match["name"], match["metadata"]) == ("05.png", {"shop": 7})
    assert client.get(url, params={"under": "/elsewhere"}).json() == []


def test_unusual_keys_work_in_every_route(index):
    index.add_images(
        (key, make_test_image(seed), {key[:9]: key[:9]}) for seed, key in enumerate(UNUSUAL_KEYS)
    )
    client = make_client(create_app(index))
    images = client.get("/api/branch").json()["images"]
    assert {image["id"] for image in images} == set(map(encode_image_id, UNUSUAL_KEYS))
    assert {image["key"] for image in images} == set(json.loads(json.dumps(UNUSUAL_KEYS)))
    for image in images:
        assert image["label"].isprintable()
        assert client.get(f"/api/images/{image['id']}").json() == image
        assert len(client.get(f"/api/images/{image['id']}/matches").json()) == len(UNUSUAL_KEYS) - 1
        assert decode_pixels(client.get(image["thumbnail"]).content).shape == (64, 96, 3)


def test_thumbnail_falls_back_to_pyramid_when_file_is_missing(client, photo_directory):
    def compute_thumbnail_error():
        response = client.get(f"/api/images/{encode_image_id(photo_directory / '00.png')}/thumbnail")
        return np.abs(decode_pixels(response.content) - np.asarray(make_test_image(0))).mean()

    file_error = compute_thumbnail_error()
    (photo_directory / "00.png").unlink()
    assert file_error < compute_thumbnail_error() < 20


def test_replacing_an_image_changes_its_thumbnail_url(client, index):
    urls = set()
    for seed in (20, 21):
        index.add_images([("sku", make_test_image(seed))])
        urls.add(client.get(f"/api/images/{encode_image_id('sku')}").json()["thumbnail"])
    assert len(urls) == 2


def test_no_file_is_read_unless_it_was_indexed_by_path(client, index, tmp_path):
    unindexed_path = tmp_path / "unindexed.png"
    Image.new("RGB", (40, 40), "red").save(unindexed_path)
    url = f"/api/images/{encode_image_id(unindexed_path)}/thumbnail"
    assert client.get(url).status_code == 404
    assert client.post("/api/matches", content=os.fsencode(unindexed_path)).status_code == 422
    assert client.get("/static/%2e%2e/app.py").status_code == 404
    index.add_images([(str(unindexed_path), Image.new("RGB", (40, 40), "blue"))])
    assert decode_pixels(client.get(url).content).mean((0, 1)).argmax() == 2


def test_the_signature_has_the_pyramid_and_the_mixture(client, index, photo_directory):
    signature = client.get(f"/api/images/{encode_image_id(photo_directory / '02.png')}/signature").json()
    assert (
        signature == client.post("/api/signature", content=(photo_directory / "02.png").read_bytes()).json()
    )
    levels = [decode_pixels(base64.b64decode(url.partition(",")[2])) for url in signature["pyramid"]]
    assert [len(level) for level in levels] == [1, 2, 4, 8, 16, 32]
    assert (
        np.abs(levels[-1] - np.asarray(make_test_image(2).resize((32, 32), Image.Resampling.BOX))).mean() < 8
    )
    weights = index.signature(str(photo_directory / "02.png")).mixture.weights
    assert sorted(ellipse["weight"] for ellipse in signature["mixture"]) == sorted(weights.tolist())


def test_paginated_branches_partition_the_index(client, index):
    root = client.get("/api/branch", params={"width": 3}).json()
    visited_keys = []
    for child in root["children"]:
        for offset in range(0, child["size"], 2):
            query = {"node": child["id"], "width": 3, "offset": offset, "limit": 2}
            branch = client.get("/api/branch", params=query).json()
            assert not branch["moved"] and branch["ancestors"] == [root["node"]]
            visited_keys += [image["key"] for image in branch["images"]]
    assert sorted(visited_keys) == index.keys()


def test_stale_node_id_resolves_to_node_containing_its_representative(client, index):
    def get_branch(node):
        return client.get("/api/branch", params={"node": node["id"], "width": 3}).json()

    old_children = client.get("/api/branch", params={"width": 3}).json()["children"]
    index.add_images((f"new-{seed}", make_test_image(seed)) for seed in range(20, 28))
    assert client.get("/api/status").json()["images"] == 20
    for node in old_children:
        branch = get_branch(node)
        assert node["representative"] in branch["images"]
        assert branch["node"]["size"] < 20
    index.remove([old_children[0]["representative"]["key"]])
    branch = get_branch(old_children[0])
    assert branch["moved"] and branch["node"]["size"] < 19
    assert old_children[0]["samples"][0] in branch["images"]
    index.remove([sample["key"] for sample in old_children[0]["samples"]])
    branch = get_branch(old_children[0])
    assert (branch["moved"], branch["node"]["size"]) == (True, len(index))


def test_empty_index_returns_empty_responses(index):
    client = make_client(create_app(index))
    assert client.get("/api/branch").json()["node"] is None
    assert client.post("/api/matches", content=encode_image(make_test_image(0))).json() == []
    assert json.loads(client.get("/api/duplicates").text.splitlines()[-1]) == {"done": True}


def test_duplicate_stream_reports_groups_and_skipped_files(client, index, photo_directory):
    for source, name in [("00", "copy"), ("01", "missing")]:
        shutil.copy(photo_directory / f"{source}.png", photo_directory / f"{name}.png")
    index.add(photo_directory)
    (photo_directory / "missing.png").unlink()

    def get_scan_events(field, **query):
        lines = client.get("/api/duplicates", params=query).text.splitlines()
        assert json.loads(lines[-1]) == {"done": True}
        return [event[field] for event in map(json.loads, lines) if field in event]

    [group] = get_scan_events("group")
    file_size = (photo_directory / "00.png").stat().st_size
    assert [(m["name"], m["width"], m["bytes"]) for m in group] == [
        ("00.png", 96, file_size),
        ("copy.png", 96, file_size),
    ]
    assert [file["path"] for file in get_scan_events("left_out")] == [str(photo_directory / "missing.png")]
    assert len(get_scan_events("group", offline=True)) == 2


@pytest.mark.parametrize(
    "options", [{}, {"offline": True}, {"keep_under": ["a", "b"]}, {"redundant_under": ["a", "photos"]}]
)
def test_member_statuses_and_reasons_equal_library_results(
    client, index, photo_directory, tmp_path, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    for directory in ("a", "b"):
        os.mkdir(directory)
        index.add(shutil.copy(photo_directory / "00.png", directory))
    lines = client.get("/api/duplicates", params=options).text.splitlines()
    [group] = [event["group"] for event in map(json.loads, lines) if "group" in event]
    [expected] = index.duplicates(**options)
    assert [(m["key"], m["relation"], m["status"], m["reason"]) for m in group] == [
        (m.key, m.relation, m.status, m.reason) for m in expected.members
    ]


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("/api/images/A", 404),
        ("/api/images/_w", 404),
        ("/api/images/é/thumbnail", 404),
        ("/api/images/!/signature", 404),
        ("/api/images/eA/matches?k=0", 400),
        ("/api/images/eA/matches?by=magic", 400),
        ("/api/images/eA/matches?effort=nan", 400),
        ("/api/images/eA/matches?where=shop", 400),
        ('/api/images/eA/matches?where={"a":NaN}', 400),
        ("/api/images/eA/thumbnail?side=99999", 400),
        ("/api/branch?node=7", 404),
        ("/api/duplicates?keep_under=/usr", 400),
        ("/api/duplicates?redundant_under=/missing", 400),
        ("/api/duplicates?keep_under=", 400),
        ("/api/duplicates?keep_under=%00", 400),
    ],
)
def test_invalid_request_returns_error_status_and_detail(index, url, status):
    response = make_client(create_app(index)).get(url)
    assert response.status_code == status
    assert isinstance(response.json()["detail"], str)


def test_upload_limit_applies_with_or_without_content_length(index):
    content = encode_image(make_test_image(0))
    client = make_client(create_app(index, max_upload_bytes=len(content)))
    assert client.post("/api/matches", content=content).status_code == 200
    assert client.post("/api/matches", content=content + b"x").status_code == 413
    assert client.post("/api/signature", content=iter([content, b"x"])).status_code == 413
    assert "--data-binary" in client.post("/api/matches", files={"image": b"x"}).json()["detail"]


def test_responses_conform_to_openapi_schemas(client, photo_directory):
    paths = client.get("/openapi.json").json()["paths"]
    assert {(method, path) for path in paths for method in paths[path] if method != "get"} == {
        ("post", "/api/matches"),
        ("post", "/api/signature"),
        ("post", "/api/thumbnail"),
        ("post", "/api/file-states"),
        *(("post", f"/api/duplicates/{action}") for action in ("verify", "distinct", "trash")),
        *((method, "/api/images/{id}") for method in ("put", "patch", "delete")),
    }
    for path, schema in [
        ("/api/status", schemas.Status),
        ("/api/branch", schemas.Branch),
        ("/api/images/{id}", schemas.Image),
        ("/api/images/{id}/signature", schemas.Signature),
    ]:
        assert schema.__name__ in json.dumps(paths[path]["get"]["responses"]["200"])
        response = client.get(path.format(id=encode_image_id(photo_directory / "00.png")))
        adapter = TypeAdapter(schema)
        assert adapter.dump_python(adapter.validate_json(response.content, strict=True)) == response.json()
    assert client.get("/docs").status_code == 404


def test_app_mounted_under_prefix_keeps_access_control(index):
    parent_app = FastAPI()
    parent_app.mount("/my/photos", create_app(index))
    client = make_client(parent_app)
    assert "static/app.js" in client.get("/my/photos").text
    assert client.get("/my/photos/openapi.json").json()["servers"] == [{"url": "/my/photos"}]
    assert client.get("/my/photos/api/status").status_code == 200
    assert make_client(parent_app, REMOTE_PEER).get("/my/photos/api/status").status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:8765"}, 200),
        ({"Host": "[::1]:8765"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example:80"}, 403),
        ({"Host": "other.example", "Sec-Fetch-Dest": "document"}, 403),
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ],
)
def test_unknown_hosts_and_cross_site_requests_are_rejected(index, headers, status):
    response = make_client(create_app(index)).get("/api/status", headers=headers)
    assert response.status_code == status
    assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"


def test_every_route_requires_the_token(index):
    client = make_client(create_app(index, token="secret", hosts=["NAS.example"]), REMOTE_PEER)
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        for method in methods:
            for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": b"Bearer \xe9"}):
                assert client.request(method, path.format(id="eA"), headers=headers).status_code == 401
    for host, status in [("nas.example:8765", 200), ("192.0.2.1", 200), ("other.example", 403)]:
        headers = {"Authorization": "Bearer secret", "Host": host}
        assert client.get("/api/status", headers=headers).status_code == status


def test_remote_access_without_token_requires_public(index):
    for unsafe_options in ({"hosts": ["nas.example"]}, {"token": ""}):
        with pytest.raises(imgindex.UsageError):
            create_app(index, **unsafe_options)
    assert make_client(create_app(index, public=True), REMOTE_PEER).get("/api/status").status_code == 200


def test_serve_generates_token_for_non_loopback_host(index, monkeypatch):
    def on_ready(url):
        raise InterruptedError(url)

    monkeypatch.setattr(server, "is_loopback", lambda host: False)  # so that the test stays on loopback
    with pytest.raises(InterruptedError, match=r"^http://127\.0\.0\.1:\d+/#token=[\w-]{32}$"):
        server.serve(index, port=0, on_ready=on_ready)


def test_serve_prints_url_and_exits_on_sigint(index):
    index.add_images([(UNUSUAL_KEYS[-1], make_test_image(0))])
    command = [sys.executable, "-m", "imgindex", "serve", "-i", index.path, "--port", "0"]
    command += "--allow-host", "nas.example"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, token = process.stdout.readline().strip().split("#token=")
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                path = f"api/images/{encode_image_id(UNUSUAL_KEYS[-1])}/thumbnail"
                assert client.get(path).status_code == 401
                assert client.get(path, headers={"Authorization": f"Bearer {token}"}).status_code == 200
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_port_in_use_gives_one_line_error(run_cli, index):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli("serve", "--port", listener.getsockname()[1])
    assert result.status == 1
    assert "already in use" in result.stderr and result.stderr.count("\n") == 1


def test_help_avoids_heavy_imports_and_missing_extra_gives_one_line_error(index):
    script = """
import sys, imgindex.cli
imgindex.cli.run_command(["--help"])
assert not {"fastapi", "matplotlib", "numba"} & set(sys.modules)
sys.modules.update(fastapi=None, matplotlib=None)
assert imgindex.cli.run_command(["serve"]) == imgindex.cli.run_command(["plot", "loss"]) == 1
import imgindex.plots.sheet, imgindex.plots.notebook
"""
    environment = os.environ | {"IMGINDEX_INDEX": str(index.path)}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    web_error, plot_error = result.stderr.splitlines()
    assert "pip install" in web_error and "[web]" in web_error and "[plot]" in plot_error
