"""The lifecycle of the server: its socket, its replicas and its HTTP thread."""

import ipaddress
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sidstream.client.client import Client
from sidstream.client.ranking.validation import TrainedOn
from sidstream.client.replica import Replica
from sidstream.errors import InvalidInput, RetiredVersion, Unavailable
from sidstream.observability.logging import log
from sidstream.server.app import create_app
from sidstream.server.metrics import ServerMetrics
from sidstream.server.operations import ServedVersion
from sidstream.settings import ServerSettings, Settings
lazy from sidstream.files.read.interactions.reader import read_interactions

_SHUTDOWN_TIMEOUT_SECONDS = 10
# Above the idle timeout of common load balancers and clients, so that they close a connection first.
_KEEP_ALIVE_SECONDS = 120
_MAX_HEADER_BYTES = 64 << 10


class _BoundedHttpProtocol(HttpToolsProtocol):
    """Closes a connection whose incomplete headers exceed a limit, which uvicorn's httptools protocol lacks."""

    _header_byte_count = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_byte_count += len(data)
        super().data_received(data)
        if self._header_byte_count > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request headers exceed the limit of {_MAX_HEADER_BYTES:,} bytes")

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()


@dataclass(frozen=True)
class RunningServer:
    url: str
    replicas: list[Replica]
    http_thread: threading.Thread

    def raise_if_failed(self) -> None:
        """Raise the fatal error of any replica, or RetiredVersion once every version is retired."""
        if not self.http_thread.is_alive():
            raise Unavailable("the HTTP server has stopped; see the log")
        staleness = []
        for replica in self.replicas:
            with suppress(RetiredVersion):
                staleness.append(replica.staleness_seconds)
        if not staleness:
            raise RetiredVersion("every served version is retired; pass a live --version, and pin it")


@contextmanager
def start_server(
    settings: Settings,
    trained_on: Mapping[int, TrainedOn | None],
    metrics: ServerMetrics,
    interactions_path: Path | None = None,
) -> Iterator[RunningServer]:
    """Subscribe to each version in `trained_on`, and serve them until the block exits.

    Args:
        trained_on: For each version id, the argument of `Replica.ranker`, or None to serve it without `rank`.
        interactions_path: The interactions whose counts order the items of a beam that is a prefix.

    Raises:
        InvalidInput: if the address cannot be bound, or is not loopback and `server.token` is unset.
        RetiredVersion: if all of the versions are retired.
    """
    with ExitStack() as resources:
        listener = resources.enter_context(bind_socket(settings.server))
        client = resources.enter_context(Client.from_settings(settings))
        versions: dict[int, ServedVersion | None] = dict.fromkeys(trained_on)
        replicas = []
        for version_id, training_items in trained_on.items():
            try:
                replica = resources.enter_context(client.subscribe(version_id, follow=True))
                popularity = _count_interactions(interactions_path, replica, settings) if interactions_path else {}
                versions[version_id] = ServedVersion(replica, training_items, popularity)
                replicas.append(replica)
            except RetiredVersion:
                log.warning("version is retired; its endpoints return 410", version=version_id)
        token = settings.server.token
        app = create_app(versions, None if token is None else token.get_secret_value(), metrics)
        http_thread = resources.enter_context(run_http_thread(app, listener, settings.server))
        host, port = listener.getsockname()[:2]
        scheme = "https" if settings.server.ssl_certfile else "http"
        server = RunningServer(f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}", replicas, http_thread)
        server.raise_if_failed()
        metrics.health.replicas = replicas
        metrics.health.role = "server"
        yield server


def _count_interactions(path: Path, replica: Replica, settings: Settings) -> dict[str, int]:
    item_ids = list(replica.items)
    rows = read_interactions(path, item_ids, settings.build).interactions.items
    return {item_ids[row]: count for row, count in enumerate(np.bincount(rows).tolist()) if count}


def bind_socket(settings: ServerSettings) -> socket.socket:
    """Bind without listening, so that connections are refused until the replicas are loaded."""
    try:
        addresses = socket.getaddrinfo(settings.host.strip("[]"), settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        if settings.token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidInput(f"server.host {settings.host} is not loopback, so set SIDSTREAM_SERVER__TOKEN")
        with ExitStack() as cleanup:
            listener = cleanup.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            cleanup.pop_all()
    except OSError as error:
        raise InvalidInput(
            f"cannot serve on {settings.host}:{settings.port}: {error.strerror}; check server.host and server.port"
        ) from None
    return listener


@contextmanager
def run_http_thread(app: ASGIApp, listener: socket.socket, settings: ServerSettings) -> Iterator[threading.Thread]:
    """Serve `app` on a thread. On exit, finish the requests in progress."""
    config = uvicorn.Config(
        app,
        http=_BoundedHttpProtocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        # Otherwise OpenSSL prompts for the password of an encrypted key.
        ssl_keyfile_password="none",
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidInput(f"cannot load server.ssl_certfile and server.ssl_keyfile: {error}") from None
    listener.listen(config.backlog)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
