"""`sidstream serve` as a process, on real Kafka and Redis."""

import json
import os
import random
import socket
import ssl
import subprocess
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import openapi_spec_validator
import pytest

from sidstream.server.messages import MAX_REQUEST_BYTES
from tests.catalogs import write_sequences
from tests.deployment import Deployment, wait_until
from tests.server import load
from tests.server.client import start_server_process
from tests.server.load import INITIAL_COUNT, ITEM_IDS, VECTORS

TOKEN = "a-token-for-the-tests"
HISTORIES = np.random.default_rng(0).integers(INITIAL_COUNT, size=(400, 5)).tolist()


@pytest.fixture(scope="module")
def served(servers, tmp_path_factory):
    """A daemon and a server with a token. A test that changes the catalog waits for the server to catch up."""
    with Deployment(servers.environment, tmp_path_factory.mktemp("served"), index__attributes=load.ATTRIBUTES) as index:
        index.load(ITEM_IDS[:INITIAL_COUNT], VECTORS[:INITIAL_COUNT])
        initial_sids = index.read_sids()
        index.run("export", "-o", export_path := index.directory / "export")
        write_sequences(interactions_path := index.directory / "sequences.txt", HISTORIES)
        index.start_daemon()
        service, client = start_server_process(
            index,
            *("--version", 1, "--trained-on", export_path),
            *("--interactions", interactions_path, "--interactions-format", "sequences"),
            server__token=TOKEN,
            server__max_staleness_seconds=3,
            log__level="debug",
        )
        rows = range(len(ITEM_IDS))
        attributes = {"in_stock": [row % 3 > 0 for row in rows], "price": [row % 100 for row in rows]}
        index.producer.send(ITEM_IDS, VECTORS, attributes=attributes)
        wait_until_applied(index, client)
        yield SimpleNamespace(index=index, service=service, client=client, initial_sids=initial_sids)


def wait_until_applied(index, client):
    index.wait_until_caught_up()
    seq = index.open_backends().store.get_header().commit_state.seq
    wait_until(lambda: client.send_request("/versions/1")[1].get("seq") == seq)


def test_responses_are_exact_at_their_seq_and_match_the_openapi_document(served):
    def change_catalog():
        rng = random.Random(0)
        for _ in range(60):
            load.send_changes(served.index.producer, rng)
        served.index.wait_until_caught_up()

    rng = random.Random(1)
    exchanges = []
    with ThreadPoolExecutor(1) as pool:
        changes = pool.submit(change_catalog)
        while not changes.done() or len(exchanges) < 200:
            name, request = load.sample_request(rng, list(served.initial_sids.values()))
            exchanges.append((name, request, served.client.call_endpoint(name, **request)))
    changes.result()
    wait_until_applied(served.index, served.client)
    assert len({response["seq"] for _, _, response in exchanges}) > 1
    load.check_exchanges(served.index, served.initial_sids, exchanges)

    document = served.client.send_request("/openapi.json")[1]
    openapi_spec_validator.validate(document)
    assert document["security"] == [{"token": []}]
    for name, request, response in {exchange[0]: exchange for exchange in exchanges}.values():
        operation = document["paths"][f"/versions/{{version}}/{name}"]["post"]
        for body, description in ((request, operation["requestBody"]), (response, operation["responses"]["200"])):
            schema = description["content"]["application/json"]["schema"]
            jsonschema.validate(body, schema | {"components": document["components"]})


def test_the_replica_applies_no_event_while_updates_are_paused(served):
    with served.index.open_client().subscribe(1, follow=True) as replica:
        with replica.pause_updates() as seq:
            served.index.stream_items(["paused"], VECTORS[:1])
            wait_until_applied(served.index, served.client)
            assert (replica.seq, replica.get("paused")) == (seq, None)
        wait_until(lambda: replica.get("paused"))


