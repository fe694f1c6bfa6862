"""Contact sheets: each query beside its ranked matches, each group of duplicates, or outliers."""

import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from imgindex.core.arguments import validate_arguments
from imgindex.core.errors import ImageError, MissingExtraError, UsageError
from imgindex.core.reports import Outlier
from imgindex.core.results import Group, Match, Member
from imgindex.core.type_aliases import ImageLike
from imgindex.formatting.escaping import escape_unprintable
from imgindex.formatting.labels import abbreviate_key
from imgindex.index import Index
from imgindex.plots import output_files, thumbnails

SHEET_SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_SHEET_ROWS = 100  # about 20,000 pixels, beyond which image viewers fail
MAX_TILE_SIDE = 4096
TILE_GAP, CAPTION_HEIGHT, LINE_HEIGHT = 14, 42, 17  # pixels
BACKGROUND_COLOR, TILE_COLOR, DIVIDER_COLOR = "#ffffff", "#f1f0ed", "#d8d6d0"
TEXT_COLOR, MUTED_COLOR = "#1f2328", "#656d76"
RELATION_COLORS = {"identical": "#1a7f37", "copy": "#0b62c4", "similar": MUTED_COLOR}
STATUS_COLORS = {"keep": "#1a7f37", "redundant": "#cf222e", "unverified": "#9a6700"}
DETAIL_LINE_COUNT = 4  # below a group member's name: its directory, then its reason


@dataclass(frozen=True)
class _Tile:
    """One cell of a sheet: a thumbnail above its caption (in `color`), name and detail lines."""

    thumbnail: Image.Image | None
    name: str
    caption: str
    color: str = MUTED_COLOR
    detail_lines: tuple[str, ...] = ()


