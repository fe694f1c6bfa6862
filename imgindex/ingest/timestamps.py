"""When a file can be read so that any later write is certain to change its file stat.

Two writes within one tick of a file system's clock get the same timestamps. Git rereads such "racily clean"
files on a later run. Here the read is delayed until the tick has ended, so a stored stat is always reliable.
"""

from imgindex.storage.catalog import FileStat

SECOND_NS = 1_000_000_000
RESOLUTIONS_NS = (2 * SECOND_NS, SECOND_NS, 10_000_000, 1)  # FAT; ext3, HFS+ and SFTP; exFAT; the rest
KERNEL_TICK_NS = 16_000_000  # file times lag the clock by up to 10 ms on Linux, and 15.6 ms on Windows
MAX_CLOCK_SKEW_NS = 27 * 3600 * SECOND_NS  # covers a server set to any wrong time zone


def compute_read_delay_ns(file_stat: FileStat, now_ns: int, is_remote: bool) -> int:
    """Return the nanoseconds to wait after `now_ns` before reading the file with `file_stat`.

    `now_ns` is a time just after the stat call. If `is_remote`, the server's clock may differ from it, so a
    recent file waits for one full tick.
    """
    delay_ns = 0
    for timestamp_ns in (
        file_stat.mtime_ns,
        file_stat.ctime_ns,
    ):  # some file systems have no real change time
        tick_ns = KERNEL_TICK_NS + next(step for step in RESOLUTIONS_NS if timestamp_ns % step == 0)
        age_ns = now_ns - timestamp_ns
        if is_remote and age_ns < MAX_CLOCK_SKEW_NS:
            delay_ns = max(delay_ns, tick_ns)
        elif abs(age_ns) < tick_ns:  # negative where the file system rounds up
            delay_ns = max(delay_ns, tick_ns - max(age_ns, 0))
    return delay_ns
