"""Which files `duplicates` calls redundant."""

import io
import json
import os
import shutil
import subprocess

import image_edits
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps
from synthetic_images import encode_image, make_test_image

import imgindex

LANCZOS = Image.Resampling.LANCZOS


def make_photo(seed=0, noise_seed=0):
    """A image with sensor noise, which differs between two exposures of one scene."""
    pixels = np.asarray(make_test_image(seed, (480, 320)).filter(ImageFilter.GaussianBlur(0.7))) * 0.8 + 25
    noise = np.random.default_rng(noise_seed).normal(0, 4, (320, 480, 1))
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def encode_jpeg(image, quality=90, **options):
    return encode_image(image, "JPEG", quality=quality, **options)


def resize_in_linear_light(image, size):
    channels = [Image.fromarray((np.asarray(band, np.float32) / 255) ** 2.2) for band in image.split()]
    resized = np.dstack([channel.resize(size, Image.Resampling.BILINEAR) for channel in channels])
    return Image.fromarray((255 * resized ** (1 / 2.2) + 0.5).astype(np.uint8))


def paint_spot(image):
    image = image.copy()
    image.paste(ImageEnhance.Brightness(image.crop((200, 150, 208, 158))).enhance(0.7), (200, 150))
    return image


def find_redundant(index, directory, **options):
    """Index `directory`, and map each redundant file's relative path to that of its group's first member."""
    index.add(directory)
    return {
        os.path.relpath(member.key, directory): os.path.relpath(group.keys[0], directory)
        for group in index.duplicates(**options)
        for member in group.members
        if member.status == "redundant"
    }


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "library").mkdir()
    return tmp_path / "library"


@pytest.fixture
def write_pair(directory):
    """Write a JPEG "original", and `derive(its image)` as "a", which is older and sorts first."""

    def write(derive):
        original = encode_jpeg(make_photo())
        (directory / "a").write_bytes(derive(Image.open(io.BytesIO(original)).convert("RGB")))
        os.utime(directory / "a", (0, 0))
        (directory / "original").write_bytes(original)

    return write


DERIVATIVES = {
    "lower quality": lambda image: encode_jpeg(image, 60),
    "higher quality": lambda image: encode_jpeg(image, 98),
    "PNG": encode_image,
    "WebP": lambda image: encode_image(image, "WEBP", quality=70),
    "rotated": lambda image: encode_jpeg(image.transpose(Image.Transpose.ROTATE_90), 97),
    "smaller": lambda image: encode_jpeg(image.resize((300, 200))),
    "smaller PNG": lambda image: encode_image(image.resize((240, 160), Image.Resampling.BOX)),
    "linear light": lambda image: encode_jpeg(resize_in_linear_light(image, (150, 100))),
    "enlarged": lambda image: encode_jpeg(image.resize((720, 480), LANCZOS), 95),
    "enlarged PNG": lambda image: encode_image(image.resize((960, 640), Image.Resampling.NEAREST)),
}
EDITS = {
    "retouched": lambda image: encode_jpeg(paint_spot(image)),
    "retouched and smaller": lambda image: encode_jpeg(paint_spot(image).resize((360, 240))),
    "retouched WebP": lambda image: encode_image(paint_spot(image), "WEBP", quality=90),
    "sharpened": lambda image: encode_jpeg(image.filter(ImageFilter.UnsharpMask(1, 60, 0)), 95),
    "denoised": lambda image: encode_jpeg(image.filter(ImageFilter.MedianFilter(3)), 95),
    "brighter": lambda image: encode_jpeg(image.point(lambda value: value + 2)),
    "mirrored": lambda image: encode_jpeg(ImageOps.mirror(image)),
    "cropped": lambda image: encode_jpeg(image.crop((2, 1, 479, 319))),
    "next frame": lambda image: encode_jpeg(make_photo(noise_seed=1)),
    "tiny": lambda image: encode_image(image.resize((36, 24))),
}


@pytest.mark.parametrize("kind", DERIVATIVES)
def test_a_derivative_is_redundant_and_its_source_is_kept(index, directory, write_pair, kind):
    write_pair(DERIVATIVES[kind])
    assert find_redundant(index, directory) == {"a": "original"}


@pytest.mark.parametrize("kind", EDITS)
def test_neither_an_edit_nor_its_source_is_redundant(index, directory, write_pair, kind):
    write_pair(EDITS[kind])
    assert find_redundant(index, directory) == find_redundant(index, directory, edits=True) == {}


