"""A seeded run of daemons, compactors and commands under faults, on real Redis and a fake Kafka and storage."""

import json
import random
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager

import numpy as np
from kafka.partitioner import murmur2

from sidstream.admin import load as loading
from sidstream.admin import submit as commands
from sidstream.admin.remap import publish_due_remaps
from sidstream.admin.sync import plan_sync
from sidstream.admin.verify import verify_index
from sidstream.compactor.worker import Compactor
from sidstream.errors import SidstreamError
from sidstream.files.read.embeddings import Embeddings
from sidstream.observability.metrics import CompactorMetrics
from sidstream.serde.records import AS_OF_HEADER, BINARY_CONTENT_TYPE, OP_HEADER, Message
from sidstream.settings import Settings
from sidstream.storage import requests
from sidstream.storage.connection import RedisConnection
from sidstream.storage.redis_store import RedisStore
from tests.neighbors import check_neighbors
from tests.simulation.attributes import SCHEMA, AttributeWorkload
from tests.simulation.fakes import FakeBroker, FakeObjectStore
from tests.simulation.process import Crash, DaemonProcess, Process
from tests.subscriber import SubscriberView, check_invariant

# The probability of each fault per opportunity. A seed enables a random subset, so that rare combinations occur.
FAULT_PROBABILITIES = {
    "crash": 0.004,
    "pause": 0.004,
    "failed call": 0.01,
    "lost reply": 0.01,
    "delayed send": 0.08,
    "small batches": 0.1,
    "thread switch": 0.05,
    "lease expiry": 0.04,
    "rollback": 0.06,
    "failover": 0.04,
    "total loss": 0.015,
    "clock jump": 0.03,
    "clean stop": 0.03,
    "foreign record": 0.03,
}
STEP_COUNT = 30
_PER_CALL_FAULTS = {"crash", "pause", "failed call", "lost reply"}
_REDIS_LOSS_FAULTS = {"rollback", "failover", "total loss"}
_DIMENSION = 6
_CODEBOOK_SIZES = (6, 16, 6)
_SPLIT_THRESHOLD = 4
_PARTITION_COUNT = 2
_ITEM_COUNT = 45

_DUMP_SCRIPT = (
    "local t = {} for _, k in ipairs(redis.call('KEYS', '*')) do t[#t+1] = {k, redis.call('DUMP', k)} end return t"
)


class _CheckedObjectStore(FakeObjectStore):
    def put(self, name, data):
        if name.startswith("manifests/"):
            # This does harm only if Redis is lost before the next manifest, so few seeds would show it.
            manifest = json.loads(data)["manifest"]
            check_invariant(
                manifest["published"]["seq"] <= manifest["position"]["seq"],
                "a repair from this manifest would skip published events",
            )
        super().put(name, data)


