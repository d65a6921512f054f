"""Two daemons and a compactor under a steady workload, restarted whenever they exit, as by a supervisor."""

import errno
import os
import random
import re
import signal
import time
from contextlib import contextmanager

import numpy as np
from confluent_kafka.admin import AdminClient

from sidstream.errors import Unavailable
from sidstream.runtime.backends import open_backends
from tests.deployment import Deployment
from tests.faults.checker import SafetyChecker
from tests.faults.liveness import LIVENESS_TIMEOUT_SECONDS, check_liveness
from tests.faults.redis_group import RedisGroup
from tests.faults.workload import DIMENSION, SHORT_TIMEOUT_CONFIG, Workload
from tests.subscriber import InvariantViolation, check_invariant

PARTITIONS = 2
# Short, since many faults wait for it to expire. A writer that is starved of processor time needs a longer one.
LEASE_SECONDS = 3
_CODEBOOK_SIZES = (16, 64, 64, 16)
_SPLIT_THRESHOLD = 8
_ITEM_COUNT = 1500
_TIMEOUT_SECONDS = 90
# A daemon's first start compiles its kernels.
_STARTUP_TIMEOUT_SECONDS = 300
# A service that cannot start during a fault would otherwise keep a core busy with its imports.
_RESTART_DELAY_SECONDS = 2
# Output goes through a pipe, so that RLIMIT_FSIZE does not apply to the log.
_LAUNCHER = ["bash", "-c", 'exec "$@" > >(cat) 2>&1', "-"]
if os.geteuid() == 0:
    # Root could otherwise write to a read-only directory.
    _LAUNCHER += ["setpriv", "--bounding-set=-dac_override"]


