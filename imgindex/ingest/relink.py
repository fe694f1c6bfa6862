"""Reuses, during an add, the records that a repair recovered without their keys."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from imgindex.indexes.editor import IndexEditor
from imgindex.storage import recovered
from imgindex.storage.transactions import Snapshot

if TYPE_CHECKING:
    from imgindex.imaging.source import ImageContent


def find_base_record(snapshot: Snapshot, content_id: bytes, content: ImageContent) -> bytes | None:
    """Return the recovered base record of `content`, which has `content_id`, in `snapshot`.

    Returns None if there is none, or if a format 1 release may have decoded `content` wrongly.
    """
    if (result := recovered.find_record(snapshot, content_id)) is None:
        return None
    from imgindex.imaging.revisions import is_decoded_differently

    file, record = result
    if file.has_format_1_rows and (not isinstance(content, bytes) or is_decoded_differently(content)):
        return None
    return record.tobytes()


def restore_group_records(editor: IndexEditor, row_by_content_id: Mapping[bytes, int]) -> None:
    """Give the new rows in `row_by_content_id` their recovered column group records, through `editor`.

    Their content then no longer counts as recovered. A group that has since been replaced gets no record.
    """
    transaction = editor.transaction
    if not recovered.has_records(transaction):
        return
    for name, group in list(transaction.manifest.groups.items()):
        records = []
        for content_id, row in row_by_content_id.items():
            if result := recovered.find_record(transaction, content_id, name):
                file, record = result
                if (file.group.parameters, file.group.dtype) == (group.parameters, group.dtype):
                    record["row"] = row
                    records.append(record.tobytes())
        editor.put_records(name, np.frombuffer(bytearray().join(records), group.dtype))
    for content_id in row_by_content_id:
        transaction.delete_prefix(recovered.make_key(content_id))
