"""The invariants of a layout, and helpers that measure one."""

import numpy as np

from sidstream.core.arrays import normalize_rows
from sidstream.core.build import PreviousVersion
from sidstream.core.cluster.labels import encode_labels


def assert_valid(layout, vectors, sizes):
    assert layout.sids.shape == (len(vectors), len(sizes))
    assert layout.sids.dtype == np.int32
    assert ((layout.sids >= 0) & (layout.sids < sizes)).all()
    assert len(np.unique(encode_labels(layout.sids))) == len(vectors)
    assert [codebook.shape for codebook in layout.codebooks] == [(size, vectors.shape[1]) for size in sizes]
    assert all(book.dtype == np.float32 and np.isfinite(book).all() for book in layout.codebooks)


def get_cluster_labels(layout):
    return encode_labels(layout.sids[:, :-1])


def get_max_cluster_size(layout):
    return np.bincount(get_cluster_labels(layout)).max(initial=0)


def get_max_fan_out(layout, level):
    nodes = np.unique(layout.sids[:, : level + 1], axis=0)
    return np.bincount(encode_labels(nodes[:, :level])).max()


def compute_squared_error(vectors, sids, codebooks):
    decoded = sum(codebook[sids[:, level]] for level, codebook in enumerate(codebooks))
    return ((normalize_rows(vectors) - decoded) ** 2).sum(axis=1).mean()


def to_previous_version(layout):
    return PreviousVersion(layout.sids, layout.sids[:, :-1], np.zeros(len(layout.sids), bool), layout.codebooks)