class World:
    def __init__(
        self, seed, redis_port, faults=None, max_log_bytes=40_000, flush_seconds=None, batch_size=None, attributes=False
    ):
        """Without `faults`, the seed chooses them, and an odd seed declares attributes."""
        self._attribute_workload = AttributeWorkload(self) if attributes or (faults is None and seed % 2) else None
        self.rng = random.Random(seed)
        self._vector_rng = np.random.default_rng(seed)
        self.faults = (
            faults if faults is not None else {name for name in FAULT_PROBABILITIES if self.rng.random() < 0.6}
        )
        # Long jobs, such as a compaction, reach their later steps only in runs with few faults.
        self._intensity = self.rng.choice([0.1, 0.3, 1])
        self._redis_may_lose_writes = bool(self.faults & _REDIS_LOSS_FAULTS)
        self.name = "simulated"
        self.reissue = self.rng.random() < 0.25
        index = {
            "name": self.name,
            "dimension": _DIMENSION,
            "codebook_sizes": _CODEBOOK_SIZES,
            "split_threshold": _SPLIT_THRESHOLD,
        }
        self.settings = Settings(
            index=index | {"reissue_on_split": self.reissue, "attributes": SCHEMA if self._attribute_workload else {}},
            # The simulation expires leases itself, so that no run depends on real time.
            writer={
                "lease_seconds": 3600,
                "batch_size": batch_size or self.rng.choice([2, 5, 30]),
                "max_log_bytes": max_log_bytes,
            },
            storage={"flush_seconds": flush_seconds or self.rng.choice([2, 20, 200])},
            compaction={"retire_after_seconds": 30},
        )
        # Two databases simulate a primary and the replica that replaces it.
        self.connections = [RedisConnection(f"redis://127.0.0.1:{redis_port}/{database}") for database in (0, 1)]
        for connection in self.connections:
            # There is one thread, and the pool would take a third of the time.
            connection.client.connection = connection.client.connection_pool.get_connection()
        self.stores = [RedisStore(connection, self.name) for connection in self.connections]
        self.database = 0
        self.redis.flushall()
        self.broker = FakeBroker()
        self.storage = _CheckedObjectStore()
        self.broker.create_topic(self.settings.get_topic("embeddings"), _PARTITION_COUNT, {})
        self.delayed_sends = []
        self.trace = []
        self.counts = Counter()
        self._time = 1_000_000.0
        self._pause_depth = 0
        self._redis_backups = []
        self.daemons = []
        self.foreign_records = set()
        self._latest_vectors = {}
        self._invalid_sources = set()
        self._pins = set()
        self._exports = []
        # Item id -> the timestamp of its last upsert or delete.
        self._event_timestamps = {}
        # An update is skipped if it is read before its item's add, so any of these vectors may be the stored one.
        self._alternative_vectors = defaultdict(list)
        self._dumps = []
        # In some runs most vectors lie near that of one item, so that many items name it as a neighbor.
        self._hub_vector = self._vector_rng.standard_normal(_DIMENSION) if seed % 3 == 0 else None
        self._last_timestamp = 0
        # Dumps are synced in any order only where there are no updates, since the result could be ambiguous.
        self._sends_updates = self.rng.random() < 0.5
        # Those of Java, of librdkafka, and of a producer that ignores the key.
        self._partitioners = [murmur2, zlib.crc32, lambda _: self.rng.randrange(_PARTITION_COUNT)]
        self._sync_partitioner = self.rng.choice(self._partitioners[:2])

    @property
    def redis(self):
        return self.connections[self.database].client

    def get_time(self):
        self._time += 0.001
        return self._time

    def add_trace(self, text):
        self.trace.append(text)

    def should_inject(self, fault):
        scale = self._intensity if fault in _PER_CALL_FAULTS else 1
        if fault not in self.faults or self.rng.random() >= scale * FAULT_PROBABILITIES[fault]:
            return False
        self.counts[fault] += 1
        self.add_trace(fault)
        return True

    def deliver_messages(self, topic, partition, messages):
        messages = list(map(Message._make, messages))
        if topic.endswith(".sids") and not self._redis_may_lose_writes:
            seq = json.loads(messages[-1].value).get("seq", 0)
            check_invariant(
                seq <= int(self.redis.get(self.stores[0].keys.seq) or 0), "an event is in Kafka before Redis"
            )
        return self.broker.append(topic, partition, messages)

    def run(self, step_count):
        try:
            if self.rng.random() < 0.3:
                self.load()
            self.start_daemons()
            for _ in range(step_count):
                self._run_step()
            self.run_until_recovered()
            self.check_invariants()
        finally:
            self.close()

    def close(self):
        for daemon in self.daemons:
            daemon.kill()
        for connection in self.connections:
            connection.close()

    def start_daemons(self):
        self.daemons = [DaemonProcess(self), DaemonProcess(self)]
        return self.daemons

    def restart_daemons(self):
        for daemon in self.daemons:
            daemon.kill()
        self.expire_lease()
        self.start_daemons()

    def advance_clock(self, seconds):
        self._time += seconds

    def append_foreign_record(self, topic, message):
        # An index is not created on a topic that has records already.
        if self.broker.topics[topic][0]:
            self.foreign_records.add((topic, self.broker.append(topic, 0, [message])))

    def pause_process(self, process):
        """Pause `process` during a call for longer than its lease, while the rest of the world continues."""
        if self._pause_depth or process.is_paused:
            return
        self._pause_depth = 1
        process.is_paused = True
        self.expire_lease()
        for _ in range(self.rng.randrange(8)):
            self._run_step()
        self._pause_depth = 0
        process.is_paused = False

    def step_daemons(self):
        self._time += 0.5
        self._supervise_daemons()
        for daemon in self.daemons:
            threads = self.rng.sample(daemon.THREADS, 5) if daemon.is_leader else ["main"] * self.rng.randrange(2)
            for thread in threads:
                daemon.step_thread(thread)

    def _run_step(self):
        rng = self.rng
        if rng.random() < 0.6:
            self.produce_records(rng.randrange(1, 7))
        if self._hub_vector is not None and rng.random() < 0.2:
            self._toggle_hub()
        if rng.random() < 0.1:
            self._take_dump()
        if self._dumps and not self._pause_depth and rng.random() < 0.15:
            with self._run_command() as backends:
                self._sync_dump(backends)
        if self.delayed_sends and rng.random() < 0.3:
            self.broker.append(*self.delayed_sends.pop(rng.randrange(len(self.delayed_sends))))
        if self.should_inject("lease expiry"):
            self.expire_lease()
        if self.should_inject("clock jump"):
            # Requests expire, and the compactor garbage-collects files.
            self.advance_clock(7 * 3600)
        if self.daemons and self.should_inject("clean stop"):
            rng.choice(self.daemons).stop.set()
        if (
            (topic := self.settings.get_topic("sids")) in self.broker.topics
            and self.daemons
            and self.should_inject("foreign record")
        ):
            self.append_foreign_record(topic, Message(None, b"hello"))
        self._inject_redis_faults()
        self.step_daemons()
        if rng.random() < 0.1:
            with self._run_command() as backends:
                rng.choice(
                    [self._run_compaction, self._run_compaction, self._send_lifecycle_request, self._export_sids]
                )(backends)

    def _supervise_daemons(self):
        for slot, daemon in enumerate(self.daemons):
            if daemon.is_dead and not daemon.running_threads:
                # Replaced first, since the world may advance while the dead one is unwound.
                self.daemons[slot] = DaemonProcess(self)
                daemon.kill()
            elif self.rng.random() < 0.2:
                daemon.database = self.database
        # A lease without a running holder expires.
        has_leader = any(daemon.is_leader and daemon.database == self.database for daemon in self.daemons)
        if not has_leader and self.rng.random() < 0.5:
            self.expire_lease()

    def expire_lease(self):
        self.redis.delete(self.stores[0].keys.lease)

    def _inject_redis_faults(self):
        if self._redis_may_lose_writes and self.rng.random() < 0.15:
            self._redis_backups.append(self.dump_redis())
        if self._redis_backups and self.should_inject("rollback"):
            self.restore_redis(self.rng.choice(self._redis_backups))
        if self._redis_backups and self.should_inject("failover"):
            # For a while, the daemons keep writing to the old primary.
            self.database = 1 - self.database
            self.restore_redis(self._redis_backups[-1])
        if self.should_inject("total loss"):
            self.restore_redis([])
        if self.rng.random() < 0.3:
            self._restore_if_lost()

    def _restore_if_lost(self):
        if self.stores[self.database].read_with_header()[0] is None and self.storage.files:
            with self._run_command() as backends:
                commands.restore_index(backends)

    def dump_redis(self):
        return self.redis.eval(_DUMP_SCRIPT, 0)

    def restore_redis(self, backup):
        pipeline = self.redis.pipeline(transaction=False).flushdb()
        for key, dump in backup:
            pipeline.restore(key, 0, dump)
        pipeline.execute()

    @contextmanager
    def _run_command(self):
        try:
            yield Process(self).backends
        except (SidstreamError, Crash) as error:
            self.add_trace(f"a command failed: {error}")

    def load(self):
        item_ids = [f"item{item_index}" for item_index in range(20)]
        vectors = self._vector_rng.standard_normal((len(item_ids), _DIMENSION)).astype(np.float32)
        self._latest_vectors = dict(zip(item_ids, vectors, strict=True))
        for _ in range(200):
            with self._run_command() as backends:
                loading.load_index(backends, item_ids, vectors)
            self.expire_lease()
            self._restore_if_lost()
            header = self.stores[self.database].read_with_header()[0]
            if header and header.commit_state.live_items and not header.lifecycle.versions[1].remap_due:
                return
        check_invariant(False, "the load never finished")

    def produce_records(self, count):
        for _ in range(count):
            if self._attribute_workload:
                self._attribute_workload.produce_record()
            item_id = f"item{self.rng.randrange(_ITEM_COUNT)}"
            partitioner = self.rng.choice(self._partitioners)
            kind = self.rng.random()
            if kind > 0.92:
                record = self.send_record(partitioner, item_id, np.zeros(1, np.float32))
                self._invalid_sources.add((record.partition, record.offset))
            elif kind > 0.8 and self._sends_updates:
                vector = self.create_vector()
                self.send_record(partitioner, item_id, vector, (OP_HEADER, b"update"))
                self._alternative_vectors[item_id].append(vector)
            else:
                self.send_event(partitioner, item_id, None if kind < 0.25 else self.create_vector())

    def send_event(self, partitioner, item_id, vector, *headers):
        self._latest_vectors[item_id] = vector
        self._event_timestamps[item_id] = self.send_record(partitioner, item_id, vector, *headers).timestamp
        self._alternative_vectors.pop(item_id, None)

    def _toggle_hub(self):
        """Add the hub item if it is absent. Otherwise delete it, and sometimes add it again at once."""
        partitioner = self.rng.choice(self._partitioners)
        if was_live := self._latest_vectors.get("hub") is not None:
            self.send_event(partitioner, "hub", None)
            self.counts["hub deletes"] += 1
        if not was_live or self.rng.random() < 0.5:
            self.send_event(partitioner, "hub", self._hub_vector.astype(np.float32))

    def create_vector(self):
        vector = self._vector_rng.standard_normal(_DIMENSION)
        return (vector if self._hub_vector is None else self._hub_vector + 0.3 * vector).astype(np.float32)

    def send_record(self, partitioner, item_id, vector, *headers):
        """Append a record to the input topic, and return it."""
        topic = self.settings.get_topic("embeddings")
        partition = partitioner(item_id.encode()) % _PARTITION_COUNT
        value = vector.tobytes() if isinstance(vector, np.ndarray) else vector
        self.broker.append(
            topic, partition, [Message(item_id.encode(), value, [("content-type", BINARY_CONTENT_TYPE), *headers])]
        )
        record = self.broker.topics[topic][partition][-1]
        self._last_timestamp = record.timestamp
        return record

    def _take_dump(self):
        """The source of truth differs from the events in a few items."""
        dump = dict(self._latest_vectors)
        for item_index in self.rng.sample(range(_ITEM_COUNT), 10):
            dump[f"item{item_index}"] = self.rng.choice([None, self.create_vector()])
        self._dumps.append((self._last_timestamp + 1, {k: v for k, v in dump.items() if v is not None}))

    def _sync_dump(self, backends):
        """Other producers send, and the writer runs, between the comparison and the sending."""
        as_of, dump = self._dumps.pop(0 if self._sends_updates else self.rng.randrange(len(self._dumps)))
        embeddings = Embeddings(list(dump), np.array(list(dump.values())).reshape(-1, _DIMENSION), True)
        snapshot = backends.read_index()[0]
        plan = plan_sync(
            backends, snapshot, snapshot.iter_vector_chunks(), embeddings, as_of, max_deletes=_ITEM_COUNT + 1
        )
        self.produce_records(self.rng.randrange(15))
        if self.rng.random() < 0.5:
            self.step_daemons()
        for item_id in plan.upserted_ids + plan.deleted_ids:
            self.send_record(self._sync_partitioner, item_id, dump.get(item_id), (AS_OF_HEADER, b"%d" % as_of))
        for item_id in self._latest_vectors | dump:
            if self._event_timestamps.get(item_id, 0) < as_of:
                if self._alternative_vectors[item_id] and self._latest_vectors.get(item_id) is not None:
                    self._alternative_vectors[item_id].append(self._latest_vectors[item_id])
                self._latest_vectors[item_id] = dump.get(item_id)
        self.counts["sync records"] += len(plan.upserted_ids) + len(plan.deleted_ids)

    def _run_compaction(self, backends):
        Compactor(backends, CompactorMetrics(self.name)).compact(force=True)

    def _send_lifecycle_request(self, backends):
        version_id = self.rng.choice(backends.store.get_header().lifecycle.live or [1])
        name = f"pin{len(self.trace)}"
        request = self.rng.choice(
            [requests.Promote(version_id), requests.Retire(version_id), requests.Pin(version_id, name)]
        )
        commands.submit_request(backends, request)
        if isinstance(request, requests.Pin):
            self._pins.add((version_id, name))

    def _export_sids(self, backends):
        snapshot = commands.take_published_snapshot(backends)
        for version_id in snapshot.lifecycle.live:
            live = snapshot.read_live_assignments(version_id)
            self._exports.append((version_id, snapshot.items.get_item_ids(live.rows), live.sids.tolist()))

    def run_until_recovered(self):
        self.faults = set()
        for message in self.delayed_sends:
            self.broker.append(*message)
        self.expire_lease()
        for daemon in self.daemons:
            daemon.database = self.database
        store = self.stores[self.database]
        end_offsets = self.broker.describe_topic(self.settings.get_topic("embeddings")).end_offsets
        for _ in range(400):
            self.step_daemons()
            self._restore_if_lost()
            header = store.read_with_header()[0]
            if (
                header
                and header.commit_state.input.offsets == end_offsets
                and not header.commit_state.input.replay_until
            ):
                with self._run_command() as backends:
                    publish_due_remaps(backends)
                    commands.submit_request(backends, requests.Flush())
                    header = store.get_header()
                    is_remap_due = any(record.remap_due for record in header.lifecycle.versions.values())
                    if (
                        header.commit_state.input.offsets == end_offsets
                        and not is_remap_due
                        and not store.list_pending_requests()
                    ):
                        return self._finish_rewrites(store)
        check_invariant(False, f"the system did not recover: {self.trace[-3:]}")

    def _finish_rewrites(self, store):
        """After a delete, the neighbor entries that name the item are rewritten over several commits."""
        entry_id = None
        while entry_id != (entry_id := store.get_header().commit_state.entry_id):
            # Enough rounds for a daemon to take over from the command that flushed.
            for _ in range(20):
                self.step_daemons()

    def read_hash(self, name):
        return {k.decode(): v.decode() for k, v in self.redis.hgetall(f"sid:{{{self.name}}}:{name}").items()}

    def verify_index(self):
        problems = verify_index(Process(self).backends).problems
        check_invariant(not problems, f"verify: {problems}")

    def check_invariants(self):
        sids, remaps, dead_letters = (
            [record for record in self.broker.topics[topic][0] if (topic, record.offset) not in self.foreign_records]
            for topic in map(self.settings.get_topic, ("sids", "remaps", "dead-letters"))
        )
        view = SubscriberView(sids, remaps, _CODEBOOK_SIZES, self.reissue)
        view.check_redis(self.read_hash, _SPLIT_THRESHOLD)
        check_neighbors(view, self.read_hash("neighbours"))

        expected = {item_id: vector for item_id, vector in self._latest_vectors.items() if vector is not None}
        check_invariant(
            view.live_items == expected.keys(), f"lost or resurrected items: {view.live_items ^ expected.keys()}"
        )
        if self._attribute_workload:
            actual = {item_id: values for item_id, values in view.attributes.items() if values}
            modeled = {item_id: values for item_id, values in self._attribute_workload.expected.items() if values}
            check_invariant(actual == modeled, f"the attributes are {actual}, but should be {modeled}")
            self.counts["attribute events"] += sum(event["type"] == "attributes" for event in view.events)
        dead_letter_sources = {
            (int(dict(letter.headers)["partition"]), int(dict(letter.headers)["offset"])) for letter in dead_letters
        }
        check_invariant(
            dead_letter_sources == self._invalid_sources,
            f"the dead letters are not the bad events: {dead_letter_sources ^ self._invalid_sources}",
        )
        for version_id, item_ids, table in self._exports:
            owners = view.owners[version_id]
            reassigned = [
                (item_id, sid)
                for item_id, sid in zip(item_ids, table, strict=True)
                if owners.get(tuple(sid), item_id) != item_id
            ]
            check_invariant(not reassigned, f"exported SIDs went to other items: {reassigned}")

        backends = Process(self).backends
        snapshot = backends.read_index()[0]
        pins = {
            (version_id, name) for version_id, record in snapshot.lifecycle.versions.items() for name in record.pins
        }
        check_invariant(self._pins <= pins, f"acknowledged pins are lost: {self._pins - pins}")
        if expected:
            stored = snapshot.read_vectors(snapshot.items.find_rows(list(expected)))
            sent = np.array(list(expected.values()))
            for item_id, stored_vector, sent_vector in zip(expected, stored, sent, strict=True):
                allowed = np.array([sent_vector, *self._alternative_vectors[item_id]])
                errors = np.abs(allowed / np.linalg.norm(allowed, axis=1, keepdims=True) - stored_vector)
                check_invariant(errors.max(axis=1).min() < 2e-3, f"the vector of {item_id} is stale")
        self.verify_index()
        self.counts.update(events=len(view.events), versions=len(view.states))
        self.events = view.events
