import tracemalloc
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import silhouette_samples, silhouette_score

from sidstream.core.arrays import normalize_rows
from sidstream.errors import InvalidInput
from sidstream.quality import metrics
from sidstream.quality.metrics import compute_churn, compute_silhouette, encode_prefixes, evaluate
from tests.catalogs import make_blobs


@pytest.fixture(params=[7, 4096], ids=["many chunks", "one chunk"])
def _chunking(request, monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK_SIZE", request.param)


@pytest.mark.parametrize(("levels", "top"), [(1, 5), (4, 256), (16, 65_536), (3, 2**63)])
def test_prefix_labels_number_distinct_prefixes_in_order(levels, top):
    sids = np.random.default_rng(0).choice([0, 1, top - 1], (500, levels))
    for depth in range(1, levels + 1):
        expected = np.unique(sids[:, :depth], axis=0, return_inverse=True)[1].ravel()
        assert np.array_equal(encode_prefixes(sids, depth), expected)
    assert not encode_prefixes(sids, 0).any()
    assert len(encode_prefixes(sids[:0], 1)) == 0


@pytest.mark.usefixtures("_chunking")
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_silhouette_is_scikit_learns(dtype):
    vectors, labels = make_blobs(300, spread=1.0)
    vectors = (vectors * np.linspace(20, 120, 300)[:, None]).astype(dtype)
    labels[:15] = np.arange(1000, 1015)
    expected = silhouette_score(vectors.astype(np.float64), labels, metric="cosine")
    assert compute_silhouette(vectors, labels) == pytest.approx(expected, abs=1e-5)


def test_a_sample_is_scored_exactly_and_on_the_same_rows_for_any_labeling():
    vectors, labels = make_blobs(200, spread=1.0)
    picked = []
    for labeling in (labels, labels // 2):
        exact = silhouette_samples(vectors, labeling, metric="cosine")
        gaps = [abs(exact - compute_silhouette(vectors, labeling, sample=1, seed=seed)) for seed in range(4)]
        assert max(gap.min() for gap in gaps) < 1e-5
        picked.append([gap.argmin() for gap in gaps])
    assert picked[0] == picked[1]
    assert len(set(picked[0])) > 1


def test_degenerate_labelings_score_zero():
    vectors, _ = make_blobs(50)
    assert compute_silhouette(vectors, np.zeros(50, int)) == 0
    assert compute_silhouette(vectors, np.arange(50)) == 0
    assert compute_silhouette(vectors[:0], np.arange(0)) == 0
    assert compute_silhouette(np.tile(vectors[0], (50, 1)), np.arange(50) % 5) == 0


def test_memory_stays_far_below_one_vector_a_cluster(tmp_path):
    np.save(tmp_path / "v.npy", np.random.default_rng(0).integers(1, 99, (200_000, 256), dtype=np.int8))
    vectors = np.load(tmp_path / "v.npy", mmap_mode="r")
    tracemalloc.start()
    compute_silhouette(vectors, np.arange(200_000) // 2, sample=20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 256 * 4 / 2


def test_a_changed_code_changes_every_longer_prefix():
    old = np.ones((4, 3), int)
    assert compute_churn(old, np.array([[1, 1, 1], [2, 1, 1], [1, 2, 1], [1, 1, 2]])) == [0.25, 0.5, 0.75]
    assert compute_churn(old[:0], old[:0]) == [0, 0, 0]


@pytest.mark.usefixtures("_chunking")
def test_every_metric_matches_brute_force():
    vectors, groups = make_blobs(150, group_count=6, spread=1.0)
    rng = np.random.default_rng(1)
    sids = np.column_stack([groups, rng.integers(3, size=150), rng.integers(9, size=150)])
    categories = [f"c{number}" for number in rng.integers(5, size=150)]
    similarity = normalize_rows(vectors) @ normalize_rows(vectors).T
    nearest = np.argsort(-similarity, axis=1)[:, 1:11]

    results = evaluate(vectors, sids, (8, 4, 16), categories)

    assert [result.depth for result in results] == [1, 2, 3]
    for result, size in zip(results, (8, 4, 16), strict=True):
        prefixes = [str(sid[: result.depth]) for sid in sids]
        sizes = Counter(prefixes)
        codes = np.array(list(Counter(sids[:, result.depth - 1]).values())) / 150
        is_same_cluster = np.equal.outer(prefixes, prefixes) & ~np.eye(150, dtype=bool)
        assert (result.clusters, result.largest_cluster) == (len(sizes), max(sizes.values()))
        assert result.items_per_id == 150 / len(sizes)
        assert (result.codes_used, result.codebook_use) == (len(codes), len(codes) / size)
        assert result.entropy_bits == pytest.approx(-sum(codes * np.log2(codes)))
        assert result.categories_per_cluster == len(set(zip(prefixes, categories, strict=True))) / len(sizes)
        assert result.silhouette == pytest.approx(silhouette_score(vectors, prefixes, metric="cosine"), abs=1e-5)
        means = [row[mask].mean() for row, mask in zip(similarity, is_same_cluster, strict=True) if mask.any()]
        assert result.cosine_similarity == pytest.approx(np.mean(means), abs=1e-5)
        assert result.neighbours_kept == pytest.approx(np.take_along_axis(is_same_cluster, nearest, axis=1).mean())


def test_colliding_sids_are_evaluated_without_vectors():
    last = evaluate(None, np.array([[0, 1], [0, 1], [2, 0]]))[-1]
    assert (last.clusters, last.items_per_id, last.largest_cluster) == (2, 1.5, 2)
    assert last.silhouette is last.cosine_similarity is last.neighbours_kept is last.codebook_use is None


def test_one_item_has_no_neighbors():
    [only] = evaluate(np.ones((1, 4)), np.array([[3]]))
    assert (only.silhouette, only.cosine_similarity, only.neighbours_kept) == (0, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vectors": np.ones((3, 4))}, "3 vectors for 2 items"),
        ({"categories": ["a"]}, "1 categories for 2 items"),
        ({"codebook_sizes": (8,)}, "1 codebook sizes for 2 levels"),
        ({"codebook_sizes": (8, 8)}, "code 8 at level 2"),
        ({"sids": np.array([[0, -1]])}, "negative: -1"),
        ({"sids": np.array([[0.5]])}, "must be integers"),
        ({"sids": np.zeros((0, 4), int)}, "no SIDs"),
        ({"sample": 0}, "not 0"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        evaluate(**{"vectors": None, "sids": np.array([[0, 8], [1, 2]]), **arguments})
