"""`sidstream explain`: an item's SIDs, nearest neighbors and siblings, read from Redis only."""

import msgspec

from sidstream.client.version import Version
from sidstream.errors import InvalidInput
from sidstream.serde.sid import Sid
from sidstream.storage.redis_store import RedisStore


class RelatedItem(msgspec.Struct, omit_defaults=True):
    """Another live item, with its SID in the explained version."""

    item_id: str
    sid: Sid
    similarity: float | None = None


class Explanation(msgspec.Struct):
    """The output of `explain --json`. `neighbours` and `mates` refer to `version`."""

    item_id: str
    present: bool
    version: int
    # By live version. None for a deleted item in a version that was built without it.
    sids: dict[int, Sid | None]
    # The k-NN edges from insertion time, nearest first. A bulk-loaded item has none.
    neighbours: list[RelatedItem]
    # Siblings: the items whose SID differs only in the last code.
    mates: list[RelatedItem]


def explain_item(store: RedisStore, version: Version, item_id: str) -> Explanation:
    header = store.get_header()
    sids = {
        version_id: Version(store, version_id).get_many([item_id], include_deleted=True)[0]
        for version_id in header.lifecycle.live
    }
    if not any(sids.values()):
        raise InvalidInput(f"no live version has an item {item_id!r:.80}")
    nearest = store.get_neighbors(item_id)
    neighbors = [
        RelatedItem(neighbor_id, sid, similarity)
        for (neighbor_id, similarity), sid in zip(
            nearest, version.get_many([neighbor_id for neighbor_id, _ in nearest]), strict=True
        )
        if sid
    ]
    item_sid = sids.get(version.number)
    sibling_sids = [(*item_sid[:-1], code) for code in range(header.spec.codebook_sizes[-1])] if item_sid else []
    owners = [
        owner for status, owner in version.resolve_many(sibling_sids) if status == "live" and owner and owner != item_id
    ]
    # After a reissue, an old SID still resolves to an item that has moved to another cluster.
    siblings = [
        RelatedItem(owner, sid)
        for owner, sid in dict(zip(owners, version.get_many(owners), strict=True)).items()
        if item_sid and sid and sid[:-1] == item_sid[:-1]
    ]
    return Explanation(item_id, version.get(item_id) is not None, version.number, sids, neighbors, siblings)
