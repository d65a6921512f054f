"""One version in memory: each item's SID and cluster, and how inserts, deletes and splits change them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints, Mask, ensure_capacity
from sidstream.core.cluster.bisect import bisect_vectors_nonempty
from sidstream.core.groups import NONE, Groups
from sidstream.core.index.assignment_loop import assign_until_blocked, find_nearest_free_code
from sidstream.core.index.assignments import Assignments, find_last_occurrences
from sidstream.core.index.sid_tree import SidTree
from sidstream.core.index.vector_store import VectorStore
from sidstream.errors import VersionFull

# A version built from fewer items than this has too few first codes for the catalog that it may grow into.
_MIN_ITEMS_FOR_UPPER_LEVELS = 256
# A commit lists every member of a split cluster, so `split_oversized` splits at most this many clusters per call.
_MAX_SPLITS_PER_CALL = 20
_EMPTY = np.zeros(0, np.int64)


@dataclass(frozen=True)
class SplitPolicy:
    """When and how one version's clusters split."""

    # A cluster with more members than this is split.
    threshold: int
    # Whether the members that move get new SIDs.
    reissue: bool = False
    # Whether a split also starts a new branch in the upper levels.
    spread: bool = False

    @classmethod
    def for_build(cls, threshold: int, built_item_count: int, reissue: bool = False) -> Self:
        return cls(threshold, reissue, spread=built_item_count < _MIN_ITEMS_FOR_UPPER_LEVELS)


@dataclass(frozen=True)
class ClusterSplit:
    """`rows` moved from the prefix `source` to the prefix `target`, after the batch's first `insert_count` inserts."""

    insert_count: int
    source: list[int]
    target: list[int]
    rows: Ints
    # The old and the new SIDs of `rows`, if they were re-issued.
    reissued_sids: tuple[Codes, Codes] | None
    # False if one item moved to its neighbors' cluster because of a new vector.
    target_is_new: bool = True


@dataclass
class Journal:
    """The rows and prefixes that have changed since the last `take_changes()`."""

    rows: list[Ints] = field(default_factory=list)
    prefixes: list[Ints] = field(default_factory=list)
    splits: list[ClusterSplit] = field(default_factory=list)
    # New clusters that were created under another parent, because their own had no free code.
    displaced_count: int = 0


@dataclass(frozen=True)
class VersionChanges:
    """What one batch changed in one version. `is_live` is aligned with `assignments`."""

    assignments: Assignments
    is_live: Mask
    prefixes: Codes
    cluster_sizes: Ints
    splits: list[ClusterSplit]
    displaced_count: int

    @property
    def new_cluster_count(self) -> int:
        return sum(split.target_is_new for split in self.splits)


