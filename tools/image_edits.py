"""Images for the quality benchmark: edits that produce a copy, and hard negatives that must not match.

An edit takes an RGB `image` and a NumPy generator `rng`. A hard negative takes a `photo`, which some ignore,
and two generators: images with the same `layout_rng` and a different `content_rng` are similar but not
copies.
"""

import io
import math
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

WORDS = ["summer", "harbor", "when", "the", "light", "finally", "returns", "photo", "north", "archive"]


def encode_lossy(image, format="JPEG", quality=85, **options):
    """Return the bytes of `image` saved in the Pillow `format` at `quality`, with other save `options`."""
    buffer = io.BytesIO()
    image.save(buffer, format, quality=quality, **options)
    return buffer.getvalue()


def reencode_image(image, rng, format, quality=85):
    """Return `image` after a round trip through `format` at `quality`. `rng` is unused."""
    return Image.open(io.BytesIO(encode_lossy(image, format, quality))).convert("RGB")


def resize_image(image, rng, scale_x, scale_y=None):
    """Return `image` scaled by `scale_x` and `scale_y`, which defaults to `scale_x`. `rng` is unused."""
    size = (max(round(image.width * scale_x), 1), max(round(image.height * (scale_y or scale_x)), 1))
    return image.resize(size, Image.Resampling.LANCZOS)


def reorient_image(image, rng):
    """Return `image` in one of the seven other orientations, chosen by `rng`."""
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def enhance_image(image, rng, enhancer_class, factor):
    """Return `image` adjusted by `factor` with `enhancer_class`, from `ImageEnhance`. `rng` is unused."""
    return enhancer_class(image).enhance(factor)


def tint_image(image, rng):
    """Return `image` with channel gains of 1.15, 1 and 0.8, in an order chosen by `rng`."""
    gains = rng.permutation([1.15, 1.0, 0.8])
    return image.point([min(round(value * gain), 255) for gain in gains for value in range(256)])


def crop_image(image, rng, area, reshape=False):
    """Return a crop of the fraction `area` of `image`, placed by `rng`. `reshape` varies the aspect ratio."""
    scale_x = area ** rng.random() if reshape else math.sqrt(area)
    width, height = round(image.width * scale_x), round(image.height * area / scale_x)
    left, top = rng.integers([image.width - width + 1, image.height - height + 1]).tolist()
    return image.crop((left, top, left + width, top + height))


def rotate_image(image, rng, degrees, expand=False):
    """Return `image` rotated by `degrees` in a direction chosen by `rng`. `expand` enlarges the canvas."""
    return image.rotate(degrees * rng.choice([-1, 1]), Image.Resampling.BICUBIC, expand)


def add_black_bars(image, rng):
    """Return `image` with black bars of 20% of its height above and below. `rng` is unused."""
    return ImageOps.expand(image, (0, round(0.2 * image.height)), "black")


def add_border(image, rng):
    """Return `image` with a border whose color and width are chosen by `rng`."""
    color = ["white", "black", "navy", "wheat"][rng.integers(4)]
    return ImageOps.expand(image, round(rng.uniform(0.03, 0.12) * min(image.size)), color)


def _draw_words(image, rng, center, height, word_count, **style):
    """Draw `word_count` words chosen by `rng` on `image`, in place, and return it.

    `center` (x, y) is relative to its size, and `height` to its shorter side. `style` is passed to
    `ImageDraw.text`.
    """
    font = ImageFont.load_default(max(height * min(image.size), 4))
    position = (center[0] * image.width, center[1] * image.height)
    ImageDraw.Draw(image).text(
        position, " ".join(rng.choice(WORDS, word_count)), font=font, anchor="mm", **style
    )
    return image


def add_caption(image, rng):
    """Return `image` with black words, chosen by `rng`, on a white strip over its lowest 18%."""
    image = image.copy()
    image.paste("white", (0, round(0.82 * image.height), *image.size))
    return _draw_words(image, rng, (0.5, 0.91), 0.09, 3, fill="black")


