"""The lookup tables that Redis does not hold: those of retired versions, and fallback SIDs."""

import time
from collections.abc import Callable
from functools import lru_cache

from sidstream.errors import Unavailable
from sidstream.serde.sid import Sid, StandIn
from sidstream.storage import segments, tables
from sidstream.storage.fallback_sids import compute_fallback_sids
from sidstream.storage.object_store import MissingFile, ObjectStore
from sidstream.storage.snapshot import Snapshot

_MAX_ATTEMPTS = 50
_RETRY_INTERVAL_SECONDS = 0.1


class StoredTables:
    """Reads tables from storage on first use, and caches them by version id.

    Each getter raises Unavailable if storage does not hold the version.
    """

    def __init__(self, object_store: ObjectStore, uuid: str) -> None:
        self._object_store = object_store
        self._uuid = uuid
        # A retired table never changes, and a live version gets every new item, so no cache goes stale.
        self.get_retired_owners = lru_cache(maxsize=2)(self._read_retired_owners)
        self.get_retired_sids = lru_cache(maxsize=2)(self._read_retired_sids)
        self.get_fallback_sids = lru_cache(maxsize=8)(self._read_fallback_sids)

    def _read_retired_owners(self, version_id: int) -> dict[Sid, str]:
        item_ids, sids = self._read_snapshot(version_id, _read_final_table, is_retired=True)
        return dict(zip(sids, item_ids, strict=True))

    def _read_retired_sids(self, version_id: int) -> dict[str, Sid]:
        return dict(zip(*self._read_snapshot(version_id, _read_final_table, is_retired=True), strict=True))

    def _read_fallback_sids(self, version_id: int) -> dict[str, StandIn]:
        return self._read_snapshot(version_id, _compute_fallback_table, is_retired=False)

    def _read_snapshot[Table](
        self, version_id: int, read_table: Callable[[Snapshot, int], Table], is_retired: bool
    ) -> Table:
        """Call `read_table` once storage has `version_id`, and its retirement if `is_retired`. It lags Redis."""
        for _ in range(_MAX_ATTEMPTS):
            manifest = segments.read_manifest(self._object_store)
            if manifest is None or manifest.spec.uuid != self._uuid:
                raise Unavailable(f"storage at {self._object_store.location} does not hold this index")
            if version_id in manifest.lifecycle.versions and not (is_retired and version_id in manifest.lifecycle.live):
                try:
                    return read_table(Snapshot(self._object_store, manifest), version_id)
                except MissingFile:
                    continue
            time.sleep(_RETRY_INTERVAL_SECONDS)
        raise Unavailable(f"the table of version {version_id} is not in storage yet")


def _read_final_table(snapshot: Snapshot, version_id: int) -> tuple[list[str], list[Sid]]:
    chunks = list(snapshot.read_table(tables.get_version_table_name(version_id)))
    codes = tables.to_assignments(chunks, len(snapshot.spec.codebook_sizes)).sids
    item_ids = [item_id for chunk in chunks for item_id in chunk["item_id"].to_pylist()]
    return item_ids, list(zip(*codes.T.tolist(), strict=True))


def _compute_fallback_table(snapshot: Snapshot, version_id: int) -> dict[str, StandIn]:
    rows, sids = compute_fallback_sids(snapshot, version_id)
    return dict(zip(snapshot.items.get_item_ids(rows), map(StandIn, sids.tolist()), strict=True))
