"""Fallback SIDs for items that other versions have and one version lacks."""

import numpy as np

from sidstream.core.arrays import Codes, Ints
from sidstream.core.cluster.labels import encode_labels
from sidstream.storage.snapshot import Snapshot


def compute_fallback_sids(snapshot: Snapshot, version_id: int) -> tuple[Ints, Codes]:
    """Choose a fallback SID for each item that owns no SID in `version_id`, usually because it was deleted earlier.

    The fallback is the SID in `version_id` of the oldest item that shares the longest prefix with it, in the
    closest version that has such an item. Choosing the oldest keeps the result stable under inserts.
    An item that shares no first code with any item of `version_id` gets none.

    Returns:
        The items' rows, [items] in ascending order, and their fallback SIDs, [items, levels].
    """
    item_count = len(snapshot.items)
    target = snapshot.read_assignments(version_id).select_current()
    target_index = np.full(item_count, -1)
    target_index[target.rows] = np.arange(len(target))
    # For each row, the row of the item whose SID it uses. `item_count` means none.
    donor_rows = np.where(target_index >= 0, np.arange(item_count), item_count)

    other_ids = set(snapshot.lifecycle.versions) - {version_id}
    for other_id in sorted(other_ids, key=lambda other: (other > version_id, abs(other - version_id))):
        if (donor_rows < item_count).all():
            break
        source = snapshot.read_assignments(other_id).select_current()
        is_donor = target_index[source.rows] >= 0
        for depth in range(source.sids.shape[1] - 1, 0, -1):
            is_missing = donor_rows[source.rows] == item_count
            if not is_missing.any():
                break
            prefix_labels = encode_labels(source.sids[:, :depth])
            oldest_rows = np.full(len(source), item_count)
            np.minimum.at(oldest_rows, prefix_labels[is_donor], source.rows[is_donor])
            donor_rows[source.rows[is_missing]] = oldest_rows[prefix_labels[is_missing]]

    rows = np.flatnonzero((target_index < 0) & (donor_rows < item_count))
    return rows, target.sids[target_index[donor_rows[rows]]]