def add_subtitle(image, rng):
    """Return `image` with outlined white words, chosen by `rng`, near its top or bottom."""
    outline = {"stroke_width": max(min(image.size) // 150, 1), "stroke_fill": "black"}
    return _draw_words(image.copy(), rng, (0.5, rng.choice([0.1, 0.9])), 0.1, 3, fill="white", **outline)


def add_watermark(image, rng):
    """Return `image` with half-transparent white words, chosen and placed by `rng`."""
    mask = _draw_words(Image.new("L", image.size), rng, rng.uniform(0.25, 0.85, 2), 0.13, 2, fill=128)
    return Image.composite(Image.new("RGB", image.size, "white"), image, mask)


def distort_image(image, rng, skew=0.0, perspective=0.0):
    """Return `image` sheared by the slope `skew`, with each corner moved at random by `rng`.

    `perspective` is the standard deviation of that movement, as a fraction of each side.
    """
    corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)], float)
    sources = corners + rng.normal(0, perspective, (4, 2))
    sources[:, 0] += skew * (corners[:, 1] - 0.5) * image.height / image.width
    rows = []
    for (x, y), (u, v) in zip(corners * image.size, sources * image.size, strict=True):
        rows += [(x, y, 1, 0, 0, 0, -u * x, -u * y), (0, 0, 0, x, y, 1, -v * x, -v * y)]
    coefficients = np.linalg.solve(rows, (sources * image.size).ravel())
    return image.transform(
        image.size, Image.Transform.PERSPECTIVE, coefficients.tolist(), Image.Resampling.BICUBIC
    )


def add_sticker(image, rng):
    """Return `image` under a yellow disk with a word, 35% of its shorter side wide, placed by `rng`."""
    image, center = image.copy(), rng.uniform(0.25, 0.75, 2)
    ImageDraw.Draw(image).circle((center * image.size).tolist(), 0.175 * min(image.size), "gold")
    return _draw_words(image, rng, center, 0.08, 1, fill="black")


def add_large_text(image, rng):
    """Return `image` with red words, 22% of its shorter side high, chosen and placed by `rng`."""
    return _draw_words(image.copy(), rng, (0.5, rng.uniform(0.2, 0.8)), 0.22, 2, fill="red", stroke_width=1)


def add_tiled_watermark(image, rng):
    """Return `image` with a grid of half-transparent white words, chosen by `rng`."""
    mask = Image.new("L", image.size)
    for column, row in np.ndindex(4, 6):
        _draw_words(mask, rng, ((column + 0.25 + row % 2 / 2) / 4, (row + 0.5) / 6), 0.07, 1, fill=110)
    return Image.composite(Image.new("RGB", image.size, "white"), image, mask)


def chain_edits(*edits):
    """Return an edit that applies `edits` in order."""

    def apply_edits(image, rng):
        """Return `image` after each edit, all of which draw from `rng`."""
        for step in edits:
            image = step(image, rng)
        return image

    return apply_edits


# These produce near-duplicates, which `duplicates` groups by default.
NEAR_DUPLICATE_EDITS = {
    "quarter size, JPEG 30": chain_edits(
        partial(resize_image, scale_x=0.25), partial(reencode_image, format="JPEG", quality=30)
    ),
    "half size": partial(resize_image, scale_x=0.5),
    "JPEG 30": partial(reencode_image, format="JPEG", quality=30),
    "WebP": partial(reencode_image, format="WEBP", quality=60),
    "GIF": partial(reencode_image, format="GIF"),
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "turned": reorient_image,
}
ALTERING_EDITS = {
    "brightness x1.4": partial(enhance_image, enhancer_class=ImageEnhance.Brightness, factor=1.4),
    "brightness x0.7": partial(enhance_image, enhancer_class=ImageEnhance.Brightness, factor=0.7),
    "contrast x1.4": partial(enhance_image, enhancer_class=ImageEnhance.Contrast, factor=1.4),
    "tint": tint_image,
    "gray": lambda image, rng: image.convert("L").convert("RGB"),
    "blur, radius 4": lambda image, rng: image.filter(ImageFilter.GaussianBlur(4)),
    "caption": add_caption,
    "subtitle": add_subtitle,
    "watermark": add_watermark,
    "black bars": add_black_bars,
    "border": add_border,
    "stretched": partial(resize_image, scale_x=0.7, scale_y=1.0),
    "rotated 5 degrees": partial(rotate_image, degrees=5),
    "rotated 3, uncropped": partial(rotate_image, degrees=3, expand=True),
    "crop to 90%": partial(crop_image, area=0.9),
    "crop to 70%": partial(crop_image, area=0.7),
    "crop to 50%": partial(crop_image, area=0.5),
    "crop to 50%, reshaped": partial(crop_image, area=0.5, reshape=True),
    "rotated 30 degrees": partial(rotate_image, degrees=30),
    "perspective": partial(distort_image, perspective=0.06),
    "sticker": add_sticker,
    "large text": add_large_text,
    "tiled watermark": add_tiled_watermark,
}
EDITS = NEAR_DUPLICATE_EDITS | ALTERING_EDITS
EDITS |= {
    f"{first} + {second}": chain_edits(EDITS[first], EDITS[second])
    for first, second in [
        ("crop to 70%", "half size"),
        ("crop to 70%", "turned"),
        ("crop to 70%", "brightness x1.4"),
        ("crop to 70%", "caption"),
        ("crop to 70%", "border"),
        ("rotated 5 degrees", "crop to 70%"),
        ("gray", "contrast x1.4"),
        ("mirrored", "black bars"),
        ("watermark", "half size"),
        ("caption", "JPEG 30"),
    ]
}

