import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from sidstream.cli.build import build
from sidstream.errors import InvalidInput
from sidstream.files.sid_table import read_sids
from tests.catalogs import compute_pairwise_purity, make_blobs, make_user_histories, write_sequences


@pytest.fixture(autouse=True)
def _catalog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", make_blobs(300)[0])


def run_build(arguments):
    return CliRunner().invoke(build, arguments.split(), catch_exceptions=False)


def test_build_writes_unique_seeded_sids_and_flags_override_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("SIDSTREAM_INDEX__CODEBOOK_SIZES", "4,4")
    monkeypatch.setenv("SIDSTREAM_INDEX__MODEL", "mini")
    (tmp_path / "ids.txt").write_text("".join(f"{n:04}\n" for n in range(300)))
    for output in ("a.parquet", "b.parquet"):
        result = run_build(f"in.npy --ids ids.txt -o {output} --codebook-sizes 16,16,32 --seed 3 --json")
        assert json.loads(result.stdout)["items"] == 300
    schema = pq.read_schema("a.parquet")
    assert (schema.names, schema.types) == (["item_id", "sid"], [pa.string(), pa.list_(pa.int32())])
    table = read_sids("a.parquet")
    assert (table.item_ids[7], table.codebook_sizes, table.model) == ("0007", (16, 16, 32), "mini")
    assert len(np.unique(table.sids, axis=0)) == 300
    assert (table.sids < (16, 16, 32)).all()
    assert (table.sids == read_sids("b.parquet").sids).all()


@pytest.mark.parametrize("count", [0, 1, 5])
def test_tiny_catalogs_keep_the_declared_vocabulary(count):
    np.save("tiny.npy", make_blobs(count)[0])
    assert run_build("tiny.npy -o out.parquet").exit_code == 0
    table = read_sids("out.parquet")
    assert (table.sids.shape, table.codebook_sizes) == ((count, 4), (256,) * 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o missing/out.parquet", "cannot write missing/out.parquet"),
        ("-o out.csv", "writes Parquet"),
        ("-o out.parquet --codebook-sizes 8,x", "--codebook-sizes '8,x'"),
        ("-o out.parquet --seed -1", "--seed -1"),
        ("-o out.parquet --schedule 8,4", "needs --method"),
        ("-o out.parquet --ids out.parquet", "over or into the input"),
        ("-o out.parquet", "32 dimensions, but index.dimension is 64"),
    ],
)
def test_invalid_arguments_fail_before_any_write(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("SIDSTREAM_INDEX__DIMENSION", "64")
    (tmp_path / "out.parquet").write_text("earlier")
    with pytest.raises(InvalidInput, match=message):
        run_build(f"in.npy {arguments}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "out.parquet"]
    assert (tmp_path / "out.parquet").read_text() == "earlier"


def test_the_command_and_the_format_names_load_no_heavy_library():
    code = "import sys, sidstream.cli.build, sidstream.files.export.formats; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pyarrow", "pydantic"} & set(modules.split())


def test_previous_keeps_most_sids_and_writes_the_remap(tmp_path):
    vectors = make_blobs(1130)[0]
    item_ids = np.array([f"sku{n}" for n in range(1130)])
    # 30 items are deleted, 100 are inserted, and the rows are shuffled.
    for name, rows in (("old", np.arange(1030)), ("new", np.random.default_rng(0).permutation(1100) + 30)):
        np.save(f"{name}.npy", vectors[rows])
        (tmp_path / f"{name}.txt").write_text("\n".join(item_ids[rows]))
    run_build("old.npy --ids old.txt -o old.parquet --codebook-sizes 32,32,32")
    report = json.loads(run_build("new.npy --ids new.txt -o new.parquet --previous old.parquet --json").stdout)
    old, new = (
        dict(zip(table.item_ids, table.sids.tolist(), strict=True))
        for table in map(read_sids, ("old.parquet", "new.parquet"))
    )
    assert pq.read_table("new.remap.parquet").to_pylist() == [
        {"item_id": item, "old_sid": old.get(item), "new_sid": sid} for item, sid in new.items()
    ]
    assert report["kept"] == sum(old.get(item) == sid for item, sid in new.items()) > 800
    assert (report["previous_items"], report["codebook_sizes"]) == (1000, [32, 32, 32])
    assert len(set(map(tuple, new.values()))) == 1100


@pytest.mark.parametrize(("before", "after"), [(0, 5), (5, 0), (1, 300)])
def test_previous_with_few_items(before, after):
    np.save("before.npy", make_blobs(300)[0][:before])
    np.save("after.npy", make_blobs(300)[0][:after])
    run_build("before.npy -o old.parquet")
    assert f"of {min(before, after)} earlier" in run_build("after.npy -o new.parquet --previous old.parquet").stdout
    assert len(np.unique(read_sids("new.parquet").sids, axis=0)) == after


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o old.parquet", "over or into the input"),
        ("-o new.parquet --codebook-sizes 256,256,256,256", "made for codebook sizes"),
        ("-o new.parquet --ids ids.txt", "no item has a previous SID"),
        ("-o new.parquet --ids ids.txt --previous sids.npy", "names no items"),
        ("-o new.parquet --config other.toml", "of the model 'mini'"),
    ],
)
def test_previous_sids_that_are_incompatible_are_rejected(tmp_path, monkeypatch, arguments, message):
    (tmp_path / "ids.txt").write_text("".join(f"sku{n}\n" for n in range(300)))
    np.save("sids.npy", np.arange(8).reshape(2, 4))
    for name in ("mini", "other"):
        (tmp_path / f"{name}.toml").write_text(f'[index]\nmodel = "{name}"')
    run_build("in.npy -o old.parquet --codebook-sizes 16,16,16 --config mini.toml")
    with pytest.raises(InvalidInput, match=message):
        run_build(f"in.npy {arguments}" + ("" if "--previous" in arguments else " --previous old.parquet"))
    assert not list(tmp_path.glob("new*"))


