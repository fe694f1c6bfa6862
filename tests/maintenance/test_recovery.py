"""A repair recovers the segments' records when data.mdb is lost, and an add relinks them."""

import itertools
import os
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from synthetic_images import make_test_image
from test_corruption import DATA_DAMAGE, SEGMENT, flip_bit, get_row_offset

import imgindex
from imgindex.imaging import decode
from imgindex.indexes.editor import IndexEditor
from imgindex.storage.segments import DESCRIPTION_ATTRIBUTE

VECTORS = np.random.default_rng(0).normal(size=(12, 20)).astype(np.float32)


def build_index(directory, photo_directory, **settings):
    with imgindex.open(directory, "a", workers=0, **settings) as index:
        index.add(photo_directory)
        index.set_vectors(index.keys(), VECTORS, model="mine")
        return read_contents(index)


def read_contents(index):
    keys = index.keys()
    records = [index.signature(key).record.tobytes() for key in keys]
    return index.settings, keys, records, index.get_vectors(keys).tolist()


def assert_relinks(directory, photo_directory, expected):
    with pytest.MonkeyPatch.context() as patch, imgindex.open(directory, "r+", workers=0) as index:
        patch.delattr(decode, "decode_image")
        assert index.add(photo_directory) == imgindex.AddReport(added=12)
        assert read_contents(index) == expected and index.check().ok


def read_files(directory):
    return {
        path.name: path.read_bytes()
        for path in directory.iterdir()
        if path.match("segment-*") or path.name == "data.mdb"
    }


def interrupt(*arguments, **options):
    raise KeyboardInterrupt


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def expected(directory, photo_directory):
    return build_index(directory, photo_directory, color_space="hsv", size=8, tolerance=2.5, leaf_size=4)


@pytest.mark.parametrize("case", DATA_DAMAGE)
def test_the_command_recovers_every_record_and_keeps_the_old_files(
    run_cli, directory, photo_directory, expected, case
):
    DATA_DAMAGE[case](directory / "data.mdb")
    old_files = read_files(directory)
    for command in (["add", photo_directory], ["list"], ["check"], ["compact"]):
        result = run_cli(*command)
        assert result.status == 1 and "check --repair" in result.stderr
    result = run_cli("check", "--repair")
    assert result.status == 0 and "Recovered 12 signatures, 12 vectors" in result.stderr
    assert "Not recovered: keys, metadata, distinct marks" in result.stderr
    assert_relinks(directory, photo_directory, expected)
    assert read_files(directory / "recovered-1") == old_files


def test_recovered_images_are_not_results_and_survive_compaction_and_a_second_loss(
    directory, photo_directory, expected, tmp_path, caplog
):
    os.unlink(directory / "data.mdb")
    imgindex.repair(directory)
    with imgindex.open(directory, "r+", workers=0) as index:
        assert len(index) == 0 and not index.query(vector=VECTORS[0])
        index.add(photo_directory / "03.png")
        assert [match.key for match in index.query(photo_directory / "00.png")] == index.keys()
        index.remove(index.keys())
        index.compact()
        index.backup(tmp_path / "backup")
        assert index.check().ok and "omits 11" in caplog.text and "11 recovered images have no" in caplog.text
        index.add(photo_directory / "04.png")
        assert index.get_vectors(index.keys()).tolist() == [expected[3][4]]
    os.unlink(directory / "data.mdb")
    assert imgindex.repair(directory).recovered == {"signatures": 12, "vectors": 12}
    assert_relinks(directory, photo_directory, expected)


def test_each_generation_keeps_its_own_row_numbers(directory, photo_directory, expected, tmp_path):
    old_directory = shutil.copytree(directory, tmp_path / "old")
    with imgindex.open(directory, "r+", workers=0) as index:
        index.remove(index.keys()[:5])
        index.compact()
    for path in old_directory.glob("segment-*"):
        shutil.copy(path, directory)
    os.unlink(directory / "data.mdb")
    assert imgindex.repair(directory).recovered == {"signatures": 12, "vectors": 12}
    assert_relinks(directory, photo_directory, expected)


