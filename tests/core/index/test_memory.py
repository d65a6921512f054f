"""Memory is proportional to the live items, not to all ids ever inserted."""

from unittest import mock

import numpy as np
import pytest

from sidstream.core.index.item_table import EventBatch
from sidstream.core.index.stamps import NO_STAMP, STAMP_DTYPE
from sidstream.core.index.tombstones import Tombstones
from sidstream.errors import Unavailable
from tests.catalogs import make_blobs
from tests.core.checked_catalog import CheckedCatalog, to_unit_float16
from tests.deployment import make_item_ids

VECTORS, _ = make_blobs(6000)


def make_event_batch(item_id, vector, partition, timestamp):
    """A vector of None is a delete."""
    columns = ([vector is None], [partition], [0], [timestamp])
    return EventBatch(
        [item_id], to_unit_float16(np.array([VECTORS[0] if vector is None else vector])), *map(np.array, columns)
    )


def test_turnover_does_not_grow_the_vector_store_before_or_after_a_restart():
    checked = CheckedCatalog()
    item_ids = make_item_ids(6000)
    checked.upsert_items(item_ids[:500], VECTORS[:500])
    initial_bytes = checked.catalog.vectors.values.nbytes
    for start in range(500, 6000, 250):
        inserts = zip(item_ids[start : start + 250], VECTORS[start : start + 250], strict=True)
        checked.apply_events([*inserts, *((item_id, None) for item_id in item_ids[start - 500 : start - 250])])
    for _ in range(2):
        catalog = checked.catalog
        assert catalog.vectors.values.nbytes == initial_bytes
        np.testing.assert_allclose(catalog.vectors[catalog.items.find_rows(item_ids[5500:])], VECTORS[5500:], atol=0.01)
        checked.reload_catalog()


def test_a_shrinking_catalog_releases_memory_and_remains_searchable():
    checked = CheckedCatalog()
    item_ids = make_item_ids(6000)
    checked.upsert_items(item_ids, VECTORS)
    checked.delete_items([item_id for index, item_id in enumerate(item_ids) if index % 60])
    assert len(checked.catalog.vectors.values) < 200
    result = checked.upsert_items(make_item_ids(100, "duplicate"), VECTORS[::60])
    assert checked.catalog.items.get_item_ids(result.neighbor_rows[:, 0]) == item_ids[::60]


def test_every_slot_has_storage_when_a_catalog_grows_again():
    checked = CheckedCatalog()
    item_ids = make_item_ids(2000)
    checked.upsert_items(item_ids, VECTORS[:2000])
    checked.delete_items(item_ids[100:])
    checked.upsert_items(["one more"], VECTORS[:1])
    assert len(checked.catalog.vectors.values) >= len(checked.catalog.vectors.scales) > 100


def test_a_batch_can_be_retried_after_the_vector_store_fails_to_grow():
    checked = CheckedCatalog()
    item_ids = make_item_ids(1000)
    checked.upsert_items(item_ids[:100], VECTORS[:100])
    events = [*((item_id, None) for item_id in item_ids[:50]), *zip(item_ids[100:], VECTORS[100:1000], strict=True)]
    disk_full = mock.patch.object(checked.catalog.vectors, "_grow_storage", side_effect=Unavailable("disk full"))
    with disk_full, pytest.raises(Unavailable):
        checked.apply_events(events)
    assert len(checked.catalog.items) == 100
    result = checked.apply_events(events)
    assert (len(result.deleted_indices), len(result.assigned_indices)) == (50, 900)


def test_the_delete_of_an_unknown_id_allocates_no_row():
    checked = CheckedCatalog()
    result = checked.apply_events([("unknown", None), ("inserted", VECTORS[0])])
    assert (list(checked.catalog.items.item_ids), result.tombstones.item_ids) == (["inserted"], ["unknown"])


@pytest.mark.parametrize(
    ("partition", "timestamp", "is_inserted"), [(0, 99, False), (0, 101, True), (1, 99, True), (2, 100, True)]
)
def test_the_delete_of_an_unknown_id_outranks_an_older_add_in_another_partition(partition, timestamp, is_inserted):
    catalog = CheckedCatalog().catalog
    catalog.apply_batch(make_event_batch("a", None, 1, 100))
    assert (
        len(catalog.apply_batch(make_event_batch("a", VECTORS[0], partition, timestamp)).assigned_indices)
        == is_inserted
    )


@pytest.mark.parametrize("seed", range(5))
def test_tombstones_match_a_dict(seed):
    rng = np.random.default_rng(seed)
    tombstones = Tombstones()
    expected = {}
    all_ids = make_item_ids(300)
    for now in range(100):
        item_ids = [all_ids[index] for index in rng.integers(300, size=rng.choice([1, 3, 40]))]
        stamps = [tuple(fields) for fields in rng.integers(100, size=(len(item_ids), 4)).tolist()]
        tombstones.add(item_ids, np.array(stamps, STAMP_DTYPE), now)
        expected |= {item_id: (now, stamp) for item_id, stamp in zip(item_ids, stamps, strict=True)}
        if now % 10 == 0:
            tombstones.expire_before(now - 15)
            assert not tombstones.has_any_before(now - 15)
            expected = {item_id: entry for item_id, entry in expected.items() if entry[0] >= now - 15}
        assert tombstones.get_stamps(all_ids).tolist() == [
            expected.get(item_id, (0, NO_STAMP))[1] for item_id in all_ids
        ]
    tombstones.expire_before(100)
    assert len(tombstones) == 0
