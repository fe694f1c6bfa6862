"""Kill imgindex at each step of its writes, fill its disk, and check that nothing acknowledged is lost.

    python tools/fault_injection.py [--kills 500] [--full-disks 50] [--signals 10] [--seed 0]

Each trial copies a prepared index and runs an operation on it in a forked child. strace kills the child on
entering its n-th system call of one name, which reaches inside LMDB's commit. Without strace, the child wraps
the same calls in `os`, and the commit as a whole. A kill keeps writes in the page cache, so under strace
this tool also checks what a power cut would depend on: that everything is synced before each commit.
"""

import argparse
import itertools
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import sample_group
from crash_trial import STORAGE_ERROR_STATUS, CrashTrial, Scenario, make_scenarios, make_seeded_image

import imgindex
from imgindex.storage import store

# strace skips a name with a question mark on a processor that lacks the call.
SYSTEM_CALLS = (
    "pwrite64,pwritev,writev,fsync,fdatasync,ftruncate,truncate,?rename,?renameat,?renameat2,?unlink,unlinkat"
)
WRAPPED_CALLS = [(os, name) for name in ("pwrite", "fsync", "truncate", "replace", "unlink")] + [
    (store, "_put_manifest"),  # just before a commit
    (store.Connection, "pad_data_file"),  # just after one
]


def can_trace() -> bool:
    """Return whether strace is installed, and may attach to a process that is not its child."""
    if not shutil.which("strace"):
        return False
    with subprocess.Popen(["sleep", "0.3"]) as sleeper:
        command = ["strace", "-o", os.devnull, "-p", str(sleeper.pid)]
        return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


def record_traced_calls(trial: CrashTrial) -> list[str]:
    """Run `trial` under strace, assert that it syncs before each commit, and return its calls' names."""
    log = trial.directory.with_name("calls")
    assert trial.run_child(strace=["-y", "-s0", "-o", str(log), "-e", f"trace={SYSTEM_CALLS},write"]) == 0
    calls, unsynced = [], set()
    for call, arguments in re.findall(r"^(\w+)\((.*)", log.read_text(), re.MULTILINE):
        path = "".join(re.findall(r"^\d+<(.*?)>", arguments))
        # A commit is one short write, through a descriptor that syncs by itself.
        is_commit = path.endswith("data.mdb") and int(arguments.rpartition("= ")[2]) in range(1, 512)
        if is_commit or (call == "write" and path.startswith("pipe:")):
            assert not unsynced, f"{unsynced} not synced before {call}({arguments}"
        elif call.startswith("rename"):
            unsynced.add(str(trial.directory))
        elif call.endswith("sync"):
            unsynced.discard(path)
        elif "write" in call and path.startswith(str(trial.directory)):
            unsynced.add(path)
        calls += [call] * (call != "write")
    return calls


def wrap_write_calls(on_call: Callable[[str], object]) -> None:
    """Patch each of `WRAPPED_CALLS` to call `on_call` with its name first."""
    for owner, name in WRAPPED_CALLS:

        def wrapper(*arguments, name=name, original=getattr(owner, name), **options):  # noqa: B008
            on_call(name)
            return original(*arguments, **options)

        setattr(owner, name, wrapper)


def record_wrapped_calls(trial: CrashTrial) -> list[str]:
    """Run `trial`, and return the names of the `WRAPPED_CALLS` that it makes, in order."""
    log = trial.directory.with_name("calls")
    with open(log, "w", buffering=1) as file:
        assert trial.run_child(lambda: wrap_write_calls(lambda call: print(call, file=file))) == 0
    return log.read_text().split()


def kill_before_call(trial: CrashTrial, call: str, call_number: int, is_traced: bool) -> int:
    """Run `trial`, kill it before invocation `call_number` of `call`, and return its exit status.

    Uses strace if `is_traced`, and otherwise wrapped Python calls.
    """
    if is_traced:
        injection = f"inject={call}:error=EIO:signal=KILL:when={call_number}"
        return trial.run_child(strace=["-o", os.devnull, "-e", f"trace={call}", "-e", injection])
    count = itertools.count(1)
    return trial.run_child(
        lambda: wrap_write_calls(
            lambda name: name == call and next(count) == call_number and signal.raise_signal(signal.SIGKILL)
        )
    )


