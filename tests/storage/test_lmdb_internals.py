"""These fail when the private API of py-lmdb, or the file layout of LMDB, changes."""

import sys

import lmdb
import pytest
from lmdb import _envid

from imgindex.storage.environments import COMMIT_NUMBER_OFFSET, DATA_FILE, open_environment
from imgindex.storage.lmdb_internals import allow_reopening_after_fork


def test_the_guard_against_opening_twice_can_be_lifted(tmp_path, monkeypatch):
    monkeypatch.setattr(_envid, "env_keys", _envid.env_keys)  # restores it after the test
    with open_environment(tmp_path, lock=False):
        with pytest.raises(lmdb.Error, match="already open"):
            open_environment(tmp_path, lock=False)
        allow_reopening_after_fork()
        with open_environment(tmp_path, lock=False), pytest.raises(lmdb.Error, match="already open"):
            open_environment(tmp_path, lock=False)


def test_the_meta_pages_hold_the_last_two_commit_numbers(tmp_path):
    with open_environment(tmp_path) as environment:
        for number in range(3):
            with environment.begin(write=True) as transaction:
                transaction.put(b"key", bytes([number]))
        offsets = COMMIT_NUMBER_OFFSET, environment.stat()["psize"] + COMMIT_NUMBER_OFFSET
    content = (tmp_path / DATA_FILE).read_bytes()
    assert [int.from_bytes(content[offset : offset + 8], sys.byteorder) for offset in offsets] == [2, 3]
