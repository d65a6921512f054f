"""A `SemanticIds` saved in format 1, which has no k-NN edges, opens intact."""

import json

import numpy as np
import pytest

from sidstream import SemanticIds
from sidstream.errors import NeedsOperator
from tests.deployment import make_item_ids
from tests.formats.stored import FIXTURE_DIRECTORY


def test_format_1_opens_and_its_cold_start_items_are_ranked_by_the_tree(tmp_path):
    sids = json.loads((FIXTURE_DIRECTORY / "client-1/sids.json").read_text())
    SemanticIds.load(FIXTURE_DIRECTORY / "client-1/semantic-ids.npz").save(tmp_path / "again")
    model = SemanticIds.load(tmp_path / "again")
    assert dict(zip(model.ids_, model.sids_.tolist(), strict=True)) == sids
    ranker = model.ranker(make_item_ids(30))
    siblings = {item for item in make_item_ids(10, "new") if sids[item][0] == sids["new0"][0]}
    assert dict(ranker.rank(["new0"], [])).keys() == siblings
    model.add([[1, 2, 3, 4]], ids=["later"])
    assert "later" in dict(ranker.rank(["later"], []))


def test_a_newer_format_is_rejected(tmp_path):
    np.savez(tmp_path / "newer.npz", facts=np.frombuffer(b'{"format": 3}', np.uint8))
    with pytest.raises(NeedsOperator, match="has format 3, but this sidstream reads up to 2"):
        SemanticIds.load(tmp_path / "newer.npz")
