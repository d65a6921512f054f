"""A simulated process: the real code, with fault injection around each backend call."""

import threading
from concurrent.futures import Executor, Future
from contextlib import suppress

from sidstream.errors import SidstreamError, Unavailable
from sidstream.runtime.backends import Backends
from sidstream.runtime.workers import Workers
from sidstream.storage.redis_store import RedisStore
from sidstream.writer.daemon import Daemon

_MAX_SLEEPS = 90


class Crash(BaseException):
    """kill -9: nothing that the process does afterwards reaches a backend."""


class _DeferredFuture(Future):
    """A job that runs when the seeded scheduler picks it, or else when its result is requested."""

    def __init__(self, job):
        super().__init__()
        self._job = job

    def run(self):
        job = self._job
        self._job = None
        if job is not None:
            try:
                self.set_result(job())
            except SidstreamError as error:
                self.set_exception(error)

    def result(self):
        self.run()
        return super().result(0)

    def exception(self):
        self.run()
        return super().exception(0)


class _SeededWorkers(Workers, Executor):
    """Starts no threads: the seeded scheduler runs each component's steps."""

    def __init__(self, process, health):
        super().__init__(health)
        self._process = process
        self.executor = self
        self._steps = {}
        self._jobs = []
        process.workers = self

    def start_periodic(self, component, step, interval_seconds, wakeup=None):
        self._steps[component] = step

    def submit(self, function, *arguments):
        self._jobs = [*(job for job in self._jobs if not job.done()), _DeferredFuture(lambda: function(*arguments))]
        return self._jobs[-1]

    def step_thread(self, component):
        if component == "background" and self._jobs:
            self._jobs.pop(self._process.world.rng.randrange(len(self._jobs))).run()
        elif component in self._steps and self._failure is None:
            self._try_step(component, self._steps[component])

    def wait_idle(self, seconds):
        self._process.step_other_threads()

    def stop_threads(self, *components):
        for component in components:
            self._steps.pop(component, None)
        super().stop_threads(*components)

    def close(self):
        self.stop_threads(*self._steps)
        self._jobs.clear()


class FaultInjector:
    """Sends every method call of `target` through the process's `call_with_faults`."""

    def __init__(self, process, target):
        self._process = process
        self._target = target

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute) or name in ("seek", "get_positions", "get_leader_epochs", "close"):
            return attribute
        if name == "create_consumer":
            return lambda topic: FaultInjector(self._process, attribute(topic))
        if name == "append":
            return lambda *arguments: self._process.append(*arguments)
        return lambda *arguments: self._process.call_with_faults(name, attribute, *arguments)


class FaultyRedisStore(RedisStore):
    def __init__(self, process):
        self._process = process
        super().__init__(process.world.connections[process.database], process.world.name)

    def run_script(self, *arguments):
        return self._process.call_with_faults("redis", lambda: self._get_real_store().run_script(*arguments))

    def execute_command(self, *arguments):
        return self._process.call_with_faults("redis", lambda: self._get_real_store().execute_command(*arguments))

    def _get_real_store(self):
        return self._process.world.stores[self._process.database]


class Process:
    """A CLI command. Its main thread is the caller's."""

    THREADS = ("publish", "storage", "files", "lease")

    def __init__(self, world):
        self.world = world
        self.database = world.database
        self.is_dead = False
        self._sleep_count = 0
        faulty_backends = (
            FaultyRedisStore(self),
            FaultInjector(self, world.broker),
            FaultInjector(self, world.storage),
        )
        self.backends = Backends(
            world.settings,
            *faulty_backends,
            world.get_time,
            self._simulate_sleep,
            world.get_time,
            lambda health: _SeededWorkers(self, health),
        )
        self.workers = None
        self.running_threads = set()
        self.is_paused = False

    def step_thread(self, thread):
        """Run one step of a thread, unless that thread is in the middle of one further up the stack."""
        if thread in self.running_threads or self.is_paused or self.is_dead:
            return
        self.running_threads.add(thread)
        try:
            with suppress(Crash):
                self._run_step(thread)
        finally:
            self.running_threads.remove(thread)

    def step_other_threads(self):
        for thread in self.world.rng.sample(self.THREADS, len(self.THREADS)):
            self.step_thread(thread)
        if self.is_dead:
            raise Crash

    def call_with_faults(self, name, action, *arguments):
        assert threading.current_thread() is threading.main_thread(), "a thread would make the seed unrepeatable"
        self._inject_faults(name, "failed call")
        result = action(*arguments)
        self._inject_faults(name, "lost reply")
        return result

    def append(self, topic, partition, messages):
        world = self.world
        if not self.is_dead and world.should_inject("delayed send"):
            world.delayed_sends.append((topic, partition, messages))
            raise Unavailable("a send timed out")
        if len(messages) > 1 and not self.is_dead and world.should_inject("small batches"):
            # As when many events need several batches and only the first gets through.
            world.deliver_messages(topic, partition, messages[: world.rng.randrange(1, len(messages))])
            raise Unavailable("a send failed")
        return self.call_with_faults("append", world.deliver_messages, topic, partition, messages)

    def _run_step(self, thread):
        if self.workers is not None:
            self.workers.step_thread(thread)

    def _inject_faults(self, name, error):
        world = self.world
        if world.should_inject("crash"):
            self.is_dead = True
        elif world.should_inject("pause"):
            world.pause_process(self)
        elif world.should_inject("thread switch"):
            self.step_thread(world.rng.choice(self.THREADS))
        if self.is_dead:
            raise Crash
        if world.should_inject(error):
            raise Unavailable(f"{error} in {name}")

    def _simulate_sleep(self, seconds):
        self._sleep_count += 1
        self.is_dead |= self._sleep_count > _MAX_SLEEPS
        if self.is_dead:
            raise Crash
        self.world.step_daemons()


class DaemonProcess(Process):
    """`sidstream run`, with its threads' steps run one at a time."""

    THREADS = ("main", "background", "publish", "storage", "files", "lease", "input")

    def __init__(self, world):
        super().__init__(world)
        self.stop = threading.Event()
        self._daemon = Daemon(self.backends, self.stop)
        self._main_steps = self._daemon.iter_steps()
        self.health = self._daemon._health

    @property
    def is_leader(self):
        return self.health.role == "writer"

    def step_other_threads(self):
        pass

    def kill(self):
        self.is_dead = True
        with suppress(Crash):
            self._main_steps.close()

    def _run_step(self, thread):
        if thread != "main":
            super()._run_step(thread)
        # The main thread waits for the background, and for all of them before it drains.
        elif "background" not in self.running_threads and not (self.stop.is_set() and len(self.running_threads) > 1):
            try:
                next(self._main_steps)
            except (StopIteration, SidstreamError) as error:
                self.world.add_trace(f"a daemon has exited: {error}")
                self.is_dead = True
