"""Query an index from several processes and threads while four other processes add, remove and compact.

    python tools/concurrency.py [--queries 100000] [--images 1600] [--seed 0]

Every result is compared with distances computed beforehand on a static index of all the images. Writers
commit and remove keys in pairs that share an image, so a match without its partner is a torn commit.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from crash_trial import add_seeded_images, make_seeded_image

import imgindex

WRITER_COUNT, READER_COUNT, THREAD_COUNT = 4, 2, 2
IMAGES_PER_WRITER = 24
MEASURES = ("auto", "layout", "regions", "copy")
K = 6


@dataclass(frozen=True)
class GroundTruth:
    """Expected results. Seeds below `fixed_count` are always indexed; writers add and remove the rest."""

    fixed_count: int
    signatures: dict[int, imgindex.Signature]  # of the query images, by seed
    distances: dict[tuple[int, str], dict[int, float]]  # by query and measure, then by match


def prepare_ground_truth(workspace: Path, fixed_count: int) -> GroundTruth:
    """Create in `workspace` an index of `fixed_count` images, and return the expected query results."""
    image_count = fixed_count + WRITER_COUNT * IMAGES_PER_WRITER
    with imgindex.open(workspace / "index", "a", workers=0, leaf_size=8) as index:
        add_seeded_images(index, {f"{seed} fixed": seed for seed in range(fixed_count)})
        index.backup(workspace / "everything")
    with imgindex.open(workspace / "everything", "a", workers=0) as index:
        add_seeded_images(index, {f"{seed} transient": seed for seed in range(fixed_count, image_count)})
        signatures = {
            seed: index.describe(make_seeded_image(seed))
            for seed in [*range(16), *range(fixed_count, image_count, 2)]
        }
        distances = {
            (seed, by): {
                match.metadata["seed"]: match.distance
                for match in index.query(signature, image_count, by, exact=True)
            }
            for seed, signature in signatures.items()
            for by in MEASURES
        }
    return GroundTruth(fixed_count, signatures, distances)


def run_writer(directory: Path, first_seed: int, seed: int) -> Counter[str]:
    """Add and remove the images from `first_seed` in the index at `directory`, until a stop file appears.

    `seed` determines the actions. Asserts that no other writer undoes them, and returns their counts.
    """
    rng, counts, indexed_seeds = random.Random(seed), Counter[str](), set[int]()
    writer_seeds = range(first_seed, first_seed + IMAGES_PER_WRITER)

    def make_key_pairs(seeds: set[int]) -> dict[str, int]:
        """Return two keys for each of `seeds`, mapped to that seed."""
        return {f"{seed} {side}": seed for seed in seeds for side in ("left", "right")}

    with imgindex.open(directory, "a", workers=0, timeout=300) as index:
        while not (directory.parent / "stop").exists() or counts["compact"] == 0:
            action = rng.choices(["add", "remove", "compact"], [10, 8, 1])[0]
            selected_seeds = {rng.choice(writer_seeds)}
            if action == "add":
                add_seeded_images(index, make_key_pairs(selected_seeds))
                indexed_seeds |= selected_seeds
            elif action == "remove":
                selected_seeds = set(rng.sample(sorted(indexed_seeds), min(2, len(indexed_seeds))))
                index.remove(make_key_pairs(selected_seeds))
                indexed_seeds -= selected_seeds
            else:
                index.compact()
            assert {key for key in make_key_pairs(set(writer_seeds)) if key in index} == set(
                make_key_pairs(indexed_seeds)
            )
            counts[action] += 1
    return counts


def run_reader(directory: Path, ground_truth: GroundTruth, query_count: int, seed: int) -> Counter[str]:
    """Run `query_count` queries, chosen by `seed`, from threads that share the index at `directory`.

    Checks them against `ground_truth`, and returns their counts.
    """
    with imgindex.open(directory) as index, ThreadPoolExecutor(THREAD_COUNT) as threads:
        futures = [
            threads.submit(
                _run_queries,
                index,
                ground_truth,
                -(-query_count // THREAD_COUNT),
                random.Random(seed * THREAD_COUNT + thread),
            )
            for thread in range(THREAD_COUNT)
        ]
        return sum((future.result() for future in futures), Counter())


def _run_queries(
    index: imgindex.Index, ground_truth: GroundTruth, query_count: int, rng: random.Random
) -> Counter[str]:
    """Check `query_count` queries on `index`, chosen by `rng`, against `ground_truth`. Returns counts."""
    counts, seeds = Counter[str](), list(ground_truth.signatures)
    for _ in range(query_count):
        seed, by, exact = rng.choice(seeds), rng.choice(MEASURES), rng.random() < 0.05
        matches = index.query(ground_truth.signatures[seed], K, by, exact)
        if error := _find_match_error(matches, ground_truth, seed, by, exact):
            raise AssertionError(f"image {seed} by {by}: {error}: {matches}")
        counts["queries"] += 1
        counts["matches on changing keys"] += sum(
            match.metadata["seed"] >= ground_truth.fixed_count for match in matches
        )
    return counts


def _find_match_error(
    matches: imgindex.Matches, ground_truth: GroundTruth, seed: int, by: str, exact: bool
) -> str | None:
    """Return how `matches` contradicts `ground_truth`, or None. The query had `seed`, `by` and `exact`."""
    expected, keys = ground_truth.distances[seed, by], [match.key for match in matches]
    for rank, match in enumerate(matches, 1):
        match_seed = int(match.key.split()[0])
        if match.metadata != {"seed": match_seed} or (match.relation == "identical") != (match_seed == seed):
            return f"{match.key} has another entry's metadata or relation"
        if not abs(match.distance - expected.get(match_seed, -1)) <= 1e-4 * (1 + match.distance):
            return f"{match.key} is at the wrong distance"
        if (
            match_seed >= ground_truth.fixed_count
            and rank < K
            and not {f"{match_seed} left", f"{match_seed} right"} <= set(keys)
        ):
            return f"{match.key} lacks its partner"
    if len(set(keys)) != (len(keys) if by == "copy" else K):
        return "too few matches"
    if seed < ground_truth.fixed_count and keys[:1] != [f"{seed} fixed"]:
        return "the image itself is missing"
    fixed_seeds = (
        [other for other in expected if other < ground_truth.fixed_count] if exact and matches else []
    )
    if any(
        expected[other] < 0.999 * matches[-1].distance and f"{other} fixed" not in keys
        for other in fixed_seeds
    ):
        return "a nearer image is missing"
    return None


def run_stress_test(workspace: Path, query_count: int, image_count: int, seed: int) -> Counter[str]:
    """Run `query_count` queries on `image_count` fixed images in `workspace`, beside the writers.

    `seed` determines the operations. Returns their counts, or raises at the first error or wrong match.
    """
    ground_truth, directory = prepare_ground_truth(workspace, image_count), workspace / "index"
    with ProcessPoolExecutor(WRITER_COUNT + READER_COUNT, multiprocessing.get_context("fork")) as pool:
        try:
            writers = [
                pool.submit(run_writer, directory, image_count + n * IMAGES_PER_WRITER, seed + n)
                for n in range(WRITER_COUNT)
            ]
            readers = [
                pool.submit(run_reader, directory, ground_truth, -(-query_count // READER_COUNT), seed + n)
                for n in range(READER_COUNT)
            ]
            counts = sum((reader.result() for reader in readers), Counter[str]())
        finally:
            (workspace / "stop").touch()
        counts = sum((writer.result() for writer in writers), counts)
    with imgindex.open(directory) as index:
        assert (report := index.check()).ok, report.problems
        counts["bytes at the end"] = index.info().bytes
    return counts


def main() -> None:
    """Run the stress test with the command line's options, and print its counts."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--images", type=int, default=1600, help="that stay in the index throughout")
    parser.add_argument("--seed", type=int, default=0)
    options, start_time = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as workspace:
        counts = run_stress_test(Path(workspace), options.queries, options.images, options.seed)
    print(f"No error and no wrong match in {time.monotonic() - start_time:.0f} s")
    for name, count in sorted(counts.items()):
        print(f"  {name}: {count:,}")


if __name__ == "__main__":
    main()
