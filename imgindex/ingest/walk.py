"""Finds the image files under the paths that a user names."""

import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from imgindex.core import system
from imgindex.core.paths import (
    convert_to_slashes,
    format_os_error,
    is_index_directory,
    is_under_directory,
    make_absolute,
)
from imgindex.imaging import formats

# Thumbnails, snapshots and deleted files, as Synology, QNAP and Windows keep them. In lower case.
SYSTEM_DIRECTORIES = frozenset(
    {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "$recycle.bin"}
    | {"system volume information"}
)


class FoundFile(NamedTuple):
    """A regular file to be added as an image."""

    path: str  # absolute, with links unresolved
    stat_result: os.stat_result
    named: bool  # given by the user, not found in a directory
    sidecar_paths: frozenset[str] | None = None  # of its directory, in lower case; None if it was not listed


class WalkFailure(NamedTuple):
    """A path that cannot be read, and the reason."""

    path: str
    reason: str
    named: bool


class IgnoredFile(NamedTuple):
    """A file that is not an image, such as a sidecar or a video."""

    path: str


WalkResult = FoundFile | WalkFailure | IgnoredFile


def walk_paths(
    paths: Iterable[str | os.PathLike[str]],
    exclude: Sequence[str] = (),
    listed_directories: set[str] | None = None,
) -> Iterator[WalkResult]:
    """Lazily yield a result for each file at or under `paths` that matches no glob in `exclude`.

    A directory's files come first, by name, and then its subdirectories. docs/files.md gives the rules.
    The directories in `listed_directories` are skipped, and those that this walk lists are added to it.
    """
    walker = _Walker(
        [exclude] if isinstance(exclude, str) else exclude,
        set() if listed_directories is None else listed_directories,
    )
    for path in paths:
        yield from walker.walk_named_path(os.fsdecode(path))


def resolve_glob(glob: str) -> str:
    """Return `glob`, made absolute if it is relative to the working or home directory."""
    if not convert_to_slashes(glob).startswith(("./", "../", "~/")):
        return glob
    return make_absolute(os.path.expanduser(glob)) + os.sep * glob.endswith(("/", os.sep))


class _Walker:
    """The state of one `walk_paths` call."""

    def __init__(self, exclude: Sequence[str], listed_directories: set[str]) -> None:
        """Skip the paths that match a glob in `exclude`, and the `listed_directories`."""
        self.is_excluded = _ExcludeMatcher(exclude) if exclude else None
        self.listed_directories = listed_directories  # so that a directory and its parent list it once
        self.is_within_index = lru_cache(maxsize=1024)(_is_within_index)

    def walk_named_path(self, path: str) -> Iterator[WalkResult]:
        """Yield the results for `path`, a file or directory that the user gave directly."""
        if not path or "\0" in path:  # made absolute, an empty path would be the working directory
            yield WalkFailure(path, "not a valid path", True)
            return
        try:
            path = make_absolute(path)
            if self.is_excluded and self.is_excluded(path):
                return
            stat_result = os.lstat(path)
            if is_link := stat.S_ISLNK(stat_result.st_mode):
                stat_result = os.stat(path)
        except OSError as error:
            yield WalkFailure(path, _format_stat_error(path, error), True)
            return
        is_directory = stat.S_ISDIR(stat_result.st_mode)
        if self.is_within_index(
            path if is_directory else os.path.dirname(os.path.realpath(path) if is_link else path)
        ):
            yield IgnoredFile(path)  # `add *` and `find` can name an index among the images
        elif is_directory:
            yield from self.walk_tree(path)
        elif stat.S_ISREG(stat_result.st_mode):
            file, extension = FoundFile(path, stat_result, True), os.path.splitext(path)[1][1:].lower()
            is_unsupported = formats.explain_unsupported_format(b"", extension)
            yield _classify_by_header(file, extension) if is_unsupported else file
        else:
            yield WalkFailure(path, "not a regular file", True)

    def walk_tree(self, root: str) -> Iterator[WalkResult]:
        """Yield the results for the directory `root`, depth first.

        Links to directories are followed last, so that a file is found under its real path.
        """
        visited_inodes: set[tuple[int, int]] = set()
        links = deque([root])
        while links:
            subtree_root = links.popleft()
            if subtree_root != root and (
                self.is_within_index(subtree_root) or _is_link_to_ancestor(subtree_root)
            ):
                continue
            directories = [subtree_root]
            while directories:
                directory = directories.pop()
                try:
                    stat_result = os.stat(directory)
                    identity = stat_result.st_dev, stat_result.st_ino
                    # Only links can loop, and some network file systems repeat inode numbers.
                    if directory in self.listed_directories or (
                        subtree_root != root and identity in visited_inodes
                    ):
                        continue
                    visited_inodes.add(identity)
                    with os.scandir(directory) as scanner:
                        entries = sorted(scanner, key=attrgetter("name"))
                except OSError as error:
                    yield WalkFailure(directory, format_os_error(error), directory == root)
                    continue
                self.listed_directories.add(directory)
                if not is_index_directory(directory):
                    subdirectories: list[str] = []
                    yield from self.classify_entries(entries, subdirectories, links)
                    directories += reversed(subdirectories)

    def classify_entries(
        self, entries: list[os.DirEntry[str]], subdirectories: list[str], links: deque[str]
    ) -> Iterator[WalkResult]:
        """Yield a result for each file in `entries`, one directory's contents.

        Directories are appended to `subdirectories`, and links to directories to `links`.
        """
        sidecar_paths = frozenset(
            entry.path.lower() for entry in entries if entry.name[-4:].lower() == ".xmp"
        )
        for entry in entries:
            name, path = entry.name.lower(), entry.path
            if name[0] == "." or name in SYSTEM_DIRECTORIES:
                continue
            if self.is_excluded and self.is_excluded(path):
                continue
            _, dot, extension = name.rpartition(".")
            has_image_extension = dot and extension in formats.IMAGE_EXTENSIONS
            try:
                stat_result, is_link = system.stat_entry(entry), entry.is_symlink()
            except OSError as error:
                # A link with no extension may point to a directory on an unmounted volume.
                is_error = has_image_extension or not dot or not isinstance(error, FileNotFoundError)
                yield (
                    WalkFailure(path, _format_stat_error(path, error), False)
                    if is_error
                    else IgnoredFile(path)
                )
                continue
            if stat.S_ISDIR(stat_result.st_mode):
                (links if is_link or entry.is_junction() else subdirectories).append(path)
            elif not stat.S_ISREG(stat_result.st_mode):
                yield (
                    WalkFailure(path, "not a regular file", False)
                    if has_image_extension
                    else IgnoredFile(path)
                )
            elif is_link and self.is_within_index(os.path.dirname(os.path.realpath(path))):
                yield IgnoredFile(path)
            else:
                file = FoundFile(path, stat_result, False, sidecar_paths)
                yield file if has_image_extension else _classify_by_header(file, extension if dot else "")


