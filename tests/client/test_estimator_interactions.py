import numpy as np

from sidstream import SemanticIds
from tests.catalogs import compute_pairwise_purity, make_blobs, make_user_histories, write_sequences

VECTORS, _ = make_blobs(630, group_count=4, spread=0.8)
SEQUENCES, PREFERENCE_GROUPS = make_user_histories(600, user_count=800)


def test_every_form_of_interactions_gives_the_same_clusters(tmp_path):
    table = {"user_id": np.repeat(np.arange(800), 6), "item_id": SEQUENCES.ravel()}
    forms = SEQUENCES.tolist(), SEQUENCES, table
    path = write_sequences(tmp_path / "log.txt", SEQUENCES, prefix="")
    first, *others = (SemanticIds().fit_transform(VECTORS[:600], interactions=form) for form in forms)
    others.append(SemanticIds().fit_transform(VECTORS[:600], interactions=path, interactions_format="sequences"))
    assert compute_pairwise_purity(first, PREFERENCE_GROUPS) > 0.5
    assert all(
        abs(compute_pairwise_purity(sids, PREFERENCE_GROUPS) - compute_pairwise_purity(first, PREFERENCE_GROUPS)) < 0.02
        for sids in others
    )


def test_saved_model_records_that_it_was_built_with_interactions(tmp_path):
    model = SemanticIds().fit(VECTORS[:600], interactions=SEQUENCES)
    model.add(VECTORS[600:])
    model.save(tmp_path / "model.npz")
    rebuilt = SemanticIds.load(tmp_path / "model.npz").rebuild()
    assert (rebuilt.sids_ == model.sids_)[:600].all(axis=1).mean() > 0.95


def test_a_rebuild_finds_the_items_after_removals():
    model = SemanticIds().fit(VECTORS[:600])
    model.remove(range(50))
    model.rebuild(fresh=True, interactions=SEQUENCES)
    assert model.interactions_["unknown"] == (SEQUENCES < 50).sum()
    assert compute_pairwise_purity(model.sids_, PREFERENCE_GROUPS[50:]) > 0.5
