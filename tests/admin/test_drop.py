"""`sidstream drop`."""

import pytest
from click.testing import CliRunner

from sidstream.cli import cli
from sidstream.errors import Unavailable
from sidstream.storage.lease import Lease
from sidstream.storage.object_store import LocalObjectStore
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until

VECTORS, _ = make_blobs(50)


def list_remaining_resources(index):
    topics = {name.rpartition(".")[2] for name in index.admin.list_topics() if index.name in name}
    return (
        topics,
        index.redis.keys(index.get_key("*")),
        [path for path in index.storage_directory.rglob("*") if path.is_file()],
    )


def test_drop_requires_confirmation_and_deletes_everything(index):
    index.load(make_item_ids(50), VECTORS)
    index.redis.set(other_index_key := f"sid:{{{index.name}2}}:seq", 1)
    before = list_remaining_resources(index)
    assert all(before)

    def run_drop_with_input(text):
        with index.apply_settings():
            return CliRunner().invoke(cli, ["drop"], input=text)

    assert [run_drop_with_input(text).exit_code for text in ("", "y\n")] == [1, 1]
    assert "nothing was removed" in index.run("drop", "--confirm", "other", exit_code=1)
    lease = Lease(index.open_backends().store, 600)
    assert lease.acquire()
    assert "a writer is running" in index.run("drop", "--confirm", index.name, exit_code=1)
    lease.release()
    # With the wrong Redis, it could not see the index's writer.
    other_redis_url = index.environment["SIDSTREAM_REDIS__URL"].removesuffix("0") + "9"
    assert "not in Redis" in index.run("drop", "--confirm", index.name, exit_code=1, redis__url=other_redis_url)
    assert list_remaining_resources(index)[::2] == before[::2]

    assert f"topic {index.get_topic('sids')}" in run_drop_with_input(f"{index.name}\n").output
    wait_until(lambda: not any(list_remaining_resources(index)))
    assert index.redis.delete(other_index_key)
    index.load(make_item_ids(5), VECTORS[:5])
    assert len(index.read_sids()) == 5


def test_external_topics_are_kept_and_an_interrupted_drop_resumes(index):
    broker = index.open_backends().broker
    broker.create_topic(index.get_topic("embeddings"), 1, {})
    index.load(make_item_ids(50), VECTORS)
    broker.delete_topic(index.get_topic("remaps"))
    wait_until(lambda: broker.create_topic(index.get_topic("remaps"), 1, {}))

    def raise_unavailable(*_):
        raise Unavailable("storage is down")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalObjectStore, "delete", raise_unavailable)
        assert "storage is down" in index.run("drop", "--confirm", index.name, exit_code=1)
    assert f"Topic {index.get_topic('embeddings')} stays" in index.run("drop", "--confirm", index.name)
    wait_until(lambda: list_remaining_resources(index) == ({"embeddings", "remaps"}, [], []))
