"""The catalogs, and larger ones derived from catalog200k."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sidstream.core.arrays import Floats, Matrix, normalize_rows


def load_catalog(data_directory: Path, name: str = "catalog200k") -> Matrix:
    return np.load(data_directory / name / "embeddings.npy")


def load_stream_vectors(data_directory: Path, copies: int = 1, rotation: int = 0) -> Floats:
    """Return vectors spread evenly over `copies` of a derived catalog. `rotation` shifts each to another copy."""
    vectors = normalize_rows(np.load(data_directory / "catalog200k" / "arrivals.npy"))
    for copy, reflection in enumerate(_iter_reflections(load_catalog(data_directory), copies)):
        rows = slice((copy + rotation) % copies, None, copies)
        vectors[rows] = vectors[rows] @ reflection
    return vectors


@contextmanager
def open_derived_catalog(data_directory: Path, copies: int) -> Iterator[np.memmap]:
    """Yield `copies` reflections of catalog200k in a .npy file, as int8 like the original.

    Each has the original's local structure, and together they have its variance in every direction.
    """
    original = load_catalog(data_directory)
    count = len(original)
    vectors = normalize_rows(original)
    with tempfile.TemporaryDirectory() as directory:
        shape = (copies * count, original.shape[1])
        matrix = np.lib.format.open_memmap(Path(directory, "derived.npy"), "w+", np.int8, shape)
        for copy, reflection in enumerate(_iter_reflections(original, copies)):
            reflected = vectors @ reflection
            reflected *= 127 / np.abs(reflected).max(axis=1, keepdims=True)
            matrix[copy * count : (copy + 1) * count] = np.rint(reflected)
        del vectors, reflected
        matrix.flush()
        yield matrix


def lift_dimension(vectors: Matrix, dimension: int) -> Floats:
    """Embed the normalized `vectors` isometrically in `dimension` dimensions."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((dimension, vectors.shape[1])))[0]
    return normalize_rows(vectors) @ basis.T.astype(np.float32)


def _iter_reflections(vectors: Matrix, copies: int) -> Iterator[Floats]:
    """Yield the identity, then reflections along a random half of the principal axes."""
    sample = normalize_rows(vectors[:20_000])
    rng = np.random.default_rng(0)
    axes = np.linalg.eigh(sample.T @ sample)[1]
    yield np.eye(len(axes), dtype=np.float32)
    for _ in range(1, copies):
        yield (axes * rng.choice(np.array([-1, 1], np.float32), len(axes))) @ axes.T
