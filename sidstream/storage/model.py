"""The metadata of an index in Redis and in storage. Changing a serialized field changes the storage format."""

import math
from typing import Any

import msgspec
from msgspec import Struct, field

from sidstream.errors import NeedsOperator, NoSuchVersion
from sidstream.serde.attributes import AttributeType
from sidstream.serde.events import Cursor, VersionState
from sidstream.serde.records import STORAGE_FORMAT, Message, check_format


class IndexSpec(Struct, frozen=True):
    """The parameters that are fixed when an index is created."""

    uuid: str
    name: str
    dimension: int
    model: str | None
    codebook_sizes: tuple[int, ...]
    reissue_on_split: bool
    format: int = STORAGE_FORMAT

    @property
    def capacity(self) -> int:
        return math.prod(self.codebook_sizes)


class VersionUsage(Struct, frozen=True):
    """Counters of the streaming changes to a live version since its build."""

    # SIDs issued, including those of deleted items.
    issued: int = 0
    added: int = 0
    splits: int = 0
    displaced: int = 0
    # Updates whose vector was dissimilar to the item's previous vector.
    replaced: int = 0

    def get_added_fraction(self, build: BuildInfo) -> float:
        return self.added / max(self.added + build.items, 1)


class InputLoss(Struct, frozen=True):
    """Why consumption is paused until an operator accepts the loss, and the offsets at which it then resumes."""

    cause: str
    offsets: dict[int, int]


class ConsumerOffsets(Struct, frozen=True):
    """The committed position in the input topic. The dicts are keyed by partition."""

    topic_id: str | None = None
    # The next offset to read in each partition.
    offsets: dict[int, int] = {}
    # After a recovery: the offsets consumed before it. Up to these, only each item's last event is applied.
    replay_until: dict[int, int] = {}
    # The Kafka leader epoch of each offset. It detects a log that was truncated and has grown again.
    leader_epochs: dict[int, int] = field(name="epochs", default={})
    # All records that the topic had at this time have been consumed. 0 if unknown.
    caught_up_at: float = 0
    loss: InputLoss | None = None
    # During a replay: the offsets before which every record is known to have had its events.
    applied_until: dict[int, int] = {}


class CommitState(Struct, frozen=True):
    """The state after one log entry. An epoch commits an `entry_id` only once, so the pair identifies a history."""

    split_threshold: int
    entry_id: int = field(name="entry", default=0)
    epoch: int = -1
    seq: int = 0
    # Inserts, deletes and embedding updates so far.
    change_count: int = field(name="changes", default=0)
    live_items: int = 0
    input: ConsumerOffsets = field(default_factory=ConsumerOffsets)
    usage: dict[int, VersionUsage] = field(default={}, name="wear")
    # The leader has evicted from memory the tombstones that it read before this time.
    tombstones_since: float = 0
    # Attributes are only ever added.
    attribute_schema: dict[str, AttributeType] = {}

    @property
    def replaced_fraction(self) -> float:
        """`VersionUsage.replaced` of the newest version, as a fraction of the live items."""
        newest = self.usage[max(self.usage)] if self.usage else VersionUsage()
        # The floor on the denominator keeps a few updates to a tiny catalog from counting as a model change.
        return min(newest.replaced / max(self.live_items, 400), 1)

    @property
    def is_pristine(self) -> bool:
        """Whether the index has never had an item."""
        return not self.change_count and not self.live_items


class StoredFile(Struct, frozen=True):
    name: str
    size: int
    crc32c: int


class BuildInfo(Struct, frozen=True):
    """Statistics of the build that produced a version. The field names appear in `--json` output."""

    # The version from which the rebuild was warm-started.
    base: int | None = None
    # The change count, item count and cluster count at build time.
    changes: int = 0
    items: int = 0
    clusters: int = 0
    seconds: float = 0
    churn: list[float] | None = None
    silhouette_before: float | None = None
    silhouette_after: float | None = None
    # Distinguishes a retried request from another worker's. For a load, it is a digest of the input.
    id: str | None = None
    # Whether this build, or one from which it was warm-started, used collaborative embeddings.
    behavioural: bool = False
    # For a build with interactions: the matched and unmatched counts, and the churn weighted by interaction count.
    interactions: dict[str, int] | None = None
    traffic_churn: list[float] | None = None

    @property
    def quality(self) -> dict[str, Any]:
        """The quality metrics that are published with the remap."""
        quality = {name: getattr(self, name) for name in ("churn", "silhouette_before", "silhouette_after")}
        extra = {"behavioural": True, "traffic_churn": self.traffic_churn}
        return quality | extra if self.behavioural else quality