def run_kill_trials(
    scenarios: list[Scenario], workspace: Path, kill_count: int, seed: int, use_strace: bool
) -> Counter[tuple[str, str]]:
    """Kill and verify up to `kill_count` runs of `scenarios` in `workspace`, by strace if `use_strace`.

    Kill points are shuffled by `seed`, and taken from each (scenario, call) in turn so that rare calls are
    covered. Returns the trial count by (scenario name, call).
    """
    groups = []
    for scenario in scenarios:
        # The first run may write to the kernel cache, which the later runs would not repeat.
        assert CrashTrial(scenario, workspace / "trial").run_child() == 0
        calls = (record_traced_calls if use_strace else record_wrapped_calls)(
            CrashTrial(scenario, workspace / "trial")
        )
        groups += [[(scenario, call, n + 1) for n in range(count)] for call, count in Counter(calls).items()]
    rng = random.Random(seed)
    for items in (groups, *groups):
        rng.shuffle(items)
    points = [point for round_points in itertools.zip_longest(*groups) for point in round_points if point]
    counts: Counter[tuple[str, str]] = Counter()
    for scenario, call, number in points[:kill_count]:
        with _annotate_errors(
            f"{scenario.name} of {scenario.directory.name}, killed before {call} number {number}"
        ):
            trial = CrashTrial(scenario, workspace / "trial")
            assert kill_before_call(trial, call, number, use_strace) == -signal.SIGKILL
            trial.verify_index()
        counts[scenario.name, call] += 1
    return counts


@contextmanager
def mount_tmpfs(directory: Path, size_bytes: int) -> Iterator[bool]:
    """Mount a tmpfs of `size_bytes` at `directory`. Yields whether mounting was permitted."""
    directory.mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", str(directory)]
    is_mounted = bool(shutil.which("mount")) and subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", directory], check=True)


def run_full_disk_trials(
    scenarios: list[Scenario], workspace: Path, trial_count: int, seed: int
) -> Counter[tuple[str, str]]:
    """Run `scenarios` in `workspace` until `trial_count` runs have exhausted the disk, and verify each.

    `seed` determines the free space. If mounting is not permitted, a file size limit is used instead. Returns
    the trial count by (scenario name, method).
    """
    rng = random.Random(seed)
    counts: Counter[tuple[str, str]] = Counter()
    disk, size = workspace / "disk", 64 << 20
    with mount_tmpfs(disk, size) as is_mounted:
        while counts.total() < trial_count:
            scenario, free_bytes = rng.choice(scenarios), int(2 ** rng.uniform(11, 24))
            with _annotate_errors(
                f"{scenario.name} of {scenario.directory.name}, with {free_bytes:,} bytes free"
            ):
                trial = CrashTrial(scenario, disk / "trial")
                if is_mounted:
                    with open(disk / "ballast", "wb") as filler_file:
                        os.posix_fallocate(filler_file.fileno(), 0, shutil.disk_usage(disk).free - free_bytes)
                    status = trial.run_child()
                    if scenario.contents:
                        with sample_group.register_group():
                            assert imgindex.open(trial.directory).check().ok, "unreadable on a full disk"
                    (disk / "ballast").unlink()
                else:
                    status = trial.run_child(
                        lambda free_bytes=free_bytes: resource.setrlimit(
                            resource.RLIMIT_FSIZE, (free_bytes, free_bytes)
                        )
                    )
                assert status in (0, STORAGE_ERROR_STATUS), status
                trial.verify_index()
            counts[scenario.name, "full tmpfs" if is_mounted else "RLIMIT_FSIZE"] += (
                status == STORAGE_ERROR_STATUS
            )
    return counts


@dataclass(frozen=True)
class Interruption:
    seconds: float  # from the signal to the exit
    committed_count: int  # before the signal
    kept_count: int


def write_photos(directory: Path, count: int) -> Path:
    """Create and return `directory`, with `count` distinct JPEG files in it."""
    directory.mkdir()
    for seed in range(count):
        make_seeded_image(seed, 64).save(directory / f"{seed:06}.jpg")
    return directory


def interrupt_add(
    photo_directory: Path,
    directory: Path,
    signal_number: int,
    delay_seconds: float,
    commit_first: bool = True,
    program: tuple[str, str] = ("-m", "imgindex"),
) -> Interruption:
    """Run `imgindex add` of `photo_directory` to `directory`, send `signal_number`, and verify the index.

    The signal comes `delay_seconds` after the first commit or, without `commit_first`, the first worker.
    SIGINT goes to the process group, as Ctrl-C does. `program` gives Python's arguments for the command.
    """
    shutil.rmtree(directory, ignore_errors=True)
    command = [sys.executable, *program, "add", "--workers", "2", "-i", directory, photo_directory]
    process = psutil.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    )
    while process.poll() is None and not (_read_keys(directory) if commit_first else process.children()):
        time.sleep(0.01)
    time.sleep(delay_seconds)
    assert process.poll() is None, "the add ended before its signal: it needs more photos"
    committed, descendants, signal_time = (
        _read_keys(directory),
        process.children(recursive=True),
        time.monotonic(),
    )
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    status, seconds = process.wait(), time.monotonic() - signal_time
    assert status == (130 if signal_number == signal.SIGINT else -signal_number), status
    stderr = process.stderr.read().decode()
    assert signal_number != signal.SIGINT or "Traceback" not in stderr, stderr
    assert descendants and not _wait_for_exit(descendants), "workers outlived the add"
    with imgindex.open(directory) as index:
        assert committed <= set(index.keys()), "committed keys were lost"
        assert (report := index.check()).ok, report.problems
        return Interruption(seconds, len(committed), len(index))


