"""`send --update-only`, and the `model` column of a file."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

VECTORS = make_blobs(30)[0]


def test_an_update_never_inserts_or_undeletes_an_item(index):
    index.load(make_item_ids(20), VECTORS[:20])
    index.producer.delete(["item0", "item1", "item2"])
    index.run("send", index.write_embeddings(["item0", "item3", "new0"], VECTORS[20:23]), "--update-only")
    index.producer.update(["item1", "item4", "new1"], VECTORS[23:26])
    index.produce_records(
        {"key": item_id.encode(), "value": {"op": "update", "embedding": VECTORS[26].tolist()}}
        for item_id in ("item2", "item5", "new2")
    )
    index.write_and_crash()
    assert set(index.read_sids()) == set(make_item_ids(20)[3:])
    assert not index.read_records("dead-letters")
    snapshot = index.open_backends().read_index()[0]
    expected = VECTORS[[21, 24, 26]]
    np.testing.assert_allclose(
        snapshot.read_vectors(snapshot.items.find_rows(["item3", "item4", "item5"])),
        expected / np.linalg.norm(expected, axis=1, keepdims=True),
        atol=1e-3,
    )


def test_a_file_of_another_model_is_rejected(index):
    def write_files(models):
        table = pa.table({"item_id": make_item_ids(20), "embedding": VECTORS[:20].tolist(), "model": models})
        pq.write_table(table, parquet_path)
        jsonl_path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))

    parquet_path = index.directory / "items.parquet"
    jsonl_path = index.directory / "items.jsonl"
    mixed_models = ["mini"] * 19 + ["large"]
    write_files(mixed_models)
    assert "has model 'large'" in index.run("load", parquet_path, exit_code=1, index__model="mini")
    write_files(["mini"] * 19 + [None])
    index.run("load", jsonl_path, index__model="mini")

    # The index knows its model, so the setting is not needed.
    write_files(mixed_models)
    for path in (parquet_path, jsonl_path):
        for command in (["send"], ["sync", "--as-of", "2020-01-01T00:00Z"]):
            assert "has model 'large', but index.model is 'mini'" in index.run(*command, path, exit_code=1)
    assert not index.read_records("embeddings")
    assert index.run_json("send", parquet_path, input__ignore_fields="model")["items"] == 20
