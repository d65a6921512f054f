"""The prefix tree of the SIDs that one version has issued. Nodes are never removed, which keeps SIDs unique."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints, ensure_capacity
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.groups import NONE, Groups
from sidstream.core.kernels.quantization import quantize_vectors
from sidstream.core.kernels.tile_distances import TiledVectors

ROOT = 0


def create_random_codebooks(sizes: Sequence[int], dimension: int, seed: int) -> list[Floats]:
    """Return codebooks for a version that starts empty. Random directions still give similar items similar codes."""
    rng = np.random.default_rng(seed)
    scale = np.float32(0.1 / math.sqrt(dimension))
    return [rng.standard_normal((size, dimension), np.float32) * scale for size in sizes]


class PackedCodebooks(NamedTuple):
    """A version's codebooks, in a form that compiled code accepts."""

    # [codes of all levels, dimension]. A level's codes start at `level_offsets[level]`.
    vectors: Floats
    half_squared_norms: Floats
    level_offsets: Ints
    # An int8 copy of the last codebook, because every inserted item is compared with all of it.
    last_level: TiledVectors
    # If true, all last codes are equidistant, and the lowest free one is chosen.
    is_last_level_zero: bool

    @classmethod
    def from_codebooks(cls, codebooks: Sequence[Floats]) -> Self:
        vectors = np.concatenate(codebooks).astype(np.float32)
        offsets = np.cumsum([0, *map(len, codebooks)])
        last = vectors[offsets[-2] :]
        half_squared_norms = (vectors**2).sum(axis=1) / np.float32(2)
        return cls(vectors, half_squared_norms, offsets, TiledVectors.pack(quantize_vectors(last)), not last.any())


class SidTree:
    """A leaf, at depth `level_count`, is an SID, and its parent is a prefix. `children.group` holds the parents."""

    def __init__(self, codebooks: Sequence[Floats]) -> None:
        self.codebook_sizes = [len(codebook) for codebook in codebooks]
        self.level_count = len(self.codebook_sizes)
        self.codebooks = PackedCodebooks.from_codebooks(codebooks)
        self.children = Groups.create_empty()
        self.code_of_node = np.zeros(0, np.int32)
        self.node_count = 1
        self.reserve_nodes(0)
        # By the `unused` argument of `find_prefix`: the subtrees in which a search has failed, and always will.
        self._exhausted: dict[bool, set[int]] = {True: set(), False: set()}

    def reserve_nodes(self, extra_count: int) -> None:
        capacity = self.node_count + extra_count
        self.children = self.children.with_capacity(capacity, capacity)
        self.code_of_node = ensure_capacity(self.code_of_node, capacity)

    def bulk_load(self, sids: Codes, prefixes: Codes) -> tuple[Ints, Ints]:
        """Fill an empty tree with distinct `sids` and any `prefixes`. Return the node of each SID and each prefix."""
        nodes: Ints = np.full(len(sids) + len(prefixes), ROOT, np.int32)
        for level in range(self.level_count - 1):
            nodes = self._add_distinct_nodes(nodes, np.concatenate([sids[:, level], prefixes[:, level]]))
        return self.add_nodes(nodes[: len(sids)], sids[:, -1]), nodes[len(sids) :]

    def add_nodes(self, parents: Ints, codes: Ints) -> Ints:
        """Add and return one node per pair of parent and code. No pair may exist yet."""
        self.reserve_nodes(len(parents))
        nodes = np.arange(self.node_count, self.node_count + len(parents), dtype=np.int32)
        self.children.move_members(nodes, parents)
        self.code_of_node[nodes] = codes
        self.node_count += len(parents)
        return nodes

    def get_codes(self, nodes: Ints, depth: int) -> Codes:
        """Return the paths [nodes, depth] from the root to `nodes`, which must all be at `depth`."""
        codes = np.empty((len(nodes), depth), np.int32)
        for level in reversed(range(depth)):
            codes[:, level] = self.code_of_node[nodes]
            nodes = self.children.group[nodes]
        return codes

    def get_parent(self, node: int) -> int:
        return int(self.children.group[node])

    @property
    def has_unused_prefix(self) -> bool:
        """False once a search for an unused prefix has failed."""
        return ROOT not in self._exhausted[True]

    def find_prefix(self, origin: int, vector: Floats, *, unused: bool, spread: bool = False) -> int:
        """Return the prefix with a free last code that is closest in the tree to `origin`, or NONE. Adds its nodes.

        Args:
            origin: a prefix, or NONE to search from the root.
            vector: [dimension]. Its residual ranks the codes at each level.
            unused: accept only a prefix that no cluster has had.
            spread: start a new branch at the highest ancestor of `origin` that has spare codes.
        """
        path = [ROOT]
        if origin != NONE:
            path = [self.get_parent(origin)]
            while path[0] != ROOT:
                path.insert(0, self.get_parent(path[0]))
        codebooks = self.codebooks
        residuals = [vector]
        for level, node in enumerate(path[1:]):
            code_vector = codebooks.vectors[codebooks.level_offsets[level] + self.code_of_node[node]]
            residuals.append(residuals[-1] - code_vector)
        for depth in range(len(path) - 1 if spread else 0):
            # As in a build, an eighth of the codes stays free.
            if self.children.size[path[depth]] < self.codebook_sizes[depth] * 7 / 8:
                return self._search_subtree(path[depth], depth, residuals[depth], unused, new_branch=True)
        for depth in reversed(range(len(path))):
            if (prefix := self._search_subtree(path[depth], depth, residuals[depth], unused)) != NONE:
                return prefix
        return NONE

    def _search_subtree(self, node: int, depth: int, residual: Floats, unused: bool, new_branch: bool = False) -> int:
        """Search depth first for a usable prefix below `node`, trying the codes nearest to `residual` first."""
        if node in self._exhausted[unused]:
            return NONE
        level = slice(*self.codebooks.level_offsets[depth : depth + 2])
        codebook = self.codebooks.vectors[level]
        child_of_code = np.full(len(codebook), NONE)
        children = self.children.get_members(node)
        child_of_code[self.code_of_node[children]] = children
        codes = np.argsort(self.codebooks.half_squared_norms[level] - codebook @ residual)
        if new_branch:
            codes = codes[child_of_code[codes] == NONE]
        if depth == self.level_count - 2:
            prefixes = child_of_code[codes]
            is_usable = (prefixes == NONE) | (not unused and self.children.size[prefixes] < self.codebook_sizes[-1])
            codes = codes[is_usable][:1]
        for code in codes:
            child = int(child_of_code[code])
            if child == NONE:
                child = int(self.add_nodes(np.array([node]), np.array([code]))[0])
            if depth < self.level_count - 2:
                child = self._search_subtree(child, depth + 1, residual - codebook[code], unused)
            if child != NONE:
                return child
        self._exhausted[unused].add(node)
        return NONE

    def _add_distinct_nodes(self, parents: Ints, codes: Ints) -> Ints:
        """Like `add_nodes`, but equal pairs of parent and code share one node."""
        labels = encode_labels(parents * np.int64(codes.max(initial=0) + 1) + codes)
        index_of_label = np.empty(int(labels.max(initial=-1)) + 1, np.int64)
        index_of_label[labels] = np.arange(len(labels))
        return self.add_nodes(parents[index_of_label], codes[index_of_label])[labels]
