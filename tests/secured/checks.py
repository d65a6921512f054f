"""Assertions for every secured deployment: the main operations work, and no output contains a secret."""

import re
from pathlib import Path

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

# Every password in these tests contains it.
SECRET = "hunter2"
KEY_PASSWORD = f"key{SECRET}"
SASL_PASSWORD = f"sasl{SECRET}"
SECURITY_GUIDE = (Path(__file__).parents[2] / "docs/operations/security.md").read_text()
VECTORS, _ = make_blobs(700)


def get_tls_settings(broker, certificates):
    return {
        "kafka__bootstrap_servers": broker.ssl,
        "kafka__security_protocol": "SSL",
        "kafka__ssl_cafile": certificates / "ca.pem",
        "kafka__ssl_certfile": certificates / "client.pem",
        "kafka__ssl_keyfile": certificates / "client.key",
        "kafka__ssl_password": KEY_PASSWORD,
    }


def run_smoke_test(index, **reader_settings):
    """Load, stream, compact and read, using `reader_settings` for the reads. Return the daemon."""
    outputs = [index.load(make_item_ids(200), VECTORS[:200])]
    daemon = index.start_daemon()
    index.stream_items(make_item_ids(300, "new"), VECTORS[200:500])
    index.delete_items(["item0"])
    assert index.run_json("compact", "--once", "--force")["version"] == 2
    index.assert_verified()

    status = index.run_json("status", **reader_settings)
    assert (status["items"], status["lag"], status["problems"]) == (499, 0, [])
    outputs += [index.run(command, **reader_settings) for command in ("status", "versions")]
    sid = tuple(index.run_json("get", "new7", **reader_settings)["items"][0]["sid"])
    assert "new7" in index.run("resolve", "-".join(map(str, sid)), **reader_settings)
    writer_environment = index.environment
    index.update_settings(**reader_settings)
    client = index.open_client()
    index.environment = writer_environment
    assert client.versions() == {1: "live", 2: "active"}
    assert client.active().get_many(["new7", "item0"]) == [sid, None]
    assert client.translate(sid, 2, 1) == client.version(1).get("new7")
    assert client.active().resolve((999, 0, 0, 0)).status == "unknown"
    # Version 1 starts from Redis, and version 2 from its remap.
    for version_id in (1, 2):
        with client.subscribe(version_id) as replica:
            replica.catch_up()
            assert len(replica.items) == 499
            assert replica.get("new7") == client.version(version_id).get("new7")
    assert SECRET not in "".join([*outputs, str(status), *get_daemon_output(daemon)])
    return daemon


def get_daemon_output(daemon):
    return daemon.log, daemon.http_get("/readyz")[1], daemon.http_get("/metrics")[1]


def run_failing_command(index, *arguments, **settings):
    """Return the command's one-line error. It must fail fast, since the Kafka timeout exceeds the test's."""
    output = index.run(*arguments, exit_code=1, kafka__timeout_seconds=3600, **settings)
    # A command that reads a file first prints the selected columns.
    line = re.sub(r"\A.*: ids from .*\n", "", output)
    assert line.startswith("Error: ")
    assert line.count("\n") == 1
    assert len(line) < 600
    assert SECRET not in line
    return line
