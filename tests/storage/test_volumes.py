"""Keys survive unmounted, cloned and renumbered drives, and deleted files can still be pruned."""

import os
import shutil

import pytest
from synthetic_images import make_test_image
from volumes import make_ext4_image, mount_volume

import imgindex
from imgindex.indexes.editor import edit_index
from imgindex.storage import keyspace
from imgindex.storage.filters import EMPTY_FILTER


@pytest.fixture
def source_directory(tmp_path):
    """Two images at the top level, and two in `2019/may`."""
    directory = tmp_path / "source"
    (directory / "2019" / "may").mkdir(parents=True)
    for seed, name in enumerate(["0.png", "1.png", "2019/may/2.png", "2019/may/3.png"]):
        make_test_image(seed).save(directory / name)
    return directory


@pytest.fixture
def make_drive(tmp_path, source_directory):
    return lambda name: make_ext4_image(tmp_path / f"{name}.img", source_directory=source_directory)


@pytest.fixture(params=["ext4", "bind mount"])
def mount_source(request, make_drive, source_directory):
    return make_drive("drive") if request.param == "ext4" else source_directory


def drop_location_records(index):
    """Make `index` look as if release 0.1 had written it."""
    with edit_index(index._store) as editor:
        editor.transaction.delete_prefix(keyspace.LOCATIONS)


def renumber_devices(index):
    """Make `index` look as if it had been written before a reboot that changed every device number."""
    with edit_index(index._store) as editor:
        for entry in list(EMPTY_FILTER.select_entries(editor.transaction)):
            editor.delete_entry(entry)
            editor.insert_entry(
                entry._replace(file_stat=entry.file_stat._replace(device=entry.file_stat.device + 1))
            )


def delete_images(directory):
    paths = sorted(directory.rglob("*.png"))
    for path in paths:
        path.unlink()
    return list(map(str, paths))


def assert_prune_is_refused(index):
    with pytest.raises(imgindex.RefusedError, match="unmounted"):
        index.prune()


@pytest.mark.parametrize("has_locations", [True, False])
@pytest.mark.parametrize("remove_mount_point", [False, True])
@pytest.mark.parametrize("is_clone", [False, True])
def test_a_second_drive_does_not_take_the_keys_of_the_first(
    index, tmp_path, make_drive, is_clone, remove_mount_point, has_locations
):
    first = make_drive("first")
    second = shutil.copy(first, tmp_path / "clone.img") if is_clone else make_drive("second")
    with mount_volume(first, tmp_path / "media" / "A", remove_mount_point=remove_mount_point) as root:
        index.add(root)
    if not has_locations:
        drop_location_records(index)
    with mount_volume(second, tmp_path / "media" / "B"):
        report = index.add(tmp_path / "media")
        assert (report.added, report.moved, len(index)) == (4, 0, 8)
        assert_prune_is_refused(index)


def test_drives_that_share_a_mount_point_keep_their_own_keys(index, tmp_path, make_drive):
    first, second = make_drive("first"), make_drive("second")
    with mount_volume(first, tmp_path / "usb") as root:
        index.add(root)
    with mount_volume(second, root):
        for path in list(root.rglob("*.png")):
            path.rename(path.with_stem(f"second-{path.stem}"))
        assert_prune_is_refused(index)
        assert (index.add(root).added, len(index)) == (4, 8)
        assert_prune_is_refused(index)
        (root / "second-0.png").rename(root / "renamed.png")
        assert (index.add(root).moved, len(index)) == (1, 8)
        assert root / "0.png" in index
    with mount_volume(first, root):
        assert index.add(root).unchanged == 4
        assert_prune_is_refused(index)
        (root / "1.png").unlink()
        assert index.prune(under=root / "1.png") == [str(root / "1.png")]


def test_a_rename_on_a_clone_moves_the_key_of_that_clone(index, tmp_path, make_drive):
    first = make_drive("first")
    clone = shutil.copy(first, tmp_path / "clone.img")
    with mount_volume(first, tmp_path / "A") as first_root:
        index.add(first_root, metadata={"drive": "A"})
    with mount_volume(clone, tmp_path / "B") as root:
        index.add(root, metadata={"drive": "B"})
        (root / "0.png").rename(root / "renamed.png")
        assert index.add(root).moved == 1
    assert index.get(root / "renamed.png").metadata == {"drive": "B"}
    assert (len(index.keys(under=first_root)), len(index)) == (4, 8)


def test_a_file_that_reuses_an_inode_number_inherits_no_metadata(index, tmp_path, make_drive):
    with mount_volume(make_drive("drive"), tmp_path / "drive") as root:
        index.add(root, metadata={"original": True})
        inode = (root / "0.png").stat().st_ino
        (root / "0.png").unlink()
        shutil.copy(root / "1.png", root / "copy.png")
        assert (root / "copy.png").stat().st_ino == inode
        report = index.add(root)
    assert (report.added, report.moved, len(index)) == (1, 0, 5)
    assert index.get(root / "copy.png").metadata == {}


