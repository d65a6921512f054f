"""The result of a sequence of records depends neither on batch boundaries nor on which partition is read first."""

from collections import defaultdict
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytest

from sidstream.core.index.conflict_resolver import split_into_steps
from sidstream.core.index.item_table import EventBatch
from sidstream.core.index.stamps import NOT_SYNC
from tests.core.checked_catalog import CheckedCatalog, to_unit_float16

DIMENSION = 8
ITEM_IDS = [f"item{index}" for index in range(12)]


class InputRecord(NamedTuple):
    op: str
    timestamp: int
    partition: int
    as_of: int = NOT_SYNC
    item_id: str = "item0"


def create_batch(records):
    """A record's offset is its index, and its vector follows from its timestamp."""
    ops, timestamps, partitions, as_of, item_ids = map(np.array, zip(*records, strict=True))
    vectors = to_unit_float16(np.array([np.random.default_rng(seed).standard_normal(DIMENSION) for seed in timestamps]))
    vectors[ops == "delete"] = 0
    offsets = np.arange(len(records))
    return EventBatch(
        item_ids.tolist(), vectors, ops == "delete", partitions, offsets, timestamps, ops == "update", as_of
    )


def apply_records(records, boundaries):
    """Return everything about the items that must not depend on `boundaries`."""
    catalog = CheckedCatalog(dimension=DIMENSION).catalog
    items = catalog.items
    batch = create_batch(records)
    events = defaultdict(list)
    vector_timestamps = {}
    for indices in np.split(np.arange(len(records)), boundaries):
        for step in split_into_steps(items, batch[indices]):
            result = catalog.apply_step(step)
            applied = result.batch
            for kind, changed_indices in (("assigned", result.assigned_indices), ("deleted", result.deleted_indices)):
                for index in changed_indices:
                    events[applied.item_ids[index]].append((kind, applied.offsets[index]))
            vector_timestamps.update(zip(applied.item_ids, applied.timestamps.tolist(), strict=True))
    rows = np.arange(len(items))
    unknown_ids = [item_id for item_id in ITEM_IDS if items.find_row(item_id) is None]
    return {
        "live": {item_id: vector_timestamps[item_id] for item_id in items.get_item_ids(items.get_live_rows())},
        "sid_owners": set(items.get_item_ids(catalog.versions[1].get_assignments(rows).rows)),
        "events": events,
        "stamps": dict(zip(items.get_item_ids(rows), items.stamps[rows].tolist(), strict=True)),
        "tombstones": dict(zip(unknown_ids, items.tombstones.get_stamps(unknown_ids).tolist(), strict=True)),
    }


@pytest.mark.parametrize("seed", range(30))
def test_the_result_does_not_depend_on_batch_boundaries(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([15, 80]))
    records = []
    for index in range(count):
        op = str(rng.choice(["upsert", "upsert", "delete", "delete", "update"]))
        timestamp = index + int(rng.integers(30))
        as_of = int(rng.integers(timestamp + 1)) if op != "update" and rng.random() < 0.3 else NOT_SYNC
        records.append(InputRecord(op, timestamp, rng.integers(1 + seed % 3), as_of, rng.choice(ITEM_IDS)))
    expected = apply_records(records, np.arange(1, count))
    for boundary_count in (0, 2, 10):
        assert apply_records(records, np.sort(rng.integers(count, size=boundary_count))) == expected


@pytest.mark.parametrize(
    ("records", "expected_timestamp"),
    [
        # An event since the dump wins, although the sync record was sent later.
        ([("delete", 20, 1), ("upsert", 30, 2, 10)], None),
        ([("upsert", 20, 1), ("delete", 30, 2, 10)], 20),
        ([("upsert", 10, 1), ("upsert", 30, 2, 10)], 10),
        ([("update", 20, 1), ("upsert", 30, 2, 10)], 20),
        # An event from before the dump loses.
        ([("delete", 9, 1), ("upsert", 30, 2, 10)], 30),
        ([("upsert", 9, 1), ("delete", 30, 2, 10)], None),
        # An update never undoes a delete.
        ([("delete", 10, 1), ("update", 20, 2)], None),
        ([("delete", 30, 1, 10), ("update", 20, 2)], None),
        ([("upsert", 10, 1), ("update", 20, 2)], 20),
    ],
)
def test_the_result_does_not_depend_on_the_order_of_partitions(records, expected_timestamp):
    for order in permutations(InputRecord(*record) for record in records):
        for boundaries in ([], [1, 2]):
            result = apply_records([InputRecord("upsert", 1, 0), *order], boundaries)
            assert result["live"].get("item0") == expected_timestamp


def test_an_update_does_not_expose_a_sync_record_to_an_older_delete():
    records = [InputRecord("delete", 5, 1), InputRecord("upsert", 30, 2, 10), InputRecord("update", 40, 3)]
    for order in permutations(records):
        assert "item0" in apply_records([InputRecord("upsert", 1, 0), *order], [])["live"]


@pytest.mark.parametrize(("as_of", "is_live"), [(15, True), (5, False)])
def test_a_sync_record_hides_no_earlier_event_and_is_no_event_itself(as_of, is_live):
    records = [
        InputRecord("delete", 10, 0),
        InputRecord("delete", 30, 0, 20),
        InputRecord("upsert", 31, 0, as_of),
    ]
    assert bool(apply_records(records, [1, 2])["live"]) == is_live


def test_an_update_of_an_unknown_id_changes_nothing():
    result = apply_records([InputRecord("update", 20, 0), InputRecord("upsert", 10, 1)], [1])
    assert result["live"] == {"item0": 10}
    assert result["events"] == {"item0": [("assigned", 1)]}
