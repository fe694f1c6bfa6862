"""Concurrent processes and threads on one index, and the file systems that may hold it."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import concurrency
import numpy as np
import pytest
from crash_trial import add_seeded_images, make_seeded_image
from fault_injection import mount_tmpfs

import imgindex
from imgindex.storage import environments

CONTENTS = {f"key {seed:02}": seed for seed in range(20)}
FORK = multiprocessing.get_context("fork")
NOBODY_UID = 65534


@pytest.fixture
def populated_index(index):
    add_seeded_images(index, CONTENTS)
    can_find_image(index, 0)  # so that children inherit the kernels
    return index


def can_find_image(index, seed):
    return all(
        index.query(make_seeded_image(seed), 1, by)[0].metadata == {"seed": seed} for by in ("auto", "layout")
    )


def fork_child(work):
    """Run `work` in a forked child, which fails if it raises or hangs."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(100)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def wait_for_success(*children):
    return not any([os.waitpid(child, 0)[1] for child in children])  # noqa: C419


def overwrite_free_pages(directory):
    """Commit often enough to reuse every page that no registered reader needs."""
    with imgindex.open(directory, "r+", workers=0) as index:
        for iteration in range(6):
            index.remove(index.keys())
            add_seeded_images(index, {f"turn {iteration} {seed}": seed for seed in range(30)})
            index.compact()


@contextmanager
def stall_writer(directory):
    """Keep another process blocked inside a write transaction."""
    in_transaction = FORK.Event()

    def stall():
        with imgindex.open(directory, "r+") as index:
            index.remove(["key 00"])
            index.compact(progress=lambda _: (in_transaction.set(), signal.pause()))

    child = fork_child(stall)
    try:
        assert in_transaction.wait(100)
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_readers_beside_four_writers_get_no_wrong_match(tmp_path):
    counts = concurrency.run_stress_test(tmp_path, query_count=1200, image_count=40, seed=0)
    assert counts["queries"] == 1200 and counts["compact"] >= 4


def test_threads_share_an_index(populated_index):
    def work(thread):
        for seed in range(100 * thread, 100 * thread + 5):
            add_seeded_images(populated_index, {f"{seed}": seed})
            assert can_find_image(populated_index, seed) and can_find_image(populated_index, 3)
        populated_index.remove([f"{100 * thread}"])
        populated_index.compact()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(1, 7)))
    assert len(populated_index) == 20 + 6 * 4 and populated_index.check().ok


def test_processes_and_threads_may_create_an_index_at_the_same_moment(populated_index, tmp_path):
    barrier = FORK.Barrier(8)

    def create(seed):
        for iteration in range(5):
            barrier.wait(60)
            with imgindex.open(tmp_path / f"{iteration}" / "new", "a", workers=0) as index:
                add_seeded_images(index, {f"{seed} {index.created}": seed})

    def create_in_two_threads(first):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(create, [first, first + 1]))

    assert wait_for_success(
        *[fork_child(lambda first=first: create_in_two_threads(first)) for first in range(0, 8, 2)]
    )
    for iteration in range(5):
        with imgindex.open(tmp_path / f"{iteration}" / "new") as index:
            assert sorted(entry.key.split()[1] for entry in index.list()) == ["False"] * 7 + ["True"]
            assert index.check().ok


def test_a_stalled_writer_blocks_no_reader_and_times_out_other_writers(populated_index):
    with (
        stall_writer(populated_index.path),
        imgindex.open(populated_index.path, "a", timeout=0.05, workers=0) as other,
    ):
        assert can_find_image(other, 5) and len(other) == 19
        with pytest.raises(imgindex.BusyError):
            add_seeded_images(other, {"new": 100})
    add_seeded_images(populated_index, {"new": 100})
    assert populated_index.check().ok


