import os
import shutil

import image_edits
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFont
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.features.copies import descriptor_table
from imgindex.search import copies


@pytest.fixture
def library(index, photo_directory):
    """One image in many versions, among unrelated ones."""
    original = make_test_image(100, (384, 256))
    original.save(photo_directory / "original.png")
    shutil.copy(photo_directory / "original.png", photo_directory / "same bytes.png")
    original.resize((288, 192)).save(photo_directory / "smaller.jpg", quality=85)
    original.resize((192, 128)).transpose(Image.Transpose.ROTATE_90).save(
        photo_directory / "turned.webp", quality=90
    )
    original.crop((30, 20, 360, 240)).save(photo_directory / "cropped.jpg")
    ImageEnhance.Brightness(original.resize((300, 200))).enhance(0.7).save(photo_directory / "darker.jpg")
    captioned = original.resize((240, 160))
    ImageDraw.Draw(captioned).rectangle((0, 135, 240, 160), "white")
    captioned.save(photo_directory / "captioned.jpg")
    index.add(photo_directory)
    return index


def list_file_names(groups):
    return [[os.path.basename(key) for key in group.keys] for group in groups]


def test_a_group_holds_only_the_same_image_best_first(library):
    (group,) = library.duplicates()
    assert list_file_names([group]) == [["original.png", "same bytes.png", "smaller.jpg", "turned.webp"]]
    assert [(member.relation, member.width) for member in group.members] == [
        ("primary", 384),
        ("identical", 384),
        ("copy", 288),
        ("copy", 128),
    ]
    assert [(member.status, member.reason) for member in group.members] == [
        ("keep", "the best file"),
        ("redundant", "same bytes"),
        ("redundant", "smaller, converted to JPEG"),
        ("redundant", "smaller, rotated, converted to WEBP"),
    ]
    assert [member.bytes for member in group.members] == [os.path.getsize(key) for key in group.keys]


def test_edits_join_only_when_asked_for(library):
    assert list_file_names(library.duplicates(edits=True)) == [
        [
            "original.png",
            "same bytes.png",
            "cropped.jpg",
            "darker.jpg",
            "smaller.jpg",
            "captioned.jpg",
            "turned.webp",
        ]
    ]
    statuses = {member.key: member.status for member in next(library.duplicates(edits=True)).members}
    assert [key for key in statuses if statuses[key] == "redundant"] == next(library.duplicates()).keys[1:]
    assert list_file_names(library.duplicates(identical=True)) == list_file_names(
        library.duplicates(max_distance=0)
    )
    assert list_file_names(library.duplicates(identical=True)) == [["original.png", "same bytes.png"]]
    with pytest.raises(imgindex.UsageError):
        library.duplicates(identical=True, edits=True)


def test_missing_and_changed_files_are_skipped_unless_offline(library, photo_directory):
    (photo_directory / "original.png").unlink()
    make_test_image(5).save(photo_directory / "same bytes.png")
    os.utime(photo_directory / "smaller.jpg")  # touched, but the same
    left_out = []
    assert list_file_names(library.duplicates(on_left_out=left_out.append)) == [
        ["smaller.jpg", "turned.webp"]
    ]
    assert [(os.path.basename(skipped.path), skipped.reason) for skipped in left_out] == [
        ("original.png", "missing"),
        ("same bytes.png", "changed since it was indexed"),
    ]
    assert len(next(library.duplicates(offline=True)).keys) == 4


@pytest.mark.parametrize("offline", [False, True])
def test_links_to_one_file_are_not_duplicates(index, photo_directory, offline):
    os.link(photo_directory / "01.png", photo_directory / "hard.png")
    os.symlink(photo_directory / "02.png", photo_directory / "0 soft.png")
    index.add(photo_directory)
    assert list(index.duplicates(offline=offline)) == []


def test_a_group_names_the_file_rather_than_a_link_to_it(index, photo_directory):
    os.symlink(photo_directory / "02.png", photo_directory / "0 soft.png")
    shutil.copy(photo_directory / "02.png", photo_directory / "copy.png")
    index.add(photo_directory)
    assert list_file_names(index.duplicates()) == [["02.png", "copy.png"]]


def test_filters_select_the_members(library, photo_directory):
    for name in ("smaller.jpg", "turned.webp"):
        library.update_metadata(str(photo_directory / name), {"export": True})
    assert list_file_names(library.duplicates(where={"export": True})) == [["smaller.jpg", "turned.webp"]]
    assert list(library.duplicates(under=photo_directory / "elsewhere")) == []


