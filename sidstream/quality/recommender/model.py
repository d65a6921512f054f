"""Train one small generative recommender on a set of SIDs, and score its next-item predictions."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from sidstream.core.arrays import Floats, Ints, Mask
from sidstream.core.collaborative.interactions import Interactions
from sidstream.errors import InvalidInput
from sidstream.extras import require_extra
from sidstream.limits import MAX_CODEBOOK_SIZE
from sidstream.quality.interactions import DataSplit, split_interactions, validate_held_out
from sidstream.quality.recommender.beam_search import PrefixTable, search_beams
from sidstream.quality.recommender.network import Network
from sidstream.quality.recommender.options import RecommenderOptions
from sidstream.quality.recommender.training import Trainer, use_seeded_device

with require_extra("torch"):
    import torch
    from torch.nn.utils import parameters_to_vector, vector_to_parameters

TOP_K = 10
# Sequences are packed into training rows of this many interactions, which avoids padding.
_ROW_LENGTH = 64
# The maximum number of scores in memory during beam search.
_SEARCH_CELLS = {"cuda": 1 << 27, "cpu": 1 << 22}


@dataclass(frozen=True)
class Score:
    """Recall@10 and NDCG@10 over `cases` users."""

    recall: float
    ndcg: float
    cases: int


@dataclass(frozen=True)
class Scores:
    overall: Score
    # With held-out items: the users whose target is one, ranking the whole catalog or the held-out alone.
    cold: Score | None
    among_cold: Score | None


@dataclass(frozen=True)
class TrainingResult:
    validation: Scores
    test: Scores | None
    epochs: int
    # Validation NDCG@10 at each check.
    curve: list[float]


def train_and_score(
    sids: Ints,
    interactions: Interactions,
    held_out: Mask | None = None,
    *,
    test: bool = False,
    seed: int = 0,
    device: str | None = None,
    options: RecommenderOptions | None = None,
) -> TrainingResult:
    """Train on unique `sids`, [items, levels], without the `held_out` items, then score the frozen model.

    The test split is scored only if `test` is set, so that tuning need never see it.
    """
    held_out = validate_held_out(len(sids), held_out)
    _validate_input(sids, interactions)
    splits = split_interactions(interactions, held_out)
    if not len(splits.training.items) or not len(splits.early_stopping.items):
        raise InvalidInput("there is nothing to train on: no user has 4 interactions with known items")
    with use_seeded_device(device, seed) as torch_device:
        model = Recommender(sids, options or RecommenderOptions(), torch_device)
        curve = model.fit(splits, ~held_out)
        return TrainingResult(
            validation=_score_split(model, splits.validation, held_out),
            test=_score_split(model, splits.test, held_out) if test else None,
            epochs=(int(np.argmax(curve)) + 1) * model.options.epochs_per_check,
            curve=curve,
        )


class Recommender:
    """A small transformer that reads a user's history as SIDs, and generates the next item's SID."""

    def __init__(self, sids: Ints, options: RecommenderOptions, device: torch.device) -> None:
        self.options = options
        self._device = device
        # Codes that no item has would only widen the output layer.
        self._vocabulary = [np.unique(column) for column in sids.T]
        # A GPU's matrix units want multiples of 8.
        self._vocabulary_size = -(-max(map(len, self._vocabulary)) // 8) * 8
        self.set_sids(sids)
        network = Network(
            sids.shape[1], self._vocabulary_size, options.width, options.dropout, options.history, options.tied
        )
        self.network = network.to(device).eval()

    def set_sids(self, sids: Ints) -> None:
        """Replace the items' SIDs and keep the weights. A new code takes an unused token."""
        columns = []
        for level, column in enumerate(sids.T):
            codes = np.append(self._vocabulary[level], np.setdiff1d(column, self._vocabulary[level]))
            if len(codes) > self._vocabulary_size:
                raise InvalidInput(
                    f"level {level + 1} needs {len(codes)} tokens, and the model has {self._vocabulary_size}"
                )
            self._vocabulary[level] = codes
            order = np.argsort(codes)
            columns.append(order[np.searchsorted(codes, column, sorter=order)])
        self._sids = np.column_stack(columns)
        self._codes = self._to_tensor(self._sids.T)

    def fit(self, splits: DataSplit, is_known: Mask) -> list[float]:
        """Train until validation NDCG stops rising, and keep the best weights. Return NDCG at each check."""
        trie = self.build_trie(is_known)
        curve: list[float] = []
        for weights in self._iter_checkpoints(splits.training):
            vector_to_parameters(weights, self.network.parameters())
            curve.append(self.score_cases(splits.early_stopping, trie).ndcg)
            checks_since_best = len(curve) - 1 - int(np.argmax(curve))
            if checks_since_best == 0:
                best = weights
            elif checks_since_best >= self.options.patience_checks:
                break
        vector_to_parameters(best, self.network.parameters())
        return curve

    def fit_all_epochs(self, training: Interactions) -> None:
        """Train for all of `max_epochs`, with no validation."""
        *_, weights = self._iter_checkpoints(training)
        vector_to_parameters(weights, self.network.parameters())

    def _iter_checkpoints(self, training: Interactions) -> Iterator[torch.Tensor]:
        """Yield the mean of the weights over each `epochs_per_check` epochs."""
        options = self.options
        learner = copy.deepcopy(self.network).train()
        codes = self._codes[:, self._to_tensor(training.items)]
        users = self._to_tensor(training.users)
        span = torch.arange(_ROW_LENGTH + 1, device=self._device)

        def compute_loss(starts: torch.Tensor) -> torch.Tensor:
            positions = starts[:, None] + span
            wrapped = positions % len(users)
            with self._use_autocast():
                # User ids change at the wraparound, so that the last item does not precede the first.
                return learner.compute_loss(codes[:, wrapped], users[wrapped] + (positions - wrapped))

        trainer = Trainer(learner.parameters(), compute_loss, options.learning_rate, options.weight_decay)
        for _ in range(max(options.max_epochs // options.epochs_per_check, 1)):
            snapshots = []
            for _ in range(options.epochs_per_check):
                for starts in self._sample_row_offsets(len(users)):
                    trainer.run_step(starts)
                snapshots.append(parameters_to_vector(learner.parameters()).detach())
            yield torch.stack(snapshots).mean(0)

    def build_trie(self, items: Mask) -> PrefixTable:
        return PrefixTable(self._sids, np.flatnonzero(items), self._device)

    def score_cases(self, cases: Interactions, trie: PrefixTable) -> Score:
        """Score the prediction of each user's last item from the earlier ones."""
        count = len(cases.lengths)
        if not count:
            return Score(0.0, 0.0, 0)
        ranks = np.nonzero(self.recommend_items(cases.drop_last_items(), trie) == cases.last_items[:, None])[1]
        return Score(len(ranks) / count, float(np.sum(1 / np.log2(ranks + 2))) / count, count)

    def recommend_items(self, histories: Interactions, trie: PrefixTable) -> Ints:
        """Return the best items of `trie` that are not in the user's history: [users, TOP_K], padded with -1."""
        return self.generate_beams(histories, trie, TOP_K)[0]

    @torch.no_grad()
    def generate_beams(
        self, histories: Interactions, trie: PrefixTable, count: int, times: tuple[Ints, Ints] | None = None
    ) -> tuple[Ints, Floats]:
        """Like `recommend`, for `count` items, and with their log-probabilities.

        Args:
            times: the arrival times [items] and request times [users]. An item is excluded until it arrives.
        """
        items = self._to_tensor(histories.items)
        users = self._to_tensor(histories.users)
        ends = histories.ends
        recent = self._to_tensor(ends)[:, None] + torch.arange(-self.options.history, 0, device=self._device)
        scores_per_user = max(
            self.options.beams * max(self._vocabulary_size, 4 * self.options.width), len(self._sids) // 4
        )
        batch_size = max(_SEARCH_CELLS.get(self._device.type, _SEARCH_CELLS["cpu"]) // scores_per_user, 1)
        results = []
        for start in range(0, len(ends), batch_size):
            positions = recent[start : start + batch_size]
            # Positions before a user's first item belong to other users, which the attention mask hides.
            user_ids = users[positions.clamp(min=0)].masked_fill(positions < 0, -1)
            embedded = self.network.embed_codes(self._codes[:, items[positions.clamp(min=0)]]).sum(0)
            batch_range = slice(int(ends[start] - histories.lengths[start]), int(ends[start + len(positions) - 1]))
            is_excluded = torch.zeros((len(positions), len(self._sids)), dtype=torch.bool, device=self._device)
            is_excluded[users[batch_range] - start, items[batch_range]] = True
            if times is not None:
                is_excluded |= (
                    self._to_tensor(times[0]) > self._to_tensor(times[1][start : start + batch_size])[:, None]
                )
            with self._use_autocast():
                states = self.network.encode_history(embedded, user_ids)[:, -1]
                results.append(search_beams(self.network, trie, states, is_excluded, self.options.beams, count))
        best, log_probabilities = (torch.cat(tensors).cpu().numpy() for tensors in zip(*results, strict=True))
        return best, log_probabilities

    def _use_autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self._device.type, torch.bfloat16) if self.options.bfloat16 else nullcontext()

    def _sample_row_offsets(self, interaction_count: int) -> torch.Tensor:
        """Return an epoch's row offsets [steps, rows]. The row boundaries shift from epoch to epoch."""
        row_count = -(-interaction_count // _ROW_LENGTH)
        rows = min(self.options.batch_rows, row_count)
        order = torch.randperm(-(-row_count // rows) * rows, device=self._device)
        return (order * _ROW_LENGTH + torch.randint(interaction_count, (), device=self._device)).view(-1, rows)

    def _to_tensor(self, values: Ints) -> torch.Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), dtype=torch.int64, device=self._device)


def _score_split(model: Recommender, cases: Interactions, held_out: Mask) -> Scores:
    full_trie = model.build_trie(np.ones_like(held_out))
    overall = model.score_cases(cases, full_trie)
    if not held_out.any():
        return Scores(overall, None, None)
    cold = cases.select_by_last_item(held_out)
    return Scores(overall, model.score_cases(cold, full_trie), model.score_cases(cold, model.build_trie(held_out)))


def _validate_input(sids: Ints, interactions: Interactions) -> None:
    if sids.ndim != 2 or not sids.size:
        raise InvalidInput(f"SIDs must be [items, levels], not of shape {sids.shape}")
    if sids.min() < 0 or sids.max() >= MAX_CODEBOOK_SIZE:
        raise InvalidInput(f"codes must be from 0 to {MAX_CODEBOOK_SIZE - 1}, not {sids.min()} to {sids.max()}")
    distinct_count = len(np.unique(sids, axis=0))
    if distinct_count != len(sids):
        raise InvalidInput(f"{len(sids)} items share {distinct_count} SIDs: add a code with `append_unique_code`")
    if len(interactions.items) and interactions.items.max() >= len(sids):
        raise InvalidInput(f"item {interactions.items.max()} has no SID: there are {len(sids)}")
