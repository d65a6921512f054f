"""The cache of compiled kernels, across upgrades of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from sidstream.core.kernels import jit

SOURCES = {
    "__init__.py": "",
    "core/__init__.py": "",
    "core/kernels/__init__.py": "",
    "constants.py": "FACTOR = 2\n",
    "unrelated.py": "",
    "core/callee.py": """
from sidstream import (
    constants,
)
from sidstream.core.kernels.jit import njit
@njit(cache=True)
def scale(value):
    return value * constants.FACTOR
""",
    "core/caller.py": """
from sidstream.core.callee import scale
from sidstream.core.kernels.jit import njit
@njit(cache=True)
def compute(value):
    return scale(value) + 1
""",
}
SCRIPT = "from sidstream.core.caller import compute; print(compute(10), len(compute.stats.cache_hits))"


def test_a_kernel_is_recompiled_exactly_when_a_module_that_it_imports_changes(tmp_path):
    package = tmp_path / "sidstream"
    (package / "core/kernels").mkdir(parents=True)
    shutil.copy(Path(jit.__file__), package / "core/kernels")
    for name, source in SOURCES.items():
        (package / name).write_text(source)

    def run_after_edit(name, source):
        (package / name).write_text(source)
        command = [sys.executable, "-B", "-c", SCRIPT]
        output = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True)
        result, cache_hits = map(int, output.split())
        return result, bool(cache_hits)

    assert run_after_edit("unrelated.py", "") == (21, False)
    assert run_after_edit("unrelated.py", "NEW = 1\n") == (21, True)
    assert run_after_edit("constants.py", "FACTOR = 3\n") == (31, False)
    new_callee = SOURCES["core/callee.py"].replace("value *", "value +")
    assert run_after_edit("core/callee.py", new_callee) == (14, False)
