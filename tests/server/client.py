"""A `sidstream serve` process, and a keep-alive HTTP client of it."""

import json
from http.client import HTTPConnection

from sidstream.demo.processes import reserve_port


class ServerClient:
    """Not thread-safe."""

    def __init__(self, port, token=None):
        self.port = port
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.connection = HTTPConnection("127.0.0.1", port, timeout=30)

    def send_request(self, path, body=None, headers=None):
        """Return (status, decoded body). `body` is None for a GET, and is sent as JSON if it is a dict."""
        content = json.dumps(body) if isinstance(body, dict) else body
        self.connection.request("GET" if body is None else "POST", path, content, self.headers | (headers or {}))
        response = self.connection.getresponse()
        return response.status, json.loads(response.read())

    def call_endpoint(self, name, version_id=1, **body):
        status, response = self.send_request(f"/versions/{version_id}/{name}", body)
        assert status == 200, response
        return response

    def close(self):
        self.connection.close()


def start_server_process(index, *arguments, **settings):
    """Return the ready `Service` and a `ServerClient`. `index` closes both."""
    client = ServerClient(reserve_port(), settings.get("server__token"))
    index.callback(client.close)
    return index.start("serve", "--port", client.port, *arguments, **settings).wait_until_ready("server"), client