def test_hundreds_of_copies_make_one_group(index):
    content = encode_image(make_test_image(0, (192, 128)))
    index.add_images((f"{number:03}", content + bytes(number)) for number in range(600))
    (group,) = index.duplicates()
    assert group.keys == [f"{number:03}" for number in reversed(range(600))]


@pytest.fixture
def comparison_counts(monkeypatch):
    """The number of pairs in each full comparison."""
    counts, compare = [], copies.compute_copy_distances
    monkeypatch.setattr(
        copies,
        "compute_copy_distances",
        lambda *arguments: counts.append(len(arguments[1])) or compare(*arguments),
    )
    return counts


def test_unrelated_images_are_never_compared_in_full(index, photo_directory, comparison_counts):
    index.add(photo_directory)
    reports = []
    assert list(index.duplicates(progress=reports.append)) == comparison_counts == []
    assert [report.stage for report in reports if report.done == 0] == ["reading", "comparing"]
    assert reports[-1].done == reports[-1].total == len(index)


def test_copies_are_found_among_many_chats_that_differ_in_one_message(index, comparison_counts):
    chats = [chat.reduce(2) for chat in image_edits.make_hard_negatives("chats", None, 7, 150)]
    index.add_images((f"{number:03}", chat) for number, chat in enumerate(chats))
    copied = range(0, 150, 15)
    index.add_images(
        (f"{number:03} copy", image_edits.encode_lossy(chats[number], "JPEG", 80)) for number in copied
    )
    assert sorted(sorted(group.keys) for group in index.duplicates()) == [
        [f"{number:03}", f"{number:03} copy"] for number in copied
    ]
    assert sum(comparison_counts) <= descriptor_table.SHORTLIST_SIZE * len(index)


def test_screenshots_with_other_content_get_few_comparisons(index, comparison_counts):
    (screen,) = image_edits.make_hard_negatives("screenshots", make_test_image(0), 0, 1)
    for seed in range(80):
        screen.paste(make_test_image(seed, (120, 120)), (1100, 600))
        index.add_images([(str(seed), screen.reduce(4))])
    assert list(index.duplicates()) == []
    assert 0 < comparison_counts[0] == np.median(comparison_counts) <= descriptor_table.SHORTLIST_SIZE / 4


def test_copies_that_are_all_missing_are_not_compared_pairwise(index, tmp_path, comparison_counts):
    content, directory = encode_image(make_test_image(0, (192, 128))), tmp_path / "unplugged"
    directory.mkdir()
    for number in range(200):
        (directory / f"{number}.png").write_bytes(content + bytes(number))
    index.add(directory)
    shutil.rmtree(directory)
    left_out = []
    assert list(index.duplicates(on_left_out=left_out.append)) == []
    assert 0 < sum(comparison_counts) <= descriptor_table.SHORTLIST_SIZE * 200


def test_copies_are_found_across_tables_and_among_scattered_rows(index, monkeypatch):
    monkeypatch.setattr(descriptor_table, "MAX_TABLE_ROWS", 8)
    index.add_images([("first", make_test_image(0, (192, 128)), {"kept": True})])
    index.add_images((str(seed), make_test_image(seed)) for seed in range(1, 20))
    index.add_images([("last", make_test_image(0, (192, 128)).resize((144, 96)), {"kept": True})])
    for where in (None, {"kept": True}):
        assert [group.keys for group in index.duplicates(where=where)] == [["first", "last"]]


def test_removed_copies_do_not_hide_a_live_one(index):
    content = encode_image(make_test_image(0, (192, 128)))
    index.add_images((str(number), content + bytes(number)) for number in range(1, 300))
    index.remove(str(number) for number in range(1, 299))
    assert [match.key for match in index.query(content, by="copy")] == ["299"]


def test_screenshots_that_differ_in_one_digit_are_not_duplicates(index, tmp_path):
    for kind in ("pages", "screenshots", "chats"):
        (screen,) = image_edits.make_hard_negatives(kind, make_test_image(0), 20, 1)
        for digit in "38":
            image, position = screen.convert("RGB"), (0.6 * screen.width, 0.94 * screen.height)
            text_color = "black" if sum(image.getpixel(position)) > 380 else "white"
            ImageDraw.Draw(image).text(
                position, f"Total 1{digit}4.00", text_color, ImageFont.load_default(16)
            )
            image.save(tmp_path / f"{kind} {digit}.jpg", quality=90 if digit == "3" else 80)
            if digit == "3":
                image.save(tmp_path / f"{kind} {digit}.png")
    index.add(tmp_path)
    assert sorted(map(sorted, list_file_names(index.duplicates()))) == [
        [f"{kind} 3.jpg", f"{kind} 3.png"] for kind in ("chats", "pages", "screenshots")
    ]


