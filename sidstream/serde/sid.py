"""SIDs as text: `12-7-200-3`."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_lowercase

import msgspec

from sidstream.errors import InvalidInput

Sid = tuple[int, ...]

# A data frame with a missing value writes the code 7 as 7.0.
_CODE = r"\d{1,18}(?:\.0*)?"
_PLAIN_SID = re.compile(rf"{_CODE}(?:-{_CODE})*|[\[(]?\s*{_CODE}(?:[\s,;]+{_CODE})*[\s,]*[\])]?", re.ASCII)
_INTEGER_PART = re.compile(r"(?<![.\d])\d+")
# `<a_12>`, or OpenOneRec's `<s_a_12>`. The groups are the level's letter and the code.
_TOKEN = re.compile(r"<(?:s_)?([a-zA-Z])_(\d{1,9})>", re.ASCII)
# OpenOneRec puts these around the tokens of each SID.
_SID_MARKER = re.compile(r"<\|sid_(?:begin|end)\|>")
_parse_sid_list = msgspec.json.Decoder(list[Sid]).decode


class StandIn(tuple[int, ...]):
    """A fallback SID: that of a similar item, returned for an item that has no SID in the target version."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"StandIn{super().__repr__()}"


def format_sid(sid: Iterable[int]) -> str:
    return "-".join(map(str, sid))


def parse_sid(text: str) -> Sid:
    """Parse `12-7-200`, `12,7,200`, `[12, 7, 200]`, `<a_12><b_7><c_200>`, or a list of such tokens.

    Tokens may also be OpenOneRec's: `<|sid_begin|><s_a_12><s_b_7><s_c_200><|sid_end|>`.

    Raises:
        InvalidInput: if `text` is not exactly one SID.
    """
    if _PLAIN_SID.fullmatch(text.strip()):
        return tuple(map(int, _INTEGER_PART.findall(text)))
    fields = _TOKEN.split(_SID_MARKER.sub("", text))
    in_order = len(fields) > 1 and ascii_lowercase.startswith("".join(fields[1::3]).lower())
    if in_order and not "".join(fields[::3]).strip(" \t\r\n,'\"[]()"):
        return tuple(map(int, fields[2::3]))
    raise InvalidInput(f"{text[:200]!r} is not an SID; write one like 12-7-200-3 or <a_12><b_7><c_200><d_3>")


def parse_stored_sids(values: Sequence[bytes]) -> list[Sid]:
    """Parse SIDs as Redis stores them, in one call of the JSON parser."""
    return _parse_sid_list(b"[[%b]]" % b"],[".join(values).replace(b"-", b",")) if values else []
