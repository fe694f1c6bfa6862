import numpy as np
import pytest
from PIL import Image
from scipy.sparse.csgraph import connected_components

import imgindex
from imgindex.search.duplicates import components

CROP_BOXES = [(0, 0, 1, 1), (0, 0, 0.75, 0.8), (0.25, 0.2, 1, 1), (0.2, 0.15, 0.8, 0.85)]


@pytest.fixture(scope="module")
def crop_index(get_dataset, tmp_path_factory):
    """An index of 120 crops of 30 photos, whose files have since been deleted."""
    directory = tmp_path_factory.mktemp("crops")
    for number, path in enumerate(sorted(get_dataset("corel1k").glob("*/*.jpg"))[::33][:30]):
        with Image.open(path) as image:
            for crop_number, box in enumerate(CROP_BOXES):
                crop = image.crop(tuple(np.multiply(box, image.size * 2)))
                crop.save(directory / f"{number:02}-{crop_number}.jpg")
    with imgindex.open(tmp_path_factory.mktemp("index"), "a", workers=0) as index:
        index.add(directory)
        index.mark_distinct(index.keys()[:4])
        for path in directory.iterdir():
            path.unlink()
        yield index


@pytest.fixture(scope="module")
def expected_components(crop_index):
    """The components of the exhaustive copy queries, by SciPy."""
    keys = np.array(crop_index.keys())
    adjacency = [
        np.isin(keys, [match.key for match in crop_index.query(key=key, k=120, by="copy", exact=True)])
        for key in keys
    ]
    _, labels = connected_components(np.array(adjacency), directed=False)
    return {frozenset(keys[labels == label]) for label in labels if np.sum(labels == label) > 1}


@pytest.mark.parametrize("max_exhaustive_rows", [components.MAX_EXHAUSTIVE_ROWS, 0])
def test_groups_are_the_components_of_the_copy_pairs(
    crop_index, expected_components, monkeypatch, max_exhaustive_rows
):
    monkeypatch.setattr(components, "MAX_EXHAUSTIVE_ROWS", max_exhaustive_rows)
    groups = list(crop_index.duplicates(connected=True))
    assert len(groups) == len(expected_components) >= 25
    assert {frozenset(group.keys) for group in groups} == expected_components
    assert {member.status for group in groups for member in group.members} == {"keep"}


def test_the_command_groups_identical_files_and_applies_filters(run_cli, index, photo_directory):
    paths = [photo_directory / name for name in ("00.png", "same.png", "unselected.png")]
    for path in paths[1:]:
        path.write_bytes(paths[0].read_bytes())
    index.add(photo_directory)
    index.update_metadata({path: {"set": 1} for path in paths[:2]})
    [group] = run_cli("duplicates", "--connected", "--where", "set=1", "--json").json
    assert group["keys"] == [str(path) for path in paths[:2]]
    assert [member["relation"] for member in group["members"]] == ["primary", "identical"]
    assert run_cli("duplicates", "--connected", "--redundant-only").status == 2
