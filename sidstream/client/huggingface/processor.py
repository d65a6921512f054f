"""A logits processor that constrains `generate` to a trie and diagnoses incompatible generation settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch

from sidstream.client.arguments import to_list
from sidstream.client.filters.expression import Where
from sidstream.client.filters.subset import Exclude, Within
from sidstream.client.huggingface.tokens import check_vocabulary_size
from sidstream.client.trie.filtered import FilteredTrie
from sidstream.client.trie.snapshot import TrieSnapshot
from sidstream.client.trie.trie import Trie
from sidstream.core.arrays import Ints
from sidstream.errors import InvalidInput

# `generate` scores its padding beams at -1e9 or below.
_MIN_VALID_SCORE = -1e8


@dataclass
class _SearchState:
    """The processor's state for one call of `generate`."""

    trie: FilteredTrie
    prompts: torch.Tensor
    # The depth of the next step, or None once the results have been read.
    next_depth: int | None = 0
    # Whether the first two rows are different valid prefixes. If so, they differ at the next step too.
    has_diverged: bool = False
    # Why a beam had no valid continuation, if that happened.
    failure_reason: str | None = None


class SidLogitsProcessor:
    """Constrains `generate` to the SID of a live item, followed by `eos_token_id` if that is set.

    A search sees the trie, attributes and subsets as of its first step. A processor serves one search at a time.

    Args:
        token_ids: `token_ids[level][code]` is the model's token for a code.
        prompt_length: The padded length of the input, or 1 (the start token) for an encoder-decoder.
        exclude: A list of item ids for each prompt.
        within: One subset for all prompts, or one for each.
        where: One expression on the item attributes for all prompts, or one for each.
        levels: The number of codes to decode, by default all. With fewer, a result is a prefix tuple in place of an
            item id, and `token_ids` needs only those levels.
        num_beams: The number of rows that `generate` creates per prompt. Required with per-prompt filters.
    """

    def __init__(
        self,
        trie: Trie | TrieSnapshot,
        token_ids: Sequence[Sequence[int]],
        prompt_length: int,
        eos_token_id: int | None = None,
        *,
        exclude: Exclude = None,
        within: Within = None,
        where: Where = None,
        levels: int | None = None,
        num_beams: int | None = None,
    ) -> None:
        if levels is not None and levels not in range(1, len(trie.codebook_sizes) + 1):
            raise InvalidInput(f"levels must be an integer from 1 to {len(trie.codebook_sizes)}, not {levels!r}")
        codebook_sizes = trie.codebook_sizes[:levels]
        self._token_ids = [np.asarray(level_tokens, np.int64) for level_tokens in token_ids][:levels]
        self._level_count = len(self._token_ids)
        distinct_counts = tuple(len(np.unique(level_tokens)) for level_tokens in self._token_ids)
        if not distinct_counts == tuple(map(len, self._token_ids)) == codebook_sizes:
            raise InvalidInput(
                f"needs {codebook_sizes} distinct token ids per level, not {distinct_counts}; "
                "to decode fewer levels, pass `levels`"
            )
        if num_beams is None and (exclude is not None or isinstance(within, Sequence) or isinstance(where, Sequence)):
            raise InvalidInput("per-prompt filters need num_beams, to map the rows of `generate` to prompts")
        self._max_token_id = max(int(level_tokens.max()) for level_tokens in self._token_ids)
        # [level, token id] -> code, or -1. The last column is for all tokens above `_max_token_id`.
        self._token_codes = np.full((self._level_count, self._max_token_id + 2), -1, np.int32)
        for level, level_tokens in enumerate(self._token_ids):
            self._token_codes[level, level_tokens] = np.arange(len(level_tokens))
        self._trie = trie
        self._prompt_length = prompt_length
        self._eos_token_id = eos_token_id
        self._exclude = None if exclude is None else to_list(exclude, "lists of ids")
        self._within = within
        self._where = where
        self._num_beams = num_beams
        self._search: _SearchState | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        depth = input_ids.shape[1] - self._prompt_length
        if depth < 0 and _find_forced_token(scores) is not None:
            return scores
        search = self._start_search(input_ids, scores) if depth == 0 else self._resume_search(input_ids, depth)
        search.next_depth = depth + 1
        result = torch.full_like(scores, -torch.inf)
        if depth >= self._level_count:
            if self._eos_token_id is None:
                raise InvalidInput(f"give an eos_token_id, or generate with max_new_tokens={self._level_count}")
            search.has_diverged = False
            # Probability 1, so that only the codes determine the ranking.
            result[:, self._eos_token_id] = 0
            return result
        codes = self._decode_codes(input_ids)
        requests = _map_rows_to_requests(search.trie, len(input_ids))
        allowed = search.trie.allowed(codes, requests)
        is_valid_prefix = allowed.any(axis=1)
        is_empty_request = search.trie.counts[requests] == 0
        search.has_diverged = bool(len(codes) > 1 and is_valid_prefix[:2].all() and (codes[0] != codes[1]).any())
        # Sampling fails for the whole batch if one row has no allowed token. `items` returns None for these rows.
        allowed[is_empty_request] = True
        tokens = torch.from_numpy(self._token_ids[depth]).to(scores.device)
        masked_scores = scores[:, tokens].masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)
        result[:, tokens] = masked_scores
        if (is_valid_prefix & masked_scores.isneginf().all(dim=1).cpu().numpy()).any():
            search.failure_reason = _diagnose_banned_codes(scores, depth)
        elif not (is_valid_prefix | is_empty_request).all():
            search.failure_reason = search.failure_reason or (
                "sampling left fewer choices than beams; pass do_sample=False, which the model's "
                "generation_config may have turned on, with top_k or top_p"
            )
        return result

    def items(self, sequences: torch.Tensor) -> list[Any]:
        """Return the item id of each of `sequences` [rows, tokens], according to the current trie.

        The id is None for an item deleted during the search, and for padding if there were more beams than items.
        With fewer `levels` than the trie has, each result is a prefix tuple, or None if it has no item.

        Raises:
            InvalidInput: if a generation setting prevented the search from reaching items.
        """
        codes = self._decode_codes(sequences)
        search = self._search
        if (generated_count := sequences.shape[1] - self._prompt_length) < self._level_count:
            reason = (search and search.failure_reason) or "raise max_new_tokens, or correct prompt_length"
            raise InvalidInput(
                f"an SID has {self._level_count} tokens, but only {max(generated_count, 0)} follow the prompt; {reason}"
            )
        item_ids = self._resolve_codes(self._trie.filtered(1), codes)
        if search is None:
            return item_ids
        search.next_depth = None
        if not search.failure_reason and self._exclude is None and self._within is None and self._where is None:
            return item_ids
        searched_ids = self._resolve_codes(search.trie, codes)
        request_results = batched(searched_ids, len(codes) // len(search.trie.counts), strict=True)
        for request_ids, item_count in zip(request_results, search.trie.counts, strict=True):
            if search.failure_reason and None in request_ids and len(set(request_ids) - {None}) < item_count:
                raise InvalidInput(f"some sequences match no item, because {search.failure_reason}")
        return [
            item_id if item_id == searched_id else None
            for item_id, searched_id in zip(item_ids, searched_ids, strict=True)
        ]

    def get_beams(self, sequences: torch.Tensor, scores: torch.Tensor) -> list[list[tuple[Any, float]]]:
        """Return each prompt's (item id or prefix, score) pairs, which carry the prompt's filters to the ranker.

        Args:
            sequences: The `sequences` that `generate` returned, [prompts * returned sequences, tokens].
            scores: Its `sequences_scores`, [prompts * returned sequences].

        Raises:
            InvalidInput: if the processor has no `num_beams`, or has not been used in a search.
        """
        if self._search is None or self._num_beams is None:
            raise InvalidInput("get_beams needs a processor that was made with num_beams and passed to `generate`")
        trie = self._search.trie
        beams: list[list[tuple[Any, float]]] = [[] for _ in trie.counts]
        requests = _map_rows_to_requests(trie, len(sequences)).tolist()
        for request, item_id, score in zip(requests, self.items(sequences), scores.tolist(), strict=True):
            if item_id is not None and score > _MIN_VALID_SCORE:
                beams[request].append((item_id, score))
        return [trie.get_filter(request).attach_to(pairs) for request, pairs in enumerate(beams)]

    def _start_search(self, input_ids: torch.Tensor, scores: torch.Tensor) -> _SearchState:
        check_vocabulary_size(max(self._max_token_id, self._eos_token_id or 0), scores.shape[1])
        if not len(self._trie):
            raise InvalidInput("the trie has no items to generate")
        request_count, remainder = (1, 0) if self._num_beams is None else divmod(len(input_ids), self._num_beams)
        if remainder:
            raise InvalidInput(f"num_beams is {self._num_beams}, but `generate` has {len(input_ids)} rows")
        trie = self._trie.filtered(request_count, exclude=self._exclude, within=self._within, where=self._where)
        self._search = _SearchState(trie, input_ids.clone())
        return self._search

    def _resume_search(self, input_ids: torch.Tensor, depth: int) -> _SearchState:
        """Check that `input_ids` continues the search and is not a longer prompt: `generate` signals no start."""
        search = self._search
        if (
            search is None
            or depth != search.next_depth
            or not torch.equal(input_ids[:, : self._prompt_length], search.prompts)
            or (search.has_diverged and torch.equal(input_ids[0], input_ids[1]))
        ):
            raise InvalidInput(
                f"prompt_length is {self._prompt_length}, but the prompt has {input_ids.shape[1]} tokens; "
                "create a processor for each prompt length"
            )
        return search

    def _resolve_codes(self, trie: FilteredTrie, codes: Ints) -> list[Any]:
        """Return the item id or prefix tuple for each row of `codes` [rows, levels], or None if it has no item."""
        requests = _map_rows_to_requests(trie, len(codes))
        if self._level_count == len(self._trie.codebook_sizes):
            return list(map(trie.item, codes.tolist(), requests.tolist(), strict=True))
        rows = zip(codes.tolist(), trie.allowed(codes[:, :-1], requests), strict=True)
        return [tuple(prefix) if prefix[-1] >= 0 and allowed[prefix[-1]] else None for prefix, allowed in rows]

    def _decode_codes(self, sequences: torch.Tensor) -> Ints:
        tokens = sequences[:, self._prompt_length :][:, : self._level_count].cpu().numpy()
        return self._token_codes[np.arange(tokens.shape[1]), tokens.clip(-1, self._max_token_id + 1)]


def _map_rows_to_requests(trie: FilteredTrie, row_count: int) -> Ints:
    """Return the request index of each row. `generate` keeps the rows of a prompt contiguous."""
    rows_per_request, remainder = divmod(row_count, len(trie.counts))
    if remainder:
        raise InvalidInput(f"{row_count} sequences is not a multiple of {len(trie.counts)} prompts; pass all of them")
    return np.arange(len(trie.counts)).repeat(rows_per_request)


def _diagnose_banned_codes(scores: torch.Tensor, depth: int) -> str:
    """Return why all valid codes of a beam score -inf, or raise InvalidInput if the cause is a forced token."""
    if (token := _find_forced_token(scores)) is None:
        return (
            "another setting bans every code that a beam could take; "
            "check no_repeat_ngram_size, bad_words_ids and suppress_tokens"
        )
    hint = (
        "pass forced_eos_token_id=None, or give the processor eos_token_id and raise max_new_tokens"
        if depth
        else "pass forced_bos_token_id=None, or count that token in prompt_length"
    )
    raise InvalidInput(f"`generate` forces token {token} where code {depth + 1} of the SID belongs; {hint}")


def _find_forced_token(scores: torch.Tensor) -> int | None:
    possible_tokens = (~scores.isneginf()).any(dim=0).nonzero()
    return int(possible_tokens) if len(possible_tokens) == 1 else None
