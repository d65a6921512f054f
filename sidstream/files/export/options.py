"""The options that shape an export's files, and their defaults and checks for each format."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sidstream.core.arrays import Codes, Ints, Mask
from sidstream.errors import InvalidInput
from sidstream.files.export.formats import (
    DEFAULT_TOKEN_FORMAT,
    ONEREC_TOKEN_FORMAT,
    THREE_LEVEL_FORMATS,
    TOKEN_ID_FORMATS,
    format_code_token,
)
from sidstream.files.export.tokens import Vocabulary, format_tokens


@dataclass(frozen=True)
class ExportOptions:
    """The values of --levels, --token-format and --tokenizer. None selects the default of the formats."""

    levels: int | None = None
    token_format: str | None = None
    vocabulary: Vocabulary | None = None


@dataclass(frozen=True)
class ResolvedOptions:
    """`ExportOptions` for given formats and codebook sizes.

    Attributes:
        tokens: [levels][codes].
        token_ids: [levels][codes], or empty without a vocabulary.
        is_numeric_order: Whether tokens.json is ordered by level and code, rather than as text.
        filter_masks: [filters, items]. The items that pass each --where, or None without any.
    """

    levels: int
    token_format: str
    tokens: list[list[str]]
    token_ids: list[list[int]]
    vocabulary: Vocabulary | None
    is_numeric_order: bool
    filter_masks: Mask | None = None

    def convert_to_token_ids(self, sids: Codes) -> Ints:
        """Return the token ids of `sids` [items, levels], as int64 of the same shape."""
        columns = [np.array(ids, np.int64)[codes] for ids, codes in zip(self.token_ids, sids.T, strict=True)]
        return np.stack(columns, axis=1)


def resolve_options(options: ExportOptions, formats: Sequence[str], codebook_sizes: Sequence[int]) -> ResolvedOptions:
    """Apply the defaults. Raise InvalidInput if an engine in `formats` would reject or misread the result."""
    levels = _resolve_levels(options.levels, formats, len(codebook_sizes))
    vocabulary = options.vocabulary
    for name in formats:
        if name in TOKEN_ID_FORMATS and vocabulary is None:
            raise InvalidInput(f"--format {name} holds token ids, so it needs --tokenizer with the model's directory")
    if vocabulary and "vllm-gr" in formats and vocabulary.model_size is None:
        raise InvalidInput("--format vllm-gr needs vocab_size, but --tokenizer has no config.json that states it")
    token_format = options.token_format
    if token_format is None:
        token_format = _choose_token_format(formats, vocabulary)
    tokens = format_tokens(token_format, codebook_sizes[:levels])
    token_ids = vocabulary.get_level_ids(tokens) if vocabulary else []
    if "flashrec" in formats:
        _check_consecutive_ids(tokens, token_ids)
    is_numeric_order = "flashrec" in formats or token_format != DEFAULT_TOKEN_FORMAT
    return ResolvedOptions(levels, token_format, tokens, token_ids, vocabulary, is_numeric_order)


def _resolve_levels(levels: int | None, formats: Sequence[str], level_count: int) -> int:
    if levels is not None and not 1 <= levels <= level_count:
        raise InvalidInput(f"--levels must be from 1 to {level_count}, the length of the SIDs, not {levels}")
    for name in formats:
        if name in THREE_LEVEL_FORMATS:
            if level_count < 3 or levels not in (None, 3):
                cause = f"the SIDs have {level_count}" if level_count < 3 else f"--levels is {levels}"
                raise InvalidInput(f"--format {name} takes exactly 3 levels, but {cause}")
            return 3
    return levels or level_count


def _choose_token_format(formats: Sequence[str], vocabulary: Vocabulary | None) -> str:
    candidates = [
        token_format
        for token_format in (DEFAULT_TOKEN_FORMAT, ONEREC_TOKEN_FORMAT)
        if vocabulary and format_code_token(0, 0, token_format) in vocabulary.token_ids
    ]
    if len(candidates) > 1:
        raise InvalidInput(f"--tokenizer has tokens of both {' and '.join(candidates)}; choose with --token-format")
    if candidates:
        return candidates[0]
    return ONEREC_TOKEN_FORMAT if "flashrec" in formats else DEFAULT_TOKEN_FORMAT


def _check_consecutive_ids(tokens: list[list[str]], token_ids: list[list[int]]) -> None:
    """FlashRec computes a token's id as an offset from the level's first id, and does not detect another order."""
    previous_id = -1
    for level_tokens, level_ids in zip(tokens, token_ids, strict=False):
        misplaced_codes = [0] if level_ids[0] <= previous_id else []
        misplaced_codes += [code for code, (left, right) in enumerate(pairwise(level_ids), 1) if right != left + 1]
        for code in misplaced_codes[:1]:
            raise InvalidInput(
                f"FlashRec needs consecutive token ids in the order of levels and codes, but --tokenizer gives "
                f"{level_tokens[code]} the id {level_ids[code]}; add the tokens in the order of the tokens.json "
                "that --format flashrec writes"
            )
        previous_id = level_ids[-1]
