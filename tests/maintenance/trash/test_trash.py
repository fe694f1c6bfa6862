"""`trash_duplicates` on real files: what it moves, what it refuses to move, and what a kill leaves."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from synthetic_images import encode_image, make_test_image
from volumes import run_or_skip

import imgindex
from imgindex.core.metadata import MAX_METADATA_BYTES

IMAGE_BYTES = encode_image(make_test_image(0))


@pytest.fixture(autouse=True)
def system_trash(tmp_path, monkeypatch):
    """The directory of the system's trash, under a temporary home."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home" / "data"))
    for name in [name for name in sys.modules if name.startswith("send2trash")]:
        monkeypatch.delitem(sys.modules, name)  # it reads the environment on import
    return tmp_path / "home" / "data" / "Trash"


@pytest.fixture(params=["same device", "other device"])
def target_directory(request, tmp_path):
    if request.param == "same device":
        yield tmp_path / "target"
        return
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("system limit: /dev/shm is not a second writable file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory, "target")


@pytest.fixture
def original(index, tmp_path):
    return add_file(index, tmp_path / "a" / "photo.png")


@pytest.fixture
def duplicate(index, tmp_path, original):
    return add_file(index, tmp_path / "b" / "photo.png")


def write_file(path, content=IMAGE_BYTES):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def add_file(index, path, metadata=None):
    index.add(write_file(path), metadata=metadata)
    return path


def get_destination(target_directory, path):
    return target_directory / path.relative_to("/")


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def trash_path(index, path, **options):
    """Run `trash_duplicates` so that only files beside `path` may be redundant."""
    return index.trash_duplicates(identical=True, redundant_under=path.parent, **options)


def run_with_mounts(script, directory):
    """Run the shell `script` in `directory`, in a mount namespace of its own."""
    run_or_skip("unshare", "-rm", "true")
    environment = os.environ | {"IMGINDEX_INDEX": "index", "PYTHONPATH": str(Path(__file__).parents[3])}
    script = f'imgindex() {{ "{sys.executable}" -m imgindex "$@"; }}\n{script}'
    command = ["unshare", "-rm", "sh", "-ec", script]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if result.stderr.startswith("mount:"):
        pytest.skip(f"system limit: {result.stderr}")
    return result


@pytest.mark.skipif(sys.platform != "linux", reason="system limit: only Linux has the XDG trash")
def test_a_file_goes_to_the_system_trash_and_its_metadata_to_the_primary(
    index, original, duplicate, system_trash
):
    index.update_metadata(original, {"album": "kept"})
    index.update_metadata(duplicate, {"album": "other", "rating": 5})
    (moved,) = trash_path(index, duplicate).moved
    assert (moved.key, moved.primary, moved.bytes) == (str(duplicate), str(original), len(IMAGE_BYTES))
    assert (system_trash / "files" / "photo.png").read_bytes() == original.read_bytes() == IMAGE_BYTES
    assert f"Path={duplicate}\n" in (system_trash / "info" / "photo.png.trashinfo").read_text()
    assert [(entry.key, entry.metadata) for entry in index.list()] == [
        (
            str(original),
            {"album": "kept", "rating": 5, "trashed_duplicates": {str(duplicate): {"album": "other"}}},
        )
    ]
    assert not duplicate.exists() and index.check().ok


def test_a_move_to_a_directory_keeps_the_path_and_time_and_overwrites_nothing(
    index, duplicate, target_directory
):
    os.utime(duplicate, (1e9, 1e9))
    occupant = write_file(get_destination(target_directory, duplicate), b"another file")
    (moved,) = trash_path(index, duplicate, to=target_directory).moved
    destination = occupant.with_name("photo.1.png")
    assert (moved.destination, list_files(target_directory)) == (str(destination), [destination, occupant])
    assert (destination.read_bytes(), destination.stat().st_mtime) == (IMAGE_BYTES, 1e9)
    assert occupant.read_bytes() == b"another file" and not duplicate.exists()


def test_new_directories_are_private(index, duplicate, target_directory):
    trash_path(index, duplicate, to=target_directory)
    assert get_destination(target_directory, duplicate).parent.stat().st_mode & 0o077 == 0


def test_a_dry_run_a_rejected_plan_and_an_empty_key_list_change_nothing(index, duplicate, tmp_path):
    with imgindex.open(index.path) as read_only:
        planned_files = trash_path(read_only, duplicate, to=tmp_path / "target", dry_run=True).moved
        with pytest.raises(imgindex.ReadOnlyError):
            trash_path(read_only, duplicate)
    assert [file.key for file in planned_files] == [str(duplicate)]
    plans = []
    assert trash_path(index, duplicate, to=tmp_path / "target", confirm=plans.append).moved == []
    assert plans == [planned_files]
    assert trash_path(index, duplicate, keys=[]).moved == []
    assert duplicate.exists() and len(index) == 2 and not (tmp_path / "target").exists()


@pytest.mark.parametrize(
    "change", ["edit", "edit primary", "delete primary", "link primary", "remove primary's key", "mark"]
)
def test_a_change_after_the_plan_stops_the_move(index, original, duplicate, change):
    def apply_change(planned_files):
        if change.startswith("edit"):
            write_file(duplicate if change == "edit" else original, encode_image(make_test_image(1)))
        elif change == "mark":
            index.mark_distinct([original, duplicate])
        elif change == "remove primary's key":
            index.remove([original])
        else:
            original.unlink()
            if change == "link primary":
                original.symlink_to(duplicate)
        return True

    report = trash_path(index, duplicate, confirm=apply_change)
    assert [skipped.path for skipped in report.skipped + report.failed] == [str(duplicate)]
    assert report.moved == [] and duplicate.exists() and duplicate in index


@pytest.mark.parametrize("link_kind", ["symbolic", "hard", "directory"])
def test_a_file_that_another_key_links_to_stays(index, duplicate, tmp_path, link_kind):
    link = tmp_path / "c" / "photo.png"
    if link_kind == "directory":
        link.parent.symlink_to(duplicate.parent)
    else:
        link.parent.mkdir()
        (link.symlink_to if link_kind == "symbolic" else link.hardlink_to)(duplicate)
    index.add(link)
    assert trash_path(index, duplicate).moved == []
    assert link.read_bytes() == duplicate.read_bytes() == IMAGE_BYTES


@pytest.mark.parametrize("directory", [".Trash-1000/files", "data/Trash/files", "#recycle", "target"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_copy_in_a_trash_directory_is_never_the_one_kept(index, original, tmp_path, directory, is_linked):
    trashed_copy = write_file(tmp_path / directory / "photo.png")
    if is_linked:
        (tmp_path / "link").symlink_to(trashed_copy.parent)
    index.add(tmp_path / "link" / "photo.png" if is_linked else trashed_copy)
    assert len(index) == 2
    assert trash_path(index, original, to=tmp_path / "target").moved == []
    assert original.exists()


def test_moved_files_that_are_added_again_do_not_replace_the_original(index, original, duplicate, tmp_path):
    (moved,) = trash_path(index, duplicate, to=tmp_path / "target").moved
    index.add(moved.destination)
    assert trash_path(index, original, to=tmp_path / "second target").moved == []
    assert original.exists()


@pytest.mark.parametrize(
    "mount_command",
    [
        "mount --bind a view",
        "mkdir lower work; mount -t overlay -o lowerdir=lower,upperdir=a,workdir=work overlay view",
    ],
    ids=["bind", "overlay"],
)
def test_one_file_under_two_mounts_is_not_its_own_duplicate(original, tmp_path, mount_command):
    script = f"""mkdir view; {mount_command}
        imgindex add view --workers 0
        imgindex trash-duplicates --identical --yes --to target --redundant-under view"""
    result = run_with_mounts(script, tmp_path)
    assert (result.returncode, "0 files (0 bytes) moved" in result.stderr) == (0, True)
    assert original.read_bytes() == IMAGE_BYTES


def test_a_system_trash_on_another_mount_is_refused_and_a_directory_works(duplicate, tmp_path):
    script = """mount --bind b b
        imgindex trash-duplicates --identical --yes --redundant-under b || test -f b/photo.png
        imgindex trash-duplicates --identical --yes --redundant-under b --to target"""
    result = run_with_mounts(script, tmp_path)
    assert (result.returncode, "use --to DIR" in result.stderr) == (0, True)
    assert list_files(tmp_path / "home") == []
    assert get_destination(tmp_path / "target", duplicate).read_bytes() == IMAGE_BYTES


def test_metadata_that_does_not_fit_in_the_primary_stops_the_move(index, original, duplicate):
    for path in (original, duplicate):
        index.update_metadata(path, {str(path): "x" * (MAX_METADATA_BYTES // 2)})
    (skipped,) = trash_path(index, duplicate).skipped
    assert "cannot merge its metadata" in skipped.reason
    assert duplicate.exists() and len(index) == 2


def test_an_invalid_target_is_refused(index, duplicate):
    for target in (duplicate, index.path / "trash", ""):
        with pytest.raises(imgindex.UsageError):
            trash_path(index, duplicate, to=target)


@pytest.mark.parametrize("other_index_name", ["index", "other index"])
def test_concurrent_runs_with_opposite_options_leave_one_copy(index, tmp_path, other_index_name):
    for seed, name in itertools.product(range(8), "ab"):
        write_file(tmp_path / name / f"{seed}.png", encode_image(make_test_image(seed)))
    barrier = threading.Barrier(2, timeout=60)

    def trash_directory(opened, name):
        return opened.trash_duplicates(
            identical=True,
            redundant_under=tmp_path / name,
            to=tmp_path / "target",
            confirm=lambda planned_files: barrier.wait() >= 0,
        )

    with imgindex.open(tmp_path / other_index_name, "a", workers=0) as other, ThreadPoolExecutor(2) as pool:
        for opened in (index, other):
            opened.add([tmp_path / "a", tmp_path / "b"])
        list(pool.map(trash_directory, (index, other), "ab"))
    assert sorted(path.name for path in tmp_path.glob("[ab]/*")) == [f"{seed}.png" for seed in range(8)]


def run_until_killed(operation, call_count):
    """Fork, and kill the child before its `call_count`th file system call. Returns whether it got there."""
    if (pid := os.fork()) == 0:
        exit_status = 1
        try:
            counter = itertools.count(1)

            def wrap_call(function):
                def call_or_kill(*arguments, **options):
                    if next(counter) == call_count:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return function(*arguments, **options)

                return call_or_kill

            for name in ("fsync", "rename", "unlink", "utime"):
                setattr(os, name, wrap_call(getattr(os, name)))
            operation()
            exit_status = 0
        finally:
            os._exit(exit_status)
    exit_status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_status in (0, -signal.SIGKILL)
    return exit_status != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rerun_after_a_kill_at_any_call_finishes_the_job(index, original, tmp_path, target_directory):
    pruned_count = 0
    for call_count in itertools.count(1):
        duplicate = add_file(index, tmp_path / "b" / "photo.png", {"trial": call_count})
        index.update_metadata(original, {}, replace=True)
        destination = get_destination(target_directory, duplicate)
        shutil.rmtree(target_directory, ignore_errors=True)
        was_killed = run_until_killed(lambda: trash_path(index, duplicate, to=target_directory), call_count)  # noqa: B023
        assert IMAGE_BYTES in [path.read_bytes() for path in (duplicate, destination) if path.exists()]
        report = trash_path(index, duplicate, to=target_directory)
        pruned_count += len(report.pruned)
        assert report.skipped == report.failed == []
        assert [(entry.key, entry.metadata) for entry in index.list()] == [
            (str(original), {"trial": call_count})
        ]
        assert (list_files(target_directory), duplicate.exists()) == ([destination], False)
        assert destination.read_bytes() == original.read_bytes() == IMAGE_BYTES
        if not was_killed:
            break
    assert pruned_count > 0 and index.check().ok


def test_a_missing_file_that_no_run_moved_keeps_its_key(index, duplicate):
    duplicate.unlink()
    assert trash_path(index, duplicate) == imgindex.TrashReport()
    assert duplicate in index
