"""Lookups in one version."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, NamedTuple

import msgspec

from sidstream.client.arguments import ItemId, SidLike, normalize_item_ids, normalize_sid, to_list
from sidstream.errors import InvalidInput, NoSuchVersion, RetiredVersion
from sidstream.serde.sid import Sid, StandIn, format_sid, parse_stored_sids
from sidstream.storage.redis_store import RedisStore

# The maximum number of fields per command, so that no lookup blocks Redis for long.
_HMGET_PAGE_SIZE = 10_000
_SCRIPT_PAGE_SIZE = 4000
# The script costs more per SID than HMGET, but saves a second round trip for the misses.
_SMALL_BATCH_SIZE = 1000

# For each SID: a live item's id, a deleted item's id in a list, or nil. Both keys are read atomically, because
# an item could be deleted or re-added between two commands.
_GET_OWNERS_SCRIPT = """#!lua flags=no-writes
local owners = redis.call('HMGET', KEYS[1], unpack(ARGV))
for i = 1, #ARGV do
  if not owners[i] then
    local deleted_id = redis.call('HGET', KEYS[2], ARGV[i])
    owners[i] = deleted_id and {deleted_id}
  end
end
return owners
"""

# For each item id: its SID, whether the item is live or deleted, or nil.
_GET_SIDS_SCRIPT = """#!lua flags=no-writes
local sids = redis.call('HMGET', KEYS[1], unpack(ARGV))
for i = 1, #ARGV do
  sids[i] = sids[i] or redis.call('HGET', KEYS[2], ARGV[i])
