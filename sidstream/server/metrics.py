"""The server's readiness and Prometheus metrics."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import Counter, Histogram, Metric

from sidstream.client.replica import Replica
from sidstream.errors import SidstreamError
from sidstream.observability.health import Health
from sidstream.observability.metrics import ServiceMetrics

_DURATION_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


class ReplicaHealth(Health):
    """Reports the component `replica` as stalled while any of `replicas` is too stale."""

    def __init__(self, max_staleness_seconds: float) -> None:
        super().__init__({"replica": max_staleness_seconds})
        self._max_staleness_seconds = max_staleness_seconds
        self.replicas: list[Replica] = []

    def get_staleness(self) -> dict[Replica, float]:
        """Omits stopped replicas: a retired version must not make the others unready, and other errors are fatal."""
        staleness = {}
        for replica in self.replicas:
            with suppress(SidstreamError):
                staleness[replica] = replica.staleness_seconds
        return staleness

    def get_stalls(self) -> dict[str, str]:
        causes = [
            f"version {replica.version} is {seconds:.1f} s stale, above server.max_staleness_seconds"
            for replica, seconds in self.get_staleness().items()
            if seconds > self._max_staleness_seconds
        ]
        return {"replica": "; ".join(causes)} if causes else {}


class ServerMetrics(ServiceMetrics):
    health: ReplicaHealth

    def __init__(self, index_name: str, max_staleness_seconds: float) -> None:
        super().__init__(index_name, ReplicaHealth(max_staleness_seconds))
        self.index_name = index_name
        self.durations = Histogram(
            "sidstream_http_request_seconds",
            "The time to handle a request, from its headers to its encoded response.",
            ["index", "endpoint"],
            buckets=_DURATION_BUCKETS,
            registry=None,
        )
        self.errors = Counter(
            "sidstream_http_errors", "Responses with an error status.", ["index", "endpoint", "status"], registry=None
        )

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        staleness = self.health.get_staleness()
        yield self._build_gauge(
            "replica_staleness_seconds",
            "Every event that was published longer ago has been applied.",
            [({"version": replica.version}, seconds) for replica, seconds in staleness.items()],
        )
        yield self._build_gauge(
            "replica_seq",
            "The sequence number of the last applied event.",
            [({"version": replica.version}, replica.seq) for replica in staleness],
        )
        yield from self.durations.collect()
        yield from self.errors.collect()
