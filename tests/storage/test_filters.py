"""Filters, against a plain Python evaluation of the documented rules."""

import datetime
import math
import operator
import random

import numpy as np
import pytest
from synthetic_images import make_test_image

import imgindex
from imgindex.indexes.editor import edit_index
from imgindex.search import measures
from imgindex.storage import catalog, keyspace
from imgindex.storage.fields import blocks
from imgindex.storage.filters import EntryFilter

LONG_TEXT = "Long " * 120
SCALARS = [
    0,
    1,
    1.0,
    -2.5,
    7,
    2**53,
    2**53 + 1,
    -(2**64) - 1,
    10**600,
    "",
    "a",
    "a\0",
    "Ab",
    "7",
    "é",
    "\udcff",
]
SCALARS += [LONG_TEXT, LONG_TEXT + "b"]
VALUES = [*SCALARS, True, False, None, [], ["a", 7], ["AB", [1]], [LONG_TEXT, "a"], {"x": 1}, {"x": 1.0}]
TIMES = ["2007-12-31T23:59:59", "2008-01-01T00:00:00", "2008-06-30T23:59:59", "2008-07-01T12:00:00"]
BOUNDS_BY_PERIOD = {
    2008: ("2008-01-01T00:00:00", "2008-12-31T23:59:59"),
    "2008-6": ("2008-06-01T00:00:00", "2008-06-30T23:59:59"),
    datetime.date(2007, 12, 31): ("2007-12-31T00:00:00", "2007-12-31T23:59:59"),
    "2008-07-01 12:00": ("2008-07-01T12:00:00", "2008-07-01T12:00:59"),
    datetime.datetime(2008, 1, 1): ("2008-01-01T00:00:00", "2008-01-01T00:00:00"),
}
DIRECTORIES = ["t0", "t0/sub", "t01", "/data", "/data/" + "d" * 600]
COMPARE_BY_OPERATOR = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def are_equal(first, second):
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def evaluate_operator(fields, name, operator_name, operand):
    if operator_name in ("$ne", "$nin"):
        return not evaluate_operator(fields, name, {"$ne": "$eq", "$nin": "$in"}[operator_name], operand)
    if operator_name == "$in":
        return any(evaluate_operator(fields, name, "$eq", item) for item in operand)
    if operator_name == "$exists":
        return (name in fields) == operand
    if name not in fields:
        return False
    value = fields[name]
    if name == "capture_time":
        first, last = BOUNDS_BY_PERIOD[operand]
        if operator_name == "$eq":
            return first <= value <= last
        operand = first if operator_name in ("$lt", "$gte") else last
    if operator_name == "$eq":
        return are_equal(value, operand)
    if operator_name == "$contains":
        if isinstance(value, list):
            return str(operand).lower() in [str(item).lower() for item in value]
        return isinstance(value, str) and str(operand).lower() in value.lower()
    comparable_types = (str,) if isinstance(operand, str) else (int, float)
    return type(value) in comparable_types and COMPARE_BY_OPERATOR[operator_name](value, operand)


def evaluate_where(entry, width, where):
    def evaluate_pair(name, condition):
        if name == "$or":
            return any(evaluate_where(entry, width, part) for part in condition)
        fields = entry.file_metadata if name.startswith("file.") else entry.metadata
        fields = {"width": width} if name == "file.width" else fields
        return fields is not None and all(
            evaluate_operator(fields, name.removeprefix("file."), *item) for item in condition.items()
        )

    return all(evaluate_pair(*pair) for pair in where.items())


def is_near(entry, latitude, longitude, radius_km):
    def to_unit_vector(latitude, longitude):
        phi, lam = math.radians(latitude), math.radians(longitude)
        return math.cos(phi) * math.cos(lam), math.cos(phi) * math.sin(lam), math.sin(phi)

    if "latitude" not in (fields := entry.file_metadata or {}):
        return False
    chord = math.dist(
        to_unit_vector(latitude, longitude), to_unit_vector(fields["latitude"], fields["longitude"])
    )
    return 2 * 6371.0088 * math.asin(chord / 2) <= radius_km