@pytest.mark.parametrize("change", [(14, 14, 14), (40, -20, 0)], ids=["faint", "color alone"])
def test_photos_that_differ_in_one_small_spot_are_not_duplicates(index, tmp_path, change):
    pixels = np.asarray(make_test_image(3, (384, 256))) // 2 + np.array([64, 64, 64])
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "first.png")
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "first.jpg", quality=80)
    pixels[100:108, 200:208] += change
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "second.png")
    index.add(tmp_path)
    assert list(map(sorted, list_file_names(index.duplicates()))) == [["first.jpg", "first.png"]]


def test_labeling_a_file_leaves_it_a_file(library, photo_directory):
    path = str(photo_directory / "original.png")
    library.add_images([(path, path, {"label": np.int64(1)})])
    os.remove(path)
    assert path not in next(library.duplicates()).keys
    assert library.prune(where={"label": 1}) == [path]


def list_name_prefixes(groups):
    """For each group, the first words of its members' list_file_names."""
    return [{name.split()[0] for name in group} for group in list_file_names(groups)]


@pytest.mark.parametrize(
    ("kind", "scale"), [("charts", 0.06), ("screenshots, one line", 0.25), ("chats", 0.12)]
)
def test_a_thumbnail_joins_its_own_original_among_similar_images(index, kind, scale):
    for number, image in enumerate(image_edits.make_hard_negatives(kind, make_test_image(0), 3, 12)):
        thumbnail = image_edits.resize_image(image.convert("RGB"), None, scale)
        if number % 2:
            thumbnail = thumbnail.transpose(Image.Transpose.ROTATE_90)
        index.add_images(
            [
                (f"{number} original", image),
                (f"{number} thumbnail", image_edits.encode_lossy(thumbnail, "JPEG", 70)),
            ]
        )
    prefixes = list_name_prefixes(index.duplicates())
    assert [len(group) for group in prefixes] == [1] * len(prefixes)
    assert len(prefixes) >= 10


@pytest.fixture
def total_screenshots(tmp_path):
    """Two screenshots that differ in one digit."""
    (screen,) = image_edits.make_hard_negatives("screenshots", make_test_image(0), 20, 1)
    images = {}
    for digit, quality in (("3", 92), ("8", 85)):
        images[digit], position = screen.convert("RGB"), (0.6 * screen.width, 0.94 * screen.height)
        text_color = "black" if sum(screen.getpixel(position)) > 380 else "white"
        ImageDraw.Draw(images[digit]).text(
            position, f"Total 1{digit}4.00", text_color, ImageFont.load_default(16)
        )
        images[digit].save(tmp_path / f"{digit} original.jpg", quality=quality)
    return images


def test_a_thumbnail_that_fits_two_images_equally_joins_neither(index, tmp_path, total_screenshots):
    total_screenshots["8"].reduce(8).save(tmp_path / "8 thumbnail.jpg", quality=70)
    index.add(tmp_path)
    assert list(index.duplicates()) == []

    shutil.copy(tmp_path / "8 thumbnail.jpg", tmp_path / "8 twin.jpg")
    index.add(tmp_path)
    assert list_file_names(index.duplicates()) == [["8 thumbnail.jpg", "8 twin.jpg"]]


@pytest.mark.parametrize("levels", [(1, 9), (9, 1)])  # so that the one it waits for leads, or joins
def test_a_thumbnail_joins_its_source_group_even_if_one_source_file_is_missing(index, tmp_path, levels):
    first, second = image_edits.make_hard_negatives("screenshots, one line", make_test_image(0), 3, 2)
    first.save(tmp_path / "first.png", compress_level=0)  # the largest file, so it leads first
    second.save(tmp_path / "second.png", compress_level=levels[0])
    second.save(tmp_path / "again.png", compress_level=levels[1])
    second.resize((152, 95)).save(tmp_path / "thumbnail.jpg", quality=70)
    index.add(tmp_path)
    expected = {"second.png", "again.png", "thumbnail.jpg"}
    assert list(map(set, list_file_names(index.duplicates()))) == [expected]
    for name in ("second.png", "again.png"):
        (tmp_path / name).rename(tmp_path / "away")
        assert list(map(set, list_file_names(index.duplicates()))) == [expected - {name}]
        (tmp_path / "away").rename(tmp_path / name)


def test_many_sizes_of_one_image_cost_one_comparison_each(index, comparison_counts):
    original = make_test_image(100, (384, 256))
    index.add_images(
        (str(n), image_edits.encode_lossy(original.resize((3 * n, 2 * n)), "JPEG", 80))
        for n in range(29, 129)
    )
    (group,) = index.duplicates()
    assert len(group.keys) == 100 and sum(comparison_counts) == 99
