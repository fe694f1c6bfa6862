import base64
import dataclasses
import io
import pickle
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw
from synthetic_images import make_test_image

import imgindex
from imgindex.plots import curves, figures, sheet
from imgindex.plots.mixture_ellipses import ELLIPSE_RADIUS_SIGMAS, compute_ellipses

SPECIAL_KEY = '"><b>$x^{$ \\ caf\udce9 猫\n\x1b'
COLORS = {"red": (200, 30, 30), "rust": (170, 70, 30), "blue": (30, 30, 200)}


@pytest.fixture
def solid_color_index(index):
    index.add_images((name, Image.new("RGB", (40, 30), color)) for name, color in COLORS.items())
    return index


def get_tile_center_color(image, row, column):
    """Return the center color of the tile at `row` and `column` of the contact sheet `image`."""
    left = sheet.TILE_GAP * (1 + bool(column)) + column * (160 + sheet.TILE_GAP)
    return image.getpixel(
        (left + 80, sheet.TILE_GAP + row * (160 + sheet.CAPTION_HEIGHT + sheet.TILE_GAP) + 80)
    )


def test_a_sheet_shows_each_query_then_its_matches_in_order(run_cli, solid_color_index, tmp_path):
    Image.new("RGB", (30, 40), (210, 20, 20)).save(tmp_path / "query.png")
    arguments = "query", "--key", "blue", "-", "--by", "layout", "--json"
    result = run_cli(
        *arguments, "--sheet", tmp_path / "sheet.png", stdin=(tmp_path / "query.png").read_bytes()
    )
    assert result == run_cli(*arguments, stdin=(tmp_path / "query.png").read_bytes())
    image = Image.open(tmp_path / "sheet.png")
    assert np.allclose(get_tile_center_color(image, 0, 0), COLORS["blue"], atol=5)
    assert get_tile_center_color(image, 1, 0) == (210, 20, 20)
    for line in result.json:
        assert np.allclose(
            get_tile_center_color(image, line["query"] == "-", line["rank"]), COLORS[line["key"]], atol=5
        )
    assert len(result.json) == 5


def test_a_sheet_accepts_special_names_and_unreadable_queries(run_cli, index, tmp_path):
    index.add_images([(SPECIAL_KEY, make_test_image(0)), ("x" * 16000, make_test_image(1))])
    result = run_cli(
        "query", tmp_path / "absent.png", "--key", SPECIAL_KEY, "--sheet", tmp_path / "sheet.jpg"
    )
    assert result.status == 1 and "absent.png" in result.stderr
    assert Image.open(tmp_path / "sheet.jpg").height > 2 * 160


def test_a_truncated_sheet_warns_and_every_match_is_still_printed(
    run_cli, solid_color_index, tmp_path, monkeypatch
):
    monkeypatch.setattr(sheet, "MAX_SHEET_ROWS", 1)
    result = run_cli(
        "query", *(f"--key={key}" for key in COLORS), "--json", "--sheet", tmp_path / "sheet.png"
    )
    assert len(result.json) == 6 and "shows only the first" in result.stderr
    assert Image.open(tmp_path / "sheet.png").height < 2 * 160


@pytest.mark.parametrize("command", [("query", "--key", "red", "--sheet"), ("plot", "loss", "-o")])
def test_output_overwrites_only_files_that_imgindex_drew(
    run_cli, solid_color_index, photo_directory, command
):
    original_bytes = (photo_directory / "00.png").read_bytes()
    assert run_cli(*command, photo_directory / "00.png").status == 1
    assert (photo_directory / "00.png").read_bytes() == original_bytes
    assert [run_cli(*command, photo_directory / "new.png").status for _ in range(2)] == [0, 0]
    assert (
        run_cli(*command, photo_directory / "new.txt").status
        == run_cli(*command, photo_directory / "no" / "new.png").status
        == 2
    )


def test_an_ellipse_matches_the_color_and_covariance_of_its_gaussian(index):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).line([(40, 40), (216, 216)], COLORS["red"], 36)
    signature = index.describe(image)
    ellipses = compute_ellipses(signature)
    red = min(ellipses, key=lambda e: np.abs(np.subtract(ImageColor.getrgb(e.color), COLORS["red"])).sum())
    assert np.allclose(ImageColor.getrgb(red.color), COLORS["red"], atol=12)
    assert red.angle % 180 == pytest.approx(45, abs=10) and red.x == pytest.approx(red.y, abs=0.05)
    for ellipse in ellipses:  # the end of each axis is that many standard deviations out
        [component] = np.flatnonzero(signature.mixture.means[:, 3] == ellipse.x)[:1]
        precision = np.linalg.inv(signature.mixture.covariances[component, 3:, 3:])
        for radius, degrees in [(ellipse.major, ellipse.angle), (ellipse.minor, ellipse.angle + 90)]:
            end = radius * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
            assert end @ precision @ end == pytest.approx(ELLIPSE_RADIUS_SIGMAS**2, rel=1e-3)


