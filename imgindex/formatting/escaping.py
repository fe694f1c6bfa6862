"""Escaping of untrusted text, so that terminals and spreadsheets do not interpret it."""

import re

from imgindex.core import system

# Controls, line separators, direction overrides, non-characters, and the surrogates of undecodable bytes.
_UNSAFE_CHARACTERS = "\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
_UNPRINTABLE_PATTERN = re.compile(f"[{_UNSAFE_CHARACTERS}]")
_BACKSLASH = "" if system.IS_WINDOWS else r"\\"  # there it separates the names of a path
# A spreadsheet would evaluate or unquote a field that starts with one of these characters.
_FIELD_PATTERN = re.compile(f'[{_BACKSLASH}{_UNSAFE_CHARACTERS}]|^[=+@"]|^-(?=.)')
_SHORT_ESCAPES = {"\t": r"\t", "\n": r"\n", "\r": r"\r", "\\": r"\\"}


def escape_unprintable(text: str) -> str:
    """Return `text` with backslash escapes for control, line break, bidi and unencodable characters."""
    return _UNPRINTABLE_PATTERN.sub(_escape_match, text)


def escape_field(text: str) -> str:
    """Return `text` escaped for a tab-separated field. `printf %b` restores it, except on Windows."""
    return _FIELD_PATTERN.sub(_escape_match, text)


def encode_text(text: str) -> bytes:
    """Return `text` as UTF-8, restoring a file name's undecodable bytes from their surrogates."""
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:  # an application's key may hold any surrogate
        return text.encode("utf-8", "surrogatepass")


def _escape_match(match: re.Match[str]) -> str:
    """Return the backslash escape for the character in `match`: a short form, or its bytes in hex."""
    return _SHORT_ESCAPES.get(match[0]) or "".join(rf"\x{byte:02x}" for byte in encode_text(match[0]))
