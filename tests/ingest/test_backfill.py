"""The backfill, on its own and as a part of `add`."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import sample_group
from sample_group import NAME, get_expected_value, read_values
from synthetic_images import make_test_image

from imgindex.features.column_groups import COLUMN_GROUPS, State
from imgindex.imaging import decode, source
from imgindex.ingest import backfill

PENDING = State.PENDING, None


@pytest.fixture
def expected(tmp_path):
    """The sample group's value for each of seven files, which together have every computed state."""
    (tmp_path / "files").mkdir()
    value_by_key = {}
    for width in range(70, 77):
        make_test_image(width, (width, 40)).save(path := tmp_path / "files" / f"{width}.png")
        value_by_key[str(path)] = get_expected_value(width, 40)
    with sample_group.register_group():
        yield value_by_key


@pytest.fixture
def pending_index(index, expected):
    index.add(expected)
    sample_group.create_group(index)
    return index


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()
    for module, name in (source, "read_file"), (decode, "decode_image"):

        def count_call(*arguments, name=name, original=getattr(module, name), **options):  # noqa: B008
            counts[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(module, name, count_call)
    return counts


def test_add_decodes_a_new_file_once_for_all_columns(index, expected, call_counts):
    sample_group.create_group(index)
    index.add(expected)
    assert (read_values(index), call_counts["decode_image"]) == (expected, 7)


@pytest.mark.parametrize("method", ["add", "backfill"])
def test_each_pending_file_is_read_once_and_never_again(pending_index, expected, call_counts, method):
    assert pending_index.info().pending[NAME] == 7
    for _ in range(2):
        pending_index.add(expected) if method == "add" else pending_index.backfill()
        assert call_counts == {"read_file": 7, "decode_image": 7}
    assert (read_values(pending_index), pending_index.info().pending[NAME]) == (expected, 0)
    assert pending_index.check().ok


def test_add_fills_in_only_the_content_that_it_sees(pending_index, expected, tmp_path):
    *_, moved, supplied, labeled = expected
    (tmp_path / "files" / "74.png").rename(tmp_path / "moved.png")
    pending_index.add(tmp_path / "moved.png")
    pending_index.add_images([("application", (tmp_path / "files" / "75.png").read_bytes())])
    pending_index.add(labeled, metadata={"label": 1})
    assert {key: value for key, value in read_values(pending_index).items() if value != PENDING} == {
        str(tmp_path / "moved.png"): expected[moved],
        "application": expected[supplied],
        supplied: expected[supplied],
        labeled: expected[labeled],
    }


def test_missing_and_changed_files_stay_pending(pending_index, expected, tmp_path, run_cli):
    missing, changed = tmp_path / "files" / "73.png", tmp_path / "files" / "74.png"
    missing.rename(tmp_path / "offline")
    make_test_image(0).save(changed)
    with ThreadPoolExecutor(2) as executor:
        report = pending_index.backfill(executor=executor)
    assert (report.updated, report.offline, report.pending[NAME]) == (5, 1, 2)
    assert [skipped.path for skipped in report.skipped] == [str(changed)]
    assert read_values(pending_index) == expected | {str(missing): PENDING, str(changed): PENDING}
    (tmp_path / "offline").rename(missing)
    assert run_cli("backfill", "--workers", 0, "--json").json[0]["updated"] == 1
    assert "pending_sample\t1\n" in run_cli("info").stdout


def test_an_interrupted_backfill_keeps_its_work(pending_index, expected, monkeypatch):
    def interrupt(progress):
        if progress.done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(backfill, "MAX_KEYS_PER_COMMIT", 2)
    with pytest.raises(KeyboardInterrupt):
        pending_index.backfill(progress=interrupt)
    assert (pending_index.backfill().updated, read_values(pending_index)) == (4, expected)


def test_values_are_not_stored_over_concurrent_changes(pending_index, expected):
    supplied, removed, *_ = expected

    def change_index(progress):
        if progress.done == 2:
            sample_group.supply_values(pending_index, {supplied: 5})
            pending_index.remove([removed])

    pending_index.backfill(progress=change_index)
    del expected[removed]
    assert read_values(pending_index) == expected | {supplied: (State.PRESENT, [5, 5])}
    assert pending_index.check().ok


def test_a_new_version_replaces_all_but_supplied_values(pending_index, expected):
    pending_index.backfill()
    sample_group.supply_values(pending_index, {max(expected): 5})
    COLUMN_GROUPS[-1] = replace(sample_group.GROUP, version=2, compute=lambda *_: {"values": [1, 2]})
    assert pending_index.info().pending[NAME] == 6
    assert read_values(pending_index)[sorted(expected)[2]] == (
        State.PRESENT,
        [72, 40],
    )  # until it is replaced
    pending_index.backfill()
    assert [values for _, values in read_values(pending_index).values()] == [[1, 2]] * 6 + [[5, 5]]


def test_a_default_group_is_created_unless_it_cannot_be_computed(index, expected):
    group = replace(sample_group.GROUP, default_parameters={"width": 2})
    COLUMN_GROUPS[-1] = replace(group, can_compute=lambda _: False)
    index.add(expected)
    assert index.backfill().pending[NAME] == 7
    COLUMN_GROUPS[-1] = group
    assert (index.backfill().pending[NAME], read_values(index)) == (0, expected)
