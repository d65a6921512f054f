import json

import numpy as np
import pytest
from click.testing import CliRunner

from sidstream.cli.build import build as build_command
from sidstream.core.build import build, rebuild
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput
from tests.catalogs import make_blobs
from tests.core.build.checks import assert_valid, get_cluster_labels, get_max_cluster_size, to_previous_version

METHODS = ["paper-kmeans", "paper-agglomerative"]
VECTORS, GROUPS = make_blobs(1500, group_count=6)


@pytest.mark.parametrize("method", METHODS)
def test_labels_are_dense_nested_and_enumerated(method):
    options = BuildOptions((256, 40), method=method, schedule=(30, 12, 6))
    layout = build(VECTORS, options)
    finest = int(get_cluster_labels(layout).max()) + 1
    assert finest > 30, "the cap splits some clusters"
    assert_valid(layout, VECTORS, (6, 12, finest, 40))
    assert get_max_cluster_size(layout) <= 40
    for level in range(3):
        codes = np.unique(layout.sids[:, level])
        assert codes.tolist() == list(range(len(np.unique(layout.sids[:, : level + 1], axis=0))))
    for cluster in range(finest):
        last_codes = layout.sids[layout.sids[:, 2] == cluster, 3]
        assert last_codes.tolist() == list(range(len(last_codes)))
    assert len(set(zip(layout.sids[:, 0], GROUPS, strict=True))) == 6
    assert np.array_equal(layout.sids, build(VECTORS, options).sids)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vectors", [VECTORS[:0], VECTORS[:1], VECTORS[:5], np.ones((600, 4))], ids=len)
def test_the_default_schedule_is_256_then_32(vectors, method):
    assert_valid(build(vectors, BuildOptions(method=method)), vectors, (32, 256, 256))


@pytest.mark.parametrize("schedule", [(8, 8), (4, 8), (8, 0), (70_000,), tuple(range(16, 0, -1))])
def test_a_wrong_schedule_is_rejected(schedule):
    with pytest.raises(InvalidInput, match="strictly decreasing"):
        build(VECTORS, BuildOptions(method="paper-kmeans", schedule=schedule))


def test_the_build_command_writes_the_schedules_codebook_sizes(tmp_path):
    np.save(tmp_path / "items.npy", VECTORS[:200])
    flags = [
        "-o",
        str(tmp_path / "sids.parquet"),
        "--method",
        "paper-kmeans",
        "--schedule",
        "300,6",
        "--json",
    ]
    result = CliRunner().invoke(build_command, [str(tmp_path / "items.npy"), *flags])
    assert json.loads(result.stdout)["codebook_sizes"] == [6, 300, 256]


def test_a_rebuild_fits_the_previous_codebooks_or_is_rejected():
    previous = to_previous_version(build(VECTORS, BuildOptions((16, 64, 200))))
    layout = rebuild(VECTORS, previous, BuildOptions(method="paper-kmeans", schedule=(30, 6)))
    assert_valid(layout, VECTORS, (16, 64, 200))
    for schedule, message in (((100, 6), "needs codebooks of"), ((30, 12, 6), "makes 4 codes")):
        with pytest.raises(InvalidInput, match=message):
            rebuild(VECTORS, previous, BuildOptions(method="paper-kmeans", schedule=schedule))