@pytest.mark.parametrize("model", ["mine", "other"])
def test_uncommitted_vectors_do_not_replace_committed_ones(directory, photo_directory, expected, model):
    with imgindex.open(directory, "r+", workers=0) as index:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(IndexEditor, "finish", interrupt)
            index.set_vectors(index.keys(), -VECTORS, model=model, replace=True)
        if model == "mine":
            index.set_vectors(index.keys()[5:6], VECTORS[5:6], model=model)
    os.unlink(directory / "data.mdb")
    assert ("other" in str(imgindex.repair(directory).unrecovered)) == (model == "other")
    assert_relinks(directory, photo_directory, expected)


def test_a_repair_interrupted_at_any_rename_can_be_run_again(directory, photo_directory, expected, tmp_path):
    os.truncate(directory / "data.mdb", 5000)
    old_files = read_files(directory)
    for allowed_count in range(5):  # data.mdb, two segments, their directory, and the new data.mdb
        copy, calls = shutil.copytree(directory, tmp_path / str(allowed_count)), itertools.count()

        def rename(*paths, calls=calls, allowed_count=allowed_count, rename=os.rename):
            (rename if next(calls) < allowed_count else interrupt)(*paths)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "rename", rename), patch.setattr(os, "replace", rename)
            imgindex.repair(copy)
        with pytest.raises(imgindex.DamagedError, match="check --repair"):
            imgindex.open(copy, "a")
        imgindex.repair(copy)
        assert read_files(copy / "recovered-1") == old_files
        assert_relinks(copy, photo_directory, expected)


def test_damaged_records_and_segments_are_reported(directory, photo_directory, expected):
    flip_bit(directory / SEGMENT, get_row_offset(directory / SEGMENT, "mixture", 3))
    (directory / "segment-0000-00001024.h5").write_bytes(b"truncated")
    os.unlink(directory / "data.mdb")
    report = imgindex.repair(directory)
    assert report.recovered == {"signatures": 11, "vectors": 11}
    assert report.unrecovered[1:] == [
        "recovered-1/segment-0000-00001024.h5, which is truncated or has a damaged header",
        f"1 signatures in recovered-1/{SEGMENT}, which fail their checksums",
        "1 vectors in recovered-1/segment-0000-00000000-1.h5, whose signatures are lost",
    ]
    shutil.rmtree(directory / "recovered-1")
    with imgindex.open(directory, "r+", workers=0) as index:
        assert index.add(photo_directory).added == 12 and index.check().ok


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(("color_space", "size"), [("lab", 16), ("rgb", 8), ("hsv", 64)])
def test_settings_are_inferred_for_segments_without_a_description(directory, color_space, size, mode):
    with imgindex.open(directory, "a", workers=0, color_space=color_space, size=size, leaf_size=4) as index:
        index.add_images((str(seed), make_test_image(seed).convert(mode)) for seed in range(3))
    with h5py.File(directory / SEGMENT, "r+") as file:
        del file.attrs[DESCRIPTION_ATTRIBUTE]
    os.unlink(directory / "data.mdb")
    assert "tolerance 4.0, leaf_size 192" in imgindex.repair(directory).unrecovered[1]
    with imgindex.open(directory) as index:
        assert index.settings == imgindex.Settings(color_space, size)


def test_a_format_1_index_gets_its_settings_from_the_damaged_file(directory, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with imgindex.open(directory) as index:
        info = index.info()
    with open(directory / "data.mdb", "r+b") as file:
        file.write(bytes(8192))
    report = imgindex.repair(directory)
    assert report.recovered["signatures"] >= info.distinct and len(report.unrecovered) == 1
    with imgindex.open(directory) as index:
        assert index.settings == info.settings


def test_an_intact_index_is_not_changed(directory, expected):
    old_files = read_files(directory)
    assert imgindex.repair(directory).ok and read_files(directory) == old_files
