import gc
import pickle
import subprocess
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

from sidstream import Subset, Trie
from sidstream.client.trie import sorted_sids
from sidstream.client.trie import trie as trie_module
from sidstream.errors import InvalidInput


@pytest.fixture
def _small_limits(monkeypatch):
    monkeypatch.setattr(trie_module, "MIN_MERGE_THRESHOLD", 12)
    monkeypatch.setattr(sorted_sids, "_IDS_PER_BLOCK", 8)


def enumerate_items(view, levels):
    """Follow every allowed code of every request at once. Returns each request's items."""
    requests = np.flatnonzero(view.counts)
    prefixes = np.empty((len(requests), 0), int)
    for _ in range(levels):
        mask = view.allowed(prefixes, requests)
        assert mask.any(axis=1).all(), "an allowed prefix has no continuation"
        rows, codes = mask.nonzero()
        prefixes = np.column_stack([prefixes[rows], codes])
        requests = requests[rows]
    results = [{} for _ in view.counts]
    for sid, request in zip(prefixes.tolist(), requests, strict=True):
        results[request][view.item(sid, request)] = tuple(sid)
    assert view.counts.tolist() == list(map(len, results))
    return results


def create_random_trie(count, sizes):
    sids = np.column_stack(np.unravel_index(np.random.default_rng(0).permutation(np.prod(sizes)), sizes))
    return Trie.from_sids(list(map(str, range(count))), sids[:count], sizes), sids


