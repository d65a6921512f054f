"""Batched beam search, constrained to the paths of a trie of SIDs."""

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.cluster.labels import encode_labels
from sidstream.extras import require_extra
from sidstream.quality.recommender.network import Network

with require_extra("torch"):
    import torch
    from torch import Tensor
    from torch.nn import functional

PADDING = -1


class PrefixTable:
    """The SIDs of `items`, as two tables a level, both [nodes, maximum fan-out].

    `children` holds nodes of the next level, or items at the last, and `codes` the code that leads to each.
    """

    def __init__(self, sids: Ints, items: Ints, device: torch.device) -> None:
        self.children: list[Tensor] = []
        self.codes: list[Tensor] = []
        sids = sids[items]
        parents: Ints = np.zeros(len(items), dtype=np.int64)
        for level in range(sids.shape[1]):
            labels = encode_labels(sids[:, : level + 1])
            nodes, first_rows = np.unique(labels, return_index=True)
            # Labels are in sorted order, so siblings are adjacent.
            rows = parents[first_rows]
            columns = nodes - np.searchsorted(rows, rows)
            children = np.full((rows[-1] + 1, columns.max() + 1), PADDING)
            codes = np.zeros_like(children)
            children[rows, columns] = items[first_rows] if level == sids.shape[1] - 1 else nodes
            codes[rows, columns] = sids[first_rows, level]
            self.children.append(torch.as_tensor(children, device=device))
            self.codes.append(torch.as_tensor(codes, device=device))
            parents = labels


def search_beams(
    network: Network, trie: PrefixTable, states: Tensor, is_excluded: Tensor, beam_width: int, count: int
) -> tuple[Tensor, Tensor]:
    """Return the `count` most likely items, best first, and their log-probabilities.

    The softmax is over the whole codebook: the trie only masks paths, without renormalizing.

    Args:
        states: [users, width], the encoded histories.
        is_excluded: [users, items].

    Returns:
        Two arrays [users, count], padded with PADDING and -inf.
    """
    contexts = states[:, None]
    nodes = torch.zeros((len(states), 1), dtype=torch.int64, device=states.device)
    scores = torch.zeros(nodes.shape, device=states.device)
    for level, (child_table, code_table) in enumerate(zip(trie.children, trie.codes, strict=True)):
        is_last = level == len(trie.children) - 1
        logits = network.compute_logits(contexts.flatten(0, 1)[None], slice(level, level + 1))
        # A dead beam's node is PADDING, which reads the last row; its score stays -inf.
        children = child_table[nodes].flatten(1)
        codes = code_table[nodes]
        log_probabilities = logits.float().log_softmax(-1).view(*nodes.shape, -1).gather(2, codes)
        is_masked = children == PADDING
        if is_last:
            is_masked |= is_excluded.gather(1, children.clamp(min=0))
        scores = (scores[:, :, None] + log_probabilities).flatten(1).masked_fill(is_masked, -torch.inf)
        scores, top_indices = scores.topk(min(count if is_last else beam_width, scores.shape[1]), sorted=is_last)
        nodes = children.gather(1, top_indices)
        if not is_last:
            contexts = contexts.take_along_dim((top_indices // codes.shape[2])[:, :, None], dim=1)
            contexts = contexts + network.embed_level(level, codes.flatten(1).gather(1, top_indices))
    items = nodes.masked_fill(scores == -torch.inf, PADDING)
    pad_widths = (0, count - items.shape[1])
    return functional.pad(items, pad_widths, value=PADDING), functional.pad(scores, pad_widths, value=-torch.inf)
