"""Every use of kafka-python's internals. Review this file when the pinned version of kafka-python changes.

Its sections are connections, the receive path, protocol requests without a public method, and the consumer.
"""

import gzip
import io
import ssl
import struct
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import IO, Any, NamedTuple

import crc32c
import lz4.frame  # type: ignore[import-untyped]
import zstandard
from kafka import OffsetAndMetadata, TopicPartition, codec, errors
from kafka.consumer.fetcher import Fetcher
from kafka.net import KafkaConnectionManager, NetworkSelector
from kafka.net.compat import KafkaNetClient
from kafka.protocol.consumer import OffsetForLeaderEpochRequest
from kafka.protocol.metadata import MetadataRequest
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.producer import ProduceRequest
from kafka.record.default_records import DefaultRecordBatch
from kafka.record.legacy_records import LegacyRecordBatch

from sidstream.kafka.errors import describe_rejection, raise_for_error_code
from sidstream.serde.packed import BatchHeader, BatchSlice, count_records, split_batch
from sidstream.serde.records import Headers, Record

# A broker that is starting or stopping may close a connection once or twice.
_MAX_REJECTIONS = 3
# The bootstrap timeout is divided among at most this many addresses, so that each has time for TLS and SASL.
_MAX_TIMEOUT_DIVISOR = 3
_IDLE_SECONDS = 1
_SIZE_PREFIX_BYTES = 4
# Shorter reads return `bytes`, which the parser needs for headers and SASL responses.
_MIN_ZERO_COPY_BYTES = 1 << 16
# A poll ends soon after this many decompressed bytes.
_POLL_BYTES = 16 << 20
# A poll with fewer bytes has caught up with the producers.
_CAUGHT_UP_BYTES = 512 << 10
# A batch that decompresses to more bytes is read record by record.
_MAX_SLICE_BYTES = 2 << 20
# These fields have the same offsets in every batch format.
_LENGTH_FIELD = slice(8, 12)
_MAGIC_OFFSET = 16


# Connections


def connect_client(failed_addresses: set[tuple[str, int]], **config: Any) -> Any:
    """Return a bootstrapped network client. This is the `kafka_client` factory of every kafka-python client.

    Args:
        failed_addresses: Bootstrap addresses to try last. Clients share the set, so that only the first
            waits for an unresponsive broker.
        config: kafka-python's client configuration.
    """
    selector = NetworkSelector(**config)
    manager = _ConnectionManager(selector, failed_addresses, **config)
    client = KafkaNetClient(selector, manager)
    try:
        if token_provider := config.get("sasl_oauth_token_provider"):
            # During the SASL exchange, its failure would look like a broker failure.
            token_provider.token()
        manager.bootstrap(config["bootstrap_timeout_ms"])
    except BaseException:
        manager.close()
        selector.close()
        raise
    return client


