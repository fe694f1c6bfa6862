"""Write scenarios, run in a child process that may crash, and the verification of the index afterwards."""

import os
import shutil
import signal
import subprocess
import tarfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sample_group
from PIL import Image

import imgindex
from imgindex.features.column_groups import State
from imgindex.ingest import backfill, pipeline

KEYS_PER_COMMIT = 4  # keys per commit, so that a short add makes several
STORAGE_ERROR_STATUS = 3  # a child's exit status

FORMAT_1_FIXTURE = Path(__file__).parents[1] / "tests" / "fixtures" / "format-1.tar.xz"

SeedByKey = dict[str, int]  # the seed of each key's image


def make_seeded_image(seed: int, side: int = 24) -> Image.Image:
    """Return a smooth random RGB image of `side` by `side` pixels, determined by `seed`."""
    colors = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(colors).resize((side, side), Image.Resampling.BICUBIC)


def add_seeded_images(index: imgindex.Index, contents: SeedByKey) -> None:
    """Add to `index` an image for each (key, seed) of `contents`, with its seed as metadata."""
    index.add_images((key, make_seeded_image(seed), {"seed": seed}) for key, seed in contents.items())


@dataclass(frozen=True)
class Step:
    """One library call. An add may commit part of its work; the others are atomic."""

    name: str
    changes: dict[str, int | None]

    def run(self, index: imgindex.Index) -> None:
        """Make this step's call on `index`."""
        if self.name == "add":
            add_seeded_images(index, {key: seed for key, seed in self.changes.items() if seed is not None})
        elif self.name == "remove":
            index.remove(self.changes)
        else:
            getattr(index, self.name)()

    def assert_durable(self, index: imgindex.Index) -> None:
        """Assert that `index` has this step's effects, other than those in `get_allowed_states`."""

    def get_allowed_states(self, before: SeedByKey) -> list[SeedByKey]:
        """Return the contents that the index may have during this step, if it had `before`.

        The last item is its contents once the call has returned.
        """
        changes = list(self.changes.items())
        counts = [*range(0, len(changes), KEYS_PER_COMMIT)] if self.name == "add" else [0]
        merged = (before | dict(changes[:count]) for count in [*counts, len(changes)])
        return [{key: seed for key, seed in state.items() if seed is not None} for state in merged]


@dataclass(frozen=True)
class UpgradeStep(Step):
    """One idempotent call on the format 1 fixture, which changes none of the seeded images."""

    photo_directory: Path

    def run(self, index: imgindex.Index) -> None:
        """Make this step's call on `index`."""
        if self.name == "relocate" and index.keys(under="/photos"):
            index.relocate("/photos", self.photo_directory)
        elif self.name == "create group":
            sample_group.create_group(index)
        elif self.name == "backfill":
            index.backfill()
        elif self.name == "supply":
            sample_group.supply_values(index, {"small": 7, str(self.photo_directory / "0.jpg"): 8})

    def assert_durable(self, index: imgindex.Index) -> None:
        """Assert that `index` has the effects of this step."""
        file_keys = index.keys(under=self.photo_directory)
        assert len(file_keys) == 3 and index.info().format_version == 2
        value_by_key = sample_group.read_values(index)
        if self.name == "backfill":
            assert {value_by_key[key][0] for key in file_keys} == {State.PRESENT}
            assert {index.get(key).file_metadata["format"] for key in file_keys} == {"jpeg"}
        elif self.name == "supply":
            assert [value_by_key[key][1] for key in ("small", file_keys[0])] == [[7, 7], [8, 8]]


@dataclass(frozen=True)
class Scenario:
    name: str
    directory: Path  # of the prepared index; absent if the first step is to create it
    contents: SeedByKey
    steps: list[Step]
    unseeded_count: int = 0  # entries that are not in `contents`, and that no step removes


def make_upgrade_scenario(workspace: Path) -> Scenario:
    """Unpack the format 1 fixture in `workspace`, and return the scenario that migrates and backfills it."""
    with tarfile.open(FORMAT_1_FIXTURE) as archive:
        archive.extractall(workspace / "format-1", filter="data")
    directory, photo_directory = workspace / "format-1" / "index", workspace / "format-1" / "photos"
    steps = [
        UpgradeStep(name, {}, photo_directory) for name in ("relocate", "create group", "backfill", "supply")
    ]
    with imgindex.open(directory) as index:
        return Scenario("upgrade", directory, {}, [*steps, Step("compact", {})], len(index))


@sample_group.register_group()
def make_scenarios(workspace: Path, sizes: tuple[int, ...]) -> list[Scenario]:
    """Prepare in `workspace` an index with each of `sizes` images, and return the scenarios for them.

    At 1,020 images the add creates a segment, and at 1,530 it splits the dendrogram's root. Each prepared
    index has a column group. The last scenario upgrades a format 1 index.
    """
    scenarios = []
    for size in sizes:
        directory, contents = workspace / f"prepared-{size}", {f"old {seed}": seed for seed in range(size)}
        new: dict[str, int | None] = {f"new {seed}": seed for seed in range(size, size + 14)}
        adds = [Step("add", dict(list(new.items())[:12])), Step("add", new | {"old 1": 9001, "twin": 2})]
        scenarios.append(Scenario("add", directory, contents, adds))
        if size:
            with imgindex.open(directory, "a", workers=0, leaf_size=8) as index:
                sample_group.create_group(index)
                add_seeded_images(index, contents)
            removals = [Step("remove", dict.fromkeys(list(contents)[start::7])) for start in range(3)]
            scenarios += [
                Scenario("remove", directory, contents, removals),
                Scenario("compact", directory, contents, [removals[0], Step("compact", {}), adds[0]]),
                Scenario(
                    "rebuild", directory, contents, [Step("rebuild", {}), removals[1], Step("rebuild", {})]
                ),
            ]
    return [*scenarios, make_upgrade_scenario(workspace)]


