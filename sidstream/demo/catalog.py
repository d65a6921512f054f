"""The items that the demo streams: a synthetic shop catalog, or the user's file."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.files.read.embeddings import read_embeddings
from sidstream.files.read.labels import read_labels
from sidstream.files.read.table import LogCallback

_DEPARTMENTS = {
    "kitchen": ("kettle", "frying pan", "chef's knife", "teapot", "mixing bowl", "coffee grinder"),
    "outdoor": ("tent", "backpack", "sleeping bag", "camping stove", "head torch", "hammock"),
    "audio": ("headphones", "speaker", "microphone", "turntable", "earbuds", "soundbar"),
    "clothing": ("rain jacket", "scarf", "running shoes", "cardigan", "jeans", "sun hat"),
    "office": ("desk lamp", "notebook", "fountain pen", "chair", "stapler", "monitor stand"),
    "garden": ("watering can", "pruning shears", "planter", "hose", "bird feeder", "spade"),
}
_STYLES = ("classic", "compact", "deluxe", "lightweight", "heavy-duty", "travel", "eco", "vintage")
_COLORS = ("red", "blue", "green", "black", "white", "grey")
_DIMENSION = 64
_NEAR_DUPLICATE_COUNT = 80


@dataclass(frozen=True)
class DemoCatalog:
    item_ids: list[str]
    titles: list[str]
    vectors: Matrix
    # The number of leading rows that are loaded as version 1. The rest are streamed.
    initial_count: int


def read_catalog(
    file: Path, titles: Path | None, log_callback: LogCallback | None = None, **columns: Any
) -> DemoCatalog:
    embeddings = read_embeddings(file, log_callback=log_callback, **columns)
    if not embeddings.item_ids:
        raise InvalidInput(f"{file} has no items")
    labels = read_labels(titles, item_ids=embeddings.item_ids, log_callback=log_callback) if titles else {}
    display_titles = [labels.get(item_id, f"item {item_id}")[:70] for item_id in embeddings.item_ids]
    return DemoCatalog(
        embeddings.item_ids, display_titles, embeddings.vectors, initial_count=2 * len(embeddings.item_ids) // 3
    )


def generate_shop_catalog(seed: int = 0) -> DemoCatalog:
    """Generate items whose vectors are weighted sums of random vectors for the words of their titles."""
    rng = np.random.default_rng(seed)
    products = [(department, noun) for department, nouns in _DEPARTMENTS.items() for noun in nouns]
    words = [*_DEPARTMENTS, *(noun for _, noun in products), *_STYLES, *_COLORS]
    word_vectors = dict(zip(words, rng.standard_normal((len(words), _DIMENSION)), strict=True))
    rows = [(*product_type, style, color, "") for product_type, style, color in product(products, _STYLES, _COLORS)]
    rows = [rows[index] for index in rng.permutation(len(rows))]
    initial_count = 2 * len(rows) // 3
    # A final burst of near-duplicates makes one cluster exceed the split threshold.
    rows += [("kitchen", "kettle", "vintage", "red", f", edition {n}") for n in range(1, _NEAR_DUPLICATE_COUNT + 1)]
    vectors = np.array(
        [
            word_vectors[department] + word_vectors[noun] + 0.45 * word_vectors[style] + 0.2 * word_vectors[color]
            for department, noun, style, color, _ in rows
        ]
    )
    return DemoCatalog(
        [f"sku{index}" for index in range(1, len(rows) + 1)],
        [f"{color} {style} {noun}{edition}" for _, noun, style, color, edition in rows],
        vectors + 0.05 * rng.standard_normal(vectors.shape),
        initial_count,
    )
