"""The keys of the manifest and of all JSON output are a public format, which no rename may change."""

import json
import os
import shutil
import zlib

import msgpack
import numpy as np
import pytest
from fastapi.testclient import TestClient

import imgindex
from imgindex.core.settings import Settings
from imgindex.storage.manifest import Manifest, Segment, StoredGroup, TableFile, TreeRoot
from imgindex.web import create_app

SETTINGS_KEYS = ["color_space", "size", "tolerance", "leaf_size"]
SKIPPED_KEYS = ["path", "reason", "named", "extra", "existing_key"]
IMAGE_KEYS = [
    "id",
    "key",
    "label",
    "name",
    "width",
    "height",
    "bytes",
    "metadata",
    "file_metadata",
    "thumbnail",
]
HTTP_KEYS = {
    "Status": ["images", "max_upload_bytes", "measures", "writable", "revision"],
    "Measure": ["name", "label", "description"],
    "Problem": ["detail"],
    "PutResult": ["outcome", "existing_key", "existing_id"],
    "DuplicateProblem": ["detail", "existing_key", "existing_id"],
    "Image": IMAGE_KEYS,
    "Match": [*IMAGE_KEYS, "distance", "relation", "rectangle"],
    "Member": [*IMAGE_KEYS, "distance", "relation", "status", "reason"],
    "Signature": ["width", "height", "pyramid", "mixture"],
    "Ellipse": ["weight", "color", "x", "y", "major", "minor", "angle"],
    "Node": ["id", "size", "information_loss", "representative", "samples"],
    "Branch": ["node", "moved", "ancestors", "children", "images"],
    "ScanEvent": ["progress", "group", "left_out", "error", "done"],
    "Progress": ["stage", "done", "total"],
    "Skipped": SKIPPED_KEYS,
}


def test_the_manifest_is_stored_under_fixed_keys():
    segment = Segment("rows.h5", 10, 11, 12, {"sketch": 13}, 14)
    table = TableFile("table.bin", 15, 16, 17)
    manifest = Manifest(
        Settings("rgb", 16, 2.5, 9), 1, 2, 3, 4, 5, [segment], [table], {"t": TreeRoot(6, 7)}, 8
    )
    manifest.format_1_row_count, manifest.file_metadata_count, manifest.last_group_number = 18, 19, 20
    manifest.groups["g"] = StoredGroup(21, {"width": 2}, np.dtype([("values", "<i4", (2,))]), 22)
    packed = manifest.to_bytes()
    assert packed[:4] == zlib.crc32(packed[4:]).to_bytes(4)
    assert msgpack.unpackb(packed[4:]) == {
        "settings": {"color_space": "rgb", "size": 16, "tolerance": 2.5, "leaf_size": 9},
        "signature_version": 1,
        "generation": 2,
        "rows": 3,
        "live_rows": 4,
        "keys": 5,
        "segments": [
            {
                "name": "rows.h5",
                "first_row": 10,
                "capacity": 11,
                "size": 12,
                "offsets": {"sketch": 13},
                "checksum": 14,
            }
        ],
        "tables": [{"name": "table.bin", "first_row": 15, "count": 16, "size": 17}],
        "trees": {"t": {"node": 6, "next_number": 7}},
        "distinct_mark_count": 8,
        "format_1_rows": 18,
        "file_metadata_count": 19,
        "groups": {
            "g": {
                "number": 21,
                "parameters": {"width": 2},
                "dtype": [["values", "<i4", [2]]],
                "records": 22,
                "segments": [],
            }
        },
        "last_group_number": 20,
    }
    assert Manifest.from_bytes(memoryview(b"2"), memoryview(packed), "index") == manifest


@pytest.fixture
def mixed_directory(photo_directory):
    """`photo_directory`, plus two copies of one image and an unreadable file."""
    for name in "copy1.png", "copy2.png":
        shutil.copy(photo_directory / "00.png", photo_directory / name)
    (photo_directory / "broken.jpg").write_bytes(b"")
    return photo_directory


