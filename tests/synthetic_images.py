"""Seeded synthetic images, so that most tests need no outside data."""

import io

import numpy as np
from PIL import Image, ImageDraw


def make_test_image(seed, size=(96, 64)):
    """Colored shapes on a smooth background. Different seeds give unrelated images."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8))
    image = background.resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for shape in [draw.ellipse, draw.rectangle] * 10:
        center, radius = rng.random(2) * size, rng.uniform(0.03, 0.14, 2) * size
        shape([*(center - radius), *(center + radius)], fill=tuple(rng.integers(0, 256, 3).tolist()))
    return image


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def make_synthetic_photo(seed):
    """Return a synthetic image of shapes with a photograph's texture, determined by `seed`."""
    rng, size = np.random.default_rng(seed), (384, 256)
    texture = sum(
        np.asarray(Image.fromarray(rng.normal(0, 9, (2 * n, 3 * n))).resize(size, Image.Resampling.BICUBIC))
        for n in (6, 12, 24)
    )
    pixels = 0.8 * np.asarray(make_test_image(seed, size)) + 20 + texture[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
