"""Normalization of item id and SID arguments, which may be lists, arrays, tensors or data frame columns."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from sidstream.errors import InvalidInput
from sidstream.serde.ids import find_id_errors
from sidstream.serde.row_errors import raise_row_errors
from sidstream.serde.sid import Sid, parse_sid

ItemId = str | int
SidLike = Sequence[int] | str


def to_list(values: Iterable[Any], description: str) -> list[Any]:
    """Convert `values` to a list. For a scalar or a string, raise InvalidInput that names `description`."""
    if type(values) is list:
        return values
    converted = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(converted, str | bytes) or not isinstance(converted, Iterable):
        raise InvalidInput(f"expected a sequence of {description}, got the scalar {converted!r:.80}")
    return list(converted)


def normalize_item_id(item_id: Any) -> str:
    """Convert a string or an integer to an item id. Reject `7.0`, `b"7"` and None, which `str` would accept."""
    if isinstance(item_id, str):
        return str(item_id)
    try:
        return str(operator.index(item_id))
    except TypeError:
        raise InvalidInput(f"item ids must be text or integers, not {item_id!r:.80}") from None


def normalize_item_ids(item_ids: Iterable[ItemId]) -> list[str]:
    values = to_list(item_ids, "ids")
    try:
        # The fastest check that every value is a string that can be encoded as UTF-8.
        "".join(values).encode()
    except TypeError:
        return normalize_item_ids(list(map(normalize_item_id, values)))
    except UnicodeEncodeError:
        raise InvalidInput("an item id is not valid Unicode") from None
    return values


def encode_record_keys(item_ids: Iterable[ItemId]) -> list[bytes]:
    """Encode `item_ids` as Kafka record keys. Raise InvalidInput if one is empty or exceeds the length limit."""
    normalized_ids = normalize_item_ids(item_ids)
    raise_row_errors(find_id_errors(normalized_ids), normalized_ids)
    return list(map(str.encode, normalized_ids))


def normalize_sid(sid: SidLike) -> Sid:
    if isinstance(sid, str):
        return parse_sid(sid)
    try:
        return tuple(map(operator.index, sid))
    except TypeError:
        raise InvalidInput(f"{sid!r:.80} is not an SID; give integers, or text like 12-7-200-3") from None