class ContactSheet:
    """`add` each query's matches or `add_group` each group of duplicates, then `save` or `draw` it."""

    @validate_arguments
    def __init__(self, index: Index, *, side: int = 160, columns: int = 10) -> None:
        """Start an empty sheet for `index`, with `side`-pixel tiles and up to `columns` matches per row."""
        if not 1 <= side <= MAX_TILE_SIDE or columns < 1:
            raise UsageError(
                f"side must be from 1 to {MAX_TILE_SIDE}, and columns at least 1, "
                f"got side={side}, columns={columns}"
            )
        self._index, self._side, self._column_count = index, side, columns
        self._sections: list[tuple[_Tile, list[_Tile]]] = []
        self._row_count = 0
        self._caption_height = CAPTION_HEIGHT
        self.is_truncated = False  # whether tiles were omitted

    @validate_arguments
    def add(self, name: str, image: ImageLike | None, matches: Sequence[Match]) -> None:
        """Start a row with the query `image`, labeled `name`, followed by its `matches`.

        If `image` is None, `name` is a key of the index. Tiles beyond `MAX_SHEET_ROWS` are omitted.
        """
        error = getattr(matches, "error", None)  # a slice of `Matches` is a plain list
        matches = list(matches)
        tile_count = self._reserve_tiles(max(len(matches), 1))
        if not tile_count:
            return
        tiles = [
            _Tile(
                thumbnails.load_key_thumbnail(self._index, match.key, self._side),
                match.key,
                f"{rank}. {match.relation}  {match.distance:.2f}",
                RELATION_COLORS[match.relation],
            )
            for rank, match in enumerate(matches[:tile_count], 1)
        ]
        first_tile = _Tile(
            None if error else self._load_query_thumbnail(name, image), name, "query", TEXT_COLOR
        )
        tiles = tiles or [_Tile(None, "", "unreadable" if error else "no matches")]
        self._sections.append((first_tile, tiles))

    @validate_arguments
    def add_group(self, group: Group) -> None:
        """Start a row with the first member of `group`, followed by the others."""
        if tile_count := self._reserve_tiles(len(group.members) - 1):
            primary_tile, *tiles = map(self._make_member_tile, group.members[: 1 + tile_count])
            self._sections.append((primary_tile, tiles))
            self._caption_height = CAPTION_HEIGHT + DETAIL_LINE_COUNT * LINE_HEIGHT

    @validate_arguments
    def add_outliers(self, outliers: Sequence[Outlier]) -> None:
        """Add rows of `outliers` in rank order, each with its score and any labels."""
        outliers = list(outliers)
        tiles = [
            _Tile(
                thumbnails.load_key_thumbnail(self._index, outlier.key, self._side),
                outlier.key,
                f"{rank}. score {outlier.score:.2f}",
                TEXT_COLOR,
                ()
                if outlier.label is None
                else (
                    self._shorten_line(f"label: {outlier.label}"),
                    self._shorten_line(f"suggested: {outlier.suggested_label}"),
                ),
            )
            for rank, outlier in enumerate(outliers[: self._reserve_tiles(max(len(outliers), 1))], 1)
        ]
        if tiles or not outliers:
            tiles = tiles or [_Tile(None, "", "none")]
            self._sections.append((_Tile(None, "", "outliers", TEXT_COLOR), tiles))
            self._caption_height = max(
                self._caption_height, CAPTION_HEIGHT + len(tiles[0].detail_lines) * LINE_HEIGHT
            )

    def draw(self) -> Image.Image:
        """Return the sheet as an RGB image."""
        x_step, y_step = self._side + TILE_GAP, self._side + self._caption_height + TILE_GAP
        column_count = min(self._column_count, max((len(tiles) for _, tiles in self._sections), default=0))
        sheet = Image.new(
            "RGB",
            (2 * TILE_GAP + x_step * (1 + column_count), TILE_GAP + y_step * self._row_count),
            BACKGROUND_COLOR,
        )
        top = TILE_GAP
        for first_tile, tiles in self._sections:
            self._draw_tile(sheet, first_tile, TILE_GAP, top)
            for position, tile in enumerate(tiles):
                row, column = divmod(position, column_count)
                self._draw_tile(sheet, tile, 2 * TILE_GAP + x_step * (1 + column), top + y_step * row)
            bottom = top + y_step * math.ceil(len(tiles) / column_count)
            ImageDraw.Draw(sheet).line(
                [(TILE_GAP + x_step, top), (TILE_GAP + x_step, bottom - TILE_GAP - 4)], DIVIDER_COLOR
            )
            top = bottom
        return sheet

    @validate_arguments
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sheet to `path` (PNG or JPEG). Overwrites only a file that imgindex drew."""
        output_files.check_output_path(Path(path), SHEET_SUFFIXES)
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("Software", output_files.CREATOR_TAG)
        self.draw().save(path, pnginfo=png_info, comment=output_files.CREATOR_TAG, quality=90)

    def _reserve_tiles(self, tile_count: int) -> int:
        """Reserve rows for `tile_count` tiles after a row's first, and return how many of them fit."""
        reserved_count = min(tile_count, (MAX_SHEET_ROWS - self._row_count) * self._column_count)
        self.is_truncated |= reserved_count < tile_count
        self._row_count += math.ceil(reserved_count / self._column_count)
        return reserved_count

    def _make_member_tile(self, member: Member) -> _Tile:
        """Return the tile of the group `member`, with its directory and reason shortened to fit."""
        directory = escape_unprintable(os.path.dirname(member.key))
        suffixes = (f"…{directory[-length:]}" for length in range(min(60, len(directory)), 0, -1))
        directory_line = next((line for line in (directory, *suffixes) if self._fits_tile(line)), "")
        wrappings = (
            textwrap.wrap(
                escape_unprintable(member.reason), width, max_lines=DETAIL_LINE_COUNT - 1, placeholder="…"
            )
            for width in range(60, 1, -1)
        )
        reason_lines = next((lines for lines in wrappings if all(map(self._fits_tile, lines))), [])
        return _Tile(
            thumbnails.load_key_thumbnail(self._index, member.key, self._side),
            member.key,
            f"{member.status}  {member.width}x{member.height}",
            STATUS_COLORS[member.status],
            (directory_line, *reason_lines),
        )

    def _shorten_line(self, text: str) -> str:
        """Return `text` escaped, and truncated to the width of a tile."""
        text = escape_unprintable(text[:200])
        prefixes = (f"{text[:length]}…" for length in range(len(text), 0, -1))
        return next((line for line in (text, *prefixes) if self._fits_tile(line)), "")

    def _fits_tile(self, text: str) -> bool:
        """Return whether `text`, when rendered, is no wider than a tile."""
        return _load_font().getlength(text) <= self._side

    def _load_query_thumbnail(self, name: str, image: ImageLike | None) -> Image.Image | None:
        """Return a thumbnail of `image`, or of the key `name` if `image` is None. None if it
        is unreadable.
        """
        if image is None:
            return thumbnails.load_key_thumbnail(self._index, name, self._side)
        try:
            return thumbnails.make_image_thumbnail(image, self._side)
        except ImageError, MissingExtraError:  # changed since the query, or found by its digest alone
            return None

    def _draw_tile(self, sheet: Image.Image, tile: _Tile, left: int, top: int) -> None:
        """Draw `tile` on `sheet`, with its top left corner at pixel (`left`, `top`)."""
        side = self._side
        sheet.paste(TILE_COLOR, (left, top, left + side, top + side))
        if tile.thumbnail:
            sheet.paste(ImageOps.pad(tile.thumbnail, (side, side), color=TILE_COLOR), (left, top))
        drawing, font = ImageDraw.Draw(sheet), _load_font()
        names = (abbreviate_key(tile.name, length) for length in range(60, 2, -1))
        name = next((name for name in names if self._fits_tile(name)), "")
        drawing.text((left, top + side + 5), tile.caption, tile.color, font)
        for line_number, line in enumerate((name, *tile.detail_lines), 1):
            drawing.text((left, top + side + 5 + line_number * LINE_HEIGHT), line, MUTED_COLOR, font)


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the caption font. A system font is preferred, as Pillow's has little beyond ASCII."""
    for name in ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf"):
        try:
            return ImageFont.truetype(name, 12)
        except OSError:
            continue
    return ImageFont.load_default(13)
