"""Verify given files against a chosen primary, without a scan of the index."""

from imgindex.core.errors import UnknownKeyError
from imgindex.core.reports import Skipped
from imgindex.core.results import Group, Member, Status
from imgindex.search.browse import make_entry
from imgindex.search.duplicates.file_inspection import DistinctFile, FileInspector
from imgindex.search.duplicates.row_verifier import RowVerifier
from imgindex.storage import catalog
from imgindex.storage.catalog import CatalogEntry
from imgindex.storage.filters import EMPTY_FILTER
from imgindex.storage.transactions import Snapshot


def verify_group(snapshot: Snapshot, keys: list[str]) -> Group:
    """Return `keys` of `snapshot` as a group, with each file's status relative to the first, as read now.

    Raises `UnknownKeyError` if the first key is not in the index. Any other such key is omitted.
    """
    entries = [entry for key in keys if (entry := catalog.find_entry(snapshot, key))]
    if not entries or entries[0].key != keys[0]:
        raise UnknownKeyError(f"the index has no key {keys[0]!r}: 'imgindex list' shows its keys")
    primary, unreadable_files = entries[0], list[Skipped]()
    inspector = FileInspector(False, (), (), unreadable_files.append)
    verifier = RowVerifier(snapshot, EMPTY_FILTER, inspector, offline=False)

    def find_file(entry: CatalogEntry) -> DistinctFile | None:
        """Return the file of `entry`, or None if it is unreadable or is an alias of another key's."""
        return next((file for file in verifier.get_files(entry.row) if file.entry.key == entry.key), None)

    def decide_status(entry: CatalogEntry) -> tuple[Status, str]:
        """Return the status of `entry`, and the reason."""
        file, primary_file = find_file(entry), find_file(primary)
        if file is None:
            reason = next((item.reason for item in unreadable_files if item.path == entry.key), None)
            return ("unverified", reason) if reason else ("keep", "is the same file as another indexed path")
        if entry is primary:
            return "keep", file.protection_reason or "the chosen file"
        if primary_file is None or primary.file_stat is None:
            return "unverified", "the file to keep was not read"
        if verifier.is_marked_distinct(entry.row, [primary.row]):
            return "keep", "is marked distinct"
        return verifier.decide_status(file, primary_file)

    def make_member(entry: CatalogEntry) -> Member:
        """Return `entry` as a member. No distance is computed."""
        image = make_entry(snapshot, entry)
        return Member(
            entry.key,
            "primary" if entry is primary else "identical" if entry.row == primary.row else "copy",
            0.0,
            image.width,
            image.height,
            image.bytes,
            *decide_status(entry),
            image.metadata,
            image.file_metadata,
        )

    return Group([*map(make_member, entries)])
