"""The kernel cache never runs stale or damaged machine code, and recompiles only what an edit can affect."""

import importlib
import resource
import subprocess
import sys

import pytest

from imgindex.native.source_stamps import _find_source_file, _scan_module, compute_source_stamp

KERNEL_SOURCE = """
from imgindex.native.kernels import kernel
{import_statement}

@kernel
def scale(value):
    return value * FACTOR
"""


class KernelPackage:
    """A temporary package with one kernel, whose constant comes from another subpackage through `factors`."""

    def __init__(self, directory):
        self.directory = directory
        for name in "__init__", "compute/__init__", "config/__init__", "unrelated":
            self.write_module(name, "")
        self.write_module("config/base", "BASE = 2")
        self.write_module("config/factors", "from sample.config.base import BASE\nFACTOR = BASE")
        self.write_kernel("from sample.config.factors import FACTOR")

    def write_module(self, name, source):
        path = self.directory / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)

    def write_kernel(self, import_statement):
        self.write_module("compute/scaling", KERNEL_SOURCE.format(import_statement=import_statement))

    def unload(self):
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]
        for function in _find_source_file, _scan_module, compute_source_stamp:
            function.cache_clear()
        importlib.invalidate_caches()

    def run_kernel(self, value=10):
        """Import the kernel as a new process would. Return its result, and "cached" or "compiled"."""
        self.unload()
        scale = importlib.import_module("sample.compute.scaling").scale
        return scale(value), "cached" if scale.stats.cache_hits else "compiled"

    def list_cache_files(self):
        return sorted((self.directory / "compute" / "__pycache__").iterdir())


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # .pyc files miss edits within one second
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    package = KernelPackage(tmp_path / "sample")
    yield package
    package.unload()


def test_each_signature_is_compiled_once(package):
    assert [package.run_kernel(value) for value in (10, 0.25, 10, 0.25)] == [
        (20, "compiled"),
        (0.5, "compiled"),
        (20, "cached"),
        (0.5, "cached"),
    ]


def test_editing_the_kernel_module_recompiles_and_replaces_the_entry(package):
    package.run_kernel()
    package.write_kernel("\n\nFACTOR = 7")
    assert package.run_kernel() == (70, "compiled")
    assert len(package.list_cache_files()) == 1


@pytest.mark.parametrize(
    "import_statement",
    [
        "from sample.config.factors import FACTOR",
        "from sample.config import (\n    factors as renamed,  # comment\n)\nFACTOR = renamed.FACTOR",
        "import os, sample.config.factors\nFACTOR = sample.config.factors.FACTOR",
        "from ..config.factors import FACTOR",
        "def get_factor():\n    from ..config import factors\n    return factors.BASE\nFACTOR = get_factor()",
    ],
)
def test_editing_a_transitive_import_recompiles(package, import_statement):
    package.write_kernel(import_statement)
    assert package.run_kernel() == (20, "compiled")
    package.write_module("config/base", "BASE = 3")
    assert package.run_kernel() == (30, "compiled")


def test_editing_a_constant_in_a_package_init_recompiles(package):
    package.write_kernel("from sample.config import FACTOR")
    for factor in 4, 5:
        package.write_module("config/__init__", f"FACTOR = {factor}")
        assert package.run_kernel() == (10 * factor, "compiled")


def test_editing_a_module_that_is_not_imported_at_run_time_recompiles_nothing(package):
    package.write_kernel("TYPE_CHECKING = False\nif TYPE_CHECKING:\n    import sample.unrelated\nFACTOR = 2")
    package.run_kernel()
    package.write_module("unrelated", "EDITED = True")
    assert package.run_kernel() == (20, "cached")


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: content[: len(content) // 2], id="truncated"),
        pytest.param(lambda content: content[:4096].ljust(len(content), b"\0"), id="half-written"),
        pytest.param(lambda content: flip_bit(content, 0), id="bit flip in digest"),
        pytest.param(lambda content: flip_bit(content, len(content) // 3), id="bit flip in payload"),
    ],
)
def test_a_damaged_entry_is_recompiled_and_replaced(package, corrupt):
    package.run_kernel()
    [path] = package.list_cache_files()
    path.write_bytes(corrupt(path.read_bytes()))
    assert package.run_kernel() == (20, "compiled")
    assert package.run_kernel() == (20, "cached")


def test_an_entry_for_another_signature_is_not_loaded(package):
    package.run_kernel(10)
    [integer_path] = package.list_cache_files()
    package.run_kernel(0.25)
    [float_path] = set(package.list_cache_files()) - {integer_path}
    float_path.write_bytes(integer_path.read_bytes())
    assert package.run_kernel(0.25) == (0.5, "compiled")


def test_a_failed_write_does_not_revive_the_stale_entry(package):
    package.run_kernel()
    package.write_module("config/base", "BASE = 3")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        result = package.run_kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == (30, "compiled")
    assert len(package.list_cache_files()) == 1
    assert package.run_kernel() == (30, "compiled")


def test_concurrent_writers_leave_valid_entries(package, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    script = "from sample.compute.scaling import scale; assert [scale(v) for v in {}] == [20, 20]"
    writers = [
        subprocess.Popen([sys.executable, "-B", "-c", script.format(values)], cwd=package.directory.parent)
        for values in ([10, 10.0], [10.0, 10])
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert [package.run_kernel(value) for value in (10, 0.25)] == [(20, "cached"), (0.5, "cached")]
    assert len(package.list_cache_files()) == 2
