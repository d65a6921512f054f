"""Hosts that are IPv6-only, or have no writable directory."""

import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

import sidstream
from sidstream.observability.health import Health, serve_metrics

_IMPORT_CORE_SCRIPT = """
import importlib, pkgutil, sidstream.core
from sidstream.core.probe import doubled

for module in pkgutil.walk_packages(sidstream.core.__path__, "sidstream.core."):
    importlib.import_module(module.name)
print(doubled(21), doubled.stats.cache_path)
"""
_PROBE = "from sidstream.core.kernels.jit import njit\n@njit(cache=True)\ndef doubled(number): return 2 * number"


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_metrics_on_ipv6(host):
    with serve_metrics(host, 0, Health({}), CollectorRegistry()) as url:
        assert url.startswith("http://[::1]:")
        with urllib.request.urlopen(url.replace("metrics", "healthz"), timeout=10) as response:
            assert response.read() == b"ok\n"


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "sidstream"
    shutil.copytree(Path(sidstream.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "core" / "probe.py").write_text(_PROBE)
    # Permissions would not stop root, but a file prevents creating a directory of the same name.
    for marker in package.rglob("__init__.py"):
        (marker.parent / "__pycache__").touch()
    (unwritable_path := tmp_path / "home").touch()
    environment = {"HOME": str(unwritable_path), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-c", _IMPORT_CORE_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout == "42 None\n", result.stderr
