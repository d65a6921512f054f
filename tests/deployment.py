"""One index on real servers, driven as a user would: by commands, plain Kafka clients and plain Redis."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import redis
from click.testing import CliRunner
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from sidstream import Client, Producer
from sidstream.cli import cli
from sidstream.demo.processes import reserve_port
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import open_backends
from sidstream.settings import load_settings
from sidstream.storage.lease import Lease
from sidstream.writer.assembly import create_writer
from sidstream.writer.takeover import RecoveryOptions


def wait_until(condition, timeout_seconds=60, description="a condition"):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.02)
    return result


def make_item_ids(count, prefix="item"):
    return [f"{prefix}{index}" for index in range(count)]


def to_environment_variables(settings):
    """`index__name="x"` becomes `SIDSTREAM_INDEX__NAME=x`. None unsets."""
    return {f"SIDSTREAM_{key.upper()}": None if value is None else str(value) for key, value in settings.items()}


class Service:
    """A `sidstream run` or `sidstream compact` process."""

    def __init__(self, arguments, environment, log_path, program=("-m", "sidstream"), launcher=()):
        self.port = int(environment.setdefault("SIDSTREAM_METRICS__PORT", str(reserve_port())))
        self._log_path = log_path
        with log_path.open("ab") as output:
            command = [*launcher, sys.executable, *program, *arguments]
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    @property
    def log(self):
        return self._log_path.read_text()

    def http_get(self, path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            assert self.process.poll() is None, self.log
            return None, ""

    def wait_until_ready(self, role=None):
        def is_ready():
            status, text = self.http_get("/readyz")
            return status == 200 and role in (None, text.strip())

        try:
            wait_until(is_ready, 120)
        except AssertionError as error:
            raise AssertionError(f"never ready: {self.http_get('/readyz')}\n{self.log}") from error
        return self

    def wait_for_stall(self, cause):
        """Wait until /readyz fails with a body that contains `cause`, and return the body."""

        def get_matching_response():
            response = self.http_get("/readyz")
            return response if cause in response[1] else None

        status, text = wait_until(get_matching_response, description=f"a stall that names {cause!r}")
        assert status == 503
        return text

    def get_metric(self, name, **labels):
        metrics = text_string_to_metric_families(self.http_get("/metrics")[1])
        values = [
            sample.value
            for family in metrics
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Deployment(ExitStack):
    def __init__(self, server_environment, directory, **settings):
        super().__init__()
        self.name = f"t{uuid.uuid4().hex[:10]}"
        self.directory = Path(directory)
        self.environment = dict(server_environment)
        self.bootstrap_servers = server_environment["SIDSTREAM_KAFKA__BOOTSTRAP_SERVERS"]
        self.redis = self.enter_context(
            redis.from_url(server_environment["SIDSTREAM_REDIS__URL"], decode_responses=True)
        )
        self.update_settings(index__name=self.name, index__dimension=32, storage__url=self.directory / "storage")
        self.update_settings(**settings)

    def update_settings(self, **settings):
        self.environment = self._merge_environment(settings)

    def _merge_environment(self, settings):
        return {
            key: value
            for key, value in (self.environment | to_environment_variables(settings)).items()
            if value is not None
        }

    def build_process_environment(self, **settings):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("SIDSTREAM_")}
        return inherited | self._merge_environment(settings)

    @contextmanager
    def apply_settings(self, **settings):
        with mock.patch.dict(os.environ, self.build_process_environment(**settings), clear=True):
            yield

    @property
    def settings(self):
        with self.apply_settings():
            return load_settings()

    @property
    def storage_directory(self):
        return self.directory / "storage" / self.name

    def open_backends(self):
        return self.enter_context(open_backends(self.settings))

    def open_client(self):
        return self.enter_context(Client.from_settings(self.settings))

    def run(self, *arguments, exit_code=None, **settings):
        """Run a command in this process. Return stdout, plus stderr if `exit_code` is nonzero."""
        with self.apply_settings(**settings):
            result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        # `status` exits with 3 if the index needs attention, as any index without a daemon does.
        default_codes = (0, 3) if arguments[:1] == ("status",) else (0,)
        assert result.exit_code in (default_codes if exit_code is None else (exit_code,)), result.output
        return result.output if exit_code else result.stdout

    def run_json(self, *arguments, exit_code=None, **settings):
        return json.loads(self.run(*arguments, "--json", exit_code=exit_code, **settings))

    def start(self, *arguments, program=("-m", "sidstream"), launcher=(), **settings):
        log_path = self.directory / f"{arguments[0]}-{uuid.uuid4().hex[:6]}.log"
        service = Service(
            list(map(str, arguments)), self.build_process_environment(**settings), log_path, program, launcher
        )
        self.callback(service.kill)
        return service

    def start_daemon(self, **settings):
        return self.start("run", **settings).wait_until_ready()

    def write_embeddings(self, item_ids, vectors):
        path = self.directory / f"{uuid.uuid4().hex[:6]}.parquet"
        column = pa.FixedSizeListArray.from_arrays(np.asarray(vectors, np.float32).ravel(), vectors.shape[1])
        pq.write_table(pa.table({"item_id": pa.array(item_ids, pa.string()), "embedding": column}), path)
        return path

    def load(self, item_ids, vectors, *arguments):
        return self.run("load", self.write_embeddings(item_ids, vectors), *arguments)

    @cached_property
    def producer(self):
        return self.enter_context(Producer.from_settings(self.settings))

    @cached_property
    def admin(self):
        return self.enter_context(closing(KafkaAdminClient(bootstrap_servers=self.bootstrap_servers)))

    def get_topic(self, kind):
        return f"sidstream.{self.name}.{kind}"

    def produce_records(self, records, **config):
        """Send dicts of `KafkaProducer.send` arguments. A value that is not bytes is sent as JSON."""
        with closing(KafkaProducer(bootstrap_servers=self.bootstrap_servers, linger_ms=200, **config)) as producer:
            futures = []
            for record in records:
                value = record.get("value")
                encoded = value if isinstance(value, bytes | None) else json.dumps(value).encode()
                futures.append(producer.send(self.get_topic("embeddings"), **record | {"value": encoded}))
            producer.flush()
            return [future.get() for future in futures]

    def wait_until_caught_up(self, timeout_seconds=120):
        """Wait until the input is consumed and its events are published."""
        backends = self._backends
        end_offsets = backends.broker.describe_topic(self.get_topic("embeddings")).end_offsets

        def is_caught_up():
            header = backends.store.get_header()
            offsets = header.commit_state.input.offsets
            consumed = all(offsets.get(partition, 0) >= end for partition, end in end_offsets.items())
            return consumed and header.progress.published >= header.commit_state.entry_id

        wait_until(is_caught_up, timeout_seconds, "the daemon to catch up")

    @cached_property
    def _backends(self):
        return self.open_backends()

    def write_and_crash(self, publish=True):
        """Run a writer that commits all input, publishes it if `publish`, and crashes before the storage flush."""
        backends = self._backends
        metrics = WriterMetrics(self.name)
        lease = Lease(backends.store, 600)
        end_offsets = backends.broker.describe_topic(self.get_topic("embeddings")).end_offsets
        assert lease.acquire()
        try:
            writer = create_writer(
                backends, lease, metrics, RecoveryOptions(), self.enter_context(ThreadPoolExecutor(1))
            )
            writer.requests.declare_attributes(self.settings.index.attributes)
            with closing(writer.reader):
                while (
                    input_state := writer.pipeline.commit_state.input
                ).offsets != end_offsets or input_state.replay_until:
                    writer.stream.process_batch(0.1)
                writer.pipeline.flush()
            if publish:
                # The entry that declares attributes is published on its own.
                while writer.outbox.get_publishable_entries():
                    writer.publisher.publish_entries()
                writer.publisher.report_progress()
        finally:
            lease.release()

    def add_and_crash(self, prefix, vectors):
        self.producer.send(make_item_ids(len(vectors), prefix), vectors)
        self.write_and_crash()

    def stream_items(self, item_ids, vectors):
        self.producer.send(item_ids, vectors)
        self.wait_until_caught_up()

    def delete_items(self, item_ids):
        self.producer.delete(item_ids)
        self.wait_until_caught_up()

    def read_records(self, kind):
        partition = TopicPartition(self.get_topic(kind), 0)
        records = []
        with closing(KafkaConsumer(bootstrap_servers=self.bootstrap_servers, fetch_max_wait_ms=10)) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, consumer.beginning_offsets([partition])[partition])
            end = consumer.end_offsets([partition])[partition]
            while consumer.position(partition) < end:
                records += consumer.poll(100, 10_000).get(partition, [])
        return records

    def read_events(self, *types):
        events = [json.loads(record.value) for record in self.read_records("sids")]
        return [event for event in events if not types or event["type"] in types]

    def get_key(self, name):
        return f"sid:{{{self.name}}}:{name}"

    def read_hash(self, name):
        return self.redis.hgetall(self.get_key(name))

    def read_sids(self, version=1):
        return {
            item: [int(code) for code in sid.split("-")] for item, sid in self.read_hash(f"v{version}:items").items()
        }

    def assert_verified(self):
        assert self.run_json("verify")["ok"]
