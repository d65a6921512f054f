"""The exception hierarchy. Each class corresponds to one way of handling the error."""


class SidstreamError(Exception):
    """Base class. The message is a single line that can be shown to a user."""


class InvalidInput(SidstreamError, ValueError):
    """A file, argument or setting is invalid. Not retriable."""


class Unavailable(SidstreamError):
    """Kafka, Redis or storage is temporarily unavailable. Retriable; no data is lost."""


class DiskFull(Unavailable):
    """The temporary directory has no space for the vectors of an index."""


class Fenced(SidstreamError):
    """This process is no longer the leader. It must discard its in-memory state and recover."""


class NeedsOperator(SidstreamError):
    """Continuing would violate a guarantee. The message names the required command or repair."""


class NoSuchIndex(SidstreamError, LookupError):
    """Redis has no index of that name."""


class NoSuchVersion(SidstreamError, LookupError):
    """The index never had that version."""


class RetiredVersion(SidstreamError, LookupError):
    """The version is retired. Switch to a live version; `translate` still maps its SIDs."""


class VersionFull(SidstreamError):
    """A version has issued every SID that its codebooks allow."""
