"""The spelling of SID tokens, and their ids in a model's tokenizer."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import transformers

from sidstream.errors import InvalidInput
from sidstream.extras import require_extra
from sidstream.files.export.formats import format_level_tokens

_SPECIAL_TOKEN_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


@dataclass(frozen=True)
class Vocabulary:
    """What an export needs of a model.

    Attributes:
        token_ids: The tokenizer's id of each token.
        model_size: `vocab_size` in the model's config.json, which may exceed the tokenizer's. None without that file.
        digest: vllm-gr's `tokenizer_digest_v1`.
    """

    token_ids: Mapping[str, int]
    model_size: int | None
    digest: str

    def get_level_ids(self, tokens: Sequence[Sequence[str]]) -> list[list[int]]:
        """Return the ids of `tokens[level][code]`. Raise InvalidInput if the tokenizer or the model lacks one."""
        try:
            token_ids = [[self.token_ids[token] for token in level_tokens] for level_tokens in tokens]
        except KeyError as error:
            raise InvalidInput(
                f"--tokenizer lacks the token {error}; it needs one for every code of {len(tokens)} levels, used or "
                "not. Check --token-format and --levels, or add the tokens in an export's tokens.json"
            ) from None
        if self.model_size is not None and (max_id := max(map(max, token_ids))) >= self.model_size:
            raise InvalidInput(f"--tokenizer has token id {max_id}, but config.json has vocab_size {self.model_size}")
        return token_ids


def load_vocabulary(directory: Path) -> Vocabulary:
    """Read the tokenizer and any config.json of a local Hugging Face model, without running code from `directory`.

    Raises:
        MissingExtra: if transformers is not installed.
        InvalidInput: if `directory` has no tokenizer that transformers can load.
    """
    with require_extra("torch"):
        load_tokenizer = transformers.AutoTokenizer.from_pretrained
    try:
        tokenizer = load_tokenizer(directory, local_files_only=True, trust_remote_code=False)
        config_path = directory / "config.json"
        config = json.loads(config_path.read_bytes()) if config_path.exists() else {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InvalidInput(f"cannot load --tokenizer {directory}: {error}") from None
    model_size = (config.get("text_config") or config).get("vocab_size")
    return Vocabulary(tokenizer.get_vocab(), model_size, _compute_tokenizer_digest(tokenizer))


def _compute_tokenizer_digest(tokenizer: Any) -> str:
    """Return the SHA-256 of the canonical JSON by which vllm-gr identifies a tokenizer."""
    state = {
        "digest_format": "tokenizer_digest_v1",
        "vocab": sorted(tokenizer.get_vocab().items()),
        "added_vocab": sorted(tokenizer.get_added_vocab().items()),
        "special_token_roles": {
            f"{role}_token_id": getattr(tokenizer, f"{role}_token_id", None) for role in _SPECIAL_TOKEN_ROLES
        },
        "additional_special_token_ids": getattr(tokenizer, "additional_special_tokens_ids", None) or [],
        "all_special_ids": tokenizer.all_special_ids,
    }
    text = json.dumps(state, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def format_tokens(token_format: str, codebook_sizes: Sequence[int]) -> list[list[str]]:
    """Return `tokens[level][code]`. Raise InvalidInput unless `token_format` gives each code a distinct token."""
    fields = set(re.findall(r"\{([^{}]*)\}", token_format))
    try:
        if fields <= {"level", "level_index", "code"}:
            tokens = [format_level_tokens(level, size, token_format) for level, size in enumerate(codebook_sizes)]
            if len({token for level_tokens in tokens for token in level_tokens}) == sum(codebook_sizes):
                return tokens
    except ValueError, LookupError:
        pass
    raise InvalidInput(
        f"--token-format {token_format!r} must give each code a distinct token, with {{code}} and either {{level}} "
        "(a, b, …) or {level_index} (0, 1, …), and no other braces"
    )
