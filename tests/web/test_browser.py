"""The page in headless Chromium, at desktop and phone widths, mounted in another application."""

import itertools
import os
import re
import shutil
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI
from PIL import Image
from synthetic_images import encode_image, make_test_image

from imgindex import Progress
from imgindex.web import create_app

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)  # a first search may have to compile

HTML_NAME = "<img src=x onerror=alert(1)><b>.png"
MOUNT_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if path is None:
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def site():
    """A running application, with its URL in `state.url`, in which each test mounts its own."""
    app, listener = FastAPI(), socket.create_server(("127.0.0.1", 0))
    app.state.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    yield app
    server.should_exit = True
    thread.join()


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def page(browser, request):
    """A page that fails the test on a script error, a dialog, a CSP violation or horizontal overflow."""
    errors = []
    viewport = {"width": request.param, "height": 720}
    with browser.new_context(viewport=viewport, permissions=["clipboard-read"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert page.is_closed() or not has_overflow(page)
    assert not errors


@pytest.fixture
def open_page(index, page, site):
    """`open_page("#browse")` serves the index, opens that view, and returns the page's URL."""

    def serve_and_navigate(fragment="", **options):
        prefix = f"/my/photos{next(MOUNT_NUMBERS)}"
        site.mount(prefix, create_app(index, **{"public": "token" not in options} | options))
        page.goto(site.state.url + prefix + fragment)
        return f"{site.state.url}{prefix}/"

    return serve_and_navigate


def has_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def expect_thumbnail_loaded(tile, width=96):
    tile.scroll_into_view_if_needed()
    expect(tile.locator("img").first).to_have_js_property("naturalWidth", width)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def copy_file(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, destination))


def test_uploaded_image_finds_its_copy_and_survives_reload(index, photo_directory, page, open_page, tmp_path):
    (photo_directory / "03.png").rename(photo_directory / HTML_NAME)
    index.add(photo_directory, metadata={"<i>note</i>": "<b>bold</b>", "serial": 2**63 - 1})
    open_page()
    upload = tmp_path / "<b>query.jpg"
    upload.write_bytes(encode_image(make_test_image(3), "JPEG", quality=95))
    with page.expect_file_chooser() as chooser:
        page.get_by_role("banner").get_by_role("button", name="Pick").click()
    chooser.value.set_files(upload)
    tiles, heading = page.locator(".matches .tile"), page.get_by_role("heading", level=1)
    expect(heading).to_have_text("<b>query.jpg")
    expect(page.locator("ellipse")).to_have_count(len(index.describe(upload).mixture.weights))
    upload.unlink()
    page.reload()
    expect(tiles).to_have_count(12)
    expect(tiles.first.locator(".name")).to_have_text(HTML_NAME)
    expect(tiles.first.locator(".caption")).to_have_text(re.compile(r"copydistance 0\.\d\d"))
    expect_thumbnail_loaded(tiles.first)
    expect(page.locator(".pyramid img")).to_have_count(6)

    tiles.first.click()
    expect(heading).to_have_text(HTML_NAME)
    expect(page.locator("dt, dd")).to_have_text(["<i>note</i>", "<b>bold</b>", "serial", str(2**63 - 1)])
    expect(page.locator("main b, main i")).to_have_count(0)
    page.get_by_role("link", name="Layout").click()
    expected_matches = index.query(key=str(photo_directory / HTML_NAME), k=11, by="layout")
    expect(tiles.locator(".name")).to_have_text([os.path.basename(match.key) for match in expected_matches])
    page.get_by_role("link", name="Copies").click()
    expect(page.get_by_text("No copies")).to_be_visible()
    page.evaluate("history.go(-3)")
    expect(heading).to_have_text("<b>query.jpg")


def test_drop_and_paste_start_searches_and_invalid_files_show_errors(index, photo_directory, page, open_page):
    def dispatch_file_event(event, content):
        script = """([event, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "upload"));
            dispatchEvent(event === "drop" ? new DragEvent(event, { dataTransfer: data })
                                           : new ClipboardEvent(event, { clipboardData: data }));
        }"""
        page.evaluate(script, [event, list(content)])

    index.add(photo_directory)
    open_page("#browse", max_upload_bytes=20_000)
    for event, name in [("drop", "04.png"), ("paste", "07.png")]:
        dispatch_file_event(event, (photo_directory / name).read_bytes())
        expect(page.locator(".matches .tile").first).to_contain_text(f"{name}identical")
    dispatch_file_event("drop", b"just text")
    expect(page.locator(".message")).to_contain_text("not an image")
    dispatch_file_event("drop", bytes(20_001))
    expect(page.locator(".message")).to_contain_text("over the limit")


def test_dragged_rectangle_searches_with_that_part(index, photo_directory, page, open_page, tmp_path):
    collage = tmp_path / "collage.png"
    Image.fromarray(np.hstack([make_test_image(2), make_test_image(5)])).save(collage)
    index.add(photo_directory)
    open_page()
    page.locator("#file").set_input_files(collage)
    expect_thumbnail_loaded(page.locator(".crop-selector"), 192)
    box = page.locator(".crop-selector").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 1)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 5, box["y"] + box["height"] + 5)
    page.mouse.up()
    expect(page.get_by_role("link", name="whole image")).to_be_visible()
    expect(page.locator(".matches .tile").first).to_contain_text("05.pngcopy")
    page.locator(".matches .tile").first.focus()
    expect(page.locator(".matched-region")).to_be_visible()

    copy_file(photo_directory / "05.png", photo_directory / "other.png")
    index.add(photo_directory)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("05.png")
    page.locator(".crop-selector").focus()
    press_keys(page, "ArrowRight", *["Shift+ArrowRight", "Shift+ArrowDown"] * 5, "Enter")
    expect(page.get_by_role("link", name="whole image")).to_be_visible()
    assert "crop=24%2C16%2C96%2C64" in page.url
    expected_keys = [
        match.key for match in index.query(photo_directory / "05.png", 13, crop=(24, 16, 96, 64))
    ]
    expect(page.locator(".matches .tile")).to_have_count(len(expected_keys) - 1)


