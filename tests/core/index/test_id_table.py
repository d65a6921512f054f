"""The id table, against a list and a dict."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidstream.core.index.id_table import IdTable, StringArray
from sidstream.core.kernels.hash_table import find_rows, hash_strings, insert_rows


@settings(max_examples=60)
@given(st.lists(st.text("ab\0é😀\ud800", max_size=5), unique=True, max_size=200), st.integers(1, 50))
def test_ids_round_trip_while_the_table_grows(item_ids, chunk_size):
    table = IdTable(StringArray.from_strings(item_ids[:chunk_size]))
    for count in range(chunk_size, len(item_ids) + chunk_size, chunk_size):
        expected = [row if row < count else -1 for row in range(len(item_ids))]
        assert table.find_rows(StringArray.from_strings(item_ids)).tolist() == expected
        table.append(StringArray.from_strings(item_ids[count : count + chunk_size]))
    assert list(table) == item_ids
    assert table.take(np.arange(len(item_ids))[::-1]).tolist() == item_ids[::-1]


def test_ids_with_the_same_slot_and_tag_are_distinguished():
    # The first step of the hash is `seed ^ byte`, and a state of 0 stays 0 under further zero bytes.
    seed = np.uint64(ord("a"))
    item_ids = StringArray.from_strings(["a", "a\0", "a\0\0", "a\0\0\0"])
    assert not hash_strings(*item_ids, seed).any()
    table = np.full(4, -1, np.int32)
    insert_rows(table, *item_ids, 0, 3, seed)
    assert find_rows(table, *item_ids, *item_ids, seed).tolist() == [0, 1, 2, -1]


@pytest.mark.parametrize("row", [-1, 2])
def test_a_row_out_of_range_raises_index_error(row):
    with pytest.raises(IndexError):
        IdTable(StringArray.from_strings(["a", "b"]))[row]


def test_a_pickled_table_finds_its_ids_in_another_process():
    """A `SemanticIds` holds one, and scikit-learn's users pickle their models."""
    table = IdTable(StringArray.from_strings([str(row) for row in range(100)]))
    assert table.find_rows(StringArray.from_strings(["7"])).tolist() == [7]
    script = """
import numpy, pickle, sys
table = pickle.load(sys.stdin.buffer)
assert table.find_rows(table.take(numpy.arange(100))).tolist() == list(range(100))
"""
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(table), env=environment, check=True)
