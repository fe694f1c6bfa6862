"""Parses the path lists that `--from-file` reads."""

import codecs
import os
import re

from imgindex.core.errors import UsageError

_ENCODING_HINT = (
    "save the list as UTF-8 (iconv -f UTF-16LE -t UTF-8), with one path a line or a NUL after each"
)


def parse_path_list(data: bytes) -> list[str]:
    """Return the paths in `data`, which has one on each line or is NUL-separated.

    The bytes are file names as the file system has them, unless a UTF-16 byte order mark comes first.
    Raises `UsageError` for a list whose NULs are not separators, as in UTF-16 without that mark.
    """
    text = _decode_list(data)
    if "\0" in text:
        return _split_at_nuls(text)
    # Windows' `echo a.jpg >> list` leaves a space, with which none of its names can end.
    lines = re.split(r"(?<! ) *\r\n?|\n", text)
    paths = (re.sub(r'^\s*"(.*)"\s*$', r"\1", line.removeprefix("\ufeff")) for line in lines)
    return [path for path in paths if path.strip()]


def _decode_list(data: bytes) -> str:
    """Return `data` as text: UTF-16 after its byte order mark, or else in the file system's encoding."""
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
        except UnicodeDecodeError:  # Windows' names are text, so no other bytes can stand for one
            raise UsageError("the path list is not UTF-8: run 'chcp 65001' before writing it") from None
    try:
        text = data.decode("utf-16")
        if text.endswith("\n") or not data.endswith(b"\n"):  # otherwise 8-bit lines were appended
            return text
    except UnicodeDecodeError:
        pass
    raise UsageError(f"the path list has a UTF-16 byte order mark, but is not all UTF-16: {_ENCODING_HINT}")


def _split_at_nuls(text: str) -> list[str]:
    """Return the NUL-separated paths in `text`, or raise `UsageError` if one is a fragment of a path.

    UTF-16 and UTF-32 have a NUL beside each ASCII character, so splitting them gives entries such as "."
    and "/", which name directories that were never listed. An entry that has the form of a fragment (under
    two characters, a line break, no NUL after it) must therefore exist. Any other may be missing, as usual.
    """
    if not text.strip("\0"):
        return []
    paths = text.removesuffix("\0").split("\0")
    unterminated = text.rpartition("\0")[2]
    for number, path in enumerate(paths, 1):
        may_be_fragment = len(path) < 2 or "\n" in path or "\r" in path or path == unterminated
        if may_be_fragment and not os.path.lexists(path):
            raise _make_fragment_error(number, path, "which does not exist")
    if "/" in paths and not all(map(os.path.isabs, paths)):
        raise _make_fragment_error(paths.index("/") + 1, "/", "among relative paths")
    return paths


def _make_fragment_error(number: int, path: str, cause: str) -> UsageError:
    """Return the error for `path`, entry `number` (from 1) of a list, which `cause` shows is a fragment."""
    return UsageError(
        f"the path list looks like UTF-16 without a byte order mark, or a mix of formats "
        f"(split at its NULs, entry {number} is {path[:40]!r}, {cause}): {_ENCODING_HINT}"
    )
