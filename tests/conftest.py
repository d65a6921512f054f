import os

import hypothesis
import pytest

from tests.deployment import Deployment
from tests.servers import Servers, find_missing_programs

# Hypothesis does this by itself only in CI.
hypothesis.settings.load_profile("ci")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SIDSTREAM_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def java():
    if missing_programs := find_missing_programs():
        message = f"real Apache Kafka needs {' and '.join(missing_programs)} on PATH"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)


@pytest.fixture(scope="session")
def servers(java):
    with Servers() as server:
        yield server


@pytest.fixture(scope="session")
def _three_brokers(java):
    with Servers(brokers=3) as server:
        yield server


@pytest.fixture
def cluster(_three_brokers):
    """Servers with three brokers, all running and in sync when the test starts."""
    _three_brokers.kafka.recover_brokers()
    return _three_brokers


@pytest.fixture(scope="session")
def s3():
    # moto takes a second to import.
    from tests.s3 import S3Server

    with S3Server() as server:
        yield server


@pytest.fixture
def index(servers, tmp_path):
    """A new index name on the shared servers, with 32 dimensions."""
    with Deployment(servers.environment, tmp_path) as deployment:
        yield deployment
