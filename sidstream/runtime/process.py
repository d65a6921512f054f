"""Interpreter and library settings for the daemon's process."""

import gc
import sys

from threadpoolctl import threadpool_limits


def configure_process() -> None:
    """Tune the process for low latency. Call this once, before any thread starts."""
    # An event passes the GIL between threads a dozen times, and a busy thread holds it this long each time.
    sys.setswitchinterval(0.0005)
    # The matrix products are small, and idle BLAS threads spin on cores that the search needs.
    threadpool_limits(1)


def collect_garbage() -> None:
    """Free the last term's objects that are in reference cycles, and exempt the rest from later collections."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
