"""The ranker, with its defaults, behind the example's Hugging Face model: python -m benchmarks.language_model DATA

A tenth of Beauty's items are held out of the build and of training. The model and its beams are cached in
--folder.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.quality.files import Trial, save_arrays
from benchmarks.quality.methods import make_sids
from benchmarks.quality.protocols import load_cases, load_training_interactions
from benchmarks.quality.ranking import compare_rankers, format_tables
from sidstream.client.trie.trie import Trie
from sidstream.core.arrays import Floats, Ints, Matrix
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.layout import BuildOptions
from sidstream.files.export.directory import write_export
from sidstream.files.sid_table import SidTable

TRIAL = Trial("beauty", "default", 0, "random")
SIZES = BuildOptions().codebook_sizes
EPOCHS = 20
BEAMS = 30
# Validation serves only to tune TIGER's rule, so a random sample suffices.
REQUESTS = {"validation": 3000, "test": None}
_BATCH_SIZE = 16


def to_item_ids(interactions: Interactions) -> list[list[str]]:
    return [list(map(str, items)) for items in np.split(interactions.items, interactions.ends[:-1])]


def train_model(data_directory: Path, directory: Path) -> None:
    from examples.small_model import train

    sids, is_new = TRIAL.load(directory)
    training_rows = np.flatnonzero(~is_new)
    write_export(
        SidTable(list(map(str, training_rows)), sids[training_rows], SIZES),
        directory / "export",
        ["parquet", "index-json"],
    )
    for component in train(
        directory / "export", to_item_ids(load_training_interactions(TRIAL, data_directory, is_new)), EPOCHS
    ):
        component.save_pretrained(directory / "model.partial")
    (directory / "model.partial").rename(directory / "model")


def run_beam_search(data_directory: Path, directory: Path, split: str) -> tuple[Ints, Floats]:
    """Return items and log-probabilities, [requests, beams]. The items of a request that was not sampled are -1."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.small_model import MAX_HISTORY_LENGTH
    from sidstream.client.huggingface import beam_search, sid_text, sid_token_ids

    model = AutoModelForCausalLM.from_pretrained(directory / "model")
    tokenizer = AutoTokenizer.from_pretrained(directory / "model", padding_side="left")
    sids, is_new = TRIAL.load(directory)
    trie = Trie.from_sids(list(map(str, range(len(sids)))), sids, SIZES)
    token_ids = sid_token_ids(tokenizer, SIZES)
    interactions = load_cases(TRIAL, data_directory, split, is_new).histories
    histories = np.split(interactions.items, interactions.ends[:-1])
    sample = np.random.default_rng(0).permutation(len(histories))[: REQUESTS[split]]
    # Prompts of similar length share a batch, which minimizes padding.
    sample = sample[np.argsort(interactions.lengths[sample], kind="stable")]
    items = np.full((len(histories), BEAMS), -1, np.int32)
    scores = np.full(items.shape, -np.inf, np.float32)
    for rows in np.array_split(sample, len(sample) // _BATCH_SIZE):
        prompts = ["<s>" + sid_text(sids[histories[row][-MAX_HISTORY_LENGTH:]]) for row in rows]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        results = beam_search(model, inputs, trie, token_ids, BEAMS, exclude=[histories[row] for row in rows])
        for row, beams in zip(rows, results, strict=True):
            items[row], scores[row] = zip(*((int(item), score) for item, score in beams), strict=True)
    return items, scores


def load_cached_beams(data_directory: Path, directory: Path, split: str) -> tuple[Ints, Floats]:
    path = directory / f"{split}-beams.npz"
    if not path.exists():
        if not (directory / "model").exists():
            train_model(data_directory, directory)
        save_arrays(
            path, dict(zip(("items", "scores"), run_beam_search(data_directory, directory, split), strict=True))
        )
    with np.load(path) as archive:
        return archive["items"], archive["scores"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language_model", description=__doc__)
    parser.add_argument("data", type=Path, help="holds beauty/")
    parser.add_argument("--folder", type=Path, default=Path("build/language-model"))
    arguments = parser.parse_args()
    if not TRIAL.get_path(arguments.folder).exists():
        make_sids(TRIAL, arguments.data, arguments.folder)
    beams: dict[str, Matrix] = {}
    for split in REQUESTS:
        beams[f"{split}_items"], beams[f"{split}_scores"] = load_cached_beams(arguments.data, arguments.folder, split)
    print(
        format_tables([{"of": asdict(TRIAL), "ways": compare_rankers(TRIAL, arguments.data, arguments.folder, beams)}])
    )


if __name__ == "__main__":
    main()