class _ExcludeMatcher:
    """Globs as in rsync: a bare one matches a name, and one with a slash the end of a path."""

    def __init__(self, globs: Sequence[str]) -> None:
        """Compile `globs`. One with a trailing slash matches only directories."""
        slashed_globs = [convert_to_slashes(resolve_glob(glob)) for glob in globs if glob]
        self.rules = [(self.compile_glob(glob.rstrip("/")), glob.endswith("/")) for glob in slashed_globs]

    def __call__(self, path: str) -> bool:
        """Return whether any glob matches the absolute `path`."""
        path = convert_to_slashes(path)
        name = path.rpartition("/")[2]
        return any(
            pattern.match(path if matches_path else name) and (not directories_only or os.path.isdir(path))
            for (pattern, matches_path), directories_only in self.rules
        )

    @staticmethod
    def compile_glob(glob: str) -> tuple[re.Pattern[str], bool]:
        """Return the pattern for `glob`, and whether it applies to the full path instead of the name."""
        matches_path = "/" in glob
        prefix = "*/" if matches_path and not os.path.isabs(glob) else ""
        variants = {glob, glob.replace("**/", ""), glob.replace("[", "[[]")}  # brackets may be part of a name
        pattern = "|".join(fnmatch.translate(prefix + variant) for variant in variants)
        return re.compile(pattern, re.IGNORECASE if system.IS_WINDOWS else 0), matches_path


def _is_within_index(directory: str) -> bool:
    """Return whether `directory` is an index, or is directly inside one, as the segment directory is."""
    return is_index_directory(directory) or is_index_directory(os.path.join(directory, os.pardir))


def _is_link_to_ancestor(link: str) -> bool:
    """Return whether the target of `link` contains `link`, so that following it would add its siblings."""
    return is_under_directory(os.path.realpath(os.path.dirname(link)), os.path.realpath(link))


def _format_stat_error(path: str, error: OSError) -> str:
    """Return the reason to report for `error`, which a stat call on `path` raised."""
    return (
        "a broken link"
        if isinstance(error, FileNotFoundError) and os.path.islink(path)
        else format_os_error(error)
    )


def _classify_by_header(file: FoundFile, extension: str) -> WalkResult:
    """Return `file` if its header is a supported format's, although its lower-case `extension` is not.

    An image in an unsupported format gives a failure, and any other file is ignored.
    """
    try:
        with open(os.open(file.path, system.READ_FLAGS), "rb", buffering=0) as stream:
            header = stream.read(formats.HEADER_BYTES) or b""
    except OSError:
        header = b""
    if formats.has_image_signature(header):
        return file
    reason = formats.explain_unsupported_format(header, extension)
    return WalkFailure(file.path, reason, file.named) if reason else IgnoredFile(file.path)
