"""Freely licensed sample photos, and a few edited copies of them.

They come with scikit-image (the `samples` extra), whose documentation gives each one's license.
"""

from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps

# Our name for each, its loader in skimage.data, and its credit. None of these needs a download.
SAMPLE_PHOTOS = {
    "astronaut": ("astronaut", "NASA, public domain"),
    "bricks": ("brick", "CC0Textures, CC0"),
    "cat": ("chelsea", "Stefan van der Walt, CC0"),
    "cell": ("cell", "Paul Müller and others, CC0"),
    "clock": ("clock", "Stefan van der Walt, public domain"),
    "coffee": ("coffee", "Rachel Michetti, CC0"),
    "galaxies": ("hubble_deep_field", "NASA, public domain"),
    "grass": ("grass", "linolafett, CC0"),
    "gravel": ("gravel", "CC0Textures, CC0"),
    "photographer": ("camera", "Lav Varshney, CC0"),
    "retina": ("retina", "Mikael Häggström, CC0"),
    "rocket": ("rocket", "SpaceX, public domain"),
}


def load_sample_photo(name: str) -> Image.Image:
    """Return the photo `name`, a key of `SAMPLE_PHOTOS`, in RGB."""
    from skimage import data

    return Image.fromarray(getattr(data, SAMPLE_PHOTOS[name][0])()).convert("RGB")


def crop_margins(image: Image.Image, margin: float = 0.1) -> Image.Image:
    """Return `image` with the fraction `margin` of its width or height removed from each edge."""
    x_margin, y_margin = round(image.width * margin), round(image.height * margin)
    return image.crop((x_margin, y_margin, image.width - x_margin, image.height - y_margin))


def write_sample_photos(directory: str | Path) -> Path:
    """Write the samples and edited copies to `directory`. Return the path of a query saved beside it."""
    directory = Path(directory).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    photos = {name: load_sample_photo(name) for name in SAMPLE_PHOTOS}
    photos |= {
        "astronaut-turned": photos["astronaut"].transpose(Image.Transpose.ROTATE_90),
        "cat-small": photos["cat"].reduce(2),
        "cat-gray": ImageOps.grayscale(photos["cat"]),
        "coffee-bright": ImageEnhance.Brightness(photos["coffee"]).enhance(1.3),
        "coffee-small": photos["coffee"].reduce(2),
        "rocket-cropped": crop_margins(photos["rocket"]),
    }
    for name, photo in photos.items():
        photo.save(directory / f"{name}.jpg", quality=90)
    query_path = directory.with_name("cat-cropped-mirrored.jpg")
    ImageOps.mirror(crop_margins(photos["cat"])).save(query_path, quality=75)
    return query_path
