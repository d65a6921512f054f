"""Prometheus metrics. The stream only increments plain counters, once per batch; a scrape does the rest."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.utils import floatToGoString

from sidstream.core.index.catalog import BatchResult
from sidstream.core.index.tree_snapshot import TreeSnapshot
from sidstream.observability.health import Health
from sidstream.serde.dead_letters import Reason
from sidstream.storage.model import CommitState, Lifecycle, VersionRecord, VersionUsage

Labels = Mapping[str, object]

# The label of each class of cluster sizes, and its largest size.
_SIZE_CLASSES = {"1": 1, "2": 2, "3-4": 4, "5-8": 8, "9-16": 16, "17-32": 32, "33-64": 64, "65+": math.inf}


class Histogram:
    """A histogram that accepts an array of observations, unlike prometheus_client's."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = np.array([*bounds, math.inf])
        self.counts = np.zeros(len(self.bounds), np.int64)
        self.sum = 0.0

    def observe_batch(self, values: NDArray[Any]) -> None:
        self.counts += np.bincount(self.bounds.searchsorted(values), minlength=len(self.bounds))
        # Prometheus would interpret a decreasing sum as a counter reset.
        self.sum += float(values.sum(where=values > 0))

    def get_buckets(self) -> list[tuple[Labels, float]]:
        bounds = map(floatToGoString, self.bounds)
        return [({"le": bound}, count) for bound, count in zip(bounds, self.counts.cumsum().tolist(), strict=True)]


class ServiceMetrics:
    """The metrics that both the writer and the compactor export. Every series has the label `index`."""

    def __init__(self, index: str, health: Health) -> None:
        self._index = index
        self._release = version("sidstream")
        self.health = health

    def create_registry(self) -> CollectorRegistry:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return registry

    def collect(self) -> Iterator[Metric]:
        yield self._build_gauge(
            "build_info", "The release of sidstream.", _label_samples("release", {self._release: 1})
        )
        stalls = self.health.get_stalls()
        stalled = {component: component in stalls for component in self.health.step_timeouts}
        yield self._build_gauge(
            "stalled", "1 while a part cannot make progress; /readyz says why.", _label_samples("part", stalled)
        )

    def _build_gauge(self, name: str, description: str, samples: float | Iterable[tuple[Labels, float]]) -> Metric:
        return self._build_family(name, description, "gauge", {"": samples})

    def _build_counter(self, name: str, description: str, samples: float | Iterable[tuple[Labels, float]]) -> Metric:
        return self._build_family(name, description, "counter", {"_total": samples})

    def _build_histogram(self, name: str, description: str, histogram: Histogram) -> Metric:
        buckets = histogram.get_buckets()
        samples = {"_bucket": buckets, "_count": buckets[-1][1], "_sum": histogram.sum}
        return self._build_family(name, description, "histogram", samples)

    def _build_family(self, name: str, description: str, kind: str, samples_by_suffix: Mapping[str, Any]) -> Metric:
        family = Metric(f"sidstream_{name}", description, kind)
        for suffix, samples in samples_by_suffix.items():
            for labels, value in samples if isinstance(samples, Iterable) else [({}, samples)]:
                label_values = {key: str(label) for key, label in labels.items()}
                family.add_sample(family.name + suffix, {"index": self._index, **label_values}, float(value))
        return family


def _label_samples(label: str, values: Mapping[Any, float]) -> list[tuple[Labels, float]]:
    return [({label: key}, value) for key, value in values.items()]


@dataclass(frozen=True)
class WriterGauges:
    commit_state: CommitState
    lifecycle: Lifecycle
    capacity: int
    lag_records: int
    unpublished_events: int
    log_bytes: int
    segment_files: int


