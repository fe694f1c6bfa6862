"""A short kill sweep that needs neither fork nor strace, so that it runs on every system.

This process keeps the index open, so LMDB does not reset the locks that a killed writer held.
"""

import itertools
import os
import pickle
import subprocess
import sys

import crash_trial
import psutil
import pytest
import sample_group

import imgindex
from imgindex.core import system
from imgindex.ingest import pipeline
from imgindex.storage import store

OWNER_BY_CALL = {
    "write_at": system,
    "delete_mapped_file": system,
    "replace": os,
    "_put_manifest": store,  # just before a commit
    "pad_data_file": store.Connection,  # just after one
}


@sample_group.register_group()
def run_until_killed(trial, call, call_number):
    """In a child, run `trial`, print a dot after each step, and die at invocation `call_number` of `call`."""

    def kill_or_call(*arguments, original=getattr(OWNER_BY_CALL[call], call)):  # noqa: B008
        if next(call_numbers) == call_number:
            print("killed", flush=True)
            psutil.Process().kill()
        return original(*arguments)

    call_numbers = itertools.count(1)
    pipeline.MAX_KEYS_PER_COMMIT = crash_trial.KEYS_PER_COMMIT
    setattr(OWNER_BY_CALL[call], call, kill_or_call)
    with imgindex.open(trial.directory, "a", workers=0) as index:
        for step in trial.scenario.steps:
            step.run(index)
            print(".", flush=True)


@pytest.fixture(scope="module")
def scenario_by_name(tmp_path_factory):
    scenarios = crash_trial.make_scenarios(tmp_path_factory.mktemp("prepared"), sizes=(30,))
    return {scenario.name: scenario for scenario in scenarios}


@pytest.mark.parametrize(
    ("name", "call", "call_number"),
    [
        ("add", "write_at", 3),
        ("remove", "pad_data_file", 2),
        ("compact", "replace", 1),
        ("compact", "delete_mapped_file", 1),
        ("upgrade", "_put_manifest", 1),
    ],
)
def test_a_killed_writer_loses_nothing_and_blocks_no_one(scenario_by_name, tmp_path, name, call, call_number):
    trial = crash_trial.CrashTrial(scenario_by_name[name], tmp_path / "trial")
    with imgindex.open(trial.directory):
        child = subprocess.run(
            [sys.executable, __file__],
            input=pickle.dumps((trial, call, call_number)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            timeout=300,
        )
        assert child.returncode and child.stdout.split()[-1:] == [b"killed"], child.stderr.decode()
        trial.acknowledged_count = child.stdout.count(b".")
        trial.verify_index()


if __name__ == "__main__":
    run_until_killed(*pickle.load(sys.stdin.buffer))
