"""`python -m tests.formats` stores a generated index in the current format. Run it once, when a format is new."""

import sys
import time
from dataclasses import replace
from itertools import count

import numpy as np

from sidstream.admin.load import load_index
from sidstream.admin.submit import submit_request
from sidstream.compactor.worker import Compactor
from sidstream.observability.metrics import CompactorMetrics
from sidstream.serde.records import AS_OF_HEADER, STORAGE_FORMAT
from sidstream.storage import requests
from tests.deployment import make_item_ids
from tests.formats.stored import FIXTURE_DIRECTORY, StoredIndex
from tests.servers import Servers

# Kafka rejects future timestamps, so the index is dated well before any machine's clock.
_CREATED_AT = 1_700_000_000


def populate_index(index):
    """Create three versions, one pinned and one retired, and crash the writer with unflushed log entries."""
    rng = np.random.default_rng(0)
    timestamps = count(_CREATED_AT * 1000)
    clock_offset = time.time() - _CREATED_AT
    index.update_settings(index__codebook_sizes="4,8,8", index__split_threshold=4, index__model="generated")
    backends = index._backends = replace(index.open_backends(), now=lambda: time.time() - clock_offset)
    backends.storage.location = f"/var/lib/sidstream/{index.name}"

    def write_batch(added, deleted=(), invalid=(), publish=True):
        values = {item: {"item_id": item, "embedding": rng.standard_normal(4).round(3).tolist()} for item in added}
        values |= dict.fromkeys(deleted) | dict.fromkeys(invalid, b"not JSON")
        index.produce_records(
            {"key": item.encode(), "value": value, "timestamp_ms": next(timestamps)} for item, value in values.items()
        )
        index.write_and_crash(publish)

    load_index(backends, make_item_ids(12), rng.standard_normal((12, 4)).astype(np.float32))
    submit_request(backends, requests.Pin(1, "ranker"))
    for version_id in (2, 3):
        write_batch(make_item_ids(6, f"before-v{version_id}-"), deleted=[f"item{version_id}", f"unknown{version_id}"])
        Compactor(backends, CompactorMetrics(index.name)).compact(force=True)
    submit_request(backends, requests.Retire(2))
    # A stamp of each kind, on items and on a tombstone.
    as_of = (AS_OF_HEADER, b"%d" % next(timestamps))
    index.produce_records(
        {"key": key, "value": value, "headers": headers, "timestamp_ms": next(timestamps)}
        for key, value, headers in [
            (b"item5", {"item_id": "item5", "op": "update", "embedding": [1, 2, 3, 4]}, []),
            (b"item6", {"item_id": "item6", "embedding": [4, 3, 2, 1]}, [as_of]),
            (b"unknown2", None, [as_of]),
        ]
    )
    index.write_and_crash()
    write_batch([*make_item_ids(10, "published"), "item0", "item2"], deleted=["item4"], invalid=["bad0"])
    write_batch(make_item_ids(3, "unpublished"), invalid=["bad1"], publish=False)


if __name__ == "__main__":
    if (target := FIXTURE_DIRECTORY / f"format-{STORAGE_FORMAT}").exists():
        sys.exit(f"{target} exists, and a released format's index must never change")
    with Servers() as servers, StoredIndex(servers.environment, servers.directory) as stored_index:
        populate_index(stored_index)
        stored_index.save(target)
