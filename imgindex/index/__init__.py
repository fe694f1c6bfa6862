"""The public `Index` class, composed of one class for each area of the API.

Each method is a thin layer over a lower package. Slow imports are inside the methods, so that a short
command loads only what it needs.
"""

from imgindex.index.add import AddMethods
from imgindex.index.browse import BrowseMethods
from imgindex.index.duplicates import DuplicateMethods
from imgindex.index.entries import EntryMethods
from imgindex.index.files import FileMethods
from imgindex.index.maintenance import MaintenanceMethods
from imgindex.index.search import SearchMethods
from imgindex.index.vectors import VectorMethods


class Index(
    AddMethods,
    SearchMethods,
    VectorMethods,
    DuplicateMethods,
    BrowseMethods,
    EntryMethods,
    FileMethods,
    MaintenanceMethods,
):
    """An open index, safe to share between threads.

    Each call sees the latest commit, and writes are durable on return.
    """
