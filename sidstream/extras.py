"""Optional dependencies of the baselines and the recommender."""

from collections.abc import Iterator
from contextlib import contextmanager

from sidstream.errors import SidstreamError


class MissingExtra(SidstreamError, ImportError):
    """An optional dependency is not installed. The message names the extra that provides it."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block to a MissingExtra that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"{error.name!r} is not installed: pip install 'sidstream[{extra}]'") from error
