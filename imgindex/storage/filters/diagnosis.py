"""Explaining why a filter matches nothing, or may match less than it should."""

from imgindex.storage import catalog
from imgindex.storage.fields.names import PENDING_FIELD
from imgindex.storage.filters import predicates
from imgindex.storage.filters.conditions import Condition, FieldCondition, Junction
from imgindex.storage.filters.parsing import format_value
from imgindex.storage.filters.row_masks import compute_row_mask
from imgindex.storage.transactions import Snapshot


def explain_empty_result(snapshot: Snapshot, conditions: tuple[Condition, ...]) -> str:
    """Return a message that names the cause, given that no entry of `snapshot` satisfies all `conditions`."""
    for condition in conditions:
        if not compute_row_mask(snapshot, Junction((condition,))).any():
            return f"no image matches {condition.description}{_describe_values(snapshot, condition)}"
    count = 2
    while count < len(conditions) and compute_row_mask(snapshot, Junction(conditions[:count])).any():
        count += 1
    *others, cause = (condition.description for condition in conditions[:count])
    return f"no image matches {cause} together with {' and '.join(others)}"


def _describe_values(snapshot: Snapshot, condition: Condition) -> str:
    """Return a hint about the values in `snapshot` of the field that `condition` tests, or empty text."""
    if not isinstance(condition, FieldCondition):
        return ""
    has_field = FieldCondition(condition.tested_field, predicates.Exists(), False, "")
    mask = compute_row_mask(snapshot, has_field)
    if not mask.any():
        return ": no image has that field"
    entries = catalog.get_row_entries(snapshot, int(mask.argmax()))
    entry = next(entry for entry in entries if has_field.matches_entry(snapshot, entry))
    value = condition.tested_field.get_value(snapshot, entry)
    is_list_equality = isinstance(value, list) and not isinstance(condition.predicate, predicates.Contains)
    hint = "; to match an element of a list, use ~ or $contains" if is_list_equality else ""
    return f": that field has values such as {format_value(value)}{hint}"


def explain_pending_fields(snapshot: Snapshot, condition: Condition) -> str | None:
    """Return a message if `condition` reads a field that is pending for some entry of `snapshot`."""
    if not any(field.can_be_pending for field in condition.get_fields()):
        return None
    row_count = compute_row_mask(
        snapshot, FieldCondition(PENDING_FIELD, predicates.Exists(), False, "")
    ).sum()
    if not row_count:
        return None
    return (
        f"the file metadata of {row_count:,} images is pending, so no condition on it matches them: "
        "run 'imgindex backfill'"
    )
