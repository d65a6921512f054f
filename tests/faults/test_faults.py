"""The short fault run. `python -m tests.faults` is the long one."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.faults.harness import FaultHarness
from tests.faults.infrastructure import Infrastructure, get_features
from tests.faults.kinds import FAULTS
from tests.faults.liveness import check_liveness, define_fault
from tests.subscriber import InvariantViolation


@pytest.fixture(scope="module")
def infrastructure(java, tmp_path_factory):
    with Infrastructure(tmp_path_factory.mktemp("kafka")) as infrastructure:
        yield infrastructure


@define_fault(stall="Kafka")
def long_kafka_outage(harness):
    """Every retry creates new clients, and none may leak."""
    pid = harness.wait_for_leader().process.pid

    def count_resources():
        return min(len(os.listdir(f"/proc/{pid}/task")) + len(os.listdir(f"/proc/{pid}/fd")) for _ in range(50))

    before = count_resources()
    harness.kafka.block_connections()
    yield
    harness.wait_seconds(4)
    harness.wait_until(lambda: count_resources() <= before, "threads and sockets to be freed")
    harness.kafka.allow_connections()


@pytest.fixture(scope="module")
def background_run(java, tmp_path_factory):
    """The kinds that need three brokers, S3 or one Redis address. Faults mostly wait, so these run meanwhile."""
    kinds = [name for name, kind in FAULTS.items() if kind.requires not in get_features()]
    options = ["--brokers", "3", "--s3", "--one-address", "--only", *kinds]
    log = tmp_path_factory.mktemp("other") / "log"
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "tests.faults", "0", *options], stdout=output, stderr=output)
    yield process, log, kinds
    process.terminate()
    process.wait()


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("background_run")
def test_no_fault_violates_an_invariant(infrastructure, tmp_path):
    with FaultHarness(infrastructure, tmp_path) as harness:
        harness.set_up()
        for kind in (*FAULTS.values(), long_kafka_outage):
            if kind.requires in infrastructure.features:
                harness.run_fault(kind)
        harness.tear_down()
    assert len(harness.checker.view.states) > 2
    assert harness.checker.dead_letters


@pytest.mark.timeout(600)
def test_faults_with_three_brokers_s3_and_one_redis_address(background_run):
    process, log, kinds = background_run
    assert process.wait() == 0, log.read_text()
    assert f"; {len(kinds)} kinds;" in log.read_text()


@pytest.mark.parametrize(
    ("mutation", "kind", "violation"),
    # A zombie can overwrite any key, so any violation counts. With the safeguard, the same fault gives none.
    [("no_lease_check", "writer_paused", None), ("no_outbox", "send_delayed", "a gap before")],
)
def test_checker_detects_a_missing_safeguard(infrastructure, tmp_path, mutation, kind, violation):
    def repeat_fault():
        # A zombie's write may happen to change nothing.
        for _ in range(10):
            harness.run_fault(FAULTS[kind])

    with FaultHarness(infrastructure, tmp_path, program=("-m", "tests.sabotage", mutation)) as harness:
        harness.set_up()
        with pytest.raises(InvariantViolation, match=violation):
            repeat_fault()


def test_checker_detects_a_lack_of_progress(infrastructure, tmp_path):
    with FaultHarness(infrastructure, tmp_path, program=("-m", "tests.sabotage", "silent_wait_for_storage")) as harness:
        harness.set_up()
        with pytest.raises(InvariantViolation, match="nothing new was published and no stall named 'storage'"):
            harness.run_fault(FAULTS["storage_missing"], timeout_seconds=4)
        kind = replace(FAULTS["redis_restarted"], lookups=True, stall=None)
        with pytest.raises(InvariantViolation, match="lookups failed"), kind.inject(harness):
            check_liveness(harness, kind, timeout_seconds=0.5)
