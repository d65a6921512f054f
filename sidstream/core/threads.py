"""The thread count for computation, and a parallel map."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba

from sidstream.cpus import get_cpu_count

# Numba's count follows NUMBA_NUM_THREADS or the CPU affinity, but not a container's CPU quota.
THREAD_COUNT = min(numba.config.NUMBA_NUM_THREADS, get_cpu_count(), 32)


def map_parallel[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Apply `function` to `tasks` on up to `THREAD_COUNT` threads, and return the results in task order."""
    if len(tasks) < 2:
        return [function(task) for task in tasks]
    # The threads share one queue. A future per task would take a tenth of a build's time.
    queue = deque(enumerate(tasks))
    results = {}

    def drain_queue() -> None:
        try:
            while True:
                try:
                    index, task = queue.popleft()
                except IndexError:
                    return
                results[index] = function(task)
        finally:
            # After an error or an interrupt, this stops the other threads too.
            queue.clear()

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        futures = [executor.submit(drain_queue) for _ in range(min(THREAD_COUNT, len(tasks)) - 1)]
        drain_queue()
        for future in futures:
            future.result()
    return [results[index] for index in range(len(tasks))]
