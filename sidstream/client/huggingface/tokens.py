"""Conversion of SIDs to a language model's tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from sidstream.client.arguments import SidLike, normalize_sid, to_list
from sidstream.errors import InvalidInput
from sidstream.files.export.formats import DEFAULT_TOKEN_FORMAT, format_code_token, format_level_tokens


def sid_text(sids: Iterable[SidLike | None], token_format: str = DEFAULT_TOKEN_FORMAT) -> str:
    """Format `sids` as the tokens that a model was trained on: `<a_12><b_7>…`. None values are skipped."""
    normalized_sids = (normalize_sid(sid) for sid in to_list(sids, "SIDs") if sid is not None)
    return "".join(
        format_code_token(level, code, token_format) for sid in normalized_sids for level, code in enumerate(sid)
    )


def sid_token_ids(
    tokenizer: Any, codebook_sizes: Sequence[int], model: Any = None, token_format: str = DEFAULT_TOKEN_FORMAT
) -> list[list[int]]:
    """Return `token_ids[level][code]` for a tokenizer that has the tokens of an export's tokens.json.

    Raises:
        InvalidInput: if a token is missing from `tokenizer`, or has no embedding in the optional `model`.
    """
    vocabulary = tokenizer.get_vocab()
    try:
        token_ids = [
            [vocabulary[token] for token in format_level_tokens(level, size, token_format)]
            for level, size in enumerate(codebook_sizes)
        ]
    except KeyError as error:
        raise InvalidInput(
            f"the tokenizer lacks {error}; add every token in the export's tokens.json, or pass its token_format"
        ) from None
    if model is not None:
        check_vocabulary_size(max(map(max, token_ids)), model.get_input_embeddings().num_embeddings)
    return token_ids


def check_vocabulary_size(token_id: int, vocabulary_size: int) -> None:
    if token_id >= vocabulary_size:
        raise InvalidInput(
            f"the model has {vocabulary_size} tokens, and so lacks token {token_id}; "
            "call model.resize_token_embeddings(len(tokenizer)) before training"
        )
