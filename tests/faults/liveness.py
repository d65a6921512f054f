"""Liveness checks: the progress required during a fault."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from tests.subscriber import InvariantViolation

LIVENESS_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Fault:
    name: str
    # A context manager that takes the harness. The fault is active inside it.
    inject: Callable
    # Items from before the fault can be looked up.
    lookups: bool
    # An item that is sent during the fault gets its event on the SID topic.
    publishing: bool
    # A pattern for the cause that /readyz must name.
    stall: str | None
    # The infrastructure feature that the fault needs; see `get_features`.
    requires: str | None


def define_fault(*, lookups=True, publishing=False, stall=None, requires=None):
    """Return a decorator that makes a `Fault` from a generator that injects, yields, and recovers."""
    assert publishing or stall, "a fault that stops publishing must specify `stall`"
    return lambda generator: Fault(generator.__name__, contextmanager(generator), lookups, publishing, stall, requires)


def check_liveness(harness, fault, timeout_seconds):
    """Wait for the progress that `fault` specifies, and return the elapsed seconds."""
    sent_count = harness.workload.sent_count
    start_time = harness.clock
    checks = [
        (fault.lookups, "lookups failed", harness.is_serving_lookups),
        (fault.publishing, "nothing new was published", lambda: harness.has_published_since(sent_count)),
        (fault.stall, f"no stall named {fault.stall!r}", lambda: harness.is_stalled(fault.stall)),
    ]
    unmet = {violation: is_met for is_required, violation, is_met in checks if is_required}

    def is_finished():
        for violation in [violation for violation, is_met in unmet.items() if is_met()]:
            del unmet[violation]
        return not unmet or harness.clock - start_time > timeout_seconds

    harness.wait_until(is_finished, "progress")
    if unmet:
        raise InvariantViolation(
            f"for {timeout_seconds} s of {fault.name}, {' and '.join(unmet)}\n{harness.tail_logs()}"
        )
    return harness.clock - start_time
