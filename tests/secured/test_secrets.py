"""Passwords stay out of errors, however they are mistyped."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.secured.checks import SECRET, run_failing_command


@pytest.mark.parametrize(
    "template",
    [
        "redis://:{secret}/x@{address}",
        "redis://user:{secret}#@{address}",
        "redis://user:{secret}?x@{address}",
        "redis://user:[{secret}]@{address}",
        "redis://user:{secret}\u2100@{address}",
        "redis://user:{secret}",
        "redis:/user:{secret}@{address}",
        "user:{secret}@{address}",
        "{secret}",
        "redis://{address}?password={secret}",
        "redis://{address}?pasword={secret}",
        "redis://{address}?socket_timeout={secret}",
        "redis://{address}?ssl_password={secret}",
        "rediss://{address}?ssl_cert_reqs=none?password={secret}",
        "redis://:{secret}@{address}",
    ],
)
@pytest.mark.parametrize("cluster", [False, True])
def test_a_wrong_redis_url(index, open_redis, template, cluster):
    url = template.format(secret=SECRET, address=f"127.0.0.1:{open_redis.port}")
    line = run_failing_command(index, "status", redis__url=url, redis__cluster=cluster, redis__timeout_seconds=0.3)
    assert "redis.url" in line or "cannot use Redis at 127.0.0.1" in line


@pytest.mark.parametrize("setting", ["kafka__bootstrap_servers", "redis__sentinels"])
def test_a_password_in_an_address(index, setting):
    line = run_failing_command(index, "status", **{setting: f"user:{SECRET}@{index.bootstrap_servers}"})
    assert setting.replace("__", ".") in line


@pytest.fixture(scope="module")
def forbidden_s3():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = b"<Error><Code>SignatureDoesNotMatch</Code><Message>Check your key.</Message></Error>"
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("s3://key:{secret}@bucket/path", "Check your key"),
        ("s3://key:{secret}/x@bucket/path", "storage.url"),
        ("s3://key:{secret}#x@bucket/path", "storage.url"),
        ("s3://key:{secret}?x@bucket/path", "storage.url"),
        ("s3://key:[{secret}]@bucket/path", "storage.url"),
        ("s3://key:{secret}\u2100@bucket/path", "storage.url"),
        ("s3://key:{secret} x@bucket/path", "s3://bucket/path"),
        ("s3://key:{secret}%zz@bucket/path", "s3://bucket/path"),
        ("s3:/key:{secret}@bucket/path", "storage.url"),
        ("key:{secret}@s3://bucket/path", "storage.url"),
        ("s4://key:{secret}@bucket/path", "storage.url"),
    ],
)
def test_a_wrong_storage_url(index, forbidden_s3, monkeypatch, start, cause):
    # Whatever a parser makes of the URL, the SDK has no reason to look beyond this server.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{forbidden_s3}")
    monkeypatch.chdir(index.directory)
    url = f"{start.format(secret=SECRET)}?endpoint_override={forbidden_s3}&scheme=http&region=us-east-1"
    assert cause in run_failing_command(index, "run", storage__url=url)
