"""A catalog driven by events, checked against a model in plain dicts that is updated only from its batch results."""

from collections import Counter

import numpy as np

from sidstream.core.arrays import normalize_rows
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.catalog import Catalog, StoredVersion
from sidstream.core.index.catch_up import VersionCatchUp
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.knn_edges import KnnEdges, KnnGraph
from sidstream.core.index.sid_assigner import SidAssigner, SplitPolicy
from sidstream.core.index.sid_tree import create_random_codebooks


def to_unit_float16(vectors):
    return normalize_rows(vectors).astype(np.float16)


def to_tuples(codes):
    return list(map(tuple, codes.tolist()))


class VersionModel:
    """The expected state of one version."""

    def __init__(self, codebooks, reissue):
        self.codebooks = codebooks
        self.reissue = reissue
        self.sid_of_item = {}
        self.item_of_sid = {}
        self.cluster_of_item = {}
        self.cluster_sizes = {}
        self.split_count = 0
        self.reissue_count = 0
        # Each item's cluster, as a subscriber derives it from the events alone.
        self.published_clusters = {}
        # The assignments that storage would hold.
        self.segments = [Assignments.from_sids(np.zeros(0, np.int64), np.zeros((0, len(codebooks)), np.int32))]

    def issue_sid(self, item_id, sid):
        assert all(0 <= code < len(codebook) for code, codebook in zip(sid, self.codebooks, strict=True))
        assert self.item_of_sid.setdefault(sid, item_id) == item_id, f"{sid} was issued twice"
        assert self.sid_of_item.setdefault(item_id, sid) == sid, f"the SID of {item_id} changed"

    def apply_split(self, split, item_ids):
        self.split_count += split.target_is_new
        assert {self.published_clusters[item_id] for item_id in item_ids} == {tuple(split.source)}
        self.published_clusters |= dict.fromkeys(item_ids, tuple(split.target))
        if split.reissued_sids is not None:
            assert self.reissue
            for item_id, old_sid, new_sid in zip(item_ids, *map(to_tuples, split.reissued_sids), strict=True):
                assert self.sid_of_item.pop(item_id) == old_sid
                assert list(new_sid[:-1]) == split.target
                self.issue_sid(item_id, new_sid)
                self.reissue_count += 1

    def store_assignments(self, assignments, items):
        self.segments.append(assignments)
        item_ids = items.get_item_ids(assignments.rows)
        self.cluster_of_item.update(zip(item_ids, to_tuples(assignments.clusters), strict=True))

    def read_assignments(self):
        columns = zip(*((segment.rows, segment.sids, segment.clusters) for segment in self.segments), strict=True)
        assignments = Assignments(*map(np.concatenate, columns))
        return assignments[assignments.find_retained_indices()]