def test_detail_view_copies_exact_path_and_marks_offline_file(index, photo_directory, page, open_page):
    directories = ["My  trip", "a/2020", "b/2020"]
    paths = [
        copy_file(photo_directory / "00.png", photo_directory / name / "beach  day.png")
        for name in directories
    ]
    index.add(photo_directory)
    open_page("#browse?by=directory")
    page.locator(".images .tile").first.click()
    tiles, dialog = page.locator(".matches .tile"), page.get_by_role("dialog")
    expect(tiles.first).to_contain_text("beach")
    assert tiles.locator(".directory").all_inner_texts()[:3] == [f"{name}/" for name in directories]
    tiles.first.focus()
    page.keyboard.press("i")
    expect(dialog.locator("dd")).to_contain_text(["96 × 64", "PNG"])  # noqa: RUF001
    assert dialog.locator(".key").inner_text() == str(paths[0])
    dialog.get_by_role("button", name="Copy path").click()
    assert page.evaluate("navigator.clipboard.readText()") == str(paths[0])
    offline_path = paths[1].rename(paths[1].with_suffix(".offline"))
    page.keyboard.press("ArrowRight")
    expect(dialog.locator(".offline-mark")).to_be_visible()
    offline_path.rename(paths[1])
    page.reload()
    expect_thumbnail_loaded(dialog)
    expect(dialog.locator(".offline-mark")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(tiles.nth(1)).to_be_focused()


def test_filters_select_by_date_camera_directory_and_metadata(index, photo_directory, page, open_page):
    for seed, (camera, year, price) in enumerate(
        [("X1", 2008, 5), ("X1", 2009, 5), ("Y2", 2008, 5), ("X1", 2008, 9)]
    ):
        exif = Image.Exif()
        exif[0x0110], exif.get_ifd(0x8769)[0x9003] = camera, f"{year}:07:01 12:00:00"
        make_test_image(seed).save(path := photo_directory / f"{seed}.jpg", exif=exif)
        index.add(path, metadata={"price": price})
    open_page()
    page.get_by_text("Filters").click()
    value_by_label = {
        "Captured from": "2008",
        "Captured until": "2008-07",
        "Camera": "x1",
        "Metadata field": "price",
    }
    for label, value in (value_by_label | {"Directory": str(photo_directory), "Value": "9"}).items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("Operator").select_option("$lt")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator(".matches .name")).to_have_text(["0.jpg"])


def test_browsing_and_show_more_keep_order_position_and_focus(index, page, open_page):
    index.add_images((f"<b>{seed}", make_test_image(seed)) for seed in range(70))
    open_page("#browse")
    groups, images, breadcrumbs = map(page.locator, (".groups .tile", ".images .tile", ".breadcrumbs a"))
    sizes = [node.size for node in index.branch().children]
    expect(groups).to_have_text([re.compile(f"^{size} images?$") for size in sizes])
    expect_thumbnail_loaded(groups.first)
    press_keys(page, "ArrowRight", "ArrowRight", "Enter")
    expect(breadcrumbs).to_have_text(["All 70 images", f"{sizes[1]} images"])
    expect(images.locator(".name")).to_have_text(index.branch(index.branch().children[1].id).keys)
    page.go_back()
    expect(groups.nth(1)).to_be_focused()

    page.get_by_role("spinbutton").first.fill("2")
    page.keyboard.press("Enter")
    expect(images.locator(".name")).to_have_text(index.branch(offset=56).keys)
    breadcrumbs.first.click()
    expect(images).to_have_count(56)

    cluster = index.branch(index.branch().children[0].id)
    index.remove([cluster.node.representative])
    groups.first.click()
    expect(page.locator(".notice")).to_contain_text("The index has changed")
    assert set(images.locator(".name").all_inner_texts()) == set(cluster.keys) - {cluster.node.representative}

    images.first.click()
    matches = page.locator(".matches .tile")
    expect(matches).to_have_count(30)
    first_texts = matches.all_text_contents()
    page.get_by_role("button", name="Show more").click()
    expect(matches).to_have_count(60)
    assert matches.all_text_contents()[:30] == first_texts
    matches.nth(50).focus()
    scroll_offset = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(matches).to_have_count(30)
    page.go_back()
    expect(matches.nth(50)).to_be_focused()
    assert page.evaluate("scrollY") == scroll_offset > 0


