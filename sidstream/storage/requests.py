"""The requests that other processes send to the leader. All are idempotent. Class names are the serialized tags."""

from msgspec import Struct, field

from sidstream.serde.attributes import AttributeType
from sidstream.storage.model import BuildInfo, CompactionAttempt, FileEdit, RemapInfo, StoredFile

# The leader rejects an older request, because its sender has timed out.
LIFETIME_SECONDS = 3600
# It also rejects a request that references an older file, which garbage collection may be about to delete.
FILE_LIFETIME_SECONDS = 3 * LIFETIME_SECONDS


class _Request(Struct, frozen=True, tag=True):
    pass


class Flush(_Request, frozen=True):
    """Write all commits so far to storage."""


class Promote(_Request, frozen=True):
    version: int
    resume: bool = False


class Pin(_Request, frozen=True):
    version: int
    name: str


class Unpin(_Request, frozen=True):
    version: int
    name: str | None


class Retire(_Request, frozen=True):
    version: int
    # Set for age-based retirement, which must skip a version that a concurrent promotion has made `previous`.
    unless_previous: bool = False


class Adopt(_Request, frozen=True):
    """Make a stored candidate live."""

    version: int
    build: BuildInfo
    files: dict[str, list[StoredFile]]


class Load(_Request, frozen=True):
    """Make stored items and their SIDs version 1 of an index that has never had an item."""

    build: BuildInfo
    files: dict[str, list[StoredFile]]
    pin: str | None = None
    # Merged into the index's schema. `files` may have an attributes table.
    attribute_schema: dict[str, AttributeType] = {}


class RecordRemap(_Request, frozen=True):
    """Record which file is a version's remap, so that every publisher of it sends identical records."""

    version: int
    remap: RemapInfo


class RemapPublished(_Request, frozen=True):
    version: int
    offset: int
    promote: bool


class NoteAttempt(_Request, frozen=True):
    attempt: CompactionAttempt


class Merge(_Request, frozen=True):
    edits: list[FileEdit]


class SkipLostInput(_Request, frozen=True):
    """Accept the input loss, and resume from the oldest records that Kafka retains."""


Request = (
    Flush
    | Promote
    | Pin
    | Unpin
    | Retire
    | Adopt
    | Load
    | RecordRemap
    | RemapPublished
    | NoteAttempt
    | Merge
    | SkipLostInput
)


class Envelope(Struct, frozen=True):
    sent_at: float
    request: Request


class Reply(Struct, frozen=True):
    # The request is durable once this log entry is published and stored.
    entry_id: int = field(name="entry")
    rejection: str | None = field(name="refusal", default=None)
