"""Proxies on loopback ports: one address for a Redis that fails over, and brokers that can be partitioned."""

import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

from kafka.record import MemoryRecords

from sidstream.demo.processes import reserve_port
from tests.servers import KafkaCluster

_PRODUCE = b"\0\0"
_BROKER_SETTINGS = {
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT",
    # A quota then allows a burst of one second's worth, not ten.
    "quota.window.num": 2,
}


class Proxy(ExitStack):
    """Forwards each new connection to the port that `target()` returns at that time."""

    def __init__(self, target):
        super().__init__()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = target
        self.port = self._listener.getsockname()[1]
        self._clients = set()
        self._is_blocked = False
        self.callback(self.block_connections)
        self.callback(_close_socket, self._listener)
        _start_thread(self._accept_connections)

    def block_connections(self):
        self._is_blocked = True
        for client in self._clients.copy():
            _close_socket(client)

    def allow_connections(self):
        self._is_blocked = False

    def forward(self, client, server):
        _start_thread(_copy_stream, server, client)
        _copy_stream(client, server)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                _start_thread(self._serve_connection, self._listener.accept()[0])

    def _serve_connection(self, client):
        self._clients.add(client)
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target())) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError):
                if not self._is_blocked:
                    self.forward(client, server)
            _close_socket(server)
        self._clients.remove(client)
        _close_socket(client)


class _BrokerProxy(Proxy):
    def __init__(self, kafka):
        self.inner_port = reserve_port()
        self._kafka = kafka
        super().__init__(lambda: self.inner_port)

    def forward(self, client, server):
        produce_ids = set()
        pending_delays = self._kafka.pending_delays
        replies = _start_thread(self._forward_replies, server, client, produce_ids)
        for request in _read_frames(client):
            is_produce = request[4:6] == _PRODUCE
            if is_produce:
                produce_ids.add(request[8:12])
            if pending_delays and is_produce and b'"assigned"' in request:
                is_delayed, release = pending_delays.pop()
                is_delayed.set()
                release.wait()
                server.sendall(request)
                # The broker drops a request whose connection has closed before its turn.
                replies.join(5)
            else:
                server.sendall(request)

    def _forward_replies(self, server, client, produce_ids):
        with suppress(OSError):
            for reply in _read_frames(server):
                if reply[4:8] in produce_ids:
                    produce_ids.remove(reply[4:8])
                    # A Produce response ends with throttle_time_ms and an empty set of tagged fields.
                    self._kafka.throttle_count += any(reply[-5:-1])
                client.sendall(reply)
        _close_socket(client)


class ProxiedKafka(ExitStack):
    """Real brokers. `cluster.address` is direct, and `address` goes through the proxies."""

    def __init__(self, directory, brokers=1):
        super().__init__()
        # The number of throttled Produce responses.
        self.throttle_count = 0
        self.pending_delays = []
        self._proxies = [self.enter_context(_BrokerProxy(self)) for _ in range(brokers)]
        self.address = ",".join(f"127.0.0.1:{proxy.port}" for proxy in self._proxies)
        options = [
            {
                "properties": _BROKER_SETTINGS,
                "extra_listeners": {"PROXIED": proxy.inner_port},
                "advertised": {"PROXIED": proxy.port},
            }
            for proxy in self._proxies
        ]
        self.cluster = self.enter_context(KafkaCluster(directory, brokers, options))

    def block_connections(self):
        for proxy in self._proxies:
            proxy.block_connections()

    def allow_connections(self):
        for proxy in self._proxies:
            proxy.allow_connections()

    def delay_next_assignments(self):
        """Return two events: the first is set when a Produce request is delayed, and setting the second forwards it."""
        is_delayed = threading.Event()
        release = threading.Event()
        self.pending_delays.append((is_delayed, release))
        return is_delayed, release

    def truncate_log(self, topic, partition, batch_count):
        """Restart the only broker without the last `batch_count` batches. Return the end offset and the lost values."""
        (broker,) = self.cluster.brokers
        broker.kill()
        segment = max((broker.data_directory / f"{topic}-{partition}").glob("*.log"))
        record_batches = list(iter(MemoryRecords(segment.read_bytes()).next_batch, None))
        with segment.open("r+b") as file:
            file.truncate(sum(batch.size_in_bytes for batch in record_batches[:-batch_count]))
        self.cluster.recover_brokers()
        return record_batches[-batch_count].base_offset, [
            record.value for batch in record_batches[-batch_count:] for record in batch
        ]

    @contextmanager
    def limit_produce_rate(self, bytes_per_second):
        self._alter_quota(bytes_per_second, remove=False)
        yield
        self._alter_quota(0, remove=True)

    def _alter_quota(self, bytes_per_second, remove):
        """An AlterClientQuotas request. Neither Python client has one, and Kafka's tool takes seconds to start."""

        def encode_string(value):
            return struct.pack(">h", len(value)) + value

        one = struct.pack(">i", 1)
        client = one + encode_string(b"client-id") + encode_string(b"sidstream")
        change = one + encode_string(b"producer_byte_rate") + struct.pack(">d?", bytes_per_second, remove)
        request = struct.pack(">hhi", 49, 0, 0) + encode_string(b"faults") + one + client + change + b"\0"
        with socket.create_connection(("127.0.0.1", self.cluster.brokers[0].port), 60) as connection:
            connection.sendall(len(request).to_bytes(4) + request)
            reply = next(_read_frames(connection))
        assert reply[16:18] == b"\0\0", f"Kafka refused the quota: {reply}"


def _read_frames(source):
    """Yield Kafka protocol frames, including their length prefix."""
    with source.makefile("rb") as stream:
        while size := stream.read(4):
            yield size + stream.read(int.from_bytes(size))


def _copy_stream(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _close_socket(sink)


def _close_socket(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _start_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
