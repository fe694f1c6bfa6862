"""Draw the images in docs/images from real results on the sample photos.

python tools/doc_images.py
"""

import io
import tempfile
from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps
from sample_photos import SAMPLE_PHOTOS, crop_margins, load_sample_photo

import imgindex
from imgindex.plots import figures
from imgindex.plots.sheet import ContactSheet

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
MAX_FILE_BYTES = 150_000


def make_query_images() -> dict[str, Image.Image]:
    """Return edited sample photos, keyed by a description of the edit."""
    return {
        "cropped, mirrored": ImageOps.mirror(crop_margins(load_sample_photo("cat"))),
        "gray, turned": ImageOps.grayscale(load_sample_photo("coffee")).transpose(Image.Transpose.ROTATE_90),
        "brighter, framed": ImageOps.expand(
            ImageEnhance.Brightness(load_sample_photo("rocket")).enhance(1.4), 30, "white"
        ),
    }


def save_quantized_png(image: Image.Image, name: str) -> None:
    """Save `image` as `name` in `OUTPUT_DIRECTORY`, with the largest palette within `MAX_FILE_BYTES`."""
    image = image.convert("RGB")
    for color_count in (256, 192, 128, 96, 64):
        palette = image.quantize(color_count, Image.Quantize.MAXCOVERAGE, kmeans=8)
        image.quantize(palette=palette).save(OUTPUT_DIRECTORY / name, optimize=True)  # only this form dithers
        if (OUTPUT_DIRECTORY / name).stat().st_size < MAX_FILE_BYTES:
            return
    raise SystemExit(f"{name} does not fit in {MAX_FILE_BYTES:,} bytes")


def render_figure(figure: figures.Figure) -> Image.Image:
    """Return `figure` rasterized at 90 dpi."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=90)
    return Image.open(buffer)


def main() -> None:
    """Index the sample photos, and write the contact sheet, mixture and dendrogram images."""
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        imgindex.open(Path(directory, "index"), "a", workers=0) as index,
    ):
        for name in SAMPLE_PHOTOS:
            load_sample_photo(name).save(Path(directory, f"{name}.jpg"), quality=90)
        index.add(directory)
        sheet = ContactSheet(index, side=140)
        for edit, image in make_query_images().items():
            sheet.add(edit, image, index.query(image, k=4))
        save_quantized_png(sheet.draw(), "results.png")
        save_quantized_png(
            render_figure(figures.mixture(index, key=str(Path(directory, "coffee.jpg")))), "mixture.png"
        )
        save_quantized_png(render_figure(figures.dendrogram(index, 5)), "dendrogram.png")


if __name__ == "__main__":
    main()
