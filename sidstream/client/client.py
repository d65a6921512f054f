"""The entry point for programs that read SIDs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Self

from sidstream.client.arguments import SidLike, normalize_sid, to_list
from sidstream.client.version import Version
from sidstream.errors import InvalidInput, NoSuchVersion, RetiredVersion
from sidstream.serde.events import VersionState
from sidstream.serde.sid import Sid, StandIn
from sidstream.storage.connection import RedisConnection
from sidstream.storage.redis_store import RedisStore
lazy from sidstream.client.replica import Replica
lazy from sidstream.client.stored_tables import StoredTables
lazy from sidstream.kafka import open_broker
lazy from sidstream.settings import Settings, create_settings, resolve_settings
lazy from sidstream.storage.object_store import open_object_store


class Client:
    """A thread-safe client of one index. Lookups need only Redis."""

    def __init__(
        self,
        redis_url: str = "redis://localhost:6379/0",
        index: str = "default",
        *,
        storage_url: Path | str | None = None,
        bootstrap_servers: str | None = None,
    ) -> None:
        """`storage_url` is required for retired versions and fallback SIDs, and `bootstrap_servers` for `subscribe`."""
        self._store = RedisStore(RedisConnection(redis_url), index)
        self._storage_url = None if storage_url is None else str(storage_url)
        self._bootstrap_servers = bootstrap_servers

    @classmethod
    def from_settings(cls, settings: Settings | Path | str | None = None) -> Self:
        """Create a client from the `SIDSTREAM_` environment variables and, if `settings` is a path, a TOML file."""
        client = cls.__new__(cls)
        client._settings = resolve_settings(settings)
        client._store = RedisStore(RedisConnection.from_settings(client._settings.redis), client._settings.index.name)
        return client

    def version(self, number: int) -> Version:
        """Bind to the live version `number`: the one that your model was trained on."""
        version = Version(self._store, int(number), self._get_fallback_sids)
        version.check_live()
        return version

    def active(self) -> Version:
        """Bind to the currently active version. Later promotions do not affect the result."""
        store = self._store
        version_id = store.execute_command("GET", store.keys.active) or store.get_header().lifecycle.active
        if version_id is None:
            raise NoSuchVersion("the index has no version yet")
        return Version(self._store, int(version_id), self._get_fallback_sids)

    def versions(self) -> dict[int, VersionState]:
        return {version_id: record.state for version_id, record in self._store.get_header().lifecycle.versions.items()}

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        return self._store.get_header().spec.codebook_sizes

    def translate(self, sid: SidLike, source: int, target: int, **options: bool) -> Sid | None:
        return self.translate_many([sid], source, target, **options)[0]

    def translate_many(
        self,
        sids: Iterable[SidLike],
        source: int,
        target: int,
        *,
        include_deleted: bool = False,
        stand_ins: bool = False,
    ) -> list[Sid | None]:
        """Translate `sids` from version `source` to version `target`. Either version may be retired.

        The result is None for an SID that was never issued, or whose item is not in `target`.

        Args:
            sids: A sequence of SIDs, or an array [SIDs, levels].
            include_deleted: Return the SID that a deleted item owns in `target`.
            stand_ins: Implies `include_deleted`. For an item that owns no SID, read a `StandIn` from storage.
        """
        source_sids = list(map(normalize_sid, to_list(sids, "SIDs")))
        # Interaction histories contain many duplicates.
        distinct_sids = list(set(source_sids))
        owners = self._resolve_owners(distinct_sids, source)
        item_ids = list(filter(None, owners))
        target_sids = self._get_sids(item_ids, target, include_deleted or stand_ins)
        if stand_ins and not all(target_sids):
            fallback_sids = self._stored_tables.get_fallback_sids(target)
            target_sids = [
                sid or fallback_sids.get(item_id) for item_id, sid in zip(item_ids, target_sids, strict=True)
            ]
        translated = dict(zip(compress(distinct_sids, owners), target_sids, strict=True))
        return list(map(translated.get, source_sids))

    def subscribe(self, version: int, checkpoint: Path | str | None = None, *, follow: bool = False) -> Replica:
        """Return a local copy of one version, once it has caught up with the SID topic.

        Args:
            version: The number of a live version.
            checkpoint: A file to resume from if it exists. `save` and `close` write it.
            follow: Poll on a background thread until `close`. Otherwise the caller must call `poll`.
        """
        bound_version = self.version(version)
        path = None if checkpoint is None else Path(checkpoint)
        return Replica(self._store, open_broker(self._settings.kafka), self._settings, bound_version, path, follow)

    def close(self) -> None:
        self._store.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resolve_owners(self, sids: Sequence[Sid], version_id: int) -> list[str | None]:
        try:
            return [resolution.item_id for resolution in self.version(version_id).resolve_many(sids)]
        except RetiredVersion:
            return list(map(self._stored_tables.get_retired_owners(version_id).get, sids))

    def _get_sids(self, item_ids: Sequence[str], version_id: int, include_deleted: bool) -> list[Sid | None]:
        """Return the SIDs that the items own, without fallback SIDs."""
        try:
            version = Version(self._store, version_id)
            version.check_live()
            return version.get_many(item_ids, include_deleted)
        except RetiredVersion:
            return list(map(self._stored_tables.get_retired_sids(version_id).get, item_ids))

    def _get_fallback_sids(self, version_id: int) -> Mapping[str, StandIn]:
        """Empty for version 1, which has every item, and for a client without storage."""
        if version_id == 1 or self._settings.storage.url is None:
            return {}
        return self._stored_tables.get_fallback_sids(version_id)

    @cached_property
    def _settings(self) -> Settings:
        return create_settings(self._store.index, self._bootstrap_servers, self._storage_url)

    @cached_property
    def _stored_tables(self) -> StoredTables:
        if self._settings.storage.url is None:
            raise InvalidInput(
                "retired versions and stand-ins are read from storage; "
                "give the client storage_url, or the setting storage.url"
            )
        object_store = open_object_store(self._settings.storage.require_url(), self._store.index)
        return StoredTables(object_store, self._store.get_header().spec.uuid)
