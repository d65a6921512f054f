"""`sidstream`, instrumented to print the total CPU time of its metrics code at exit."""

import atexit
import functools
import signal
import sys
import time
from collections.abc import Callable
from http.server import ThreadingHTTPServer
from typing import Any

from sidstream.cli import main
from sidstream.observability import metrics

durations: list[float] = []


def instrument_method(owner: type, method: Callable[..., Any]) -> None:
    """Time each call of `method` of `owner`. Nested calls are counted twice, so the sum is an upper bound."""

    @functools.wraps(method)
    def timed_method(*arguments: Any, **options: Any) -> Any:
        start_time = time.thread_time()
        try:
            return method(*arguments, **options)
        finally:
            durations.append(time.thread_time() - start_time)

    setattr(owner, method.__name__, timed_method)


if __name__ == "__main__":
    instrument_method(metrics.WriterMetrics, metrics.WriterMetrics.count)
    instrument_method(metrics.WriterMetrics, metrics.WriterMetrics.record_tree)
    instrument_method(metrics.Histogram, metrics.Histogram.observe_batch)
    instrument_method(ThreadingHTTPServer, ThreadingHTTPServer.finish_request)
    # The timed stream begins when the process is continued.
    signal.signal(signal.SIGCONT, lambda *_: durations.clear())
    atexit.register(lambda: print(f"metrics took {sum(durations)}", file=sys.stderr))
    main()
