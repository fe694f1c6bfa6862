"""File-to-file verification that deleting a file loses nothing. docs/duplicates.md gives the rules."""

from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from imgindex.core.errors import ImageError, MissingExtraError
from imgindex.features.pixel_comparison.derivation import Derivation, check_derivation
from imgindex.imaging import contents, source
from imgindex.imaging.stored_image import StoredImage, read_stored_image
from imgindex.search.duplicates.dependents import DependentFinder

# By how much a file's `Derivation.fit_error` must be below its primary's, to show that it is not the source.
SAME_SIZE_FIT_GAP = -0.15  # a tie is allowed: the two are then equivalent
ENLARGEMENT_FIT_GAP = 0.15
REDUCTION_FIT_GAP = 0.7  # wider, since an enlargement by an unusual filter fits its source poorly


class Verdict(NamedTuple):
    """Whether another file holds everything that a file does."""

    is_redundant: bool
    reason: str  # one line about the file, such as "smaller, without capture time and GPS"


class LoadedFile:
    """A file's bytes, which are parsed and decoded on first use."""

    def __init__(self, path: str) -> None:
        self.data = source.read_file(path)[0]
        self._derivations: WeakKeyDictionary[LoadedFile, Derivation] = WeakKeyDictionary()

    @cached_property
    def contents(self) -> contents.FileContents:
        """The tags, attachments and encoding."""
        return contents.read_contents(self.data)

    @cached_property
    def first_image(self) -> StoredImage:
        """The first frame or page, at full size."""
        return read_stored_image(self.data, self.contents.is_lossless, self.contents.bit_depth)

    def check_derived_from(self, other: LoadedFile) -> Derivation:
        """Decide whether this file's first image follows from that of `other`. Raises ImageError."""
        if other not in self._derivations:
            self._derivations[other] = self._compare_deep_samples(other) or check_derivation(
                other.first_image, self.first_image
            )
        return self._derivations[other]

    def _compare_deep_samples(self, other: LoadedFile) -> Derivation | None:
        """Return a failure if this file has samples of over 8 bits that are not exactly those of `other`."""
        if self.contents.bit_depth <= 8 or self.contents.is_raw:
            return None
        samples, other_samples = contents.read_samples(self.data), contents.read_samples(other.data)
        if samples is None or other_samples is None or not np.array_equal(samples, other_samples):
            return Derivation(f"has its own {self.contents.bit_depth}-bit samples")
        return None


def verify_redundant(primary_path: str, path: str) -> Verdict:
    """Read both files, and decide whether deleting `path` loses nothing while `primary_path` remains."""
    if dependency := DependentFinder().find_dependency(path):
        return Verdict(False, dependency)
    return compare_files(LoadedFile(primary_path), LoadedFile(path))


def compare_files(primary: LoadedFile, file: LoadedFile) -> Verdict:
    """Decide whether `primary` has all the content of `file`, and `file` is not the source of `primary`.

    A file that cannot be compared is not redundant.
    """
    if primary.data == file.data:
        return Verdict(True, "same bytes")
    try:
        if difference := _find_container_difference(primary.contents, file.contents):
            return Verdict(False, difference)
        derivation = file.check_derived_from(primary)
        if derivation.difference:
            return Verdict(False, derivation.difference)
        reverse = primary.check_derived_from(file)
    except (ImageError, MissingExtraError) as error:
        return Verdict(False, f"cannot be compared: {error}")
    growth = max(file.first_image.image.size) - max(primary.first_image.image.size)
    gap = ENLARGEMENT_FIT_GAP if growth > 0 else REDUCTION_FIT_GAP if growth < 0 else SAME_SIZE_FIT_GAP
    if derivation.fit_error + gap > reverse.fit_error:
        return Verdict(False, "may be the original")
    return Verdict(True, _format_changes(primary.contents, file.contents, derivation, growth))


def have_same_image(first: LoadedFile, second: LoadedFile) -> bool:
    """Return whether the image of `first` follows from that of `second`, or the reverse."""
    return not (first.check_derived_from(second).difference and second.check_derived_from(first).difference)


def _find_container_difference(primary: contents.FileContents, file: contents.FileContents) -> str | None:
    """Describe what `file` has beyond its first image that `primary` lacks, if anything."""
    if contents.have_different_capture_times(primary, file):
        return "was captured at another time"
    if missing := contents.list_missing_contents(primary, file):
        return f"has its own {_join_labels(missing)}"
    if file.has_date and not primary.has_date:
        return "has its own date"
    if primary.is_raw and not file.is_raw:  # it cannot be recomputed from the sensor data
        return "is a rendering of a RAW file"
    if primary.frame_count > 1 == file.frame_count:
        return "is a single frame or page"
    return None


def _format_changes(
    primary: contents.FileContents, file: contents.FileContents, derivation: Derivation, growth: int
) -> str:
    """Describe how `file` differs from `primary`, given its `derivation` and its `growth` in pixels."""
    changes = []
    if growth:
        changes.append("enlarged" if growth > 0 else "smaller")
    if derivation.is_rotated:
        changes.append("rotated")
    if file.format != primary.format:
        changes.append(f"converted to {file.format.upper()}")
    if not changes:
        changes.append("same pixels" if derivation.fit_error == 0 else "re-encoded")
    if missing := contents.list_missing_contents(file, primary):
        changes.append(f"without {_join_labels(missing)}")
    return ", ".join(changes)


def _join_labels(labels: list[str], limit: int = 3) -> str:
    """Return `labels` as "a, b and c", with a count in place of those beyond `limit`."""
    shown = labels if len(labels) <= limit else [*labels[: limit - 1], f"{len(labels) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