def make_where(rng, depth=0):
    if depth < 2 and rng.random() < 0.2:
        return {"$or": [make_where(rng, depth + 1) for _ in range(2)]}
    name = rng.choice(["a", "a", "b", "unused", "file.capture_time", "file.rating", "file.width"])
    values, scalars = {"file.capture_time": ([*BOUNDS_BY_PERIOD],) * 2, "file.width": ([33, 34],) * 2}.get(
        name, (VALUES, SCALARS)
    )
    operand_by_operator = {
        **dict.fromkeys(["$eq", "$ne"], rng.choice(values)),
        **dict.fromkeys(COMPARE_BY_OPERATOR, rng.choice(scalars)),
        **dict.fromkeys(["$in", "$nin"], rng.choices(values, k=rng.randrange(4))),
        "$exists": rng.random() < 0.5,
    }
    if name != "file.capture_time":
        operand_by_operator["$contains"] = rng.choice(["a", "aB", 7, "É", "long b"])
    if name == "a" and rng.random() < 0.3:
        operand_by_operator["$in"] += map(str, range(10, 80))
    return {name: dict(rng.sample([*operand_by_operator.items()], rng.choice([1, 1, 2])))}


def make_entry(rng, key, row):
    file_metadata = {"capture_time": rng.choice(TIMES)} if rng.random() < 0.8 else {}
    if rng.random() < 0.7:
        file_metadata |= {"latitude": rng.uniform(60, 90), "longitude": rng.uniform(-180, 180), "rating": 1}
    metadata = {name: rng.choice(VALUES) for name in "ab" if rng.random() < 0.8}
    return catalog.CatalogEntry(key, row, metadata, None, file_metadata if rng.random() < 0.8 else None)


def write_entries(index, entries):
    with edit_index(index._store) as editor:
        for entry in entries:
            if previous_entry := catalog.find_entry(editor.transaction, entry.key):
                editor.delete_entry(previous_entry)
            editor.insert_entry(entry)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"BLOCK_ROWS": 8, "MIN_LOG_CAPACITY": 6, "LOG_ROWS_PER_BLOCK": 0}.items():
        monkeypatch.setattr(blocks, name, value)


@pytest.fixture
def shop(index):
    index.add_images(
        (f"t{seed % 2}/{seed:02}", make_test_image(seed), {"price": seed, "tags": ["a", f"n{seed}"]})
        for seed in range(12)
    )
    return index


def test_filters_agree_with_a_plain_evaluation_across_commits(index, small_blocks):
    rng = random.Random(0)
    index.add_images((f"k{row}", make_test_image(row, (32 + row % 4, 32))) for row in range(30))
    keys = [*DIRECTORIES, *(f"{rng.choice(DIRECTORIES)}/{number}" for number in range(40))]
    filters = [
        {
            "where": make_where(rng) if rng.random() < 0.9 else {},
            "under": rng.sample(DIRECTORIES, rng.randint(1, 2)) if rng.random() < 0.25 else None,
            "near": (rng.uniform(60, 90), 179, 2000) if rng.random() < 0.1 else None,
        }
        for _ in range(200)
    ]
    match_count = 0
    for change_count in (45, 1, 2, 5, 0, 3):
        with index._store.open_snapshot() as snapshot:
            rows = snapshot.get_live_rows().tolist()
        write_entries(
            index, [make_entry(rng, key, rng.choice(rows)) for key in rng.sample(keys, change_count)]
        )
        index.remove(rng.sample(index.keys(), 4 if change_count == 5 else 1))
        if not change_count:
            index.compact()
        assert index.check().ok
        width_by_key = {entry.key: entry.width for entry in index.list()}
        with index._store.open_snapshot() as snapshot:
            entries = [catalog.find_entry(snapshot, key) for key in width_by_key]
            for arguments in filters:
                under, where, near = arguments["under"], arguments["where"], arguments["near"]
                expected = [
                    entry
                    for entry in entries
                    if evaluate_where(entry, width_by_key[entry.key], where)
                    and (not under or any(f"{entry.key}/".startswith(f"{name}/") for name in under))
                    and (not near or is_near(entry, *near))
                ]
                match_count += len(expected)
                entry_filter = EntryFilter.from_arguments(**arguments)
                assert entry_filter.select_rows(snapshot).tolist() == sorted(
                    {entry.row for entry in expected}
                )
                assert sorted(index.keys(**arguments)) == sorted(entry.key for entry in expected), arguments
    assert match_count > 5000


