"""The state of an image during an add, and the feature extraction task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from imgindex.core.metadata import Metadata
from imgindex.core.settings import Settings
from imgindex.features import extraction, record
from imgindex.ingest.backfill_tasks import BackfillTask, GroupTask, SignatureTask, compute_values
from imgindex.storage.catalog import CatalogEntry, FileStat

if TYPE_CHECKING:
    from imgindex.imaging.source import ImageContent


@dataclass(slots=True)
class PendingImage:
    """An image between planning and commit."""

    key: str
    metadata: Metadata
    source: str | ImageContent | None  # a path or the image itself, until its record is extracted
    file_stat: FileStat | None = None
    named: bool = True
    content_id: bytes = b""
    record: bytes | None = None  # None if the index already held this content
    previous_entry: CatalogEntry | None = None  # a file with the same content that has left its path
    is_moved: bool = False  # whether the previous entry's file is gone, not just on an unmounted volume
    replaces_other_file: bool = False  # whether its key is in the index, for another file
    inherits_metadata: bool = True  # whether it keeps the replaced file's metadata
    file_metadata: Metadata | None = None  # None if the image has not been read
    sidecar_digest: bytes = b""
    value_by_name: dict[str, Any] = field(default_factory=dict)  # as in `ExtractionResult`


class ExtractionResult(NamedTuple):
    """What a worker computes from one image."""

    content_id: bytes
    record: bytes
    file_metadata: Metadata | None  # None unless the worker read the file itself
    value_by_name: dict[str, Any]  # for the backfill tasks that are per row


def read_and_extract(
    settings: Settings, image: str | ImageContent, tasks: Sequence[BackfillTask] = ()
) -> ExtractionResult:
    """Return the content id, record bytes and file metadata of `image`, a path or content, under `settings`.

    The column groups among `tasks` are computed from the same decoding. This is the task that workers run.
    """
    from imgindex.imaging import source
    from imgindex.imaging.file_metadata import read_image_metadata

    content = source.read_content(image) if isinstance(image, str) else image
    digest = source.compute_digest(content)
    content_id = record.make_content_id(extraction.get_content_size(content), digest)
    source_image = extraction.SourceImage(content)
    # First, since a group that needs more pixels decodes for both.
    value_by_name = compute_values(
        (task for task in tasks if isinstance(task, GroupTask)), source_image, None
    )
    record_bytes = extraction.extract_record(source_image, digest, settings).tobytes()
    file_metadata = read_image_metadata(image, content) if isinstance(image, str) else None
    return ExtractionResult(
        content_id, record_bytes, file_metadata, value_by_name | {SignatureTask.name: record_bytes}
    )


def compile_kernels(settings: Settings) -> None:
    """Compile and cache the extraction kernels for `settings`, so that each worker need not."""
    read_and_extract(settings, np.zeros((1, 1), np.uint8))
