"""The recommender's network: one attention layer over items, and an autoregressive decoder of codes."""

from sidstream.extras import require_extra

with require_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn import functional

_HEAD_COUNT = 4


class Network(nn.Module):  # type: ignore[misc]
    """Represents an item as the sum of its codes' embeddings. Codes are laid out [levels, ...] throughout."""

    def __init__(self, levels: int, size: int, width: int, dropout: float, history: int, tied: bool) -> None:
        super().__init__()
        # The attribute names are the keys of saved weights.
        self.history = history
        self.codes = nn.Parameter(torch.randn(levels, size, width) * 0.25 / width**0.5)
        self.outputs = self.codes if tied else nn.Parameter(torch.randn(levels, size, width) * 0.25 / width**0.5)
        self.output_bias = nn.Parameter(torch.zeros(levels, 1, size))
        self.level_marks = nn.Parameter(torch.zeros(levels, 1, width))
        # Per head, the slope of an attention bias on the log distance. It replaces position embeddings.
        self.fading = nn.Parameter(torch.linspace(0, 1.5, _HEAD_COUNT).view(_HEAD_COUNT, 1, 1))
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.encoder = _make_feed_forward(width)
        self.decoder = _make_feed_forward(width)
        self.dropout = _Dropout(dropout)
        self.register_buffer("offsets", torch.arange(levels) * size)

    def embed_codes(self, codes: Tensor) -> Tensor:
        """Map [levels, rows, positions] to [levels, rows, positions, width]."""
        return functional.embedding(codes + self.offsets.view(-1, 1, 1), self._get_scaled_embeddings().flatten(0, 1))

    def embed_level(self, level: int, codes: Tensor) -> Tensor:
        return functional.embedding(codes, self._get_scaled_embeddings()[level])

    def encode_history(self, items: Tensor, users: Tensor) -> Tensor:
        """Return the state after each of `items` [rows, positions, width]. A row can pack several `users`."""
        positions = torch.arange(items.shape[1], device=items.device)
        distance = positions[:, None] - positions
        is_masked = (users[:, :, None] != users[:, None, :]) | (distance < 0) | (distance >= self.history)
        states = self.dropout(_normalize_states(items))
        query, key, value = self.attend(states).unflatten(-1, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT - self.fading * distance.abs().float().log1p()
        attended = scores.masked_fill(is_masked[:, None], -torch.inf).softmax(-1) @ value
        states = states + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        return _normalize_states(states + self.dropout(self.encoder(_normalize_states(states))))

    def compute_logits(self, contexts: Tensor, levels: slice) -> Tensor:
        """Score the next code. A context, [levels, rows, width], is a state plus the codes emitted so far."""
        contexts = contexts + self.level_marks[levels]
        states = _normalize_states(contexts + self.dropout(self.decoder(contexts)))
        return torch.baddbmm(self.output_bias[levels], states, self.outputs[levels].mT)

    def compute_loss(self, codes: Tensor, users: Tensor) -> Tensor:
        """Cross-entropy of each code of each next item, over its whole codebook, given the codes before."""
        embedded = self.embed_codes(codes)
        prefixes = embedded.cumsum(0)
        states = self.encode_history(prefixes[-1, :, :-1], users[:, :-1])
        contexts = states + (prefixes - embedded)[:, :, 1:]
        logits = self.compute_logits(contexts.flatten(1, 2), slice(None))
        losses = functional.cross_entropy(logits.flatten(0, 1), codes[:, :, 1:].flatten(), reduction="none")
        return (losses.view(len(codes), -1) * (users[:, 1:] == users[:, :-1]).flatten()).mean()

    def _get_scaled_embeddings(self) -> Tensor:
        return self.codes * self.codes.shape[-1] ** 0.5


class _Dropout(nn.Dropout):  # type: ignore[misc]
    """On a CPU, one random number for each value takes a seventh of a step. This uses each for four."""

    def forward(self, states: Tensor) -> Tensor:
        if not self.training or not states.is_cpu:
            return super().forward(states)
        words = torch.empty(states.numel() // 4, dtype=torch.int64).random_(-(2**63), None)
        is_kept = words.view(torch.int16).view(states.shape) >= round(self.p * 2**16) - 2**15
        return states * is_kept.view(torch.uint8).to(states.dtype).mul_(1 / (1 - self.p))


def _make_feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width, bias=False), nn.ReLU(), nn.Linear(4 * width, width, bias=False))


def _normalize_states(states: Tensor) -> Tensor:
    return functional.layer_norm(states, states.shape[-1:])