@pytest.mark.parametrize("kind", [*DERIVATIVES, "enlarged WebP"])
def test_a_tag_on_a_derivative_does_not_make_its_source_redundant(index, directory, write_pair, kind):
    write_pair(
        DERIVATIVES.get(kind, lambda image: encode_image(image.resize((960, 640)), "WEBP", quality=75))
    )
    subprocess.run(
        ["exiftool", "-q", "-overwrite_original", "-XMP:Subject=trip", directory / "a"], check=True
    )
    assert find_redundant(index, directory) == {}


def make_exif(tag, value):
    exif = Image.Exif()
    exif[tag] = value
    return exif


@pytest.mark.parametrize(
    "options",
    [{"dpi": (1200, 1200)}, {"exif": make_exif(306, "2003:07:01 12:00:00")}, {"exif": make_exif(274, 8)}],
    ids=["print size", "date", "orientation"],
)
def test_the_file_with_more_header_information_is_kept(index, directory, options):
    (directory / "a").write_bytes(encode_jpeg(make_photo()))
    (directory / "b").write_bytes(encode_jpeg(make_photo(), **options))
    assert find_redundant(index, directory) == {"a": "b"}


def test_colors_under_transparency_are_kept(index, directory):
    pixels = np.array(make_photo().convert("RGBA"))
    pixels[:100, :, 3] = 0
    Image.fromarray(pixels).save(directory / "hidden.png")
    pixels[:100] = 0
    Image.fromarray(pixels).save(directory / "blank.png")
    os.utime(directory / "blank.png", (0, 0))
    assert find_redundant(index, directory) == {"blank.png": "hidden.png"}


def test_a_lossless_master_outranks_its_best_jpeg(index, directory):
    (directory / "a.jpg").write_bytes(encode_jpeg(make_photo(), 100, subsampling=0))
    make_photo().save(directory / "master.png")
    assert find_redundant(index, directory) == {"a.jpg": "master.png"}


def test_lossless_files_must_have_equal_pixels(index, directory):
    image = make_photo()
    image.save(directory / "first.png")
    image.save(directory / "same.bmp")
    image.putpixel((5, 5), tuple(value + 1 for value in image.getpixel((5, 5))))
    image.save(directory / "other.png")
    assert find_redundant(index, directory) == {"same.bmp": "first.png"}


def test_the_same_values_in_another_color_space_are_another_picture(index, directory):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red, green = srgb.index(b"rXYZ"), srgb.index(b"gXYZ")
    swapped = srgb[:red] + b"gXYZ" + srgb[red + 4 : green] + b"rXYZ" + srgb[green + 4 :]
    gray_world = ImageEnhance.Color(make_photo()).enhance(0.1)
    (directory / "swapped.jpg").write_bytes(encode_jpeg(gray_world, icc_profile=swapped))
    (directory / "srgb.jpg").write_bytes(encode_jpeg(gray_world, icc_profile=srgb))
    assert find_redundant(index, directory, edits=True) == {}


@pytest.mark.parametrize(("scale", "format"), [(1, "JPEG"), (0.5, "JPEG"), (0.5, "PNG"), (0.5, "WEBP")])
def test_a_page_with_another_digit_is_kept_even_when_resized(index, directory, scale, format):
    (page,) = image_edits.make_hard_negatives("pages", make_test_image(0), 20, 1)
    for name, digit, factor in (("original", 3, 1), ("same", 3, scale), ("other", 8, scale)):
        image, position = page.convert("RGB"), (0.6 * page.width, 0.94 * page.height)
        ImageDraw.Draw(image).text(position, f"Total 1{digit}4.00", "black", ImageFont.load_default(16))
        resized = image.resize([round(factor * length) for length in image.size])
        (directory / name).write_bytes(
            encode_jpeg(resized, 95) if name == "original" else encode_image(resized, format, quality=80)
        )
    assert find_redundant(index, directory) == {"same": "original"}


@pytest.mark.parametrize("offline", [False, True])
def test_a_thumbnail_made_in_linear_light_does_not_hide_the_others(index, directory, offline):
    photo = make_photo()
    (directory / "photo").write_bytes(encode_jpeg(photo))
    (directory / "plain").write_bytes(encode_jpeg(photo.resize((120, 80), LANCZOS), 80))
    (directory / "linear").write_bytes(encode_jpeg(resize_in_linear_light(photo, (120, 80)), 85))
    index.add(directory)
    (group,) = index.duplicates(offline=offline)
    assert {str(directory / "photo"), str(directory / "plain")} <= set(group.keys)


