"""Replay a failure with `python -m tests.simulation SEED`."""

from itertools import count

import pytest

from sidstream.admin.submit import restore_index
from sidstream.compactor.worker import Compactor
from sidstream.observability.metrics import CompactorMetrics
from tests import sabotage
from tests.simulation.process import Process
from tests.simulation.world import STEP_COUNT, World
from tests.subscriber import InvariantViolation


@pytest.mark.parametrize("seed", range(60))
def test_published_sids_survive_faults(port, seed):
    world = World(seed, port)
    world.run(STEP_COUNT)
    assert world.events


@pytest.mark.parametrize("call_index", range(40))
def test_a_creator_is_paused_at_any_call_while_another_creates_the_index(make_world, call_index):
    world = make_world(call_index)
    calls = count()

    def should_inject(fault):
        is_injected = fault == "pause" and next(calls) == call_index
        world.counts[fault] += is_injected
        return is_injected

    world.should_inject = should_inject
    world.start_daemons()
    world.produce_records(10)
    while not world.counts["pause"]:
        world.step_daemons()
    world.run_until_recovered()
    world.check_invariants()


@pytest.mark.parametrize("method_name", ["get_request_status", "delete_request"])
def test_redis_rolls_back_each_completed_request_of_a_compaction(make_world, method_name):
    """Before the worker has seen the reply, so that it asks again, or just after."""
    world = make_world(1)
    world.load()
    world.start_daemons()
    world.produce_records(30)
    world.run_until_recovered()
    backends = Process(world).backends
    backups = {}
    store = backends.store
    send_request = store.send_request
    get_request_status = store.get_request_status
    original_method = getattr(store, method_name)

    def back_up_and_send(request_id, envelope):
        backups.setdefault(request_id, world.dump_redis())
        send_request(request_id, envelope)

    def roll_back_first(request_id):
        header, _, reply = get_request_status(request_id)
        if reply and reply.entry_id <= header.progress.published and backups[request_id]:
            world.restore_redis(backups[request_id])
            backups[request_id] = None
        return original_method(request_id)

    store.send_request = back_up_and_send
    setattr(store, method_name, roll_back_first)
    outcome = Compactor(backends, CompactorMetrics(world.name)).compact(force=True)
    assert (outcome.kind, set(backups.values())) == ("published", {None})
    world.run_until_recovered()
    world.check_invariants()


def test_redis_is_lost_just_after_a_new_leader_has_found_a_version_published(make_world):
    world = make_world(1)
    first, second = world.start_daemons()
    first.step_thread("main")
    world.produce_records(10)
    # The manifest lists version 1 as unpublished, though its events and some SIDs after them get published.
    for thread in ("storage", "publish", "main", "main", "main", "publish"):
        first.step_thread(thread)
    published = world.redis.hgetall("sid:{simulated}:v1:items")
    world.expire_lease()
    for thread in ("main", "publish", "storage"):
        second.step_thread(thread)
    world.restore_redis([])
    restore_index(Process(world).backends)
    assert published
    assert world.redis.hgetall("sid:{simulated}:v1:items") == published


def test_a_seed_replays_exactly(port):
    def run_seed():
        world = World(7, port)
        world.run(STEP_COUNT)
        # A build's id is random, and is only compared for equality.
        return [event | {"build": None} for event in world.events], world.counts

    assert run_seed() == run_seed()


@pytest.mark.parametrize(
    ("disable_safeguard", "faults"),
    [
        (sabotage.no_lease_check, {"pause", "lease expiry"}),
        (sabotage.no_outbox, {"crash", "lease expiry"}),
        (sabotage.no_repair, {"rollback"}),
    ],
)
def test_the_checker_detects_a_missing_safeguard(port, disable_safeguard, faults):
    def run_seeds():
        for seed in range(60):
            World(seed, port, faults).run(STEP_COUNT)

    with disable_safeguard(), pytest.raises(InvariantViolation):
        run_seeds()
