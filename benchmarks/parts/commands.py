"""The commands and Python calls that no other part times, on a small and a large catalog."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.data import load_catalog, load_stream_vectors
from benchmarks.harness import open_deployment
from benchmarks.parts.build import measure_seconds
from sidstream import SemanticIds
from sidstream.core.arrays import Floats, Matrix
from tests.servers import Servers

SIZES = (2_000, 200_000)
Times = Iterator[tuple[str, float]]


def measure_commands(data_directory: Path, servers: Servers) -> None:
    """Time each command in a subprocess, start-up included. The small size runs twice, to exclude compilation."""
    _compare_sizes(lambda size: _time_commands(load_catalog(data_directory)[:size], servers))


def measure_python_calls(data_directory: Path) -> None:
    _compare_sizes(
        lambda size: _time_calls(load_catalog(data_directory)[:size], load_stream_vectors(data_directory)[: size // 20])
    )


def _compare_sizes(times: Callable[[int], Times]) -> None:
    _, small, large = (dict(times(size)) for size in (SIZES[0], *SIZES))
    print(f"{'seconds, by items':24}{SIZES[0]:10,}{SIZES[1]:10,}")
    for name in small:
        print(f"{name:24}{small[name]:10.2f}{large[name]:10.2f}")


def _time_commands(vectors: Matrix, servers: Servers) -> Times:
    with open_deployment(servers) as deployment:
        directory = deployment.directory
        np.save(all_path := directory / "all.npy", vectors)
        np.save(subset_path := directory / "earlier.npy", vectors[: len(vectors) * 10 // 11])
        old = directory / "old.parquet"
        new = directory / "new.parquet"
        deployment.measure_command("build", subset_path, "-o", old)
        commands: dict[str, list[str | Path]] = {
            "build --previous": ["build", all_path, "-o", new, "--previous", old],
            "evaluate": ["evaluate", new, "--embeddings", all_path],
            "load --sids": ["load", all_path, "--sids", new],
            "explain": ["explain", "7"],
            "verify": ["verify"],
            "export": ["export", "-o", directory / "export"],
            "backup": ["backup", directory / "backup"],
            "report": ["report", "-o", directory / "report.html"],
        }
        for name, command in commands.items():
            yield name, deployment.measure_command(*command).seconds


def _time_calls(vectors: Matrix, new_vectors: Floats) -> Times:
    """There are a twentieth as many `new_vectors` as `vectors`."""
    model = SemanticIds()
    with tempfile.TemporaryDirectory() as directory:
        calls: dict[str, Callable[[], object]] = {
            "fit": lambda: model.fit(vectors),
            "predict, one item": lambda: model.predict(new_vectors[:1]),
            "predict, one more": lambda: model.predict(new_vectors[1:2]),
            "predict, new items": lambda: model.predict(new_vectors),
            "add, new items": lambda: model.add(new_vectors),
            "rebuild": model.rebuild,
            "trie": model.trie,
            "export": lambda: model.export(Path(directory, "export")),
            "save": lambda: model.save(Path(directory, "model")),
            "load": lambda: SemanticIds.load(Path(directory, "model")),
        }
        for name, call in calls.items():
            yield name, measure_seconds(call)
