"""moto's S3 server on a loopback port. A test can make it hang, or reject requests."""

import logging
import os
import threading
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager
from unittest import mock

from moto.server import create_backend_app
from werkzeug.serving import make_server


class S3Server(ExitStack):
    def __init__(self):
        super().__init__()
        # The AWS SDK must contact this server only.
        self.enter_context(mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"))
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()
        # Called before each request. It may block, and returns whether to reject the request with 503.
        self.interceptor = lambda request: False
        server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        self._endpoint = f"127.0.0.1:{server.port}"

    def create_bucket_url(self, secret="secret"):
        """Create a bucket, and return the URL of a prefix in it."""
        bucket = uuid.uuid4().hex
        urllib.request.urlopen(urllib.request.Request(f"http://{self._endpoint}/{bucket}", method="PUT")).close()
        return f"s3://key:{secret}@{bucket}/sids?endpoint_override={self._endpoint}&scheme=http&region=us-east-1"

    @contextmanager
    def intercept_requests(self, interceptor):
        with mock.patch.object(self, "interceptor", interceptor):
            yield

    @contextmanager
    def block_requests(self):
        """Block all requests. They are executed when the context exits, even if the client has timed out."""
        released = threading.Event()
        try:
            with self.intercept_requests(lambda request: not released.wait()):
                yield
        finally:
            released.set()

    def _handle_request(self, request, start_response):
        if self.interceptor(request):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            start_response("503 Service Unavailable", [("Content-Type", "application/xml")])
            return [b"<Error><Code>ServiceUnavailable</Code><Message>Out of service.</Message></Error>"]
        # moto fails when one request lists or reads a key that another deletes.
        with self._lock:
            return list(self._moto(request, start_response))
