"""How often a streamed item joins the cluster of its exact nearest earlier item."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.harness import BenchmarkDeployment
from sidstream.core.arrays import Floats, Ints, Matrix, normalize_rows

# The exact search would take minutes for all streamed items.
_SAMPLE_STEP = 8
# Every search was tuned on the first streamed items, so they are not scored.
_TUNING_ROWS = 4000
_CHUNK_ROWS = 4000


class AssignmentAccuracy:
    """Create after the load and before the stream. A loaded item's id is its row; streamed ids start at `new0`."""

    def __init__(self, deployment: BenchmarkDeployment, loaded_vectors: Matrix, streamed_vectors: Floats) -> None:
        self._deployment = deployment
        self._loaded_vectors = loaded_vectors
        self._streamed_vectors = streamed_vectors
        self._clusters = deployment.open_backends().read_index()[0].read_assignments(1).select_current().clusters
        self._events: list[dict[str, Any]] = []

    def record_events(self) -> None:
        """Call after the stream, and before any other change to the index."""
        self._events = self._deployment.read_events("split", "assigned")

    def format_report(self, baselines: Mapping[str, Ints]) -> str:
        """`baselines` has each baseline's nearest neighbor rows for the last streamed items."""
        loaded_count = len(self._loaded_vectors)
        nearest = self._find_exact_nearest()
        hits = Counter[str]()
        cluster_of_row = list(map(tuple, self._clusters.tolist())) + [()] * len(self._streamed_vectors)

        def get_row(item_id: str) -> int:
            return int(item_id) if item_id.isdecimal() else loaded_count + int(item_id.removeprefix("new"))

        for event in self._events:
            if event["type"] == "split":
                for item_id in event["items"]:
                    cluster_of_row[get_row(item_id)] = tuple(event["to"])
                continue
            row = get_row(event["item_id"])
            cluster_of_row[row] = tuple(event["sids"]["1"][:-1])
            if row in nearest:
                expected_clusters = {cluster_of_row[tied] for tied in nearest[row]}
                chosen_rows = {"ours": row} | {
                    name: neighbor_rows[row - len(cluster_of_row)] for name, neighbor_rows in baselines.items()
                }
                hits.update({name: cluster_of_row[other] in expected_clusters for name, other in chosen_rows.items()})
        fractions = ", ".join(f"{name} {count / len(nearest):.1%}" for name, count in hits.items())
        return f"of {len(nearest):,} streamed items, in their exact nearest item's cluster: {fractions}"

    def _find_exact_nearest(self) -> dict[int, list[int]]:
        """Map each sampled streamed row to the earlier rows that tie for nearest."""
        loaded_count = len(self._loaded_vectors)
        sample = np.arange(_TUNING_ROWS, len(self._streamed_vectors), _SAMPLE_STEP)
        queries = self._streamed_vectors[sample]
        best = np.full(len(sample), -2, np.float32)
        candidates: list[list[tuple[int, float]]] = [[] for _ in sample]
        for offset, vectors in ((0, self._loaded_vectors), (loaded_count, self._streamed_vectors)):
            for start in range(0, len(vectors), _CHUNK_ROWS):
                similarity = queries @ normalize_rows(vectors[start : start + _CHUNK_ROWS]).T
                rows = offset + start + np.arange(similarity.shape[1])
                if vectors is self._streamed_vectors:
                    similarity[rows >= loaded_count + sample[:, None]] = -3
                best = np.maximum(best, max_similarity := similarity.max(axis=1))
                for query in np.flatnonzero(max_similarity >= best - 1e-6).tolist():
                    tied = similarity[query] >= best[query] - 1e-6
                    candidates[query] += zip(rows[tied].tolist(), similarity[query, tied].tolist(), strict=True)
        return {
            loaded_count + index: [row for row, value in pairs if value >= max_similarity - 1e-6]
            for index, pairs, max_similarity in zip(sample.tolist(), candidates, best.tolist(), strict=True)
        }
