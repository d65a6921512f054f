"""Log messages about dead letters, at a bounded rate."""

import math
from collections import Counter
from collections.abc import Sequence

from sidstream.observability.logging import log
from sidstream.serde.records import Message

_INTERVAL_SECONDS = 10


class DeadLetterLog:
    """Logs the first dead letter at once, and later ones in summaries. It never logs a record's contents."""

    def __init__(self, topic: str, epoch: int) -> None:
        self._log = log.bind(topic=topic, epoch=epoch)
        self._counts: Counter[str] = Counter()
        self._last_source: dict[str, str] = {}
        self._logged_at = -math.inf

    def add_letters(self, letters: Sequence[Message]) -> None:
        for letter in letters:
            headers = dict(letter.headers)
            self._counts[(headers["reason"] or b"").decode()] += 1
        self._last_source = {f"last_{name}": (headers[name] or b"").decode() for name in ("partition", "offset")}

    def log_summary(self, now: float = math.inf) -> None:
        """Log the letters since the last summary, unless that was less than `_INTERVAL_SECONDS` before `now`."""
        if self._counts and now - self._logged_at >= _INTERVAL_SECONDS:
            self._log.warning(
                "rejected input records were sent to the dead-letter topic",
                count=self._counts.total(),
                reasons=dict(self._counts),
                **self._last_source,
            )
            self._counts.clear()
            self._logged_at = now
