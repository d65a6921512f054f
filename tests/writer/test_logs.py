"""What the daemon logs for an engineer on call."""

import json
import socket

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until

# Fails each growth of the vector store while a marker file exists beside the storage directory.
_WITH_FULL_DISK = """
import errno, os
from sidstream.cli import main
from sidstream.runtime import memory

def allocate(*arguments, allocate=os.posix_fallocate):
    if os.path.exists(os.environ["SIDSTREAM_STORAGE__URL"] + ".full"):
        raise OSError(errno.ENOSPC, "No space left on device")
    allocate(*arguments)

memory._IN_MEMORY_BYTES = 0
os.posix_fallocate = allocate
main()
"""


def find_messages(daemon, text):
    messages = map(json.loads, daemon.log.split("\n")[:-1])
    return [message for message in messages if text in message["event"]]


def test_a_failover_and_dead_letters_are_logged_with_index_host_and_epoch(index):
    index.update_settings(log__format="json", writer__lease_seconds=3)
    index.load(make_item_ids(40), make_blobs(40)[0])
    first = index.start_daemon()
    assert "compiling kernels" in json.loads(first.log.splitlines()[0])["event"]
    second = index.start_daemon()
    assert first.stop() == 0
    second.wait_until_ready("writer")
    third = index.start_daemon()
    second.kill()
    third.wait_until_ready("writer")
    index.produce_records([{"key": b"bad", "value": {"embedding": [1], "email": "private@example.com"}}])
    (dead_letters,) = wait_until(lambda: find_messages(third, "dead-letter"))

    assert not find_messages(first, "failover") + find_messages(second, "failover")
    (failover,) = find_messages(third, "failover")
    assert failover["previous_leader"].endswith(f":{second.process.pid}")
    assert (dead_letters["count"], dead_letters["reasons"]) == (1, {"wrong_dimension": 1})
    assert "private" not in third.log
    epoch = [record.offset for record in index.read_records("sids") if b'"epoch"' in record.value][-1]
    for message in (failover, dead_letters, *find_messages(third, "acquired leadership")):
        assert (message["index"], message["host"], message["epoch"]) == (
            index.name,
            socket.gethostname(),
            epoch,
        )


def test_a_full_temporary_directory_is_one_stall_at_start_and_one_in_the_stream(index):
    vectors = make_blobs(1000)[0]
    index.load(make_item_ids(100), vectors[:100])
    marker = index.directory / "storage.full"
    marker.touch()
    daemon = index.start("run", program=("-c", _WITH_FULL_DISK), log__format="json")
    daemon.wait_for_stall("TMPDIR")
    marker.unlink()
    daemon.wait_until_ready("writer")

    marker.touch()
    index.producer.send(make_item_ids(900, "new"), vectors[100:])
    daemon.wait_for_stall("TMPDIR")
    seconds_in_assign = daemon.get_metric("sidstream_stage_seconds_total", stage="assign")
    for _ in range(3):
        wait_until(
            lambda last=seconds_in_assign: daemon.get_metric("sidstream_stage_seconds_total", stage="assign") > last
        )
        seconds_in_assign = daemon.get_metric("sidstream_stage_seconds_total", stage="assign")
    assert [message["part"] for message in find_messages(daemon, "stalled")] == ["recovery", "stream"]
    assert [message["part"] for message in find_messages(daemon, "recovered")] == ["recovery"]
    marker.unlink()
    index.wait_until_caught_up()
    assert len(index.read_hash("v1:items")) == 1000
