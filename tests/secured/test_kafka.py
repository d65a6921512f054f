"""Kafka behind TLS, client certificates, SCRAM and ACLs."""

import socket

import pytest
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
)

from tests.deployment import make_item_ids, wait_until
from tests.secured.checks import (
    SASL_PASSWORD,
    SECRET,
    VECTORS,
    get_daemon_output,
    get_tls_settings,
    run_failing_command,
    run_smoke_test,
)


def get_scram_settings(broker, certificates):
    return {
        "kafka__bootstrap_servers": broker.sasl_ssl,
        "kafka__security_protocol": "SASL_SSL",
        "kafka__ssl_cafile": certificates / "ca.pem",
        "kafka__sasl_username": "writer",
        "kafka__sasl_password": SASL_PASSWORD,
    }


def grant_acls(broker, user, operations, resource_type, name):
    match = ACLResourcePatternType.PREFIXED if name.endswith(".") else ACLResourcePatternType.LITERAL
    resource = ResourcePattern(ResourceType[resource_type], name, match)
    rules = [
        ACL(f"User:{user}", "*", ACLOperation[operation], ACLPermissionType.ALLOW, resource)
        for operation in operations.split()
    ]
    assert not broker.admin.create_acls(rules)["failed"]


def test_scram_with_the_documented_acls(index, broker, certificates):
    grant_acls(broker, "writer", "READ WRITE CREATE", "TOPIC", index.get_topic(""))
    grant_acls(broker, "writer", "READ", "GROUP", f"sidstream.{index.name}")
    grant_acls(broker, "producer", "WRITE", "TOPIC", index.get_topic("embeddings"))
    grant_acls(broker, "subscriber", "READ", "TOPIC", index.get_topic("sids"))
    grant_acls(broker, "subscriber", "READ", "TOPIC", index.get_topic("remaps"))
    grant_acls(broker, "status", "DESCRIBE", "TOPIC", index.get_topic(""))
    index.update_settings(**get_scram_settings(broker, certificates), log__format="json")
    daemon = run_smoke_test(index)

    file = index.write_embeddings(make_item_ids(20, "more"), VECTORS[500:520])
    index.run("send", file, kafka__sasl_username="producer", kafka__sasl_mechanism="SCRAM-SHA-256")
    index.produce_records([{"key": b"bad", "value": b"not JSON"}])
    index.wait_until_caught_up()
    status = index.run_json("status", kafka__sasl_username="status")
    assert (status["items"], status["lag"], status["dead_letters"]) == (519, 0, 1)
    group = f"sidstream.{index.name}"
    wait_until(
        lambda: [committed.offset for committed in broker.admin.list_group_offsets(group)[group].values()] == [322]
    )
    assert SECRET not in "".join(get_daemon_output(daemon))
    assert "Authorization" in run_failing_command(index, "send", file, kafka__sasl_username="subscriber")
    index.update_settings(kafka__sasl_username="subscriber")
    with index.open_client().subscribe(2) as replica:
        replica.catch_up()
        assert len(replica.items) == 519


NO_CERTIFICATE = dict.fromkeys(["kafka__ssl_certfile", "kafka__ssl_keyfile"])
MISCONFIGURATIONS = {
    "wrong password": (get_scram_settings, lambda b, c: {"kafka__sasl_password": SECRET}, "login of 'writer'"),
    "wrong mechanism": (get_scram_settings, lambda b, c: {"kafka__sasl_mechanism": "PLAIN"}, "refused the PLAIN login"),
    "untrusted broker": (get_tls_settings, lambda b, c: {"kafka__ssl_cafile": c / "untrusted.pem"}, "is not trusted"),
    "another host name": (
        get_tls_settings,
        lambda b, c: {"kafka__bootstrap_servers": b.ssl.replace("127.0.0.1", "localhost")},
        "Hostname mismatch",
    ),
    "no client certificate": (get_tls_settings, lambda b, c: NO_CERTIFICATE, "client certificate"),
    "wrong key password": (get_tls_settings, lambda b, c: {"kafka__ssl_password": SECRET}, "ssl_password is wrong"),
    "no key password": (get_tls_settings, lambda b, c: {"kafka__ssl_password": None}, "ssl_password is wrong"),
    "plaintext to TLS": (lambda b, c: {}, lambda b, c: {"kafka__bootstrap_servers": b.ssl}, "expect TLS"),
    "TLS to plaintext": (get_tls_settings, lambda b, c: {"kafka__bootstrap_servers": b.plaintext}, "security_protocol"),
    "no login": (get_tls_settings, lambda b, c: {"kafka__bootstrap_servers": b.sasl_ssl}, "security_protocol"),
    "no ACL": (get_scram_settings, lambda b, c: {}, "TopicAuthorizationFailed"),
}


@pytest.mark.parametrize("fault", MISCONFIGURATIONS)
def test_misconfiguration_fails_fast_with_a_one_line_cause(index, broker, certificates, fault):
    get_settings, get_overrides, cause = MISCONFIGURATIONS[fault]
    index.update_settings(**get_settings(broker, certificates) | get_overrides(broker, certificates))
    assert cause in run_failing_command(index, "send", index.write_embeddings(["a"], VECTORS[:1]))


def test_daemon_with_a_wrong_password_exits_with_a_one_line_error(index, broker, certificates):
    daemon = index.start("run", **get_scram_settings(broker, certificates) | {"kafka__sasl_password": SECRET})
    assert daemon.process.wait(60) == 1
    (line,) = daemon.log.splitlines()
    assert "check kafka.sasl_password" in line
    assert SECRET not in line


def test_unreachable_broker_is_reported(index):
    # Bound but not listening: it refuses connections, and nothing else can take the port.
    closed = index.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    index.update_settings(kafka__bootstrap_servers=f"127.0.0.1:{closed.getsockname()[1]}", kafka__timeout_seconds=1)
    assert "refused" in index.run("send", index.write_embeddings(["a"], VECTORS[:1]), exit_code=1).lower()


def test_a_callers_debug_log_never_shows_the_password(index, broker, certificates, caplog):
    grant_acls(broker, "writer", "WRITE CREATE", "TOPIC", index.get_topic(""))
    index.update_settings(**get_scram_settings(broker, certificates))
    with caplog.at_level("DEBUG"):
        index.producer.send(["a"], VECTORS[:1])
    assert "Authenticated as writer" in caplog.text
    assert SECRET not in caplog.text
    # With other mechanisms than SCRAM, this request holds the password or the token.
    assert "auth_bytes" not in caplog.text
    assert "n,,n=writer" not in caplog.text
