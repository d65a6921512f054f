"""Stream changes to an item while the files thread prepares a new version."""

from types import SimpleNamespace

import numpy as np

from sidstream.core.build import build
from sidstream.core.in_memory import create_catalog, iter_upsert_batches
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.core.index.sid_assigner import SplitPolicy
from sidstream.core.layout import BuildOptions
from sidstream.storage.keys import RedisKeys
from sidstream.storage.model import BuildInfo, CommitState
from sidstream.writer.adopt import stage_and_catch_up
from sidstream.writer.file_jobs import FileJobs
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids


def test_an_item_that_moves_during_adoption_moves_in_the_new_version_too():
    vectors, groups = make_blobs(300)
    layout = build(vectors, BuildOptions())
    item_ids = make_item_ids(300)
    distant_row = (groups != groups[0]).argmax()
    catalog = create_catalog(layout, item_ids, vectors, 32)
    file_jobs = FileJobs()
    index = SimpleNamespace(
        catalog=catalog,
        edges=SimpleNamespace(get_edges=KnnEdges.create_empty),
        get_split_policy=lambda _: SplitPolicy(32),
    )
    candidate = Assignments.from_sids(np.arange(300), layout.sids), layout.codebooks
    steps = stage_and_catch_up(
        RedisKeys("index"),
        SimpleNamespace(commit_state=CommitState(split_threshold=32)),
        index,
        SimpleNamespace(last_batch_size=0),
        file_jobs,
        2,
        *candidate,
        BuildInfo(),
    )

    next(steps)
    catalog.apply_batch(*iter_upsert_batches(item_ids[:1], vectors[[distant_row]]))
    for _ in steps:
        file_jobs.run_pending_job()

    assignments = catalog.versions[2].get_assignments(np.array([0, distant_row]))
    assert assignments.clusters[0].tolist() == assignments.clusters[1].tolist()
    assert assignments.sids[0].tolist() == layout.sids[0].tolist()
