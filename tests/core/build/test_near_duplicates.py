"""A large group of near-duplicates must not take the clusters that the other items need."""

import numpy as np
import pytest

from sidstream.core.arrays import normalize_rows
from sidstream.core.build import build
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.layout import BuildOptions
from sidstream.quality.metrics import compute_silhouette
from tests.catalogs import make_blobs
from tests.core.build.checks import assert_valid

ORDINARY, _ = make_blobs(1000, dimension=64, group_count=4, spread=1)


def measure_clusters(sids):
    """Return the fraction of the ordinary items that are singletons, and their silhouette."""
    clusters = encode_labels(sids[: len(ORDINARY), :-1])
    return (np.bincount(clusters)[clusters] == 1).mean(), compute_silhouette(ORDINARY, clusters)


@pytest.mark.parametrize(("cosine", "group_count"), [(0.99999, 1), (0.999, 1), (0.99999, 5)])
def test_near_duplicates_leave_the_other_items_grouped_as_well_as_without_them(cosine, group_count):
    rng = np.random.default_rng(1)
    centroids, noise = (normalize_rows(rng.standard_normal((count, 64))) for count in (group_count, 5000))
    vectors = np.vstack([ORDINARY, centroids[np.arange(5000) % group_count] + np.sqrt(1 - cosine) * noise])
    layout = build(vectors, BuildOptions())
    assert_valid(layout, vectors, BuildOptions().codebook_sizes)
    (singleton_fraction, score), (baseline_fraction, baseline_score) = map(
        measure_clusters, (layout.sids, build(ORDINARY, BuildOptions()).sids)
    )
    assert singleton_fraction < baseline_fraction + 0.03
    assert score > 0.95 * baseline_score
