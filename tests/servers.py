"""Real Apache Kafka and real Redis on free loopback ports, for tests and benchmarks.

`python -m tests.servers` starts both, prints the settings that reach them, and runs until SIGTERM.
"""

import base64
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kafka import KafkaAdminClient
from kafka.errors import KafkaError
from kafka.protocol.metadata import MetadataRequest

from sidstream.demo.processes import ServerProcess, reserve_port, start_redis

KAFKA_VERSION = "4.2.1"

_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>sidstream</groupId><artifactId>kafka-jars</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>"""
_DEPENDENCY = (
    "<dependency><groupId>org.apache.kafka</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)


def resolve_kafka_classpath():
    """Resolve the broker's jars with Maven, once, into the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "sidstream"
    jars = cache / f"kafka-{KAFKA_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "kafka.lock").open("w") as lock:
        # Test processes run concurrently, and only the first downloads.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if jars.is_dir():
            return f"{jars}/*"
        with tempfile.TemporaryDirectory(dir=cache) as work_directory:
            artifacts = [_DEPENDENCY.format(name, KAFKA_VERSION) for name in ("kafka_2.13", "kafka-tools")]
            Path(work_directory, "pom.xml").write_text(_POM.format("".join(artifacts)))
            command = ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            subprocess.run(command, cwd=work_directory, check=True, stdout=sys.stderr)
            # Renamed last, so an interrupted download is never mistaken for a complete one.
            Path(work_directory, "jars").rename(jars)
    return f"{jars}/*"


def find_missing_programs():
    return [name for name in ("java", "mvn") if shutil.which(name) is None]


class Quorum(NamedTuple):
    """The KRaft configuration shared by all nodes of a cluster."""

    cluster_id: str
    controller_ports: dict[int, int]

    @classmethod
    def from_size(cls, size):
        cluster_id = "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]
        return cls(cluster_id, {node: reserve_port() for node in range(1, size + 1)})


class Kafka(ServerProcess):
    """One KRaft node that is both broker and controller."""

    def __init__(
        self,
        directory,
        properties=None,
        format_arguments=(),
        extra_listeners=None,
        advertised=None,
        node=1,
        quorum=None,
    ):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        cluster_id, controller_ports = quorum or Quorum.from_size(1)
        port = reserve_port()
        controller_port = controller_ports[node]
        self.node = node
        self.data_directory = directory / "data"
        ports = {"PLAINTEXT": port, **(extra_listeners or {})}
        listeners, advertised_listeners = (
            ",".join(f"{name}://127.0.0.1:{listener_port}" for name, listener_port in port_by_listener.items())
            for port_by_listener in (ports, ports | (advertised or {}))
        )
        settings = {
            "process.roles": "broker,controller",
            "node.id": node,
            "controller.quorum.voters": ",".join(
                f"{node_id}@127.0.0.1:{voter_port}" for node_id, voter_port in controller_ports.items()
            ),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://127.0.0.1:{controller_port}",
            "advertised.listeners": advertised_listeners,
            "log.dirs": self.data_directory,
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": len(controller_ports),
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": len(controller_ports),
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            # After a kill -9 the broker waits this long before it may register again.
            "broker.session.timeout.ms": 3000,
            "broker.heartbeat.interval.ms": 500,
            # A broker waits this long for a frozen controller before it turns to the new one.
            "controller.socket.timeout.ms": 5000,
            "log.cleaner.dedupe.buffer.size": 4 << 20,
            "log.cleaner.backoff.ms": 500,
            **(properties or {}),
        }
        config = directory / "server.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        heap = "-Xmx1g" if len(controller_ports) == 1 else "-Xmx320m"
        java = ["java", heap, "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", resolve_kafka_classpath()]
        storage_tool = [*java, "kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", config]
        subprocess.run([*storage_tool, *format_arguments], check=True, capture_output=True)
        super().__init__([*java, "kafka.Kafka", str(config)], port, directory / "kafka.log")
        self.address = f"127.0.0.1:{port}"
        self.start()

    def suspend_process(self):
        """Send SIGSTOP. The ports still accept connections, but no request gets a response."""
        self.process.send_signal(signal.SIGSTOP)

    def resume_process(self):
        self.process.send_signal(signal.SIGCONT)


