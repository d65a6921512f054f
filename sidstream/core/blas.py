"""Control of the BLAS library's own threads."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, in the whole process. With more, rounding would depend on their number."""
    with threadpool_limits(1, "blas"):
        yield
