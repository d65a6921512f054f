"""Runs the code of docs/recipes.md."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

import numpy as np
from kafka import KafkaProducer

from sidstream import StandIn, Subset
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until
from tests.registry import FakeRegistry, Serializers, build_avro_schema

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def run_recipe(index, heading, blocks=slice(None)):
    """Run a recipe's blocks in the index's directory. Return the shell's output and the Python variables."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    environment = index.build_process_environment()
    output = ""
    variables = {}
    command = f'sidstream() {{ "{sys.executable}" -m sidstream "$@"; }}\n'
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", section, re.DOTALL | re.MULTILINE)[blocks]:
        if language == "sh":
            result = subprocess.run(
                ["bash", "-ec", command + code],
                cwd=index.directory,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, result.stderr
            output += result.stdout
        else:
            with mock.patch.dict(os.environ, environment, clear=True), chdir(index.directory):
                exec(code, variables)
    return output, variables


def test_nightly_sync(index):
    vectors, _ = make_blobs(212)
    index.load(make_item_ids(200, "sku"), vectors[:200])
    dump_vectors = np.concatenate([-vectors[5:8], vectors[8:]])
    index.write_embeddings(make_item_ids(212, "sku")[5:], dump_vectors).rename(index.directory / "catalogue.parquet")
    output, _ = run_recipe(index, "Nightly sync")
    assert re.search(r"^Sent .* deletes\..*$", output, re.MULTILINE)[0] in PAGE
    index.write_and_crash()
    assert set(index.read_sids()) == set(make_item_ids(212, "sku")[5:]) - {"sku7"}


def test_serving_with_filters(index):
    index.load(make_item_ids(100, "sku"), make_blobs(100, group_count=4)[0])
    _, variables = run_recipe(index, "Serving with filters")
    before, after = (list(dict(variables[name])) for name in ("before", "after"))
    assert len(before) == len(after) == 10
    assert {*before, *after} <= set(make_item_ids(100, "sku")[::2]) - {"sku2", "sku4"}
    assert before[0] not in after
    assert variables["recommend"]([], Subset("nothing")) == []


def test_moving_to_a_new_version(index):
    index.load(make_item_ids(100, "sku"), make_blobs(100, group_count=4)[0])
    old = index.read_sids()
    lines = [{"user": user, "history": [old[f"sku{user}"], old["sku9"]]} for user in range(9)]
    (index.directory / "histories.jsonl").write_text("\n".join(map(json.dumps, lines)))
    index.producer.delete(["sku7"])
    index.write_and_crash()
    _, variables = run_recipe(index, "Moving to a new version")

    new = index.read_sids(2)
    assert list(map(type, variables["input_b"])) == [tuple, StandIn, tuple]
    new["sku7"] = list(variables["input_b"][1])
    translated = map(json.loads, (index.directory / "histories-2.jsonl").read_text().splitlines())
    assert [line["history"] for line in translated] == [[new[f"sku{user}"], new["sku9"]] for user in range(9)]
    assert [list(version["pins"]) for version in index.run_json("versions")["versions"]] == [[], ["model-b"]]


def test_an_existing_topic(index):
    section = PAGE.split("\n## An existing topic\n")[1]
    (config := index.directory / "shop.toml").write_text(re.search(r"```toml\n(.*?)```", section, re.DOTALL)[1])
    registry = index.enter_context(FakeRegistry())
    topic = "shop.public.products"
    index.update_settings(input__registry_url=registry.url, index__dimension=None)
    serializers = Serializers(registry.url)
    row = build_avro_schema("Value", id="long", text_vector=["null", {"type": "array", "items": "double"}])
    change = serializers.create_avro_serializer(
        build_avro_schema("Envelope", before=["null", row], after=["null", "Value"], op="string")
    )
    key = serializers.create_avro_serializer(build_avro_schema("Key", id="long"), "key")
    vectors = [*np.random.default_rng(0).standard_normal((20, 384)).tolist(), None]
    changes = [(n, {"op": "r", "after": {"id": n, "text_vector": v}}) for n, v in enumerate(vectors)]
    changes += [(3, {"op": "d", "before": {"id": 3}}), (3, None), (4, None)]
    index.admin.create_topics({topic: {"num_partitions": 2}})
    with closing(KafkaProducer(bootstrap_servers=index.bootstrap_servers)) as producer:
        for sent in [producer.send(topic, change(value), key({"id": n})) for n, value in changes]:
            sent.get()

    def is_caught_up():
        status = index.run_json("status", "--config", config)
        return sum(status["input_offsets"].values()) == len(changes) and status["dead_letters"]

    index.start("run", "--config", config).wait_until_ready()
    wait_until(is_caught_up)
    output, _ = run_recipe(index, "An existing topic")
    assert set(index.read_sids()) == set(map(str, range(20))) - {"3", "4"}
    assert index.read_hash("v1:items")["7"] in output
    assert re.search(r" 20 +invalid_embedding +the row has no text_vector", output)


def test_backup_and_restore(index):
    vectors, _ = make_blobs(150, group_count=4)
    index.load(make_item_ids(100), vectors[:100])
    run_recipe(index, "Backup and restore", slice(1))
    index.run("compact", "--once", "--force")
    index.producer.send(make_item_ids(50, "new"), vectors[100:])
    index.write_and_crash()
    before = index.read_sids(1), index.read_sids(2)
    shutil.rmtree(index.storage_directory)
    index.redis.delete(*index.redis.scan_iter(index.get_key("*")))
    output, _ = run_recipe(index, "Backup and restore", slice(1, None))
    assert "OK: 150 items, live versions 1, 2" in output
    assert (index.read_sids(1), index.read_sids(2)) == before