class _ConnectionManager(KafkaConnectionManager):  # type: ignore[misc]
    """The base class reports every bootstrap failure as a timeout, and one unresponsive broker can use it up."""

    def __init__(self, net: Any, failed_addresses: set[tuple[str, int]], **config: Any) -> None:
        super().__init__(net, **config)
        self._failed_addresses = failed_addresses
        self._bootstrap_nodes = self.cluster.bootstrap_brokers()
        self._rejection_counts: Counter[str] = Counter()
        self._rejection_message = ""
        self._outage_message = ""
        self.cluster.config["allow_auto_create_topics"] = False
        self.cluster.bootstrap_brokers = self._select_bootstrap_nodes

    def bootstrap(self, timeout_ms: int) -> None:
        """Wait for brokers that are down, but fail fast if all of them keep rejecting this client."""
        try:
            super().bootstrap(timeout_ms, refresh=False)
        except errors.KafkaTimeoutError:
            if cause := self._rejection_message or self._outage_message:
                raise ConnectionError(cause) from None
            raise

    def get_connection(self, node_id: Any, *arguments: Any, **options: Any) -> Any:
        is_new = node_id not in self._conns
        timeout_seconds = self.config["request_timeout_ms"] / 1000
        rejection_counts = (self._rejection_counts[node.node_id] for node in self._bootstrap_nodes)
        if not self.bootstrapped and min(rejection_counts) >= _MAX_REJECTIONS:
            raise errors.KafkaTimeoutError
        connection = super().get_connection(node_id, *arguments, **options)
        if not self.bootstrapped:
            timeout_seconds /= min(len(self._bootstrap_nodes), _MAX_TIMEOUT_DIVISOR)
            connection.close_future.add_errback(self._record_failure, connection)
        if is_new:
            # The base class's timeout excludes the TLS handshake.
            self._net.call_later(timeout_seconds, lambda: self._abort_handshake(connection))
        return connection

    async def _build_transport(self, *arguments: Any, **options: Any) -> Any:
        transport = await super()._build_transport(*arguments, **options)
        transport._read_from_sock = MethodType(_receive_responses, transport)
        return transport

    def _abort_handshake(self, connection: Any) -> None:
        if connection.initializing:
            connection.close(errors.KafkaTimeoutError())

    def _select_bootstrap_nodes(self) -> list[Any]:
        """Return the nodes that have not failed yet, or all nodes once each has failed."""
        untried = [node for node in self._bootstrap_nodes if (node.host, node.port) not in self._failed_addresses]
        if not untried:
            self._failed_addresses.clear()
        return untried or self._bootstrap_nodes

    def _record_failure(self, connection: Any, error: Exception) -> None:
        message = str(error.args[0]) if error.args else type(error).__name__
        node = self.cluster.broker_metadata(connection.node_id)
        self._failed_addresses.add((node.host, node.port))
        if isinstance(error, errors.KafkaTimeoutError | errors.RequestTimedOutError):
            return
        if connection.parser is None and not message.startswith("Handshake failed"):
            self._outage_message = message
            return
        self._rejection_counts[connection.node_id] += 1
        during_sasl = bool(connection.sasl_enabled and connection.broker_version_data and connection.parser)
        self._rejection_message = describe_rejection(self.config, message, during_sasl)


# The receive path


async def _receive_responses(transport: Any) -> None:
    """Replace `transport._read_from_sock`, which reads 4 kB at a time and copies each response six times.

    Receiving into one buffer makes a stream of JSON records about 20% faster end to end.
    """
    connection = transport.get_protocol()
    connection.parser.__class__ = _FrameParser
    reader = _FrameReader(transport._sock, connection.parser)
    while transport.is_reading():
        await transport._net.wait_read(transport._sock)
        try:
            for frame in reader.read_frames():
                transport.last_read = time.monotonic()
                connection.data_received(frame)
                if transport.is_closing():
                    return
        except errors.KafkaError as error:
            transport.abort(error=error)
            return