@pytest.mark.parametrize(
    "where",
    [
        {"file.camera": {"$exists": False}},
        {"file.camera": {"$ne": "x"}},
        {"file.capture_time": {"$nin": [2008]}},
        {"$or": [{"price": -1}, {"file.rating": {"$ne": 5}}]},
    ],
)
def test_remove_skips_pending_fields(shop, where, caplog):
    write_entries(shop, [catalog.CatalogEntry("pending", 0, {}, None, None)])
    write_entries(shop, [catalog.CatalogEntry("read", 0, {}, None, {})])
    removed = shop.remove(["pending", "read"], where=where)
    assert removed == ["read"] and "pending" not in shop.remove(where=where) and "pending" in shop
    assert "is pending" in caplog.text and "imgindex backfill" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": {"a": {"$regex": "x"}}}, "unknown operator"),
        ({"where": {"a": {"$gt": 1, "b": 2}}}, "unknown operator"),
        ({"where": {"$and": []}}, "unknown operator"),
        ({"where": {"file.date": 1}}, "unknown field"),
        ({"where": {"$or": []}}, "non-empty"),
        ({"where": {"$or": [{}]}}, "non-empty"),
        ({"where": {"a": {"$in": "abc"}}}, "a list"),
        ({"where": {"a": {"$lt": None}}}, "a number or text"),
        ({"where": {"a": {"$exists": 1}}}, "true or false"),
        ({"where": {"a": {"$contains": ""}}}, "non-empty"),
        ({"where": "a=1"}, "mapping"),
        *(
            ({"where": {"file.capture_time": text}}, "ambiguous")
            for text in ("01/02/2008", "08", 200807, "2008-13")
        ),
        *(
            ({"near": near}, "near must")
            for near in ((91, 0, 1), (0, 0, -1), (0, 0), (math.nan, 0, 1), "123")
        ),
        ({"under": 5}, "under must"),
        ({"offset": -1}, "offset must"),
        ({"limit": 1.5}, "limit must"),
    ],
)
def test_a_malformed_filter_is_a_usage_error(index, arguments, message):
    with pytest.raises(imgindex.UsageError, match=message):
        index.keys(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"where": {"price": {"$lt": 5}, "tags": "a"}},
            'matches tags="a": that field has values such as ["a"',
        ),
        ({"where": {"prize": 1}}, "matches prize=1: no image has that field"),
        ({"under": "t", "where": {"price": 1}}, "matches under t"),
        ({"under": "t0", "where": {"price": 1}}, "matches price=1 together with under t0"),
    ],
)
def test_a_warning_names_the_empty_condition(shop, caplog, arguments, message):
    assert shop.query(key="t0/00", **arguments) == shop.keys(**arguments) == shop.clusters(**arguments) == []
    assert len(caplog.messages) == 1 and message in caplog.text


def test_remove_and_prune_refuse_nested_directories(shop):
    for method in (shop.remove, shop.prune):
        with pytest.raises(imgindex.UsageError, match="inside"):
            method(under=["t0", "t0/00"])
    assert len(shop.remove(under=["t0", "t0/", "t1"])) == 12


