"""The ranker, on plain tables and on `SemanticIds`."""

import copy
import itertools
import math
import pickle
import random
import threading
from collections import Counter

import numpy as np
import pytest

from sidstream import Ranker, SemanticIds, Trie
from sidstream.client.filters.subset import Subset
from sidstream.errors import InvalidInput
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

SIDS = {
    "a": (0, 0, 0),
    "b": (0, 1, 0),
    "c": (1, 0, 0),
    "d": (2, 0, 0),
    "new-a": (0, 0, 1),
    "new-c": (1, 1, 0),
}
BEAMS = [("b", -1.0), ("d", -2.0)]
VECTORS, _ = make_blobs(400, group_count=8)


def create_small_ranker(**arguments):
    return Ranker(SIDS, list("abcd"), {"new-a": [("a", 0.95)], "new-c": [("c", 0.8)]}, **arguments)


def get_ids(ranked):
    return [item_id for item_id, _ in ranked]


class ReferenceModel:
    """A random catalog, with a brute-force implementation of the formulas in docs/ranking.md."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.free_sids = self.random.sample(list(itertools.product(range(3), range(3), range(3), range(40))), 600)
        self.sids = {item: self.free_sids.pop() for item in make_item_ids(60)}
        self.training_ids = set(self.sids)
        self.live = set(self.sids)
        self.edges = {}
        self.ranker = Ranker(self.sids, self.training_ids)

    def apply_random_event(self):
        item = self.random.choice([*self.sids, *[f"new{len(self.sids)}"] * 3 * len(self.sids)])
        if item not in self.live:
            self.sids[item] = self.sids.get(item) or self.free_sids.pop()
            neighbors = [(other, self.random.randrange(1000) / 1000) for other in self.sample_ids(self.live, 3)]
            self.edges |= {(item, other): value for other, value in neighbors if {item, other} - self.training_ids}
            self.live.add(item)
            self.ranker.add(item, self.sids[item], neighbors)
        elif self.random.random() < 0.2:
            self.sids[item] = self.free_sids.pop()
            self.ranker.add(item, self.sids[item])
        else:
            self.live.remove(item)
            self.edges = {pair: value for pair, value in self.edges.items() if item not in pair}
            self.ranker.remove(item)

    def sample_ids(self, items, count):
        return self.random.sample(sorted(items), count)

    def bootstrap_ranker(self):
        neighbors = {item: [] for item in self.sample_ids(self.live, len(self.live))}
        for (item, other), value in self.edges.items():
            neighbors[item].append((other, value))
        deleted = {sid: item for item, sid in self.sids.items() if item not in self.live}
        return Ranker({item: self.sids[item] for item in neighbors}, self.training_ids, neighbors, deleted)

    def compute_scores(self, history, beams, allowed):
        sizes = Counter(self.sids[item][:depth] for item in self.live for depth in (1, 2, 3))
        decay_length = 0.6 * np.mean([1 - value for value in self.edges.values()])

        def compute_affinity(item, other):
            shared = [self.sids[item][:d] for d in (1, 2, 3) if self.sids[item][:d] == self.sids[other][:d]]
            cosine = self.edges.get((item, other), self.edges.get((other, item), -math.inf))
            weight = 0.25 if other in self.live else 0.75
            return math.exp((cosine - 1) / decay_length) + sum(weight / sizes[prefix] ** 0.5 for prefix in shared)

        def score_history(item):
            return sum(compute_affinity(item, other) / (1 + age) for age, other in enumerate(history[::-1][:20]))

        beam_ids = [item for item in beams if item in allowed & self.live]
        scores = {item: 1.6 / (rank + 5) + score_history(item) for rank, item in enumerate(beam_ids)}
        for item in allowed & self.live - self.training_ids:
            beam_evidence = sum(0.48 / (rank + 5) * compute_affinity(item, other) for rank, other in enumerate(beams))
            scores[item] = max(scores.get(item, 0), score_history(item) + beam_evidence)
        return {item: score for item, score in scores.items() if score}


@pytest.mark.parametrize("seed", range(8))
def test_incremental_and_bootstrapped_rankers_match_the_reference_scores(seed):
    reference = ReferenceModel(seed)
    for _ in range(500):
        reference.apply_random_event()
    bootstrapped_ranker = reference.bootstrap_ranker()
    for k, length, subset_fraction in itertools.product((3, 40), (0, 2, 25), (0.05, 1)):
        history = reference.sample_ids(reference.sids, length)
        beams = reference.sample_ids(reference.sids, 8)
        members = reference.sample_ids(reference.sids, int(subset_fraction * len(reference.sids)))
        exclude = reference.sample_ids(reference.sids, 40)
        scored_beams = [(item, -rank) for rank, item in enumerate(beams)]
        ranked = reference.ranker.rank(history, scored_beams, k, exclude, Subset("some", members))
        scores = reference.compute_scores(history, beams, set(members) - set(exclude))
        assert [score for _, score in ranked] == pytest.approx(sorted(scores.values(), reverse=True)[:k])
        assert dict(ranked) == pytest.approx({item: scores[item] for item in get_ids(ranked)})
        assert bootstrapped_ranker.rank(history, scored_beams, k, exclude, Subset("some", members)) == ranked


def test_beams_may_be_ids_or_sids_in_any_order_and_on_any_scale():
    expected = create_small_ranker().rank(["a"], BEAMS)
    assert get_ids(expected) == ["new-a", "b", "d"]
    padding_beams = [(None, 0.0), ("c", -np.inf), ("never seen", 0.0), ("b", -900.0)]
    for beams in ([(np.array([2, 0, 0]), np.float32(-70)), ([0, 1, 0], -0.1)], iter([*padding_beams, *BEAMS])):
        assert create_small_ranker().rank(np.array(["a"]), beams) == expected


def test_cosines_may_be_on_any_scale():
    rescaled_ranker = Ranker(SIDS, list("abcd"), {"new-a": [("a", 0.99)], "new-c": [("c", 0.96)]})
    assert dict(rescaled_ranker.rank(["a", "c"], BEAMS)) == pytest.approx(
        dict(create_small_ranker().rank(["a", "c"], BEAMS))
    )


def test_a_deleted_item_is_evidence_and_is_never_returned():
    ranker = create_small_ranker()
    ranker.remove("c")
    assert get_ids(ranker.rank(["c"], [])) == get_ids(ranker.rank([], [("c", 0)])) == ["new-c"]
    assert get_ids(ranker.rank([], [((1, 0, 0), 0)])) == ["new-c"]
    ranker.remove("new-c")
    assert ranker.rank(["c"], [("new-c", 0)]) == []


def test_zero_boost_without_reorder_preserves_the_beams():
    ranker = create_small_ranker()
    beams = [("d", -1), ("b", -2)]
    ranker.boost = 0
    assert get_ids(ranker.rank(["a"], beams)) == ["b", "d"]
    ranker.reorder = False
    assert get_ids(ranker.rank(["a"], beams)) == ["d", "b"]


def test_each_request_of_a_batch_has_its_own_filters_and_subsets_may_change():
    ranker = create_small_ranker()
    stock = Subset("in stock", ["d"])

    def rank_batch():
        ranked = ranker.rank_many([["a"]] * 3, [BEAMS] * 3, 2, [["new-a"], [], ["d"]], [None, stock, stock])
        return list(map(get_ids, ranked))

    assert rank_batch() == [["b", "d"], ["d"], []]
    stock.add(["new-a"])
    assert rank_batch() == [["b", "d"], ["new-a", "d"], ["new-a"]]


def run_filtered_search(beam_ids, **filters):
    trie = Trie.from_sids(list(SIDS), list(SIDS.values()), (4, 4, 4))
    scores = -np.arange(len(beam_ids))
    return trie.filtered(1, **filters).get_beams([SIDS[item_id] for item_id in beam_ids], scores, request=0)


@pytest.mark.parametrize("transform", [lambda beams: beams, lambda beams: beams[:1], sorted, iter, copy.deepcopy])
@pytest.mark.parametrize("filters", [{"exclude": [["new-a", "d"]]}, {"within": Subset("stock", ["b", "new-c"])}])
def test_search_filters_also_apply_to_cold_start_items(filters, transform):
    beams = run_filtered_search(["b", "d"], **filters)
    assert beams == [("b", 0)]
    assert set(get_ids(create_small_ranker().rank(["a", "c"], transform(beams)))) == {"b", "new-c"}
    assert get_ids(create_small_ranker().rank(["a", "c"], transform(beams), exclude=["b"])) == ["new-c"]


def test_the_filter_applies_to_empty_merged_and_pickled_beams():
    assert create_small_ranker().rank(["a", "c"], run_filtered_search([], within=Subset("empty"))) == []
    first = run_filtered_search(["b"], within=Subset("first", ["b"]))
    second = run_filtered_search(["d"], within=Subset("second", ["d", "new-c"]))
    assert set(get_ids(create_small_ranker().rank(["a", "c"], first + second))) == {"b", "d", "new-c"}
    beams = run_filtered_search(["b"], exclude=[["new-a"]], within=Subset("stock", SIDS))
    for pickled_beams in (pickle.loads(pickle.dumps(beams)), pickle.loads(pickle.dumps(beams[:1]))):
        assert get_ids(create_small_ranker().rank(["a"], pickled_beams, within=Subset("stock", SIDS))) == ["b"]
        with pytest.raises(InvalidInput, match="subset 'stock'"):
            create_small_ranker().rank(["a"], pickle.loads(pickle.dumps(pickled_beams)))


@pytest.mark.parametrize("has_popularity", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_prefix_beams_expand_to_their_most_probable_eligible_items(seed, has_popularity):
    reference = ReferenceModel(seed)
    ranker = reference.ranker
    ranker.boost = 0
    ranker.reorder = False
    for _ in range(20):
        for _ in range(20):
            reference.apply_random_event()
        counts = {item_id: reference.random.randrange(50) for item_id in reference.sample_ids(reference.sids, 40)}
        ranker.set_popularity(counts if has_popularity else {})
        exclude = reference.sample_ids(reference.sids, 20)
        prefixes = [reference.sids[item_id][: reference.random.randint(1, 4)] for item_id in exclude[-3:]]
        prefixes += [reference.sids[item_id][:3] for item_id in reference.sample_ids(reference.sids, 4)]
        beams = [(prefix, -3 * reference.random.random()) for prefix in prefixes]
        probabilities = Counter()
        for prefix, score in beams:
            item_ids = [item_id for item_id in reference.live if reference.sids[item_id][: len(prefix)] == prefix]
            weights = {
                item_id: counts.get(item_id, 0) + 1 if has_popularity else 1 / rank
                for rank, item_id in enumerate(sorted(item_ids, key=reference.sids.get), 1)
            }
            for item_id in weights.keys() - exclude:
                probability = math.exp(score) * weights[item_id] / sum(weights.values())
                probabilities[item_id] = max(probabilities[item_id], probability)
        ranked_ids = get_ids(ranker.rank([], beams, 5, exclude))
        expected = sorted(probabilities.values(), reverse=True)[:5]
        assert [probabilities[item_id] for item_id in ranked_ids] == pytest.approx(expected)


def test_prefix_beams_carry_their_filters_and_reach_new_items():
    trie = Trie.from_sids(list(SIDS), list(SIDS.values()), (4, 4, 4))
    view = trie.filtered(1, exclude=[["a", "b"]])
    beams = view.get_beams([(0, 0), (0, 1), (0, -4), (3, 3), (2, 0)], [-1, -2, -3, -4, -5], 0)
    assert beams == [((0, 0), -1), ((2, 0), -5)]
    ranker = create_small_ranker()
    ranker.boost = 0
    assert get_ids(ranker.rank([], beams)) == ["new-a", "d"]


def test_fit_follows_the_targets_or_a_share():
    ranker = create_small_ranker()
    histories = [["a"], ["c"], ["b"], ["b"]]
    beams = [[("d", -1)]] * 4
    assert ranker.fit(histories, beams, ["new-a", "new-c", "new-a", "new-a"], k=1)[2:] == (1, 1)
    assert ranker.boost > 1
    assert ranker.fit(histories, beams, ["new-a", "d", "d", "d"], k=1) == (1, True, 0.25, 1)
    assert ranker.boost == 1
    for share in (0, 0.25, 0.5, 1):
        assert ranker.fit(histories, beams, k=1, share=share).share == share
        assert np.mean([ranker.is_new(item) for [(item, _)] in ranker.rank_many(histories, beams, 1)]) == share


def test_fit_disables_reorder_if_it_lowers_recall():
    beams = [[("d", -1), ("b", -2)]] * 2
    fit = create_small_ranker().fit([["a"], ["c"]], beams, ["d", "new-c"], k=1, exclude=[["new-a"], []])
    assert (fit.reorder, fit.recall) == (False, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ranker: ranker.rank("a", BEAMS), "sequence of ids"),
        (lambda ranker: ranker.rank([], ["b", "d"]), "a beam is a pair"),
        (lambda ranker: ranker.rank([], ["b7"]), "a beam is a pair"),
        (lambda ranker: ranker.rank([], [("b", math.nan)]), "a beam is a pair"),
        (lambda ranker: ranker.rank([], [((0, 1, 0, 0), 0)]), "1 to 3 codes"),
        (lambda ranker: ranker.rank([], [("0-1-0", 0)]), "sequence of integers"),
        (lambda ranker: ranker.rank([], [((), 0)]), "1 to 3 codes"),
        (lambda ranker: ranker.set_popularity({"a": -1}), "count of 'a'"),
        (lambda ranker: ranker.set_popularity(["a"]), "takes a mapping"),
        (lambda ranker: ranker.rank([], BEAMS, k=0), "k must be"),
        (lambda ranker: ranker.rank([], BEAMS, exclude="b"), "sequence of ids"),
        (lambda ranker: ranker.rank([], BEAMS, within={"b"}), "takes a Subset"),
        (lambda ranker: ranker.rank_many([[]], []), "1 histories but 0"),
        (lambda ranker: setattr(ranker, "boost", math.nan), "boost must be"),
        (lambda ranker: ranker.fit([[]], [BEAMS]), "either"),
        (lambda ranker: ranker.fit([[]], [BEAMS], []), "0 entries for 1"),
        (lambda ranker: ranker.fit([[]], [BEAMS], ["b"]), "no target is a cold-start item"),
        (lambda ranker: ranker.fit([[]], [BEAMS], share=0.9), "from 0.000 to 0.333"),
        (lambda _: Ranker(SIDS, [1, 2]), "names none of this version's items"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InvalidInput, match=message):
        call(create_small_ranker())


def test_ranking_is_safe_while_another_thread_streams():
    reference = ReferenceModel(0)
    beams = [(item, 0) for item in make_item_ids(30)]
    stream = threading.Thread(target=lambda: [reference.apply_random_event() for _ in range(500)])
    stream.start()
    while stream.is_alive():
        assert len(set(get_ids(reference.ranker.rank(make_item_ids(20), beams)))) == 10
    assert reference.ranker.rank(make_item_ids(20), beams) == reference.bootstrap_ranker().rank(
        make_item_ids(20), beams
    )


@pytest.fixture
def model():
    return SemanticIds().fit(VECTORS[:300], ids=make_item_ids(300))


def rank_each_item(ranker):
    return [ranker.rank([item], [(item, 0)], exclude=[item]) for item in make_item_ids(300)]


def test_semantic_ids_keep_a_ranker_current_and_save_its_knn_edges(model, tmp_path):
    model.export(tmp_path / "export")
    ranker = model.ranker(trained_on=tmp_path / "export")
    model.add(VECTORS[:100] + 0.01 * VECTORS[300:], ids=make_item_ids(100, "new"))
    assert [get_ids(ranked)[0] for ranked in rank_each_item(ranker)[:100]] == make_item_ids(100, "new")
    model.remove([*make_item_ids(40), *make_item_ids(20, "new")])
    model.add(VECTORS[300:320], ids=[*make_item_ids(10), *make_item_ids(10, "new")])
    model.save(tmp_path / "model")
    for restored_model in (model, SemanticIds.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert rank_each_item(restored_model.ranker(make_item_ids(300))) == rank_each_item(ranker)


def test_a_model_is_carried_to_a_rebuild_with_its_original_export(model, tmp_path):
    model.export(tmp_path)
    exported_sids = model.sids_
    model.remove(make_item_ids(300)[250:])
    model.add(VECTORS[:100] + 0.01 * VECTORS[300:], ids=make_item_ids(100, "new"))
    model.rebuild()
    assert (model.sids_[:250] != exported_sids[:250]).any()
    results = rank_each_item(model.ranker(trained_on=tmp_path))
    assert results == rank_each_item(model.ranker(trained_on=make_item_ids(300)))
    assert [get_ids(ranked)[0] for ranked in results[:100]] == make_item_ids(100, "new")


def test_an_export_of_unrelated_sids_is_rejected(model, tmp_path):
    model.export(tmp_path)
    with pytest.raises(InvalidInput, match="use the version that was exported"):
        model.fit(VECTORS[100:], ids=make_item_ids(300)).ranker(str(tmp_path))
