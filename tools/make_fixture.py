"""Write tests/fixtures/format-N.tar.xz: a small index in the current format, with queries and their results.

Run it once for each new format. A released format's fixture must never be regenerated.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import sample_group
from PIL import ExifTags, Image, ImageOps

import imgindex
from imgindex.storage.manifest import FORMAT_VERSION

TESTS_DIRECTORY = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS_DIRECTORY))

from synthetic_images import encode_image, make_test_image  # noqa: E402

IMAGE_SIZE = (192, 128)
FLAT_IMAGE_COUNT = 1540  # flat images compress well; enough for descriptor tables and a nested dendrogram


def populate_index(index: imgindex.Index, directory: Path) -> None:
    """Add the fixture's entries to `index`, writing its image files below `directory`."""
    photo_directory = directory / "photos"
    photo_directory.mkdir()
    for seed in range(3):
        exif = Image.Exif()
        exif[ExifTags.Base.Model] = f"Camera {seed}"
        make_test_image(seed, IMAGE_SIZE).save(photo_directory / f"{seed}.jpg", exif=exif)
    index.add(photo_directory, metadata={"album": "été"})
    index.relocate(photo_directory, "/photos")
    index.add_images(
        (f"scene-{seed}", encode_image(make_test_image(seed, IMAGE_SIZE)), {"shop": seed % 3})
        for seed in range(3, 24)
    )
    index.add_images(
        [
            ("long" * 200 + "\udcff", encode_image(make_test_image(3, IMAGE_SIZE))),
            ("small", make_test_image(4, IMAGE_SIZE).reduce(2)),
        ]
    )
    colors = np.random.default_rng(0).integers(0, 256, (FLAT_IMAGE_COUNT, 1, 1, 3), np.uint8)
    index.add_images((f"flat-{number}", color) for number, color in enumerate(colors))
    index.mark_distinct(["scene-5", "scene-6"])
    # The group is unregistered, so its records test the stored layout alone: present, replaced and removed.
    sample_group.create_group(index)
    sample_group.supply_values(index, {"scene-7": 1, "scene-8": 2, "scene-23": 3})
    sample_group.supply_values(index, {"scene-8": 4})
    index.remove(["scene-23"])


def main() -> None:
    """Write the fixture archive for the current format. Fails if it already exists."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        imgindex.open(Path(temporary_directory, "index"), "a", workers=0) as index,
    ):
        directory = Path(temporary_directory)
        populate_index(index, directory)
        (directory / "queries").mkdir()
        ImageOps.mirror(make_test_image(5, IMAGE_SIZE).crop((10, 8, 180, 120))).save(
            directory / "queries" / "edited.jpg"
        )
        make_test_image(100, IMAGE_SIZE).save(directory / "queries" / "unrelated.png")
        expected = {
            "entries": [entry.to_json() for entry in index.list()],
            "matches": {
                query.name: {
                    by: [match.to_json() for match in index.query(query, k=5, by=by, exact=True)]
                    for by in (measure.name for measure in index.list_measures())
                }
                for query in (directory / "queries").iterdir()
            },
            "duplicates": [group.keys for group in index.duplicates(offline=True)],
            "group_values": {
                key: values for key, (_, values) in sample_group.read_values(index).items() if values
            },
            "linkage": index.linkage()[0].tolist(),
        }
        (directory / "expected.json").write_text(json.dumps(expected))
        index.close()
        (directory / "index" / "lock.mdb").unlink()
        with tarfile.open(
            TESTS_DIRECTORY / "fixtures" / f"format-{FORMAT_VERSION}.tar.xz", "x:xz"
        ) as archive:
            for name in ("index", "photos", "queries", "expected.json"):
                archive.add(
                    directory / name,
                    name,
                    filter=lambda member: member.replace(uname="", gname="", deep=False),
                )


if __name__ == "__main__":
    main()
