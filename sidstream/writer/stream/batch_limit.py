"""How many input records one commit may take, so that no Redis script of the stream runs for 100 ms."""

from collections.abc import Sequence

from sidstream.core.index.catalog import BatchResult
from sidstream.storage.redis_commands import MAX_ATTRIBUTE_BYTES_PER_WRITE

_MAX_VECTOR_BYTES = 8 << 20
_MAX_ID_BYTES = 8 << 20
# Summed over live versions.
_MAX_ASSIGNMENTS = 12_000
# An assignment has its item's id in two hashes and a table.
_IDS_PER_ASSIGNMENT = 3
# A record adds its own id and its neighbors' to an event and to `neighbours`, and may rewrite one more entry there.
_IDS_PER_RECORD = 29
# Splits rewrite the assignments of other items than the batch's. A commit may exceed the limits by this factor.
_SPLIT_ALLOWANCE = 3
# A batch takes a step for each time that one item is added or deleted, and each step has its own Redis commands.
_MAX_STEPS = 32


class OversizedBatch(Exception):
    """A batch would exceed the limits of a commit. It is retried with a lower record limit."""


class BatchLimit:
    """The limit depends on the dimension, the number of live versions, the longest id, and past oversized batches."""

    def __init__(self, batch_size: int, dimension: int) -> None:
        self._max_records = min(batch_size, _MAX_VECTOR_BYTES // (2 * dimension))
        self._record_limit = self._max_records
        self._max_id_bytes = 1

    def observe_id_length(self, id_bytes: int) -> None:
        self._max_id_bytes = max(self._max_id_bytes, id_bytes)

    def get_record_limit(self, version_count: int) -> int:
        id_count = _IDS_PER_RECORD + _IDS_PER_ASSIGNMENT * version_count
        limits = (
            self._record_limit,
            _MAX_ASSIGNMENTS // version_count,
            _MAX_ID_BYTES // (id_count * self._max_id_bytes),
        )
        return max(min(limits), 1)

    def halve_limit(self, record_count: int) -> None:
        """Keep the next batch to half of `record_count`. Commits that succeed raise the limit again."""
        self._record_limit = max(record_count // 2, 1)

    def check_ids(self, item_ids: Sequence[str], version_count: int) -> None:
        """Check the batch's id lengths before it is applied.

        Raises:
            OversizedBatch: if the batch has longer ids than any before, and too many of them.
        """
        self.observe_id_length(max(map(len, map(str.encode, item_ids)), default=0))
        if len(item_ids) > self.get_record_limit(version_count):
            raise OversizedBatch

    def check_step_count(self, step_count: int, record_count: int) -> None:
        """Check the step count before a batch of `record_count` records is applied.

        Raises:
            OversizedBatch: if the batch adds and deletes one item too many times.
        """
        if step_count > _MAX_STEPS:
            self.halve_limit(record_count * _MAX_STEPS // step_count)
            raise OversizedBatch

    def check_attribute_bytes(self, byte_count: int, record_count: int) -> None:
        """Check the size of the attributes that a batch of `record_count` records writes, before it is applied.

        Raises:
            OversizedBatch: if `byte_count` is too large.
        """
        if byte_count > MAX_ATTRIBUTE_BYTES_PER_WRITE and record_count > 1:
            self.halve_limit(record_count * MAX_ATTRIBUTE_BYTES_PER_WRITE // byte_count)
            raise OversizedBatch

    def check_results(self, results: Sequence[BatchResult], record_count: int, split_threshold: int) -> None:
        """Check the number of assignments after a batch is applied, and raise the limit if there is headroom.

        Raises:
            OversizedBatch: if the batch has split too many clusters at once.
        """
        assignment_count = sum(len(changes.assignments) for result in results for changes in result.versions.values())
        max_assignments = max(
            _SPLIT_ALLOWANCE * min(_MAX_ASSIGNMENTS, _MAX_ID_BYTES // (2 * _IDS_PER_ASSIGNMENT * self._max_id_bytes)),
            2 * split_threshold * len(results[0].versions),
        )
        if assignment_count > max_assignments and record_count > 1:
            self.halve_limit(record_count * max_assignments // assignment_count)
            raise OversizedBatch
        if 4 * assignment_count <= max_assignments and 2 * record_count >= self._record_limit:
            self._record_limit = min(2 * self._record_limit, self._max_records)
