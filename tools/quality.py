"""Measures how well the default query finds copies and similar images, against pHash, PDQ and a histogram.

    python tools/quality.py --originals PHOTOS --others MORE_PHOTOS --labeled DIRECTORY_OF_CLASSES

The baselines need the `peers` extra.
"""

import argparse
import io
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import image_edits
import numpy as np
from PIL import Image, ImageOps
from scipy import sparse

import imgindex

K = 10
LAYOUT_COUNT = 20  # per category of hard negative
MAX_ORIGINAL_SIDE = 1600  # originals are reduced to this before editing, which keeps a run short


def load_image(source):
    """Decode `source`, a path or bytes, to an upright RGB image of at most `MAX_ORIGINAL_SIDE` a side."""
    image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    image.thumbnail((MAX_ORIGINAL_SIDE, MAX_ORIGINAL_SIDE))
    return ImageOps.exif_transpose(image).convert("RGB")


def _pack_bits(bits):
    """Pack the last axis of the boolean `bits` into uint64 values."""
    return np.packbits(np.asarray(bits, bool), axis=-1).view(np.uint64)


def _compute_hamming_distances(stored, queries):
    """Return (images, queries) distances from each `stored` hash to the nearest hash of each of `queries`."""
    return np.array([np.bitwise_count(stored ^ hashes[:, None]).sum(-1).min(0) for hashes in queries]).T


class Baselines:
    """Exhaustive search by each baseline measure."""

    NAMES = ("pHash", "PDQ", "PDQ x8", "Histogram")

    def __init__(self, paths):
        """Compute the hashes and histograms of the images at `paths`."""
        features = (self._extract_features(load_image(path), all_orientations=False) for path in paths)
        phashes, pdqs, histograms = zip(*features, strict=True)
        self.phashes, self.pdqs = np.concatenate(phashes), np.concatenate(pdqs)
        self.histograms = sparse.vstack(histograms)

    @staticmethod
    def _extract_features(image, all_orientations):
        """Return the (pHash, PDQ hashes, histogram) of `image`, with 8 PDQ hashes if `all_orientations`."""
        import imagehash
        import pdqhash

        pixels = np.asarray(image)
        pdq = pdqhash.compute_dihedral(pixels)[0] if all_orientations else [pdqhash.compute(pixels)[0]]
        counts = np.bincount(((pixels >> 4) @ [256, 16, 1]).ravel(), minlength=4096)
        histogram = sparse.csr_array(np.sqrt(counts / counts.sum(), dtype=np.float32)[None])
        return _pack_bits(imagehash.phash(image).hash.reshape(1, -1)), _pack_bits(pdq), histogram

    def compute_distances(self, images):
        """Yield a (stored, queries) distance array for the query `images`, for each of `NAMES`.

        The histogram's values rank as the Hellinger distance does.
        """
        phashes, pdqs, histograms = zip(
            *(self._extract_features(image, all_orientations=True) for image in images), strict=True
        )
        yield _compute_hamming_distances(self.phashes, phashes)
        yield _compute_hamming_distances(self.pdqs, [hashes[:1] for hashes in pdqs])
        yield _compute_hamming_distances(self.pdqs, pdqs)
        yield -(self.histograms @ sparse.vstack(histograms).toarray().T)


@contextmanager
def open_temporary_index():
    """Yield an empty index that is deleted on exit."""
    with tempfile.TemporaryDirectory() as directory, imgindex.open(Path(directory, "index"), "a") as index:
        yield index


def sample_evenly(items, count):
    """Return up to `count` evenly spaced elements of `items`."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)]


def print_table(header, rows, digits=1):
    """Print a Markdown table of `header` and `rows` (values by name), with `digits` decimals for floats."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for name, values in rows.items():
        cells = (str(value) if isinstance(value, int) else f"{value:.{digits}f}" for value in values)
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def report_edit_recall(index, originals, with_baselines):
    """Print how often edits of the keys `originals` find them in `index`, and the reverse.

    Adds the edits to `index`. `with_baselines` adds a column per baseline.
    """
    keys = sorted(index.keys())
    baselines = Baselines(keys) if with_baselines else None
    images, rng, files, rows = [load_image(key) for key in originals], np.random.default_rng(0), {}, {}
    for name, edit in (image_edits.EDITS | image_edits.HARD_EDITS).items():
        files[name] = [image_edits.encode_lossy(edit(image, rng)) for image in images]
        results = list(zip(originals, index.query_many(files[name], k=K), strict=True))
        is_first = [matches[0].key == key for key, matches in results]
        is_labeled_copy = [
            any(m.key == key and m.relation != "similar" for m in matches) for key, matches in results
        ]
        rows[name] = [is_first, is_labeled_copy]
        for distances in baselines.compute_distances(map(load_image, files[name])) if baselines else ():
            rows[name].append(np.array(keys)[distances.argmin(axis=0)] == originals)

    index.add_images((f"{i} {name}", file) for name in files for i, file in enumerate(files[name]))
    copy_keys = [{match.key for match in index.query(key=key, k=1000, by="copy")} for key in originals]
    for name, row in rows.items():
        row.insert(2, [f"{i} {name}" in copies for i, copies in enumerate(copy_keys)])
    percentages = {name: 100 * np.mean(row, axis=1) for name, row in rows.items()}
    percentages["Mean of the first eleven"] = np.mean(
        [percentages[name] for name in image_edits.HEADLINE_EDITS], axis=0
    )
    print(f"\nPercent of {len(originals)} originals, among {len(keys):,} images")
    header = ["Edit", "First", "`copy`", "Reversed", *(Baselines.NAMES if baselines else ())]
    print_table(
        header,
        {
            name: percentages[name]
            for name in [*image_edits.HEADLINE_EDITS, "Mean of the first eleven", *percentages]
        },
    )