def test_the_write_lock_times_out_between_threads(populated_index):
    def write_from_another_thread(_):
        with imgindex.open(populated_index.path, "a", timeout=0) as other, ThreadPoolExecutor(1) as thread:
            errors.append(thread.submit(other.remove, ["key 01"]).exception())

    errors = []
    populated_index.remove(["key 00"])
    populated_index.compact(progress=write_from_another_thread)
    assert {type(error) for error in errors} == {imgindex.BusyError}


def test_an_add_holds_no_write_lock_between_commits(populated_index):
    def generate_items():
        yield "first", make_seeded_image(100)
        assert wait_for_success(
            fork_child(lambda: imgindex.open(populated_index.path, "a", timeout=0).remove(["key 00"]))
        )
        yield "second", make_seeded_image(101)

    assert populated_index.add_images(generate_items()).added == 2 and len(populated_index) == 21


def test_content_removed_during_an_add_is_extracted_again(populated_index):
    def generate_items():
        yield "twin", make_seeded_image(0), {"seed": 0}
        populated_index.remove(["key 00"])
        populated_index.compact()

    populated_index.add_images(generate_items())
    assert can_find_image(populated_index, 0) and populated_index.check().ok


@pytest.mark.parametrize("event", ["nothing", "copied", "opened twice", "closed", "forked"])
def test_an_entry_iterator_keeps_its_snapshot_during_concurrent_writes(populated_index, tmp_path, event):
    expected, entries = list(populated_index.list()), populated_index.list()
    first = next(entries)
    if event == "copied":  # closing any descriptor of a file drops the process's ordinary locks on it
        shutil.copytree(populated_index.path, tmp_path / "copy")
    elif event == "opened twice":
        (tmp_path / "link").symlink_to(populated_index.path)
        imgindex.open(tmp_path / "link", "a").close()
    elif event == "closed":
        populated_index.close()
    elif event == "forked":
        assert wait_for_success(
            fork_child(lambda: (len(populated_index), entries.close(), populated_index.close()))
        )
    assert wait_for_success(fork_child(lambda: overwrite_free_pages(populated_index.path)))
    assert [first, *entries] == expected


def test_closing_an_index_raises_usage_error_in_querying_threads(populated_index):
    def query_until_closed():
        with pytest.raises(imgindex.UsageError, match="closed"):
            while True:
                assert can_find_image(populated_index, 3)
                has_queried.set()

    has_queried = threading.Event()
    with ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(query_until_closed) for _ in range(3)]
        assert has_queried.wait(100)
        populated_index.close()
        for future in futures:
            future.result()


def test_a_forked_child_uses_its_parents_handle_while_threads_read_write_and_reopen(
    populated_index, tmp_path
):
    def repeat_until_stopped(action):
        while not stop.is_set():
            action()

    def child(seed):
        assert can_find_image(populated_index, 3) and len(imgindex.open(tmp_path / "other")) == 0
        add_seeded_images(populated_index, {f"child {seed}": seed})
        populated_index.close()

    stop = threading.Event()
    imgindex.open(tmp_path / "other", "a").close()
    populated_index.update_metadata("key 01", {})
    actions = [
        lambda: can_find_image(populated_index, 4),
        lambda: populated_index.update_metadata("key 01", {}),
        lambda: imgindex.open(tmp_path / "other").close(),
    ]
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(repeat_until_stopped, action) for action in actions]
        try:
            assert all(
                wait_for_success(fork_child(lambda seed=seed: child(seed))) for seed in range(100, 112)
            )
        finally:
            stop.set()
        for action in running:
            action.result()
    assert len(populated_index) == 32 and populated_index.check().ok


def test_slots_of_dead_readers_are_reclaimed(populated_index):
    def exhaust_reader_slots():
        iterators = [populated_index.list() for _ in range(2 * environments.MAX_READERS)]
        with pytest.raises(imgindex.StorageError, match="READERS_FULL"):
            for iterator in iterators:
                next(iterator)
        os._exit(0)

    assert wait_for_success(fork_child(exhaust_reader_slots)) and can_find_image(populated_index, 3)


