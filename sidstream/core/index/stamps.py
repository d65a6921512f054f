"""The conflict rule: whether an input record applies to an item, given the item's earlier records."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The timestamp and partition of an item that has had no record.
NO_SOURCE = -1
# The `as_of` of a record that `sidstream sync` did not send.
NOT_SYNC = -1


class RecordKind(IntEnum):
    """The kind of an item's last applied record. The values are stored."""

    # A producer's upsert or delete.
    EVENT = 0
    SYNC = 1
    UPDATE = 2


# `timestamp`, `partition` and `kind` describe the last applied record; a sync record's timestamp is its `as_of`.
# `event_timestamp` is the newest timestamp among producers' upserts and deletes, applied or not. Once an
# update has overridden a sync record, it is at least that record's `as_of` - 1, so that older deletes still lose.
STAMP_DTYPE = np.dtype(
    [("timestamp", np.int64), ("partition", np.int32), ("kind", np.int8), ("event_timestamp", np.int64)]
)
# An array of STAMP_DTYPE, and one of its elements as a tuple.
Stamps = NDArray[Any]
Stamp = tuple[int, int, int, int]

_EVENT = RecordKind.EVENT.value
_SYNC = RecordKind.SYNC.value
_UPDATE = RecordKind.UPDATE.value
NO_STAMP: Stamp = (NO_SOURCE, NO_SOURCE, _EVENT, NO_SOURCE)


def create_empty_stamps(count: int) -> Stamps:
    """Return [count] stamps that any record overrides."""
    return np.full(count, np.array(NO_STAMP, STAMP_DTYPE))


def resolve_record(
    stamp: Stamp, is_live: bool, timestamp: int, partition: int, is_delete: bool, is_update: bool, as_of: int
) -> tuple[bool, Stamp]:
    """Return whether a record applies to an item with `stamp`, and the item's stamp after it.

    - Within a partition the later offset wins. Across partitions the newer timestamp does, and the partition
      number breaks ties, so that the result does not depend on which partition is read first.
    - A sync record applies unless a producer's event has a timestamp of `as_of` or later. It then competes as
      a record with the timestamp `as_of`, so such an event wins even if it is read afterwards.
    - An update applies only to a live item. It does not assert that the item exists, so it never outranks
      a delete.
    """
    last_timestamp, last_partition, last_kind, event_timestamp = stamp
    if is_update and not is_live:
        return False, stamp
    if as_of != NOT_SYNC:
        if event_timestamp >= as_of:
            return False, stamp
        if last_kind == _UPDATE and not is_delete:
            if last_timestamp >= as_of:
                return False, (last_timestamp, last_partition, _UPDATE, as_of - 1)
            event_timestamp = max(event_timestamp, last_timestamp)
        return True, (as_of, partition, _SYNC, event_timestamp)

    if last_partition in (partition, NO_SOURCE):
        is_newer = True
    elif last_kind == _SYNC:
        is_newer = timestamp >= last_timestamp
    elif last_kind == _UPDATE and is_delete:
        is_newer = timestamp > event_timestamp
    else:
        is_newer = (timestamp, partition) > (last_timestamp, last_partition)
    if not is_update and timestamp > event_timestamp:
        event_timestamp = timestamp
    if is_newer:
        if is_update and last_kind == _SYNC:
            event_timestamp = max(event_timestamp, last_timestamp - 1)
        return True, (timestamp, partition, _UPDATE if is_update else _EVENT, event_timestamp)
    return False, (last_timestamp, last_partition, last_kind, event_timestamp)
