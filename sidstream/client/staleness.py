"""An upper bound on how far a replica is behind the SID topic, in seconds."""

import time
from collections import deque

# Bounds the memory of a replica that lags for long. Dropping a sample can only overstate the staleness.
_MAX_PENDING_SAMPLES = 3600


class StalenessTracker:
    """Compares a consumer's offset with timestamped samples of the topic's end offset.

    A fetch returns no records both on an idle topic and from a frozen broker. Only a sample, which needs a
    response, tells the two apart. One thread records; any thread may read `staleness_seconds`.
    """

    def __init__(self) -> None:
        self._pending_samples: deque[tuple[int, float]] = deque(maxlen=_MAX_PENDING_SAMPLES)
        self._caught_up_at = time.monotonic()

    @property
    def staleness_seconds(self) -> float:
        return time.monotonic() - self._caught_up_at

    def record_end_offset(self, end_offset: int, requested_at: float) -> None:
        """Add a sample. `requested_at` is the monotonic time just before `end_offset` was requested."""
        self._pending_samples.append((end_offset, requested_at))

    def record_applied_offset(self, next_offset: int) -> None:
        """Record that every event below `next_offset` has been applied."""
        while self._pending_samples and self._pending_samples[0][0] <= next_offset:
            self._caught_up_at = self._pending_samples.popleft()[1]
