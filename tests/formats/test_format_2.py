"""The first takeover migrates storage to the newest format, and every release opens formats 2 and 3."""

import json

import numpy as np
import pytest

from tests.deployment import make_item_ids
from tests.formats.stored import FIXTURE_DIRECTORY, StoredIndex
from tests.formats.test_formats import assert_has_the_vectors_sent
from tests.neighbors import check_neighbors
from tests.subscriber import check_index


@pytest.fixture
def index(servers, tmp_path):
    with StoredIndex(servers.environment, tmp_path) as stored:
        stored.update_settings(index__codebook_sizes="4,8,8")
        yield stored


def read_formats(index):
    """Return the formats of storage, of Redis and of the events."""
    manifest = json.loads(max((index.storage_directory / "manifests").iterdir()).read_text())["manifest"]
    events = {dict(record.headers)["format"] for record in index.read_records("sids")}
    return manifest["spec"]["format"], json.loads(index.read_hash("state")["spec"])["format"], events


def test_only_storage_migrates_to_the_newest_format(index):
    index.load_fixture(FIXTURE_DIRECTORY / "format-1")
    assert read_formats(index) == (1, 1, {b"1"})
    index.run("pin", 3)
    assert read_formats(index) == (3, 1, {b"1"})
    index.delete_redis_keys()
    index.run("restore")
    assert read_formats(index) == (3, 1, {b"1"})


@pytest.mark.parametrize("loses_redis", [False, True])
@pytest.mark.parametrize("fixture_name", ["format-2", "format-3"])
def test_a_stored_index_opens_intact_and_accepts_writes(index, fixture_name, loses_redis):
    index.load_fixture(FIXTURE_DIRECTORY / fixture_name)
    index.assert_verified()
    before = {item: sid for item, sid in index.read_sids(3).items() if not item.startswith("unpublished")}
    if loses_redis:
        index.delete_redis_keys()
        index.run("restore")
    index.producer.send(make_item_ids(5, "new"), np.random.default_rng(1).standard_normal((5, 4)))
    index.write_and_crash()
    index.run("compact", "--once", "--force")
    view = check_index(index, threshold=4)
    assert (view.live_versions, len(view.live_items)) == ([1, 3, 4], 40)
    assert before.items() < index.read_sids(3).items()
    check_neighbors(view, index.read_hash("neighbours"))
    assert_has_the_vectors_sent(index)
    # The compaction has merged old files with new ones. Their events still outrank an older dump.
    index.producer.delete(["item0", "before-v2-0"], as_of_ms=1_600_000_000_000)
    index.producer.send(["item4", "unknown2"], np.ones((2, 4)), as_of_ms=1_600_000_000_000)
    index.write_and_crash()
    assert index.read_sids(4).keys() == view.live_items
    index.assert_verified()
