"""An in-memory SID index with a scikit-learn interface. It needs no servers."""

import json
import secrets
import zipfile
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from sidstream.client.arguments import ItemId, normalize_item_id, normalize_item_ids
from sidstream.client.ranking.knn_edges import KnnEdges
from sidstream.client.ranking.ranker import Ranker
from sidstream.client.ranking.validation import TrainedOn
from sidstream.client.trie.trie import Trie
from sidstream.core.arrays import Codes, Ints, Matrix
from sidstream.core.build import CollaborativeEmbeddings, build
from sidstream.core.groups import NONE
from sidstream.core.in_memory import create_catalog, iter_float16_chunks, iter_upsert_batches, rebuild_catalog
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.catalog import Catalog, StoredVersion
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.sid_assigner import SplitPolicy
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput, VersionFull
from sidstream.files.atomic import check_writable, replace_atomically
from sidstream.files.export.directory import write_export
from sidstream.files.export.formats import DEFAULT_FORMATS
from sidstream.files.read.interactions.in_memory import load_interactions
from sidstream.files.remap import build_remap_table, write_remap
from sidstream.files.sid_table import build_version_table
from sidstream.serde.ids import check_unique_ids
from sidstream.serde.records import check_format
from sidstream.serde.sid import Sid
from sidstream.serde.vectors import check_rows, to_matrix
from sidstream.settings import BuildSettings, IndexSettings

ItemIds = Iterable[ItemId]

# Format 2 added the `streamed` mask, the k-NN edges, and rows without an SID.
_FILE_FORMAT = 2


