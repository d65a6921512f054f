"""Stall detection for a service's components, and the HTTP endpoints that report it."""

import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from sidstream.errors import InvalidInput, NeedsOperator, NoSuchIndex, Unavailable, VersionFull
from sidstream.observability.logging import log

RETRYABLE_ERRORS = (Unavailable, NeedsOperator, NoSuchIndex, VersionFull)
_RETRY_BACKOFF_SECONDS = 0.5


class Health:
    """Runs the steps of a service's components, and tracks which are failing or have timed out.

    Args:
        step_timeouts: For each component, the seconds after which a running step counts as a stall.
    """

    def __init__(self, step_timeouts: Mapping[str, float], clock: Callable[[], float] = time.monotonic) -> None:
        self.step_timeouts = step_timeouts
        self._clock = clock
        # A service retries a failed step. A CLI command sets this to raise the error instead.
        self.raises_errors = False
        self.role = "starting"
        self._failures: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}
        self._busy_since: dict[str, float] = {}

    def try_step(
        self,
        component: str,
        step: Callable[[], object],
        retryable_errors: tuple[type[Exception], ...] = RETRYABLE_ERRORS,
    ) -> bool:
        """Run `step`, unless `component` is backing off after a failure. Return whether it ran and succeeded."""
        if self._clock() < self._retry_at.get(component, 0):
            return False
        self._busy_since[component] = self._clock()
        try:
            step()
        except retryable_errors as error:
            if self.raises_errors:
                raise
            if self._failures.get(component) != str(error):
                log.error("stalled; retrying", part=component, cause=str(error))
            self._failures[component] = str(error)
            self._retry_at[component] = self._clock() + _RETRY_BACKOFF_SECONDS
            return False
        finally:
            del self._busy_since[component]
        if self._failures.pop(component, None):
            log.info("recovered from stall", part=component)
        return True

    def clear_failures(self, *components: str) -> None:
        for component in components:
            self._failures.pop(component, None)
            self._retry_at.pop(component, None)

    def get_stalls(self) -> dict[str, str]:
        now = self._clock()
        timed_out = {
            component: f"one step has taken {now - started_at:.0f} s"
            for component, started_at in self._busy_since.copy().items()
            if now - started_at > self.step_timeouts[component]
        }
        return timed_out | self._failures.copy()

    def describe_stalls(self) -> str:
        """Return the stalls as one line, which is empty if there are none."""
        return "; ".join(f"{component}: {cause}" for component, cause in self.get_stalls().items())


@contextmanager
def serve_metrics(host: str, port: int, health: Health, registry: CollectorRegistry) -> Iterator[str]:
    """Serve /metrics, /healthz and /readyz. Yields the URL of /metrics."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._send_reply(200, encode(registry), content_type)
            elif path == "/healthz":
                # Liveness ignores outages, since a restart would not fix them.
                self._send_reply(200, b"ok\n")
            elif path == "/readyz":
                stall = health.describe_stalls()
                is_ready = not stall and health.role not in ("starting", "recovering")
                self._send_reply(200 if is_ready else 503, f"{stall or health.role}\n".encode())
            else:
                self._send_reply(404, b"try /metrics, /healthz or /readyz\n")

        def _send_reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    host = host.strip("[]")
    is_ipv6 = ":" in host
    url_host = f"[{host}]" if is_ipv6 else host

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if is_ipv6 else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise InvalidInput(
            f"cannot serve metrics on {url_host}:{port}: {error.strerror}; check metrics.host and metrics.port"
        ) from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True, name="metrics").start()
    try:
        yield f"http://{url_host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