class CheckedCatalog:
    """Starts empty, and checks promises 1 to 4 after every operation."""

    def __init__(self, sizes=(256,) * 4, threshold=32, neighbor_count=1, reissue=False, dimension=32, spread=False):
        self.sizes = sizes
        self.threshold = threshold
        self.neighbor_count = neighbor_count
        self.dimension = dimension
        self.spread = spread
        self.live_ids = set()
        self.vectors = {}
        self.models = {1: VersionModel(create_random_codebooks(sizes, dimension, 0), reissue)}
        self.knn_graph = KnnGraph(KnnEdges.create_empty(np.arange(0)))
        self.change_count = 0
        self.reload_catalog(ItemTable.from_ids([]))

    def reload_catalog(self, items=None):
        """Simulate a restart: load a new catalog from the stored assignments."""
        items = self.catalog.items if items is None else items
        item_ids = sorted(self.live_ids)
        vectors = np.array([self.vectors[item_id] for item_id in item_ids])
        chunks = [(items.find_rows(item_ids), to_unit_float16(vectors))] if item_ids else []
        versions = {
            version_id: StoredVersion(
                model.codebooks, model.read_assignments(), SplitPolicy(self.threshold, model.reissue, self.spread)
            )
            for version_id, model in self.models.items()
        }
        self.catalog = Catalog(items, chunks, versions, self.neighbor_count)
        self.check_invariants()

    def upsert_items(self, item_ids, vectors):
        return self.apply_events(list(zip(item_ids, vectors, strict=True)))

    def delete_items(self, item_ids):
        return self.apply_events([(item_id, None) for item_id in item_ids])

    def apply_events(self, events):
        """Apply one batch of (item id, vector), where a vector of None is a delete."""
        item_ids = [item_id for item_id, _ in events]
        zeros = np.zeros(len(events), np.int64)
        vectors = np.array([np.zeros(self.dimension) if vector is None else vector for _, vector in events])
        is_delete = np.array([vector is None for _, vector in events])
        batch = EventBatch(item_ids, to_unit_float16(vectors), is_delete, zeros, zeros, zeros)
        result = self.catalog.apply_batch(batch, self.change_count)
        self.change_count += result.change_count
        self.knn_graph.remove(result.rows[result.deleted_indices])
        rows = result.rows[result.assigned_indices]
        self.knn_graph.add(KnnEdges.from_neighbors(rows, result.neighbor_rows, result.similarities, self.change_count))

        upserts = {item_id: vector for item_id, vector in dict(events).items() if vector is not None}
        deleted_ids = result.batch[result.deleted_indices].item_ids
        assigned_ids = result.batch[result.assigned_indices].item_ids
        assert sorted(deleted_ids) == sorted(self.live_ids & set(item_ids) - upserts.keys())
        assert sorted(assigned_ids) == sorted(upserts.keys() - self.live_ids)
        self.live_ids = self.live_ids - set(deleted_ids) | set(assigned_ids)
        self.vectors |= upserts
        assert result.versions.keys() == self.models.keys()
        for version_id, model in self.models.items():
            changes = result.versions[version_id]
            assert to_tuples(result.deleted_sids[version_id]) == [model.sid_of_item[item_id] for item_id in deleted_ids]
            inserts = list(zip(assigned_ids, to_tuples(result.assigned_sids[version_id]), strict=True))
            start = 0
            for split in [*changes.splits, None]:
                stop = len(inserts) if split is None else split.insert_count
                for item_id, sid in inserts[start:stop]:
                    model.issue_sid(item_id, sid)
                    model.published_clusters[item_id] = sid[:-1]
                start = stop
                if split is not None:
                    model.apply_split(split, self.catalog.items.get_item_ids(split.rows))
            model.store_assignments(changes.assignments, self.catalog.items)
            model.cluster_sizes.update(zip(to_tuples(changes.prefixes), changes.cluster_sizes.tolist(), strict=True))
        self.check_invariants()
        return result

    def stage_version(self, item_ids, layout):
        """Return a version built from `item_ids`, which `adopt_version` may make live some batches later."""
        return layout.codebooks, Assignments.from_sids(self.catalog.items.find_rows(item_ids), layout.sids)

    def adopt_version(self, staged_version, max_items):
        codebooks, built = staged_version
        items = self.catalog.items
        version = SidAssigner(codebooks, built, items.is_live, self.catalog.vectors, SplitPolicy(self.threshold))
        model = VersionModel(codebooks, reissue=False)
        catch_up = VersionCatchUp(self.catalog, version, self.change_count, self.knn_graph.get_edges)
        while not catch_up.apply_changes(max_items):
            pass
        version.take_changes()
        current = version.get_assignments(np.union1d(built.rows, items.get_live_rows()))
        for assignments in (built, current):
            for item_id, sid in zip(items.get_item_ids(assignments.rows), to_tuples(assignments.sids), strict=True):
                model.issue_sid(item_id, sid)
        model.store_assignments(current, items)
        model.published_clusters = dict(model.cluster_of_item)
        model.cluster_sizes = dict(Counter(model.cluster_of_item[item_id] for item_id in self.live_ids))
        version_id = max(self.models) + 1
        self.catalog.versions[version_id] = version
        self.models[version_id] = model
        self.check_invariants()

    def retire_version(self, version_id):
        del self.catalog.versions[version_id], self.models[version_id]

    def check_invariants(self):
        rows = self.catalog.items.get_live_rows()
        item_ids = self.catalog.items.get_item_ids(rows)
        assert set(item_ids) == self.live_ids
        for version_id, model in self.models.items():
            version = self.catalog.versions[version_id]
            actual = version.get_assignments(rows).select_current()
            assert to_tuples(actual.sids) == self.get_sids(item_ids, version_id)
            assert to_tuples(actual.clusters) == self.get_clusters(item_ids, version_id)
            assert to_tuples(actual.clusters) == [model.published_clusters[item_id] for item_id in item_ids]
            sizes = Counter(self.get_clusters(item_ids, version_id))
            assert {prefix: size for prefix, size in model.cluster_sizes.items() if size} == sizes
            assert version.free_sid_count == np.prod(self.sizes) - len(model.item_of_sid)
            # A cluster may exceed the threshold only once every prefix has been used.
            if max(sizes.values(), default=0) > self.threshold:
                used_prefixes = model.cluster_sizes.keys() | {sid[:-1] for sid in model.item_of_sid}
                assert len(used_prefixes) == np.prod(self.sizes[:-1])

    def get_sids(self, item_ids, version_id=1):
        return [self.models[version_id].sid_of_item[item_id] for item_id in item_ids]

    def get_clusters(self, item_ids, version_id=1):
        return [self.models[version_id].cluster_of_item[item_id] for item_id in item_ids]
