import numpy as np
import pytest
import pywt
import skimage.color
from PIL import Image
from synthetic_images import encode_image, make_test_image

import imgindex
from imgindex.features import color
from imgindex.features.pyramid import build_pyramid
from imgindex.features.sketch import compute_sketch

COLORS = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
COLORS[0, :8] = 255 * np.array(list(np.ndindex(2, 2, 2)))


def test_levels_are_the_haar_scaling_coefficients():
    levels = build_pyramid(COLORS)
    assert [level.shape for level in levels] == [(side, side, 3) for side in (1, 2, 4, 8, 16, 32, 64)]
    for halvings, level in enumerate(reversed(levels)):
        scaling = pywt.wavedec2(COLORS.astype(float), "haar", level=halvings, axes=(0, 1))[0]
        assert np.abs(level - scaling / 2**halvings).max() <= 0.5 + 1e-9


@pytest.mark.parametrize("side", [8, 32, 128])
@pytest.mark.parametrize(
    ("space", "grids"), [("lab", [(6, 6), (4, 3), (3, 5)]), ("rgb", [(5, 4), (4, 5), (4, 5)])]
)
def test_a_sketch_is_the_weighted_means_of_cells_and_their_mean_deviation(side, space, grids):
    finest = color.convert_from_rgb(np.asarray(make_test_image(1).resize((side, side))), space)
    cells = [
        cell - 128.0
        for channel, (row_count, column_count) in enumerate(grids)
        for band in np.split(finest[..., channel], np.arange(1, row_count) * side // row_count)
        for cell in np.split(band, np.arange(1, column_count) * side // column_count, axis=1)
    ]
    means = np.array([16 * cell.sum() / side**2 + 128 for cell in cells])
    deviations = np.array([16 * np.abs(cell - cell.mean()).sum() / side**2 for cell in cells])
    expected = np.zeros((3, 64))
    expected[:, : len(cells)] = means + np.outer([0, -0.8, 0.8], deviations)
    expected[0, -1] = 32 + 0.08 * deviations.sum()
    assert np.abs(np.vstack(compute_sketch(finest, space)) - np.clip(expected, 0, 255)).max() < 0.501


def test_lab_agrees_with_scikit_image():
    expected = skimage.color.rgb2lab(COLORS) * [2.55, 1, 1] + [0, 128, 128]
    assert np.abs(color.convert_to_lab(COLORS) - expected).max() < 0.52


def test_hsv_agrees_with_scikit_image():
    hue, saturation, value = np.moveaxis(skimage.color.rgb2hsv(COLORS), -1, 0)
    plane = 127 * saturation * np.exp(2j * np.pi * hue)
    expected = np.dstack([255 * value, plane.real + 128, plane.imag + 128])
    assert np.abs(color.convert_to_hsv(COLORS) - expected).max() < 0.51


@pytest.mark.parametrize("space", ["lab", "rgb", "hsv"])
def test_color_conversion_round_trips(space):
    assert (
        np.abs(color.convert_to_rgb(color.convert_from_rgb(COLORS, space), space).astype(int) - COLORS).mean()
        < 1
    )


@pytest.mark.parametrize(("space", "size"), [("lab", 32), ("rgb", 8), ("hsv", 64), ("rgb", 512)])
def test_settings_affect_only_the_pyramid(tmp_path, index, space, size):
    image = make_test_image(1, (640, 512))
    with imgindex.open(tmp_path / "other", "a", color_space=space, size=size, workers=0) as other:
        signature = other.describe(image)
        for opened in (index, other):
            opened.add_images((str(seed), make_test_image(seed)) for seed in range(5))
        assert other.query(image) == index.query(image)
        assert other.query(image, by="layout")[0].key == "1"
        assert other.check().ok
    assert [len(level) for level in signature.pyramid] == [2**level for level in range(size.bit_length())]
    expected = color.convert_from_rgb(np.array(image.resize((size, size), Image.Resampling.BOX)), space)
    assert np.abs(signature.pyramid[-1].astype(int) - expected).mean() < 2


def test_an_image_always_has_the_same_signature(index):
    content = encode_image(make_test_image(3), "JPEG")
    first = index.describe(content)
    index.describe(make_test_image(4))
    assert index.describe(content).record.tobytes() == first.record.tobytes()


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 300, 3), (40, 40, 3)])
def test_flat_images_have_valid_signatures_and_match_themselves(index, shape):
    pixels = np.full(shape, (200, 30, 90), np.uint8)
    signature = index.describe(pixels)
    assert all((level == signature.pyramid[0]).all() for level in signature.pyramid)
    assert signature.mixture.weights.sum() == pytest.approx(1)
    index.add_images([("flat", pixels), ("other", make_test_image(0))])
    size = pixels.shape[1::-1]
    expected = imgindex.Match("flat", 0, "identical", {}, *size)
    expected.rectangle = (0, 0, *size)
    for by in ("auto", "layout", "regions", "copy"):
        assert index.query(pixels, by=by)[0] == expected
