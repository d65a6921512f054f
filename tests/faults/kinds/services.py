"""Faults of sidstream's own processes."""

import re

from tests.faults.liveness import define_fault

_COMPACTION_ENDS = re.compile("compaction (published|unchanged)")


@define_fault(publishing=True)
def writer_killed(harness):
    writer = harness.wait_for_leader()
    with harness.expect_new_epoch():
        writer.kill()
        yield


@define_fault(publishing=True)
def writer_killed_in_a_rebuild(harness):
    harness.wait_for_rebuild()
    harness.wait_seconds(harness.rng.random() / 2)
    with writer_killed.inject(harness):
        yield


@define_fault(publishing=True)
def compactor_killed(harness):
    harness.wait_for_rebuild()
    harness.wait_seconds(harness.rng.random() / 2)
    harness.compactor.kill()
    yield


@define_fault(publishing=True)
def compactor_competes_with_standby(harness):
    """The lease expires while the compactor waits for a reply. It may get the lease first, but reads no input."""
    writer = harness.wait_for_leader()
    compactor = harness.compactor
    harness.wait_for_rebuild()
    writer.kill()
    # A rebuild ends in several requests, so the compactor is still at work.
    harness.wait_until(harness.has_request, "a request")
    completed_count = len(_COMPACTION_ENDS.findall(compactor.log))
    yield
    harness.wait_until(lambda: len(_COMPACTION_ENDS.findall(compactor.log)) > completed_count, "the compaction to end")


@define_fault(publishing=True)
def writer_paused(harness):
    writer = harness.wait_for_leader()
    with harness.suspend_services(writer), harness.expect_new_epoch():
        yield
    harness.wait_until(lambda: not writer.get_metric("sidstream_leader"), "the zombie to step down")


@define_fault(publishing=True)
def send_delayed(harness):
    writer = harness.wait_for_leader()
    view = harness.checker.view
    is_delayed, release = harness.kafka.delay_next_assignments()
    harness.wait_until(is_delayed.is_set, "a send")
    with harness.expect_new_epoch():
        writer.kill()
        yield
    skipped = view.skipped_count
    release.set()
    harness.wait_until(lambda: view.skipped_count > skipped, "the old writer's events")
