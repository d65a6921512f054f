"""Faults of Redis."""

from tests.faults.liveness import define_fault


@define_fault(lookups=False, stall="Redis")
def redis_restarted(harness):
    harness.redis_group.primary.server.kill()
    yield
    harness.prolong_outage()
    harness.redis_group.primary.start()


@define_fault(stall="maxmemory")
def redis_full(harness):
    client = harness.redis_group.primary.client
    client.config_set("maxmemory", client.info("memory")["used_memory"] // 2)
    yield
    harness.prolong_outage()
    client.config_set("maxmemory", 0)


@define_fault(publishing=True)
def redis_rolled_back(harness):
    harness.redis_backups.append(
        harness.redis_group.primary.create_backup(harness.directory / f"redis{len(harness.redis_backups)}")
    )
    harness.wait_for_new_sids()
    with harness.expect_repair():
        harness.redis_group.primary.restore_backup(harness.rng.choice(harness.redis_backups))
        yield


@define_fault(lookups=False, stall="sidstream restore")
def redis_lost(harness):
    harness.redis_group.primary.restore_backup(None)
    yield
    harness.run("restore")


@define_fault(publishing=True)
def failover_loses_writes(harness):
    group = harness.redis_group
    group.stop_replication()
    harness.wait_for_new_sids()
    with harness.expect_repair():
        group.primary.server.kill()
        group.fail_over()
        yield
    group.replica.start()
    group.demote_old_primary()


@define_fault(publishing=True, requires="Sentinel")
def failover_leaves_two_primaries(harness):
    group = harness.redis_group
    group.stop_replication()
    harness.wait_for_new_sids()
    with harness.expect_repair():
        group.fail_over()
        yield
    group.demote_old_primary()


@define_fault(publishing=True, requires="one address")
def failover_behind_one_address(harness):
    """As on a managed Redis: the address moves, and open connections stay with a node that is now read-only."""
    group = harness.redis_group
    group.wait_for_replica()
    group.fail_over()
    group.demote_old_primary()
    yield
