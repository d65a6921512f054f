"""An index on real Kafka and real Redis, with default settings, and measurements of its processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import redis

from sidstream.core.arrays import Floats, Matrix, normalize_rows
from sidstream.serde.records import BINARY_CONTENT_TYPE, Message
from tests.deployment import Deployment, Service, make_item_ids
from tests.servers import Servers

ROUNDS = 3


def make_binary_events(vectors: Floats, prefix: str = "new") -> list[Message]:
    headers = [("content-type", BINARY_CONTENT_TYPE)]
    pairs = zip(make_item_ids(len(vectors), prefix), vectors, strict=True)
    return [Message(item_id.encode(), vector.tobytes(), headers) for item_id, vector in pairs]


def make_mixed_events(loaded_vectors: Matrix, vectors: Floats, prefix: str = "new") -> list[Message]:
    """70% adds, 20% new embeddings and 10% deletes. A new embedding keeps a cosine of about 0.9 with the old one."""
    rng = np.random.default_rng(0)
    kinds = rng.choice(["add", "update", "delete"], len(vectors), p=[0.7, 0.2, 0.1])
    rows = rng.choice(len(loaded_vectors), len(vectors), replace=False)
    edited = np.where(
        (kinds == "update")[:, None], normalize_rows(2 * normalize_rows(loaded_vectors[rows]) + vectors), vectors
    )
    return [
        event if kind == "add" else event._replace(key=b"%d" % row, value=None if kind == "delete" else event.value)
        for event, kind, row in zip(make_binary_events(edited, prefix), kinds, rows.tolist(), strict=True)
    ]


def make_json_events(vectors: Floats, prefix: str = "new") -> list[Message]:
    """Encode as `json.dumps(vector.tolist())` does, with up to 17 digits: the slowest format to parse."""
    pairs = zip(make_item_ids(len(vectors), prefix), vectors, strict=True)
    return [
        Message(item_id.encode(), json.dumps({"item_id": item_id, "embedding": vector.tolist()}).encode())
        for item_id, vector in pairs
    ]


@dataclass
class ResourceUsage:
    seconds: float = 0
    # Peak anonymous memory, which the kernel cannot reclaim.
    peak_gb: float = 0
    cpu_seconds: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.0f} core-seconds), {self.peak_gb:.2f} GB"


def get_anonymous_gb(pid: int) -> float:
    """Needs Linux."""
    _, separator, rest = Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")
    return int(rest.split()[0]) * 1024 / 1e9 if separator else 0


def get_cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def monitor_process(process: subprocess.Popen[bytes]) -> Iterator[ResourceUsage]:
    usage = ResourceUsage()
    done = threading.Event()
    start_time = time.perf_counter()

    def sample_usage() -> None:
        while not done.wait(0.05) and process.returncode is None:
            try:
                usage.peak_gb = max(usage.peak_gb, get_anonymous_gb(process.pid))
                usage.cpu_seconds = get_cpu_seconds(process.pid)
            except OSError:
                return

    threading.Thread(target=sample_usage, daemon=True).start()
    try:
        yield usage
    finally:
        done.set()
        usage.seconds = time.perf_counter() - start_time


class BenchmarkDeployment(Deployment):
    def measure_command(self, *arguments: object) -> ResourceUsage:
        """Run a command in a subprocess."""
        command = [sys.executable, "-m", "sidstream", *map(str, arguments)]
        log_path = self.directory / "command.log"
        with log_path.open("wb") as output:
            process = subprocess.Popen(command, env=self.build_process_environment(), stdout=output, stderr=output)
        with monitor_process(process) as usage:
            # `status` exits with 3 when no daemon runs.
            if process.wait() not in (0, 3):
                raise SystemExit(f"sidstream {arguments[0]} failed: {log_path.read_text()}")
        return usage

    def load_matrix(self, vectors: Matrix) -> ResourceUsage:
        if isinstance(vectors, np.memmap):
            return self.measure_command("load", vectors.filename)
        np.save(path := self.directory / "catalog.npy", vectors)
        return self.measure_command("load", path)

    def add_version(self) -> None:
        self.run("pin", self.redis.get(self.get_key("active")))
        self.measure_command("compact", "--once", "--force")

    def measure_rate(self, daemon: Service, events: Sequence[Message]) -> float:
        """Return events per second, from a filled input topic until Kafka has acknowledged the last output event."""
        self.wait_until_caught_up()
        self.wait_for_aof_rewrite()
        daemon.process.send_signal(signal.SIGSTOP)
        self.producer.send_records(events)
        os.sync()  # Excludes the writeback of the input topic from the timing.
        start_time = time.perf_counter()
        daemon.process.send_signal(signal.SIGCONT)
        self.wait_until_caught_up(timeout_seconds=900)
        return len(events) / (time.perf_counter() - start_time)

    def revert_events(self, events: Sequence[Message], loaded_vectors: Matrix) -> None:
        """Delete the items that `events` added, and restore the vectors of loaded items."""
        item_ids = [event.key.decode() for event in events if event.key]
        rows = [int(item_id) for item_id in item_ids if item_id.isdecimal()]
        self.producer.delete([item_id for item_id in item_ids if not item_id.isdecimal()])
        if rows:
            self.producer.send(rows, loaded_vectors[rows])
        self.wait_until_caught_up()

    def wait_for_aof_rewrite(self) -> None:
        """Wait until Redis has finished the append-only file rewrite that a load triggers."""
        fields = ("aof_rewrite_in_progress", "aof_rewrite_scheduled")
        while any(map(self.redis.info("persistence").get, fields)):
            time.sleep(0.1)


@contextmanager
def open_deployment(servers: Servers, dimension: int = 384, **settings: object) -> Iterator[BenchmarkDeployment]:
    with tempfile.TemporaryDirectory() as directory:
        with BenchmarkDeployment(servers.environment, directory, index__dimension=dimension, **settings) as deployment:
            yield deployment
        with redis.from_url(servers.environment["SIDSTREAM_REDIS__URL"]) as client:
            client.flushall(asynchronous=True)
            while client.info("memory")["lazyfree_pending_objects"]:
                time.sleep(0.1)
