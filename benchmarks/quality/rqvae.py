"""The RQ-VAE baseline: an autoencoder whose latent vector is quantized level by level."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from sklearn.cluster import KMeans

from benchmarks.quality.baselines import CODEBOOK_SIZE, LEVELS, get_training_rows
from sidstream.core.arrays import Codes, Ints, Mask, Matrix, normalize_rows
from sidstream.errors import SidstreamError
from sidstream.extras import require_extra
from sidstream.quality.metrics import append_unique_code
from sidstream.quality.recommender.training import Trainer, use_seeded_device

with require_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn.functional import embedding, mse_loss

# A level has collapsed if its codes carry less information than even use of this fraction of its codebook.
MIN_EFFECTIVE_FRACTION = 0.25
_STEPS_PER_REVIVAL = 200


class CodebookCollapse(SidstreamError):
    """Training assigned nearly all items to a few codes, so the result would be no fair baseline."""


@dataclass(frozen=True)
class RqVaeOptions:
    levels: int = LEVELS
    size: int = CODEBOOK_SIZE
    hidden: tuple[int, ...] = (512, 256, 128)
    latent: int = 32
    commitment: float = 0.25
    batch: int = 1024
    learning_rate: float = 0.001
    weight_decay: float = 0.01
    # Steps as a plain autoencoder, so that k-means starts the codebooks on latents that mean something.
    warm_up_steps: int = 500
    steps: int = 2000


def fit_rqvae(
    vectors: Matrix,
    held_out: Mask | None = None,
    seed: int = 0,
    device: str | None = None,
    options: RqVaeOptions | None = None,
) -> Codes:
    """Unique SIDs, [items, levels + 1]. `held_out` items are encoded by the frozen model; see `baselines`."""
    options = options or RqVaeOptions()
    training_rows = get_training_rows(len(vectors), held_out, options.size)
    inputs = normalize_rows(vectors)
    inputs -= inputs[training_rows].mean(axis=0)
    inputs /= max(float(inputs[training_rows].std()), 1e-6)
    with use_seeded_device(device, seed) as torch_device:
        model = _Autoencoder(inputs.shape[1], options).to(torch_device)
        _train_model(model, torch.as_tensor(inputs[training_rows], device=torch_device), options, seed)
        codes = model.encode_inputs(torch.as_tensor(inputs, device=torch_device))[0].T.cpu().numpy()
    check_not_collapsed(codes[training_rows], options.size)
    return append_unique_code(codes, held_out)


def check_not_collapsed(codes: Ints, size: int) -> None:
    for level, column in enumerate(codes.T, start=1):
        fractions = np.unique(column, return_counts=True)[1] / len(column)
        effective = float(np.exp(-fractions @ np.log(fractions)))
        if effective < MIN_EFFECTIVE_FRACTION * size:
            raise CodebookCollapse(
                f"the RQ-VAE collapsed: level {level} uses in effect {effective:.0f} of {size} codes"
            )


class _Autoencoder(nn.Module):  # type: ignore[misc]
    def __init__(self, dimension: int, options: RqVaeOptions) -> None:
        super().__init__()
        widths = [dimension, *options.hidden, options.latent]
        self.encoder = _make_mlp(widths)
        self.decoder = _make_mlp(widths[::-1])
        self.codebooks = nn.Parameter(torch.zeros(options.levels, options.size, options.latent))
        self.commitment = options.commitment

    def compute_plain_loss(self, inputs: Tensor) -> Tensor:
        return mse_loss(self.decoder(self.encoder(inputs)), inputs)

    def compute_quantized_loss(self, inputs: Tensor) -> Tensor:
        latents = self.encoder(inputs)
        codes, residuals = self._quantize_latents(latents)
        code_vectors = torch.stack([embedding(*pair) for pair in zip(codes, self.codebooks, strict=True)])
        sums = code_vectors.detach().cumsum(0)
        # The decoder sees the quantized vector, and its gradient passes straight through to the encoder.
        reconstructed = self.decoder(latents + (sums[-1] - latents).detach())
        commitment = mse_loss(latents.expand_as(sums), sums)
        return mse_loss(reconstructed, inputs) + mse_loss(code_vectors, residuals) + self.commitment * commitment

    @torch.no_grad()
    def encode_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self._quantize_latents(self.encoder(inputs))

    @torch.no_grad()
    def _quantize_latents(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, [levels, items], and each level's input residual, [levels, items, latent]."""
        codes, residuals = [], []
        for codebook in self.codebooks:
            residuals.append(residual)
            codes.append((codebook.square().sum(1) - 2 * residual @ codebook.T).argmin(1))
            residual = residual - codebook[codes[-1]]
        return torch.stack(codes), torch.stack(residuals)


def _train_model(model: _Autoencoder, inputs: Tensor, options: RqVaeOptions, seed: int) -> None:
    def sample_batches(steps: int) -> Tensor:
        return torch.randint(len(inputs), (steps, min(options.batch, len(inputs))), device=inputs.device)

    rates = options.learning_rate, options.weight_decay
    trainer = Trainer(model.parameters(), lambda rows: model.compute_plain_loss(inputs[rows]), *rates)
    for rows in sample_batches(options.warm_up_steps):
        trainer.run_step(rows)
    for level in range(options.levels):
        residuals = model.encode_inputs(inputs)[1][level].cpu().numpy()
        centroids = KMeans(options.size, n_init=1, max_iter=25, random_state=seed).fit(residuals).cluster_centers_
        model.codebooks.data[level] = torch.as_tensor(centroids, device=inputs.device)
    trainer = Trainer(model.parameters(), lambda rows: model.compute_quantized_loss(inputs[rows]), *rates)
    for step, rows in enumerate(sample_batches(options.steps)):
        if step % _STEPS_PER_REVIVAL == 0:
            _revive_unused_codes(model, inputs)
        trainer.run_step(rows)


def _revive_unused_codes(model: _Autoencoder, inputs: Tensor) -> None:
    """An unused code gets no gradient and would stay unused, so move it onto a random item."""
    for codebook, codes, residuals in zip(model.codebooks.data, *model.encode_inputs(inputs), strict=True):
        unused = torch.bincount(codes, minlength=len(codebook)) == 0
        codebook[unused] = residuals[torch.randperm(len(inputs), device=inputs.device)[: int(unused.sum())]]


def _make_mlp(widths: list[int]) -> nn.Module:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
