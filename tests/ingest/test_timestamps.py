"""An overwrite is detected even where the file system's timestamps cannot show it."""

import os
import time

import pytest
from synthetic_images import make_test_image
from volumes import make_ext4_image, mount_volume

from imgindex.ingest.timestamps import compute_read_delay_ns
from imgindex.storage.catalog import FileStat

SECOND_NS = 10**9
EVEN_SECOND_NS = 1_800_000_000 * SECOND_NS


@pytest.mark.parametrize("resolution_ns", [SECOND_NS // 100, SECOND_NS, 2 * SECOND_NS])
@pytest.mark.parametrize("skew_seconds", [0, -3600.3, -0.7, 0.7, 3600.3])
def test_a_write_after_the_read_gets_a_later_timestamp(resolution_ns, skew_seconds):
    def compute_timestamp_ns(local_time_ns):
        return (local_time_ns + int(skew_seconds * SECOND_NS)) // resolution_ns * resolution_ns

    for now_ns in range(EVEN_SECOND_NS, EVEN_SECOND_NS + 4 * SECOND_NS, 37_000_001):
        timestamp_ns = compute_timestamp_ns(now_ns)
        file_stat = FileStat(1, timestamp_ns, timestamp_ns, 1, 1)
        delay_ns = compute_read_delay_ns(file_stat, now_ns, is_remote=skew_seconds != 0)
        assert compute_timestamp_ns(now_ns + delay_ns) > timestamp_ns
        assert delay_ns < 2.1 * SECOND_NS


@pytest.mark.parametrize(
    ("age_ns", "is_remote"),
    [(SECOND_NS // 10 + 1, False), (4 * SECOND_NS, False), (-3600 * SECOND_NS, False), (10**15, True)],
)
def test_files_outside_the_current_tick_are_read_without_delay(age_ns, is_remote):
    timestamp_ns = EVEN_SECOND_NS - age_ns
    assert (
        compute_read_delay_ns(FileStat(1, timestamp_ns, timestamp_ns, 1, 1), EVEN_SECOND_NS, is_remote) == 0
    )


def test_an_overwrite_in_the_second_of_the_add_is_detected(index, tmp_path, monkeypatch):
    index.add_images([("compiles the kernels", make_test_image(0))])
    with mount_volume(make_ext4_image(tmp_path / "drive.img", inode_size=128), tmp_path / "drive") as root:
        path = root / "image.bmp"
        time.sleep(1.02 - time.time() % 1)  # start early in a second
        make_test_image(1).save(path)
        assert os.stat(path).st_ctime_ns % SECOND_NS == 0
        index.add(path)
        with monkeypatch.context() as patch:
            patch.setattr("imgindex.imaging.source.read_file", None)
            assert index.add(path).unchanged == 1
        make_test_image(2).save(path)
        assert index.add(path).updated == 1
