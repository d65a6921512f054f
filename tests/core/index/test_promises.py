"""Promises 1 to 4 under seeded random event sequences. `CheckedCatalog` checks them after every batch."""

import numpy as np
import pytest

from sidstream.core.build import build
from sidstream.core.layout import BuildOptions
from sidstream.errors import VersionFull
from tests.catalogs import make_blobs
from tests.core.checked_catalog import CheckedCatalog

# Few distinct vectors, so that there are many duplicates.
VECTORS, _ = make_blobs(150, group_count=4)


def make_random_events(rng, id_count):
    """Return inserts, repeats, new vectors, deletes and reinserts, some of them for the same id."""
    delete_probability = rng.choice([0.1, 0.1, 0.4, 0.9])
    return [
        (
            f"item{rng.integers(id_count)}",
            None if rng.random() < delete_probability else VECTORS[rng.integers(len(VECTORS))],
        )
        for _ in range(rng.choice([1, 5, 60]))
    ]


def build_staged_version(checked):
    item_ids = sorted(checked.live_ids)
    vectors = np.array([checked.vectors[item_id] for item_id in item_ids]).reshape(-1, checked.dimension)
    return checked.stage_version(item_ids, build(vectors, BuildOptions(checked.sizes, checked.threshold)))


@pytest.mark.parametrize("reissue", [False, True])
@pytest.mark.parametrize("neighbor_count", [1, 5])
@pytest.mark.parametrize(
    ("sizes", "threshold"), [((256,) * 4, 6), ((16, 16, 4), 8), ((40, 40), 2), ((2,) * 11, 3)], ids=str
)
@pytest.mark.parametrize("seed", range(2))
def test_promises_hold_through_restarts_and_new_versions(seed, sizes, threshold, neighbor_count, reissue):
    rng = np.random.default_rng([seed, threshold, neighbor_count])
    checked = CheckedCatalog(sizes, threshold, neighbor_count, reissue, spread=seed == 1)
    first_model = checked.models[1]
    for step in range(50):
        checked.apply_events(make_random_events(rng, id_count=250))
        if step in (10, 30):
            candidate = build_staged_version(checked)
        elif step in (15, 35):
            checked.adopt_version(candidate, max_items=rng.choice([7, 1000]))
        elif step == 42:
            checked.retire_version(1)
        elif rng.random() < 0.1:
            checked.reload_catalog()
    assert first_model.split_count
    if reissue and threshold < sizes[-1]:
        assert first_model.reissue_count


@pytest.mark.parametrize("reissue", [False, True])
@pytest.mark.parametrize("sizes", [(2, 2), (3, 3, 3), (2, 30), (30, 2), (2, 2, 2, 2, 2), (4, 4, 8)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_every_sid_is_issued_before_a_version_is_full(seed, sizes, reissue):
    rng = np.random.default_rng(seed)
    capacity = np.prod(sizes)
    checked = CheckedCatalog(sizes, threshold=3, neighbor_count=1 + seed, reissue=reissue, spread=seed == 1)
    model = checked.models[1]
    while len(model.item_of_sid) < capacity:
        events = make_random_events(rng, id_count=2 * capacity)
        new_ids = {item_id for item_id, vector in dict(events).items() if vector is not None} - model.sid_of_item.keys()
        if len(new_ids) > capacity - len(model.item_of_sid):
            with pytest.raises(VersionFull, match="version 1"):
                checked.apply_events(events)
            checked.check_invariants()
        else:
            checked.apply_events(events)
        if rng.random() < 0.05:
            checked.reload_catalog()

    issued_ids = sorted(model.sid_of_item)
    checked.delete_items(issued_ids)
    with pytest.raises(VersionFull):
        checked.upsert_items(["one more"], VECTORS[:1])
    checked.upsert_items(issued_ids, VECTORS[: len(issued_ids)])


def test_a_new_version_frees_the_sids_of_deleted_items():
    checked = CheckedCatalog((2, 4))
    checked.upsert_items(list("abcdefgh"), VECTORS[:8])
    checked.delete_items(list("abc"))
    checked.adopt_version(build_staged_version(checked), max_items=100)
    with pytest.raises(VersionFull, match="version 1"):
        checked.upsert_items(["x"], VECTORS[8:9])
    checked.retire_version(1)
    checked.upsert_items(list("xyz"), VECTORS[8:11])
    with pytest.raises(VersionFull, match="version 2"):
        checked.upsert_items(["a"], VECTORS[:1])


def test_a_reinserted_item_keeps_its_sid_in_old_versions_and_gets_one_in_new_versions():
    checked = CheckedCatalog()
    checked.upsert_items([str(index) for index in range(40)], VECTORS[:40])
    original_sids = checked.get_sids(["7"])
    checked.delete_items(["7"])
    checked.adopt_version(build_staged_version(checked), max_items=100)
    assert "7" not in checked.models[2].sid_of_item
    checked.upsert_items(["7"], -VECTORS[7:8])
    assert checked.get_sids(["7"]) == original_sids
    assert "7" in checked.models[2].sid_of_item
