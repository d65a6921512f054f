"""Redis, a mock Kafka broker and the real daemon, in a temporary directory."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

lazy from confluent_kafka import Producer

from sidstream.demo.processes import ServerProcess, reserve_port, start_redis
from sidstream.errors import Unavailable
from sidstream.settings import Settings, load_settings

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class DemoStack:
    """The demo's daemon, and the connection settings of its servers."""

    settings: Settings
    environment: dict[str, str]
    daemon: ServerProcess
    redis_name: str

    def check_daemon(self) -> None:
        if self.daemon.process.poll() is not None:
            raise Unavailable(f"the daemon has stopped: {self.daemon.log_path.read_text()[-500:]}")


@contextmanager
def _start_mock_broker(topics: list[str]) -> Iterator[str]:
    """Yield the address of librdkafka's mock broker, which retains only a few MB, in memory."""
    try:
        mock_client = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    except ImportError:
        raise Unavailable("the demo needs confluent-kafka; install sidstream's `demo` extra") from None
    # The mock broker has no CreateTopics API, but a metadata request auto-creates the topic.
    for topic in topics:
        metadata = mock_client.list_topics(topic, timeout=10)
    broker = next(iter(metadata.brokers.values()))
    try:
        yield f"{broker.host}:{broker.port}"
    finally:
        del mock_client


@contextmanager
def start_demo_stack() -> Iterator[DemoStack]:
    """Start Redis and the broker, but not the daemon. Clears `SIDSTREAM_` variables to protect the user's servers."""
    for name in [name for name in os.environ if name.upper().startswith("SIDSTREAM_")]:
        del os.environ[name]
    with ExitStack() as resources:
        directory = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="sidstream-demo-")))
        redis = resources.enter_context(start_redis(directory / "redis"))
        kinds = ("embeddings", "sids", "remaps", "dead-letters")
        address = resources.enter_context(_start_mock_broker([f"sidstream.demo.{kind}" for kind in kinds]))
        environment = {
            "SIDSTREAM_INDEX__NAME": "demo",
            "SIDSTREAM_KAFKA__BOOTSTRAP_SERVERS": address,
            "SIDSTREAM_KAFKA__API_VERSION": "2,1",
            "SIDSTREAM_REDIS__URL": f"redis://127.0.0.1:{redis.port}/0",
            "SIDSTREAM_STORAGE__URL": str(directory / "storage"),
        }
        port = reserve_port()
        os.environ.update(environment, SIDSTREAM_METRICS__PORT=str(port))
        daemon = ServerProcess([sys.executable, "-m", "sidstream", "run"], port, directory / "daemon.log")
        resources.enter_context(daemon)
        # A second Ctrl-C must not interrupt the cleanup.
        for signal_number in STOP_SIGNALS:
            resources.callback(signal.signal, signal_number, signal.SIG_IGN)
        yield DemoStack(load_settings(), environment, daemon, Path(redis.command[0]).name)
