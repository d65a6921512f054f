"""A substitute for your deployment: the demo's synthetic catalog on temporary servers, and synthetic shoppers."""

import atexit
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np

from sidstream.admin.load import load_index
from sidstream.core.arrays import normalize_rows
from sidstream.demo.catalog import generate_shop_catalog
from sidstream.demo.stack import start_demo_stack
from sidstream.observability.logging import configure_logs
from sidstream.runtime.backends import open_backends
from sidstream.settings import LogSettings

_NEW_ITEM_COUNT = 150


class Shop:
    """Starts Redis, a mock broker and the daemon, and points the `SIDSTREAM_` variables at them until exit.

    The index holds `known` as version 1. `new_ids` and `new_vectors` have not been sent.
    """

    def __init__(self) -> None:
        catalog = generate_shop_catalog()
        initial_count = catalog.initial_count
        item_ids = catalog.item_ids[: initial_count + _NEW_ITEM_COUNT]
        self._vectors = catalog.vectors[: initial_count + _NEW_ITEM_COUNT]
        self.known = item_ids[:initial_count]
        self.new_ids = item_ids[initial_count:]
        self.new_vectors = self._vectors[initial_count:]
        self.titles = dict(zip(item_ids, catalog.titles, strict=False))
        configure_logs(LogSettings(level="error"))
        servers = ExitStack()
        atexit.register(servers.close)
        stack = servers.enter_context(start_demo_stack())
        with open_backends(stack.settings) as backends:
            load_index(backends, self.known, self._vectors[:initial_count])
        stack.daemon.start()

    def run(self, *arguments: str) -> None:
        """Run a `sidstream` command."""
        subprocess.run([sys.executable, "-m", "sidstream", *arguments], check=True)

    def histories(self, shoppers: int, on_sale: Iterable[str], seed: int = 0) -> list[list[str]]:
        """Sample 6 purchases per shopper from `on_sale`, weighted by popularity and similarity to the previous one."""
        rng = np.random.default_rng(seed)
        item_ids = np.array(list(self.titles))
        available_ids = set(on_sale)
        vectors = normalize_rows(self._vectors)
        popularity = np.random.default_rng(0).normal(size=len(item_ids))
        popularity[[item_id not in available_ids for item_id in item_ids]] = -np.inf
        similarity_logits = np.zeros((shoppers, len(item_ids)))
        purchases = np.zeros((shoppers, 0), int)
        for _ in range(6):
            logits = similarity_logits + popularity + rng.gumbel(size=similarity_logits.shape)
            np.put_along_axis(logits, purchases, -np.inf, axis=1)
            purchases = np.column_stack([purchases, logits.argmax(axis=1)])
            similarity_logits = 15 * vectors[purchases[:, -1]] @ vectors.T
        return item_ids[purchases].tolist()
