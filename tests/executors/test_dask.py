"""Builds on a real scheduler and worker processes, all on loopback."""

import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

from sidstream.admin.submit import take_published_snapshot
from sidstream.core.build import CollaborativeEmbeddings, Dataset, build, rebuild
from sidstream.core.build.executor import InlineExecutor
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput, Unavailable
from sidstream.executors.dask import SCRATCH_DIRECTORY, open_dask_executor
from sidstream.executors.datasets import create_segment_dataset
from sidstream.quality.gate import compute_gate_silhouettes
from sidstream.quality.metrics import compute_silhouette
from sidstream.storage.object_store import open_object_store
from tests.catalogs import make_blobs
from tests.core.build.checks import get_cluster_labels, to_previous_version
from tests.dask_cluster import start_dask_cluster
from tests.deployment import make_item_ids

OPTIONS = BuildOptions()
VECTORS = make_blobs(4000)[0]
SHARD_ITEMS = 1500
HIDE_SIDSTREAM = """
import sys

class Finder:
    def find_spec(self, name, *_):
        if name == "sidstream":
            raise ModuleNotFoundError("No module named 'sidstream'", name=name)

sys.meta_path.insert(0, Finder())
"""


@pytest.fixture(scope="module")
def cluster():
    with start_dask_cluster() as cluster:
        cluster.start_worker()
        yield cluster


@pytest.fixture
def storage(tmp_path):
    return open_object_store(str(tmp_path))


def run_builds(dataset, progress=None):
    interactions = Interactions.from_sequences(np.random.default_rng(0).integers(len(VECTORS), size=(500, 6)))
    built = build(dataset, OPTIONS, progress)
    collaborative = CollaborativeEmbeddings.from_interactions(dataset, interactions)
    rebuilt = rebuild(dataset, to_previous_version(built), OPTIONS, collaborative_embeddings=collaborative)
    scores = compute_gate_silhouettes(
        dataset, [get_cluster_labels(built), get_cluster_labels(rebuilt)], collaborative.vectors
    )
    return [built.sids, *built.codebooks, rebuilt.sids, *rebuilt.codebooks, scores]


def test_a_catalog_of_one_shard_gives_the_local_results(cluster, storage):
    with open_dask_executor(cluster.address, storage) as executor:
        dataset = Dataset.from_array(VECTORS, executor)
        dataset.load_vectors = lambda: pytest.fail("the command must not load the vectors")
        assert all(map(np.array_equal, run_builds(dataset), run_builds(Dataset.from_array(VECTORS)), strict=False))
        with pytest.raises(InvalidInput, match="do not fit"):
            build(dataset, BuildOptions((4, 4)))


def test_shards_give_the_local_results_even_when_a_worker_is_killed(cluster, storage):
    killed = []

    def kill_midway(stage, _):
        if stage.startswith("clustering") and not killed:
            killed.append(cluster.kill_worker_when_busy())

    with open_dask_executor(cluster.address, storage) as executor:
        remote = run_builds(Dataset.from_array(VECTORS, executor, SHARD_ITEMS), kill_midway)
    assert killed[0].result()
    assert all(
        map(np.array_equal, remote, run_builds(Dataset.from_array(VECTORS, shard_items=SHARD_ITEMS)), strict=False)
    )
    assert storage.list_names(SCRATCH_DIRECTORY) == []


def test_the_next_build_deletes_the_scratch_files_of_a_killed_one_but_not_of_a_running_one(cluster, storage, tmp_path):
    np.save(tmp_path / "items.npy", VECTORS)
    (tmp_path / "settings.toml").write_text(
        f"[storage]\nurl = '{tmp_path}'\n[build]\ndask_scheduler = '{cluster.address}'\nshard_items = {SHARD_ITEMS}"
    )
    command = [sys.executable, "-m", "sidstream", "build", "items.npy", "--config", "settings.toml", "-o"]

    def start_paused_build(output):
        # Workers may still be writing for an earlier build. A name starts with the scheduler and the client.
        earlier = tuple("-".join(name.split("-")[:2]) for name in storage.list_names(SCRATCH_DIRECTORY))

        def list_own_files():
            return {name for name in storage.list_names(SCRATCH_DIRECTORY) if not name.startswith(earlier)}

        process = subprocess.Popen([*command, output], cwd=tmp_path)
        while process.poll() is None and not list_own_files():
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        return process, list_own_files()

    (running, needed), (killed, orphaned) = start_paused_build("sids.parquet"), start_paused_build("never.parquet")
    try:
        assert needed
        assert orphaned
        connected, deadline = cluster.count_clients(), time.monotonic() + 30
        killed.kill()
        while cluster.count_clients() == connected and time.monotonic() < deadline:
            time.sleep(0.01)
        with open_dask_executor(cluster.address, storage):
            remaining = set(storage.list_names(SCRATCH_DIRECTORY))
    finally:
        killed.kill()
        running.send_signal(signal.SIGCONT)
    assert (killed.wait(), running.wait()) == (-signal.SIGKILL, 0)
    assert needed <= remaining
    assert not orphaned & remaining
    sids = pq.read_table(tmp_path / "sids.parquet")["sid"].to_pylist()
    assert sids == build(Dataset.from_array(VECTORS, shard_items=SHARD_ITEMS), OPTIONS).sids.tolist()