def resume_add(photo_directory: Path, directory: Path, kept_count: int) -> None:
    """Add `photo_directory` to the index in `directory`, and assert that `kept_count` files are unchanged."""
    with imgindex.open(directory, "a", workers=2, timeout=0) as index:
        report = index.add(photo_directory)
        assert (report.unchanged, len(index)) == (
            kept_count,
            len(os.listdir(photo_directory)),
        ) and index.check().ok


def _read_keys(directory: Path) -> set[str]:
    """Return the keys of the index in `directory`, or an empty set if it does not exist yet."""
    with suppress(imgindex.NotFoundError), imgindex.open(directory) as index:
        return set(index.keys())
    return set()


def _wait_for_exit(processes: list[psutil.Process], timeout: float = 30) -> list[psutil.Process]:
    """Wait up to `timeout` seconds for `processes` to exit, and return those still running."""

    def is_alive(process: psutil.Process) -> bool:
        """Return whether `process` is running and is not a zombie."""
        with suppress(psutil.NoSuchProcess):
            return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return False

    deadline = time.monotonic() + timeout
    while (processes := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes


def run_signal_trials(workspace: Path, trial_count: int, photo_count: int, seed: int) -> None:
    """Interrupt `trial_count` adds of `photo_count` files in `workspace` per signal, and print the results.

    `seed` determines the delays.
    """
    rng, directory = random.Random(seed), workspace / "signaled"
    photo_directory = write_photos(workspace / "photos", photo_count)
    for signal_number in (signal.SIGKILL, signal.SIGINT):
        # Every second signal arrives while the workers are starting.
        runs = [
            interrupt_add(
                photo_directory,
                directory,
                signal_number,
                rng.uniform(0, 3 if commit_first else 1),
                commit_first=commit_first,
            )
            for commit_first in (run_index % 2 == 0 for run_index in reversed(range(trial_count)))
        ]
        resume_add(photo_directory, directory, runs[-1].kept_count)
        slowest = max(run.seconds for run in runs)
        print(
            f"{signal_number.name} to 'imgindex add': {trial_count} times, slowest exit {slowest:.2f} s, "
            f"{sum(run.kept_count - run.committed_count for run in runs):,} images committed "
            "after the signal, none lost"
        )


@contextmanager
def _annotate_errors(description: str) -> Iterator[None]:
    """Add `description` as a note to any exception from the block."""
    try:
        yield
    except Exception as error:
        error.add_note(f"Trial: {description}")
        raise


def _print_counts(title: str, counts: Counter[tuple[str, str]]) -> None:
    """Print `title`, and the totals of `counts` by scenario and by call."""
    print(f"{title}: {counts.total()}, nothing lost")
    for part in (0, 1):
        totals = Counter(names[part] for names in counts.elements())
        print("  " + ", ".join(f"{name} {count}" for name, count in sorted(totals.items())), flush=True)


def main() -> None:
    """Run the trials that the command line selects, and print their results."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--full-disks", type=int, default=50)
    parser.add_argument("--signals", type=int, default=10, help="of each kind, to a real 'imgindex add'")
    parser.add_argument("--photos", type=int, default=20_000, help="enough to keep that add busy for 8 s")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        workspace = Path(name).resolve()
        scenarios, is_traced = make_scenarios(workspace, (0, 30, 1020, 1530)), can_trace()
        if options.kills:
            title = "Kills, by strace" if is_traced else "Kills, by wrapped calls"
            _print_counts(
                title, run_kill_trials(scenarios, workspace, options.kills, options.seed, is_traced)
            )
        if options.full_disks:
            _print_counts(
                "Full disks", run_full_disk_trials(scenarios, workspace, options.full_disks, options.seed)
            )
        if options.signals:
            run_signal_trials(workspace, options.signals, options.photos, options.seed)


if __name__ == "__main__":
    main()
