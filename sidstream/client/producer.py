"""The producer of embedding and attribute records for an index's input topic."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
from kafka.partitioner import murmur2
from numpy.typing import ArrayLike

from sidstream.client.arguments import ItemId, encode_record_keys, normalize_item_ids
from sidstream.client.attribute_rows import Attributes, encode_attribute_rows
from sidstream.errors import InvalidInput, Unavailable
from sidstream.kafka import open_broker
from sidstream.kafka.broker import Broker, append_in_batches, ensure_topic
from sidstream.serde.records import (
    AS_OF_HEADER,
    ATTRIBUTES_HEADER,
    EXACT_BINARY_CONTENT_TYPE,
    OP_HEADER,
    Headers,
    Message,
)
from sidstream.serde.vectors import check_rows, to_matrix
from sidstream.settings import Settings, create_settings, resolve_settings

_VALUES_PER_CHUNK = 1 << 22
_ATTRIBUTE_RECORDS_PER_CHUNK = 1 << 15
_METADATA_MAX_AGE_SECONDS = 60


class Producer:
    """Each call blocks until Kafka has acknowledged every record, so send items in batches."""

    def __init__(
        self, bootstrap_servers: str = "localhost:9092", index: str = "default", *, model: str | None = None
    ) -> None:
        self._init_from_settings(create_settings(index, bootstrap_servers, model=model))

    @classmethod
    def from_settings(cls, settings: Settings | Path | str | None = None) -> Self:
        """Create a producer from the `SIDSTREAM_` environment variables and, if `settings` is a path, a TOML file."""
        producer = cls.__new__(cls)
        producer._init_from_settings(resolve_settings(settings))
        return producer

    def send(
        self,
        item_ids: Iterable[ItemId],
        vectors: ArrayLike,
        *,
        attributes: Attributes | None = None,
        as_of_ms: int | None = None,
    ) -> None:
        """Upsert items: add new ones, and replace the embeddings of existing ones.

        Args:
            item_ids: One id for each row of `vectors`.
            vectors: [items, dimension].
            attributes: A column for each attribute name, a data frame, or one dict for each item. None and NaN
                unset an attribute. Attributes that are not named keep their values.
            as_of_ms: Marks the records as coming from a dump that began at this time, in milliseconds since
                1970. The writer skips those whose item has had an event since.

        Raises:
            InvalidInput: if any id, vector or attribute is invalid, in which case nothing is sent.
        """
        self._send_vectors(item_ids, vectors, attributes, _create_sync_headers(as_of_ms))

    def update(
        self,
        item_ids: Iterable[ItemId],
        vectors: ArrayLike | None = None,
        *,
        attributes: Attributes | None = None,
        as_of_ms: int | None = None,
    ) -> None:
        """As `send`, but `vectors` is optional, and the writer skips items that are not live, so none is added."""
        extra_headers = [(OP_HEADER, b"update"), *_create_sync_headers(as_of_ms)]
        if vectors is not None:
            self._send_vectors(item_ids, vectors, attributes, extra_headers)
            return
        if attributes is None:
            raise InvalidInput("update needs `vectors`, `attributes` or both")
        normalized_ids = normalize_item_ids(item_ids)
        keys = encode_record_keys(normalized_ids)
        objects = encode_attribute_rows(attributes, normalized_ids, self._settings.index.attributes)
        headers = [*self._create_base_headers(), *extra_headers]
        for chunk in batched(zip(keys, objects, strict=True), _ATTRIBUTE_RECORDS_PER_CHUNK, strict=False):
            # The value is empty rather than None, which would delete the item.
            self.send_records(Message(key, b"", _add_attributes(headers, data)) for key, data in chunk if data)

    def delete(self, item_ids: Iterable[ItemId], *, as_of_ms: int | None = None) -> None:
        """Delete items, which keep their SIDs. `as_of_ms` is as in `send`."""
        headers = [*self._create_base_headers(), *_create_sync_headers(as_of_ms)]
        self.send_records(Message(key, None, headers) for key in encode_record_keys(item_ids))

    def _send_vectors(
        self, item_ids: Iterable[ItemId], vectors: ArrayLike, attributes: Attributes | None, extra_headers: Headers
    ) -> None:
        index_settings = self._settings.index
        normalized_ids = normalize_item_ids(item_ids)
        if not normalized_ids and not np.size(vectors):
            return
        matrix = to_matrix(vectors)
        keys = encode_record_keys(normalized_ids)
        check_rows(matrix, normalized_ids)
        if index_settings.dimension not in (None, matrix.shape[1]):
            raise InvalidInput(
                f"the vectors have {matrix.shape[1]} values, but index.dimension is {index_settings.dimension}"
            )
        objects = encode_attribute_rows(attributes, normalized_ids, index_settings.attributes)
        headers = [
            *self._create_base_headers(),
            *extra_headers,
            *([("model", index_settings.model.encode())] if index_settings.model else []),
        ]
        chunk_size = max(_VALUES_PER_CHUNK // matrix.shape[1], 1)
        for start in range(0, len(keys), chunk_size):
            chunk = slice(start, start + chunk_size)
            records = zip(keys[chunk], np.asarray(matrix[chunk], "<f4"), objects[chunk], strict=True)
            self.send_records(
                Message(key, row.tobytes(), _add_attributes(headers, data) if data else headers)
                for key, row, data in records
            )

    def send_records(self, messages: Iterable[Message]) -> None:
        """Send `messages` to the partitions that Java's default partitioner would choose."""
        messages_by_partition: dict[int, list[Message]] = defaultdict(list)
        partition_count = self._get_partition_count()
        for message in messages:
            partition = (
                (murmur2(message.key) & 0x7FFFFFFF) % partition_count if partition_count > 1 and message.key else 0
            )
            messages_by_partition[partition].append(message)
        for partition, unsent_messages in messages_by_partition.items():
            # Starts at the first failure, because detecting an unresponsive partition leader takes a full timeout.
            deadline = None
            while unsent_messages:
                try:
                    for _, sent_count in append_in_batches(self._broker, self.topic, partition, unsent_messages.copy()):
                        del unsent_messages[:sent_count]
                        deadline = None
                except Unavailable:
                    # Retrying is safe, because duplicate records are idempotent.
                    deadline = deadline or time.monotonic() + self._broker.timeout_seconds
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.2)

    def close(self) -> None:
        self._broker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _init_from_settings(self, settings: Settings) -> None:
        self._settings = settings
        self.topic = settings.get_topic("embeddings")
        self._broker: Broker = open_broker(settings.kafka)
        self._partition_count = 0
        self._metadata_fetched_at = -float("inf")

    def _create_base_headers(self) -> Headers:
        if self._settings.input.envelope or self._settings.input.registry_url:
            raise InvalidInput(
                f"topic {self.topic} has another system's format (input.envelope or input.registry_url), and its "
                "other consumers could not read our records; change the items at their source"
            )
        return [("content-type", EXACT_BINARY_CONTENT_TYPE)]

    def _get_partition_count(self) -> int:
        if time.monotonic() - self._metadata_fetched_at > _METADATA_MAX_AGE_SECONDS:
            # During a broker failure, use the cached count if there is one.
            with suppress(Unavailable) if self._partition_count else nullcontext():
                info = ensure_topic(self._broker, self.topic, self._settings.kafka.input_partitions)
                self._partition_count = len(info.end_offsets)
                self._metadata_fetched_at = time.monotonic()
        return self._partition_count


def _add_attributes(headers: Headers, json_object: bytes) -> Headers:
    return [*headers, (ATTRIBUTES_HEADER, json_object)]


def _create_sync_headers(as_of_ms: int | None) -> Headers:
    if as_of_ms is not None and as_of_ms < 0:
        raise InvalidInput(f"as_of_ms must not be negative, but is {as_of_ms}")
    return [] if as_of_ms is None else [(AS_OF_HEADER, b"%d" % as_of_ms)]
