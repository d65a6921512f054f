"""`where` expressions, in the trie and the ranker."""

import itertools
import math
import operator
import pickle
import random
import threading

import numpy as np
import pyarrow as pa
import pytest

from sidstream import Ranker, Subset, Trie
from sidstream.client.filters import columns
from sidstream.client.trie import trie as trie_module
from sidstream.errors import InvalidInput
from tests.client.test_filters import enumerate_items

SCHEMA = {"in_stock": "bool", "brand": "keyword", "countries": "keywords", "price": "number"}
COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(trie_module, "MIN_MERGE_THRESHOLD", 40)
    monkeypatch.setattr(columns, "_MIN_SPARE_ENTRIES", 4)
    monkeypatch.setattr(columns, "_MAX_COMPARED_BYTES", 16)


def matches_document(where, values):
    """The reference implementation of MongoDB's semantics."""
    logical_operators = {
        "$and": lambda terms: all(matches_document(term, values) for term in terms),
        "$or": lambda terms: any(matches_document(term, values) for term in terms),
        "$not": lambda term: not matches_document(term, values),
    }
    return all(
        logical_operators[key](operand) if key in logical_operators else matches_value(operand, values.get(key))
        for key, operand in where.items()
    )


def matches_value(operators, value):
    terms = value if isinstance(value, list) else [] if value is None else [value]
    tests = {
        "$eq": lambda operand: operand in terms,
        "$ne": lambda operand: operand not in terms,
        "$in": lambda operands: any(term in operands for term in terms),
        "$nin": lambda operands: all(term not in operands for term in terms),
        "$exists": lambda operand: (value is not None) == operand,
        "$not": lambda operand: not matches_value(operand, value),
    }
    return all(
        tests[name](operand) if name in tests else value is not None and COMPARISONS[name](value, operand)
        for name, operand in (operators if isinstance(operators, dict) else {"$eq": operators}).items()
    )


