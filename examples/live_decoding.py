"""Beam search with a tiny, untrained model while items arrive and are deleted.

python examples/live_decoding.py   (needs the `torch` extra)
"""

import threading
import time

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from sidstream import Trie
from sidstream.client.huggingface import SidLogitsProcessor

CODEBOOK_SIZES = (16, 16, 16)
BOS_TOKEN_ID = 0
EOS_TOKEN_ID = 1
TOKEN_IDS = np.arange(2, 2 + 3 * 16).reshape(3, 16).tolist()
LIVE_ITEM_COUNT = 200

sids = np.column_stack(np.unravel_index(np.random.default_rng(0).permutation(16**3), CODEBOOK_SIZES))
trie = Trie.from_sids([f"sku{n}" for n in range(LIVE_ITEM_COUNT)], sids[:LIVE_ITEM_COUNT], CODEBOOK_SIZES)


def simulate_updates() -> None:
    """Simulate a subscriber to the SID topic: each step adds one item and deletes the oldest."""
    for n in range(LIVE_ITEM_COUNT, 1500):
        trie.add(f"sku{n}", sids[n])
        trie.remove(f"sku{n - LIVE_ITEM_COUNT}")
        time.sleep(0.001)


torch.manual_seed(0)
config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=1, bos_token_id=BOS_TOKEN_ID, eos_token_id=EOS_TOKEN_ID)
model = GPT2LMHeadModel(config).eval()
prompt = torch.tensor([[BOS_TOKEN_ID]])
processor = SidLogitsProcessor(trie, TOKEN_IDS, prompt_length=prompt.shape[1])

subscriber = threading.Thread(target=simulate_updates)
subscriber.start()
for _ in range(10):
    sequences = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        logits_processor=[processor],
        max_new_tokens=len(CODEBOOK_SIZES),
        num_beams=5,
        num_return_sequences=5,
        pad_token_id=EOS_TOKEN_ID,
    )
    print(*(item for item in processor.items(sequences) if item is not None))
    time.sleep(0.1)
subscriber.join()
