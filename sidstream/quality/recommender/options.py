"""The recommender's hyperparameters, in a module that can be imported without PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecommenderOptions:
    width: int = 96
    dropout: float = 0.1
    history: int = 20
    # Whether the input and output embeddings are tied.
    tied: bool = False
    # A row is 64 interactions.
    batch_rows: int = 64
    learning_rate: float = 0.005
    weight_decay: float = 0.1
    max_epochs: int = 50
    # Validation runs on the mean of the weights over this many epochs, which reduces its variance.
    epochs_per_check: int = 10
    patience_checks: int = 2
    beams: int = 30
    # Products in bfloat16: about three times as fast on a CPU that has instructions for it, else slower.
    bfloat16: bool = False
