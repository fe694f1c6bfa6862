"""Detects what depends on an image's path: sidecars, paired files, data set labels and managed libraries."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from imgindex.imaging.formats import IMAGE_EXTENSIONS, RAW_EXTENSIONS

# Every pattern matches names that `_normalize_name` has converted.
_IMAGE_EXTENSION = "|".join(sorted(IMAGE_EXTENSIONS))
_VIDEO_EXTENSIONS = {"mov", "mp4", "m4v", "mp", "avi", "mkv"}
# Any other file with an image's name counts as its sidecar, since applications keep inventing extensions.
_INDEPENDENT_EXTENSION = re.compile(
    rf"{'|'.join(sorted(IMAGE_EXTENSIONS - RAW_EXTENSIONS - {'psd', 'psb'}))}|bak|old|orig|tmp"
    r"|part|crdownload|identifier|.*(~|_original)"
)
_FULL_NAME_SIDECAR = re.compile(rf"(.+)(\.(?:{_IMAGE_EXTENSION}))(?:\..*?)?(\(\d+\))?\.[^.]+")
_TAKEOUT_NAME_LENGTH = 46  # Google Takeout truncates a sidecar's name to this, before ".json"
_MANIFEST = re.compile(
    r"\.?picasa\.ini|\.bridge(sort|labelsandratings)|descript\.ion|contents\.json|.+\.(x?html?|webmanifest)"
    r"|_?(metadata|annotations?|labels?|captions?|classes|via_).*\.(csv|tsv|jsonl?|txt|xml)"
)
_MANIFEST_DELIMITER = re.compile(r"""["',;\t\r\n\[\]<>/\\]""")
_SIDECAR_DIRECTORY = re.compile(
    r"raws?|xmp|sidecars?|captureone|settings\d+|nksc_param|silkypix_ds|\.comments|labels?(_2)?|annotations?"
)
_DATASET_IMAGE_DIRECTORY = re.compile(r"(jpeg)?images?(_2)?|imgs?")
_DATASET_MASK_DIRECTORY = re.compile(r"masks?|labels?|annotations?|segmentation\w*|trimaps|gt|ground_?truth")
_BUNDLE = re.compile(
    r".+\.(photos?library|migratedphotolibrary|aplibrary|migratedaplibrary|apvault|lrdata|lrlibrary"
    r"|lrcat-data|cocatalog|imovielibrary|fcpbundle|tvlibrary|musiclibrary|library|app|appex|bundle|framework"
    r"|plugin|xcassets|iconset|rtfd|pages|key|numbers|textbundle|scriv|epub|dtbase2|sparsebundle)"
    r"|iphoto library|photo booth library|backups\.backupdb|\.picasaoriginals|\.git"
    r"|node_modules|site-packages"
)
# In the name of an extended attribute of KDE, GNOME or the Finder.
_TAG_ATTRIBUTE = re.compile(rb"tags|rating|comment|label|keyword|ResourceFork", re.IGNORECASE)
_PAGE_RESOURCES = re.compile(r"(.+)[-_.](files?|dateien|fichiers|archivos|arquivos|bestanden|pliki|filer)")


@dataclass
class _DirectoryListing:
    """One directory's entries. Each mapping goes from a normalized name or stem to an entry's real name."""

    companions: dict[str, str] = field(default_factory=dict)  # by the name or stem that each refers to
    images: dict[str, str] = field(default_factory=dict)  # by stem
    subdirectories: dict[str, str] = field(default_factory=dict)  # only those of sidecars and data sets


class DependentFinder:
    """Finds what would break if a file were deleted. It caches listings, so use one per operation."""

    def __init__(self) -> None:
        self._list_directory = cache(_list_directory)
        self._directory_reasons: dict[Path, str | None] = {}
        self._related_files: dict[Path, list[tuple[Path, dict[str, str]]]] = {}

    def find_dependency(self, path: str) -> str | None:
        """Return a one-line reason, such as "has the sidecar a.jpg.xmp", if something depends on `path`."""
        try:
            aliases = dict.fromkeys([os.path.abspath(path), os.path.realpath(path)])
            return next(filter(None, (self._check_path(Path(alias)) for alias in aliases)), None)
        except OSError as error:
            return f"may have a sidecar: cannot read {error.filename} ({error.strerror})"

    def _check_path(self, path: Path) -> str | None:
        """As `find_dependency`, for `path` alone and not its link target. Raises OSError."""
        directory, name = path.parent, _normalize_name(path.name)
        if reason := self._find_enclosing_bundle(directory):
            return reason
        if _has_file_manager_tags(path):
            return "has a file manager's tags or comment"
        if directory not in self._related_files:
            self._related_files[directory] = list(self._list_related_files(directory))
        keys = name, name.rpartition(".")[0] or name, name[:_TAKEOUT_NAME_LENGTH]
        for related_directory, names in self._related_files[directory]:
            for key in keys:
                # A RAW file is listed as the companion of its own stem.
                if key in names and (companion := related_directory / names[key]) != path:
                    return _describe_companion(os.path.relpath(companion, directory))
        return None

    def _find_enclosing_bundle(self, directory: Path) -> str | None:
        """Return a reason if `directory` or an ancestor belongs to an application or a saved web page."""
        if directory == directory.parent:
            return None
        if directory not in self._directory_reasons:
            reason, name = self._find_enclosing_bundle(directory.parent), _normalize_name(directory.name)
            if not reason and (_BUNDLE.fullmatch(name) or os.path.exists(directory / ".immich")):
                reason = f"is inside {directory.name}"
            if not reason and (match := _PAGE_RESOURCES.fullmatch(name)):
                page = self._list_directory(directory.parent).companions.get(match[1])
                reason = page and f"is a resource of {page}"
            self._directory_reasons[directory] = reason
        return self._directory_reasons[directory]

    def _list_related_files(self, directory: Path) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield each directory that may hold companions of the images in `directory`, with their names."""
        yield from self._list_companions(directory)
        for ancestor in (directory, *directory.parents[:2]):  # images/train/a.jpg has labels/train/a.txt
            siblings = {}
            with suppress(PermissionError):  # an ancestor may allow only traversal, as /home often does
                siblings = self._list_directory(ancestor.parent).subdirectories
            own_name = _normalize_name(ancestor.name)
            for name, real_name in siblings.items():
                parallel = ancestor.parent / real_name / directory.relative_to(ancestor)
                if real_name == ancestor.name or not parallel.is_dir():
                    continue
                if _SIDECAR_DIRECTORY.fullmatch(name):
                    yield parallel, self._list_directory(parallel).companions
                if _is_image_and_mask(own_name, name) or _is_image_and_mask(name, own_name):
                    yield parallel, self._list_directory(parallel).images

    def _list_companions(self, directory: Path, depth: int = 2) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield the companions in `directory`, and in sidecar directories up to `depth` levels below it."""
        listing = self._list_directory(directory)
        yield directory, listing.companions
        for name, real_name in listing.subdirectories.items():
            if depth and _SIDECAR_DIRECTORY.fullmatch(name):
                yield from self._list_companions(directory / real_name, depth - 1)