class CrashTrial:
    """One scenario, run in a child that reports each call that returns."""

    def __init__(self, scenario: Scenario, directory: Path) -> None:
        """Copy the prepared index of `scenario` to `directory`, replacing what is there."""
        self.scenario, self.directory, self.acknowledged_count = scenario, directory, 0
        shutil.rmtree(directory, ignore_errors=True)
        if scenario.directory.exists() and os.name == "nt":
            shutil.copytree(scenario.directory, directory)
        elif scenario.directory.exists():  # cp keeps files sparse
            subprocess.run(["cp", "-R", scenario.directory, directory], check=True)

    @sample_group.register_group()
    def run_child(self, setup: Callable[[], object] = tuple, strace: list[str] | None = None) -> int:
        """Run the scenario in a forked child that calls `setup` first, and return its exit status.

        `strace` gives the arguments with which to trace the child, or None to run it untraced.
        """
        ack_reader, ack_writer = os.pipe()
        if not (child := os.fork()):
            self._run_scenario(setup, bool(strace), ack_writer)
        os.close(ack_writer)
        tracer = strace and subprocess.Popen(["strace", "-qq", "-p", str(child), *strace])
        with open(ack_reader, "rb") as pipe:
            self.acknowledged_count = len(pipe.read())
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if tracer:
            tracer.wait()
        return status

    def _run_scenario(self, setup: Callable[[], object], is_traced: bool, ack_writer: int) -> None:
        """In the child, call `setup`, run the steps, and exit. If `is_traced`, wait for strace first.

        Writes one byte to the descriptor `ack_writer` after each step.
        """
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            while is_traced and "TracerPid:\t0\n" in Path("/proc/self/status").read_text():
                time.sleep(0.001)
            time.sleep(0.01 * is_traced)  # attaching and beginning to trace are two steps
            pipeline.MAX_KEYS_PER_COMMIT = KEYS_PER_COMMIT
            backfill.MAX_KEYS_PER_COMMIT = 2
            setup()
            with imgindex.open(self.directory, "a", workers=0) as index:
                for step in self.scenario.steps:
                    step.run(index)
                    os.write(ack_writer, b".")
            status = 0
        except imgindex.StorageError as error:
            status = STORAGE_ERROR_STATUS if "full" in str(error) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    @sample_group.register_group()
    def verify_index(self) -> None:
        """Assert that the index is in an allowed state, passes `check`, and can run the remaining steps."""
        steps, contents = self.scenario.steps, self.scenario.contents
        for step in steps[: self.acknowledged_count]:
            contents = step.get_allowed_states(contents)[-1]
        remaining = steps[self.acknowledged_count :]
        with (
            suppress(*(() if self.scenario.directory.exists() or contents else (imgindex.NotFoundError,))),
            imgindex.open(self.directory) as index,
        ):
            allowed_states = remaining[0].get_allowed_states(contents) if remaining else [contents]
            _assert_valid_state(index, allowed_states, self.scenario)
            for step in steps[: self.acknowledged_count]:
                step.assert_durable(index)
        with imgindex.open(self.directory, "a", workers=0, timeout=0) as index:
            for step in remaining:
                step.run(index)
                contents = step.get_allowed_states(contents)[-1]
            index.remove([])  # any write deletes the orphan files of a crash
            _assert_valid_state(index, [contents], self.scenario)
            for step in steps:
                step.assert_durable(index)
        temporary_files = [name for name in os.listdir(self.directory) if name.endswith(".tmp")]
        assert not temporary_files and len({path.name[:12] for path in self.directory.glob("segment-*")}) == 1


def _assert_valid_state(index: imgindex.Index, allowed_states: list[SeedByKey], scenario: Scenario) -> None:
    """Assert that `index`, from `scenario`, is in one of `allowed_states`, intact and searchable."""
    seed_by_key = {entry.key: entry.metadata["seed"] for entry in index.list() if "seed" in entry.metadata}
    assert seed_by_key in allowed_states, (
        f"keys differ: {sorted(seed_by_key.items() ^ allowed_states[-1].items())}"
    )
    assert len(index) == len(seed_by_key) + scenario.unseeded_count
    if scenario.contents:  # an image's record in the column group is in the same commit as the image
        assert all(values == [24, 24] for _, values in sample_group.read_values(index).values())
    assert (report := index.check()).ok, report.problems
    for key in [key for key in seed_by_key if not key.startswith("old")] + list(seed_by_key)[::200]:
        matches = index.query(make_seeded_image(seed_by_key[key]), k=2, by="layout")
        assert (key, "identical") in [(match.key, match.relation) for match in matches], key