@pytest.mark.parametrize("limit", [1, 7, 1000])
@pytest.mark.parametrize("depth", [0, 1, 3, 4])
def test_pages_list_each_item_once_in_sid_order(served, limit, depth):
    entries = sorted((sid, item_id) for item_id, sid in served.index.read_sids().items())
    prefix = entries[50][0][:depth]
    excluded_ids = [item_id for _, item_id in entries[::3]]
    pages = []
    while not pages or pages[-1]["next"]:
        after = pages[-1]["next"] if pages else None
        pages.append(
            served.client.call_endpoint("items", prefix=prefix, limit=limit, after=after, exclude=excluded_ids)
        )
    expected = [(sid, item_id) for sid, item_id in entries if sid[:depth] == prefix and item_id not in excluded_ids]
    assert [(item["sid"], item["item_id"]) for page in pages for item in page["items"]] == expected
    assert len(pages) == -(-len(expected) // limit)


def test_deleted_and_unknown_items(served):
    served.index.stream_items(["7"], VECTORS[:1])
    sid = served.index.read_sids()["7"]
    served.index.delete_items(["7"])
    wait_until_applied(served.index, served.client)
    call_endpoint = served.client.call_endpoint
    assert call_endpoint("lookup", item_ids=[7, "unknown"])["sids"] == [None, None]
    assert call_endpoint("lookup", item_ids=[7, "unknown"], include_deleted=True)["sids"] == [sid, None]
    assert call_endpoint("resolve", sids=[sid, "999-0-0-0"])["item_ids"] == [None, None]
    assert call_endpoint("allowed", prefixes=[[999]])["codes"] == [[]]
    assert call_endpoint("items", prefix=[999])["items"] == []


def test_rank_equals_the_python_ranker(served):
    with served.index.open_client().subscribe(1) as replica:
        ranker = replica.ranker(served.index.directory / "export")
        ranker.set_popularity(Counter(ITEM_IDS[row] for history in HISTORIES for row in history))
        beams = [(sid[: 2 + rank % 3], -rank / 10) for rank, sid in enumerate(sorted(replica.items.values())[::20])]
        results = []
        for ranker.boost, ranker.reorder in ((3, False), (0, True)):
            response = served.client.call_endpoint(
                "rank",
                history=ITEM_IDS[:3],
                beams=[{"sid": sid, "score": score} for sid, score in beams],
                k=8,
                boost=ranker.boost,
                reorder=ranker.reorder,
            )
            results.append([(item["item_id"], item["score"]) for item in response["items"]])
            assert results[-1] == ranker.rank(ITEM_IDS[:3], beams, 8)
        assert results[0] != results[1]


def test_a_java_program_looks_up_decodes_under_a_filter_and_ranks(served):
    sids = served.index.read_sids()
    history = sorted(sids)[10:13]
    where = {"in_stock": True, "price": {"$lt": 30}}
    source_path = Path(__file__).parents[2] / "examples" / "Recommend.java"
    url = f"http://127.0.0.1:{served.client.port}/versions/1"
    command = ["java", "-XX:TieredStopAtLevel=1", source_path, url, json.dumps(where), *history]
    output = subprocess.check_output(command, env=os.environ | {"SIDSTREAM_SERVER__TOKEN": TOKEN}, text=True)
    lookup, ranking = map(json.loads, output.splitlines())
    assert lookup["sids"] == [sids[item_id] for item_id in history]
    ranked_ids = {item["item_id"] for item in ranking["items"]} - set(history)
    assert len(ranked_ids) == 5
    # Only the decoded beams can contribute items that the model was trained on.
    assert ranked_ids & set(served.initial_sids)
    for item_id in ranked_ids:
        attributes = json.loads(served.index.read_hash("attributes")[item_id])
        assert attributes["in_stock"]
        assert attributes["price"] < 30


def nest_negations(depth):
    return b'{"prefixes": [[]], "where": %b{"in_stock": true}%b}' % (b'{"$not":' * depth, b"}" * depth)


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_text"),
    [
        ("1/lookup", b"", 400, "invalid request body"),
        ("1/lookup", b'{"item_ids": ["\xff"]}', 400, "invalid request body"),
        ("1/lookup", {}, 400, "missing required field `item_ids`"),
        ("1/lookup", {"item_ids": [7.5]}, 400, "$.item_ids[0]"),
        ("1/lookup", {"item_ids": ["a"] * 10_001}, 400, "10000"),
        ("1/lookup", {"item_ids": ["a" * MAX_REQUEST_BYTES]}, 413, "1,048,576 bytes"),
        ("1/lookup", [b" " * (MAX_REQUEST_BYTES // 2)] * 3, 413, "1,048,576 bytes"),
        ("1/resolve", {"sids": [[1, 2]]}, 400, "has 2 codes, but an SID has 4"),
        ("1/resolve", {"sids": ["sku7"]}, 400, "not an SID"),
        ("1/items", {"prefix": [0] * 5}, 400, "`prefix` has 5 codes"),
        ("1/items", {"after": [0]}, 400, "`after`"),
        ("1/items", {"limit": 1001}, 400, "$.limit"),
        ("1/allowed", {"prefixes": [[1], []]}, 400, "one length"),
        ("1/allowed", {"prefixes": [[0] * 4]}, 400, "below 4"),
        ("1/allowed", {"prefixes": [[2**70]]}, 400, "$.prefixes[0][0]"),
        ("1/allowed", {"prefixes": [[]], "excludes": []}, 400, "unknown field `excludes`"),
        ("1/allowed", {"prefixes": [[]], "where": {"color": "red"}}, 400, "color"),
        ("1/allowed", {"prefixes": [[]], "where": {"price": "low"}}, 400, "price"),
        ("1/allowed", {"prefixes": [[]], "where": {"price": {"$gt": 10**400}}}, 400, "price"),
        ("1/allowed", nest_negations(50), 400, "nest"),
        ("1/allowed", nest_negations(100_000), 400, "nest"),
        ("1/rank", {"history": [], "beams": [{"sid": [0] * 5, "score": 0}]}, 400, "codes"),
        ("1/rank", {"history": [], "beams": [], "where": {"color": "red"}}, 400, "color"),
        ("2/lookup", {"item_ids": []}, 404, "has versions [1]"),
        ("1/search", {}, 404, "/openapi.json"),
        ("1/lookup", None, 405, "/openapi.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_gets_an_error_that_names_the_cause(served, path, body, expected_status, expected_text):
    status, response = served.client.send_request(f"/versions/{path}", body)
    assert status == expected_status, response
    assert expected_text in response["error"]


def test_oversized_headers_close_the_connection(served):
    with socket.create_connection(("127.0.0.1", served.client.port), 30) as connection:
        connection.sendall(b"GET /versions/1 HTTP/1.1\r\nX-Padding: " + b"a" * (64 << 10))
        assert b"headers exceed" in connection.makefile("rb").read()


def test_every_endpoint_requires_the_token_which_is_never_logged(served):
    for authorization in ("", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}\xe9", f"Basic {TOKEN}"):
        for path, body in (("/openapi.json", None), ("/versions/2", None), ("/versions/1/items", {})):
            assert served.client.send_request(path, body, {"Authorization": authorization})[0] == 401
    assert served.client.send_request("/versions/1", headers={"Host": "sidstream-server"})[0] == 200
    assert served.service.get_metric("sidstream_http_errors_total", endpoint="items", status="401") == 5
    assert served.service.get_metric("sidstream_http_request_seconds_count", endpoint="items") >= 5
    assert TOKEN[:-1] not in served.service.log + served.service.http_get("/metrics")[1]


def test_readiness_follows_staleness_while_requests_succeed(served, servers):
    servers.kafka.suspend_process()
    try:
        served.service.wait_for_stall("server.max_staleness_seconds")
        assert served.service.get_metric("sidstream_replica_staleness_seconds", version="1") > 3
        assert served.service.http_get("/healthz")[0] == 200
        assert served.client.call_endpoint("allowed", prefixes=[[]])["codes"][0]
    finally:
        servers.kafka.resume_process()
    served.service.wait_until_ready()


def test_a_retired_version_returns_410_and_the_others_are_still_served(index):
    index.load(ITEM_IDS[:100], VECTORS[:100])
    index.run("delete", "item0")
    index.write_and_crash()
    index.run("compact", "--once", "--force")
    service, client = start_server_process(index, "--version", 1, "--version", 2)
    response = client.call_endpoint("lookup", 2, item_ids=["item0", "item1"], include_deleted=True)
    assert (response["version"], response["sids"][1]) == (2, index.read_sids(2)["item1"])
    assert response["stand_ins"] == ["item0"]
    assert "--trained-on" in client.send_request("/versions/2/rank", {"history": [], "beams": []})[1]["error"]
    for host, expected_status in (("localhost:1", 200), ("[::1]:1", 200), ("localhost.example", 421)):
        assert client.send_request("/versions/1", headers={"Host": host})[0] == expected_status

    index.run("retire", 1)
    wait_until(lambda: client.send_request("/versions/1")[0] == 410)
    assert (client.send_request("/versions/2")[0], service.http_get("/readyz")[0]) == (200, 200)
    assert service.stop() == 0
    process = index.start("serve", "--version", 1, "--port", 0)
    assert process.process.wait(120) == 1
    assert "every served version is retired" in process.log


def test_https(served, tmp_path):
    certificate_path = tmp_path / "server.pem"
    key_path = tmp_path / "server.key"
    options = [
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=server",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *options, "-out", certificate_path, "-keyout", key_path], check=True)
    service, client = start_server_process(
        served.index, "--version", 1, server__ssl_certfile=certificate_path, server__ssl_keyfile=key_path
    )
    context = ssl.create_default_context(cafile=certificate_path)
    with urllib.request.urlopen(f"https://127.0.0.1:{client.port}/versions/1", context=context) as response:
        assert json.load(response)["attributes"] == {"in_stock": "bool", "price": "number"}
    assert service.stop() == 0