def _has_file_manager_tags(path: Path) -> bool:
    """Return whether `path` has descriptive extended attributes, on itself or in an AppleDouble file."""
    names = b""
    with suppress(OSError, AttributeError):  # the file system or the operating system may have none
        names = os.fsencode(" ".join(name for name in os.listxattr(path) if name.startswith("user.")))
    if os.path.isfile(apple_double := path.with_name(f"._{path.name}")):
        names += apple_double.read_bytes()
    return _TAG_ATTRIBUTE.search(names) is not None


def _normalize_name(name: str) -> str:
    """Return the file `name` in a form that ignores letter case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_image_and_mask(first_name: str, second_name: str) -> bool:
    """Return whether `first_name` names a data set's image directory, and `second_name` its masks'."""
    return bool(
        _DATASET_IMAGE_DIRECTORY.fullmatch(first_name) and _DATASET_MASK_DIRECTORY.fullmatch(second_name)
    )


def _list_directory(directory: Path) -> _DirectoryListing:
    """Read `directory` once. Raises OSError."""
    listing = _DirectoryListing()
    with os.scandir(directory) as iterator:
        # RAW files come first, so that another companion of the same stem replaces them.
        entries = sorted(
            iterator, key=lambda entry: (_get_extension(entry.name) not in RAW_EXTENSIONS, entry.name)
        )
    for entry in entries:
        name = _normalize_name(entry.name)
        stem, _, extension = name.rpartition(".")
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            patterns = _SIDECAR_DIRECTORY, _DATASET_IMAGE_DIRECTORY, _DATASET_MASK_DIRECTORY
            if any(pattern.fullmatch(name) for pattern in patterns):
                listing.subdirectories[name] = entry.name
        elif _INDEPENDENT_EXTENSION.fullmatch(extension):
            listing.images[stem] = entry.name
        else:
            listing.companions.update(dict.fromkeys(_list_referenced_names(name), entry.name))
            if _MANIFEST.fullmatch(name) and entry.is_file():
                listing.companions.update(dict.fromkeys(_read_manifest_names(entry.path), entry.name))
    return listing


def _list_referenced_names(name: str) -> Iterator[str]:
    """Yield the image names and stems to which a companion file called `name` may belong."""
    stem, _, extension = name.rpartition(".")
    yield stem
    if match := _FULL_NAME_SIDECAR.fullmatch(name):  # a.jpg.aux.xml; Takeout's a.jpg(1).json is for a(1).jpg
        image_stem, image_extension, counter = match.groups("")
        yield image_stem + counter + image_extension
        if extension == "json" and not counter:
            yield f"{image_stem}-edited{image_extension}"
        if extension == "xmp":  # darktable's versions of a.jpg are a_01.jpg.xmp and so on
            yield re.sub(r"_\d\d$", "", image_stem) + image_extension
    if extension == "aae":  # Apple's IMG_O0001.AAE is for IMG_0001, and IMG_0001.AAE for IMG_E0001 too
        yield from (re.sub(r"^img_o?", prefix, stem) for prefix in ("img_", "img_e"))


def _read_manifest_names(path: str) -> Iterator[str]:
    """Yield the normalized image names that the text file at `path` mentions."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for line in file:
            for value in _MANIFEST_DELIMITER.split(_normalize_name(line)):
                yield from (
                    name
                    for name in (value.strip(), *value.replace("=", " ").split())
                    if _get_extension(name) in IMAGE_EXTENSIONS
                )


def _get_extension(name: str) -> str:
    """Return what follows the last dot of the file `name`, in lower case."""
    return name.rpartition(".")[2].lower()


def _describe_companion(relative_path: str) -> str:
    """Return the reason to keep an image that has a companion file at `relative_path`."""
    extension = _get_extension(relative_path)
    if extension in RAW_EXTENSIONS:
        return f"belongs to the RAW file {relative_path}"
    if extension in _VIDEO_EXTENSIONS:
        return f"belongs to the video {relative_path}"
    if extension in IMAGE_EXTENSIONS:
        return f"is paired with {relative_path}"
    if _MANIFEST.fullmatch(_normalize_name(os.path.basename(relative_path))):
        return f"is listed in {relative_path}"
    return f"has the sidecar {relative_path}"
