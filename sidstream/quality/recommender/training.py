"""PyTorch code that the recommender and the benchmarks' RQ-VAE share: the device, seeding and a fast training step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from sidstream.errors import InvalidInput
from sidstream.extras import require_extra

with require_extra("torch"):
    import torch

# Libraries allocate their workspace, and the optimizer its state, on first use. A CUDA graph cannot capture that.
_WARM_UP_STEPS = 3


@contextmanager
def use_seeded_device(name: str | None, seed: int) -> Iterator[torch.device]:
    """Yield the named device, or else the best one. PyTorch's global state is restored afterwards."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InvalidInput(f"PyTorch finds no GPU for the device {name!r}")
    precision = torch.get_float32_matmul_precision()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        torch.set_float32_matmul_precision("high" if device.type == "cuda" else precision)
        try:
            yield device
        finally:
            torch.set_float32_matmul_precision(precision)


class Trainer:
    """AdamW on `compute_loss(batch)`, for batches of one shape.

    These models are so small that launching a GPU's kernels takes far longer than running them. So there the
    step is recorded once as a CUDA graph and replayed, and `compute_loss` must not read values back to the host.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        compute_loss: Callable[[torch.Tensor], torch.Tensor],
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        weights = list(parameters)
        self._is_cuda = weights[0].is_cuda
        self._compute_loss = compute_loss
        self._optimizer = torch.optim.AdamW(
            weights,
            learning_rate,
            (0.9, 0.98),
            weight_decay=weight_decay,
            fused=True,
            capturable=self._is_cuda,
        )
        self._graph: torch.cuda.CUDAGraph | None = None

    def run_step(self, batch: torch.Tensor) -> None:
        if not self._is_cuda:
            self._update_weights(batch)
            return
        if self._graph is None:
            self._batch = batch.clone()
            self._graph = self._capture_graph()
        self._batch.copy_(batch)
        self._graph.replay()

    def _update_weights(self, batch: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        self._compute_loss(batch).backward()
        self._optimizer.step()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                self._update_weights(self._batch)
        torch.cuda.current_stream().wait_stream(stream)
        self._optimizer.zero_grad()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._update_weights(self._batch)
        return graph
