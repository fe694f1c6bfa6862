"""An embedded, on-disk image search database."""

import importlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from imgindex.core.arguments import validate_arguments
from imgindex.core.errors import (
    BusyError,
    DamagedError,
    DuplicateError,
    Error,
    FormatError,
    ImageError,
    MissingExtraError,
    ModelError,
    NotFoundError,
    ReadOnlyError,
    RefusedError,
    StorageError,
    UnknownKeyError,
    UsageError,
)
from imgindex.core.progress import Progress
from imgindex.core.reports import (
    AddReport,
    BackfillReport,
    CheckReport,
    EmbedReport,
    Outlier,
    Skipped,
    TrashedFile,
    TrashReport,
)
from imgindex.core.results import (
    Branch,
    Cluster,
    Clusters,
    Entry,
    Group,
    ImageFile,
    Info,
    Match,
    Matches,
    Member,
    Node,
    Relation,
    Status,
    set_html_renderer,
)
from imgindex.core.settings import Settings
from imgindex.core.type_aliases import ImageLike, MeasureName
from imgindex.features.extraction import Signature
from imgindex.index import Index
from imgindex.input_files import find_images, get_file_key, parse_path_list
from imgindex.open_index import default_path, open, repair
from imgindex.search.directories import Directory, Subdirectory
from imgindex.search.file_states import FileState
from imgindex.search.measures import MEASURES, Measure
from imgindex.storage.filters import Near, Where

if TYPE_CHECKING:
    from imgindex.evaluation import Evaluation
else:  # evaluated on demand, as in `core.type_aliases`
    type Evaluation = importlib.import_module("imgindex.evaluation").Evaluation

__all__ = [
    "MEASURES",
    "AddReport",
    "BackfillReport",
    "Branch",
    "BusyError",
    "CheckReport",
    "Cluster",
    "Clusters",
    "DamagedError",
    "Directory",
    "DuplicateError",
    "EmbedReport",
    "Entry",
    "Error",
    "FileState",
    "FormatError",
    "Group",
    "ImageError",
    "ImageFile",
    "ImageLike",
    "Index",
    "Info",
    "Match",
    "Matches",
    "Measure",
    "MeasureName",
    "Member",
    "MissingExtraError",
    "ModelError",
    "Near",
    "Node",
    "NotFoundError",
    "Outlier",
    "Progress",
    "ReadOnlyError",
    "RefusedError",
    "Relation",
    "Settings",
    "Signature",
    "Skipped",
    "Status",
    "StorageError",
    "Subdirectory",
    "TrashReport",
    "TrashedFile",
    "UnknownKeyError",
    "UsageError",
    "Where",
    "default_path",
    "evaluate",
    "find_images",
    "get_file_key",
    "open",
    "parse_path_list",
    "repair",
]

logging.getLogger("imgindex").addHandler(logging.NullHandler())  # the library never prints


@validate_arguments
def evaluate(
    folder: str | os.PathLike[str], progress: Callable[[Progress], None] | None = None
) -> Evaluation:
    """Run the papers' experiments on `folder`, a directory with one subdirectory of images for each class.

    `progress` is called with each `Progress`.
    """
    from imgindex import evaluation

    return evaluation.evaluate(folder, progress)


def _render_html(result: object, index_directory: Path) -> str | None:
    """Return notebook HTML for `result` from the index at `index_directory`, or None for plain text."""
    from imgindex.plots import notebook

    return notebook.render_html(result, index_directory)


set_html_renderer(_render_html)
