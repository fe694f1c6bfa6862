"""Every command, and the worker processes, with nothing that only POSIX has."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil

from imgindex.core import workers
from imgindex.core.errors import ImageError


def test_each_command_succeeds(run_cli, photo_directory, tmp_path):
    for path in sorted(photo_directory.iterdir()):
        (directory := photo_directory / f"class {int(path.stem) % 2}").mkdir(exist_ok=True)
        path.rename(directory / path.name)
    first, second, third = sorted((photo_directory / "class 0").iterdir())[:3]
    duplicate = shutil.copy(first, first.with_name("00 copy \u65e5.png"))
    commands = [
        (["add", photo_directory, "--meta", "year=2024"], "added\t13"),
        (["add"], "unchanged\t13"),
        (["backfill"], ""),
        (["query", second, "--where", "year=2024"], str(second)),
        (["query", second, "--by", "copy", "--csv"], str(second)),
        (["duplicates"], str(duplicate)),
        (["mark-distinct", second, third], ""),
        (["trash-duplicates", "--to", tmp_path / "trash", "--yes"], "1 file"),
        (["clusters", "-n", 2], ""),
        (["outliers"], str(photo_directory)),
        (["list", "--under", first.parent], str(third)),
        (["info"], "12"),
        (["plot", "dendrogram", "-o", tmp_path / "dendrogram.png"], ""),
        (["remove", third], "1 removed"),
        (["prune"], ""),
        (["compact"], ""),
        (["backup", tmp_path / "backup"], ""),
        (["check", "--repair", "--index", tmp_path / "backup"], ""),
        (["relocate", photo_directory, tmp_path / "moved"], "11 relocated"),
        (["evaluate", photo_directory], ""),
    ]
    for arguments, expected_text in commands:
        result = run_cli(*arguments)
        assert result.status == 0 and expected_text in result.stdout + result.stderr, (arguments, result)


def test_the_server_answers_a_request(index, photo_directory):
    index.add(photo_directory)
    command = [sys.executable, "-m", "imgindex", "serve", "--index", index.path, "--port", "0"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            url = next(match[0] for line in server.stdout if (match := re.search(r"http://\S+", line)))
            with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
                assert "imgindex" in client.get(url).raise_for_status().text
        finally:
            server.kill()


def test_a_worker_that_crashes_or_hangs_fails_only_its_job():
    def run_job(name):
        if name == "crash":
            os._exit(1)
        if name == "hang":
            re.match(r"(a+)+b", "a" * 100)  # holds the GIL
        return name

    pool = workers.WorkerPool(1, job_timeout_seconds=1)
    jobs = [workers.Job(name, name) for name in ("crash", "hang", "valid")]
    results = dict(pool.map_jobs(run_job, jobs, inline_seconds=0))
    assert [type(result) for result in results.values()] == [ImageError, ImageError, str]


def test_a_worker_exits_when_its_parent_is_killed():
    script = """if True:
        import psutil
        from imgindex.core import workers
        jobs = [workers.Job(None, "")]
        [(_, pid)] = workers.WorkerPool(1).map_jobs(lambda _: psutil.Process().pid, jobs, inline_seconds=0)
        print(pid, flush=True)
        psutil.Process().kill()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as parent:
        worker_pid = int(parent.stdout.readline())
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + workers.IDLE_TIMEOUT_SECONDS / 2
        while psutil.Process(worker_pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
