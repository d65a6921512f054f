"""One broker for all these tests: plaintext on one port, and secured on two more."""

import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest
from kafka import KafkaAdminClient

from sidstream.demo.processes import reserve_port, start_redis
from tests.deployment import Deployment
from tests.secured.checks import KEY_PASSWORD, SASL_PASSWORD
from tests.servers import Kafka


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    """A directory with two CAs, and a server's and a client's certificate from the first."""
    directory = tmp_path_factory.mktemp("certificates")

    def create_certificate(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    signing_options = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    for authority in ("ca", "untrusted"):
        # Like most private CAs, these have no keyUsage extension, which VERIFY_X509_STRICT requires.
        create_certificate(authority, "-noenc")
    create_certificate("server", "-noenc", *signing_options, "-addext", "subjectAltName=IP:127.0.0.1")
    create_certificate("client", "-passout", f"pass:{KEY_PASSWORD}", *signing_options)
    (directory / "keystore.pem").write_text("".join((directory / f"server.{e}").read_text() for e in ("key", "pem")))
    return directory


@pytest.fixture(scope="package")
def broker(java, certificates, tmp_path_factory):
    ports = {"SSL": reserve_port(), "SASL_SSL": reserve_port()}
    module = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates / "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
        "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        # Kafka's own validator of unsigned tokens, which checks their subject, expiry and scope.
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";'
        ),
        # The broker closes a connection when its token expires, unless it re-authenticates.
        "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": module,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": module,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=client",
    }
    users = [("writer", 512), ("producer", 256), ("subscriber", 512), ("status", 512)]
    logins = [f"--add-scram=SCRAM-SHA-{bits}=[name={name},password={SASL_PASSWORD}]" for name, bits in users]
    with (
        Kafka(tmp_path_factory.mktemp("kafka"), properties, logins, ports) as kafka,
        closing(KafkaAdminClient(bootstrap_servers=kafka.address)) as admin,
    ):
        addresses = {name.lower(): f"127.0.0.1:{port}" for name, port in ports.items()}
        yield SimpleNamespace(plaintext=kafka.address, admin=admin, **addresses)


@pytest.fixture(scope="package")
def open_redis(tmp_path_factory):
    with start_redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def index(broker, open_redis, tmp_path):
    """A deployment whose test clients use the plaintext ports, regardless of the product's settings."""
    environment = {
        "SIDSTREAM_KAFKA__BOOTSTRAP_SERVERS": broker.plaintext,
        "SIDSTREAM_REDIS__URL": f"redis://127.0.0.1:{open_redis.port}/0",
    }
    with Deployment(environment, tmp_path, log__level="debug") as deployment:
        yield deployment
