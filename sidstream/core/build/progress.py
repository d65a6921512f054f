"""Progress reporting for rounds of tasks."""

from collections.abc import Callable, Iterable

# Receives the name of the current stage and the fraction of the build that is complete.
type Progress = Callable[[str, float], None]


class ProgressTracker:
    def __init__(self, callback: Progress | None) -> None:
        self._callback = callback
        self.fraction = 0.0

    def report_stage(self, stage: str, fraction: float) -> None:
        self.fraction = fraction
        if self._callback:
            self._callback(stage, fraction)

    def collect_results[Result](self, stage: str, end: float, count: int, results: Iterable[Result]) -> list[Result]:
        """Collect `count` results while the fraction rises to `end`."""
        collected: list[Result] = []
        self.report_stage(stage, self.fraction)
        for result in results:
            self.report_stage(stage, min(self.fraction + (end - self.fraction) / (count - len(collected)), end))
            collected.append(result)
        return collected
