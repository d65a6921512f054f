"""A daemon that reads Avro, through a Schema Registry that has TLS, a login and an outage."""

import signal
import ssl
from urllib.parse import quote

import pytest

from sidstream.kafka.tls import allow_private_ca
from tests.deployment import make_item_ids
from tests.registry import FLOAT_ARRAY_SCHEMA, FakeRegistry, Serializers, build_avro_schema
from tests.secured.checks import SECRET, VECTORS, get_daemon_output, run_failing_command


def test_an_outage_of_the_registry_is_a_stall_and_loses_nothing(index, certificates):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "keystore.pem")
    registry = index.enter_context(FakeRegistry(tls))
    authority = certificates / "ca.pem"
    serializers = Serializers(registry.url, {"ssl.ca.location": str(authority)})
    allow_private_ca(serializers.client._rest_client.verify)
    serialize_old = serializers.create_avro_serializer(
        build_avro_schema("Item", item_id="string", embedding=FLOAT_ARRAY_SCHEMA)
    )
    serialize_new = serializers.create_avro_serializer(
        build_avro_schema("Item", item_id="string", embedding=FLOAT_ARRAY_SCHEMA, title="string")
    )
    records = [
        {
            "value": (serialize_old if row < 600 else serialize_new)(
                {"item_id": item_id, "embedding": VECTORS[row].tolist(), "title": ""}
            )
        }
        for row, item_id in enumerate(make_item_ids(700))
    ]
    registry.login = login = f"reader:{SECRET}/@#".encode()
    url = registry.url.replace("//", f"//{quote(login, safe=':')}@")
    index.update_settings(input__registry_url=url, input__registry_cafile=authority, writer__batch_size=500)
    daemon = index.start_daemon()
    index.produce_records(records[:10])
    index.wait_until_caught_up()

    registry.failure = (503, b"")
    # A whole batch of the known schema comes first, so that the outage occurs during a prefetch.
    daemon.process.send_signal(signal.SIGSTOP)
    index.produce_records(records[10:])
    daemon.process.send_signal(signal.SIGCONT)
    daemon.wait_for_stall(f"Schema Registry at {registry.url}: HTTP status 503")
    registry.login = b"another"
    daemon.wait_for_stall("HTTP status 401")
    registry.login = login
    registry.failure = None
    index.wait_until_caught_up()
    daemon.wait_until_ready("writer")
    assert set(index.read_sids()) == set(make_item_ids(700))
    assert not index.read_records("dead-letters")
    assert SECRET not in "".join(get_daemon_output(daemon))


@pytest.mark.parametrize("template", ["http://a:{}/x@{}", "http://a:{}#@{}", "http://a:{}?@{}", "a:{}@{}"])
def test_a_wrong_registry_url(index, template):
    with FakeRegistry() as registry:
        url = template.format(SECRET, registry.url.removeprefix("http://"))
        assert "input.registry_url" in run_failing_command(index, "run", input__registry_url=url)
