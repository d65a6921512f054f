"""`SemanticIds`, as a notebook uses it."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from sidstream import SemanticIds, Trie
from sidstream.core.build import build
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput, VersionFull
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

VECTORS, GROUPS = make_blobs(900, group_count=6)


@pytest.fixture
def model():
    return SemanticIds(split_threshold=8).fit(VECTORS[:300], ids=make_item_ids(300))


def get_sid_table(model):
    return dict(zip(model.ids_, map(tuple, model.sids_.tolist()), strict=True))


def test_fit_matches_build_and_default_ids_continue_in_add():
    model = SemanticIds(codebook_sizes=np.array([16, 16, 16]), random_state=np.int64(3))
    sids = model.fit_transform(VECTORS[:300])
    assert np.array_equal(sids, build(VECTORS[:300], BuildOptions((16, 16, 16), seed=3)).sids)
    model.remove([299])
    (added,) = model.add(VECTORS[300:301]).tolist()
    assert model.ids_[-2:] == ["298", "300"]
    assert model.get(300) == model.get("300") == tuple(added)


def test_added_items_join_similar_clusters_and_no_sid_changes(model):
    before = get_sid_table(model)
    added = model.add(VECTORS[300:], ids=make_item_ids(600, "new"))
    assert before.items() <= get_sid_table(model).items()
    assert len(set(get_sid_table(model).values())) == 900
    group_by_code = dict(zip(model.sids_[:300, 0].tolist(), GROUPS, strict=False))
    assert np.mean([group_by_code.get(code) for code in added[:, 0]] == GROUPS[300:]) > 0.95
    assert model.add(-VECTORS[:2], ids=["item1", "item0"]).tolist() == [
        [*before["item1"]],
        [*before["item0"]],
    ]


def test_loaded_model_resumes_from_the_saved_state(model, tmp_path):
    model.add(VECTORS[300:600], ids=make_item_ids(300, "é, "))
    issued_sids = get_sid_table(model)
    deleted_ids = make_item_ids(100)
    model.remove([*deleted_ids, "item0", "never seen"])
    model.save(path := tmp_path / "model")
    loaded = SemanticIds.load(path)
    assert (get_sid_table(loaded), loaded.get_params()) == (get_sid_table(model), model.get_params())
    assert loaded.get("item0") is None

    copies = loaded.add(VECTORS[:100], ids=make_item_ids(100, "copy"))
    assert not set(map(tuple, copies.tolist())) & set(issued_sids.values())
    assert (copies[:, 0] == model.add(VECTORS[:100], ids=make_item_ids(100, "copy"))[:, 0]).mean() > 0.95
    loaded.add(VECTORS[600:700], ids=deleted_ids)
    assert issued_sids.items() <= get_sid_table(loaded).items()


def test_it_works_with_scikit_learns_tools(model):
    assert clone(model).get_params() == model.get_params()
    assert repr(model) == "SemanticIds(split_threshold=8)"
    assert "SemanticIds" in model._repr_html_()
    pipeline = make_pipeline(PCA(8), SemanticIds(random_state=None))
    assert pipeline.fit_transform(VECTORS[:50], semanticids__ids=make_item_ids(50)).shape == (50, 4)
    copy = pickle.loads(pickle.dumps(model))
    assert np.array_equal(copy.add(VECTORS[300:310]), model.add(VECTORS[300:310]))
    with pytest.raises(NotFittedError):
        clone(model).add(VECTORS[:1])


def test_vectors_and_ids_may_come_in_any_container():
    vectors = VECTORS[:20]
    ids = list(range(100, 120))
    expected = get_sid_table(SemanticIds().fit(vectors, ids=[str(i) for i in ids]))
    column = pa.array(vectors.tolist(), pa.list_(pa.float32()))
    for X, provided_ids in ((vectors.tolist(), np.array(ids)), (column, pa.array(ids)), (list(vectors), iter(ids))):
        assert get_sid_table(SemanticIds().fit(X, ids=provided_ids)) == expected


def test_the_callers_id_list_is_not_modified():
    SemanticIds().fit(VECTORS[:5], ids=(ids := make_item_ids(5))).add(VECTORS[5:6], ids=["new"])
    assert ids == make_item_ids(5)


def test_a_model_may_start_empty(tmp_path):
    SemanticIds().fit(VECTORS[:0]).save(tmp_path / "empty")
    model = SemanticIds.load(tmp_path / "empty")
    assert model.sids_.shape == model.add(VECTORS[:0]).shape == (0, 4)
    model.remove([])
    assert len(np.unique(model.add(VECTORS[:100]), axis=0)) == 100


def test_the_trie_and_the_export_hold_the_live_items(model, tmp_path):
    sid = model.get("item5")
    model.remove(["item4"])
    assert model.export(tmp_path, "index-json")["count"] == 299
    assert list(json.loads((tmp_path / "index.json").read_text())) == model.ids_
    for trie in (model.trie(), Trie.from_export(tmp_path)):
        assert (trie.item(sid), len(trie)) == ("item5", 299)


@pytest.mark.parametrize(
    ("X", "ids", "message"),
    [
        (VECTORS[0], None, r"shape \(32,\)"),
        (VECTORS[:2, :8], None, "8 columns"),
        ([[1.0, 2.0], [1.0]], None, "differ in length"),
        ([["a", "b"]], None, "needs real numbers"),
        (VECTORS[:2] * [[1], [np.nan]], ["a", "b"], "row 1 .id 'b'."),
        (VECTORS[:2] * [[0], [1]], ["a", "b"], "row 0"),
        (VECTORS[:2], ["a"], "1 ids for 2"),
        (VECTORS[:2], [7, "7"], "'7' is repeated"),
        (VECTORS[:2], "ab", "sequence of ids"),
        (VECTORS[:2], [1.0, 2.0], "text or integers"),
        (VECTORS[:2], ["a", None], "text or integers"),
        (VECTORS[:2], ["a", ""], "row 1 has no id"),
    ],
)
def test_invalid_input_is_rejected_without_side_effects(X, ids, message):
    model = SemanticIds().fit(VECTORS[:5])
    with pytest.raises(InvalidInput, match=message):
        model.add(X, ids=ids)
    assert len(model.ids_) == 5


@pytest.mark.parametrize(
    "parameters",
    [{"codebook_sizes": 256}, {"codebook_sizes": (8, 1)}, {"neighbours": 0}, {"random_state": -1}],
    ids=str,
)
def test_error_names_the_invalid_parameter(parameters):
    with pytest.raises(InvalidInput, match=f"^{next(iter(parameters))}="):
        SemanticIds(**parameters).fit(VECTORS[:5])


def test_add_rejects_exhausted_capacity_and_colliding_default_ids():
    model = SemanticIds((2, 3)).fit(VECTORS[:4], ids=range(1, 5))
    with pytest.raises(InvalidInput, match="pass ids"):
        model.add(VECTORS[4:5])
    with pytest.raises(VersionFull, match="only 2 SIDs"):
        model.add(VECTORS[4:7], ids=list("abc"))
    assert len(model.add(VECTORS[4:6], ids=list("ab"))) == 2


def test_load_rejects_foreign_and_corrupt_files(model, tmp_path):
    model.save(tmp_path / "whole")
    valid_content = (tmp_path / "whole").read_bytes()
    np.save(tmp_path / "matrix.npy", VECTORS)
    np.savez(tmp_path / "other.npz", facts=np.array([{}]))
    corrupt_content = valid_content[:50_000] + bytes([valid_content[50_000] ^ 1]) + valid_content[50_001:]
    foreign_contents = [(tmp_path / name).read_bytes() for name in ("matrix.npy", "other.npz")]
    for content in (b"", valid_content[:1000], corrupt_content, pickle.dumps({}), *foreign_contents):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(InvalidInput, match="not a saved SemanticIds"):
            SemanticIds.load(tmp_path / "model")


@pytest.mark.parametrize("neighbours", [1, 5])
def test_predict_gives_the_prefix_that_add_would_and_changes_nothing(neighbours):
    predicting_model, reference_model = (
        SemanticIds(split_threshold=4, neighbours=neighbours).fit(VECTORS[:300]) for _ in range(2)
    )
    for model in (predicting_model, reference_model):
        model.remove(range(0, 300, 7))
    assert predicting_model.predict(VECTORS[300:])[-1].tolist() == predicting_model.predict(VECTORS[-1:])[0].tolist()
    assert predicting_model.predict(VECTORS[:0]).shape == (0, 3)
    for vector in VECTORS[300:400, None]:
        assert predicting_model.predict(vector).tolist() == reference_model.add(vector)[:, :-1].tolist()
        predicting_model.add(vector)
    assert get_sid_table(predicting_model) == get_sid_table(reference_model)


def test_predict_rejects_a_wrong_dimension_and_an_empty_model(model):
    with pytest.raises(InvalidInput, match="X has 5 columns"):
        model.predict(VECTORS[:2, :5])
    model.remove(model.ids_)
    with pytest.raises(InvalidInput, match="no cluster"):
        model.rebuild().predict(VECTORS[:2])


def test_rebuild_keeps_most_sids_and_the_model_remains_usable(tmp_path):
    model = SemanticIds().fit(VECTORS[:800], ids=make_item_ids(800))
    model.add(VECTORS[800:880], ids=make_item_ids(80, "new"))
    model.remove([*make_item_ids(10), "new79"])
    model.save(tmp_path / "before")
    old = get_sid_table(model)
    new = get_sid_table(model.rebuild(remap=tmp_path / "remap.parquet"))
    assert 0.8 * len(old) < sum(old[item] == sid for item, sid in new.items()) < len(old) == len(set(new.values()))
    assert pq.read_table(tmp_path / "remap.parquet").to_pylist() == [
        {"item_id": item, "old_sid": list(old[item]), "new_sid": list(sid)} for item, sid in new.items()
    ]
    # A saved model records which items were streamed, and so are free to move.
    assert get_sid_table(SemanticIds.load(tmp_path / "before").rebuild()) == new
    assert get_sid_table(SemanticIds.load(tmp_path / "before").rebuild(fresh=True)) != new

    model.save(tmp_path / "after")
    for candidate_model in (model, SemanticIds.load(tmp_path / "after")):
        assert get_sid_table(candidate_model) == new
        assert candidate_model.export(tmp_path / "export")["count"] == len(new)
        ranker = candidate_model.ranker(tmp_path / "export")
        candidate_model.add(VECTORS[:1], ids=make_item_ids(1))
        assert len(set(get_sid_table(candidate_model).values())) == len(new) + 1
        assert make_item_ids(1)[0] in dict(ranker.rank(make_item_ids(1), []))
