"""The interface of the executors that run a build's tasks, and the arrays that tasks pass to each other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from sidstream.core.arrays import Ints, Matrix
from sidstream.core.cluster.points import Points


class StoredArray(Protocol):
    """An array that any task of an executor can read by slices. The caller must not modify a slice."""

    def __getitem__(self, rows: slice, /) -> Matrix: ...


# Stores an array for later tasks. Nothing is overwritten, so a task can be retried.
type StoreArray = Callable[[StoredArray], StoredArray]


class Executor(Protocol):
    """Runs stateless, deterministic tasks."""

    @property
    def is_remote(self) -> bool:
        """Whether tasks run in other processes."""

    def share_array(self, array: Matrix) -> StoredArray:
        """Make one of the caller's arrays readable by tasks."""

    def map[Result](self, task: Callable[..., Result], *iterables: Iterable[Any]) -> Iterator[Result]:
        """Yield `task(store, *arguments)` for the zipped `iterables`, in order."""


class InlineExecutor:
    """Runs tasks sequentially in the calling thread, and stores arrays by reference."""

    is_remote = False

    def share_array(self, array: Matrix) -> StoredArray:
        return array

    def map[Result](self, task: Callable[..., Result], *iterables: Iterable[Any]) -> Iterator[Result]:
        return (task(lambda array: array, *arguments) for arguments in zip(*iterables, strict=True))


def load_labels(labels: StoredArray) -> Ints:
    """Return a writable int64 copy, which is the signature that the Numba kernels are compiled for."""
    return labels[:].astype(np.int64)


def load_concatenated(arrays: Iterable[StoredArray]) -> Matrix:
    return np.concatenate([array[:] for array in arrays])


class StoredPoints(NamedTuple):
    """Points as `vectors` [points, dimension] and `attributes` [points, 2]: the weight and the move penalty."""

    vectors: StoredArray
    attributes: StoredArray

    @classmethod
    def write(cls, store: StoreArray, points: Points) -> StoredPoints:
        penalties = points.get_move_penalties(np.arange(len(points)))
        return cls(store(points.to_array()), store(np.column_stack([points.weights, penalties])))

    @classmethod
    def from_shards(cls, shards: Sequence[StoredPoints]) -> StoredPoints:
        return shards[0] if len(shards) == 1 else cls(*map(load_concatenated, zip(*shards, strict=True)))

    def load(self) -> Points:
        weights, penalties = np.array(self.attributes[:].T, order="C")
        points = Points.from_array(self.vectors[:], weights)
        return points if (penalties == 1).all() else replace(points, move_penalties=penalties)
