"""`rank` beside the example model's beam search, at a million items: python -m benchmarks.ranker

The SIDs are random, and so are the model's weights and the histories. So a request's beams and history are
spread over the whole tree. A history of new items has the most k-NN edges for the ranker to follow.
"""

import statistics
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import torch

from benchmarks.trie import ITEMS, SIZES, make_attributes, make_ids, make_sids
from examples.small_model import MAX_HISTORY_LENGTH, make_model, make_tokenizer
from sidstream.client.filters.subset import Subset
from sidstream.client.huggingface import beam_search, sid_text, sid_token_ids
from sidstream.client.ranking.ranker import Ranker
from sidstream.client.trie.trie import Trie
from sidstream.core.arrays import Codes
from sidstream.core.index.knn_edges import EDGES_PER_ITEM
from sidstream.files.export.formats import format_level_tokens

NEW_ITEM_COUNT = 100_000
BEAMS = 30
REQUESTS = 160


def make_ranker(item_ids: list[str], sids: Codes) -> Ranker:
    """The last items are the new ones. Each has k-NN edges to its successors in SID order."""
    order = np.lexsort(sids.T[::-1])
    successor_indices = np.argsort(order)[-NEW_ITEM_COUNT:, None] + np.arange(1, EDGES_PER_ITEM + 1)
    cosines = np.linspace(0.9, 0.7, EDGES_PER_ITEM).tolist()
    neighbors = {
        item_id: [(item_ids[row], cosine) for row, cosine in zip(rows, cosines, strict=True)]
        for item_id, rows in zip(item_ids[-NEW_ITEM_COUNT:], order[successor_indices % ITEMS].tolist(), strict=True)
    }
    table = dict(zip(item_ids, zip(*sids.T.tolist(), strict=True), strict=True))
    start_time = time.perf_counter()
    ranker = Ranker(sids=table, trained_on=item_ids[:-NEW_ITEM_COUNT], neighbours=neighbors)
    print(f"making the ranker: {time.perf_counter() - start_time:.1f} s")
    del ranker
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    ranker = Ranker(sids=table, trained_on=item_ids[:-NEW_ITEM_COUNT], neighbours=neighbors)
    retained_bytes = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow_bytes
    tracemalloc.stop()
    print(f"its memory, beyond the table of ids and SIDs that a replica has: {retained_bytes / 1e6:.0f} MB")
    return ranker


def main() -> None:
    item_ids = make_ids()
    sids = make_sids(3)
    trie = Trie.from_sids(item_ids, sids, SIZES, make_attributes(ITEMS))
    ranker = make_ranker(item_ids, sids)
    ranker.set_attribute_source(trie)
    torch.manual_seed(0)
    tokenizer = make_tokenizer([token for pair in enumerate(SIZES) for token in format_level_tokens(*pair)])
    model = make_model(tokenizer).eval()
    token_ids = sid_token_ids(tokenizer, SIZES)
    rng = np.random.default_rng(0)
    half = Subset("half", item_ids[::2])
    for name, batch_size, within, first_row in (
        ("one request", 1, None, 0),
        ("a history of new items", 1, None, ITEMS - NEW_ITEM_COUNT),
        ("in a subset", 1, half, 0),
        ("batches of 16", 16, None, 0),
    ):
        rows = rng.integers(first_row, ITEMS, size=(REQUESTS, MAX_HISTORY_LENGTH))
        search_times = []
        rank_times = []
        for batch_rows in np.split(rows, REQUESTS // batch_size):
            histories = [[item_ids[row] for row in history] for history in batch_rows]
            inputs = tokenizer(["<s>" + sid_text(sids[history]) for history in batch_rows], return_tensors="pt")
            start = time.perf_counter()
            beams = beam_search(model, inputs, trie, token_ids, BEAMS, exclude=histories, within=within)
            middle = time.perf_counter()
            ranker.rank_many(histories, beams, k=10)
            search_times.append(middle - start)
            rank_times.append(time.perf_counter() - middle)
        search_ms, rank_ms = (1000 * statistics.median(times) / batch_size for times in (search_times, rank_times))
        print(f"{name}: beam search {search_ms:.1f} ms, rank {rank_ms:.2f} ms, 1/{search_ms / rank_ms:.0f} of it")
    for name, depth, has_where in (("prefixes of three codes", 3, False), ("a new `where`", len(SIZES), True)):
        rank_times = []
        for request_rows in rng.integers(ITEMS, size=(REQUESTS, MAX_HISTORY_LENGTH + BEAMS)):
            history = [item_ids[row] for row in request_rows[BEAMS:]]
            random_beams = [(sid[:depth], -rank / 10) for rank, sid in enumerate(sids[request_rows[:BEAMS]].tolist())]
            where = {"in_stock": True, "price": {"$lt": rng.uniform(20, 40)}} if has_where else None
            start = time.perf_counter()
            ranker.rank(history, random_beams, exclude=history, where=where)
            rank_times.append(time.perf_counter() - start)
        print(f"random beams, {name}: rank {1000 * statistics.median(rank_times):.2f} ms")


if __name__ == "__main__":
    main()
