"""Any sequence of changes leaves an index that agrees with a dictionary, and passes `check`."""

import functools
import itertools
import math
import tempfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import sample_group
from crash_trial import make_seeded_image
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import imgindex
from imgindex.features.column_groups import State
from imgindex.indexes import descriptor_tables
from imgindex.indexes.editor import edit_index
from imgindex.indexes.tree import editor, specs
from imgindex.ingest import pipeline
from imgindex.storage import keyspace

KEYS = st.integers(0, 79).map("key {}".format)
SEEDS = st.integers(0, 119)
METADATA = st.dictionaries(st.sampled_from("ab"), st.sampled_from([0, 1, "0", None, [0]]))


@functools.cache
def get_image(seed):
    """The side varies, so that the sample group's computation gives every state."""
    return make_seeded_image(seed, 21 + seed % 7)


coverage_counts = Counter()  # how often each index structure occurred


class IndexStateMachine(RuleBasedStateMachine):
    @initialize(leaf_size=st.sampled_from([2, 1, 5]), size=st.sampled_from([8, 32]))
    def create(self, leaf_size, size):
        self.directory = tempfile.TemporaryDirectory()
        self.index = imgindex.open(self.directory.name, "a", workers=0, leaf_size=leaf_size, size=size)
        self.reader = imgindex.open(self.directory.name)
        self.model = {}
        self.group_width = None  # until the index has the sample group
        self.value_by_seed = {}  # the group's (state, values), for the images that are not pending

    def teardown(self):
        if hasattr(self, "model"):
            self.index.close()
            self.reader.close()
            self.directory.cleanup()

    @rule(items=st.lists(st.tuples(KEYS, SEEDS, METADATA), max_size=5))
    def add(self, items):
        expected = Counter()
        for key, seed, metadata in items:
            old_seed, old_metadata = self.model.get(key, (None, {}))
            expected["added" if old_seed is None else "unchanged" if old_seed == seed else "updated"] += 1
            self.model[key] = seed, old_metadata | metadata
            if self.group_width:
                computed_value = sample_group.get_expected_value(*get_image(seed).size, self.group_width)
                self.value_by_seed.setdefault(seed, computed_value)
        report = self.index.add_images((key, get_image(seed), metadata) for key, seed, metadata in items)
        assert report == imgindex.AddReport(**expected)
        self.drop_unreferenced_values()

    @rule(start=st.integers(0, 40), count=st.sampled_from([40, 15]), shift=st.integers(0, 40))
    def add_many(self, start, count, shift):
        self.add([(f"key {n}", n + shift, {"a": n % 2}) for n in range(start, start + count)])

    @rule(key_index=st.integers(0, 79), seed=SEEDS, metadata=METADATA)
    def replace(self, key_index, seed, metadata):
        self.add([(key, seed, metadata) for key in self.select_key(key_index)])

    @rule(key_index=st.integers(0, 79))
    def add_remove_and_compact(self, key_index):
        """Random rules alone seldom leave a short run anything to compact."""
        self.add_many(key_index % 40, 15, key_index // 2)
        self.remove(self.select_key(key_index))
        self.compact()

    @rule(key_index=st.integers(0, 79), metadata=METADATA, should_replace=st.booleans())
    def update_metadata(self, key_index, metadata, should_replace):
        for key in self.select_key(key_index):
            seed, old = self.model[key]
            self.model[key] = seed, metadata if should_replace else old | metadata
            self.index.update_metadata(key, metadata, replace=should_replace)

    @rule(keys=st.lists(KEYS, max_size=20, unique=True) | st.just([f"key {n}" for n in range(80)]))
    def remove(self, keys):
        assert self.index.remove(keys) == [key for key in keys if self.model.pop(key, None)]
        self.drop_unreferenced_values()

    @rule(value=st.sampled_from([0, 1]))
    def remove_where(self, value):
        assert self.index.remove(where={"a": value}) == [
            key for key in self.get_keys_with_value(value) if self.model.pop(key)
        ]
        self.drop_unreferenced_values()

    @rule(width=st.sampled_from([2, 5]))
    def create_group(self, width):
        sample_group.create_group(self.index, width)
        self.group_width, self.value_by_seed = width, {}

    @rule(key_index=st.integers(0, 79), value=st.integers(0, 9))
    def supply_value(self, key_index, value):
        if not self.group_width:
            self.create_group(3)
        for key in self.select_key(key_index):
            sample_group.supply_values(self.index, {key: value})
            self.value_by_seed[self.model[key][0]] = State.PRESENT, [value] * self.group_width

    @rule()
    def drop_group(self):
        if self.group_width:
            with edit_index(self.index._store) as index_editor:
                index_editor.drop_group(sample_group.NAME)
        self.group_width, self.value_by_seed = None, {}

    @rule()
    def backfill(self):
        """An application's images have no file, so they stay pending."""
        assert self.index.backfill().updated == 0

    @rule()
    def compact(self):
        coverage_counts["compactions"] += self.index.info().removed > 0
        self.index.compact()
        assert self.index.info().removed == 0

    @rule()
    def rebuild(self):
        self.index.rebuild()

    @rule()
    def reopen(self):
        self.index.close()
        self.reader.close()
        self.index = imgindex.open(self.directory.name, "r+", workers=0)
        self.reader = imgindex.open(self.directory.name)

    @invariant()
    def assert_check_passes(self):
        assert self.index.check().problems == []
        with self.index._store.open_snapshot() as snapshot:
            coverage_counts["nested blocks"] += len(list(snapshot.scan_prefix(keyspace.MERGES))) > 3
            coverage_counts["deep trees"] += (
                sum(key[-1] & 1 for key, _ in snapshot.scan_prefix(keyspace.LAYOUT_NODES)) > 3
            )
            coverage_counts["copy tables"] += len(snapshot.manifest.tables) > 1

    @invariant()
    def assert_entries_match_model(self):
        assert [(entry.key, entry.metadata) for entry in self.reader.list()] == [
            (key, metadata) for key, (_, metadata) in sorted(self.model.items())
        ]
        assert self.reader.info().distinct == len({seed for seed, _ in self.model.values()})
        assert self.reader.keys(where={"a": 0}) == self.get_keys_with_value(0)
        clustered = itertools.chain.from_iterable(cluster.keys for cluster in self.reader.clusters(4))
        assert sorted(clustered) == sorted(self.model)

    @invariant()
    def assert_group_matches_model(self):
        expected = {
            key: self.value_by_seed.get(seed, (State.PENDING, None)) for key, (seed, _) in self.model.items()
        }
        assert sample_group.read_values(self.reader) == expected
        coverage_counts.update(state.name for state, _ in expected.values() if self.group_width)
        pending_seeds = {seed for seed, _ in self.model.values()} - self.value_by_seed.keys()
        pending_count = self.reader.info().pending.get(sample_group.NAME)
        assert pending_count == (self.group_width and len(pending_seeds))

    @invariant()
    def assert_queries_match_brute_force(self):
        size = self.index.settings.size
        for query_seed in [119, *(seed for seed, _ in list(self.model.values())[-1:])]:
            query = get_signature(query_seed, size)
            ranked = sorted(
                (np.abs(get_signature(seed, size).pyramid[-1].astype(int) - query.pyramid[-1]).mean(), key)
                for key, (seed, _) in self.model.items()
            )
            matches = self.reader.query(query, 5, "layout", exact=True)
            assert [(pytest.approx(match.distance), match.key) for match in matches] == ranked[:5]
            identical_keys = sorted(key for key, (seed, _) in self.model.items() if seed == query_seed)
            for by in ("auto", "layout", "regions"):
                matches = self.reader.query(query, 80, by)
                assert sorted(match.key for match in matches) == sorted(self.model)
                assert [match.key for match in matches if match.relation == "identical"] == identical_keys

    def drop_unreferenced_values(self):
        for seed in self.value_by_seed.keys() - {seed for seed, _ in self.model.values()}:
            del self.value_by_seed[seed]

    def select_key(self, key_index):
        return sorted(self.model)[key_index % max(1, len(self.model)) :][:1]

    def get_keys_with_value(self, value):
        return sorted(key for key, (_, metadata) in self.model.items() if metadata.get("a") == value)


@functools.cache
def get_signature(seed, size):
    with tempfile.TemporaryDirectory() as directory, imgindex.open(directory, "a", size=size) as index:
        return index.describe(get_image(seed))


def test_an_index_agrees_with_a_dictionary_model(monkeypatch):
    """Thresholds are lowered, so that dozens of images produce the structures that thousands do."""
    monkeypatch.setattr(
        specs, "APPEARANCE_SPEC", replace(specs.APPEARANCE_SPEC, leaf_size=3, root_leaf_size=12)
    )
    monkeypatch.setattr(editor, "FANOUT", 4)
    monkeypatch.setattr(descriptor_tables, "TABLE_ROW_COUNTS", (64, 8))
    monkeypatch.setattr(pipeline, "COMMIT_INTERVAL_SECONDS", math.inf)  # the model has one commit per add
    with sample_group.register_group():
        run_state_machine_as_test(
            IndexStateMachine, settings=settings(max_examples=20, stateful_step_count=20)
        )
    structures = {"compactions", "nested blocks", "deep trees", "copy tables"}
    assert set(+coverage_counts) == structures | {state.name for state in State}
