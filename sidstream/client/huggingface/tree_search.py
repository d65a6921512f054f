"""Beam search that computes each prompt once, and appends its beams to one KV cache under a tree attention mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sidstream.client.huggingface.processor import SidLogitsProcessor

# Architectures that take positions only from `position_ids`, and apply a 4D attention mask unchanged.
_SUPPORTED_MODEL_TYPES = frozenset({"gpt2", "llama", "mistral", "qwen2", "qwen3"})
# The initial score of all beams but the first, as in `generate`.
_PADDING_SCORE = -1e9


def supports_tree_attention(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Return whether `run_tree_search` gives the beams of `model.generate` for `inputs`."""
    config = model.config
    return (
        # A subclass or a wrapper may change `forward` or `generate`.
        type(model).__module__.startswith("transformers.models.")
        and config.model_type in _SUPPORTED_MODEL_TYPES
        and config._attn_implementation in ("eager", "sdpa")
        and getattr(config, "sliding_window", None) is None
        # Gradient checkpointing disables the KV cache in training mode.
        and not model.training
        and set(inputs) == {"input_ids", "attention_mask"}
    )


@torch.no_grad()
def run_tree_search(
    model: Any,
    inputs: Mapping[str, Any],
    processor: SidLogitsProcessor,
    token_ids: Sequence[Sequence[int]],
    num_beams: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Decode one token for each level of `token_ids`, constrained by `processor`.

    Returns:
        The sequences [prompts * num_beams, tokens] and their log-probabilities [prompts * num_beams], best first
        for each prompt, as from `generate`.
    """
    input_ids = inputs["input_ids"]
    prompt_mask = inputs["attention_mask"].bool()
    device = input_ids.device
    prompt_count = len(input_ids)
    positions = (prompt_mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(**inputs, position_ids=positions, use_cache=True, logits_to_keep=1, return_dict=True)
    sequences = input_ids[:, None].expand(-1, num_beams, -1)
    # [prompts, beams, cache length]. A beam attends to its prompt, its ancestors and itself.
    is_attended = prompt_mask[:, None].expand(-1, num_beams, -1)
    self_mask = torch.eye(num_beams, dtype=torch.bool, device=device).expand(prompt_count, -1, -1)
    prompt_indices = torch.arange(prompt_count, device=device)[:, None]
    scores = torch.full((prompt_count, num_beams), _PADDING_SCORE, dtype=torch.float32, device=device)
    scores[:, 0] = 0
    for depth, level_token_ids in enumerate(token_ids):
        if depth:
            is_attended = torch.cat([is_attended, self_mask], dim=2)
            attention_bias = torch.zeros_like(is_attended, dtype=model.dtype)
            output = model(
                input_ids=sequences[:, :, -1],
                attention_mask=attention_bias.masked_fill(~is_attended, torch.finfo(model.dtype).min)[:, None],
                position_ids=(positions[:, -1:] + depth).expand(-1, num_beams),
                cache=output.cache,
                use_cache=True,
                return_dict=True,
            )
        log_probabilities = output.logits.to(device, torch.float32).log_softmax(dim=2).expand(-1, num_beams, -1)
        tokens = torch.as_tensor(level_token_ids, dtype=torch.int64, device=device)
        code_scores = processor(sequences.flatten(0, 1), log_probabilities.flatten(0, 1))[:, tokens]
        scores, candidates = (code_scores + scores.reshape(-1, 1)).reshape(prompt_count, -1).topk(num_beams)
        parents = candidates // len(tokens)
        sequences = torch.cat([sequences[prompt_indices, parents], tokens[candidates % len(tokens), None]], dim=2)
        is_attended = is_attended[prompt_indices, parents]
    return sequences.flatten(0, 1), scores.flatten()