class FaultHarness(Deployment):
    def __init__(self, infrastructure, directory, seed=0, per_second=300, program=("-m", "sidstream"), reissue=False):
        self.kafka = infrastructure.kafka
        self.s3 = infrastructure.s3
        self.redis_group = RedisGroup(directory / "redis", infrastructure.one_address)
        servers = {
            "KAFKA__BOOTSTRAP_SERVERS": self.kafka.cluster.address,
            "REDIS__URL": self.redis_group.primary.url,
        }
        super().__init__({f"SIDSTREAM_{name}": value for name, value in servers.items()}, directory)
        self.push(self.redis_group)
        self.rng = random.Random(seed)
        self._program = program
        self._reissue = reissue
        if self.s3:
            self.update_settings(storage__url=self.s3.create_bucket_url())
        self.update_settings(
            **self.redis_group.settings,
            index__dimension=DIMENSION,
            index__codebook_sizes=",".join(map(str, _CODEBOOK_SIZES)),
            index__split_threshold=_SPLIT_THRESHOLD,
            index__reissue_on_split=reissue,
            kafka__input_partitions=PARTITIONS,
            # moto gets slower with every file that it holds.
            storage__flush_seconds=2 if self.s3 else self.rng.choice([0.5, 2]),
            writer__lease_seconds=LEASE_SECONDS,
            compaction__interval_seconds=4,
            compaction__min_silhouette_gain=-1,
            compaction__max_replaced_share=1,
            compaction__check_seconds=0.3,
            compaction__max_silhouette_drop=1,
            compaction__retire_after_seconds=0,
        )
        self.partitions = PARTITIONS
        self.redis_backups = []
        self.services = []
        self._exited_logs = ""
        self._restart_at = {}
        # Seconds spent in `wait_until`, excluding time in which this process was not scheduled.
        self.clock = 0
        self.workload = Workload(self.bootstrap_servers, self.get_topic("embeddings"), PARTITIONS, seed, per_second)
        self.kafka_admin = AdminClient({"bootstrap.servers": self.bootstrap_servers, **SHORT_TIMEOUT_CONFIG})

    def set_up(self):
        self.load(*self.workload.create_catalog(_ITEM_COUNT))
        # One version stays live through every fault.
        self.run("pin", 1)
        self.checker = SafetyChecker(self, _CODEBOOK_SIZES, _SPLIT_THRESHOLD, self._reissue)
        self.services = [self._start_service(service_index) for service_index in range(3)]
        self._pinned_version = self.open_client().version(1)
        self.callback(self.workload.stop)

    def run_fault(self, fault, timeout_seconds=LIVENESS_TIMEOUT_SECONDS):
        """Inject `fault` under load. Check liveness during it and safety after it.

        Returns:
            The seconds until the liveness checks passed.
        """
        self.wait_until(
            lambda: sorted(self._get_roles()) == ["standby", "writer"],
            "a writer and a standby",
            _STARTUP_TIMEOUT_SECONDS,
        )
        self.workload.start()
        self.wait_for_new_sids()
        self.wait_seconds(self.rng.random() / 2)
        with fault.inject(self):
            seconds = check_liveness(self, fault, timeout_seconds)
        self.wait_for_new_sids()
        checker = self.checker
        checker.check_invariants(self.drain_input(), self.workload)
        self.wait_until(
            lambda: self.workload.invalid_keys <= checker.dead_letters, "every bad event to be a dead letter"
        )
        self._check_vectors()
        self.workload.clear_acknowledgments()
        return seconds

    def drain_input(self):
        """Stop the stream, and wait until all of it is read and published. Returns the public keys."""
        self.workload.stop()
        markers = self.workload.send_markers()
        checker = self.checker
        self.wait_until(lambda: markers <= checker.published_item_ids, "the input to be read")
        return self.wait_until(
            lambda: checker.read_consistent_keys(self.redis_group.primary.client), "Redis and the topics to agree"
        )

    def tear_down(self):
        self.compactor.kill()
        self.assert_verified()
        check_invariant("Traceback" not in self.read_logs(), "a service has crashed")
        # A broker that restarts would read them all again.
        self.kafka_admin.delete_topics(self.settings.topics)

    def _check_vectors(self):
        """A new embedding has no event, so only the stored vector shows that it took effect."""
        sent = {item: vector for item, vector in self.workload.latest_vectors.items() if vector is not None}
        with self.connect_backends() as backends:
            snapshot = backends.read_index()[0]
            stored = snapshot.read_vectors(snapshot.items.find_rows(list(sent)))
        vectors = np.array(list(sent.values()))
        errors = np.abs(stored - vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).max(axis=1)
        stale = [item for item, error in zip(sent, errors, strict=True) if not error < 2e-3]
        check_invariant(not stale, f"{len(stale)} items do not have the last vector sent, such as {stale[:4]}")

    def connect_backends(self):
        return open_backends(self.settings)

    @property
    def daemons(self):
        return self.services[:2]

    @property
    def compactor(self):
        return self.services[2]

    def wait_for_leader(self):
        def find_leader():
            return next((d for d in self._filter_started(self.daemons) if d.get_metric("sidstream_leader")), None)

        return self.wait_until(find_leader, "a writer")

    def read_logs(self):
        return self._exited_logs + "".join(service.log for service in self.services)

    def tail_logs(self):
        return "\n".join(line for service in self.services for line in service.log.splitlines()[-6:])

    def wait_until(self, condition, description, timeout_seconds=_TIMEOUT_SECONDS):
        start_time = self.clock
        poll_time = time.monotonic()
        while True:
            self.checker.read()
            self._restart_exited_services()
            if result := condition():
                return result
            if self.clock - start_time > timeout_seconds:
                raise TimeoutError(f"timed out waiting for {description}\n{self.tail_logs()}")
            time.sleep(0.05)
            previous_poll_time = poll_time
            poll_time = time.monotonic()
            self.clock += min(poll_time - previous_poll_time, 1)

    def wait_seconds(self, seconds):
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= end, "time to pass")

    def prolong_outage(self):
        """Extend the outage by up to a second, and kill a daemon with probability 0.3."""
        if self.rng.random() < 0.3:
            self.rng.choice(self.daemons).kill()
        self.wait_seconds(self.rng.random())

    def wait_for_new_sids(self):
        """Wait until an item that is sent from now on has been given an SID."""
        sent_count = self.workload.sent_count
        self.wait_until(lambda: self.has_published_since(sent_count), "new SIDs")

    def has_published_since(self, sent):
        items = (event.get("item_id", "") for event in self.checker.view.events[-50:])
        return any(item.startswith("item") and int(item.removeprefix("item")) > sent for item in items)

    def is_stalled(self, cause):
        """Return whether a daemon's /readyz error matches the pattern `cause`, and its stall metric is set."""

        def reports_stall(daemon):
            status, text = daemon.http_get("/readyz")
            return status == 503 and re.search(cause, text) and daemon.get_metric("sidstream_stalled")

        return any(map(reports_stall, self._filter_started(self.daemons)))

    def is_serving_lookups(self):
        item_ids = self.workload.static_item_ids
        try:
            sids = self._pinned_version.get_many(item_ids)
        except Unavailable:
            return False
        check_invariant(sids == [tuple(self.checker.view.sids[1][item]) for item in item_ids], f"lookups gave {sids}")
        return True

    def has_request(self):
        return self.redis_group.primary.client.exists(self.get_key("requests"), self.get_key("replies"))

    def wait_for_rebuild(self):
        rebuild_count = self.read_logs().count("compaction started")
        self.wait_until(lambda: self.read_logs().count("compaction started") > rebuild_count, "a rebuild")

    def allow_reused_offsets(self):
        """From now on, two events may name the same offset of the input topic."""
        self.checker.view.input_reset_seqs.add(int(self.redis_group.primary.client.get(self.get_key("seq"))))

    def pause_workload(self):
        self.workload.stop()
        self.workload.flush()

    def resume_workload(self, is_lost=lambda partition, offset: False):
        topic = self.get_topic("embeddings")
        self.wait_until(
            lambda: len(self.kafka_admin.list_topics(topic, 30).topics[topic].partitions) == self.partitions,
            "the input's partitions",
        )
        self.workload.create_producer(self.partitions)
        self.workload.resend_lost(is_lost)
        self.workload.start()

    @contextmanager
    def suspend_services(self, *services):
        for service in services:
            service.process.send_signal(signal.SIGSTOP)
        yield
        for service in services:
            service.process.send_signal(signal.SIGCONT)

    @contextmanager
    def suspend_compactor(self):
        """Suspend the compactor, but never while a remap is pending: the checker needs it to follow the version."""
        while True:
            with self.suspend_services(self.compactor), self.connect_backends() as backends:
                store = backends.store
                if not store.list_pending_requests() and not any(
                    record.remap_due for record in store.get_header().lifecycle.versions.values()
                ):
                    yield
                    break
            time.sleep(0.3)

    def restart_service(self, service):
        service_index = self.services.index(service)
        service.kill()
        self._exited_logs += service.log
        self.services[service_index] = self._start_service(service_index)
        return self.services[service_index]

    @contextmanager
    def expect_new_epoch(self):
        self.checker.read()
        epoch = self.checker.view.epoch
        yield
        self.wait_until(lambda: self.checker.view.epoch > epoch, "a new epoch")

    @contextmanager
    def expect_repair(self):
        repair_count = self.read_logs().count("repairing it")
        yield
        self.wait_until(lambda: self.read_logs().count("repairing it") > repair_count, "a repair")

    def _get_roles(self):
        return [daemon.http_get("/readyz")[1].strip() for daemon in self._filter_started(self.daemons)]

    def _filter_started(self, services):
        # During startup a service exits on the first error, possibly in the middle of an HTTP request.
        return [s for s in services if s.process.poll() is None and "metrics=" in s.log]

    def _start_service(self, service_index):
        return self.start(
            "compact" if service_index == 2 else "run",
            program=self._program,
            launcher=_LAUNCHER,
            kafka__bootstrap_servers=self.kafka.address,
            kafka__timeout_seconds=3,
        )

    def _restart_exited_services(self):
        for service in self.services:
            if (code := service.process.poll()) is None:
                continue
            log = service.log
            # RLIMIT_FSIZE, which simulates a full disk, also hits Numba's cache, when that is still being filled.
            must_keep_running = "metrics=" in log and f"[Errno {errno.EFBIG}]" not in log
            if "Traceback" in log or (code > 0 and must_keep_running):
                raise InvariantViolation(f"a service exited unexpectedly:\n{log[-3000:]}")
            if code < 0 or self.clock >= self._restart_at.setdefault(service, self.clock + _RESTART_DELAY_SECONDS):
                self.restart_service(service)
