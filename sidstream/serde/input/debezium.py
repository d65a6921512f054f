"""Debezium's change events."""

from decimal import Decimal

from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.documents import Fields, Parser, format_value, get_fields
from sidstream.serde.input.format import MONGODB_ENVELOPE, InputFormat

# Debezium sends this for large PostgreSQL text that an update left unchanged.
UNAVAILABLE_VALUE = "__debezium_unavailable_value"
_ROW_FIELD_BY_OP = {"c": "after", "r": "after", "u": "after", "d": "before"}


def unwrap_change(change: Fields, input_format: InputFormat) -> tuple[Fields | None, bool]:
    """Return the changed row, which a delete may lack, and whether the change is a delete.

    Raises:
        InvalidEvent: if the change is a truncate, lacks its row, or changes `input.id_field`.
    """
    op = change.get("op")
    if not isinstance(op, str) or op not in _ROW_FIELD_BY_OP:
        cause = "a truncated table names no items" if op == "t" else "input.envelope expects c, r, u or d"
        raise InvalidEvent(Reason.UNKNOWN_OP, f"op is {format_value(op)}; {cause}")
    row = _get_row(change, _ROW_FIELD_BY_OP[op], input_format)
    if row is None and op != "d":
        is_mongodb = input_format.envelope == MONGODB_ENVELOPE
        hint = "; set the connector's capture.mode to change_streams_update_full" if is_mongodb else ""
        raise InvalidEvent(Reason.INVALID_EMBEDDING, f"the change has no row in its field after{hint}")
    if row and op == "u" and (path := input_format.id_field):
        # A changed primary key arrives as a delete and a create. Any other column does not.
        previous_row = _get_row(change, "before", input_format)
        previous_id = previous_row.get(path) if previous_row else None
        if isinstance(previous_id, str | int | Decimal) and previous_id != row.get(path):
            detail = f"the update changes {path} from {format_value(previous_id)}; send a delete and an add"
            raise InvalidEvent(Reason.INVALID_ID, detail)
    return row, op == "d"


def _get_row(change: Fields, name: str, input_format: InputFormat) -> Fields | None:
    if not isinstance(text := change.get(name), str):
        return change.get_object(name)
    if input_format.envelope != MONGODB_ENVELOPE:
        detail = f"{name} is a string; for Debezium's MongoDB connector, set input.envelope to {MONGODB_ENVELOPE}"
        raise InvalidEvent(Reason.INVALID_RECORD, detail)
    return get_fields(Parser().parse_json(text.encode(errors="surrogatepass")))