# A descriptor lookup alone often misses these. The default query also verifies the most similar images.
HARD_EDITS = {"crop to 25%": partial(crop_image, area=0.25), "skew": partial(distort_image, skew=0.3)}

# The eleven that the headline figure averages.
HEADLINE_EDITS = [
    "quarter size, JPEG 30",
    "brightness x1.4",
    "gray",
    "blur, radius 4",
    "caption",
    "black bars",
    "mirrored",
    "rotated 5 degrees",
    "crop to 90%",
    "crop to 70%",
    "crop to 50%",
]


def _pick_color(rng, low=0, high=256):
    """Return an RGB tuple from `rng`, with channels in [`low`, `high`)."""
    return tuple(rng.integers(low, high, 3).tolist())


def _draw_text_line(draw, rng, position, width, size, fill="black"):
    """Draw letters from `rng` with `draw` at `position`, `width` pixels wide, in font `size` and color
    `fill`.
    """
    font = ImageFont.load_default(size)
    letters = "".join(rng.choice(list("eeettaaooiinnsshrdlcumwfgypbvk      "), int(2.4 * width / size)))
    text = letters[: int(len(letters) * width / max(font.getlength(letters), width))]
    draw.text(position, text, fill, font)


def make_page(photo, layout_rng, content_rng, changed_fraction=1.0):
    """Return a page of text styled by `layout_rng`, whose last `changed_fraction` is from `content_rng`."""
    image, size = Image.new("RGB", (850, 1100), "white"), int(layout_rng.integers(11, 20))
    draw, tops = ImageDraw.Draw(image), range(100, 1000, round(1.4 * size))
    for number, top in enumerate(tops):
        if layout_rng.random() > 0.12:
            _draw_text_line(
                draw,
                content_rng if number >= (1 - changed_fraction) * len(tops) else layout_rng,
                (90, top),
                670,
                size,
            )
    return image


def make_scan(photo, layout_rng, content_rng):
    """Return a page with uneven lighting from `layout_rng`, and text and a slight skew from `content_rng`."""
    paper = Image.fromarray(layout_rng.integers(170, 250, (3, 3), np.uint8)).resize(
        (850, 1100), Image.Resampling.BICUBIC
    )
    ink = ImageOps.invert(make_page(photo, layout_rng, content_rng).convert("L")).rotate(
        content_rng.uniform(-0.4, 0.4), Image.Resampling.BICUBIC
    )
    paper.paste(30, mask=ink)
    return paper.convert("RGB")


