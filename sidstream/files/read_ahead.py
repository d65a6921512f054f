"""Prefetching of an iterator on a background thread."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Self


class ReadAhead[Item]:
    """Prefetches at most `depth` items, starting at construction. Exceptions are raised in iteration order.

    With `executor`, it starts no thread and needs no `with`. If `executor` has several threads, `depth` must be 1.
    """

    def __init__(self, items: Iterator[Item], depth: int = 4, executor: Executor | None = None) -> None:
        self._source = items
        self._own_executor = ThreadPoolExecutor(1)
        self._submit = (executor or self._own_executor).submit
        self._futures = deque(self._submit(self._read_next) for _ in range(depth))

    def _read_next(self) -> Item | None:
        return next(self._source, None)

    def __iter__(self) -> Iterator[Item]:
        while (item := self._futures.popleft().result()) is not None:
            self._futures.append(self._submit(self._read_next))
            yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._own_executor.shutdown(cancel_futures=True)
