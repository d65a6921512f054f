"""The external dependencies of one index: Redis, Kafka, storage, the clock and threads."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from sidstream.errors import Unavailable
from sidstream.kafka import open_broker
from sidstream.kafka.broker import Broker
from sidstream.observability.health import Health
from sidstream.runtime.spec import check_spec
from sidstream.runtime.workers import Workers
from sidstream.settings import Settings
from sidstream.storage import segments
from sidstream.storage.connection import RedisConnection
from sidstream.storage.object_store import ObjectStore, open_object_store
from sidstream.storage.redis_store import Command, IndexHeader, RedisStore
from sidstream.storage.snapshot import Snapshot


@dataclass(frozen=True)
class Backends:
    """The simulation injects fakes here, and runs all other code unchanged."""

    settings: Settings
    store: RedisStore
    broker: Broker
    storage: ObjectStore
    now: Callable[[], float] = time.time
    sleep: Callable[[float], None] = time.sleep
    monotonic: Callable[[], float] = time.monotonic
    create_workers: Callable[[Health], Workers] = Workers

    def check_reachable(self) -> None:
        """Contact each backend at startup, so that a wrong setting ends the service with one clear error."""
        if header := self.store.find_header():
            check_spec(header.spec, self.settings.index)
        self.broker.describe_topic(self.settings.get_topic("sids"))
        self.storage.list_names(segments.MANIFESTS)

    def with_index_settings(self, **index_settings: object) -> Backends:
        index = self.settings.index.model_copy(update=index_settings)
        return replace(self, settings=self.settings.model_copy(update={"index": index}))

    def read_index(self, *commands: Command) -> tuple[Snapshot, IndexHeader, list[Any]]:
        """Return a snapshot of the index, its header, and the replies to `commands`, all as of the same commit."""
        for _ in range(20):
            manifest = segments.read_manifest(self.storage)
            stored_header, replies = self.store.read_with_header(*commands)
            header = self.store.require_header(stored_header)
            if manifest is None or manifest.spec.uuid != header.spec.uuid:
                raise Unavailable(f"storage at {self.storage.location} does not hold index {header.spec.name!r}")
            # The leader may trim the log concurrently. The next manifest then has those entries.
            if (log_tail := self.store.read_log_between(manifest.commit_state, header.commit_state)) is not None:
                return Snapshot(self.storage, manifest, log_tail), header, replies
            self.sleep(0.05)
        raise Unavailable("Redis and storage disagree; a running writer, or `sidstream restore`, repairs that")


@contextmanager
def open_backends(settings: Settings) -> Iterator[Backends]:
    """Open the backends. Kafka is connected on first use."""
    storage = open_object_store(settings.storage.require_url(), settings.index.name)
    with (
        closing(RedisConnection.from_settings(settings.redis)) as redis,
        closing(open_broker(settings.kafka)) as broker,
    ):
        yield Backends(settings, RedisStore(redis, settings.index.name), broker, storage)
