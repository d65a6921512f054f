"""SASL OAUTHBEARER on a real broker, with a token endpoint of the test's own. Nothing here reaches AWS."""

import base64
import json
import os
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from sidstream.errors import Unavailable
from sidstream.kafka import auth
from sidstream.kafka.config import build_client_config
from sidstream.settings import KafkaSettings
from tests.deployment import make_item_ids, wait_until
from tests.secured.checks import SASL_PASSWORD, SECRET, VECTORS, get_daemon_output, run_failing_command
from tests.secured.test_kafka import grant_acls


def build_unsigned_token(seconds, scope="kafka"):
    segments = ({"alg": "none"}, {"sub": "service", "scope": scope, "exp": time.time() + seconds})
    return "".join(f"{base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip('=')}." for p in segments)


class TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        status = 401
        body = {"error": f"invalid_client {login}"}
        self.server.request_count += 1
        if self.server.is_down:
            status = 503
        elif self.path != "/token":
            status = 200
        elif (login, form["grant_type"]) == (f"my+client:{SASL_PASSWORD}", ["client_credentials"]):
            self.server.issued.append(token := build_unsigned_token(self.server.seconds, *form["scope"]))
            status = 200
            body = {"access_token": token, "expires_in": self.server.seconds}
            if self.server.omits_expires_in:
                del body["expires_in"]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class StsHandler(TokenHandler):
    """AssumeRoleWithWebIdentity, with credentials that last `server.seconds`."""

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.issued += form["RoleSessionName"]
        expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + self.server.seconds))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
            f"<AccessKeyId>example</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
            f"<SessionToken>{SECRET}</SessionToken><Expiration>{expiration}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>".encode()
        )


@contextmanager
def serve_endpoint(handler=TokenHandler, tls=None):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        vars(server).update(issued=[], seconds=600, request_count=0, is_down=False, omits_expires_in=False)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def create_provider(**settings):
    return build_client_config(KafkaSettings(security_protocol="SASL_SSL", **settings))["sasl_oauth_token_provider"]


def create_oauth_provider(url, **settings):
    login = {"sasl_username": "my client", "sasl_password": SASL_PASSWORD, "sasl_scope": "kafka"}
    return create_provider(sasl_mechanism="OAUTHBEARER", sasl_token_url=f"{url}/token", **login, **settings)


@pytest.fixture
def endpoint(index, broker, certificates):
    """`index` logs in through it."""
    grant_acls(broker, "service", "READ WRITE CREATE", "TOPIC", index.get_topic(""))
    grant_acls(broker, "service", "READ", "GROUP", f"sidstream.{index.name}")
    with serve_endpoint() as server:
        index.update_settings(
            kafka__bootstrap_servers=broker.sasl_ssl,
            kafka__security_protocol="SASL_SSL",
            kafka__ssl_cafile=certificates / "ca.pem",
            kafka__sasl_mechanism="oauthbearer",
            kafka__sasl_token_url=f"{server.url}/token",
            kafka__sasl_username="my client",
            kafka__sasl_password=SASL_PASSWORD,
            kafka__sasl_scope="kafka",
            kafka__sasl_extensions="logicalCluster=one,pool=a=b",
        )
        yield server


def test_daemon_and_producer_refresh_expired_tokens(index, endpoint, caplog):
    endpoint.seconds = 6
    daemon = index.start_daemon()
    with caplog.at_level("DEBUG"):
        index.stream_items(make_item_ids(5), VECTORS[:5])
    expired_at = time.time() + endpoint.seconds
    wait_until(lambda: time.time() > expired_at)
    index.stream_items(make_item_ids(5, "new"), VECTORS[5:10])
    assert len(index.read_events("assigned")) == 10
    output = "".join([*get_daemon_output(daemon), caplog.text])
    assert not any(secret in output for secret in (SECRET, *endpoint.issued))


def test_connections_share_a_token(index, endpoint):
    index.run("send", "--no-check", index.write_embeddings(["a"], VECTORS[:1]))
    assert len(endpoint.issued) == 1


