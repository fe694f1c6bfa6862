"""Every public call answers an argument of the wrong type or value with a `UsageError` that names it."""

import inspect
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pytest
from synthetic_images import make_test_image

import imgindex
from imgindex.core.arguments import format_value
from imgindex.plots import figures, sheet

HUGE_INTEGER = 10**5000  # too long for `repr`
ALWAYS_INVALID = [object(), -HUGE_INTEGER, 1j]
# Each is valid for some parameters, and must raise only a library error for the others.
SOMETIMES_INVALID = [
    -1,
    10**30,
    HUGE_INTEGER,
    2.5,
    math.nan,
    math.inf,
    "",
    "a\0",
    b"x",
    [5],
    [None],
    {5: 5},
    {"a": object()},
]
CALL_NAMES = [
    *(f"index.{name}" for name in dir(imgindex.Index) if not name.startswith("_")),
    *(f"imgindex.{name}" for name in imgindex.__all__ if inspect.isfunction(getattr(imgindex, name))),
    *("sheet.ContactSheet", "contact_sheet.add", "contact_sheet.add_group", "contact_sheet.save"),
    *("figures.dendrogram", "figures.information_loss", "figures.mixture", "figures.cluster_mixture"),
]


def run_call(function, arguments):
    result = function(**arguments)
    if isinstance(result, Iterator):
        list(result)
    elif isinstance(result, imgindex.Index):
        result.close()


@pytest.mark.parametrize("call_name", CALL_NAMES)
def test_a_wrong_argument_raises_a_usage_error_that_names_it(call_name, index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = make_test_image(0)
    index.add_images([("a", image), ("b", make_test_image(1)), ("c", image)])
    [group] = index.duplicates(identical=True)
    (tmp_path / "empty").mkdir()
    owners = {"index": index, "imgindex": imgindex, "sheet": sheet, "figures": figures}
    owner_name, name = call_name.split(".")
    function = getattr(owners.get(owner_name, sheet.ContactSheet(index)), name)
    valid_values = {
        **dict.fromkeys(["paths", "folder", "old", "new", "target"], "empty"),
        **dict.fromkeys(["images", "items", "matches"], ()),
        **{"key": "a", "keys": ["a", "b"], "name": "a", "data": b"", "image": image, "metadata": {}},
        **{"index": index, "path": index.path, "group": group, "cluster": index.clusters(1)[0]},
        **{"keep": "c", "model": "custom", "vectors": np.eye(2)},
    }
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    arguments = {
        name: valid_values.get(name)
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty or name in ("image", "path", "metadata", "paths")
    }
    failures = []
    for name in parameters:
        base_arguments = arguments | ({"image": None} if name == "key" and "image" in arguments else {})
        for position, value in enumerate(ALWAYS_INVALID + SOMETIMES_INVALID):
            may_be_valid = position >= len(ALWAYS_INVALID)
            try:
                run_call(function, base_arguments | {name: value})
                outcome = None if may_be_valid else "no error"
            except imgindex.Error as error:
                is_named = isinstance(error, imgindex.UsageError) and name in str(error)
                outcome = None if is_named or may_be_valid else repr(error)
            except Exception as error:
                outcome = repr(error)
            if outcome:
                failures.append(f"{name}={format_value(value)}: {outcome:.150}")
    assert not failures, "\n".join(failures)


def test_the_message_gives_the_parameter_its_type_and_the_value(index):
    for call, message in [
        (partial(index.get, 5), "key must be a string or a path, got 5"),
        (partial(index.remove, ["a"], dry_run="no"), "dry_run must be a boolean, got 'no'"),
        (partial(index.remove, iter(["a", 5])), "keys must be an iterable .* got 5"),
        (partial(index.query, key="a", exact="no"), "exact must be a boolean, got 'no'"),
        (partial(index.query, key="a", effort="2"), "effort must be a number, got '2'"),
    ]:
        with pytest.raises(imgindex.UsageError, match=message):
            call()


def test_numpy_scalars_and_lazy_iterables_are_accepted(index):
    index.add_images([("a", make_test_image(0)), ("b", make_test_image(1))])
    assert len(index.query(key="a", k=np.int64(1), exact=np.True_, effort=np.float32(1))) == 1
    assert index.remove(iter(np.array(["a"])), dry_run=np.True_) == ["a"]


def test_an_integer_too_long_for_json_is_invalid_metadata(index):
    items = [("a", make_test_image(0), {"a": HUGE_INTEGER}), (HUGE_INTEGER, make_test_image(0))]
    report = index.add_images([*items, ("b", make_test_image(0), {"a": 10**4300 - 1})], on_error="report")
    assert len(report.skipped) == 2 and "4,300 digits" in report.skipped[0].reason
    assert index.get("b").metadata == {"a": 10**4300 - 1}
    with pytest.raises(imgindex.UsageError, match="4,300 digits"):
        index.keys(where={"a": HUGE_INTEGER})


def test_a_contact_sheet_takes_a_slice_of_matches(index, photo_directory):
    index.add(photo_directory)
    path = photo_directory / "00.png"
    sheets = sheet.ContactSheet(index), sheet.ContactSheet(index)
    sheets[0].add("query", path, index.query(path, exact=True)[:3])
    sheets[1].add("query", path, index.query(path, k=3, exact=True))
    assert sheets[0].draw() == sheets[1].draw()