def test_commands_print_fixed_keys(run_cli, mixed_directory):
    def run_json(*arguments):
        return run_cli(*arguments, "--json").json[0]

    report = run_json("add", mixed_directory, "--workers", 0)
    assert list(report) == ["added", "unchanged", "updated", "moved", "pruned", "ignored", "skipped", "index"]
    assert list(report["skipped"][0]) == SKIPPED_KEYS
    match = run_json("query", mixed_directory / "01.png")
    assert list(match) == [
        *("query", "rank", "key", "distance", "relation", "metadata"),
        *("width", "height", "rectangle", "file_metadata"),
    ]
    assert list(run_json("list")) == [
        "key",
        "width",
        "height",
        "bytes",
        "metadata",
        "is_file",
        "file_metadata",
    ]
    assert list(run_json("clusters")) == ["cluster", "size", "representative", "keys"]
    assert list(run_json("check")) == ["ok", "problems", "lost", "repaired", "recovered", "unrecovered"]

    assert list(run_json("backfill")) == ["updated", "offline", "skipped", "pending"]

    info = run_json("info")
    assert list(info) == [
        *("path", "images", "distinct", "removed", "bytes"),
        *("format_version", "signature_version", "settings", "tree", "pending"),
        *("model", "vector_width", "missing_vectors"),
    ]
    assert list(info["settings"]) == SETTINGS_KEYS
    assert list(info["tree"][0]) == ["level", "side", "clusters"]

    group = run_json("duplicates")
    assert list(group) == ["keys", "members"]
    assert list(group["members"][0]) == [
        *("key", "relation", "distance", "width", "height", "bytes"),
        *("status", "reason", "metadata", "file_metadata"),
    ]
    trashed_file = run_json("trash-duplicates", "--dry-run")
    assert list(trashed_file) == ["key", "primary", "bytes", "reason", "destination"]
    marks = run_json("mark-distinct", mixed_directory / "01.png", mixed_directory / "02.png")
    assert list(marks) == ["changed_pairs"]


def test_the_http_api_sends_and_declares_fixed_keys(index, mixed_directory):
    index.add(mixed_directory)
    (mixed_directory / "copy2.png").unlink()
    app = create_app(index, token="secret", write=True)
    client = TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer secret"})

    def get_json(path):
        return client.get(f"/api/{path}").json()

    branch = get_json("branch")
    image_path = f"images/{branch['images'][0]['id']}"
    signature = get_json(f"{image_path}/signature")
    events = {
        name: value
        for line in client.get("/api/duplicates").iter_lines()
        for name, value in json.loads(line).items()
    }
    assert events.keys() == {"progress", "group", "left_out", "done"}
    content = (mixed_directory / "01.png").read_bytes()
    samples = {
        "Status": get_json("status"),
        "Measure": get_json("status")["measures"][0],
        "Problem": get_json("images/absent"),
        "PutResult": client.put("/api/images/eA?on_duplicate=skip", content=content).json(),
        "DuplicateProblem": client.put("/api/images/eA?on_duplicate=raise", content=content).json(),
        "Image": get_json(image_path),
        "Match": get_json(f"{image_path}/matches")[0],
        "Member": events["group"][0],
        "Signature": signature,
        "Ellipse": signature["mixture"][0],
        "Node": branch["node"],
        "Branch": branch,
        "ScanEvent": HTTP_KEYS["ScanEvent"],  # each line has only one of them
        "Progress": events["progress"],
        "Skipped": events["left_out"],
    }
    assert {name: list(sample) for name, sample in samples.items()} == HTTP_KEYS
    schemas = app.openapi()["components"]["schemas"]
    assert {name: list(schemas[name]["properties"]) for name in HTTP_KEYS} == HTTP_KEYS


def test_an_evaluation_has_fixed_keys(photo_directory):
    for number, path in enumerate(sorted(photo_directory.iterdir())):
        os.renames(path, photo_directory / f"class{number % 2}" / path.name)
    (photo_directory / "class0" / "broken.jpg").write_bytes(b"")
    evaluation = imgindex.evaluate(photo_directory).to_json()
    assert list(evaluation) == [
        *("folder", "found", "unlabeled", "skipped", "images", "classes", "queries"),
        *("label_bits", "index_bits", "clusterings", "depths", "experiments"),
    ]
    assert list(evaluation["skipped"][0]) == SKIPPED_KEYS
    assert list(evaluation["clusterings"][0]) == [
        *("method", "label_bits", "feature_bits", "image_bits"),
        *("natural_count", "relaxed_bits"),
    ]
    experiment = evaluation["experiments"][0]
    assert list(experiment) == ["title", "retrievals"]
    assert list(experiment["retrievals"][0]) == ["method", "precision", "recall", "comparisons_saved"]