def make_screenshot(photo, layout_rng, content_rng, changed_line_count=20):
    """Return a window from `layout_rng` with `photo`, and `changed_line_count` lines from `content_rng`."""
    background, foreground = ("white", "black") if layout_rng.random() < 0.6 else ("#202124", "#ddd")
    image = Image.new("RGB", (1280, 800), background)
    image.paste(_pick_color(layout_rng), (0, 0, 1280, 60))
    image.paste(_pick_color(layout_rng, 90, 200), (0, 60, 220, 800))
    image.paste(photo.resize((300, 220)), (950, 100))
    draw, first = ImageDraw.Draw(image), layout_rng.integers(21 - changed_line_count)
    for number in range(20):
        _draw_text_line(
            draw, layout_rng, (20, 90 + 34 * number), layout_rng.integers(60, 180), 15, foreground
        )
        text_rng = content_rng if first <= number < first + changed_line_count else layout_rng
        _draw_text_line(
            draw, text_rng, (260, 100 + 32 * number), layout_rng.integers(400, 660), 17, foreground
        )
    return image


def make_chat(photo, layout_rng, content_rng):
    """Return a phone chat from `layout_rng`, whose last message is from `content_rng`."""
    image = Image.new("RGB", (585, 1266), _pick_color(layout_rng, 225))
    image.paste(_pick_color(layout_rng, 0, 150), (0, 0, 585, 130))
    draw, last = ImageDraw.Draw(image), layout_rng.integers(5, 11)
    for number in range(last + 1):
        left, top, width = layout_rng.choice([20, 160]), 160 + 95 * number, layout_rng.integers(250, 400)
        draw.rounded_rectangle((left, top, left + width, top + 70), 20, "white" if left == 20 else "#bfe8b0")
        _draw_text_line(
            draw, content_rng if number == last else layout_rng, (left + 15, top + 20), width - 30, 25
        )
    return image


def make_slide(photo, layout_rng, content_rng):
    """Return a slide from `layout_rng` with a title, `photo` and 0 to 5 bullets, as `content_rng` chooses."""
    image = Image.new("RGB", (960, 540), _pick_color(layout_rng, 215))
    image.paste(photo.resize((360, 300)), (570, 170))
    draw = ImageDraw.Draw(image)
    _draw_text_line(draw, layout_rng, (50, 40), 700, 48, _pick_color(layout_rng, 0, 120))
    for number in range(content_rng.integers(6)):
        _draw_text_line(draw, layout_rng, (60, 170 + 55 * number), 450, 26)
    return image


