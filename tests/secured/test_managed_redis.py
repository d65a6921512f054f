"""Managed Redis: a single endpoint, eviction, disabled commands and old versions."""

import select
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import redis

from sidstream.demo import processes
from sidstream.demo.processes import reserve_port
from sidstream.errors import Fenced, SidstreamError, Unavailable
from sidstream.storage.connection import RedisConnection, RedisFull
from sidstream.storage.lease import Lease
from sidstream.storage.redis_store import Command, RedisStore
from tests.deploy.programs import require_program
from tests.deployment import make_item_ids, wait_until
from tests.secured.checks import VECTORS, run_failing_command
from tests.secured.test_redis import start_redis_server


class TcpProxy(socketserver.ThreadingTCPServer):
    """Like a DNS name: new connections go to the port `target`, and open ones keep their target."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target = target
        self.url = f"redis://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as target:
            peers = {client: target, target: client}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def test_the_daemon_follows_a_failover_behind_one_address(index):
    (first, old), (second, new) = (start_redis_server(index, "--repl-diskless-sync-delay", 0) for _ in range(2))
    new.replicaof("127.0.0.1", first.port)
    proxy = index.enter_context(TcpProxy(first.port))
    index.update_settings(redis__url=proxy.url)
    daemon = index.start_daemon()
    index.stream_items(make_item_ids(50), VECTORS[:50])
    before = old.hgetall(index.get_key("v1:items"))
    wait_until(lambda: new.info("replication")["master_link_status"] == "up")

    old.execute_command("FAILOVER")
    daemon.wait_for_stall("read-only replica")
    proxy.target = second.port
    index.stream_items(make_item_ids(50, "new"), VECTORS[50:100])
    daemon.wait_until_ready("writer")
    after = new.hgetall(index.get_key("v1:items"))
    assert (len(after), before.items() <= after.items()) == (100, True)
    index.assert_verified()


def test_lease_eviction_is_reported_as_out_of_memory(index):
    process, admin = start_redis_server(index, "--maxmemory-policy", "volatile-lru")
    index.update_settings(redis__url=f"redis://127.0.0.1:{process.port}")
    daemon = index.start_daemon()
    admin.config_set("maxmemory", 1)
    assert "volatile" in daemon.wait_for_stall("out of memory")
    assert admin.info("stats")["evicted_keys"] == 1
    assert "out of memory" in index.run("status")
    assert "lost leadership" not in daemon.log

    admin.config_set("maxmemory", 0)
    index.stream_items(make_item_ids(50), VECTORS[:50])
    daemon.wait_until_ready("writer")
    assert admin.hlen(index.get_key("v1:items")) == 50


def test_commit_that_fills_redis_keeps_raising_redis_full(index):
    def has_free_memory():
        with suppress(Unavailable):
            store.check_memory()
            return True

    process, admin = start_redis_server(index, "--maxmemory-policy", "volatile-lru")
    store = RedisStore(index.enter_context(closing(RedisConnection(f"redis://127.0.0.1:{process.port}"))), index.name)
    lease = Lease(store, 60)
    assert lease.acquire()
    admin.config_set("maxmemory", admin.info("memory")["used_memory"] + 2_000_000)
    large = [Command("SET", index.get_key("large"), ["x" * 4_000_000])]
    with pytest.raises(RedisFull):
        lease.commit(large)
    # This frees the buffer that held the commit, as Redis would by itself a little later.
    assert admin.client_kill_filter(_type="normal") == 1
    wait_until(has_free_memory)
    with pytest.raises(RedisFull):
        lease.renew()
    admin.config_set("maxmemory", 0)
    for step in (lambda: lease.commit(large), lease.renew):
        with pytest.raises(Fenced):
            step()


def test_cluster_is_rediscovered_through_its_configured_address(index):
    def start_single_node_cluster(value):
        process, node = start_redis_server(index, "--cluster-enabled", "yes", "--cluster-port", reserve_port())
        node.config_set("cluster-announce-ip", "127.0.0.1")
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        return process, node, value

    def get_value():
        with suppress(Unavailable):
            return store.execute_command("GET", "which")

    clusters = [start_single_node_cluster("old"), start_single_node_cluster("new")]
    for _, node, text in clusters:
        wait_until(lambda node=node: "cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
        node.set("which", text)
    proxy = index.enter_context(TcpProxy(clusters[0][0].port))
    store = RedisStore(index.enter_context(closing(RedisConnection(proxy.url, cluster=True))), index.name)
    assert get_value() == b"old"
    clusters[0][0].kill()
    proxy.target = clusters[1][0].port
    assert wait_until(get_value, 20) == b"new"


def test_a_client_serves_300_threads_at_once(index):
    process, admin = start_redis_server(index)
    index.update_settings(redis__url=f"redis://127.0.0.1:{process.port}", redis__timeout_seconds=60)
    index.load(make_item_ids(300), VECTORS[:300])
    version = index.open_client().version(1)
    connection_pool = version._store.connection.client.connection_pool
    # While the server is stopped, no thread can release its connection.
    process.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(300) as threads:
        lookups = [threads.submit(version.get, item_id) for item_id in make_item_ids(300)]
        try:
            wait_until(lambda: len(connection_pool._in_use_connections) == 300 or any(f.done() for f in lookups))
        finally:
            process.process.send_signal(signal.SIGCONT)
    assert [lookup.result() for lookup in lookups] == version.get_many(make_item_ids(300))
    assert admin.info("clients")["connected_clients"] > 300


def test_redis_6_is_rejected_as_unsupported(index, monkeypatch):
    monkeypatch.setattr(processes, "find_redis_executable", lambda: require_program("redis-server-6"))
    process, _ = start_redis_server(index)
    index.update_settings(redis__url=f"redis://127.0.0.1:{process.port}")
    file = index.write_embeddings(make_item_ids(5), VECTORS[:5])
    for command in (["run"], ["compact"], ["status"], ["get", "a"], ["restore"], ["load", file]):
        assert "7 or later" in run_failing_command(index, *command)
    with pytest.raises(SidstreamError, match="7 or later"):
        index.open_client().version(1)


def test_status_without_memory_usage(index):
    process, admin = start_redis_server(index, "--rename-command", "MEMORY", "")
    index.update_settings(redis__url=f"redis://127.0.0.1:{process.port}")
    index.load(make_item_ids(5), VECTORS[:5])
    with pytest.raises(redis.ResponseError):
        admin.memory_usage("any")
    assert [version["redis_bytes"] for version in index.run_json("status")["versions"]] == [None]
    for command in ("status", "versions"):
        assert "active" in (output := index.run(command))
        assert "MB" not in output
