"""Process-wide resources around a stage of a build or a compaction."""

from collections.abc import Iterator
from contextlib import contextmanager

from sidstream.runtime.memory import release_freed_memory


@contextmanager
def build_stage() -> Iterator[None]:
    """Return freed memory to the system before and after a stage, so that the peaks of stages do not add up.

    As a decorator, it also releases the memory of the function's local variables.
    """
    release_freed_memory()
    try:
        yield
    finally:
        release_freed_memory()
