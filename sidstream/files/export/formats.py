"""Format and file names of an export. The CLI imports this module eagerly, so it must import no libraries."""

# Format name -> file names.
FORMAT_FILES = {
    "parquet": ("sids.parquet",),
    "jsonl": ("sids.jsonl",),
    "csv": ("sids.csv",),
    "index-json": ("index.json", "tokens.json"),
    "grid": ("grid.pt", "grid_rows.parquet"),
    "static": ("static_sids.npy", "static_ids.json"),
    "flashrec": ("flashrec.json", "tokens.json"),
    "vllm-gr": ("table.safetensors", "vllm_gr.json"),
    "nvidia-sid-gr": ("nvidia_sid_gr.jsonl",),
}
FORMATS = tuple(FORMAT_FILES)
# The catalogs of inference engines.
ENGINE_FORMATS = ("flashrec", "vllm-gr", "nvidia-sid-gr")
THREE_LEVEL_FORMATS = ("flashrec", "vllm-gr")
TOKEN_ID_FORMATS = ("vllm-gr", "nvidia-sid-gr")
# The formats that need no optional dependency and fit any SIDs.
DEFAULT_FORMATS = tuple(name for name in FORMATS if name not in ("grid", *ENGINE_FORMATS))
MANIFEST_FILE = "manifest.json"
# Written whenever the version has SIDs of deleted items.
DELETED_FILE = "deleted.parquet"
# Written with `include_deleted`: the items that have a fallback SID in the `HISTORY_FORMATS`.
FALLBACK_SIDS_FILE = "stand_ins.parquet"
# The formats used to encode user histories. The others list the items that a decoder may return.
HISTORY_FORMATS = ("jsonl", "csv", "index-json", "grid")
# CSV column that is 1 if the id was prefixed with an apostrophe to prevent formula injection.
ESCAPED_COLUMN = "id_escaped"
DEFAULT_TOKEN_FORMAT = "<{level}_{code}>"
# OpenOneRec's spelling, which FlashRec requires, and its markers around an SID.
ONEREC_TOKEN_FORMAT = "<s_{level}_{code}>"
SID_MARKER_TOKENS = ("<|sid_begin|>", "<|sid_end|>")


def format_code_token(level: int, code: int, token_format: str = DEFAULT_TOKEN_FORMAT) -> str:
    return token_format.format(level=chr(ord("a") + level), level_index=level, code=code)


def format_level_tokens(level: int, codebook_size: int, token_format: str = DEFAULT_TOKEN_FORMAT) -> list[str]:
    """Return the tokens of `level` as in index.json: by default `<a_0>`, `<a_1>`, ... for level 0."""
    return [format_code_token(level, code, token_format) for code in range(codebook_size)]
