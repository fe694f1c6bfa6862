"""Kills and full disks: a short run of tools/fault_injection.py."""

import os
import shutil
import signal
from contextlib import nullcontext

import crash_trial
import fault_injection
import pytest
from synthetic_images import make_test_image

import imgindex


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    return crash_trial.make_scenarios(tmp_path_factory.mktemp("prepared"), sizes=(0, 30))


@pytest.mark.parametrize("use_strace", [True, False], ids=["strace", "wrapped calls"])
def test_a_kill_before_any_write_loses_nothing_acknowledged(scenarios, tmp_path, use_strace):
    if use_strace and not fault_injection.can_trace():
        pytest.skip("system limit: strace may not attach" if shutil.which("strace") else "strace is absent")
    counts = fault_injection.run_kill_trials(
        scenarios, tmp_path, kill_count=24, seed=0, use_strace=use_strace
    )
    assert counts.total() == 24 and {name for name, _ in counts} == {
        "add",
        "remove",
        "compact",
        "rebuild",
        "upgrade",
    }


@pytest.mark.parametrize("use_tmpfs", [True, False], ids=["a small disk if allowed", "a limit on file size"])
def test_a_full_disk_gives_a_clear_error_and_the_work_resumes(scenarios, tmp_path, monkeypatch, use_tmpfs):
    if not use_tmpfs:
        (tmp_path / "disk").mkdir()
        monkeypatch.setattr(fault_injection, "mount_tmpfs", lambda directory, size_bytes: nullcontext(False))
    assert fault_injection.run_full_disk_trials(scenarios, tmp_path, trial_count=6, seed=0).total() == 6


def test_trial_verification_detects_a_lost_commit(scenarios, tmp_path):
    trial = crash_trial.CrashTrial(scenarios[1], tmp_path / "trial")
    trial.acknowledged_count = 1
    with pytest.raises(AssertionError, match="keys differ"):
        trial.verify_index()


def test_a_copy_opened_on_a_full_disk_gives_an_error_and_no_crash(scenarios, tmp_path):
    with fault_injection.mount_tmpfs(tmp_path / "disk", 8 << 20) as is_mounted:
        if not is_mounted:
            pytest.skip("system limit: mounting a file system is not allowed here")
        trial = crash_trial.CrashTrial(scenarios[1], tmp_path / "disk" / "index")
        (trial.directory / "lock.mdb").unlink()
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "disk" / "ballast").write_bytes(bytes(8 << 20))
        assert trial.run_child() == crash_trial.STORAGE_ERROR_STATUS


def test_an_interrupted_add_commits_the_extracted_records(index):
    def generate_items():
        yield from ((f"{seed}", make_test_image(seed)) for seed in range(5))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index.add_images(generate_items())
    assert len(index) == 5 and index.check().ok


def test_an_interrupted_compaction_changes_nothing(index, photo_directory):
    def interrupt(progress):
        if progress.stage == "building the hierarchies":
            raise KeyboardInterrupt

    index.add(photo_directory)
    index.remove([photo_directory / "00.png"])
    before = sorted(os.listdir(index.path)), index.query(photo_directory / "01.png")
    with pytest.raises(KeyboardInterrupt):
        index.compact(progress=interrupt)
    assert (sorted(os.listdir(index.path)), index.query(photo_directory / "01.png")) == before


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_signaled_command_leaves_no_workers_and_can_be_resumed(tmp_path, signal_number):
    photo_directory = fault_injection.write_photos(tmp_path / "photos", 600)
    small_commit_script = (
        "import imgindex.cli, imgindex.ingest.pipeline as a; a.MAX_KEYS_PER_COMMIT = 10; imgindex.cli.main()"
    )
    run = fault_injection.interrupt_add(
        photo_directory,
        tmp_path / "index",
        signal_number,
        delay_seconds=0,
        program=("-c", small_commit_script),
    )
    assert 0 < run.committed_count <= run.kept_count < 600
    with imgindex.open(tmp_path / "index", "a", workers=0, timeout=0) as index:
        assert (index.add(photo_directory).unchanged, len(index)) == (run.kept_count, 600)
