"""The command itself, and the commands that need no Kafka."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import redis
from click.testing import CliRunner

from sidstream.cli import cli
from sidstream.demo.processes import start_redis
from sidstream.files.sid_table import read_sids
from tests.catalogs import make_blobs

HEAVY_MODULES = {"hnswlib", "kafka", "numba", "numpy", "plotly", "pyarrow", "rich", "scipy", "sklearn", "torch"}


def trace_imports(*arguments, **variables):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    return result.stdout, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def run_cli(*arguments, exit_code=0, **variables):
    result = CliRunner().invoke(cli, list(map(str, arguments)), env=variables, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output if exit_code else result.stdout


@pytest.mark.parametrize(
    ("option", "text"),
    [("--help", "sidstream demo"), ("--version", f"sidstream, version {version('sidstream')}")],
)
def test_help_and_version_import_no_library_but_click(option, text):
    output, imported = trace_imports("-m", "sidstream", option)
    assert text in " ".join(output.split())
    assert "click" in imported
    assert not imported & {*HEAVY_MODULES, "pydantic", "redis"}


@pytest.mark.parametrize("name", cli.list_commands(None))
def test_every_command_and_option_has_help(name):
    command = cli.get_command(None, name)
    assert command.help
    assert all(option.help for option in command.params if option.param_type_name == "option")
    assert f" {name} " in run_cli(name, "--help")


def test_lookups_import_no_heavy_library(tmp_path):
    with start_redis(tmp_path) as server, redis.Redis("127.0.0.1", server.port) as client:
        client.set("sid:{default}:active", 1)
        client.hset("sid:{default}:versions", 1, "active")
        client.hset("sid:{default}:v1:items", "sku7", "12-7")
        client.hset("sid:{default}:v1:sids", "12-7", "sku7")
        url = f"redis://127.0.0.1:{server.port}"
        program = f"import sidstream; print(sidstream.Client({url!r}).active().get('sku7'))"
        for arguments, expected, banned in (
            (["-m", "sidstream", "get", "sku7"], "sku7\t12-7\n", HEAVY_MODULES),
            (["-m", "sidstream", "resolve", "12,7"], "12-7\tlive\tsku7\n", HEAVY_MODULES),
            (["-c", program], "(12, 7)\n", {*HEAVY_MODULES, "pydantic"}),
        ):
            output, imported = trace_imports(*arguments, SIDSTREAM_REDIS__URL=url)
            assert (output, imported & banned) == (expected, set())


def test_a_build_result_exports_with_its_own_codebook_sizes(tmp_path):
    np.save(matrix := tmp_path / "matrix.npy", make_blobs(50)[0])
    run_cli("build", matrix, "-o", built := tmp_path / "built.parquet", "--codebook-sizes", "8,8,8")
    manifest = json.loads(run_cli("export", built, "-o", output_directory := tmp_path / "out", "--json"))
    assert (manifest["count"], manifest["codebook_sizes"], manifest["version"]) == (50, [8, 8, 8], None)
    for name in ("sids.parquet", "sids.jsonl", "sids.csv", "index.json"):
        assert np.array_equal(read_sids(output_directory / name).sids, read_sids(built).sids)
    run_cli("export", built, "-o", output_directory, "--format", "STATIC")
    assert sorted(os.listdir(output_directory)) == [
        "manifest.json",
        "sids.parquet",
        "static_ids.json",
        "static_sids.npy",
    ]
    assert "not both" in run_cli("export", built, "-o", output_directory, "--version", 1, exit_code=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("index.json", '{"a": ["<a_1>", "<b_5>"], "b": ["<a_0>", "<b_2>"]}'),
        ("sids.csv", "item_id,sid\na,1-5\nb,0-2\n"),
    ],
)
def test_foreign_sids_export_with_the_configured_codebook_sizes(tmp_path, name, content):
    (file := tmp_path / name).write_text(content)
    arguments = ("export", file, "-o", output_directory := tmp_path / "out")
    assert "index.codebook_sizes has 4" in run_cli(*arguments, exit_code=1)
    assert "out of range" in run_cli(*arguments, exit_code=1, SIDSTREAM_INDEX__CODEBOOK_SIZES="4,4")
    assert "was used: [4, 8]" in run_cli(*arguments, SIDSTREAM_INDEX__CODEBOOK_SIZES="4,8")
    assert len(json.loads((output_directory / "tokens.json").read_text())) == 12
    assert read_sids(output_directory).sids.tolist() == [[1, 5], [0, 2]]


def test_demo_options_for_a_file_need_one():
    assert "need FILE" in run_cli("demo", "--id-column", "sku", exit_code=2)


def test_a_stop_signal_never_deadlocks():
    """A signal handler interrupts the main thread, which may hold the event's lock."""
    script = """
import signal
from sidstream.cli.common import create_shutdown_event

stop = create_shutdown_event()
with stop._cond:
    signal.raise_signal(signal.SIGTERM)
stop.wait()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=20)


def test_a_stop_signal_ends_the_process_even_if_a_library_swallows_it():
    script = """
import contextlib, signal, time
from sidstream.cli.common import exit_on_signal

with exit_on_signal([signal.SIGTERM], lambda signal_number: 100 + signal_number):
    with contextlib.suppress(SystemExit):
        signal.raise_signal(signal.SIGTERM)
    try:
        time.sleep(60)
    finally:
        time.sleep(0.6)
        print("cleaned up")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=20)
    assert (result.returncode, result.stdout, result.stderr) == (100 + signal.SIGTERM, "cleaned up\n", "")
