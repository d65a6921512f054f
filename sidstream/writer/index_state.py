"""The leader's in-memory copy of an index."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple

from sidstream.core.index.catalog import Catalog, StoredVersion
from sidstream.core.index.coarse_quantizer import HnswOptions
from sidstream.core.index.sid_assigner import SplitPolicy
from sidstream.files.read_ahead import ReadAhead
from sidstream.runtime.memory import allow_read_ahead, ensure_mapped_capacity
from sidstream.settings import Settings
from sidstream.storage.model import BuildInfo, IndexSpec
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.attributes import AttributeTable
from sidstream.writer.stream.edges import PublishedEdges


class _Contents(NamedTuple):
    catalog: Catalog
    edges: PublishedEdges
    attributes: AttributeTable


class IndexState:
    """The catalog, its published k-NN edges and its attributes, loaded on first use, which most requests avoid.

    Only the main thread uses this object. Other threads get snapshots.

    Args:
        read_snapshot: Returns the index as of the last submitted transaction.
        executor: Reads vector files ahead during a load.
    """

    def __init__(
        self,
        spec: IndexSpec,
        settings: Settings,
        split_threshold: int,
        read_snapshot: Callable[[], Snapshot],
        executor: Executor,
    ) -> None:
        self.spec = spec
        self.split_threshold = split_threshold
        self._settings = settings
        self._read_snapshot = read_snapshot
        self._executor = executor
        self._contents: _Contents | None = None
        self.load_count = 0

    @property
    def catalog(self) -> Catalog:
        return self.load().catalog

    @property
    def edges(self) -> PublishedEdges:
        return self.load().edges

    @property
    def attributes(self) -> AttributeTable:
        return self.load().attributes

    def load(self) -> _Contents:
        """Read the index from storage and the log, unless it is in memory."""
        if self._contents is None:
            self._contents = self._read_contents(self._read_snapshot())
            self.load_count += 1
        return self._contents

    def invalidate_cache(self) -> None:
        """Drop what is in memory, because it no longer matches the submitted transactions."""
        self._contents = None

    def remove_version(self, version_id: int) -> None:
        if self._contents is not None:
            self._contents.catalog.versions.pop(version_id, None)

    def get_split_policy(self, build: BuildInfo) -> SplitPolicy:
        return SplitPolicy.for_build(self.split_threshold, build.items, self.spec.reissue_on_split)

    def _read_contents(self, snapshot: Snapshot) -> _Contents:
        items = snapshot.items
        lifecycle = snapshot.lifecycle
        items.tombstones = snapshot.read_tombstones(snapshot.commit_state.tombstones_since)
        edges = PublishedEdges(snapshot.read_knn_edges(), items.is_live, self._settings.writer.publish_neighbours)
        writer = self._settings.writer
        catalog = Catalog(
            items,
            ReadAhead(snapshot.iter_vector_chunks(), 1, self._executor),
            {
                version_id: StoredVersion(
                    snapshot.read_codebooks(version_id),
                    snapshot.read_assignments(version_id),
                    self.get_split_policy(lifecycle.versions[version_id].build),
                )
                for version_id in lifecycle.live
            },
            neighbor_count=self._settings.index.neighbours,
            uses_interactions=lifecycle.versions[lifecycle.live[-1]].build.behavioural,
            grow_storage=ensure_mapped_capacity,
            hnsw_options=HnswOptions(writer.hnsw_m, writer.hnsw_ef_construction, writer.hnsw_ef),
        )
        allow_read_ahead(catalog.vectors.values)
        allow_read_ahead(catalog.vectors.sketches.values)
        return _Contents(catalog, edges, AttributeTable(snapshot))
