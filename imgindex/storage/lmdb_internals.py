"""The only user of py-lmdb's private API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def allow_reopening_after_fork() -> None:
    """Let a forked child open the files of the environments that it inherited.

    py-lmdb refuses to open a file twice in one process. This adds the process id to its identity of a file.
    """
    from lmdb import _envid

    get_file_ids, pid = _envid.env_keys, os.getpid()
    _envid.env_keys = lambda path, subdir: tuple((pid, file_id) for file_id in get_file_ids(path, subdir))


@contextmanager
def allow_reopening() -> Iterator[None]:
    """Let this process open an environment again. That is safe only on Windows, where handles own locks."""
    from lmdb import _envid

    get_file_ids, _envid.env_keys = _envid.env_keys, lambda path, subdir: ()
    try:
        yield
    finally:
        _envid.env_keys = get_file_ids
