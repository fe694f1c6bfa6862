"""Digests of the source code that a kernel can depend on, which show when its cache entry is stale."""

import functools
import hashlib
import importlib.util
import itertools
import os
import re
import sys
from pathlib import Path

import llvmlite
import numba
import numpy as np

_IMPORT_STATEMENT = re.compile(r"\n *(?:from ([\w.]+) )?import (\([^)]*\)|.*)")
_TYPE_CHECKING_BLOCK = re.compile(r"\nif TYPE_CHECKING:(?:\n+ .*)+")


@functools.cache
def _find_source_file(module_name: str) -> str | None:
    """Return the source path of `module_name` without importing it, or None if it is not a module."""
    package_name, *parts = module_name.split(".")
    stem = os.path.join(os.path.dirname(sys.modules[package_name].__file__ or ""), *parts)
    return next(filter(os.path.isfile, [os.path.join(stem, "__init__.py"), f"{stem}.py"]), None)


@functools.cache
def _scan_module(module_name: str) -> tuple[bytes, set[str]]:
    """Return the digest of `module_name`'s source, and the modules of its top-level package that it imports.

    Imports inside functions count, and those under TYPE_CHECKING do not. Uses regular expressions, because
    `ast.parse` would slow every start-up. Raises OSError if the source is not a readable file.
    """
    path = _find_source_file(module_name)
    if path is None:
        raise FileNotFoundError(f"module {module_name} has no source file")
    source = Path(path).read_text("utf-8")
    parent_name = module_name if path.endswith("__init__.py") else module_name.rpartition(".")[0]
    imported = set()
    for origin, clause in _IMPORT_STATEMENT.findall(_TYPE_CHECKING_BLOCK.sub("", f"\n{source}")):
        origin = importlib.util.resolve_name(origin, parent_name)
        for name in re.findall(r"[\w.]+", re.sub(r"#.*| as \w+", "", clause)):
            target = f"{origin}.{name}" if origin else name
            if target.partition(".")[0] != module_name.partition(".")[0]:
                continue
            if origin:  # `name` is a submodule of `origin`, or else an attribute
                imported.add(target if _find_source_file(target) else origin)
            else:  # `import a.b` gives access to `a` too
                imported.update(itertools.accumulate(target.split("."), "{}.{}".format))
    return hashlib.sha256(source.encode()).digest(), set(filter(_find_source_file, imported))


@functools.cache
def compute_source_stamp(module_name: str) -> bytes:
    """Return a digest of the compiler's version, `module_name` and its transitive imports in its package."""
    digests: dict[str, bytes] = {}
    pending_modules = {module_name}
    while pending_modules:
        name = pending_modules.pop()
        digests[name], imported = _scan_module(name)
        pending_modules |= imported - digests.keys()
    versions = numba.__version__, llvmlite.__version__, np.__version__
    return hashlib.sha256(repr((versions, sorted(digests.items()))).encode()).digest()