def test_a_token_from_a_file(index, endpoint):
    path = index.directory / "a token"
    file = index.write_embeddings(["a"], VECTORS[:1])
    index.update_settings(kafka__sasl_token_url=path.as_uri(), kafka__sasl_username=None, kafka__sasl_password=None)
    assert "No such file" in run_failing_command(index, "send", file)
    path.write_text(build_unsigned_token(-600))
    assert "refused the token" in run_failing_command(index, "send", file)
    path.write_text(f"{build_unsigned_token(600)}\n")
    index.run("send", "--no-check", file)
    assert len(index.read_records("embeddings")) == 1


def test_a_failed_login_is_one_line_with_its_cause(index, endpoint):
    for overrides, cause in (
        ({"kafka__sasl_password": SECRET}, "HTTP 401"),
        ({"kafka__sasl_token_url": f"{endpoint.url}/other"}, "holds no access_token"),
        ({"kafka__sasl_token_url": endpoint.url.replace("//", f"//a:{SECRET}@")}, "kafka.sasl_token_url"),
        ({"kafka__sasl_token_url": None}, "needs sasl_token_url"),
        ({"kafka__sasl_scope": "mail"}, "refused the token"),
    ):
        assert cause in run_failing_command(index, "send", index.write_embeddings(["a"], VECTORS[:1]), **overrides)


@pytest.mark.parametrize("omits_expires_in", [False, True])
def test_cached_token_is_used_during_an_endpoint_outage(monkeypatch, omits_expires_in):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, time=time.time)
    monkeypatch.setattr(auth, "time", clock)
    with serve_endpoint() as server:
        server.omits_expires_in = omits_expires_in
        provider = create_oauth_provider(server.url)
        first_token = provider.token()
        server.is_down = True
        for clock.now, request_count in ((290, 1), (310, 2), (320, 2), (590, 3)):
            assert (provider.token(), server.request_count) == (first_token, request_count)
        clock.now = 601
        with pytest.raises(Unavailable, match="HTTP 503"):
            provider.token()
        server.is_down = False
        assert provider.token() == server.issued[1]


def test_the_endpoint_may_have_a_private_ca(certificates, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "keystore.pem")
    with serve_endpoint(tls=tls) as server:
        assert create_oauth_provider(server.url, ssl_cafile=certificates / "ca.pem").token()
        for url, ca in (
            (server.url, "untrusted.pem"),
            (server.url.replace("127.0.0.1", "localhost"), "ca.pem"),
        ):
            with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
                create_oauth_provider(url, ssl_cafile=certificates / ca).token()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
        assert create_oauth_provider(server.url).token()


@pytest.fixture
def sts(monkeypatch, tmp_path):
    """A mock STS. The AWS SDK has no credentials, no metadata service and no other endpoint."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    with serve_endpoint(StsHandler) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
        # Any request for a real endpoint would end at the mock too.
        monkeypatch.setenv("https_proxy", server.url)
        yield server


@pytest.mark.parametrize("name_source", ["default", "variable", "profile"])
def test_a_web_identity_keeps_its_session_name(sts, monkeypatch, tmp_path, caplog, name_source):
    (tmp_path / "identity").write_text(f"identity-{SECRET}")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "identity"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/example")
    if name_source == "variable":
        monkeypatch.setenv("AWS_ROLE_SESSION_NAME", "custom")
    elif name_source == "profile":
        (tmp_path / "config").write_text("[default]\nrole_session_name = custom\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    sts.seconds = 3600
    with caplog.at_level("DEBUG"):
        for _ in range(2):
            provider = create_provider(sasl_mechanism="AWS_MSK_IAM", aws_region="eu-west-1")
            assert all(provider.token() for _ in range(3))
    assert sts.issued == ["sidstream" if name_source == "default" else "custom"] * 2
    assert SECRET not in caplog.text


def test_msk_signer_creates_the_token(sts, monkeypatch, caplog):
    settings = KafkaSettings(security_protocol="SASL_SSL", sasl_mechanism="AWS_MSK_IAM", aws_region="eu-west-1")
    config = build_client_config(settings)
    assert config["sasl_mechanism"] == "OAUTHBEARER"
    with pytest.raises(Unavailable, match="no AWS credentials"):
        config["sasl_oauth_token_provider"].token()

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "example")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "example")
    monkeypatch.setenv("AWS_SESSION_TOKEN", SECRET)
    with caplog.at_level("DEBUG"):
        token = config["sasl_oauth_token_provider"].token()
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(f"{token}==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert SECRET not in caplog.text