class WriterMetrics(ServiceMetrics):
    """The metrics of `sidstream run`. They only report: no decision reads them."""

    STEP_TIMEOUT_SECONDS: Mapping[str, float] = {
        "lease": 30,
        "recovery": 900,
        "input": 30,
        "stream": 30,
        "requests": 300,
        "publish": 30,
        "storage": 20,
        "files": 300,
    }

    def __init__(self, index: str, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(index, Health(self.STEP_TIMEOUT_SECONDS, clock))
        self.events = dict.fromkeys(("assigned", "updated", "attributes", "deleted", "ignored", "rejected"), 0)
        self.dead_letters = dict.fromkeys(Reason, 0)
        self.stage_seconds = dict.fromkeys(("decode", "assign", "commit", "publish", "store", "adopt"), 0.0)
        self.splits = 0
        self.takeovers = 0
        self.repairs = 0
        self.latency = Histogram([0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600])
        self.similarity = Histogram([0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99])
        # Set while this process is the leader.
        self.get_gauges: Callable[[], WriterGauges] | None = None
        self._cluster_sizes: list[tuple[Labels, float]] = []
        self._free_codes: list[tuple[Labels, float]] = []

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.stage_seconds[stage] += time.perf_counter() - started

    def record_batch(
        self,
        valid_count: int,
        results: Sequence[BatchResult],
        rejection_reasons: Sequence[Reason],
        attribute_change_count: int = 0,
    ) -> None:
        """Count a batch of `valid_count` valid events and their `results`, and of rejected ones."""
        # A record that changes both the embedding and attributes counts under both results.
        change_count = attribute_change_count + sum(result.change_count for result in results)
        self.events["ignored"] += max(valid_count - change_count, 0)
        self.events["attributes"] += attribute_change_count
        self.events["rejected"] += len(rejection_reasons)
        for reason in rejection_reasons:
            self.dead_letters[reason] += 1
        for result in results:
            self.events["assigned"] += len(result.assigned_indices)
            self.events["deleted"] += len(result.deleted_indices)
            self.events["updated"] += result.re_embedded_count
            self.splits += sum(changes.new_cluster_count for changes in result.versions.values())
            self.similarity.observe_batch(result.nearest_similarities)

    def record_tree(self, tree: TreeSnapshot) -> None:
        """Measure the active version's tree. This takes a pass over all nodes."""
        sizes = Histogram(list(_SIZE_CLASSES.values())[:-1])
        sizes.observe_batch(tree.cluster_sizes[tree.cluster_sizes > 0])
        self._cluster_sizes = _label_samples("size", dict(zip(_SIZE_CLASSES, sizes.counts.tolist(), strict=True)))
        self._free_codes = [
            ({"level": level, "node": node}, 1 - float(aggregate(used_fractions)) if len(used_fractions) else 1)
            for level, used_fractions in enumerate(tree.compute_used_code_fractions(), 1)
            for node, aggregate in (("mean", np.mean), ("fullest", np.max))
        ]

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        gauges = self.get_gauges
        yield self._build_gauge("leader", "1 on the process that holds the writer's lease.", gauges is not None)
        yield self._build_counter("takeovers", "Times that this process has become the leader.", self.takeovers)
        yield self._build_counter("repairs", "Times that Redis had lost writes and was repaired.", self.repairs)
        yield self._build_counter("events", "Input events, by outcome.", _label_samples("outcome", self.events))
        yield self._build_counter("dead_letters", "Rejected input events.", _label_samples("reason", self.dead_letters))
        yield self._build_counter("splits", "Cluster splits, summed over live versions.", self.splits)
        yield self._build_counter(
            "stage_seconds", "Time spent in each stage.", _label_samples("stage", self.stage_seconds)
        )
        yield self._build_histogram(
            "event_latency_seconds", "From an input record's timestamp until Kafka has its SID.", self.latency
        )
        yield self._build_histogram(
            "neighbour_similarity",
            "Cosine similarity of each new item to its nearest neighbor.",
            self.similarity,
        )
        if gauges is not None:
            yield from self._collect_index_gauges(gauges())

    def _collect_index_gauges(self, gauges: WriterGauges) -> Iterator[Metric]:
        commit_state = gauges.commit_state
        lifecycle = gauges.lifecycle
        yield self._build_gauge("consumer_lag_records", "Input records that are not committed yet.", gauges.lag_records)
        yield self._build_gauge(
            "outbox_events", "Committed events that Kafka does not have yet.", gauges.unpublished_events
        )
        yield self._build_gauge(
            "outbox_bytes", "Size of the log in Redis that storage does not have yet.", gauges.log_bytes
        )
        yield self._build_gauge("segment_files", "Files in the manifest; compaction merges them.", gauges.segment_files)
        yield self._build_gauge("items", "Live items.", commit_state.live_items)
        yield self._build_gauge(
            "replaced_vectors_ratio",
            "Fraction of items updated to a dissimilar vector since the newest version was built.",
            commit_state.replaced_fraction,
        )
        yield self._build_gauge("live_versions", "Versions that every new item gets an SID in.", len(lifecycle.live))
        yield self._build_gauge("active_version", "The active version's number.", lifecycle.active or 0)
        yield self._build_gauge(
            "promotion_held", "1 after a rollback, until promotion is resumed.", lifecycle.is_promotion_paused
        )
        yield self._build_gauge("clusters", "The active version's clusters, by their size.", self._cluster_sizes)
        yield self._build_gauge("free_codes_ratio", "Fraction of a level's codes free under a node.", self._free_codes)
        values_by_version = {
            version_id: _compute_version_gauges(
                lifecycle.versions[version_id], commit_state.usage[version_id], gauges.capacity
            )
            for version_id in lifecycle.live
            if version_id in commit_state.usage
        }
        for name, description in _VERSION_GAUGES.items():
            samples = {version_id: values[name] for version_id, values in values_by_version.items() if name in values}
            yield self._build_gauge(
                f"version_{name}", f"Per live version. {description}", _label_samples("version", samples)
            )


_VERSION_GAUGES = {
    "added_ratio": "Fraction of its items that were added after it was built.",
    "used_slots_ratio": "Fraction of all possible SIDs issued.",
    "built_clusters": "Clusters that it was built with.",
    "displaced_clusters": "Clusters placed outside their full parent.",
    "created_timestamp_seconds": "When it went live.",
    "pins": "Pins that keep it live.",
    "oldest_pin_timestamp_seconds": "When its oldest pin was created.",
}


def _compute_version_gauges(record: VersionRecord, usage: VersionUsage, capacity: int) -> dict[str, float]:
    return {
        "added_ratio": usage.get_added_fraction(record.build),
        "used_slots_ratio": usage.issued / capacity,
        "built_clusters": record.build.clusters,
        "displaced_clusters": usage.displaced,
        "created_timestamp_seconds": record.created_at,
        "pins": len(record.pins),
        **({"oldest_pin_timestamp_seconds": min(record.pins.values())} if record.pins else {}),
    }


class CompactorMetrics(ServiceMetrics):
    """The metrics of `sidstream compact`."""

    STEP_TIMEOUT_SECONDS: Mapping[str, float] = {"compaction": 6 * 3600}

    def __init__(self, index: str) -> None:
        super().__init__(index, Health(self.STEP_TIMEOUT_SECONDS))
        self.runs = dict.fromkeys(("published", "unchanged", "dropped", "superseded", "failed"), 0)
        self.is_waiting = False
        self.lifecycle: Lifecycle | None = None
        # When the newest version was last found to be up to date.
        self.last_success_time = 0.0

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        yield self._build_counter(
            "compactions", "Rebuilds by this worker, by outcome.", _label_samples("outcome", self.runs)
        )
        yield self._build_gauge(
            "compaction_waiting", "1 while a rebuild is due but too many versions are live.", self.is_waiting
        )
        lifecycle = self.lifecycle
        if not (lifecycle and lifecycle.versions):
            return
        newest = lifecycle.versions[max(lifecycle.versions)]
        attempt = lifecycle.last_attempt
        build = newest.build
        # Unlike the counter, this survives a restart and covers `compact --once`.
        yield self._build_gauge(
            "compaction_dropped",
            "1 if the latest rebuild was dropped.",
            attempt is not None and attempt.kind == "dropped",
        )
        yield self._build_gauge(
            "compaction_last_success_timestamp_seconds",
            "When a version was last published, or found to be up to date.",
            max(
                self.last_success_time,
                attempt.timestamp if attempt and attempt.kind == "unchanged" else newest.created_at,
            ),
        )
        yield self._build_gauge("compaction_duration_seconds", "Time taken to build the newest version.", build.seconds)
        yield self._build_gauge(
            "compaction_churn_ratio",
            "Fraction of items whose prefix, down to a level, changed in the newest version.",
            _label_samples("level", dict(enumerate(build.churn or (), 1))),
        )
        scores = {"before": build.silhouette_before, "after": build.silhouette_after}
        yield self._build_gauge(
            "compaction_silhouette",
            "Sampled cluster silhouette around the newest version's build.",
            _label_samples("when", {when: score for when, score in scores.items() if score is not None}),
        )
