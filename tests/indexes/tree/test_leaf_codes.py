import numpy as np
import pytest

from imgindex.indexes.tree import leaf_codes, nodes
from imgindex.indexes.tree.constants import NODE_HEADER_BYTES
from imgindex.native.kernels import kernel


def make_vectors(entry_count, width, sigma):
    rng = np.random.default_rng(entry_count)
    return np.clip(rng.normal(rng.integers(0, 256, width), sigma, (entry_count, width)), 0, 255).astype(
        np.uint8
    )


def quantize_bytes(values, center, step):
    """How many of the three thresholds each byte has reached."""
    return sum(values.astype(int) >= center.astype(int) + offset for offset in (-step, 0, step))


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(("entry_count", "sigma"), [(1, 0), (8, 0.3), (13, 12), (192, 200)])
def test_code_layout_matches_the_documented_format(entry_count, width, sigma):
    vectors = make_vectors(entry_count, width, sigma)
    encoded = leaf_codes.encode_leaf(vectors)
    step, center = int.from_bytes(encoded[:4], "little"), encoded[4 : 4 + width]
    assert np.abs(center - vectors.mean(axis=0)).max() <= 0.5
    assert step == max(1, round(1.3 * np.abs(vectors - center.astype(int)).mean()))
    bits = np.unpackbits(encoded[4 + width :], bitorder="little").reshape(-1, width // 64, 2, 8, 64)
    signs, magnitudes = bits.transpose(2, 0, 3, 1, 4).reshape(2, -1, width)[:, :entry_count]
    assert (np.where(signs, 2 + magnitudes, 1 - magnitudes) == quantize_bytes(vectors, center, step)).all()


@kernel
def run_code_filter(query, level, leaf, cutoff):
    row_addresses = np.empty(leaf[1] + 1, np.int64)
    count = leaf_codes.filter_by_codes(
        leaf_codes.CodeQuery(query, level, cutoff, 1.0, np.empty(12, np.int64)),
        leaf,
        row_addresses,
        0,
        leaf[0],
    )
    return (row_addresses[:count] - leaf[0] - NODE_HEADER_BYTES) // 4


@pytest.mark.parametrize(("compared_bytes", "width"), [(64, 64), (64, 128), (128, 128)])
@pytest.mark.parametrize("bound_offset", [0, 9])
def test_code_filter_keeps_vectors_whose_estimated_distance_is_within_the_cutoff(
    compared_bytes, width, bound_offset
):
    vectors, query = np.split(make_vectors(190, width, 15), [189])
    leaf = np.frombuffer(nodes.pack_leaf(np.arange(189, dtype=np.uint32), vectors), np.uint8)
    bounds = np.clip(query + np.array([[-bound_offset], [bound_offset]]), 0, 255).astype(np.uint8)
    distances = np.abs(vectors.astype(int) - bounds[:, None])[..., :compared_bytes].sum(axis=2).mean(axis=0)

    def select_indices(cutoff):
        level = np.array([0, 0, width, compared_bytes, 1, width])
        return run_code_filter(
            bounds.ctypes.data, level, np.array([leaf.ctypes.data, 189]), int(cutoff)
        ).tolist()

    encoded = leaf_codes.encode_leaf(vectors)
    step, center = int(encoded[0]), encoded[4 : 4 + compared_bytes]
    query_bins = quantize_bytes(bounds[:, None, :compared_bytes], center, step)
    crossings = (
        np.abs(quantize_bytes(vectors[:, :compared_bytes], center, step) - query_bins)
        .sum(axis=2)
        .mean(axis=0)
    )
    from_center = np.abs(bounds[:, :compared_bytes] - (center - 0.5)).sum(axis=1).mean()
    estimates = from_center + step * (crossings - np.abs(query_bins - 1.5).sum(axis=2).mean())
    assert np.corrcoef(estimates, distances)[0, 1] > 0.7
    for cutoff in (0, *np.quantile(estimates, [0.1, 0.5]).round(), 1 << 30):
        required, allowed = (
            set(np.flatnonzero(estimates <= cutoff + step + tolerance)) for tolerance in (-1, 1)
        )
        assert required <= set(select_indices(cutoff)) <= allowed
