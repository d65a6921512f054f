"""The records of the remaps topic."""

import msgspec

from sidstream.serde.records import Record
from sidstream.serde.sid import Sid

# Item id, old SID (None if it had none) and new SID.
RemapRow = tuple[str, Sid | None, Sid]


class _Remap(msgspec.Struct, tag_field="type", tag=str.lower, rename={"old": "from", "new": "to"}):
    old: int | None
    new: int


class Begin(_Remap):
    pass


class Chunk(_Remap):
    number: int
    items: list[RemapRow]


class Commit(_Remap, omit_defaults=True):
    chunks: int
    count: int
    checksum: str
    seq: int
    offset: int
    epoch: int
    location: str
    churn: list[float] | None
    silhouette_before: float | None
    silhouette_after: float | None
    behavioural: bool = False
    traffic_churn: list[float] | None = None


encode_message = msgspec.json.Encoder().encode
decode_message = msgspec.json.Decoder(Begin | Chunk | Commit).decode


def parse_record(record: Record, uuid: str) -> Begin | Chunk | Commit | None:
    """Decode `record`, or return None for a foreign record: a malformed one, or one without this index's `uuid`."""
    try:
        return decode_message(record.value or b"") if dict(record.headers).get("uuid") == uuid.encode() else None
    except ValueError, RecursionError:
        return None