def test_browsing_by_directory_and_by_vector(index, photo_directory, page, open_page):
    for name in ("a/b/c/1.png", "a/b/d/2.png", "a/b/d/3.png"):
        copy_file(photo_directory / "00.png", photo_directory / name)
    index.add(photo_directory)
    keys = index.list_directory().keys
    index.set_vectors(
        keys, np.eye(3)[np.arange(12) % 3] + np.random.default_rng(0).normal(0, 0.1, (12, 3)), model="own"
    )
    open_page("#browse?by=directory")
    groups, names = page.locator(".groups .tile"), page.locator(".images .name")
    expect(groups).to_have_text(["a/b/3 images"])
    groups.click()
    expect(groups).to_have_text(["c/1 image", "d/2 images"])
    groups.last.click()
    expect(names).to_have_text(["2.png", "3.png"])
    expect(page.locator(".breadcrumbs a")).to_have_text([str(photo_directory), "a/b", "d"])
    page.get_by_role("link", name="Semantic").click()
    expect(names).to_have_text([os.path.basename(key) for key in index.branch(by="semantic").keys])
    page.get_by_role("link", name="Search", exact=True).click()
    page.get_by_role("searchbox").fill("a boat")
    with page.expect_request(re.compile(r"api/matches\?text=a\+boat")):
        page.keyboard.press("Enter")
    expect(page.locator(".notice.error")).to_be_visible()  # supplied vectors have no text encoder


def test_duplicates_follow_deleted_and_offline_files(index, photo_directory, page, open_page):
    for name in (HTML_NAME, "third.png"):
        shutil.copy(photo_directory / "00.png", photo_directory / name)
    shutil.copy(photo_directory / "01.png", photo_directory / "missing.png")
    index.add(photo_directory)
    (photo_directory / "missing.png").unlink()
    open_page("#duplicates")
    expect(page.locator(".summary")).to_have_text("1 group")
    members = page.locator(".member")
    [group] = index.duplicates()
    expect(members.locator(".key")).to_have_text(group.keys)
    expect(members.locator(".badge")).to_have_text([member.status for member in group.members])
    expect(members.locator(".reason")).to_have_text([member.reason for member in group.members])
    assert members.first.bounding_box()["y"] == members.nth(1).bounding_box()["y"]
    page.get_by_role("link", name="Browse").click()
    expect(page.locator(".breadcrumbs")).to_be_visible()
    os.remove(group.keys[0])
    page.get_by_role("link", name="Duplicates").click()
    expect(members.locator(".key")).to_have_text(group.keys[1:])
    expect(members.locator(".badge")).to_have_text(["keep", "redundant"])
    page.get_by_role("link", name="Review").click()
    expect(page.get_by_role("button", name="Trash")).to_be_disabled()
    page.keyboard.press("Escape")

    photo_directory.rename(photo_directory.with_name("offline"))
    page.get_by_role("button", name="Scan again").click()
    expect(page.get_by_text("The files could not be read")).to_be_visible()
    page.get_by_role("link", name="Compare stored data").click()
    expect(page.locator(".summary")).to_have_text("2 groups")
    expect(members.locator(".badge.redundant")).to_have_count(0)


