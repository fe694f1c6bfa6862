"""Feature extraction in worker processes, and on a Dask cluster."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from fault_injection import write_photos

import imgindex
from imgindex.core import workers
from imgindex.core.workers import Job, WorkerPool
from imgindex.ingest import pending_images, pipeline


def run_faulty_job(name):
    """Simulate a decoder that crashes, hangs holding the GIL or raises, depending on `name`."""
    if "crash" in name:
        ctypes.string_at(0)
    if "hang" in name:
        ctypes.PyDLL(None).pause()
    if "bug" in name:
        raise ZeroDivisionError
    return name.upper()


def extract_with_faults(settings, path, tasks=()):
    run_faulty_job(os.path.basename(path))
    return pending_images.read_and_extract(settings, path)


def get_pid_slowly(_):
    time.sleep(0.02)
    return os.getpid()


def test_a_large_expected_job_count_switches_to_workers_early():
    jobs = [Job(number, number) for number in range(20)]
    pids = [
        pid
        for _, pid in WorkerPool(2).map_jobs(get_pid_slowly, jobs, inline_seconds=2, expected_job_count=10**6)
    ]
    assert pids[0] == os.getpid() != pids[-1]


ALLOCATIONS = []


def allocate_and_get_pid(step):
    """Simulate queries, whose resident memory grows as they read a mapped index."""
    if step == 1:
        ALLOCATIONS.append(b"x" * 400_000_000)
        time.sleep(1.1)
    if step == 3:
        ALLOCATIONS.clear()
    return os.getpid()


def test_a_worker_with_growing_memory_is_not_replaced():
    pids = [
        pid for step in range(4) for _, pid in WorkerPool(1).map_jobs(allocate_and_get_pid, [Job(0, step)], 0)
    ]
    assert len(set(pids)) == 1


def read_signatures(index):
    return {key: index.signature(key).record.tobytes() for key in index.keys()}  # noqa: SIM118


def test_a_decoder_crash_skips_only_that_file(tmp_path, photo_directory, monkeypatch):
    monkeypatch.setattr(pipeline, "read_and_extract", extract_with_faults)
    crashing_path = (photo_directory / "05.png").rename(photo_directory / "05 crash.png")
    with imgindex.open(tmp_path / "index", "a", workers=1) as index:
        report = index.add(photo_directory)
        assert [(skipped.path, "crashed" in skipped.reason) for skipped in report.skipped] == [
            (str(crashing_path), True)
        ]
        assert report.added == len(index) == 11 and index.check().ok


def test_a_timeout_or_exception_fails_only_that_job():
    names = ["a", "b", "bug", "c", "hang", *"defghij"]
    results = dict(
        WorkerPool(2, job_timeout_seconds=1).map_jobs(
            run_faulty_job, (Job(name, name) for name in names), inline_seconds=0
        )
    )
    assert list(results) == names
    assert "over 1 s" in str(results.pop("hang")) and "ZeroDivisionError" in str(results.pop("bug"))
    assert all(result == name.upper() for name, result in results.items())


def test_input_read_ahead_is_bounded():
    consumed = []
    jobs = (consumed.append(number) or Job(number, number) for number in range(100_000))
    with ThreadPoolExecutor(1) as executor:
        for number, result in WorkerPool(1, executor).map_jobs(str, jobs):
            assert result == str(number)
            assert len(consumed) - number <= (workers.CHUNKS_PER_WORKER + 1) * workers.MAX_CHUNK_JOBS


UNGUARDED_SCRIPT = """
import os, sys, imgindex
print("started", flush=True)
with imgindex.open(sys.argv[1], "a", workers=1) as index:
    print(index.add(sys.argv[2]).added, flush=True)
    if not os.fork():
        print(index.add(sys.argv[3]).added, flush=True)
        sys.exit()
    print(os.wait()[1], index.add(sys.argv[4]).added, len(index))
