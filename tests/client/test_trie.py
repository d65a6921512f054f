import itertools
import threading

import numpy as np
import pytest

from sidstream.client.trie import sorted_sids
from sidstream.client.trie import trie as trie_module
from sidstream.client.trie.trie import Trie
from sidstream.errors import InvalidInput


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(trie_module, "MIN_MERGE_THRESHOLD", 25)
    monkeypatch.setattr(sorted_sids, "_IDS_PER_BLOCK", 8)


def assert_matches_reference(view, live, probes):
    """Compare with linear scans of `live`, a dict of item id -> SID."""
    assert len(view) == len(live)
    sorted_ids = sorted(live, key=live.get)
    for depth, size in enumerate(view.codebook_sizes):
        mask = view.allowed([probe[:depth] for probe in probes])
        assert mask.shape == (len(probes), size)
        for probe, row in zip(probes, mask, strict=True):
            expected_ids = [item for item in sorted_ids if live[item][:depth] == probe[:depth]]
            assert view.items_under(probe[:depth]) == expected_ids
            assert set(np.flatnonzero(row)) == {live[item][depth] for item in expected_ids}
    owners = {sid: item for item, sid in live.items()}
    assert [view.item(probe) for probe in probes] == [owners.get(probe) for probe in probes]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [(3, 5, 40), (256,) * 4, (65_536,) * 2, (256,) * 8, (2048,) * 8])
def test_any_history_of_changes_matches_a_plain_dict(monkeypatch, sizes, seed):
    if seed == 2:
        monkeypatch.setattr(sorted_sids, "_HASH_MASK", 7)
    rng = np.random.default_rng(seed)
    # Both ends of every level, where packed keys would overflow.
    choices = [[0, size - 1] for size in sizes[:-1]] + [[*range(30), sizes[-1] - 1]]
    sid_pool = list(dict.fromkeys(tuple(int(rng.choice(codes)) for codes in choices) for _ in range(300)))
    live = {f"é{n}": sid for n, sid in enumerate(sid_pool[: len(sid_pool) // 2 * (seed > 0)])}
    trie = Trie.from_sids(list(live), list(live.values()), sizes)
    states = []
    for step in range(600):
        item = f"é{rng.integers(120)}"
        sid = sid_pool[rng.integers(len(sid_pool))]
        if rng.random() < step / 500:
            trie.remove(item)
            live.pop(item, None)
        elif sid not in live.values():
            trie.add(item, sid)
            trie.add(item, sid)
            live[item] = sid
        if step % 37 == 0:
            states.append((trie.snapshot(), dict(live)))
    # Checked last, to verify that later updates do not affect earlier snapshots.
    for view, expected in [*states, (trie, live)]:
        assert_matches_reference(view, expected, sid_pool[::9])


def test_removing_the_last_item_of_a_prefix_prunes_the_branch():
    trie = Trie.from_sids(["a", "b"], [[1, 2, 3], [2, 0, 0]], (4, 4, 4))
    trie.remove("a")
    assert trie.allowed([[]]).tolist() == [[False, False, True, False]]
    trie.add("a", [1, 2, 3])
    assert trie.allowed([[]]).tolist() == [[False, True, True, False]]


def test_codes_out_of_range_match_nothing():
    trie = Trie.from_sids(["a"], [[1, 0, 0]], (4, 4, 4))
    assert not trie.allowed([[0, 4], [2, -4]]).any()
    assert (trie.item([0, 4, 0]), trie.item([1, 0]), trie.items_under([0, 4])) == (None, None, [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Trie.from_sids(["a", "b"], [[1, 1], [1, 1]], (4, 4)), "share the SID"),
        (lambda _: Trie.from_sids(["a"], [[0, 8]], (16, 8)), "does not fit"),
        (lambda _: Trie.from_sids(["a"], [[0, 1], [0, 2]], (4, 4)), "shape"),
        (lambda _: Trie.from_sids([7], [[0, 1]], (4, 4)), "must be text"),
        (lambda trie: trie.add("b", [1, 1]), "'a' has it"),
        (lambda trie: trie.add("b", [1, 4]), "does not fit"),
        (lambda trie: trie.allowed([[1, 1]]), "depth below 2"),
        (lambda trie: trie.allowed([[0.5]]), "integers"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    trie = Trie.from_sids(["a"], [[1, 1]], (4, 4))
    with pytest.raises(InvalidInput, match=message):
        call(trie)
    assert trie.items_under([]) == ["a"]


def test_snapshot_traversal_reaches_items_during_concurrent_writes():
    sizes = (64, 64, 64)
    sids = np.column_stack(np.unravel_index(np.random.default_rng(0).permutation(64**3), sizes))
    trie = Trie.from_sids([str(n) for n in range(20)], sids[:20], sizes)
    stop_requested = threading.Event()

    def update_trie():
        for n in itertools.count(20):
            trie.add(str(n), sids[n % len(sids)])
            trie.remove(str(n - 20))
            if stop_requested.is_set():
                return

    writer = threading.Thread(target=update_trie)
    writer.start()
    seen = set()
    try:
        while len(seen) < 300 and writer.is_alive():
            view = trie.snapshot()
            prefixes = np.empty((1, 0), int)
            for _ in sizes:
                mask = view.allowed(prefixes)
                assert mask.any(axis=1).all()
                rows, codes = mask.nonzero()
                prefixes = np.column_stack([prefixes[rows], codes])
            items = [int(view.item(sid)) for sid in prefixes]
            assert (sids.take(items, axis=0, mode="wrap") == prefixes).all()
            assert max(items) - min(items) + 1 == len(items) in (20, 21)
            seen.update(items)
    finally:
        stop_requested.set()
        writer.join()
    assert len(seen) >= 300


def test_an_sid_or_a_prefix_may_be_text():
    trie = Trie.from_sids(["a", "b", "c"], [(3, 1, 0), (3, 1, 2), (3, 2, 0)], (4, 4, 4))
    for prefix in ("3-1", "[3, 1]", "<a_3><b_1>"):
        assert trie.items_under(prefix) == ["a", "b"]
    assert trie.items_under("3") == ["a", "b", "c"]
    assert trie.item("3-1-2") == "b"
    with pytest.raises(InvalidInput, match="SID"):
        trie.items_under("three")
