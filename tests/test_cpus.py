"""Thread pools follow the cgroup's CPU quota."""

import json
import os
import subprocess
import sys

import pytest

from sidstream import cpus

V1_MEMBERSHIP = "4:memory:/pod\n3:cpuset:/\n2:cpu,cpuacct:/kubepods/pod\n0::/\n"
REPORT_THREAD_COUNTS = """
import contextlib, json, sys
from sidstream import cpus
cpus._CGROUP_ROOT, cpus._CGROUP_MEMBERSHIP_FILE = sys.argv[1:]
from sidstream.cli import main
sys.argv[1:] = ["--version"]
with contextlib.suppress(SystemExit):
    main()
import pyarrow, scipy.linalg, sklearn, threadpoolctl
from sidstream.core.threads import THREAD_COUNT
print(json.dumps([THREAD_COUNT, pyarrow.cpu_count(), *(p["num_threads"] for p in threadpoolctl.threadpool_info())]))
"""


def write_cgroup_files(root, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root), str(root / "membership")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "100000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "25000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b:c\n", {"a/cpu.max": "200000 100000\n", "a/b:c/cpu.max": "max 100000\n"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "800000 100000\n", "a/b/cpu.max": "200000 50000\n"}, 4),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_the_cpu_count_is_the_lowest_quota(monkeypatch, tmp_path, membership, files, expected):
    root, membership_file = write_cgroup_files(tmp_path, membership, files)
    monkeypatch.setattr(cpus, "_CGROUP_ROOT", root)
    monkeypatch.setattr(cpus, "_CGROUP_MEMBERSHIP_FILE", membership_file)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cpus.get_cpu_count() == expected


def test_a_command_with_one_cpu_has_one_thread_in_every_pool(tmp_path):
    paths = write_cgroup_files(tmp_path, "0::/\n", {"cpu.max": "100000 100000\n"})
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    output = subprocess.check_output([sys.executable, "-c", REPORT_THREAD_COUNTS, *paths], env=environment)
    thread_counts = json.loads(output.splitlines()[-1])
    assert len(thread_counts) > 2
    assert set(thread_counts) == {1}
