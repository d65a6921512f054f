"""`sidstream demo`, as a process of its own."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import redis

from tests.catalogs import make_blobs

COMMAND = [sys.executable, "-m", "sidstream"]
SID = r"\d+-\d+-\d+-\d+"


@contextmanager
def start_demo(tmp_path, *arguments, **variables):
    """Run the demo. On exit, assert that it left no temporary directory and no child process."""
    (temp_directory := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(temp_directory)} | variables
    with subprocess.Popen(
        [*COMMAND, "demo", *arguments],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        process.children = []
        try:
            yield process
        finally:
            process.terminate()
    assert not list(temp_directory.glob("sidstream-*"))
    for child in process.children:
        with pytest.raises(ProcessLookupError):
            os.kill(child, 0)


def read_until(process, prefix):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if line.startswith(prefix):
            listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
            pairs = (map(int, row.split()) for row in listing.splitlines())
            process.children = [pid for pid, parent in pairs if parent == process.pid]
            return "".join(lines)
    pytest.fail("".join(lines))


def test_default_demo_prints_every_step_and_serves_until_sigint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as user_redis:
        user_environment = {"SIDSTREAM_REDIS__URL": f"redis://127.0.0.1:{user_redis.getsockname()[1]}"}
        with start_demo(tmp_path, "--serve", **user_environment) as process:
            output = read_until(process, "ready")
            exported = dict(shlex.split(line)[0].split("=", 1) for line in re.findall("^export (.*)", output, re.M))
            with redis.from_url(exported["SIDSTREAM_REDIS__URL"], decode_responses=True) as client:
                old, new = (client.hgetall(f"sid:{{demo}}:v{number}:items") for number in (1, 2))
            verify_result = subprocess.run(
                [*COMMAND, "verify", "--json"], env=os.environ | exported, capture_output=True
            )
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stdout.read(), len(process.children)) == (0, "", 2)
        user_redis.setblocking(False)
        with pytest.raises(BlockingIOError):
            user_redis.accept()

    assert json.loads(verify_result.stdout)["ok"]
    assert "NOT DURABLE" in output
    prefix_examples = re.findall(r"^   (\d+-\d+-\d+)-\d+ [^,\n]* (\w+)(?:,.*)?$", output.partition("\n4.")[0], re.M)
    assert len(prefix_examples) == 9
    assert len(set(prefix_examples)) == 3, "each prefix has one product type"
    assert re.search(r"Cluster [\d-]+ grew past 32 items and split", output)
    history_line, *ranked = output.partition("\n6.")[2].partition("\n\n7.")[0].splitlines()[1:]
    assert [line.split()[-1] for line in ranked] == [history_line.split()[-1].strip("':")] * 3
    item, sid = re.search(rf"HGET sid:{{demo}}:v1:items (\w+)  ->  ({SID})", output).groups()
    assert old[item] == sid
    lookup, allowed, filtered = map(json.loads, re.findall(r'->  (\{"version".*)', output))
    assert "-".join(map(str, lookup["sids"][0])) == sid
    assert set(allowed["codes"][0]) - set(filtered["codes"][0]) == {lookup["sids"][0][-1]}
    changes = re.findall(rf"({SID}) *->  ({SID})", output)
    assert changes
    assert set(changes) <= {(old[item], new[item]) for item in old}


def test_a_file_on_the_embedded_valkey(tmp_path):
    vectors, groups = make_blobs(90, group_count=3)
    rows = [{"sku": f"s{n}", "title": f"kind\x1b{groups[n]}", "vector": vectors[n].tolist()} for n in range(90)]
    (file := tmp_path / "shop.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with start_demo(tmp_path, file, "--titles", file, PATH=str(tmp_path)) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    for text in ("Started valkey-server", "Loading 60 items", "Streaming 30 more", "kind\\x1b", "Verified"):
        assert text in output


def test_sighup_during_the_scenario_cleans_up(tmp_path):
    with start_demo(tmp_path) as process:
        read_until(process, "1. Loading")
        process.send_signal(signal.SIGHUP)
        assert (process.wait(60), len(process.children)) == (128 + signal.SIGHUP, 1)
