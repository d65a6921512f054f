"""Times `beam_search` against `generate` with a `SidLogitsProcessor`: `python -m benchmarks.beam_search`."""

import time

import numpy as np
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from sidstream import Trie
from sidstream.client.huggingface import SidLogitsProcessor, beam_search

CODEBOOK_SIZES = (256, 256, 256, 256)
PROMPT_COUNT = 4
PROMPT_LENGTH = 200
BEAM_COUNT = 50


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sids = np.unique(np.random.default_rng(0).integers(256, size=(100_000, 4)), axis=0)
    trie = Trie.from_sids(list(map(str, range(len(sids)))), sids, CODEBOOK_SIZES)
    token_ids = np.arange(1024).reshape(4, 256).tolist()
    config = Qwen3Config(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    model = Qwen3ForCausalLM(config).eval()
    prompts = torch.randint(1024, (PROMPT_COUNT, PROMPT_LENGTH))
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    beam_search(model, inputs, trie, token_ids, BEAM_COUNT)

    start_time = time.perf_counter()
    beams = beam_search(model, inputs, trie, token_ids, BEAM_COUNT)
    search_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    processor = SidLogitsProcessor(trie, token_ids, PROMPT_LENGTH)
    sequences = model.generate(
        **inputs, logits_processor=[processor], max_new_tokens=4, num_beams=BEAM_COUNT, num_return_sequences=BEAM_COUNT
    )
    expected_ids = processor.items(sequences)
    generate_seconds = time.perf_counter() - start_time

    is_identical = [item_id for pairs in beams for item_id, _ in pairs] == expected_ids
    print(f"generate {generate_seconds:.2f} s, beam_search {search_seconds:.2f} s")
    print(f"speedup {generate_seconds / search_seconds:.1f}x, identical beams: {is_identical}")


if __name__ == "__main__":
    main()