def report_false_copies(index, count, sheet_path):
    """Query with `count` stored images of `index`, and print those that have a `copy`.

    A collection may hold real copies, so the pairs are drawn to `sheet_path`, if given, for inspection.
    """
    queries = sample_evenly(sorted(index.keys()), count)
    results = ((key, index.query(key=key, k=1, by="copy")) for key in queries)
    pairs = [(key, matches[0].key) for key, matches in results if matches and matches[0].relation == "copy"]
    print(f"\n{len(pairs)} of {len(queries):,} stored images have a `copy`")
    for pair in pairs:
        print("   ", *map(ascii, pair))
    if sheet_path and pairs:
        contact_sheet = Image.new("RGB", (6 * 264, 136 * -(-len(pairs) // 6)), "white")
        for i, pair in enumerate(pairs):
            for side, key in enumerate(pair):
                contact_sheet.paste(
                    ImageOps.pad(load_image(key), (128, 128)), (i % 6 * 264 + side * 128, i // 6 * 136)
                )
        contact_sheet.save(sheet_path)


def report_hard_negatives(originals):
    """Print the false matches among hard negatives made from the paths `originals`.

    Also prints how often a half-size file of the first, which is the only true copy, is found.
    """
    rows = {}
    for category in image_edits.HARD_NEGATIVES:
        counts = Counter()
        for seed, key in enumerate(
            sample_evenly(originals, LAYOUT_COUNT), 1000
        ):  # not the seeds of the tests or the tuning
            images = image_edits.make_hard_negatives(category, load_image(key), seed, count=3)
            format = "PNG" if images[0].mode == "RGBA" else "JPEG"
            files = {str(i): image_edits.encode_lossy(image, format, 90) for i, image in enumerate(images)}
            with open_temporary_index() as index:
                index.add_images(files.items())
                for name in files:
                    counts["copy"] += len(index.query(key=name, by="copy")) > 0
                counts["grouped"] += sum(len(group.members) for group in index.duplicates())
                smaller = image_edits.encode_lossy(image_edits.resize_image(images[0], None, 0.5), format, 60)
                counts["found"] += any(match.key == "0" for match in index.query(smaller, by="copy"))
            counts.update(images=len(files), layouts=1)
        found = 100 * counts["found"] / counts["layouts"]
        rows[category] = [counts["images"], counts["copy"], counts["grouped"], found]
    print_table(
        ["Hard negative", "Images", "With a false `copy`", "In `duplicates`", "Half size found, %"], rows, 0
    )


def compute_precision(directory, with_baselines):
    """Return the mean fraction of an image's `K` best matches that share its subdirectory of `directory`.

    The list has imgindex's value, then each baseline's if `with_baselines`.
    """
    with open_temporary_index() as index:
        index.add(directory)
        keys = sorted(index.keys())
        index_by_key = {key: position for position, key in enumerate(keys)}
        nearest = [[[index_by_key[match.key] for match in index.query(key=key, k=K)] for key in keys]]
    for distances in Baselines(keys).compute_distances(map(load_image, keys)) if with_baselines else ():
        others = np.where(np.eye(len(keys), dtype=bool), np.inf, distances)
        nearest.append(np.argsort(others.T, kind="stable")[:, : min(K, len(keys) - 1)])
    labels = np.array([Path(key).relative_to(directory.absolute()).parts[0] for key in keys])
    return [np.mean(labels[np.array(best)] == labels[:, None]) for best in nearest]


def main(arguments=None):
    """Run the benchmarks selected by the command-line `arguments`, which default to `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--originals", type=Path, help="photos to edit")
    parser.add_argument("--others", type=Path, nargs="+", default=[], help="more photos to index with them")
    parser.add_argument(
        "--labeled", type=Path, nargs="+", default=[], help="directories with one subdirectory per class"
    )
    parser.add_argument("--queries", type=int, default=100, help="originals to edit (100)")
    parser.add_argument("--unedited", type=int, default=5000, help="queries for false copies (5000)")
    parser.add_argument("--sheet", type=Path, help="an image file to draw those pairs in")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args(arguments)
    if not (options.originals or options.labeled):
        parser.error("give --originals or --labeled")

    if options.originals:
        with open_temporary_index() as index:
            index.add(options.originals)
            # The limits were tuned on the first, third, fifth... COREL photos, so measure on the others.
            originals = sample_evenly(sorted(index.keys())[1::2], options.queries)
            if not originals:
                parser.error("--originals must hold at least two images")
            index.add(options.others)
            report_false_copies(index, options.unedited, options.sheet)
            report_edit_recall(index, originals, options.peers)
        report_hard_negatives(originals)
    if options.labeled:
        rows = {directory.name: compute_precision(directory, options.peers) for directory in options.labeled}
        print_table([f"Precision at {K}", "imgindex", *(Baselines.NAMES if options.peers else ())], rows, 3)


if __name__ == "__main__":
    main()
