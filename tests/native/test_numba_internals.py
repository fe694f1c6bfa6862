"""These fail when a private part of Numba that `kernels` relies on changes. See also test_kernel_cache.py."""

import inspect

import numba
import numpy as np
import pytest
from numba.core import caching, event

from imgindex.native import kernels


@pytest.mark.parametrize(
    ("method_name", "parameters"),
    [
        ("load_overload", ["self", "sig", "target_context"]),
        ("save_overload", ["self", "sig", "data"]),
        ("_index_key", ["self", "sig", "codegen"]),
    ],
)
def test_the_cache_methods_keep_their_parameters(method_name, parameters):
    assert list(inspect.signature(getattr(caching.FunctionCache, method_name)).parameters) == parameters


def test_a_dispatcher_keeps_its_cache_where_kernel_replaces_it():
    assert isinstance(numba.njit(lambda: 0)._cache, caching.NullCache)


def test_an_inlined_function_has_no_runtime_to_allocate_with():
    def allocate_array():
        return np.empty(1).size

    assert numba.njit(allocate_array)() == 1
    with pytest.raises(numba.TypingError, match="Only accept returning of array passed into the function"):
        kernels.inline_subroutine(allocate_array).compile(())


def test_compile_events_name_their_dispatcher():
    function = numba.njit(lambda: 0)
    with event.install_recorder("numba:compile") as recorder:
        function()
    assert recorder.buffer[0][1].data["dispatcher"].py_func is function.py_func