"""


def test_a_script_needs_no_main_guard_and_may_fork_after_using_workers(tmp_path):
    image_directory = write_photos(tmp_path / "photos", 6)
    directories = [tmp_path / name for name in "abc"]
    for number, path in enumerate(sorted(image_directory.iterdir())):
        os.renames(path, directories[number % 3] / path.name)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "index", *directories]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.stdout, result.stderr, result.returncode) == ("started\n2\n2\n0 2 6\n", "", 0)


@pytest.mark.parametrize(
    "make_executor",
    [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, get_context("fork"))],
    ids=["threads", "forks"],
)
def test_any_executor_gives_the_same_index_and_is_left_running(
    index, photo_directory, tmp_path, make_executor
):
    (photo_directory / "bad.png").write_bytes(b"not a picture")
    expected = index.add(photo_directory)
    with make_executor() as executor, imgindex.open(tmp_path / "other", "a") as other:
        assert other.add(photo_directory, executor=executor) == expected
        assert read_signatures(other) == read_signatures(index) and executor.submit(int).result() == 0


class SingleUseExecutor(ThreadPoolExecutor):
    """Shuts down after its first task."""

    def submit(self, *arguments):
        future = super().submit(*arguments)
        self.shutdown()
        return future


def test_executor_shutdown_raises_instead_of_skipping_files(index, photo_directory):
    with pytest.raises(imgindex.Error, match="executor"):
        index.add(photo_directory, executor=SingleUseExecutor(1))
    assert index.check().ok


def extract_or_kill_worker_once(settings, path, tasks=()):
    """Extract `path`, but kill the first Dask worker whose child receives 000040.jpg."""
    marker = Path(path).parent / ".killed"
    if path.endswith("000040.jpg") and not marker.exists():
        marker.write_text(str(os.getppid()))
        os.kill(os.getppid(), signal.SIGKILL)
    return pending_images.read_and_extract(settings, path)


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(
        **options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as local_cluster:
        yield local_cluster


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        with request.getfixturevalue("cluster").get_client() as client:
            yield client.get_executor(pure=False)
    else:
        with (ThreadPoolExecutor if request.param == "threads" else ProcessPoolExecutor)(2) as pool:
            yield pool


def test_a_crash_or_hang_on_an_executor_skips_only_that_file(executor, index, photo_directory, monkeypatch):
    monkeypatch.setattr(pipeline, "read_and_extract", extract_with_faults)
    crashing_path = (photo_directory / "05.png").rename(photo_directory / "05 crash.png")
    report = index.add(photo_directory, executor=executor)
    assert [(skipped.path, "crashed" in skipped.reason) for skipped in report.skipped] == [
        (str(crashing_path), True)
    ]
    assert report.added == len(index) == 11
    jobs = [Job(name, name) for name in ("a", "hang", "b")]
    results = dict(WorkerPool(2, executor, job_timeout_seconds=1).map_jobs(run_faulty_job, jobs))
    assert "over 1 s" in str(results.pop("hang")) and results == {"a": "A", "b": "B"}
    assert executor.submit(int).result() == 0


@pytest.mark.parametrize("interface", ["executor", "command"])
def test_a_killed_dask_worker_loses_no_image(cluster, run_cli, index, tmp_path, monkeypatch, interface):
    image_directory = write_photos(tmp_path / "photos", 80)
    with imgindex.open(tmp_path / "local", "a", workers=0) as local:
        local.add(image_directory)
        expected = read_signatures(local)
    monkeypatch.setattr(pipeline, "read_and_extract", extract_or_kill_worker_once)
    if interface == "executor":
        with cluster.get_client() as client:
            assert index.add(image_directory, executor=client.get_executor()) == imgindex.AddReport(added=80)
    else:
        (report,) = run_cli("add", image_directory, "--scheduler", cluster.scheduler_address, "--json").json
        assert (report["added"], report["skipped"]) == (80, [])
    assert int((image_directory / ".killed").read_text()) != os.getpid()
    assert read_signatures(index) == expected and index.check().ok