class SemanticIds(BaseEstimator):  # type: ignore[misc]
    """One version of a catalog, in memory: `fit` builds it, and `add` streams items into it.

    An SID never changes until the next `fit` or `rebuild`. Ids are stored as strings, and default to row indices.

    Attributes:
        ids_: The ids of the live items.
        sids_: Their SIDs, [items, levels].
        interactions_: The counts of interactions that the last `fit` or `rebuild` used and skipped, if it had any.
    """

    interactions_: dict[str, int] | None = None

    def __init__(
        self,
        codebook_sizes: Sequence[int] = (256, 256, 256, 256),
        split_threshold: int = 32,
        neighbours: int = 1,
        random_state: int | None = 0,
    ) -> None:
        self.codebook_sizes = codebook_sizes
        self.split_threshold = split_threshold
        self.neighbours = neighbours
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        ids: ItemIds | None = None,
        interactions: Any = None,
        **read_options: Any,
    ) -> Self:
        """Build SIDs for the embeddings `X` [items, dimension]. `y` is ignored.

        Args:
            interactions: A file or data frame of `user_id`, `item_id` and optionally `timestamp`, or a list of
                item ids for each user, oldest first. Items that co-occur then get similar SIDs.
            read_options: Fields of `InteractionsSettings`, such as `interactions_format` and `user_column`.
        """
        try:
            seed = self._choose_seed()
            index_settings = IndexSettings(
                codebook_sizes=self.codebook_sizes,  # type: ignore[arg-type]
                split_threshold=self.split_threshold,
                neighbours=self.neighbours,
            )
        except ValidationError as error:
            first_error = error.errors()[0]
            name = "random_state" if first_error["loc"][0] == "seed" else str(first_error["loc"][0])
            raise InvalidInput(f"{name}={getattr(self, name)!r}: {first_error['msg']}") from None
        vectors, item_ids = _validate_items(X, ids, first_default_id=0)
        matched_log = load_interactions(interactions, item_ids, **read_options)
        options = BuildOptions(index_settings.codebook_sizes, index_settings.split_threshold, seed)
        collaborative = (
            CollaborativeEmbeddings.from_interactions(vectors, matched_log.interactions) if matched_log else None
        )
        layout = build(vectors, options, collaborative_embeddings=collaborative)
        self.interactions_ = matched_log.get_counts() if matched_log else None
        self.catalog_ = create_catalog(
            layout, item_ids, vectors, index_settings.split_threshold, index_settings.neighbours
        )
        self._knn_edge_chunks = [KnnEdges.create_empty()]
        self._rankers = WeakSet[Ranker]()
        return self

    def fit_transform(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        ids: ItemIds | None = None,
        interactions: Any = None,
        **read_options: Any,
    ) -> Codes:
        return self.fit(X, ids=ids, interactions=interactions, **read_options).sids_

    def add(self, X: ArrayLike, *, ids: ItemIds | None = None) -> Codes:
        """Upsert items and return their SIDs [items, levels]. An existing id keeps its SID and gets the new vector."""
        catalog = self._catalog
        vectors, item_ids = _validate_items(X, ids, first_default_id=len(catalog.items))
        self._check_dimension(vectors)
        is_existing = catalog.items.find_rows(item_ids) >= 0
        if ids is None and is_existing.any():
            raise InvalidInput(f"the default id {item_ids[is_existing.argmax()]} is already in use; pass ids")
        if (~is_existing).sum() > catalog.versions[1].free_sid_count:
            raise VersionFull(f"only {catalog.versions[1].free_sid_count:,} SIDs are left; fit with larger codebooks")
        for batch in iter_upsert_batches(item_ids, vectors):
            self._apply_batch(batch)
        return catalog.versions[1].get_sids(catalog.items.find_rows(item_ids))

    def predict(self, X: ArrayLike) -> Codes:
        """Return the prefix [items, levels - 1] of the cluster that each vector would join, without inserting it."""
        catalog = self._catalog
        vectors, _ = _validate_items(X, None, first_default_id=0)
        self._check_dimension(vectors)
        if not catalog.items.is_live.any():
            raise InvalidInput("the model has no items, so it has no cluster for a vector to join")
        version = catalog.versions[1]
        prefixes = np.empty((len(vectors), version.tree.level_count - 1), np.int32)
        for row_slice, chunk in iter_float16_chunks(vectors):
            prefixes[row_slice] = catalog.predict(chunk, version)
        return prefixes

    def rebuild(
        self, *, fresh: bool = False, remap: Path | str | None = None, interactions: Any = None, **read_options: Any
    ) -> Self:
        """Rebuild with a warm start, as a compaction does: most items keep their SID, and removed items' are freed.

        Args:
            fresh: Ignore the previous SIDs.
            remap: A Parquet file to write, with each item's `old_sid` and `new_sid`.
            interactions, read_options: As in `fit`. Items with more interactions are less likely to change SID.
        """
        old_sids = self.sids_
        if remap is not None:
            check_writable(Path(remap))
        matched_log = load_interactions(interactions, self.ids_, **read_options)
        self.catalog_ = rebuild_catalog(
            self._catalog,
            self._choose_seed(),
            fresh,
            self.neighbours,
            matched_log.interactions if matched_log else None,
        )
        self.interactions_ = matched_log.get_counts() if matched_log else None
        # Existing rankers serve models that were trained on the old SIDs.
        self._rankers.clear()
        if remap is not None:
            write_remap(build_remap_table(self.ids_, np.ones(len(old_sids), bool), old_sids, self.sids_), Path(remap))
        return self

    def remove(self, ids: ItemIds) -> None:
        """Delete items. Their SIDs stay reserved until a rebuild. Unknown ids are ignored."""
        item_ids = normalize_item_ids(ids)
        item_ids = list(compress(item_ids, self._catalog.items.find_rows(item_ids) != NONE))
        zeros = np.zeros(len(item_ids), np.int64)
        vectors = np.zeros((len(item_ids), self.n_features_in_), np.float16)
        self._apply_batch(EventBatch(item_ids, vectors, zeros == 0, zeros, zeros, zeros))

    def get(self, item_id: ItemId) -> Sid | None:
        """Return the item's SID, or None if it is unknown or removed."""
        items = self._catalog.items
        row = items.find_row(normalize_item_id(item_id))
        if row is None or not items.is_live[row]:
            return None
        return tuple(self._catalog.versions[1].get_sids(np.array([row]))[0].tolist())

    @property
    def n_features_in_(self) -> int:
        return self._catalog.vectors.dimension

    @property
    def ids_(self) -> list[str]:
        return self._catalog.items.get_item_ids(self._catalog.items.get_live_rows())

    @property
    def sids_(self) -> Codes:
        return self._catalog.versions[1].get_sids(self._catalog.items.get_live_rows())

    def trie(self) -> Trie:
        """Build a trie of the live items, for constrained decoding and reverse lookups. It is not kept current."""
        return Trie.from_sids(self.ids_, self.sids_, self._catalog.versions[1].tree.codebook_sizes)

    def ranker(self, trained_on: TrainedOn) -> Ranker:
        """Create a ranker that follows `add` and `remove`. `trained_on` is an export directory or item ids."""
        items = self._catalog.items
        rows = self._get_assigned_rows()
        live_sids = self._get_sids_by_id(rows[items.is_live[rows]])
        deleted_owners = {sid: item_id for item_id, sid in self._get_sids_by_id(rows[~items.is_live[rows]]).items()}
        ranker = Ranker(live_sids, trained_on, self._compact_knn_edges().to_neighbor_lists(items), deleted_owners)
        self._rankers.add(ranker)
        return ranker

    def export(self, directory: Path | str, formats: Sequence[str] | str = DEFAULT_FORMATS) -> dict[str, Any]:
        """Write the same files as `sidstream export`, and return the manifest."""
        items = self._catalog.items
        version = self._catalog.versions[1]
        table = build_version_table(
            items,
            version.get_assignments(self._get_assigned_rows()),
            version.tree.codebook_sizes,
            behavioural=self._catalog.uses_interactions,
        )
        return write_export(table, Path(directory), [formats] if isinstance(formats, str) else formats)

    def save(self, path: Path | str) -> None:
        """Write the model as one NumPy archive, without pickles."""
        catalog = self._catalog
        items = catalog.items
        version = catalog.versions[1]
        row_count = len(items)
        assignments = version.get_assignments(self._get_assigned_rows())
        knn_edges = self._compact_knn_edges()
        parameters = self.get_params() | {"codebook_sizes": version.tree.codebook_sizes}
        metadata = json.dumps(
            {
                "format": _FILE_FORMAT,
                "parameters": parameters,
                "ids": list(items.item_ids),
                "spreads": version.policy.spread,
                "behavioural": catalog.uses_interactions,
            },
            default=int,
        )
        with replace_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file,
                facts=np.frombuffer(metadata.encode(), np.uint8),
                alive=items.is_live[:row_count],
                vectors=catalog.vectors.to_matrix(row_count),
                sids=assignments.sids,
                clusters=assignments.clusters,
                codebooks=version.tree.codebooks.vectors,
                arrivals=knn_edges.rows,
                neighbours=knn_edges.neighbor_rows,
                similarities=knn_edges.similarities,
                rows=assignments.rows,
                streamed=items.changed_at[:row_count] > 0,
            )

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
                metadata = json.loads(archive["facts"].tobytes())
                check_format(metadata["format"], str(path), _FILE_FORMAT)
                is_live, vectors, sids, clusters, code_vectors = (
                    archive[name] for name in ("alive", "vectors", "sids", "clusters", "codebooks")
                )
                if metadata["format"] > 1:
                    knn_edges = KnnEdges(archive["arrivals"], archive["neighbours"], archive["similarities"])
                    rows = archive["rows"]
                    is_streamed = archive["streamed"]
                else:
                    knn_edges = KnnEdges.create_empty()
                    rows = np.arange(len(is_live))
                    is_streamed = False
        except ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile:
            raise InvalidInput(f"{path} is not a saved SemanticIds, or is damaged") from None
        model = cls(**metadata["parameters"])
        model.codebook_sizes = tuple(model.codebook_sizes)
        items = ItemTable.from_ids(metadata["ids"])
        items.is_live[:] = is_live
        items.changed_at[:] = is_streamed
        codebooks = np.split(code_vectors, np.cumsum(model.codebook_sizes)[:-1])
        policy = SplitPolicy(model.split_threshold, spread=metadata.get("spreads", False))
        versions = {1: StoredVersion(codebooks, Assignments(rows, sids, clusters), policy)}
        model.catalog_ = Catalog(
            items, iter_float16_chunks(vectors), versions, model.neighbours, metadata.get("behavioural", False)
        )
        model._knn_edge_chunks = [knn_edges]
        model._rankers = WeakSet()
        return model

    def __getstate__(self) -> dict[str, Any]:
        # A ranker follows only the instance that created it, not copies.
        return {name: value for name, value in super().__getstate__().items() if name != "_rankers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_rankers": WeakSet(), **state})

    def _choose_seed(self) -> int:
        return BuildSettings(seed=secrets.randbits(32) if self.random_state is None else self.random_state).seed

    def _check_dimension(self, vectors: Matrix) -> None:
        if vectors.shape[1] != self.n_features_in_:
            raise InvalidInput(f"X has {vectors.shape[1]} columns, but the model was fitted on {self.n_features_in_}")

    def _get_assigned_rows(self) -> Ints:
        """Return the rows that own an SID: all except items that were removed before a rebuild."""
        return np.flatnonzero(self._catalog.versions[1].leaf_of_row != NONE)

    def _apply_batch(self, batch: EventBatch) -> None:
        result = self._catalog.apply_batch(batch)
        items = self._catalog.items
        knn_edges = KnnEdges.from_batch_result(result)
        self._knn_edge_chunks.append(knn_edges)
        for ranker in self._rankers:
            for item_id in items.get_item_ids(result.rows[result.deleted_indices]):
                ranker.remove(item_id)
            neighbor_lists = knn_edges.to_neighbor_lists(items)
            for item_id, sid in self._get_sids_by_id(knn_edges.rows).items():
                ranker.add(item_id, sid, neighbor_lists[item_id])

    def _compact_knn_edges(self) -> KnnEdges:
        self._knn_edge_chunks = [KnnEdges.merge_live(self._knn_edge_chunks, self._catalog.items.is_live)]
        return self._knn_edge_chunks[0]

    def _get_sids_by_id(self, rows: Ints) -> dict[str, Sid]:
        sids = self._catalog.versions[1].get_sids(rows)
        return dict(zip(self._catalog.items.get_item_ids(rows), zip(*sids.T.tolist(), strict=True), strict=True))

    @property
    def _catalog(self) -> Catalog:
        check_is_fitted(self, "catalog_")
        return self.catalog_


def _validate_items(X: ArrayLike, ids: ItemIds | None, first_default_id: int) -> tuple[Matrix, list[str]]:
    vectors = to_matrix(X)
    provided_ids = range(first_default_id, first_default_id + len(vectors)) if ids is None else ids
    # A copy, so that the catalog never modifies the caller's list.
    item_ids = list(normalize_item_ids(provided_ids))
    check_rows(vectors, item_ids)
    check_unique_ids(item_ids)
    return vectors, item_ids
