"""Constrained beam search in one call, with generation settings suitable for recommendation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sidstream.client.filters.expression import Where
from sidstream.client.filters.subset import Exclude, Within
from sidstream.client.huggingface.processor import SidLogitsProcessor
from sidstream.client.huggingface.tokens import check_vocabulary_size
from sidstream.client.huggingface.tree_search import run_tree_search, supports_tree_attention
from sidstream.client.trie.snapshot import TrieSnapshot
from sidstream.client.trie.trie import Trie
from sidstream.errors import InvalidInput

# The model's generation config is tuned for text. Each of these would change the beams or their scores.
_GENERATION_OVERRIDES = {
    **dict.fromkeys(["do_sample", "renormalize_logits", "remove_invalid_values"], False),
    **dict.fromkeys(["temperature", "top_p", "repetition_penalty", "encoder_repetition_penalty"], 1.0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "length_penalty"], 0),
    **dict.fromkeys(["top_k", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_eos_token_id", "min_new_tokens", "max_length", "stop_strings"]),
}


def beam_search(
    model: Any,
    inputs: Mapping[str, Any],
    trie: Trie | TrieSnapshot,
    token_ids: Sequence[Sequence[int]],
    num_beams: int = 30,
    *,
    exclude: Exclude = None,
    within: Within = None,
    where: Where = None,
    levels: int | None = None,
) -> list[list[tuple[Any, float]]]:
    """Return (item id, log-probability) pairs, best first, for each prompt in `inputs`. Thread-safe.

    The model's sampling, penalty and length settings are overridden. The results carry the filters, and the ranker
    applies them to the items that it adds. Each prompt is computed once if the model supports a tree attention mask.
    Other models use `generate`.

    Args:
        inputs: The tokenizer's output. A decoder-only model needs left padding.
        token_ids: `token_ids[level][code]`, as from `sid_token_ids`.
        exclude: A list of item ids for each prompt.
        within: One subset for all prompts, or one for each.
        where: One expression on the item attributes for all prompts, or one for each.
        levels: The number of codes to decode, by default all. With fewer, a result is a prefix tuple in place of an
            item id, and `token_ids` needs only those levels.
    """
    if num_beams < 1:
        raise InvalidInput(f"num_beams must be at least 1, not {num_beams}")
    prompt_length = inputs["input_ids"].shape[1]
    if model.config.is_encoder_decoder:
        prompt_length = inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else 1
    elif not prompt_length:
        raise InvalidInput("the prompts are empty; begin each with a start token")
    elif "attention_mask" in inputs and not inputs["attention_mask"][:, -1].all():
        raise InvalidInput("a prompt is empty or ends in padding; set the tokenizer's padding_side to 'left'")
    # A model such as BART always generates its forced BOS token first.
    forced_token_count = int(prompt_length == 1 and model.generation_config.forced_bos_token_id is not None)
    # With one beam, `generate` would report no score.
    beam_width = max(num_beams, 2)
    processor = SidLogitsProcessor(
        trie,
        token_ids,
        prompt_length + forced_token_count,
        exclude=exclude,
        within=within,
        where=where,
        levels=levels,
        num_beams=beam_width,
    )
    token_ids = token_ids[:levels]
    check_vocabulary_size(max(map(max, token_ids)), model.get_input_embeddings().num_embeddings)
    if not forced_token_count and supports_tree_attention(model, inputs):
        sequences, scores = run_tree_search(model, inputs, processor, token_ids, beam_width)
        is_returned = torch.arange(len(scores), device=scores.device) % beam_width < num_beams
        return processor.get_beams(sequences[is_returned], scores[is_returned])
    output = model.generate(
        **inputs,
        **_GENERATION_OVERRIDES,
        logits_processor=[processor],
        max_new_tokens=forced_token_count + len(token_ids),
        num_beams=beam_width,
        num_return_sequences=num_beams,
        return_dict_in_generate=True,
        output_scores=True,
    )
    return processor.get_beams(output.sequences, output.sequences_scores)