class KafkaCluster(ExitStack):
    """Several nodes, of which a minority may be suspended or killed. `options[i]` are extra `Kafka` arguments."""

    def __init__(self, directory, size=3, options=None):
        super().__init__()
        resolve_kafka_classpath()
        quorum = Quorum.from_size(size)

        def start_node(node):
            node_options = options[node - 1] if options else {}
            return Kafka(Path(directory, f"node{node}"), node=node, quorum=quorum, **node_options)

        with ExitStack() as stack:
            # No node opens its port before a majority runs.
            with ThreadPoolExecutor(size) as executor:
                futures = [executor.submit(start_node, node) for node in quorum.controller_ports]
            for future in futures:
                if not future.exception():
                    # A graceful shutdown of the last node would block without a quorum.
                    stack.callback(future.result().kill)
            self.brokers = [future.result() for future in futures]
            self.address = ",".join(broker.address for broker in self.brokers)
            self.wait_for_membership(self.brokers)
            self.push(stack.pop_all())

    def get_leader(self, topic, partition=0):
        """Return the partition's leader. No node may be suspended."""
        with KafkaAdminClient(bootstrap_servers=self.address) as admin:
            partitions = admin.describe_topics([topic])[0]["partitions"]
        (node,) = (
            partition_info["leader_id"]
            for partition_info in partitions
            if partition_info["partition_index"] == partition
        )
        return self.brokers[node - 1]

    def wait_until_fenced(self, broker):
        self.wait_for_membership([other for other in self.brokers if other is not broker])

    def recover_brokers(self):
        """Resume or restart every node, and wait until all replicas are in sync."""
        for broker in self.brokers:
            broker.resume_process()
        with ThreadPoolExecutor(len(self.brokers)) as executor:
            list(executor.map(Kafka.start, [b for b in self.brokers if b.process.poll() is not None]))
        self.wait_for_membership(self.brokers)

    def wait_for_membership(self, brokers):
        """Wait until the cluster consists of exactly `brokers`, and all their replicas are in sync."""
        nodes = {broker.node for broker in brokers}
        deadline = time.monotonic() + 120

        def has_expected_view(admin, node):
            # Query every node, since one that has just resumed has stale metadata.
            metadata = admin._manager.run(admin._manager.send, MetadataRequest(topics=None), node)
            partitions = [partition_info for topic in metadata.topics for partition_info in topic.partitions]
            in_sync = all(
                nodes.intersection(partition_info.replica_nodes) <= set(partition_info.isr_nodes)
                for partition_info in partitions
            )
            return in_sync and {broker.node_id for broker in metadata.brokers} == nodes

        addresses = [broker.address for broker in brokers]
        while time.monotonic() < deadline:
            with (
                suppress(KafkaError),
                KafkaAdminClient(bootstrap_servers=addresses, request_timeout_ms=1000) as admin,
            ):
                if all(has_expected_view(admin, node) for node in nodes):
                    return
            time.sleep(0.2)
        raise TimeoutError(f"the cluster did not converge on nodes {nodes}")


class Servers(ExitStack):
    """Kafka, Redis with AOF on, and a storage directory, all removed on exit."""

    def __init__(self, brokers=1):
        super().__init__()
        self._brokers = brokers

    def __enter__(self):
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sidstream-")))
            self.redis = stack.enter_context(start_redis(self.directory / "redis"))
            kafka_directory = self.directory / "kafka"
            kafka = Kafka(kafka_directory) if self._brokers == 1 else KafkaCluster(kafka_directory, self._brokers)
            self.kafka = stack.enter_context(kafka)
            self.push(stack.pop_all())
        return self

    @property
    def environment(self):
        return {
            "SIDSTREAM_KAFKA__BOOTSTRAP_SERVERS": self.kafka.address,
            "SIDSTREAM_REDIS__URL": f"redis://127.0.0.1:{self.redis.port}/0",
            "SIDSTREAM_STORAGE__URL": str(self.directory / "storage"),
        }


def main():
    if missing := find_missing_programs():
        sys.exit(f"Apache Kafka needs {' and '.join(missing)} on PATH")
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    with Servers() as servers:
        for name, value in servers.environment.items():
            print(f"export {name}={value}")
        print("ready", flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
