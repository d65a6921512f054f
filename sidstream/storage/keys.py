"""The names of an index's Redis keys."""

from typing import NamedTuple


class VersionKeys(NamedTuple):
    items: str
    sids: str
    deleted: str
    clusters: str
    # The inverse of `deleted`. Format 1 lacks it.
    deleted_items: str


class RedisKeys:
    """The name of every Redis key of one index."""

    def __init__(self, index_name: str) -> None:
        # The braces are a hash tag: all keys of an index map to one Cluster hash slot, so one script can write them.
        self._prefix = f"sid:{{{index_name}}}:"
        self.pattern = self._prefix + "*"
        self.active = self._prefix + "active"
        self.versions = self._prefix + "versions"
        self.seq = self._prefix + "seq"
        self.neighbors = self._prefix + "neighbours"
        self.attributes = self._prefix + "attributes"
        # The remaining keys are internal.
        self.state = self._prefix + "state"
        self.lease = self._prefix + "lease"
        self.log = self._prefix + "log"
        self.requests = self._prefix + "requests"
        self.replies = self._prefix + "replies"
        # A version is written here first, then renamed to its public keys atomically.
        self.staged = self._build_version_keys("staged")
        self.staged_attributes = self._prefix + "staged:attributes"

    def get_version_keys(self, version_id: int) -> VersionKeys:
        return self._build_version_keys(f"v{version_id}")

    def _build_version_keys(self, name: str) -> VersionKeys:
        return VersionKeys(*(f"{self._prefix}{name}:{kind}" for kind in VersionKeys._fields))
