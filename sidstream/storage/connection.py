"""Connect to Redis: one server, a Cluster, or through Sentinel."""

import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import (
    MasterDownError,
    MovedError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
)
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from sidstream.errors import InvalidInput, Unavailable
lazy from sidstream.settings import RedisSettings

_SENTINEL_PORT = 26379
# A thread uses one connection at a time, so the thread count bounds the pool. redis-py's default limit is 100.
_MAX_CONNECTIONS = 2**31
_OUT_OF_MEMORY_HINT = (
    "it is out of memory; raise maxmemory. Also set maxmemory-policy to noeviction, "
    "since a volatile-* policy evicts the writer's lease"
)


class RedisFull(Unavailable):
    """Redis has reached `maxmemory` and rejects writes."""


class RedisConnection:
    """Wraps the redis-py `client`. Use it inside `translate_errors()`. Only a Cluster client retries commands."""

    def __init__(
        self,
        url: str,
        *,
        cluster: bool = False,
        sentinels: Sequence[str] = (),
        sentinel_username: str | None = None,
        sentinel_password: str | None = None,
        timeout_seconds: float = 5,
    ) -> None:
        options: dict[str, Any] = {
            "socket_timeout": timeout_seconds,
            "socket_connect_timeout": timeout_seconds,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "max_connections": _MAX_CONNECTIONS,
        }
        try:
            url_components = urlsplit(url)
            # With an unescaped / ? or # in the password, part of it would parse as the host, which errors print.
            if "@" in url_components.path + url_components.fragment + url_components.query:
                raise ValueError
            url_options = parse_url(url)
            # redis-py would quote an invalid value, including any secret that follows a mistyped "&".
            if url_options.get("ssl_cert_reqs", "required") not in ("none", "optional", "required"):
                raise ValueError
            if url_components.scheme == "rediss":
                # Strict mode rejects a private CA without keyUsage. Chain and host name are still verified.
                options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
            self.address = (
                url_options.get("path") or f"{url_options.get('host', 'localhost')}:{url_options.get('port', 6379)}"
            )
            self.client: Any = None
            with self.translate_errors():
                if sentinels:
                    self.address = f"{url_components.netloc.rpartition('@')[2]} (through Sentinel)"
                    credentials = {"username": sentinel_username, "password": sentinel_password}
                    self.client = _connect_through_sentinel(url, sentinels, credentials, options)
                elif cluster:
                    # A Cluster client discovers a failover or a moved hash slot only by retrying.
                    options["retry"] = Retry(NoBackoff(), 2)
                    # If every node changes its address, only the configured address still reaches the cluster.
                    self.client = redis.RedisCluster.from_url(url, dynamic_startup_nodes=False, **options)
                else:
                    self.client = redis.Redis.from_url(url, **options)
                    self.client.connection_pool.make_connection()
        except ValueError, TypeError:
            raise InvalidInput(
                "setting redis.url: expected redis://[user:password@]host:port/db, rediss://… or unix://…, "
                "with special characters percent-encoded"
            ) from None

    @classmethod
    def from_settings(cls, settings: RedisSettings) -> Self:
        return cls(
            settings.url.get_secret_value(),
            cluster=settings.cluster,
            sentinels=settings.sentinels,
            sentinel_username=settings.sentinel_username,
            sentinel_password=settings.sentinel_password.get_secret_value() if settings.sentinel_password else None,
            timeout_seconds=settings.timeout_seconds,
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert redis-py exceptions to RedisFull or Unavailable."""
        try:
            yield
        except (RedisError, RedisClusterException) as error:
            if isinstance(error, ReadOnlyError | MasterDownError) and isinstance(self.client, redis.Redis):
                # After a failover the address resolves to the new primary, but open connections still use the old one.
                self.client.connection_pool.disconnect(inuse_connections=False)
            error_type = RedisFull if isinstance(error, OutOfMemoryError) else Unavailable
            raise error_type(f"cannot use Redis at {self.address}: {_describe_error(error)}") from None

    def close(self) -> None:
        self.client.close()


def _describe_error(error: Exception) -> str:
    # The error for an unknown command echoes its arguments, including the password of AUTH.
    text = str(error).partition(", with args beginning with")[0]
    if isinstance(error, MasterNotFoundError):
        # The message contains the repr of each Sentinel's client, with all its options.
        return re.sub(r"<redis\..*?\)> - ", "a Sentinel: ", text)
    if "reset by peer" in text or "EOF occurred" in text:
        return f"{text}; it has stopped, or expects TLS (rediss://) or a client certificate"
    if "unexpected symbol near '#'" in text:
        # The scripts start with "#!lua", which requires Redis 7.
        return "it is older than version 7; sidstream needs Redis 7 or later, or Valkey"
    if isinstance(error, OutOfMemoryError):
        return _OUT_OF_MEMORY_HINT
    if isinstance(error, ReadOnlyError):
        return "it is a read-only replica; a failover may be under way, or redis.url must name the primary"
    if isinstance(error, MovedError):
        return "it is part of a Cluster; set redis.cluster"
    return text


def _connect_through_sentinel(
    url: str, sentinels: Sequence[str], credentials: dict[str, Any], options: dict[str, Any]
) -> Any:
    """Return a client for the primary whose Sentinel service name is the host of `url`."""
    url_components = urlsplit(url)
    url_options = {
        key: value for key, value in parse_url(url).items() if key not in ("host", "port", "connection_class")
    }
    tls_options = {key: value for key, value in url_options.items() if key.startswith("ssl_")}
    if url_components.scheme == "rediss":
        options = options | tls_options | {"ssl": True}
    sentinel_urls = (urlsplit(f"//{address}") for address in sentinels)
    addresses = [(address.hostname or "", address.port or _SENTINEL_PORT) for address in sentinel_urls]
    sentinel = redis.Sentinel(addresses, sentinel_kwargs=options | credentials)
    return sentinel.master_for(url_components.netloc.rpartition("@")[2], **options | url_options)
