"""Constrained decoding with Hugging Face `generate`. Needs the `torch` extra."""

from sidstream.client.huggingface.processor import SidLogitsProcessor
from sidstream.client.huggingface.search import beam_search
from sidstream.client.huggingface.tokens import sid_text, sid_token_ids

__all__ = ["SidLogitsProcessor", "beam_search", "sid_text", "sid_token_ids"]