@pytest.mark.skipif(sys.platform != "linux", reason="system limit: only Linux has the XDG trash")
def test_review_by_keyboard_verifies_and_asks_before_changes(
    index, photo_directory, page, open_page, tmp_path, monkeypatch
):
    for name in ("HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in [name for name in sys.modules if name.startswith("send2trash")]:
        monkeypatch.delitem(sys.modules, name)  # it reads the environment on import
    for number in ("00", "01"):
        shutil.copy(photo_directory / f"{number}.png", photo_directory / f"{number} copy.png")
    index.add(photo_directory)
    first_group, second_group = index.duplicates()
    url = open_page("#token=secret", token="secret", write=True)
    expect(page.locator(".drop-zone")).to_be_visible()
    page.goto(f"{url}#duplicates")
    expect(page.locator(".summary")).to_have_text("2 groups")
    press_keys(page, "ArrowRight", "Enter")
    keys, dialog = page.locator(".comparison .key"), page.get_by_role("dialog")
    expect(keys).to_have_text(first_group.keys)
    press_keys(page, "+", "ArrowRight")
    transforms = page.locator(".pane img").evaluate_all(
        "images => images.map(i => getComputedStyle(i).transform)"
    )
    assert len(set(transforms)) == 1
    assert transforms[0].startswith("matrix(2,")
    assert not has_overflow(page)
    page.keyboard.press("2")
    expect(keys).to_have_text(first_group.keys[::-1])

    page.keyboard.press("t")
    expect(dialog.locator(".key")).to_have_text(first_group.keys)
    kept_path = Path(first_group.keys[1])
    offline_path = kept_path.rename(tmp_path / "offline.png")
    press_keys(page, "Tab", "Enter")
    expect(page.locator("#toast")).not_to_be_empty()
    expect(page.locator(".summary")).to_have_text("1 group")
    assert os.path.exists(first_group.keys[0])
    offline_path.rename(kept_path)

    press_keys(page, "ArrowRight", "Enter")
    expect(keys).to_have_text(second_group.keys)
    page.keyboard.press("d")
    dialog.get_by_role("button", name="Mark distinct").click()
    expect(page.locator(".summary")).to_have_text("0 groups")
    assert [group.keys for group in index.duplicates()] == [first_group.keys]
    page.get_by_role("button", name="Undo").click()
    expect(keys).to_have_text(second_group.keys)
    page.keyboard.press("t")
    dialog.get_by_role("button", name="Move to trash").click()
    expect(page.locator("#toast")).to_have_text("Moved 1 file to the trash.")
    assert [(os.path.exists(key), key in index) for key in second_group.keys] == [
        (True, True),
        (False, False),
    ]
    assert os.listdir(tmp_path / "Trash/files") == [os.path.basename(second_group.keys[1])]


def test_scan_continues_across_views_and_closing_page_cancels_it(
    index, photo_directory, page, open_page, monkeypatch
):
    shutil.copy(photo_directory / "00.png", photo_directory / "copy.png")
    index.add(photo_directory)
    find_duplicates, scan_ended = index.duplicates, threading.Event()

    def scan_until_cancelled(progress, **scan_options):
        """Yield the real groups, then report progress indefinitely, like a scan of a very large index."""
        yield from find_duplicates(progress=progress, **scan_options)
        try:
            while not scan_ended.wait(0.05):
                progress(Progress("comparing", 1, 2))
        finally:
            scan_ended.set()

    monkeypatch.setattr(index, "duplicates", scan_until_cancelled)
    open_page("#duplicates?kind=edits")
    expect(page.locator(".summary")).to_have_text("1 group so far")
    assert not has_overflow(page)
    page.get_by_role("link", name="Browse").click()
    expect(page.locator(".breadcrumbs")).to_be_visible()
    page.get_by_role("link", name="Duplicates").click()
    expect(page.locator(".member")).to_have_count(2)
    expect(page.get_by_role("link", name="Edits too")).to_have_attribute("aria-current", "true")
    assert not scan_ended.is_set()
    page.close()
    assert scan_ended.wait(60)


def test_new_images_with_unusual_keys_are_rendered(index, page, open_page):
    open_page()
    expect(page.get_by_text("The index is empty")).to_be_visible()
    index.add_images([("caf\udce9", make_test_image(0)), ("é" * 8192, make_test_image(1))])
    page.locator(".tile", has_text=r"caf\xe9").click()
    match = page.locator(".matches .tile")
    expect_thumbnail_loaded(match)
    match.click()
    expect(page.locator(".image-info .key")).to_have_text("é" * 8192)
    expect_thumbnail_loaded(match)


def test_app_without_token_shows_configuration_hint(index, photo_directory, page, open_page):
    index.add(photo_directory)
    open_page(public=False)
    expect(page.locator(".message")).to_contain_text("pass token= to create_app")


def test_only_a_valid_token_is_stored(index, photo_directory, page, open_page):
    index.add(photo_directory)
    url = open_page(token="s3&cret")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    page.get_by_label("Token").fill("s3&cret")
    page.keyboard.press("Enter")
    expect_thumbnail_loaded(page.locator(".tile").first)
    page.goto(f"{url}#token=outdated")
    expect(page.locator("#toast")).to_contain_text("wrong or out of date")
    page.reload()
    expect_thumbnail_loaded(page.locator(".tile").first)
    open_page("#token=an%26other", token="an&other")
    expect_thumbnail_loaded(page.locator(".tile").first)
    assert "token" not in page.url
