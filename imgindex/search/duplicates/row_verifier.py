"""Compare rows of the index through their files, reading each file and pair as few times as possible."""

from typing import TYPE_CHECKING

from imgindex.core.errors import ImageError, MissingExtraError
from imgindex.core.results import Status
from imgindex.features.record import get_content_ids
from imgindex.search.duplicates.file_inspection import DistinctFile, FileInspector
from imgindex.storage import catalog, distinct_marks
from imgindex.storage.filters import EntryFilter
from imgindex.storage.transactions import Snapshot

if TYPE_CHECKING:
    from imgindex.search.duplicates.redundancy import LoadedFile, Verdict

DECODED_FILE_COUNT = 3  # held in memory: a primary, a candidate and a competing source


class RowVerifier:
    """File-level answers about rows, for one scan of `snapshot`."""

    def __init__(
        self, snapshot: Snapshot, entry_filter: EntryFilter, inspector: FileInspector, offline: bool
    ) -> None:
        self._snapshot, self._filter, self._inspector, self._offline = (
            snapshot,
            entry_filter,
            inspector,
            offline,
        )
        self._files: dict[int, list[DistinctFile]] = {}
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._decoded: dict[int, LoadedFile] = {}  # least recently used first

    def get_files(self, row: int) -> list[DistinctFile]:
        """Return the files of `row` that match the filter, by preference. Verifies the row's checksum."""
        if row not in self._files:
            digest = self._snapshot.row_reader.read_record(row)["source"]["digest"].tobytes()
            entries = catalog.get_row_entries(self._snapshot, row)
            matching = [entry for entry in entries if self._filter.matches_entry(self._snapshot, entry)]
            self._files[row] = self._inspector.inspect_entries(matching, digest)
        return self._files[row]

    def is_readable(self, row: int) -> bool:
        """Return whether `row` has a file that this scan may read."""
        files = self.get_files(row)
        return not self._offline and bool(files) and files[0].entry.file_stat is not None

    def is_marked_distinct(self, row: int, other_rows: list[int]) -> bool:
        """Return whether the content of `row` is marked distinct from that of any of `other_rows`."""
        if not self._snapshot.manifest.distinct_mark_count:
            return False
        content_id, *others = (
            get_content_ids(self._snapshot.row_reader.read_value("source", each))[0]
            for each in (row, *other_rows)
        )
        return any(distinct_marks.are_distinct(self._snapshot, content_id, other) for other in others)

    def decide_status(self, file: DistinctFile, first: DistinctFile) -> tuple[Status, str]:
        """Return the status of `file` in the group of `first`, and the reason."""
        row = file.entry.row
        is_copy = row != first.entry.row
        if file.protection_reason:
            return "keep", file.protection_reason
        if self.is_marked_distinct(row, [row]):
            return "keep", "is marked distinct"
        if file.entry.file_stat is None or not self.is_readable(first.entry.row):
            return (
                "unverified",
                "looks the same; the files were not read" if is_copy else "same bytes when indexed",
            )
        if first.is_disposable:
            return "keep", "its only copy is in a trash or cache directory"
        verdict = self.verify_redundant_row(first.entry.row, row) if is_copy else None
        if verdict is None:
            return "redundant", "same bytes"
        return "redundant" if verdict.is_redundant else "keep", verdict.reason

    def verify_redundant_row(self, primary: int, row: int) -> Verdict | None:
        """Decide whether the file of `row` is redundant to that of `primary`. None if one is unreadable."""
        if not (self.is_readable(primary) and self.is_readable(row)):
            return None
        from imgindex.search.duplicates.redundancy import Verdict, compare_files

        if (primary, row) not in self._verdicts:
            try:
                verdict = compare_files(self._load_file(primary), self._load_file(row))
            except ImageError as error:
                verdict = Verdict(False, f"cannot be compared: {error}")
            self._verdicts[primary, row] = verdict
        return self._verdicts[primary, row]

    def are_different(self, primary: int, row: int) -> bool:
        """Return whether the files show that `row` is not redundant to `primary`."""
        verdict = self.verify_redundant_row(primary, row)
        return verdict is not None and not verdict.is_redundant

    def has_different_image(self, source: int, row: int) -> bool:
        """Return whether the files of `source` and `row` hold different images, whatever their tags."""
        if not (self.is_readable(source) and self.is_readable(row)):
            return False
        from imgindex.search.duplicates.redundancy import have_same_image

        try:
            return self.are_different(source, row) and not have_same_image(
                *map(self._load_file, (source, row))
            )
        except ImageError, MissingExtraError:
            return True

    def is_better_primary(self, row: int, primary: int) -> bool:
        """Return whether `primary` is redundant to `row`, and `row` is preferred if the reverse holds too."""
        if not self.is_readable(row) or self.is_marked_distinct(row, [primary]):
            return False
        if not self.is_readable(primary):
            return True  # it is an application's image, against which no file can be verified
        file, primary_file = self.get_files(row)[0], self.get_files(primary)[0]
        if file.is_disposable or self.are_different(row, primary):
            return False
        return self.are_different(primary, row) or file.sort_key < primary_file.sort_key

    def _load_file(self, row: int) -> LoadedFile:
        """Read the preferred file of `row`, through a small cache. Raises ImageError."""
        from imgindex.search.duplicates.redundancy import LoadedFile

        file = self._decoded.pop(row, None) or LoadedFile(self.get_files(row)[0].entry.key)
        if len(self._decoded) == DECODED_FILE_COUNT:
            del self._decoded[next(iter(self._decoded))]
        self._decoded[row] = file
        return file
