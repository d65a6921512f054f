"""The data of `sidstream status` and `sidstream versions`."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from sidstream.errors import Unavailable
from sidstream.kafka.broker import DEFAULT_REPLICATION_FACTOR, Broker, get_dead_letter_config, get_min_insync_replicas
from sidstream.settings import Settings
from sidstream.storage.redis_store import IndexHeader, RedisStore

# As in the SidstreamLagging alert.
_MAX_LAG_RECORDS = 10_000
# As in the SidstreamCompactionOverdue alert.
_GRACE_SECONDS = 86_400
# A leader renews its lease several times a second.
_HEARTBEAT_TIMEOUT_SECONDS = 5
_HEARTBEAT_POLL_SECONDS = 0.02


def describe_versions(store: RedisStore, header: IndexHeader) -> list[dict[str, Any]]:
    descriptions = []
    for version_id, record in header.lifecycle.versions.items():
        usage = header.commit_state.usage.get(version_id)
        build = record.build
        keys = store.keys.get_version_keys(version_id) if usage else ()
        descriptions.append(
            {
                "version": version_id,
                "state": record.state,
                "created_at": record.created_at,
                "pins": record.pins,
                "redis_bytes": store.get_memory_bytes(keys),
                "added_share": usage and usage.get_added_fraction(build),
                "used_slots": usage and usage.issued,
                "splits": usage and usage.splits,
                "displaced_clusters": usage and usage.displaced,
                "build": msgspec.to_builtins(build),
                "remap_file": record.remap and record.remap.file.name,
                "remap_pending": record.remap_due,
            }
        )
    return descriptions


def _check_replication(broker: Broker, settings: Settings) -> Iterator[str]:
    """Yield a problem for each topic that one broker failure could truncate, in a cluster that allows better."""
    expected = settings.kafka.replication_factor or min(broker.count_brokers(), DEFAULT_REPLICATION_FACTOR)
    expected_isr = get_min_insync_replicas(expected)
    for topic in settings.topics if expected > 1 else ():
        if (info := broker.describe_topic(topic)) is None:
            continue
        if info.replication_factor < expected:
            yield f"topic {topic} has a replication factor of {info.replication_factor}; raise it to {expected}"
        elif (isr := int(broker.get_topic_config(topic).get("min.insync.replicas", expected_isr))) < expected_isr:
            yield f"topic {topic} has min.insync.replicas={isr}; raise it to {expected_isr}"


def _check_dead_letter_retention(broker: Broker, settings: Settings) -> Iterator[str]:
    """Yield a problem if dead letters expire too early, or never although input records do."""
    topic = settings.get_topic("dead-letters")
    input_config = broker.get_topic_config(settings.get_topic("embeddings"))
    if not input_config or not (actual := broker.get_topic_config(topic).get("retention.ms")):
        return
    expected = get_dead_letter_config(input_config)["retention.ms"]
    if (int(actual) < 0) != (int(expected) < 0) or 0 <= int(actual) < int(expected):
        yield f"dead-letter topic {topic} has retention.ms={actual}; set it to {expected}"


def _wait_for_heartbeat(store: RedisStore, previous: list[bytes | None]) -> bool:
    """Wait until the lease differs from `previous` or has expired. Return False on timeout.

    A lease outlives a killed or frozen leader. Unlike a timestamp, a renewal needs no synchronized clocks.
    """
    deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    while any(previous) and store.get_heartbeat() == previous:
        if time.monotonic() > deadline:
            return False
        time.sleep(_HEARTBEAT_POLL_SECONDS)
    return True


def get_index_status(
    store: RedisStore, broker: Broker, settings: Settings, now: Callable[[], float] = time.time
) -> dict[str, Any]:
    """Return the fields of `status --json`. `problems` is empty if the index is healthy.

    Raises:
        NoSuchIndex: if Redis has no such index.
        Unavailable: if Redis is unreachable. An outage of Kafka is listed in `problems`.
    """
    is_leader_alive = _wait_for_heartbeat(store, store.get_heartbeat())
    header = store.get_header()
    commit_state = header.commit_state
    lifecycle = header.lifecycle
    problems = []
    if header.leader is None:
        problems.append("no leader: no writer is running, or its lease expired")
        try:
            # The writer may be running, and its lease evicted.
            store.check_memory()
        except Unavailable as error:
            problems.append(str(error))
    elif not is_leader_alive:
        problems.append(
            f"leader {header.leader} is unresponsive: no lease renewal for {_HEARTBEAT_TIMEOUT_SECONDS} s; "
            "a standby fails over when the lease expires"
        )
    elif header.stall:
        problems.append(f"the writer is stalled: {header.stall}")
    lag = None
    dead_letter_count = None
    try:
        if info := broker.describe_topic(settings.get_topic("embeddings")):
            offsets = commit_state.input.offsets
            lag = sum(
                max(end - offsets.get(partition, info.start_offsets[partition]), 0)
                for partition, end in info.end_offsets.items()
            )
        if info := broker.describe_topic(settings.get_topic("dead-letters")):
            dead_letter_count = sum(info.end_offsets.values()) - sum(info.start_offsets.values())
            problems += _check_dead_letter_retention(broker, settings)
        problems += _check_replication(broker, settings)
    except Unavailable as error:
        problems.append(str(error))
    if lag and lag > _MAX_LAG_RECORDS:
        problems.append(f"high consumer lag: {lag:,} records")
    if len(lifecycle.live) >= settings.compaction.max_live_versions:
        problems.append(f"{len(lifecycle.live)} versions are live, so compaction is blocked; unpin or retire one")
    if lifecycle.last_attempt and lifecycle.last_attempt.kind == "dropped":
        problems.append(f"the last rebuild was dropped: {lifecycle.last_attempt.detail}")
    if commit_state.replaced_fraction > settings.compaction.max_replaced_share:
        problems.append(
            f"{commit_state.replaced_fraction:.0%} of the items got a dissimilar embedding, so compaction is paused; "
            "after a model mismatch, resend the correct embeddings; then run `sidstream compact --once --force`"
        )
    elif lifecycle.versions:
        newest = lifecycle.versions[max(lifecycle.versions)]
        attempt = lifecycle.last_attempt
        compacted_at = attempt.timestamp if attempt else newest.created_at
        change_count = attempt.change_count if attempt else newest.build.changes
        interval = settings.compaction.interval_seconds
        if commit_state.change_count != change_count and now() - compacted_at > interval + min(
            interval, _GRACE_SECONDS
        ):
            problems.append("compaction is overdue; is `sidstream compact` running?")
    return {
        "index": header.spec.name,
        "uuid": header.spec.uuid,
        "dimension": header.spec.dimension,
        "model": header.spec.model,
        "codebook_sizes": header.spec.codebook_sizes,
        "attributes": header.attribute_schema,
        "split_threshold": commit_state.split_threshold,
        "reissue_on_split": header.spec.reissue_on_split,
        "problems": problems,
        "writer": header.leader,
        "items": commit_state.live_items,
        "seq": commit_state.seq,
        "unpublished_events": commit_state.seq - header.progress.cursor.seq,
        "input_offsets": commit_state.input.offsets,
        "lag": lag,
        "dead_letters": dead_letter_count,
        "active_version": lifecycle.active,
        "promotion_held": lifecycle.is_promotion_paused,
        "versions": describe_versions(store, header),
    }
