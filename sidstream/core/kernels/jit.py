"""Numba's `njit`, with a cache that is safe across upgrades and optional on read-only installs."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numba

_INSTALL_DIRECTORY = __file__.rsplit(os.sep, __name__.count(".") + 1)[0]
# Parsing the sources with `ast` would slow every start.
_IMPORT = re.compile(r"^\s*(?:lazy )?(?:from|import) (sidstream[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def njit(*, cache: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit`. Without a writable cache directory, each process compiles for itself.

    Numba checks only the function's own file, although the machine code also has the functions and constants of the
    modules that it imports. So the cache key here covers those too.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        name = function.__qualname__
        # Numba names the cache files after `__qualname__`. With the digest in their names, it never unpickles an
        # outdated index, which may refer to classes that no longer exist.
        function.__qualname__ = f"{name}-{hash_sources(function.__module__)}"
        try:
            dispatcher = numba.njit(cache=cache, **options)(function)
        except RuntimeError:
            dispatcher = numba.njit(**options)(function)
        function.__qualname__ = dispatcher.__qualname__ = name
        return dispatcher

    return compile_function


@cache
def hash_sources(module: str) -> str:
    """Return a digest of the source of `module` and of all sidstream modules that it imports, transitively."""
    digests = {}
    pending = [module]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imports = _scan_source(name)
            pending += imports
    return hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest()[:16]


@cache
def _scan_source(module: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source and the modules that it imports. Both are empty if it has no file."""
    base = os.path.join(_INSTALL_DIRECTORY, *module.split("."))
    for path in (f"{base}.py", os.path.join(base, "__init__.py")):
        if os.path.isfile(path):
            with open(path, encoding="utf-8") as file:
                source = file.read()
            imports = []
            for parent, names in _IMPORT.findall(source):
                imports.append(parent)
                # In `from package import name`, the name can be a module.
                if os.path.isdir(os.path.join(_INSTALL_DIRECTORY, *parent.split("."))):
                    imports += [f"{parent}.{name}" for name in re.findall(r"\w+", names)]
            return hashlib.sha256(source.encode()).digest(), imports
    return b"", []
