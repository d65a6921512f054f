"""Event-to-SID latency at 1,000 events a second, beside a loop that only consumes and produces.

Events are sent and awaited with confluent-kafka, which uses the least CPU on the machine under test.
"""

import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path

import confluent_kafka
import numpy as np
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from benchmarks.data import load_catalog, load_stream_vectors
from benchmarks.harness import BenchmarkDeployment, make_binary_events, open_deployment
from sidstream.core.arrays import Floats
from sidstream.kafka.broker import ensure_topic
from sidstream.serde.records import Message
from tests.servers import Servers

EVENTS_PER_SECOND = 1000
WARM_UP_EVENTS = 5 * EVENTS_PER_SECOND
_EVENTS = 25 * EVENTS_PER_SECOND


def measure_latency(data_directory: Path, servers: Servers) -> None:
    events = make_binary_events(load_stream_vectors(data_directory)[:_EVENTS])
    with open_deployment(servers) as deployment:
        broker = deployment.open_backends().broker
        for kind in ("embeddings", "sids"):
            ensure_topic(broker, deployment.get_topic(kind))
        topics = (deployment.bootstrap_servers, deployment.get_topic("embeddings"), deployment.get_topic("sids"))
        loop = multiprocessing.get_context("spawn").Process(target=_run_baseline_loop, args=topics, daemon=True)
        loop.start()
        baseline_delays = measure_delays_ms(deployment, events)
        loop.kill()
    with open_deployment(servers) as deployment:
        deployment.load_matrix(load_catalog(data_directory))
        deployment.start_daemon()
        deployment.wait_for_aof_rewrite()
        delays = measure_delays_ms(deployment, events)
    for percentile in (50, 99):
        delay = np.percentile(delays, percentile)
        baseline_delay = np.percentile(baseline_delays, percentile)
        print(
            f"latency p{percentile}: {delay:.1f} ms, bare loop {baseline_delay:.1f} ms, {delay / baseline_delay:.1f}x"
        )


def _run_baseline_loop(servers: str, source: str, target: str) -> None:
    consumer = KafkaConsumer(bootstrap_servers=servers, auto_offset_reset="earliest", metrics_enabled=False)
    producer = KafkaProducer(bootstrap_servers=servers, linger_ms=0, acks="all", metrics_enabled=False)
    consumer.assign([TopicPartition(source, 0)])
    while True:
        for records in consumer.poll(100).values():
            for record in records:
                producer.send(target, b"{}", record.key)


def measure_delays_ms(
    deployment: BenchmarkDeployment,
    events: list[Message],
    should_stop: Callable[[], bool] = lambda: False,
    events_per_second: int = EVENTS_PER_SECOND,
) -> Floats:
    """Return latencies after the warm-up, from each event's scheduled send time, to avoid coordinated omission."""
    common = {"bootstrap.servers": deployment.bootstrap_servers, "socket.nagle.disable": True, "log_level": 3}
    producer = confluent_kafka.Producer(common | {"linger.ms": 0})
    consumer = confluent_kafka.Consumer(common | {"group.id": "latency", "enable.auto.commit": False})
    consumer.assign([confluent_kafka.TopicPartition(deployment.get_topic("sids"), 0, 0)])
    source = deployment.get_topic("embeddings")
    index_of_key = {event.key: n for n, event in enumerate(events)}
    delays = np.zeros(len(events), np.float32)
    sent = 0
    received = 0
    start_time = time.perf_counter()
    while received < len(events) and not (received == sent and should_stop()):
        elapsed = time.perf_counter() - start_time
        if elapsed > len(events) / events_per_second + 60:
            raise SystemExit(f"only {received:,} of {len(events):,} output events were received")
        while sent < min(elapsed * events_per_second, len(events)) and not should_stop():
            key, value, headers = events[sent]
            producer.produce(source, value, key, headers=headers)
            producer.poll(0)
            sent += 1
        if (record := consumer.poll(0.001)) and record.key() in index_of_key:
            index = index_of_key[record.key()]
            delays[index] = time.perf_counter() - start_time - index / events_per_second
            received += 1
    producer.flush()
    consumer.close()
    return delays[WARM_UP_EVENTS:received] * 1000