def test_a_move_between_mounted_drives_keeps_its_metadata(index, tmp_path, make_drive):
    with mount_volume(make_drive("card"), tmp_path / "card") as root:
        index.add(root, metadata={"kept": True})
        shutil.copytree(root, tmp_path / "imported")
        delete_images(root)
        assert index.add(tmp_path / "imported").moved == 4
    assert len(index.keys(under=tmp_path / "imported", where={"kept": True})) == len(index) == 4


def test_metadata_follows_swapped_files_after_devices_are_renumbered(index, source_directory):
    first, second, temporary = (source_directory / name for name in ("0.png", "1.png", "temporary"))
    index.add(first, metadata={"seed": 0})
    index.add(second, metadata={"seed": 1})
    renumber_devices(index)
    first.rename(temporary)
    second.rename(first)
    temporary.rename(second)
    assert index.add([first, second]).moved == 2
    assert [index.get(path).metadata["seed"] for path in (first, second)] == [1, 0]


@pytest.mark.parametrize("is_renumbered", [False, True])
@pytest.mark.parametrize("remove_subdirectories", [False, True])
@pytest.mark.parametrize("emptied", [".", "2019"])
def test_an_emptied_directory_is_pruned(
    index, source_directory, run_cli, emptied, remove_subdirectories, is_renumbered
):
    index.add(source_directory)
    if is_renumbered:
        renumber_devices(index)
    deleted = delete_images(source_directory / emptied)
    if remove_subdirectories:
        shutil.rmtree(next(path for path in (source_directory / emptied).iterdir() if path.is_dir()))
    assert index.prune(dry_run=True) == deleted
    assert run_cli("add", source_directory, "--workers", 0).status == 0
    outcome = run_cli("add", source_directory, "--prune", "--json", "--workers", 0)
    assert (outcome.status, outcome.json[0]["pruned"], len(index)) == (0, len(deleted), 4 - len(deleted))


def test_an_emptied_mount_is_pruned_only_while_it_is_mounted(index, tmp_path, mount_source):
    with mount_volume(mount_source, tmp_path / "mount point") as root:
        index.add(root)
        delete_images(root)
        shutil.rmtree(root / "2019")
    assert_prune_is_refused(index)
    assert "mounted" in index.add(root).skipped[0].reason
    with mount_volume(mount_source, root):
        report = index.add(root, prune=True)
    assert (report.skipped, report.pruned) == ([], 4)


@pytest.mark.parametrize("remainder", ["empty directory", "no directory", "another image"])
def test_an_unmounted_directory_keeps_its_keys(index, tmp_path, source_directory, mount_source, remainder):
    library = tmp_path / "library"
    with mount_volume(
        mount_source, library / "drive", remove_mount_point=remainder == "no directory"
    ) as root:
        index.add(library)
    shutil.copy(source_directory / "0.png", root / "copy.png" if remainder == "another image" else library)
    assert (index.add(library).moved, len(index)) == (0, 5)
    assert_prune_is_refused(index)


def test_a_bind_mount_of_a_directory_onto_itself_changes_nothing(index, source_directory):
    with mount_volume(source_directory, source_directory):  # as a service manager's sandbox does
        index.add(source_directory)
    assert delete_images(source_directory) == index.prune()


def test_links_into_an_unmounted_directory_keep_their_keys(index, tmp_path, mount_source):
    link = tmp_path / "album" / "link.png"
    link.parent.mkdir()
    with mount_volume(mount_source, tmp_path / "drive", remove_mount_point=True) as root:
        link.symlink_to(root / "0.png")
        index.add(link.parent)
    assert_prune_is_refused(index)
    link.unlink()
    assert index.prune() == [str(link)]


def test_an_add_of_unchanged_files_records_their_locations_once(index, source_directory):
    index.add(source_directory)
    drop_location_records(index)
    assert index.add(source_directory).unchanged == 4
    catalog = (index.path / "data.mdb").read_bytes()
    index.add(source_directory)
    assert (index.path / "data.mdb").read_bytes() == catalog
    assert delete_images(source_directory) == index.prune()


def test_files_without_a_location_are_not_attributed_to_a_bare_mount_point(index, tmp_path, make_drive):
    with mount_volume(make_drive("drive"), tmp_path / "drive") as root:
        index.add(root / "0.png")
    drop_location_records(index)
    (root / "new").mkdir()
    make_test_image(9).save(root / "new" / "9.png")
    index.add(root)
    assert_prune_is_refused(index)


def test_locations_survive_compaction(index, source_directory):
    index.add(source_directory)
    index.remove(source_directory / "0.png")
    os.unlink(source_directory / "0.png")
    index.compact()
    assert delete_images(source_directory) == index.prune()