end
return sids
"""


class Resolution(NamedTuple):
    """The item that owns an SID, if any, and whether it has been deleted."""

    status: Literal["live", "deleted", "unknown"]
    # None for an SID that was never issued.
    item_id: str | None


_UNKNOWN = Resolution("unknown", None)


class Version:
    """Lookups in one version, regardless of promotions. Once it is retired, they raise RetiredVersion."""

    def __init__(
        self, store: RedisStore, number: int, get_fallback_sids: Callable[[int], Mapping[str, StandIn]] | None = None
    ) -> None:
        """`get_fallback_sids` returns a version's fallback SIDs by item id. Without it, lookups return none."""
        self._store = store
        self._keys = store.keys.get_version_keys(number)
        self._get_fallback_sids = get_fallback_sids
        self.number = number

    def __repr__(self) -> str:
        return f"<version {self.number} of index {self._store.index!r}>"

    def get(self, item_id: ItemId, include_deleted: bool = False) -> Sid | None:
        """Return the item's SID, or None if it is unknown or deleted. See `get_many`."""
        return self.get_many([item_id], include_deleted)[0]

    def get_many(self, item_ids: Iterable[ItemId], include_deleted: bool = False) -> list[Sid | None]:
        """Return each item's SID, or None if it is unknown or deleted.

        With `include_deleted`, a deleted item gives the SID that it still owns in this version. An item that
        was deleted before this version was built owns none, and gives a `StandIn` if the client has storage.
        """
        fields = normalize_item_ids(item_ids)
        values = self._read_fields(self._keys.items, fields)
        if include_deleted and not all(values):
            missing_ids = [item_id for item_id, value in zip(fields, values, strict=True) if not value]
            keys = (self._keys.items, self._keys.deleted_items)
            deleted_sids = iter(self._run_paged_script(_GET_SIDS_SCRIPT, keys, missing_ids))
            values = [value or next(deleted_sids) for value in values]
        if all(values):
            return parse_stored_sids(values)  # type: ignore[return-value]
        sids = iter(parse_stored_sids([value for value in values if value is not None]))
        if not include_deleted:
            return [value and next(sids) for value in values]
        return [next(sids) if value else self.get_stand_in(field) for field, value in zip(fields, values, strict=True)]

    def get_stand_in(self, item_id: str) -> StandIn | None:
        """Return the fallback SID of an item that owns none in this version. The first call reads storage."""
        return self._get_fallback_sids(self.number).get(item_id) if self._get_fallback_sids else None

    def deleted_items(self) -> dict[str, Sid]:
        """Return every deleted item that owns an SID in this version."""
        result: dict[str, Sid] = {}
        for page in self._store.scan_hash(self._keys.deleted_items):
            result.update(zip(map(bytes.decode, page), parse_stored_sids(list(page.values())), strict=True))
        # A retirement during the scan would have truncated the result.
        self.check_live()
        return result

    def resolve(self, sid: SidLike) -> Resolution:
        return self.resolve_many([sid])[0]

    def resolve_many(self, sids: Iterable[SidLike]) -> list[Resolution]:
        """Return the owner and status of each SID. `sids` may be an array shaped [SIDs, levels].

        Raises:
            InvalidInput: if a value is not an SID, or is only a prefix of one.
        """
        sid_list = to_list(sids, "SIDs")
        fields = _encode_fields_unchecked(sid_list)
        is_small_batch = len(fields) <= _SMALL_BATCH_SIZE
        values = self._read_owners(fields) if is_small_batch else self._read_fields(self._keys.sids, fields)
        if set(map(type, values)) <= {bytes}:
            return _create_live_resolutions(values)
        miss_indices = [index for index, value in enumerate(values) if type(value) is not bytes]
        canonical_fields = [format_sid(normalize_sid(sid_list[index])).encode() for index in miss_indices]
        is_final = is_small_batch and canonical_fields == [fields[index] for index in miss_indices]
        owners = [values[index] for index in miss_indices] if is_final else self._read_owners(canonical_fields)
        for index in miss_indices:
            values[index] = b""
        results = _create_live_resolutions(values)
        for index, owner in zip(miss_indices, owners, strict=True):
            results[index] = _parse_owner(owner)
            if owner is None and len(prefix := normalize_sid(sid_list[index])) < self._level_count:
                raise InvalidInput(
                    f"{format_sid(prefix)!r} is a prefix: it has {len(prefix)} of an SID's {self._level_count} "
                    "codes. Give a whole SID, or list the prefix's items with Trie.items_under"
                )
        return results

    def check_live(self) -> None:
        """Raise RetiredVersion or NoSuchVersion unless the version is live."""
        state = self._store.execute_command("HGET", self._store.keys.versions, self.number)
        if state == b"retired":
            raise RetiredVersion(f"version {self.number} is retired; use a live one, or translate its SIDs")
        if state is None:
            live_versions = self._store.get_header().lifecycle.live
            raise NoSuchVersion(f"there is no version {self.number}; live versions: {live_versions}")

    @cached_property
    def _level_count(self) -> int:
        return len(self._store.get_header().spec.codebook_sizes)

    def _read_fields(self, key: str, fields: Sequence[str | bytes]) -> list[Any]:
        values: list[Any] = []
        for start in range(0, len(fields), _HMGET_PAGE_SIZE):
            page = self._store.execute_command("HMGET", key, *fields[start : start + _HMGET_PAGE_SIZE])
            values += self._validate_page(page)
        return values

    def _read_owners(self, fields: Sequence[bytes]) -> list[Any]:
        return self._run_paged_script(_GET_OWNERS_SCRIPT, (self._keys.sids, self._keys.deleted), fields)

    def _run_paged_script(self, script: str, keys: tuple[str, str], fields: Sequence[str | bytes]) -> list[Any]:
        values: list[Any] = []
        for start in range(0, len(fields), _SCRIPT_PAGE_SIZE):
            page = self._store.run_script(script, keys, fields[start : start + _SCRIPT_PAGE_SIZE])
            values += self._validate_page(page)
        return values

    def _validate_page(self, page: list[Any]) -> list[Any]:
        # Retirement removes the keys atomically, so any hit proves that the version was live.
        if not any(page):
            self.check_live()
        return page


def _encode_fields_unchecked(sids: list[Any]) -> list[bytes]:
    """Encode `sids` as hash fields without validation. A hit proves an SID valid; the caller validates misses."""
    with suppress(TypeError, UnicodeEncodeError):
        if sids and isinstance(sids[0], str):
            return list(map(str.encode, sids))
        fields = msgspec.json.encode(sids)[2:-2].replace(b",", b"-").split(b"]-[")
        if len(fields) == len(sids):
            return fields
    return [format_sid(normalize_sid(sid)).encode() for sid in sids]


def _create_live_resolutions(item_ids: list[bytes]) -> list[Resolution]:
    # Bypasses the constructor of Resolution, which is Python code and would take about as long as Redis does.
    return list(map(tuple.__new__, repeat(Resolution), zip(repeat("live"), map(bytes.decode, item_ids))))


def _parse_owner(owner: bytes | list[bytes] | None) -> Resolution:
    if owner is None:
        return _UNKNOWN
    return Resolution("deleted", owner[0].decode()) if isinstance(owner, list) else Resolution("live", owner.decode())