def test_another_schedulers_files_are_deleted_after_a_day_without_writes(cluster, storage):
    now, day = int(time.time()), 24 * 3600
    retained = [f"scratch/aa-01-{now - 2 * day}-1.bin", f"scratch/aa-01-{now - 3600}-2.bin", "scratch/notes"]
    for name in [*retained, f"scratch/aa-02-{now - 2 * day}-1.bin"]:
        storage.put(name, b"")
    with open_dask_executor(cluster.address, storage):
        assert storage.list_names(SCRATCH_DIRECTORY) == retained


def test_a_cluster_without_workers_is_reported_and_leaves_no_files(storage):
    with start_dask_cluster() as cluster, open_dask_executor(cluster.address, storage) as executor:
        # Only now, since connecting may well take longer.
        executor._timeout_seconds = 1
        with pytest.raises(Unavailable, match="no workers"):
            build(Dataset.from_array(VECTORS, executor), OPTIONS)
    assert storage.list_names(SCRATCH_DIRECTORY) == []


@pytest.mark.parametrize("process", ["scheduler", "worker"])
def test_a_process_without_sidstream_is_reported(storage, tmp_path, process):
    (tmp_path / "uninstall.py").write_text(HIDE_SIDSTREAM)
    preload = ("--preload", str(tmp_path / "uninstall.py"))
    with start_dask_cluster(*preload if process == "scheduler" else ()) as cluster:
        if process == "worker":
            cluster.start_worker(*preload)
        with (
            pytest.raises(Unavailable, match="sidstream"),
            open_dask_executor(cluster.address, storage, 10) as executor,
        ):
            build(Dataset.from_array(VECTORS, executor), OPTIONS)
    assert storage.list_names(SCRATCH_DIRECTORY) == []


def test_an_unreachable_scheduler_is_reported(storage):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(Unavailable, match="cannot reach"), open_dask_executor(address, storage, 0.5):
            pass


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_load_and_a_compaction_run_on_the_cluster(cluster, index, request, on_s3):
    if on_s3:
        index.update_settings(storage__url=request.getfixturevalue("s3").create_bucket_url())
    index.update_settings(build__dask_scheduler=cluster.address, build__shard_items=SHARD_ITEMS)
    index.load(make_item_ids(3500), VECTORS[:3500])
    index.start_daemon()
    # Some stored vectors are replaced, and some belong to deleted items.
    index.stream_items(
        make_item_ids(500, "new") + make_item_ids(100), np.concatenate([VECTORS[3500:], VECTORS[200:300]])
    )
    index.producer.delete(make_item_ids(3500)[-100:])
    index.wait_until_caught_up()
    backends = index.open_backends()
    snapshot = take_published_snapshot(backends)
    old = snapshot.read_live_assignments(1)
    vectors = snapshot.read_vectors(old.rows)
    assert np.array_equal(
        snapshot.read_assignments(1).select_current().sids[:3500],
        build(Dataset.from_array(VECTORS[:3500], None, SHARD_ITEMS), OPTIONS).sids,
    )
    chunks = create_segment_dataset(backends.storage, snapshot, old.rows, InlineExecutor()).chunks
    assert sum(len(chunk.rows) for chunk in chunks) == len(old) == 3900
    assert all(np.array_equal(chunk.vectors[:], vectors[chunk.rows]) for chunk in chunks)

    assert index.run_json("compact", "--once", "--force")["version"] == 2
    after = take_published_snapshot(backends)
    sids, record = after.read_live_sids(2)[1], after.lifecycle.get_version(2).build
    assert (sids == old.sids).all(axis=1).mean() > 0.7
    assert record.silhouette_after == pytest.approx(
        compute_silhouette(vectors, encode_labels(sids[:, :-1]), 4000), abs=1e-3
    )
    assert backends.storage.list_names(SCRATCH_DIRECTORY) == []
    # The workers have erased the deleted items' vectors, and no others.
    assert np.array_equal(np.sort(np.concatenate([rows for rows, _ in after.iter_vector_chunks()])), old.rows)
    assert np.array_equal(after.read_vectors(old.rows), vectors)
    index.run("verify")
