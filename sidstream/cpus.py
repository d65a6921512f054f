"""The number of CPUs that this process may use. It imports no numeric library, so it can configure them."""

import math
import os

_CGROUP_ROOT = "/sys/fs/cgroup"
_CGROUP_MEMBERSHIP_FILE = "/proc/self/cgroup"


def get_cpu_count() -> int:
    """Return the CPU affinity count, capped by the cgroup v1 or v2 CPU quota rounded up."""
    quotas = [os.process_cpu_count() or 1.0]
    for line in _read_text(_CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount = _CGROUP_ROOT
            file_names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount = f"{_CGROUP_ROOT}/cpu"
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # Every ancestor's quota applies. In a container, the mount's root may be the process's own cgroup.
        components = path.split("/")
        for depth in range(len(components)):
            directory = "/".join([mount, *components[1 : depth + 1]])
            fields = " ".join(_read_text(f"{directory}/{name}") for name in file_names).split()
            # An unlimited quota is "max" in v2 and "-1" in v1.
            if len(fields) == 2 and fields[0].isdecimal():
                quotas.append(int(fields[0]) / int(fields[1]))
    return math.ceil(min(quotas))


def limit_native_threads() -> None:
    """Size the thread pools of BLAS, OpenMP and Arrow by the CPU quota, unless `OMP_NUM_THREADS` is set.

    Those libraries read the variable when they load, so call this before importing NumPy or PyArrow.
    """
    if (cpu_count := get_cpu_count()) < (os.process_cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count))


def _read_text(path: str) -> str:
    """Return the file's text, or an empty string where it does not exist, as outside Linux."""
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
