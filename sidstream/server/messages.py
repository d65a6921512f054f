"""The bodies of requests and responses. Their docstrings and descriptions appear in the OpenAPI document."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from sidstream.limits import MAX_CODEBOOK_SIZE, MAX_LEVELS
from sidstream.serde.attributes import AttributeType, AttributeValues
from sidstream.serde.sid import Sid

# One thread serves all requests, so these limits bound how long one request delays the others.
MAX_REQUEST_BYTES = 1 << 20
MAX_BATCH_SIZE = 10_000
MAX_BEAMS = 1024
MAX_PAGE_SIZE = 1000

_Code = Annotated[int, Meta(ge=0, lt=MAX_CODEBOOK_SIZE)]
_Codes = Annotated[tuple[_Code, ...], Meta(max_length=MAX_LEVELS)]
_ItemIds = Annotated[list[str | int], Meta(max_length=MAX_BATCH_SIZE)]
_PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]


class RequestBody(Struct, forbid_unknown_fields=True, kw_only=True):
    """An unknown field is an error, because a misspelled filter would otherwise be ignored."""


class FilteredRequest(RequestBody, kw_only=True):
    where: Annotated[dict[str, Any] | None, Meta(description="A filter on attributes, in MongoDB's syntax.")] = None
    exclude: Annotated[_ItemIds, Meta(description="The ids of items to filter out.")] = []


class ResponseBody(Struct, kw_only=True):
    version: int
    seq: Annotated[int, Meta(description="The response reflects exactly the events up to this sequence number.")]


class ErrorResponse(Struct):
    error: str


class VersionResponse(ResponseBody, kw_only=True):
    codebook_sizes: tuple[int, ...]
    attributes: dict[str, AttributeType]
    item_count: int
    staleness_seconds: float


class LookupRequest(RequestBody, kw_only=True):
    item_ids: _ItemIds
    include_deleted: Annotated[bool, Meta(description="Return SIDs for deleted items too, as a history needs.")] = False
    include_attributes: bool = False


class LookupResponse(ResponseBody, kw_only=True):
    sids: Annotated[list[Sid | None], Meta(description="Null for an unknown or deleted item.")]
    stand_ins: Annotated[list[str], Meta(description="The ids that got a similar item's SID.")] | UnsetType = UNSET
    attributes: list[AttributeValues | None] | UnsetType = UNSET


class ResolveRequest(RequestBody, kw_only=True):
    sids: Annotated[list[_Codes | str], Meta(max_length=MAX_BATCH_SIZE, description="Codes, or text like 12-7-200-3.")]


class ResolveResponse(ResponseBody, kw_only=True):
    item_ids: Annotated[list[str | None], Meta(description="Null for an SID that no live item has.")]


class ItemsRequest(FilteredRequest, kw_only=True):
    prefix: _Codes = ()
    limit: _PageSize = 100
    after: Annotated[_Codes | None, Meta(description="The `next` of the previous page.")] = None


class Item(Struct):
    item_id: str
    sid: Sid


class ItemsResponse(ResponseBody, kw_only=True):
    items: list[Item]
    next: Annotated[Sid | None, Meta(description="Null on the last page.")]


class AllowedRequest(FilteredRequest, kw_only=True):
    prefixes: Annotated[list[_Codes], Meta(min_length=1, max_length=MAX_BEAMS, description="All of one length.")]


class AllowedResponse(ResponseBody, kw_only=True):
    codes: Annotated[list[list[int]], Meta(description="For each prefix, in ascending order.")]


class Beam(RequestBody):
    sid: Annotated[_Codes, Meta(min_length=1, description="An SID, or a prefix that expands to its items.")]
    score: Annotated[float, Meta(description="The log-probability.")]


class RankRequest(FilteredRequest, kw_only=True):
    history: Annotated[_ItemIds, Meta(description="Item ids, oldest first.")]
    beams: Annotated[list[Beam], Meta(max_length=MAX_BEAMS)]
    k: _PageSize = 10
    boost: Annotated[float, Meta(ge=0, description="Multiplies the scores of cold-start items.")] = 1.0
    reorder: Annotated[bool, Meta(description="Add a beam's similarity to the history to its score.")] = True


class ScoredItem(Struct):
    item_id: str
    score: float


class RankResponse(ResponseBody, kw_only=True):
    items: list[ScoredItem]
