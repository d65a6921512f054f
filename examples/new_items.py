"""Export, train a small model, serve it, stream new items, and see them recommended.

python -m examples.new_items   (needs the `torch` and `demo` extras; docs/decoding.md explains each step)
"""

import tempfile
import time
from pathlib import Path

from examples.shop import Shop
from examples.small_model import MAX_HISTORY_LENGTH, train
from sidstream import Client, Producer, Subset
from sidstream.client.huggingface import beam_search, sid_text, sid_token_ids

print("1. Starting the servers, and exporting version 1.")
shop = Shop()
with tempfile.TemporaryDirectory() as directory, Client.from_settings().subscribe(1, follow=True) as replica:
    export = Path(directory, "export")
    shop.run("export", "-o", str(export))

    print("\n2. Training on 4,000 synthetic shoppers.")
    model, tokenizer = train(export, shop.histories(4000, shop.known), epochs=5)
    trie = replica.trie()
    ranker = replica.ranker(trained_on=export)
    token_ids = sid_token_ids(tokenizer, trie.codebook_sizes)

    def recommend_items(histories: list[list[str]], within: Subset | None = None) -> dict[str, list[list[str]]]:
        """Return ten items for each history, without the ranker and with it."""
        sids = [
            [replica.get(item, include_deleted=True) for item in history[-MAX_HISTORY_LENGTH:]] for history in histories
        ]
        prompts = ["<s>" + sid_text(history_sids) for history_sids in sids]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        beams = beam_search(model, inputs, trie, token_ids, exclude=histories, within=within)
        ranked = ranker.rank_many(histories, beams, k=10)
        return {
            name: [[item for item, _ in pairs[:10]] for pairs in lists]
            for name, lists in (("beam search alone", beams), ("with the ranker", ranked))
        }

    def print_items(items: list[str]) -> None:
        for item in items:
            print(f"   {'*' if item in shop.new_ids else ' '} {shop.titles[item]}")

    print(f"\n3. Streaming {len(shop.new_ids)} new items. The model stays as it is.")
    with Producer.from_settings() as producer:
        producer.send(shop.new_ids, shop.new_vectors)
    deadline = time.monotonic() + 120
    while len(trie) < len(shop.titles):
        if time.monotonic() > deadline:
            raise SystemExit("the daemon assigned no SIDs to the new items within 120 s")
        time.sleep(0.01)

    print("\n4. How often a new shopper's next purchase is among the ten recommended:")
    shoppers = shop.histories(400, shop.titles, seed=1)
    histories = [purchases[:-1] for purchases in shoppers]
    targets = [purchases[-1] for purchases in shoppers]
    results = recommend_items(histories)
    for name, lists in results.items():
        hits: dict[bool, list[bool]] = {True: [], False: []}
        for target, items in zip(targets, lists, strict=True):
            hits[target in shop.new_ids].append(target in items)
        new, known = (f"{sum(hits[kind])} of {len(hits[kind])}" for kind in (True, False))
        print(f"   {name + ':':<19}{new} new items, {known} known items")

    print(f"\n5. For the first shopper, who last bought a {shop.titles[histories[0][-1]]} (* new):")
    print_items(results["with the ranker"][0])

    print("\n6. The same, once everything red, blue or green has sold out:")
    in_stock = Subset("in stock", shop.titles)
    in_stock.remove(item for item, title in shop.titles.items() if title.startswith(("red", "blue", "green")))
    print_items(recommend_items(histories[:1], in_stock)["with the ranker"][0])