def test_the_dendrogram_and_loss_figures_show_the_linkage(index, photo_directory):
    index.add(photo_directory)
    heights = index.linkage()[0][:, 2]
    tree, thumbnail_axes = figures.dendrogram(index, 5).axes
    assert sorted(line.get_xdata().max() for line in tree.lines) == pytest.approx(heights[-4:])
    assert (
        len(thumbnail_axes.images) == 5 and sum(int(text.get_text()) for text in thumbnail_axes.texts) == 12
    )
    steps, total = figures.information_loss(index).axes
    assert np.cumsum(steps.lines[0].get_ydata()) == pytest.approx(heights)
    assert total.lines[0].get_xdata()[[0, -1]].tolist() == [11, 1]


def test_a_cluster_is_drawn_with_all_its_members_gaussians(index, photo_directory):
    index.add(photo_directory)
    cluster = index.clusters(2)[0]
    plotted = figures.cluster_mixture(index, cluster).axes[1].patches
    assert len(plotted) == sum(len(index.signature(key).mixture.weights) for key in cluster.keys)


@pytest.mark.filterwarnings("error")
def test_a_key_is_drawn_without_math_parsing(run_cli, index, tmp_path):
    index.add_images([(SPECIAL_KEY, make_test_image(0))])
    assert run_cli("plot", "mixture", "--key", SPECIAL_KEY, "-o", tmp_path / "out.svg").status == 0
    assert ElementTree.parse(tmp_path / "out.svg").getroot().tag.endswith("svg")
    assert (
        figures.mixture(index, key=SPECIAL_KEY).axes[0].get_title("left") == r'"><b>$x^{$ \ caf\xe9 猫\n\x1b'
    )


def test_plot_writes_each_figure(run_cli, solid_color_index, photo_directory, monkeypatch):
    monkeypatch.chdir(photo_directory)
    assert run_cli("plot", "dendrogram").status == run_cli("plot", "mixture", "00.png").status == 0
    assert Image.open("dendrogram.png").format == Image.open("mixture.png").format == "PNG"
    for _ in range(2):
        assert run_cli("plot", "mixture", "--cluster", 2, "-n", 2, "-o", "cluster.pdf").status == 0
    assert (photo_directory / "cluster.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "status", "expected_message"),
    [
        (["dendrogram"], 1, "add more images"),
        (["loss", "out.png"], 2, "-o"),
        (["mixture"], 2, "--key"),
        (["mixture", "absent.png"], 1, "absent.png"),
        (["mixture", "--cluster", 3], 2, "no cluster 3"),
    ],
)
def test_plot_reports_invalid_input_and_writes_no_file(
    run_cli, index, tmp_path, arguments, status, expected_message
):
    result = run_cli("plot", *arguments, "-o", tmp_path / "out.png")
    assert result.status == status and expected_message in result.stderr
    assert not (tmp_path / "out.png").exists()


def test_the_curves_plot_the_evaluation_values(run_cli, photo_directory, tmp_path):
    for number, path in enumerate(sorted(photo_directory.iterdir())):
        (photo_directory / f"${number % 2}^$").mkdir(exist_ok=True)
        shutil.move(path, photo_directory / f"${number % 2}^$")
    evaluation = imgindex.evaluate(photo_directory)
    plotted = [
        list(line.get_ydata()) for axes in curves.evaluation_curves(evaluation).axes for line in axes.lines
    ]
    expected = [clustering.label_bits for clustering in evaluation.clusterings]
    expected += [
        retrieval.precision for experiment in evaluation.experiments for retrieval in experiment.retrievals
    ]
    assert expected and all(curve in plotted for curve in expected)
    assert run_cli("plot", "evaluation", photo_directory, "-o", tmp_path / "curves.png").status == 0


def test_a_notebook_shows_matches_in_order_even_after_the_index_is_closed(solid_color_index):
    [matches] = solid_color_index.query_many([Image.new("RGB", (9, 9), "red")], by="layout")
    solid_color_index.close()
    thumbnails = re.findall(r'base64,([^"]+)', matches._repr_html_())
    colors = [Image.open(io.BytesIO(base64.b64decode(data))).getpixel((5, 5)) for data in thumbnails]
    assert np.allclose(colors, list(COLORS.values()), atol=6)
    shutil.rmtree(solid_color_index.path)
    assert matches._repr_html_() is None


def test_keys_are_html_escaped_in_a_notebook(index):
    index.add_images([(SPECIAL_KEY, make_test_image(0)), ("<script>", make_test_image(1))])
    clusters = index.clusters(1)
    for result in (index.query(make_test_image(0)), clusters, clusters[0]):
        tags, parser = [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes, tags=tags: tags.append(tag)
        parser.feed(result._repr_html_().encode().decode())
        assert tags.count("img") == 2 and "script" not in tags
        assert '"><b>$' not in result._repr_html_()


def test_results_pickle_without_an_index_reference(solid_color_index):
    matches, clusters = solid_color_index.query(key="red"), solid_color_index.clusters(2)
    for result in (matches, clusters, clusters[0]):
        assert pickle.loads(pickle.dumps(result)) == result
        assert solid_color_index.path.parent.name.encode() not in pickle.dumps(result)
    assert vars(matches) == vars(clusters) == {}
    assert vars(clusters[0]) == dataclasses.asdict(clusters[0])
