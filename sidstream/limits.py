"""Documented limits. Input that exceeds one is rejected with an error that states the limit."""

MAX_DIMENSION = 16_384
MAX_ID_BYTES = 512
MAX_EVENT_BYTES = 1 << 20
MAX_JSON_DEPTH = 32
MAX_LEVELS = 16
MAX_CODEBOOK_SIZE = 65_536

MAX_ATTRIBUTES = 32
MAX_KEYWORD_BYTES = 256
# The element count of one `keywords` value, and the total size of its elements.
MAX_KEYWORDS = 256
MAX_KEYWORDS_BYTES = 2048
ATTRIBUTE_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
# Events, input files and exports have fields of these names beside the attributes.
RESERVED_ATTRIBUTE_NAMES = frozenset({"attributes", "embedding", "item_id", "model", "op", "row", "sid"})