class SidAssigner:
    """Issues one version's SIDs and maintains its clusters. A cluster's id is the tree node of its prefix.

    Args:
        assignments: every SID that the version has issued, including those of deleted items.
        is_live: by row. Only live items are members of clusters.
    """

    def __init__(
        self,
        codebooks: Sequence[Floats],
        assignments: Assignments,
        is_live: Mask,
        vectors: VectorStore,
        policy: SplitPolicy,
    ) -> None:
        self.tree = SidTree(codebooks)
        self.policy = policy
        self._vectors = vectors
        self._journal = Journal()
        self.clusters = Groups.create_empty()
        self.leaf_of_row = np.zeros(0, np.int32)

        rows = assignments.rows
        current = find_last_occurrences(rows)
        live = current[is_live[rows[current]]]
        # Most items are in the cluster at their SID's prefix, whose node is loaded with the SID.
        has_moved = (assignments.clusters != assignments.sids[:, :-1]).any(axis=1)[live]
        leaves, moved_prefixes = self.tree.bulk_load(assignments.sids, assignments.clusters[live[has_moved]])
        prefixes = self.tree.children.group[leaves[live]]
        prefixes[has_moved] = moved_prefixes
        self.reserve_rows(len(is_live))
        self.leaf_of_row[rows[current]] = leaves[current]
        self.clusters.move_members(rows[live], prefixes)
        self._superseded_leaves: dict[int, list[int]] = {}
        for index in np.flatnonzero(self.leaf_of_row[rows] != leaves):
            self._superseded_leaves.setdefault(int(rows[index]), []).append(int(leaves[index]))
        self.issued_count = len(current) + sum(map(len, self._superseded_leaves.values()))

    @property
    def free_sid_count(self) -> int:
        return math.prod(self.tree.codebook_sizes) - self.issued_count

    def reserve_rows(self, row_count: int) -> None:
        """Extend the arrays to `row_count` rows, and `clusters` to the tree's node count."""
        self.leaf_of_row = ensure_capacity(self.leaf_of_row, row_count, NONE)
        self.clusters = self.clusters.with_capacity(row_count, self.tree.node_count)

    def get_sids(self, rows: Ints) -> Codes:
        return self.tree.get_codes(self.leaf_of_row[rows], self.tree.level_count)

    def remove(self, rows: Ints) -> None:
        """Remove `rows` from their clusters. They keep their SIDs."""
        self._journal.rows.append(rows)
        self._journal.prefixes.append(self.clusters.group[rows])
        self.clusters.move_members(rows, NONE)

    def assign_rows(
        self, rows: Ints, vectors: Floats, neighbor_rows: Ints, moved_count: int = 0, keep_sids: bool = False
    ) -> Codes:
        """Assign each row, in order, to its neighbors' majority cluster. A row that has had an SID here keeps it.

        Args:
            vectors: [rows, dimension].
            neighbor_rows: [rows, k], nearest first and padded with NONE.
            moved_count: this many leading `rows` are in a cluster already. The others are inserts.
            keep_sids: no split re-issues SIDs, whatever the policy.

        Returns:
            The SIDs [inserts, levels], as issued before any later split.

        Raises:
            VersionFull: if the SIDs run out. Check `free_sid_count` first, because earlier rows stay assigned.
        """
        tree = self.tree
        threshold = self.policy.threshold
        leaves, targets = np.empty((2, len(rows)), np.int64)
        # Subscribers assume that a reinserted item is in the cluster at its SID's prefix.
        sources = np.where(self.leaf_of_row[rows] == NONE, NONE, tree.children.group[self.leaf_of_row[rows]])
        sources[:moved_count] = self.clusters.group[rows[:moved_count]]
        self.clusters.move_members(rows[:moved_count], NONE)
        previous_clusters = sources[sources != NONE]
        start = 0
        prefix = NONE
        while start < len(rows):
            tree.reserve_nodes(len(rows) - start)
            self.reserve_rows(0)
            stop, cluster, node_count = assign_until_blocked(
                tree.children, tree.code_of_node, tree.codebooks, tree.node_count,
                self.clusters, self.leaf_of_row, threshold,
                rows, vectors, neighbor_rows, leaves, targets, start, prefix,
            )  # fmt: skip
            self.issued_count += node_count - tree.node_count
            tree.node_count = node_count
            prefix = NONE
            if len(previous_clusters):
                self._record_moves(rows[start:stop], sources[start:stop], targets[start:stop], start - moved_count)
            insert_count = max(stop - moved_count, 0)
            if stop > start and cluster != NONE and self.clusters.size[cluster] > threshold:
                self._split_cluster(cluster, insert_count, len(rows) - stop, keep_sids)
            elif stop < len(rows):
                prefix = self._allocate_prefix(cluster, vectors[stop], insert_count)
            start = stop
        self._journal.rows.append(rows)
        self._journal.prefixes.append(np.concatenate([targets, previous_clusters]))
        return tree.get_codes(leaves[moved_count:], tree.level_count)

    def split_oversized(self, keep_sids: bool = False) -> bool:
        """Split a bounded number of clusters that are already above the threshold. Return whether there were any.

        They exist after the threshold is lowered, or SIDs are imported.
        """
        if not self.tree.has_unused_prefix:
            return False
        oversized = np.flatnonzero(self.clusters.size > self.policy.threshold)
        for cluster in oversized[:_MAX_SPLITS_PER_CALL].tolist():
            self._split_cluster(cluster, insert_count=0, reserved_sid_count=0, keep_sids=keep_sids)
        return len(oversized) > 0

    def get_assignments(self, rows: Ints) -> Assignments:
        """Return the records of distinct `rows`, which must have SIDs here. Superseded SIDs come first."""
        leaves = self.leaf_of_row[rows]
        if self._superseded_leaves:
            pairs = [(row, leaf) for row in rows.tolist() for leaf in self._superseded_leaves.get(row, ())]
            superseded_rows, superseded_leaves = np.array(pairs, np.int64).reshape(-1, 2).T
            rows = np.concatenate([superseded_rows, rows])
            leaves = np.concatenate([superseded_leaves, leaves])
        clusters = self.clusters.group[rows]
        clusters = np.where(clusters == NONE, self.tree.children.group[leaves], clusters)
        return Assignments(rows, self.tree.get_codes(leaves, self.tree.level_count), self._get_prefix_codes(clusters))

    def take_changes(self) -> VersionChanges:
        """Return the changes since the last call, and clear the journal."""
        journal = self._journal
        self._journal = Journal()
        assignments = self.get_assignments(_merge_unique(journal.rows))
        prefixes = _merge_unique(journal.prefixes)
        return VersionChanges(
            assignments,
            self.clusters.group[assignments.rows] != NONE,
            self._get_prefix_codes(prefixes),
            self.clusters.size[prefixes],
            journal.splits,
            journal.displaced_count,
        )

    def _get_prefix_codes(self, clusters: Ints) -> Codes:
        return self.tree.get_codes(clusters, self.tree.level_count - 1)

    def _record_moves(self, rows: Ints, sources: Ints, targets: Ints, insert_offset: int) -> None:
        """Journal each row that has changed cluster. `insert_offset` is the index of `rows[0]` among the inserts."""
        indices = np.flatnonzero((sources != NONE) & (sources != targets))
        prefixes = (self._get_prefix_codes(nodes[indices]).tolist() for nodes in (sources, targets))
        self._journal.splits += (
            ClusterSplit(max(insert_offset + index + 1, 0), source, target, rows[index : index + 1], None, False)
            for index, source, target in zip(indices.tolist(), *prefixes, strict=True)
        )

    def _allocate_prefix(self, full_cluster: int, vector: Floats, insert_count: int) -> int:
        """Return a prefix with a free code, for an insert whose cluster has none, or is NONE for lack of neighbors."""
        members = _EMPTY if full_cluster == NONE else self.clusters.get_members(full_cluster)
        centroid = self._vectors[members].mean(axis=0) if len(members) else vector
        prefix = self._find_prefix(full_cluster, centroid, unused=True)
        if prefix == NONE:
            prefix = self._find_prefix(full_cluster, vector, unused=False)
        elif len(members):
            self._move_rows(members, full_cluster, prefix, insert_count, reissue=False)
        if prefix == NONE:
            raise VersionFull(f"the version has issued all {self.issued_count:,} of its SIDs")
        return prefix

    def _split_cluster(self, cluster: int, insert_count: int, reserved_sid_count: int, keep_sids: bool) -> None:
        """Bisect `cluster` recursively. Re-issues leave `reserved_sid_count` SIDs free for the rest of the batch."""
        reissue = self.policy.reissue and not keep_sids
        pending = [cluster]
        while pending:
            cluster = pending.pop()
            # Without an unused prefix the cluster has to grow: rejecting items would waste the free SIDs.
            if self.clusters.size[cluster] <= self.policy.threshold or not self.tree.has_unused_prefix:
                continue
            members = self.clusters.get_members(cluster)
            vectors = self._vectors[members]
            is_moved = bisect_vectors_nonempty(vectors)
            target = self._find_prefix(cluster, vectors[is_moved].mean(axis=0), unused=True, spread=self.policy.spread)
            if target != NONE:
                capacity = min(self.tree.codebook_sizes[-1], self.free_sid_count - reserved_sid_count)
                rows = members[is_moved]
                self._move_rows(rows, cluster, target, insert_count, reissue and len(rows) <= capacity)
                pending += [cluster, target]

    def _find_prefix(self, origin: int, vector: Floats, *, unused: bool, spread: bool = False) -> int:
        tree = self.tree
        prefix = tree.find_prefix(origin, vector, unused=unused, spread=spread)
        if NONE not in (origin, prefix) and tree.get_parent(prefix) != (parent := tree.get_parent(origin)):
            self._journal.displaced_count += bool(tree.children.size[parent] == tree.codebook_sizes[-2])
        self.reserve_rows(0)
        return prefix

    def _move_rows(self, rows: Ints, source: int, target: int, insert_count: int, reissue: bool) -> None:
        self.clusters.move_members(rows, target)
        prefixes = np.array([source, target])
        reissued_sids = (self.get_sids(rows), self._reissue_sids(rows, target)) if reissue else None
        source_codes, target_codes = self._get_prefix_codes(prefixes).tolist()
        self._journal.rows.append(rows)
        self._journal.prefixes.append(prefixes)
        self._journal.splits.append(ClusterSplit(insert_count, source_codes, target_codes, rows, reissued_sids))

    def _reissue_sids(self, rows: Ints, prefix: int) -> Codes:
        tree = self.tree
        for row, vector in zip(rows.tolist(), self._vectors[rows], strict=True):
            code = find_nearest_free_code(tree.children, tree.code_of_node, tree.codebooks, prefix, vector)
            self._superseded_leaves.setdefault(row, []).append(int(self.leaf_of_row[row]))
            self.leaf_of_row[row] = tree.add_nodes(np.array([prefix]), np.array([code]))[0]
        self.issued_count += len(rows)
        return self.get_sids(rows)


def _merge_unique(arrays: list[Ints]) -> Ints:
    """Return the sorted distinct values of `arrays`. `np.unique` takes several times as long."""
    values = np.sort(np.concatenate([_EMPTY, *arrays]))
    return values[np.diff(values, prepend=NONE - 1) != 0]