def test_a_moved_or_copied_index_is_independent(populated_index, tmp_path):
    expected = populated_index.query(make_seeded_image(3))
    shutil.copytree(populated_index.path, tmp_path / "copy")
    populated_index.path.rename(tmp_path / "moved")
    with pytest.raises(imgindex.DamagedError, match="moved"):
        populated_index.remove(["key 00"])
    for name in ("copy", "moved"):
        with imgindex.open(tmp_path / name, "r+", workers=0) as index:
            assert index.query(make_seeded_image(3)) == expected
            add_seeded_images(index, {name: 100})
            assert len(index) == 21 and index.check().ok


@pytest.mark.parametrize("excluded_patterns", [(), ("*lock*",)], ids=["all files", "without lock files"])
def test_an_index_on_read_only_media_can_be_read(populated_index, tmp_path, excluded_patterns):
    with mount_tmpfs(tmp_path / "disc", 32 << 20) as is_mounted:
        if not is_mounted:
            pytest.skip("system limit: mounting a file system is not allowed here")
        directory = shutil.copytree(
            populated_index.path, tmp_path / "disc" / "i", ignore=shutil.ignore_patterns(*excluded_patterns)
        )
        subprocess.run(["mount", "-o", "remount,ro", tmp_path / "disc"], check=True)
        with imgindex.open(directory) as index:
            assert can_find_image(index, 3) and index.check().ok
            index.backup(tmp_path / "copy")
        with pytest.raises(imgindex.ReadOnlyError):
            imgindex.open(directory, "a")
    assert len(imgindex.open(tmp_path / "copy")) == 20


@pytest.mark.skipif(os.geteuid() != 0, reason="system limit: only root can become another user")
def test_another_user_reads_consistent_snapshots_while_the_owner_writes(populated_index):
    def read():
        os.setuid(NOBODY_UID)
        with pytest.raises(imgindex.ReadOnlyError):
            imgindex.open(directory, "a")
        with imgindex.open(directory) as index:
            while not stop.is_set():
                entries = list(index.list())
                assert len(entries) in (0, 20, 30) and len({entry.key[:-2].strip() for entry in entries}) <= 1
                assert all(
                    match.key.endswith(f"{match.metadata['seed']}") for match in index.query(signature)
                )
                reading.set()

    signature, reading, stop = populated_index.describe(make_seeded_image(3)), FORK.Event(), FORK.Event()
    with tempfile.TemporaryDirectory() as parent:  # pytest's own directories are private
        directory = Path(parent, "index")
        populated_index.backup(directory)
        subprocess.run(["chmod", "-R", "go=rX", parent], check=True)
        readers, mask = [fork_child(read) for _ in range(2)], os.umask(0o022)
        try:
            assert reading.wait(30)
            overwrite_free_pages(directory)
        finally:
            stop.set()
            os.umask(mask)
        assert wait_for_success(*readers)


def test_an_index_opens_under_a_limit_on_address_space(populated_index, photo_directory):
    script = 'ulimit -v 3000000 && "$0" -m imgindex add -i "$1" "$2"'
    arguments = ["sh", "-c", script, sys.executable, populated_index.path, photo_directory / "03.png"]
    subprocess.run(arguments, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert populated_index.query(photo_directory / "03.png")[0].relation == "identical"


def test_a_directory_with_other_files_is_refused_and_unchanged(photo_directory):
    with pytest.raises(imgindex.FormatError, match="not an index"):
        imgindex.open(photo_directory, "a")
    assert len(os.listdir(photo_directory)) == 12


def test_concurrent_file_growth_is_not_reported_as_truncation(tmp_path, monkeypatch):
    with imgindex.open(tmp_path / "index", "a", workers=0) as index:
        connection = index._store._reference.connection

        def get_stale_file_size():
            monkeypatch.undo()
            size = connection._get_file_size()
            index.add_images([("new", np.zeros((8, 8), np.uint8))])
            assert len(index) == 1 and connection._get_file_size() > size
            return size

        monkeypatch.setattr(connection, "_get_file_size", get_stale_file_size)
        assert len(index) == 1
