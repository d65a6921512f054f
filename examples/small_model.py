"""A small language model over SID tokens, made from a config and trained on a CPU. Nothing is downloaded."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    get_cosine_schedule_with_warmup,
)

# The model reads this many of a user's latest items.
MAX_HISTORY_LENGTH = 20
_USERS_PER_STEP = 64


def make_tokenizer(tokens: list[str]) -> PreTrainedTokenizerFast:
    word_tokenizer = Tokenizer(WordLevel({"<pad>": 0, "<s>": 1, "<unk>": 2}, unk_token="<unk>"))
    # Generation continues from the end of the prompt, so pad on the left.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, pad_token="<pad>", bos_token="<s>", unk_token="<unk>", padding_side="left"
    )
    tokenizer.add_tokens(tokens)
    return tokenizer


def make_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=3,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


def train(
    export: Path, histories: Sequence[Sequence[str]], epochs: int, seed: int = 0
) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """Train next-token prediction on `histories`, each of which is a list of the export's item ids, oldest first."""
    torch.manual_seed(seed)
    tokenizer = make_tokenizer(json.loads((export / "tokens.json").read_text()))
    model = make_model(tokenizer).train()
    tokens_by_item = json.loads((export / "index.json").read_text())
    texts = [
        "<s>" + "".join(token for item in history[-MAX_HISTORY_LENGTH - 1 :] for token in tokens_by_item[item])
        for history in histories
    ]
    rows = [torch.tensor(row) for row in tokenizer(texts)["input_ids"]]
    steps_per_epoch = -(-len(rows) // _USERS_PER_STEP)
    optimizer = torch.optim.AdamW(model.parameters(), 0.004, (0.9, 0.98), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps_per_epoch * epochs // 20, steps_per_epoch * epochs)
    rng = np.random.default_rng(seed)
    lengths = np.array([len(row) for row in rows])
    for epoch in range(epochs):
        # Bucket the histories by length, to minimize padding.
        batches = np.array_split(np.argsort(lengths + rng.random(len(rows))), steps_per_epoch)
        total_loss = 0.0
        for step in rng.permutation(steps_per_epoch):
            # With padding at the end, no real token attends to it, so training needs no mask.
            tokens = torch.nn.utils.rnn.pad_sequence([rows[row] for row in batches[step]], batch_first=True)
            labels = tokens.masked_fill(tokens == tokenizer.pad_token_id, -100)
            # One divisor for every step, so that a token of a long history counts as much as any other.
            mean_tokens = lengths.sum() / steps_per_epoch
            loss = model(tokens, labels=labels, num_items_in_batch=mean_tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total_loss += loss.item()
        print(f"   epoch {epoch + 1} of {epochs}: loss {total_loss / steps_per_epoch:.3f}", flush=True)
    return model.eval(), tokenizer
