from contextlib import ExitStack, closing

import pytest

from sidstream.demo.processes import start_redis
from tests.simulation.world import World


@pytest.fixture(scope="package")
def port(tmp_path_factory):
    with start_redis(tmp_path_factory.mktemp("redis"), "--appendfsync", "no") as redis:
        yield redis.port


@pytest.fixture
def make_world(port):
    """A factory of fault-free worlds, from a seed and any settings."""
    with ExitStack() as worlds:
        yield lambda seed, **settings: worlds.enter_context(closing(World(seed, port, set(), **settings)))
