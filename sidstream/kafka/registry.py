"""Fetch schemas from a Schema Registry with Confluent's API."""

import re
import time
from collections.abc import Callable, Container
from functools import partial
from http import HTTPStatus
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from sidstream.errors import InvalidInput, Unavailable
from sidstream.extras import require_extra
from sidstream.kafka.tls import allow_private_ca
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.format import RecordPart, SchemaId, SchemaReader
from sidstream.settings import InputSettings

with require_extra("registry"):
    from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError

    from sidstream.serde.input.avro import AvroReader
    from sidstream.serde.input.protobuf import ProtobufReader

# The registry's own code for an id that it does not have. A bare 404 may come from a proxy or a wrong path.
_SCHEMA_NOT_FOUND = 40403
_SUBJECT_NOT_FOUND = 40401
_CONTEXT_PREFIX = re.compile(r":\.[^:]*:")
# Schema ids are int32. A registry responds to a larger one with a bare 404.
_MAX_SCHEMA_ID = 2**31 - 1
# A registry node may replicate a new schema only after its first record was produced.
_REPLICATION_LAG_SECONDS = 2
# At most one miss in this interval waits for replication, so that many foreign records do not slow the stream.
_WAIT_INTERVAL_SECONDS = 60


class SchemaRegistry:
    """Fetches each schema once, so an outage blocks only the first record of a new schema."""

    def __init__(self, settings: InputSettings, topic: str, dimension: int | None, timeout_seconds: float) -> None:
        """`topic` determines the subjects. `dimension`, if known, speeds up reading Avro arrays."""
        assert settings.registry_url is not None
        url = urlsplit(settings.registry_url.get_secret_value())
        # The HTTP library logs each URL, so the credentials are passed separately.
        self._address = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        options = {
            "url": self._address,
            "basic.auth.user.info": url.username and unquote(f"{url.username}:{url.password or ''}"),
            "ssl.ca.location": settings.registry_cafile,
            "ssl.certificate.location": settings.registry_certfile,
            "ssl.key.location": settings.registry_keyfile,
        }
        config = {name: str(value) for name, value in options.items() if value}
        try:
            self._client = SchemaRegistryClient(config | {"timeout": timeout_seconds, "max.retries": 0})
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot use input.registry_cafile, _certfile or _keyfile: {error}") from None
        allow_private_ca(self._client._rest_client.verify)
        self._topic = topic
        self._vector_name = settings.vector_field.rpartition(".")[2]
        self._dimension = dimension
        self._readers: dict[tuple[SchemaId, RecordPart], SchemaReader | None] = {}
        self._last_miss: tuple[SchemaId, str] | None = None
        self._last_miss_time = -float("inf")
        self._last_wait_time = -float("inf")

    def get_schema_reader(self, schema_id: SchemaId, part: RecordPart) -> SchemaReader | None:
        """Return the deserializer of a key's or a value's schema, or None for a JSON Schema.

        Raises:
            InvalidEvent: if the registry has no such schema.
            Unavailable: if the registry is unreachable or fails.
        """
        if (schema_id, part) not in self._readers:
            self._readers[schema_id, part] = self._create_reader(schema_id, f"{self._topic}-{part}")
        return self._readers[schema_id, part]

    def _create_reader(self, schema_id: SchemaId, subject: str) -> SchemaReader | None:
        schema = self._wait_for_schema(schema_id, subject)
        if schema.schema_type == "JSON":
            return None
        texts: dict[str, str] = {}
        if schema.references:
            self._add_references(schema, self._find_qualified_subject(schema_id, subject), texts)
        texts[f"schema-{schema_id}"] = schema.schema_str
        try:
            if schema.schema_type == "PROTOBUF":
                return ProtobufReader(texts)
            return AvroReader(list(texts.values()), self._vector_name, self._dimension)
        except Exception as error:  # noqa: BLE001 (no I/O here, and the parsers have no common error)
            hint = "; the registry must serve format=serialized" if schema.schema_type == "PROTOBUF" else ""
            return partial(_reject_record, f"schema {schema_id} cannot be parsed ({error!s:.120}){hint}")

    def _wait_for_schema(self, schema_id: SchemaId, subject: str) -> Any:
        if (
            schema_id,
            subject,
        ) != self._last_miss or time.monotonic() - self._last_miss_time > _REPLICATION_LAG_SECONDS:
            schema = self._fetch_schema(schema_id, subject)
            if schema is None and time.monotonic() - self._last_wait_time > _WAIT_INTERVAL_SECONDS:
                time.sleep(_REPLICATION_LAG_SECONDS)
                schema = self._fetch_schema(schema_id, subject)
                self._last_wait_time = time.monotonic()
            if schema is not None:
                return schema
            self._last_miss = (schema_id, subject)
            self._last_miss_time = time.monotonic()
        _reject_record(f"the registry at {self._address} has no schema {schema_id}; check input.registry_url")

    def _fetch_schema(self, schema_id: SchemaId, subject: str) -> Any:
        """Return the schema, or None if the registry has none. Only Protobuf has a `serialized` format."""
        if not isinstance(schema_id, int):
            request = partial(self._client.get_schema_by_guid, str(schema_id), "serialized")
            return self._send_request(request, {_SCHEMA_NOT_FOUND})
        if schema_id > _MAX_SCHEMA_ID:
            return None
        # Ids are unique only within a context, which the registry finds by the subject. With a subject name
        # strategy other than the topic's, some registries find the id only without a subject.
        request = partial(self._client.get_schema, schema_id, fmt="serialized")
        schema = self._send_request(partial(request, subject_name=subject), {_SCHEMA_NOT_FOUND, _SUBJECT_NOT_FOUND})
        return schema or self._send_request(request, {_SCHEMA_NOT_FOUND})

    def _find_qualified_subject(self, schema_id: SchemaId, subject: str) -> str:
        """Return a subject of the schema, with the prefix `:.context:` unless it is in the default context."""
        if not isinstance(schema_id, int):
            return subject
        request = partial(self._client.get_schema_versions, schema_id, subject, deleted=True)
        # A registry without this endpoint has no contexts either.
        versions = self._send_request(request, {_SCHEMA_NOT_FOUND, _SUBJECT_NOT_FOUND, HTTPStatus.NOT_FOUND})
        return versions[0].subject if versions else subject

    def _add_references(self, schema: Any, subject: str, texts: dict[str, str]) -> None:
        """Add the transitive references of `schema`, registered under `subject`, to `texts` in dependency order."""
        context = match[0] if (match := _CONTEXT_PREFIX.match(subject)) else ""
        for reference in schema.references or ():
            if reference.name in texts:
                continue
            # An unqualified reference is in the context of the schema that refers to it.
            target = reference.subject if _CONTEXT_PREFIX.match(reference.subject) else context + reference.subject
            version = self._send_request(partial(self._client.get_version, target, reference.version, deleted=True))
            # Some registries serve the serialized format only by id.
            referenced = self._send_request(partial(self._client.get_schema, version.schema_id, target, "serialized"))
            self._add_references(referenced, version.subject or target, texts)
            texts[reference.name] = referenced.schema_str

    def _send_request(self, request: Callable[[], Any], not_found_codes: Container[int] = ()) -> Any:
        """Return the response, or None for an error code in `not_found_codes`. Raises Unavailable otherwise."""
        try:
            response = request()
            if getattr(response, "schema_str", True):
                return response
            cause = "its response holds no schema"
        except SchemaRegistryError as error:
            if error.error_code in not_found_codes:
                return None
            # The response body is omitted, because a proxy may echo the credentials in it.
            cause = f"HTTP status {error.http_status_code}; check the address and login in input.registry_url"
        except Exception as error:  # noqa: BLE001 (a failed request is never the record's fault)
            cause = f"{type(error).__name__}: {error}"
        # The client caches even a response that holds no schema.
        self._client.clear_caches()
        raise Unavailable(f"cannot use the Schema Registry at {self._address}: {cause}")


def _reject_record(detail: str, _payload: bytes = b"") -> NoReturn:
    raise InvalidEvent(Reason.UNKNOWN_SCHEMA, detail)
