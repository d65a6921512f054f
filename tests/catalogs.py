"""Seeded vectors with a known grouping."""

import numpy as np


def make_blobs(count, dimension=32, group_count=20, spread=0.35, seed=0):
    """Return unit vectors [count, dimension] around `group_count` centroids, and each row's group label."""
    rng = np.random.default_rng(seed)
    centroids = rng.standard_normal((group_count, dimension))
    labels = rng.integers(group_count, size=count)
    vectors = centroids[labels] + spread * rng.standard_normal((count, dimension))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


def make_user_histories(count, user_count=1500, group_size=12, length=6, seed=0):
    """Return histories [user_count, length], each drawn from one interest group, and each item's group [count].

    The groups are independent of any embeddings, and their popularity is skewed.
    """
    rng = np.random.default_rng(seed)
    members = rng.permutation(count).reshape(-1, group_size)
    user_groups = (len(members) * rng.random(user_count) ** 2).astype(int)
    member_indices = np.argsort(rng.random((user_count, group_size)), axis=1)[:, :length]
    return members[user_groups[:, None], member_indices], np.argsort(members.ravel()) // group_size


def write_sequences(path, sequences, prefix="item"):
    path.write_text("".join(" ".join(f"{prefix}{row}" for row in rows) + "\n" for rows in sequences))
    return path


def compute_pairwise_purity(sids, groups):
    """Return the fraction of same-cluster item pairs that are also in the same group."""
    is_same_cluster = np.triu((sids[:, None, :-1] == sids[None, :, :-1]).all(axis=2), 1)
    return (groups[:, None] == groups)[is_same_cluster].mean()
