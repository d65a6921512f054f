"""The kinds of fault. Each verifies that it took effect, and recovers only by the runbook's steps."""

from tests.faults.kinds import kafka, redis, services, storage
from tests.faults.liveness import Fault

FAULTS = {
    name: fault
    for module in (services, kafka, redis, storage)
    for name, fault in vars(module).items()
    if isinstance(fault, Fault)
}
