"""A real Redis primary and its replica, behind a real Sentinel or behind one address."""

import shutil
from contextlib import ExitStack

import redis

from sidstream.demo.processes import ServerProcess, find_redis_executable, reserve_port, start_redis
from tests.deployment import wait_until
from tests.faults.network import Proxy

_OPTIONS = ("--repl-diskless-sync-delay", "0", "--auto-aof-rewrite-percentage", "0")


class Node:
    def __init__(self, directory):
        self.server = start_redis(directory, *_OPTIONS)
        self._aof_directory = directory / "appendonlydir"
        self.url = f"redis://127.0.0.1:{self.server.port}"
        self.client = redis.from_url(self.url, decode_responses=True, protocol=2)

    def create_backup(self, directory):
        return shutil.copytree(self._aof_directory, directory)

    def restore_backup(self, backup):
        """Restart from `backup`, or empty if it is None."""
        self.server.kill()
        shutil.rmtree(self._aof_directory)
        if backup:
            shutil.copytree(backup, self._aof_directory)
        self.start()

    def start(self):
        self.server.start()
        wait_until(lambda: _try_command(self.client.ping), description="Redis to load")

    def is_replicating_from(self, other):
        info = _try_command(self.client.info, "replication") or {}
        return info.get("master_port") == other.server.port and info["master_link_status"] == "up"


class RedisGroup(ExitStack):
    def __init__(self, directory, one_address):
        super().__init__()
        self.primary = Node(directory / "a")
        self.replica = Node(directory / "b")
        for node in (self.primary, self.replica):
            self.callback(node.server.kill)
            self.enter_context(node.client)
        self.replica.client.replicaof("127.0.0.1", self.primary.server.port)
        self._sentinel = None
        if one_address:
            proxy = self.enter_context(Proxy(lambda: self.primary.server.port))
            self.settings = {"redis__url": f"redis://127.0.0.1:{proxy.port}/0"}
        else:
            self._start_sentinel(directory)

    def _start_sentinel(self, directory):
        port = reserve_port()
        config = directory / "sentinel.conf"
        lines = [
            *(f"port {port}", "bind 127.0.0.1", f"dir {directory}"),
            f"sentinel monitor main 127.0.0.1 {self.primary.server.port} 1",
            # Restarts are faults of their own, so a failover comes only when asked for.
            "sentinel down-after-milliseconds main 600000",
        ]
        config.write_text("\n".join(lines) + "\n")
        command = [find_redis_executable(), str(config), "--sentinel"]
        self.callback(ServerProcess(command, port, directory / "sentinel.log").start().kill)
        self._sentinel = self.enter_context(redis.Redis("127.0.0.1", port, protocol=2)).execute_command
        self._sentinel("SENTINEL", "DEBUG", "info-period", 300, "publish-period", 200, "tilt-period", 1000)
        self.settings = {"redis__url": "redis://main/0", "redis__sentinels": f"127.0.0.1:{port}"}

    def wait_for_replica(self):
        wait_until(lambda: self.replica.is_replicating_from(self.primary), description="the replica to catch up")

    def stop_replication(self):
        self.wait_for_replica()
        self.replica.client.config_set("masterauth", "wrong")
        self.primary.client.client_kill_filter(_type="replica")

    def fail_over(self):
        if sentinel := self._sentinel:
            wait_until(
                lambda: _try_command(sentinel, "SENTINEL", "FAILOVER", "main"), description="a failover to start"
            )
            port = b"%d" % self.replica.server.port
            wait_until(
                lambda: sentinel("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1] == port,
                description="the replica's promotion",
            )
        else:
            self.replica.client.replicaof("NO", "ONE")
        self.primary, self.replica = self.replica, self.primary
        self.primary.client.config_set("masterauth", "")

    def demote_old_primary(self):
        """Sentinel does this by itself, and also closes the node's connections. Without it they stay open."""
        if not self._sentinel:
            self.replica.client.replicaof("127.0.0.1", self.primary.server.port)
        self.wait_for_replica()


def _try_command(command, *arguments):
    try:
        return command(*arguments)
    except redis.RedisError:
        return None
