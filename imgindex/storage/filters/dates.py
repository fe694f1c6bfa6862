"""Partial dates. A stored capture time is ISO 8601 text, so a period is a prefix of it."""

import datetime
import re
from contextlib import suppress
from typing import Any

from imgindex.core.errors import UsageError

_PARTIAL_DATE_PATTERN = r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d?)(?::(\d\d)(?::(\d\d))?)?)?)?)?"
_PREFIX_LENGTHS = (4, 7, 10, 13, 16, 19)  # of an ISO 8601 time, by its number of components


def parse_period(value: Any) -> str:
    """Return the prefix of every capture time in the period `value`: a year, a partial date or a date object.

    Raises `UsageError` if `value` is ambiguous or invalid.
    """
    if isinstance(value, datetime.datetime):
        value = value.isoformat(timespec="seconds")
    if match := re.fullmatch(_PARTIAL_DATE_PATTERN, str(value), re.ASCII):
        components = [int(text) for text in match.groups() if text]
        with suppress(ValueError):
            start = datetime.datetime(*components, *[1] * (3 - len(components)))  # type: ignore[arg-type]
            return start.isoformat()[: _PREFIX_LENGTHS[len(components) - 1]]
    raise UsageError(
        f"file.capture_time got the ambiguous or invalid date {value!r:.80}: write the year first, with "
        "hyphens and no time zone, as in 2008, 2008-07, 2008-07-01 or 2008-07-01T12:00:00"
    )