def test_pages_partition_the_results(shop):
    for arguments in ({}, {"under": "t0"}, {"where": {"price": {"$gt": 2}}}):
        keys = shop.keys(**arguments)
        assert [
            key for offset in (0, 5, 10) for key in shop.keys(**arguments, offset=offset, limit=5)
        ] == keys
        assert [entry.key for entry in shop.list(**arguments, offset=2, limit=3)] == keys[2:5]
        pages = [shop.query(key="t0/00", k=3, offset=offset, **arguments) for offset in range(0, 15, 3)]
        assert [match for page in pages for match in page] == shop.query(key="t0/00", k=15, **arguments)


def test_a_query_returns_only_the_matching_keys_of_a_shared_row(shop):
    shop.add_images([("second", make_test_image(3), {"price": 99})])
    assert [match.key for match in shop.query(make_test_image(3), where={"price": 99})] == ["second"]
    assert [(cluster.representative, cluster.keys) for cluster in shop.clusters(where={"price": 99})] == [
        ("second", ["second"])
    ]


def test_tree_search_and_clusters_respect_a_filter(index, monkeypatch):
    index.add_images((str(seed), make_test_image(seed, (32, 32)), {"n": seed % 3}) for seed in range(400))
    where, keys = {"n": {"$ne": 0}}, index.keys(where={"n": {"$ne": 0}})
    monkeypatch.setattr(measures, "MIN_MASKED_ROW_COUNT", 0)
    recalls = []
    for key in map(str, range(30)):
        actual, expected = (
            {match.key for match in index.query(key=key, by="layout", where=where, exact=exact)}
            for exact in (False, True)
        )
        assert actual <= set(keys)
        recalls.append(len(actual & expected) / 10)
    assert np.mean(recalls) >= 0.98
    for cluster_count in (1, 3, 100, 1000):
        clusters = index.clusters(cluster_count, where=where)
        assert len(clusters) == min(cluster_count, len(keys))
        assert sorted(key for cluster in clusters for key in cluster.keys) == keys
        assert all(cluster.representative in cluster.keys for cluster in clusters)


def test_check_finds_a_missing_column(shop):
    with shop._store.open_transaction() as transaction:
        transaction.delete(blocks._make_block_key(0, blocks.names.DIRECTORY_FIELD))
        transaction.put(keyspace.FIELD_INDEX, blocks.append_crc(blocks.msgpack.packb([{0: 1}, {0: 1}])))
    assert shop.check().problems == ["field index: block 0 differs from its entries"]
    assert shop.check(repair=True).repaired and shop.check().ok


@pytest.mark.parametrize(
    ("options", "expected_prices"),
    [
        (["--where", "price<2"], [0, 1]),
        (["--where", "price >= 10", "--where", "price!=11"], [10]),
        (["--where", "tags~N3"], [3]),
        (["--where", 'tags=["a","n4"]'], [4]),
        (["--where", 'price={"$gt":1}'], []),
        (["--where", '{"$or":[{"price":{"$in":[1,2]}},{"price":9}]}', "--under", "t1"], [1, 9]),
        (["--under", "t0", "--under", "t1", "--offset", "5", "--limit", "2"], [10, 1]),
        (["--near", "-33.9,151.2,10"], []),
    ],
)
def test_the_command_line_parses_conditions(shop, run_cli, options, expected_prices):
    result = run_cli("list", "--json", *options)
    assert (result.status, [entry["metadata"]["price"] for entry in result.json]) == (0, expected_prices)


@pytest.mark.parametrize(
    "condition", ["a", "=1", "a==1", "a<>1", "a=>1", "a!~x", "{a", '{"a":1,"a":2}', "file.x=1"]
)
def test_the_command_line_refuses_malformed_conditions(shop, run_cli, condition):
    assert run_cli("remove", "--where", condition).status == 2