def test_without_a_tty_stderr_names_the_columns_and_has_no_progress_bar(tmp_path):
    (path := tmp_path / "a.csv").write_text("title,sku,d0,d1\nSoap,a,0.5,1.5\nComb,b,0.25,-1\n")
    result = CliRunner().invoke(build, [str(path), "-o", str(tmp_path / "out.parquet"), "--json"])
    assert result.stderr == f"{path}: ids from 'sku', vectors of 2 values from the 2 columns 'd0' to 'd1'\n"
    assert json.loads(result.stdout)["items"] == 2


def test_interactions_affect_a_build_and_survive_a_rebuild_without_them(tmp_path):
    sequences, groups = make_user_histories(300, user_count=600)
    write_sequences(tmp_path / "log.txt", [*sequences, [0, "gone"]], prefix="")
    result = run_build("in.npy -o a.parquet --interactions log.txt --interactions-format sequences --json")
    assert json.loads(result.stdout)["interactions"]["unknown"] == 1
    assert "1 with unknown items" in result.stderr
    assert compute_pairwise_purity(read_sids("a.parquet").sids, groups) > 0.15
    assert json.loads(run_build("in.npy -o b.parquet --previous a.parquet --json").stdout)["kept"] > 290
    assert read_sids("b.parquet").behavioural
    assert (
        "traffic"
        in run_build(
            "in.npy -o c.parquet --previous b.parquet --interactions log.txt --interactions-format sequences"
        ).stdout
    )


def test_held_out_interactions_are_ignored(tmp_path):
    sequences = make_user_histories(300, user_count=600)[0]
    write_sequences(tmp_path / "all.txt", np.hstack([sequences, sequences[::-1, :2]]), prefix="")
    write_sequences(tmp_path / "early.txt", sequences, prefix="")
    run_build("in.npy -o a.parquet --interactions all.txt --interactions-format sequences --hold-out")
    run_build("in.npy -o b.parquet --interactions early.txt --interactions-format sequences")
    assert (read_sids("a.parquet").sids == read_sids("b.parquet").sids).all()


def test_interaction_options_come_from_flags_or_settings(tmp_path, monkeypatch):
    rows = [
        f"{item},{user},{user and 'May 05'}\n"
        for user, items in enumerate(make_user_histories(300)[0])
        for item in items
    ]
    (tmp_path / "log.csv").write_text("".join(rows).replace(",0\n", ",\n"))
    monkeypatch.setenv("SIDSTREAM_BUILD__INTERACTIONS", "log.csv")
    monkeypatch.setenv("SIDSTREAM_BUILD__INTERACTIONS_FORMAT", "article,buyer,when")
    monkeypatch.setenv("SIDSTREAM_BUILD__ITEM_COLUMN", "article")
    monkeypatch.setenv("SIDSTREAM_BUILD__USER_COLUMN", "overridden")
    monkeypatch.setenv("SIDSTREAM_BUILD__TIME_FORMAT", "%b %y")
    flags = "--user-column buyer --time-column when --skip-missing-times --anonymous-users 1,2"
    counts = json.loads(run_build(f"in.npy -o a.parquet --json {flags}").stdout)["interactions"]
    assert (counts["users"], counts["without_user"], counts["without_time"]) == (1497, 12, 6)


def test_interaction_options_need_interactions():
    assert "--user-column needs --interactions" in run_build("in.npy -o a.parquet --user-column buyer").stderr


@pytest.mark.parametrize("option", ["--embedding-column", "--id-column", "--interactions", "--time-column"])
def test_a_repeated_file_option_is_rejected(option):
    result = run_build(f"in.npy -o a.parquet {option} in.npy {option} in.npy")
    assert (result.exit_code, f"{option} was given 2 times" in result.stderr) == (2, True)


def test_previous_sids_are_read_from_the_named_columns(tmp_path):
    rows = [f"{row},{row // 20}-{row % 20},0-0\n" for row in range(300)]
    (tmp_path / "old.csv").write_text("video,final,raw\n" + "".join(rows))
    flags = "--previous old.csv --sid-column final --sid-id-column video --codebook-sizes 32,32"
    assert json.loads(run_build(f"in.npy -o a.parquet --json {flags}").stdout)["previous_items"] == 300