class _FrameReader:
    """Splits a non-blocking socket's bytes into size-prefixed frames."""

    def __init__(self, sock: Any, parser: Any) -> None:
        self._socket = sock
        self._parser = parser
        self._buffer = memoryview(bytearray(_SIZE_PREFIX_BYTES))
        # None until the current frame's size prefix has arrived.
        self._frame_size: int | None = None
        self._received_bytes = 0

    def read_frames(self) -> Iterator[memoryview]:
        """Yield each complete frame. The next iteration overwrites it."""
        while self._fill_buffer(_SIZE_PREFIX_BYTES if self._frame_size is None else self._frame_size):
            size = self._frame_size
            self._frame_size = None
            self._received_bytes = 0
            if size is not None:
                yield self._buffer[:size]
                continue
            self._frame_size = size = int.from_bytes(self._buffer[:_SIZE_PREFIX_BYTES], signed=True)
            self._parser._validate_frame_size(size)
            if size > len(self._buffer):
                self._buffer = memoryview(bytearray(size + size // 8))

    def _fill_buffer(self, size: int) -> bool:
        """Receive until the buffer holds `size` bytes. Return False if the socket would block first."""
        while self._received_bytes < size:
            try:
                count = self._socket.recv_into(self._buffer[self._received_bytes : size])
            except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
                return False
            except OSError as error:
                raise errors.KafkaConnectionError(error) from None
            if not count:
                raise errors.KafkaConnectionError("socket disconnected")
            self._received_bytes += count
        return True


class _FrameParser(KafkaProtocol):  # type: ignore[misc]
    def receive_bytes(self, frame: memoryview) -> list[Any]:
        return [self._process_response(_FrameFile(frame))]


class _FrameFile:
    """The file methods that the parser calls, without copies. The parser copies every field that it keeps."""

    def __init__(self, frame: memoryview) -> None:
        self._frame = frame
        self._offset = 0

    def read(self, size: int | None = None) -> bytes | memoryview:
        chunk = self._frame[self._offset :][:size]
        self._offset += len(chunk)
        return chunk if len(chunk) >= _MIN_ZERO_COPY_BYTES else bytes(chunk)

    def seek(self, offset: int) -> None:
        self._offset = offset

    def tell(self) -> int:
        return self._offset


# Protocol requests


class ProduceClient:
    """Sends one encoded record batch per produce request, on the caller's thread.

    KafkaProducer chooses batch boundaries itself, and a later batch can succeed after an earlier one has
    expired. That would leave a gap in the SID topic.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        client = config["kafka_client"](**config)
        self._timeout_ms = config["request_timeout_ms"]
        self._selector = client._net
        self._manager = client._manager
        self._last_used = time.monotonic()

    def send_batch(self, partition: TopicPartition, batch: bytes) -> int:
        """Write `batch` with acks=all, and return its base offset.

        Raises:
            KafkaError: if the request fails or the broker returns an error code.
        """
        now = time.monotonic()
        if now - self._last_used > _IDLE_SECONDS:
            # Brokers close idle connections, and nothing polls the socket between two calls.
            self._selector.poll(timeout_ms=0)
            self._selector.drain()
        self._last_used = now
        topic_data = ProduceRequest.TopicProduceData
        records = topic_data.PartitionProduceData(index=partition.partition, records=batch)
        request = ProduceRequest(
            transactional_id=None,
            acks=-1,
            timeout_ms=self._timeout_ms,
            topic_data=[topic_data(name=partition.topic, partition_data=[records])],
            min_version=3,
            max_version=9,
        )
        response = self._manager.run(self._send_to_leader, partition, request)
        result = response.responses[0].partition_responses[0]
        raise_for_error_code(result.error_code)
        return result.base_offset

    def close(self) -> None:
        self._manager.close()
        self._selector.close()

    async def _send_to_leader(self, partition: TopicPartition, request: Any) -> Any:
        cluster = self._manager.cluster
        if cluster.leader_for_partition(partition) is None:
            cluster.add_topic(partition.topic)
            await self._manager.wait_for(cluster.request_update(), self._timeout_ms)
        leader = cluster.leader_for_partition(partition)
        if leader is None or leader < 0:
            raise errors.LeaderNotAvailableError(f"partition {partition.partition}")
        connection = await self._manager.get_connection(leader)
        # While a quota throttles the connection (KIP-219), the library fails every send.
        while connection.connected and connection.paused:
            await self._selector.sleep(0.02)
        return await connection.send_request(request)


def get_broker_version(admin: Any) -> tuple[int, ...]:
    return admin._manager.broker_version


def get_broker_ids(admin: Any) -> list[int]:
    return [node.node_id for node in admin._manager.cluster.brokers()]


def has_topic_metadata(admin: Any, broker_id: int, topic: str) -> bool:
    """Return whether this particular broker knows `topic`."""
    topics = [MetadataRequest.MetadataRequestTopic(name=topic)]
    request = MetadataRequest(topics=topics, allow_auto_topic_creation=False)
    return not admin._manager.run(admin._manager.send, request, broker_id).topics[0].error_code


def fetch_epoch_end_offset(admin: Any, leader_id: int, partition: TopicPartition, leader_epoch: int) -> int:
    """Return the offset at which `leader_epoch` ended in `partition`, or 0 if the leader does not know it."""
    query = OffsetForLeaderEpochRequest.OffsetForLeaderTopic.OffsetForLeaderPartition(
        partition=partition.partition, current_leader_epoch=-1, leader_epoch=leader_epoch
    )
    request = OffsetForLeaderEpochRequest(replica_id=-1, topics=[(partition.topic, [query])])
    result = admin._manager.run(admin._manager.send, request, leader_id).topics[0].partitions[0]
    raise_for_error_code(result.error_code)
    return max(result.end_offset, 0)


# The consumer


def seek_with_epoch(consumer: Any, partition: TopicPartition, offset: int, leader_epoch: int) -> None:
    """Like `KafkaConsumer.seek`, which drops the leader epoch and with it the detection of log truncation."""
    consumer._subscription.seek(partition, OffsetAndMetadata(offset, "", leader_epoch))


def get_leader_epoch(consumer: Any, partition: TopicPartition) -> int:
    """Return the leader epoch of the consumer's position, or -1 if it is unknown."""
    return consumer._subscription.position(partition).leader_epoch


def install_bounded_fetcher(consumer: Any) -> None:
    """Make `consumer.poll` use bounded memory, and return the chunks of a `PackedRecords` instead of records."""
    consumer._fetcher.__class__ = _Fetcher


class _Batch(DefaultRecordBatch):  # type: ignore[misc]
    """A format 2 record batch that is neither copied nor decompressed whole."""

    def __init__(self, data: memoryview) -> None:
        super().__init__(data[: self.HEADER_STRUCT.size])
        # The base class would copy `data`.
        self._buffer = data

    def validate_crc(self) -> bool:
        # Reacquiring the GIL can cost far more than the checksum.
        return bool(self.crc == crc32c.crc32c(self._buffer[self.ATTRIBUTES_OFFSET :], gil_release_mode=0))

    def iter_chunks(self, partition: int) -> Iterator[tuple[BatchSlice, int]]:
        """Yield the batch as one slice or, if large or sparse, as one slice per record, with byte sizes.

        Raises:
            CorruptRecordError: if the batch cannot be decompressed or split into records.
        """
        is_log_append_time = self.timestamp_type == self.LOG_APPEND_TIME
        count = self.records_count
        timestamp = self.max_timestamp if is_log_append_time else self.first_timestamp
        header = BatchHeader(partition, self.base_offset, timestamp, is_log_append_time)
        data = self._buffer[self.HEADER_STRUCT.size :]
        try:
            # Log compaction leaves gaps between the offsets of a batch.
            if 0 < count == self.last_offset_delta + 1:
                payload = self._open_decompressed(data).read(_MAX_SLICE_BYTES) if self.compression_type else data
                if len(payload) < _MAX_SLICE_BYTES:
                    yield BatchSlice(header, payload, 0, count), len(payload)
                    return
            for batch_slice in split_batch(header, self._open_decompressed(data), count):
                yield batch_slice, len(batch_slice.data)
        except Exception as error:  # noqa: BLE001 (each codec has errors of its own)
            # The broker validates each batch on append, so this is corruption, not invalid input.
            raise errors.CorruptRecordError(f"batch at offset {self.base_offset}: {error!r}") from None

    def _open_decompressed(self, data: memoryview) -> IO[bytes]:
        compressed = io.BytesIO(data)
        if self.compression_type == self.CODEC_NONE:
            return compressed
        if self.compression_type == self.CODEC_SNAPPY:
            # Snappy's compression ratio is at most 22, which bounds the memory.
            return io.BytesIO(codec.snappy_decode(compressed.getvalue()))
        openers: dict[int, Any] = {
            self.CODEC_GZIP: gzip.open,
            self.CODEC_LZ4: lz4.frame.open,
            self.CODEC_ZSTD: lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
        }
        return io.BufferedReader(openers[self.compression_type](compressed), 1 << 16)


class _Fetcher(Fetcher):  # type: ignore[misc]
    """Limits a poll by bytes, and leaves records packed.

    The base class decompresses a batch whole, limits a poll by record count alone, and fails permanently on a
    header name that is not UTF-8. A broker checks only the compressed size, so any producer could stop the stream.
    """

    class PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
        """One partition's records in one fetch response. The fetcher sets `byte_budget` before each `take`."""

        next_fetch_offset: int

        def _maybe_skip_record(self, _: Any) -> bool:
            return False

        def take(self, limit: int) -> list[BatchSlice | Record]:
            self._maybe_raise_next_inline_exception()
            chunks = []
            byte_limit = self.bytes_read + self.byte_budget
            self._remaining_records = limit
            try:
                for chunk in self.record_iterator:
                    chunks.append(chunk)
                    self._remaining_records -= count_records(chunk)
                    if not self._remaining_records or self.bytes_read >= byte_limit:
                        break
                else:
                    self.drain()
            except errors.KafkaError as error:
                if not chunks:
                    raise
                self._next_inline_exception = error
            self.records_read += limit - self._remaining_records
            return chunks

        def _unpack_records(self, topic_partition: Any, fetched: Any, *_: Any) -> Iterator[BatchSlice | Record]:
            for batch in _iter_batches(memoryview(fetched._buffer)):
                if not batch.validate_crc():
                    raise errors.CorruptRecordError(f"batch at offset {batch.base_offset} fails its checksum")
                if isinstance(batch, LegacyRecordBatch):
                    yield from self._unpack_legacy(topic_partition, batch)
                    continue
                self.leader_epoch = batch.leader_epoch
                if self._is_committed_data(batch):
                    for chunk, size in batch.iter_chunks(topic_partition.partition):
                        self.bytes_read += size
                        yield from self._iter_unread(chunk)
                self.next_fetch_offset = max(self.next_fetch_offset, batch.next_offset)

        def _iter_unread(self, chunk: BatchSlice | Record) -> Iterator[BatchSlice | Record]:
            """Yield the records at or after `next_fetch_offset`, split at the poll's record limit."""
            if isinstance(chunk, BatchSlice):
                base = chunk.header.base_offset
                while (start := max(self.next_fetch_offset - base, 0)) < chunk.end:
                    end = min(start + self._remaining_records, chunk.end)
                    self.next_fetch_offset = base + end
                    yield BatchSlice(chunk.header, chunk.data, start, end)
            elif chunk.offset >= self.next_fetch_offset:
                self.next_fetch_offset = chunk.offset + 1
                yield chunk

        def _unpack_legacy(self, topic_partition: Any, batch: Any) -> Iterator[BatchSlice | Record]:
            """Read message formats 0 and 1 (before Kafka 0.11), which an old topic may still hold."""
            for record in batch:
                self.bytes_read += record.size_in_bytes
                timestamp = -1 if record.timestamp is None else record.timestamp
                legacy = _LegacyRecord(topic_partition.partition, record.offset, timestamp, record.key, record.value)
                yield from self._iter_unread(legacy)

        def _is_committed_data(self, batch: _Batch) -> bool:
            if not batch.is_transactional:
                return not batch.is_control_batch
            self._consume_aborted_transactions_up_to(batch.last_offset)
            if not batch.is_control_batch:
                return batch.producer_id not in self.aborted_producer_ids
            # Log compaction leaves empty control batches, on which the base class raises (KAFKA-7467).
            if batch.records_count and self._contains_abort_marker(DefaultRecordBatch(batch._buffer)):
                self.aborted_producer_ids.discard(batch.producer_id)
            return False

    def fetched_records(self, *arguments: Any, **options: Any) -> Any:
        self._byte_budget = _POLL_BYTES
        records, has_more = super().fetched_records(*arguments, **options)
        # The consumer prefetches unless `has_more`. At a low input rate that fetch would return at once with
        # the first few records, and the next records would wait for a whole further batch.
        return records, has_more or (bool(records) and _POLL_BYTES - self._byte_budget < _CAUGHT_UP_BYTES)

    def _append(self, drained: Any, partition_records: Any, max_records: int, update_offsets: bool) -> int:
        if partition_records.leader_epoch < 0 and self._subscriptions.is_fetchable(partition_records.topic_partition):
            # An empty fetch would make the library forget the epoch, and so miss a truncation.
            partition_records.leader_epoch = self._subscriptions.position(
                partition_records.topic_partition
            ).leader_epoch
        partition_records.byte_budget = self._byte_budget
        bytes_before = partition_records.bytes_read
        records_before = partition_records.records_read
        super()._append(drained, partition_records, max_records, update_offsets)
        self._byte_budget -= partition_records.bytes_read - bytes_before
        # Returning `max_records` makes the caller end the poll.
        return partition_records.records_read - records_before if self._byte_budget > 0 else max_records


class _LegacyRecord(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers = ()


def _iter_batches(data: memoryview) -> Iterator[Any]:
    """Yield the complete batches in `data`. A fetch response may end with a partial one."""
    while len(data) > _MAGIC_OFFSET and (size := _LENGTH_FIELD.stop + int.from_bytes(data[_LENGTH_FIELD])) <= len(data):
        magic = data[_MAGIC_OFFSET]
        batch, data = data[:size], data[size:]
        try:
            yield _Batch(batch) if magic > 1 else LegacyRecordBatch(batch, magic)
        except struct.error, AssertionError:
            raise errors.CorruptRecordError(f"a batch of {size} bytes has no valid header") from None