@pytest.mark.usefixtures("_small_limits")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [(3, 4, 5), (256,) * 4, (65_536,) * 2, (256,) * 8, (2048,) * 8])
def test_filters_match_a_linear_scan(monkeypatch, sizes, seed):
    if seed == 2:
        monkeypatch.setattr(sorted_sids, "_HASH_MASK", 7)
    rng = np.random.default_rng(seed)
    # Both ends of every level, where packed keys would overflow.
    sid_pool = list({tuple(int(rng.choice([0, 1, size - 1])) for size in sizes) for _ in range(60)})
    item_ids = [f"é{n}" for n in range(50)]

    def sample_ids(max_count=50):
        return rng.choice(item_ids, rng.integers(max_count)).tolist()

    live = dict(zip(item_ids, sid_pool[: len(sid_pool) // 2 * (seed > 0)], strict=False))
    trie = Trie.from_sids(list(live), list(live.values()), sizes)
    members = [set(sample_ids()), set(sample_ids())]
    subsets = [Subset("stock", members[0]), Subset("country", members[1])]
    states = []
    for step in range(300):
        item = item_ids[rng.integers(50)]
        sid = sid_pool[rng.integers(len(sid_pool))]
        subset_index = rng.integers(2)
        match rng.integers(12):
            case 0:
                subsets[subset_index].add(ids := sample_ids(20))
                members[subset_index] |= set(ids)
            case 1:
                subsets[subset_index].remove(ids := sample_ids(8))
                members[subset_index] -= set(ids)
            case 2 if step % 3 == 0:
                subsets[subset_index].replace(ids := sample_ids(100))
                members[subset_index] = set(ids)
            case 3 | 4:
                trie.remove(item)
                live.pop(item, None)
            case _ if sid not in live.values():
                trie.add(item, sid)
                live[item] = sid
        if step % 25 == 24:
            within = [None, subsets[0], None, subsets[1], subsets[0], subsets[0] & subsets[1], None]
            allowed_sets = [live, members[0], live, members[1], members[0], members[0] & members[1], live]
            exclude = [sample_ids(), sample_ids(), sample_ids(200), [], sample_ids(), sample_ids(10), item_ids]
            expected = [
                {item: sid for item, sid in live.items() if item in allowed_ids and item not in excluded}
                for allowed_ids, excluded in zip(allowed_sets, exclude, strict=True)
            ]
            assert within[5].contains_many(item_ids).tolist() == [item_id in allowed_sets[5] for item_id in item_ids]
            states.append((trie.filtered(7, exclude=exclude, within=within), expected))
    # Checked last, to verify that later updates do not affect earlier views.
    for view, expected in states:
        assert enumerate_items(view, len(sizes)) == expected
        assert not view.allowed([[]], [6]).any()
        assert {view.item(sid, 6) for sid in sid_pool} == {None}


@pytest.mark.usefixtures("_small_limits")
def test_concurrent_trie_and_subset_updates_are_atomic():
    trie, sids = create_random_trie(60, (32, 32, 32))
    # The first 40 items are never deleted. The subset alternates between the even and the odd ids.
    member_partitions = [set(map(str, range(start, 40, 2))) for start in (0, 1)]
    stock = Subset("stock", member_partitions[0])
    stop_requested = threading.Event()
    change_counts = [0, 0]

    def update_trie():
        while not stop_requested.wait(1e-4):
            n = 60 + change_counts[0]
            trie.remove(str(40 + (n - 60) % 200))
            trie.add(str(40 + (n - 40) % 200), sids[40 + (n - 40) % 20])
            change_counts[0] += 1

    def update_subset():
        while not stop_requested.wait(1e-4):
            change_counts[1] += 1
            stock.replace([*member_partitions[change_counts[1] % 2], *range(40 + change_counts[1] % 2, 240, 2)])

    threads = [threading.Thread(target=target) for target in (update_trie, update_subset)]
    for thread in threads:
        thread.start()
    try:
        while min(change_counts) < 200:
            assert all(thread.is_alive() for thread in threads)
            results = enumerate_items(trie.filtered(1, exclude=[["0", "1"]], within=stock), 3)[0]
            assert {item for item in results if int(item) < 40} in [
                partition - {"0", "1"} for partition in member_partitions
            ]
    finally:
        stop_requested.set()
        for thread in threads:
            thread.join()
    assert trie.within(stock).items_under([]) == [item for item in trie.items_under([]) if item in stock]


def test_requests_with_the_same_subset_share_one_bitmap():
    count = 200_000
    trie, sids = create_random_trie(count, (64, 64, 64))
    stock = Subset("stock", range(0, count, 2))
    trie.within(stock)
    tracemalloc.start()
    view = trie.filtered(100, exclude=[range(5)] * 100, within=[None, stock] * 50)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 20 * count / 8
    assert view.counts.tolist() == [count - 5, count // 2 - 3] * 50
    assert not view.allowed(sids[:1, :2], [99])[0, sids[0, 2]]


def test_a_trie_does_not_keep_a_subset_alive():
    trie, _ = create_random_trie(10, (4, 4))
    stock = Subset("stock", [1, 2, 3])
    assert len(trie.within(stock)) == 3
    (member_set_ref,) = map(weakref.ref, stock.member_sets)
    del stock
    gc.collect()
    assert member_set_ref() is None


def test_a_snapshot_sent_to_another_process_still_excludes():
    trie, _ = create_random_trie(10, (4, 4))
    trie.remove("9")
    assert len(pickle.loads(pickle.dumps(trie.within(Subset("stock", [1, 9]))))) == 1
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).filtered(1, exclude=[[1, 2, 9]]).counts[0])"
    assert subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(trie.snapshot())) == b"7\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda trie: trie.filtered(2, exclude=["sku1", "sku2"]), "one list of ids for each request"),
        (lambda trie: trie.filtered(2, exclude=[["sku1"]]), "1 entries for a batch of 2"),
        (lambda trie: trie.filtered(1, exclude=[[None]]), "text or integers"),
        (lambda trie: trie.filtered(1, within={"sku1"}), "takes a Subset"),
        (lambda trie: trie.filtered(2).allowed([[1], [1]], [0, 2]), "an index below 2"),
        (lambda _: Subset(["sku1"]), "not a name"),
        (lambda _: Subset("stock").add("sku1"), "got the scalar"),
        (lambda _: (Subset("stock") & Subset("country")).add(["sku1"]), "read-only intersection"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InvalidInput, match=message):
        call(create_random_trie(3, (4, 4))[0])