def make_chart(photo, layout_rng, content_rng):
    """Return a line chart with labels from `layout_rng` and data from `content_rng`."""
    image = Image.new("RGB", (640, 480), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((70, 50, 600, 420), outline="black", width=2)
    _draw_text_line(draw, layout_rng, (180, 15), 300, 20)
    for top in range(50, 421, 74):
        _draw_text_line(draw, layout_rng, (25, top - 8), 40, 14)
    heights = 235 + np.cumsum(content_rng.normal(0, 15, 40)).clip(-180, 180)
    draw.line(
        np.column_stack([np.linspace(70, 600, 40), heights]).ravel().tolist(),
        _pick_color(layout_rng, 0, 200),
        2,
    )
    return image


def make_icon(photo, layout_rng, content_rng):
    """Return a one-color disk from `layout_rng`, with a glyph from `content_rng` only in its alpha."""
    alpha = Image.new("L", (128, 128))
    draw = ImageDraw.Draw(alpha)
    draw.ellipse((6, 6, 121, 121), 255)
    glyph = content_rng.choice(list("AEGHKRSTWX2345&?#%@"))
    draw.text(
        (64, 64), glyph, 0, ImageFont.load_default(int(layout_rng.integers(40, 90))), "mm", stroke_width=1
    )
    image = Image.new("RGB", alpha.size, ["black", "white", "teal"][layout_rng.integers(3)])
    image.putalpha(alpha)
    return image


def make_drawing(photo, layout_rng, content_rng):
    """Return a few strokes from `content_rng` on a light and dark background from `layout_rng`."""
    image = Image.new("RGB", (600, 400), _pick_color(layout_rng, 220))
    image.paste(_pick_color(layout_rng, 0, 60), (0, int(layout_rng.integers(150, 300)), 600, 400))
    for _ in range(layout_rng.integers(1, 5)):
        ImageDraw.Draw(image).line((content_rng.random((4, 2)) * image.size).ravel().tolist(), "gray", 3)
    return image


def make_burst_frame(photo, layout_rng, content_rng, size=0.25, shake=0.0):
    """Return `photo` with a subject from `layout_rng`, displaced by `content_rng`.

    `size` is the subject's fraction of the height, and `shake` the camera's movement as a fraction of the
    frame.
    """
    image = photo.resize((600, 400))
    width, height = round(240 * size), round(400 * size)
    subject = crop_image(photo, layout_rng, 0.1).rotate(180).resize((width, height))
    subject = Image.blend(subject, Image.new("RGB", subject.size, _pick_color(layout_rng)), 0.5)
    outline = Image.new("L", subject.size)
    ImageDraw.Draw(outline).ellipse((0, 0, width, height), 255)
    center = layout_rng.uniform(0.3, 0.6, 2) * image.size + content_rng.uniform(-1, 1, 2) * (
        width,
        height / 4,
    )
    image.paste(subject, center.astype(int).tolist(), outline)
    left, top = content_rng.uniform(0, shake, 2) * image.size
    box = (left, top, left + 600 * (1 - shake), top + 400 * (1 - shake))
    return enhance_image(
        image.resize(image.size, box=box), None, ImageEnhance.Brightness, 1 + content_rng.normal(0, shake)
    )


def make_crossing_frame(photo, layout_rng, content_rng):
    """Return `photo` with a plain subject from `layout_rng`, at a horizontal position from `content_rng`.

    The difference between two frames has the shape of a line of text.
    """
    image = photo.resize((600, 400))
    height = layout_rng.uniform(40, 130)
    width, top = height * layout_rng.uniform(0.5, 2), layout_rng.uniform(0, 400 - height)
    left = content_rng.uniform(0, 600 - width)
    ImageDraw.Draw(image).ellipse((left, top, left + width, top + height), _pick_color(layout_rng))
    return image


def make_flat_color(photo, layout_rng, content_rng):
    """Return a flat color from `layout_rng`, offset by `content_rng` in steps of four levels per channel."""
    return Image.new(
        "RGB",
        (300, 200),
        tuple((_pick_color(layout_rng, 0, 216) + 4 * content_rng.integers(0, 10, 3)).tolist()),
    )


def make_gradient(photo, layout_rng, content_rng):
    """Return a vertical gradient between two colors from `content_rng`."""
    end_colors = Image.fromarray(content_rng.integers(0, 256, (2, 1, 3), np.uint8))
    return end_colors.resize((600, 400), Image.Resampling.BILINEAR)


def make_sky(photo, layout_rng, content_rng):
    """Return a fixed gradient with faint clouds from `content_rng`, whose opacity is from `layout_rng`."""
    end_colors = Image.fromarray(np.array([[(60, 110, 200)], [(170, 200, 235)]], np.uint8))
    image = end_colors.resize((600, 400), Image.Resampling.BILINEAR)
    clouds = Image.fromarray(content_rng.integers(0, layout_rng.integers(20, 90), (5, 6), np.uint8))
    image.paste("white", mask=clouds.resize(image.size, Image.Resampling.BICUBIC))
    return image


HARD_NEGATIVES = {
    "pages": make_page,
    "pages, one paragraph": partial(make_page, changed_fraction=0.15),
    "scans": make_scan,
    "screenshots": make_screenshot,
    "screenshots, one line": partial(make_screenshot, changed_line_count=1),
    "chats": make_chat,
    "slides": make_slide,
    "charts": make_chart,
    "icons": make_icon,
    "drawings": make_drawing,
    "bursts": make_burst_frame,
    "bursts, small subject": partial(make_burst_frame, size=0.1),
    "bursts, handheld": partial(make_burst_frame, shake=0.03),
    "bursts, crossing": make_crossing_frame,
    "flat colors": make_flat_color,
    "gradients": make_gradient,
    "skies": make_sky,
}


def make_hard_negatives(category, photo, seed, count=2):
    """Return up to `count` distinct images of `category` that share `photo` and the layout from `seed`."""
    make_rng = np.random.default_rng
    images = (HARD_NEGATIVES[category](photo, make_rng(seed), make_rng([seed, i + 1])) for i in range(count))
    return list({image.tobytes(): image for image in images}.values())