class RandomCatalog:
    """Random items, changes and expressions, applied to a trie, a ranker and plain dicts."""

    def __init__(self, seed, sizes, item_count):
        self.random = random.Random(seed)
        codes = [sorted({*range(min(size, 3 + 5 * level)), size - 1}) for level, size in enumerate(sizes)]
        self.free_sids = list({tuple(map(self.random.choice, codes)) for _ in range(3000)})
        self.random.shuffle(self.free_sids)
        self.sids = {f"item{n}": self.free_sids.pop() for n in range(item_count)}
        self.values = {item_id: self.sample_values() for item_id in self.sids}
        attributes = {name: [values.get(name) for values in self.values.values()] for name in SCHEMA}
        self.trie = Trie.from_sids(list(self.sids), list(self.sids.values()), sizes, attributes, SCHEMA)
        self.ranker = Ranker(self.sids, list(self.sids)[: item_count // 2])
        self.ranker.set_attribute_source(self.trie)

    def sample_term(self, name):
        if name == "in_stock":
            return self.random.random() < 0.5
        if name == "price":
            return self.random.randrange(-3, 30) / 10
        # Frequent terms have bitmaps, and rare ones do not.
        return f"k{self.random.randrange(self.random.choice([3, 20, 2000]))}"

    def sample_values(self):
        values = {name: self.sample_term(name) for name in SCHEMA}
        values["countries"] = [self.sample_term("countries") for _ in range(self.random.randrange(5))]
        return {name: value for name, value in values.items() if self.random.random() < 0.8}

    def sample_operators(self, name, depth):
        operands = {
            **{key: self.sample_term(name) for key in ("$eq", "$ne", *(COMPARISONS if name == "price" else ()))},
            **{key: [self.sample_term(name) for _ in range(self.random.choice([0, 2, 60]))] for key in ("$in", "$nin")},
            "$exists": self.random.random() < 0.5,
            **({"$not": self.sample_operators(name, depth - 1)} if depth else {}),
        }
        return dict(self.random.sample(list(operands.items()), self.random.choice([1, 1, 2])))

    def sample_where(self, depth=2):
        where = {}
        for key in self.random.sample(
            [*SCHEMA, *(["$and", "$or", "$not"] if depth else [])], self.random.choice([1, 1, 2])
        ):
            if key == "$not":
                where[key] = self.sample_where(depth - 1)
            elif key in SCHEMA:
                where[key] = self.sample_term(key) if self.random.random() < 0.3 else self.sample_operators(key, 1)
            else:
                where[key] = [self.sample_where(depth - 1) for _ in range(2)]
        return where

    def sample_ids(self, count):
        return [f"item{n}" for n in self.random.sample(range(300), count)]

    def apply_random_change(self):
        (item_id,) = self.sample_ids(1)
        action = self.random.random()
        if action < 0.6:
            self.trie.set_attributes(item_id, values := self.sample_values())
            if item_id in self.sids:
                self.values[item_id] = values
        elif action < 0.7:
            self.trie.remove(item_id)
            self.ranker.remove(item_id)
            self.sids.pop(item_id, None)
            self.values.pop(item_id, None)
        else:
            if action < 0.9 or item_id not in self.sids:
                self.sids[item_id] = self.free_sids.pop()
            values = self.random.choice([None, self.sample_values(), self.sample_values()])
            self.values[item_id] = self.values.get(item_id, {}) if values is None else values
            self.trie.add(item_id, self.sids[item_id], values)
            self.ranker.add(item_id, self.sids[item_id])

    def find_matches(self, where):
        return {item_id for item_id, values in self.values.items() if matches_document(where or {}, values)}


@pytest.mark.parametrize("item_count", [0, 128, 300])
@pytest.mark.parametrize("sizes", [(4, 8, 40, 3), (256,) * 4, (2048,) * 7])
def test_where_matches_a_linear_scan(sizes, item_count):
    catalog = RandomCatalog(item_count + len(sizes), sizes, item_count)
    member_ids = set(catalog.sample_ids(200))
    subset = Subset("some", member_ids)
    states = []
    for step in range(900):
        if step % 60 == 0:
            where = [None, *[catalog.sample_where()] * 2, *(catalog.sample_where() for _ in range(5))]
            exclude = [catalog.sample_ids(catalog.random.choice([0, 5, 150])) for _ in where]
            within = [None, None, None, subset] * 2
            expected = []
            for expression, excluded_ids, request_subset in zip(where, exclude, within, strict=True):
                item_ids = catalog.find_matches(expression) - set(excluded_ids)
                item_ids &= member_ids if request_subset else item_ids
                expected.append({item_id: catalog.sids[item_id] for item_id in item_ids})
            states.append((catalog.trie.filtered(8, exclude=exclude, within=within, where=where), expected))
        catalog.apply_random_change()
    assert {item_id: catalog.trie.get_attributes(item_id) for item_id in catalog.sids} == catalog.values
    # Checked last, to verify that later updates do not affect earlier views.
    for view, expected in states:
        assert enumerate_items(view, len(sizes)) == expected
        for request, sids in enumerate(expected):
            assert view.items_under([], request) == sorted(sids, key=sids.get)


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_the_ranker_applies_where_as_it_applies_a_subset_of_the_matches(depth):
    catalog = RandomCatalog(depth, (4, 8, 16, 32), 200)
    for _ in range(25):
        where = catalog.sample_where()
        history = catalog.sample_ids(5)
        sids = [sid[:depth] for sid in catalog.random.sample(list(catalog.sids.values()), 12)]
        beams = catalog.trie.filtered(1, where=where).get_beams(sids, range(12), 0)
        for _ in range(20):
            catalog.apply_random_change()
        plain_beams = [(target, score) for target, score in beams]
        expected = catalog.ranker.rank(history, plain_beams, within=Subset("matches", catalog.find_matches(where)))
        assert catalog.ranker.rank(history, plain_beams, where=where) == expected
        assert catalog.ranker.rank(history, beams) == expected
        assert catalog.ranker.rank(history, pickle.loads(pickle.dumps(beams))) == expected


def test_a_batch_sees_one_state_during_concurrent_changes():
    sids = list(itertools.product(range(16), repeat=3))
    trie = Trie.from_sids([], [], (16, 16, 16), attribute_types=SCHEMA)
    stop_requested = threading.Event()
    errors = []

    def check_requests():
        where = [None, {"in_stock": True, "price": 1}, {"in_stock": False, "price": 0}]
        while not stop_requested.is_set():
            total, *counts = trie.filtered(3, where=where).counts
            if total != sum(counts):
                errors.append((total, counts))

    readers = [threading.Thread(target=check_requests) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        for n in range(1500):
            trie.add(str(n), sids[n], {"in_stock": True, "price": 1})
            trie.set_attributes(str(n - 20), {"in_stock": False, "price": 0})
            trie.remove(str(n - 50))
        assert all(reader.is_alive() for reader in readers)
    finally:
        stop_requested.set()
        for reader in readers:
            reader.join()
    assert not errors
    assert trie.filtered(1, where={"in_stock": True}).counts.tolist() == [20]


def create_small_trie(attributes=None, attribute_types=None):
    if attributes is None:
        attributes = {"in_stock": [True, None], "brand": ["x", "y"], "countries": [["DE"], []], "price": [1, 2.5]}
    return Trie.from_sids(["a", "b"], [(1, 0), (0, 1)], (4, 4), attributes, attribute_types)


@pytest.mark.parametrize(
    ("column", "expected_type", "expected_values"),
    [
        (np.array([True, False]), "bool", [True, False]),
        (np.array([math.nan, 2], np.float32), "number", [None, 2]),
        (np.array([7, 2], np.uint8), "number", [7, 2]),
        (np.array(["x", "y"]), "keyword", ["x", "y"]),
        (pa.chunked_array([["x"], [None]], pa.string()), "keyword", ["x", None]),
        (pa.array(["x", "y"]).dictionary_encode(), "keyword", ["x", "y"]),
        ([None, ("DE", "FR")], "keywords", [None, ["DE", "FR"]]),
        ([[], []], "keywords", [[], []]),
    ],
)
def test_types_are_inferred_from_the_columns(column, expected_type, expected_values):
    trie = create_small_trie({"field": column})
    assert trie.attribute_types == {"field": expected_type}
    assert [trie.get_attributes(item_id).get("field") for item_id in "ab"] == expected_values


def test_an_attribute_can_be_declared_later():
    trie = create_small_trie(pa.table({"price": [1, 2]}))
    trie.declare_attributes({"price": "number", "brand": "keyword"})
    assert trie.filtered(1, where={"brand": {"$exists": False}}).items_under([], 0) == ["b", "a"]
    trie.set_attributes("a", {"brand": "x"})
    assert trie.filtered(1, where={"brand": {"$exists": False}}).items_under([], 0) == ["b"]
    assert trie.get_attributes("a") == {"brand": "x"}


def test_term_codes_widen_as_the_dictionary_grows(monkeypatch):
    monkeypatch.setattr(columns, "_MIN_SPARE_ENTRIES", 1024)
    trie = create_small_trie()
    for n in range(300):
        trie.set_attributes("a", {"brand": f"brand{n}"})
        assert trie.filtered(1, where={"brand": f"brand{n}"}).items_under([], 0) == ["a"]


def nest_negations(depth):
    return {"$not": nest_negations(depth - 1)} if depth else {"price": 1}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"colour": "red"}, "unknown attribute 'colour'; declared attributes: in_stock, brand"),
        ({"$or": [{"price": {"$exists": True}}, {"colour": {"$in": []}}]}, "unknown attribute"),
        ({"price": "1"}, "has type number"),
        ({"price": True}, "has type number"),
        ({"in_stock": 1}, "has type bool"),
        ({"brand": {"$gt": "a"}}, "needs a number"),
        ({"brand": {"$in": "acme"}}, "takes a list"),
        ({"brand": {"$in": ["acme", 1]}}, "mix the types"),
        ({"countries": ["DE"]}, r"use \$in"),
        ({"price": None}, r"\$exists for an unset"),
        ({"price": math.nan}, "must be a bool"),
        ({"price": 10**400}, "range of float64"),
        ({"price": {"$exists": 1}}, "true or false"),
        ({"price": {"$regex": "x"}}, "unknown operator"),
        ({"price": {}}, "nonempty mapping"),
        ({"$nor": []}, "expected an attribute name"),
        ({"$or": []}, "nonempty list"),
        ("price > 1", "nonempty mapping"),
        ([{"price": 1}] * 2, "2 entries for a batch of 1"),
        (nest_negations(9), "more than 8 deep"),
        ({"$or": [{"price": 1}] * 65}, "more than 64 conditions"),
        ({"price": {"$in": list(range(1025))}}, "more than 1024 values"),
    ],
)
def test_invalid_expressions_are_rejected(where, message):
    trie = create_small_trie()
    ranker = Ranker({"a": (1, 0)}, ["a"])
    ranker.set_attribute_source(trie)
    # True equals 1, so these must not be returned from the cache.
    trie.filtered(2, where=[{"price": 1}, {"in_stock": True}])
    with pytest.raises(InvalidInput, match=message):
        trie.filtered(1, where=where)
    with pytest.raises(InvalidInput, match=message):
        ranker.rank_many([[]], [[]], where=where)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: create_small_trie({"price": [1]}), "'price'.*1 values for 2 items"),
        (lambda _: create_small_trie({"price": [1, "2"]}), "invalid column"),
        (lambda _: create_small_trie({"price": [1, math.inf]}), "infinite"),
        (lambda _: create_small_trie({"price": [None, None]}), "declare its type"),
        (lambda _: create_small_trie({"price": ["1", "2"]}, {"price": "number"}), "its type is number"),
        (lambda _: create_small_trie({"tags": ["DE", "FR"]}, {"tags": "keywords"}), "its type is keywords"),
        (lambda _: create_small_trie({"tags": [[1], [2]]}), "its type is keywords"),
        (lambda trie: trie.set_attributes("a", {"price": "1"}), "price"),
        (lambda trie: trie.add("c", (2, 2), {"colour": "red"}), "not declared"),
        (lambda trie: trie.declare_attributes({"price": "bool"}), "type cannot change"),
        (lambda trie: trie.snapshot().filtered(1, where={"price": 1}), "pass the trie"),
        (lambda trie: Ranker({"a": (3, 3)}, ["a"]).set_attribute_source(trie), "another version"),
        (lambda _: Ranker({"a": (1, 0)}, ["a"]).rank([], [], where={"price": 1}), "set_attribute_source"),
    ],
)
def test_invalid_attributes_are_rejected(call, message):
    trie = create_small_trie()
    with pytest.raises(InvalidInput, match=message):
        call(trie)
    assert (len(trie), trie.get_attributes("a")["price"]) == (2, 1)
