"""The routes that list directories and review duplicates."""

import shutil

from fastapi.testclient import TestClient
from synthetic_images import make_test_image

from imgindex.web import create_app
from imgindex.web.schemas import encode_image_id


def make_client(index, write=False):
    app = create_app(index, token="secret", write=write)
    return TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer secret"})


def test_paginated_directories_contain_every_key_once(index):
    long_prefix = "é" * 300
    keys = [
        "a",
        "a/b",
        "a/c/d/e",
        "a/c/d/f",
        "a//g",
        "/h/i",
        "caf\udce9/j",
        f"{long_prefix}/k/l",
        f"{long_prefix}x/m",
    ]
    index.add_images((key, make_test_image(0)) for key in keys)
    client = make_client(index)

    def list_keys(directory_id):
        item_count = client.get("/api/directory", params={"id": directory_id}).json()["item_count"]
        for offset in range(0, item_count, 2):
            page = client.get(
                "/api/directory", params={"id": directory_id, "offset": offset, "limit": 2}
            ).json()
            yield from (image["key"] for image in page["images"])
            for subdirectory in page["subdirectories"]:
                nested_keys = list(list_keys(subdirectory["id"]))
                assert len(nested_keys) == subdirectory["size"]
                yield from nested_keys

    assert sorted(list_keys("")) == sorted(keys)


def test_changes_need_write_mode_and_confirmation(index, photo_directory):
    paths = [photo_directory / name for name in ("00.png", "copy.png", "01.png")]
    shutil.copy(*paths[:2])
    index.add(photo_directory)
    keep, *ids = (encode_image_id(str(path)) for path in paths)
    body, client = {"keep": keep, "ids": ids}, make_client(index)
    members = client.post("/api/duplicates/verify", json=body).json()
    assert [member["status"] for member in members] == ["keep", "redundant", "keep"]
    assert client.post("/api/duplicates/trash", json=body).status_code == 403
    assert client.post("/api/duplicates/distinct", json={"ids": ids}).status_code == 403

    client = make_client(index, write=True)
    plan = client.post("/api/duplicates/trash", json=body).json()
    assert [file["key"] for file in plan["moved"]] == [str(paths[1])]
    assert paths[1].exists()
    make_test_image(20).save(paths[0])
    assert client.post("/api/duplicates/trash", json=body).json()["moved"] == []
    assert client.post("/api/duplicates/distinct", json={"ids": [keep, *ids]}).status_code == 400