@pytest.fixture
def three_copies(directory):
    for name in "abc":
        (directory / name).mkdir()
        (directory / name / "x.jpg").write_bytes(encode_jpeg(make_photo()))
    return directory


def test_directory_options_protect_files_through_links(index, three_copies, tmp_path):
    (tmp_path / "link").symlink_to(three_copies / "c")
    assert find_redundant(index, three_copies) == {"b/x.jpg": "a/x.jpg", "c/x.jpg": "a/x.jpg"}
    for keep_under in (three_copies / "c", tmp_path / "link"):
        assert set(find_redundant(index, three_copies, keep_under=keep_under).values()) == {"c/x.jpg"}
    assert find_redundant(index, three_copies, redundant_under=three_copies / "a") == {"a/x.jpg": "b/x.jpg"}
    assert find_redundant(index, three_copies, keep_under=three_copies) == {}


def test_the_target_of_a_link_is_kept(index, three_copies):
    (three_copies / "link.jpg").symlink_to(three_copies / "c" / "x.jpg")
    assert find_redundant(index, three_copies) == {"a/x.jpg": "c/x.jpg", "b/x.jpg": "c/x.jpg"}


def test_a_file_with_finder_tags_is_kept(index, three_copies):
    (three_copies / "b" / "._x.jpg").write_bytes(b"\0\5\26\7com.apple.metadata:_kMDItemUserTags")
    (three_copies / "c" / "._x.jpg").write_bytes(b"\0\5\26\7com.apple.quarantine")
    assert find_redundant(index, three_copies) == {"a/x.jpg": "b/x.jpg", "c/x.jpg": "b/x.jpg"}


@pytest.mark.parametrize("element", ['<img src="x.jpg">', "<img src=x.jpg>"])
def test_a_file_named_in_a_web_page_is_kept(index, three_copies, element):
    (three_copies / "c" / "index.html").write_text(element)
    assert set(find_redundant(index, three_copies).values()) == {"c/x.jpg"}


def test_a_file_in_a_package_directory_is_not_the_kept_copy(index, three_copies):
    (three_copies / "a").rename(three_copies / "node_modules")
    assert find_redundant(index, three_copies) == {"c/x.jpg": "b/x.jpg"}


def test_a_file_in_the_trash_never_makes_another_redundant(index, directory):
    (directory / ".Trash-1000").mkdir()
    make_photo().save(directory / ".Trash-1000" / "large.png")
    make_photo().resize((240, 160)).save(directory / "small.jpg")
    index.add(directory / ".Trash-1000")
    assert find_redundant(index, directory) == {}


def test_two_files_marked_distinct_are_not_both_redundant_to_a_third(index, directory):
    make_photo().save(directory / "master.png")
    for width in (300, 240):
        make_photo().resize((width, width * 2 // 3)).save(directory / f"{width}.jpg")
    assert len(find_redundant(index, directory)) == 2
    index.mark_distinct([str(directory / "300.jpg"), str(directory / "240.jpg")])
    assert find_redundant(index, directory) == {"300.jpg": "master.png"}


def test_members_are_unverified_when_no_file_is_read(index, three_copies):
    index.add(three_copies)
    index.add_images([("upload", three_copies / "a" / "x.jpg")])
    for offline, status in ((True, "unverified"), (False, "redundant")):
        (group,) = index.duplicates(offline=offline)
        assert [member.status for member in group.members] == ["keep", status, status, "unverified"]


@pytest.mark.parametrize("options", [{}, {"offline": True}, {"identical": True}])
def test_a_flipped_bit_in_a_member_raises(index, three_copies, options):
    index.add(three_copies)
    (segment,) = index.path.glob("segment-*.h5")
    level = index.signature(index.keys()[0]).pyramid[-1].tobytes()
    with segment.open("r+b") as file:
        file.seek(file.read().index(level))
        file.write(bytes([level[0] ^ 1]))
    index.close()
    with pytest.raises(imgindex.DamagedError, match="checksum"), imgindex.open(index.path) as damaged:
        list(damaged.duplicates(**options))


def test_nothing_is_lost_in_messy_libraries(get_dataset, tmp_path):
    cases = shutil.copytree(get_dataset("cases") / "duplicates", tmp_path / "cases")
    expected, redundant = json.loads((cases / "expected.json").read_text()), set()
    for library in filter(os.path.isdir, cases.iterdir()):
        with imgindex.open(tmp_path / library.name, "a", workers=0) as index:
            redundant |= {f"{library.name}/{path}" for path in find_redundant(index, library)}
    assert redundant & set(expected["keep"]) == set()
    assert redundant >= set(expected["redundant"])
