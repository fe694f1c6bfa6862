"""Checks of request parameters that several routes share."""

import json
from typing import Any

from fastapi import Request
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query

from imgindex import UsageError


async def reject_unknown_parameters(request: Request) -> None:
    """Raise `UsageError` if `request` has a query parameter that its route does not declare.

    Otherwise a misspelled filter would be ignored, and match everything.
    """
    if not request.query_params:
        return
    fields = get_flat_params(request.scope["route"].dependant)
    valid_names = {field.alias for field in fields if isinstance(field.field_info, Query)}
    for name in request.query_params:
        if name not in valid_names:
            raise UsageError(
                f"unknown parameter {name!r:.80}: this route takes {', '.join(sorted(valid_names)) or 'none'}"
            )


def parse_json_object(name: str, text: str | bytes | None) -> dict[str, Any] | None:
    """Return the JSON object in `text`, or None for None. Raises `UsageError` about the parameter `name`."""
    if text is None:
        return None
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, dict):
        raise UsageError(f'{name} must be a JSON object, such as {{"shop": 7}}, got {text[:80]!r}')
    return value