class RemapInfo(Struct, frozen=True):
    file: StoredFile
    count: int
    checksum: str
    valid_at: Cursor = field(name="true_at")
    # The offset of its `begin` record in the remaps topic. None until it is completely published.
    offset: int | None = None


class VersionRecord(Struct, frozen=True):
    """One version's state, pins, build and remap."""

    state: VersionState
    created_at: float
    last_active_at: float
    build: BuildInfo
    pins: dict[str, float] = {}
    remap: RemapInfo | None = None
    remap_due: bool = False
    # The log entry that made the version live. Until it is stored, a recovery may change some of the version's SIDs.
    entry_id: int = field(name="entry", default=0)


class PreparedVersion(Struct, frozen=True):
    """A version whose files are in the manifest, but which is not live yet."""

    version: int
    build: BuildInfo


class CompactionAttempt(Struct, frozen=True):
    """A compaction that published nothing."""

    timestamp: float = field(name="at")
    change_count: int = field(name="changes")
    kind: str
    detail: str
    trigger_levels: dict[str, float] = {}


class Lifecycle(Struct, frozen=True):
    """Which versions exist, and which of them is active."""

    versions: dict[int, VersionRecord] = {}
    active: int | None = None
    previous: int | None = None
    # Set by a rollback: new versions are not promoted automatically until an operator resumes.
    is_promotion_paused: bool = field(name="held", default=False)
    last_attempt: CompactionAttempt | None = None
    prepared: PreparedVersion | None = None

    @property
    def live(self) -> list[int]:
        return sorted(version_id for version_id, version in self.versions.items() if version.state != "retired")

    @property
    def pinned(self) -> set[int]:
        return {version_id for version_id, version in self.versions.items() if version.pins}

    def has_prepared(self, version_id: int, build_id: str | None) -> bool:
        return self.prepared is not None and (self.prepared.version, self.prepared.build.id) == (version_id, build_id)

    def get_version(self, version_id: int) -> VersionRecord:
        if version_id not in self.versions:
            raise NoSuchVersion(f"there is no version {version_id}; live versions: {self.live}")
        return self.versions[version_id]


class FileEdit(Struct, frozen=True):
    """In `table`, the files `added` replace those named in `removed`, or all files if `removed` is None."""

    table: str
    added: list[StoredFile]
    removed: list[str] | None = None


class LogEntry(Struct, frozen=True):
    """One commit in the write-ahead log: the new state, the records to publish and the rows to store."""

    commit_state: CommitState = field(name="position")
    previous_epoch: int
    events: list[tuple[bytes | None, bytes]] = []
    dead_letters: list[Message] = []
    # The new rows of each table, as Arrow IPC.
    tables: dict[str, bytes] = {}
    edits: list[FileEdit] = []
    # Set only by a request's commit.
    lifecycle: Lifecycle | None = None

    @property
    def is_request(self) -> bool:
        return self.lifecycle is not None


class Manifest(Struct, frozen=True):
    """The segment files of an index, and the commit up to which they are complete."""

    spec: IndexSpec
    commit_state: CommitState = field(name="position")
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    files: dict[str, list[StoredFile]] = {}
    # `published` is the last confirmed position in the SID topic. The events after it, up to `commit_state.seq`, are in
    # `unpublished`.
    published: Cursor = field(default_factory=Cursor)
    unpublished: list[str] = []
    sids_topic_id: str | None = None
    # Where the SID topic resumes after its last loss of records. There is a gap in `seq` before this position.
    starts_at: Cursor | None = None
    # Obsolete files, and when each was replaced. They are retained for a while for readers of older manifests.
    replaced: dict[str, float] = {}
    # The name and id of each topic that sidstream created for this index. `drop` deletes only these.
    created_topics: dict[str, str | None] = {}
    # The sort key of manifests. `generation` increases when the SID topic is restarted.
    generation: int = 0
    writer_epoch: int = 0
    revision: int = 0


class OutboxProgress(Struct, frozen=True):
    """The ids of the last log entries that were published to Kafka and written to storage."""

    published: int = 0
    stored: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    manifest: str = ""
    # See `Manifest.starts_at`.
    starts_at: Cursor | None = None


class _FormatHeader(Struct):
    format: int


def decode_spec(data: bytes | msgspec.Raw, source: str) -> IndexSpec:
    """Decode a spec. The format is checked first, since a newer format may have other fields.

    Raises:
        NeedsOperator: if `data` is corrupt or has a newer format. The message names `source`.
    """
    try:
        check_format(msgspec.json.decode(data, type=_FormatHeader).format, source)
        return msgspec.json.decode(data, type=IndexSpec)
    except msgspec.DecodeError as error:
        raise NeedsOperator(f"{source} is damaged: {error}") from None
