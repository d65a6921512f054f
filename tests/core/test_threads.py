import time

import pytest

from sidstream.core import threads


def test_results_come_in_task_order(monkeypatch):
    monkeypatch.setattr(threads, "THREAD_COUNT", 3)

    def compute_square(task):
        time.sleep(task % 3 / 1000)
        return task * task

    assert threads.map_parallel(compute_square, range(30)) == [task * task for task in range(30)]


@pytest.mark.parametrize("failing", range(3))
def test_an_error_in_any_thread_is_raised_and_stops_the_rest(monkeypatch, failing):
    monkeypatch.setattr(threads, "THREAD_COUNT", 3)
    started = []

    def run_task(task):
        started.append(task)
        time.sleep(0.002)
        if task == failing:
            raise IndexError(task)

    with pytest.raises(IndexError):
        threads.map_parallel(run_task, range(1000))
    assert len(started) < 1000
