"""The files that join the stages: catalogs in, SID files between, scores out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from sidstream.core.arrays import Codes, Ints, Mask, Matrix
from sidstream.core.collaborative.interactions import Interactions
from sidstream.errors import InvalidInput

Record = dict[str, Any]
# Which items are new to the model: none, a random tenth, or those first seen after a date.
PROTOCOLS = ("full", "random", "dated")


@dataclass(frozen=True, order=True)
class Trial:
    """One set of SIDs, kept as CATALOGUE.METHOD.SEED.PROTOCOL.npz."""

    catalogue: str
    method: str
    seed: int
    protocol: str = "full"

    @classmethod
    def from_path(cls, path: Path) -> Self:
        parts = path.stem.split(".")
        if len(parts) < 4 or not parts[-2].isdecimal() or parts[-1] not in PROTOCOLS:
            raise InvalidInput(f"{path.name!r} is not named CATALOGUE.METHOD.SEED.PROTOCOL.npz")
        return cls(parts[0], ".".join(parts[1:-2]), int(parts[-2]), parts[-1])

    def get_path(self, directory: Path) -> Path:
        return directory / f"{self.catalogue}.{self.method}.{self.seed}.{self.protocol}.npz"

    def save(self, directory: Path, sids: Ints, held_out: Mask | None = None) -> None:
        held_out = np.zeros(len(sids), dtype=bool) if held_out is None else held_out
        save_arrays(self.get_path(directory), {"sids": sids, "held_out": held_out})

    def load(self, directory: Path) -> tuple[Codes, Mask]:
        with np.load(self.get_path(directory)) as arrays:
            return arrays["sids"], arrays["held_out"]


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file that exists is taken to be complete.
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.savez_compressed(file, **arrays)
    partial.replace(path)


def read_vectors(data_directory: Path, catalog: str) -> Matrix:
    return np.load(data_directory / catalog / "embeddings.npy")


def read_categories(data_directory: Path, catalog: str) -> list[str]:
    """Each item's whole category path."""
    with (data_directory / catalog / "items.jsonl").open(encoding="utf-8") as lines:
        return [" > ".join(json.loads(line)["categories"]) for line in lines]


def read_interactions(data_directory: Path, catalog: str) -> Interactions:
    """One user a line. The file counts items from 1."""
    with (data_directory / catalog / "sequences.txt").open(encoding="utf-8") as lines:
        return Interactions.from_sequences([[int(item) - 1 for item in line.split()] for line in lines])


def read_times(data_directory: Path, catalog: str) -> Ints:
    """The day of each interaction, aligned with `read_interactions`."""
    return np.array((data_directory / catalog / "timestamps.txt").read_text().split(), np.int64) // 86_400


def read_scores(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append_score(path: Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")
