"""A service's worker threads."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

from sidstream.observability.health import Health


class Workers:
    """Runs each component's step periodically. The simulation overrides this to run the steps in a seeded order."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._threads: dict[str, tuple[threading.Thread, threading.Event, threading.Event]] = {}
        self._failure: BaseException | None = None
        # In a backlog, one thread reads the next batch while the other commits the last.
        self.executor: Executor = ThreadPoolExecutor(2, "background")

    def start_periodic(
        self, component: str, step: Callable[[], object], interval_seconds: float, wakeup: threading.Event | None = None
    ) -> None:
        """Run `step` on a new thread, every `interval_seconds` and whenever `wakeup` is set."""
        wakeup_event = wakeup or threading.Event()
        stop = threading.Event()

        def run_loop() -> None:
            while self._failure is None:
                wakeup_event.wait(interval_seconds)
                wakeup_event.clear()
                if stop.is_set():
                    return
                self._try_step(component, step)

        thread = threading.Thread(target=run_loop, name=component, daemon=True)
        self._threads[component] = (thread, wakeup_event, stop)
        thread.start()

    def wait_idle(self, seconds: float) -> None:
        """Sleep on the main thread until the worker threads have made progress."""
        time.sleep(seconds)

    def raise_if_failed(self) -> None:
        """Raise the exception that ended any worker thread, such as Fenced."""
        if self._failure is not None:
            raise self._failure

    def stop_threads(self, *components: str) -> None:
        for component in components:
            if component in self._threads:
                thread, wakeup_event, stop = self._threads.pop(component)
                stop.set()
                wakeup_event.set()
                thread.join()
        self._health.clear_failures(*components)

    def close(self) -> None:
        self.stop_threads(*reversed(self._threads))
        self.executor.shutdown()

    def _try_step(self, component: str, step: Callable[[], object]) -> None:
        try:
            self._health.try_step(component, step)
        except BaseException as error:  # noqa: BLE001 (`raise_if_failed` re-raises it)
            self._failure = error
