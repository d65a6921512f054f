"""Requests to `sidstream serve` during catalog changes, a leader kill and a Kafka freeze.

python -m tests.server.load SECONDS

Afterwards the SID topic is replayed, and each response is compared with a brute-force result at its `seq`.
"""

import argparse
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sidstream.errors import Unavailable
from sidstream.kafka.broker import read_range
from sidstream.serde import events
from sidstream.serde.events import Cursor, EventSequencer
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids
from tests.server.client import start_server_process
from tests.servers import Servers

ATTRIBUTES = "in_stock=bool,price=number"
ITEM_IDS = make_item_ids(400)
VECTORS, _ = make_blobs(len(ITEM_IDS), group_count=6)
INITIAL_COUNT = 250


def send_changes(producer, rng):
    """Add or revive 5 items, delete 2, and change the attributes of 20."""

    def sample_attributes(count):
        return {"in_stock": [rng.random() < 0.7 for _ in range(count)], "price": rng.choices(range(100), k=count)}

    rows = rng.sample(range(len(ITEM_IDS)), 5)
    producer.send([ITEM_IDS[row] for row in rows], VECTORS[rows], attributes=sample_attributes(5))
    producer.delete(rng.sample(ITEM_IDS, 2))
    producer.update(rng.sample(ITEM_IDS, 20), attributes=sample_attributes(20))


def sample_request(rng, known_sids):
    """Return a random (endpoint name, request body)."""
    sids = rng.sample(known_sids, 30)
    depth = rng.randrange(4)
    low_price = rng.randrange(60)
    where = {"in_stock": True, "price": {"$gte": low_price, "$lt": low_price + 40}}
    filters = {"exclude": rng.sample(ITEM_IDS, 20), **({"where": where} if rng.random() < 0.8 else {})}
    bodies = {
        "lookup": {"item_ids": rng.sample(ITEM_IDS, 30), "include_attributes": True},
        "resolve": {"sids": sids},
        "items": {"prefix": sids[0][: depth // 2], "limit": 1000, **filters},
        "allowed": {"prefixes": [sid[:depth] for sid in sids], **filters},
        "rank": {
            "history": rng.sample(ITEM_IDS, 5),
            "beams": [{"sid": sid[: 3 + depth % 2], "score": -rng.random()} for sid in sids],
            **filters,
        },
    }
    return rng.choice(list(bodies.items()))


def check_response(name, request, response, sids, attributes):
    """Assert that `response` is correct for the live items `sids` and their `attributes`."""

    def is_eligible(item_id):
        values = attributes.get(item_id, {})
        if "where" in request:
            bounds = request["where"]["price"]
            if not (values.get("in_stock") and bounds["$gte"] <= values.get("price", -1) < bounds["$lt"]):
                return False
        return item_id not in request.get("exclude", ())

    eligible = sorted((sid, item_id) for item_id, sid in sids.items() if is_eligible(item_id))

    def select_under(prefix):
        return [(sid, item_id) for sid, item_id in eligible if sid[: len(prefix)] == prefix]

    match name:
        case "lookup":
            assert response["sids"] == list(map(sids.get, request["item_ids"]))
            assert response["attributes"] == [attributes.get(i, {}) if i in sids else None for i in request["item_ids"]]
        case "resolve":
            owners = {tuple(sid): item_id for sid, item_id in eligible}
            assert response["item_ids"] == [owners.get(tuple(sid)) for sid in request["sids"]]
        case "items":
            assert [(item["sid"], item["item_id"]) for item in response["items"]] == select_under(request["prefix"])
        case "allowed":
            expected = [sorted({sid[len(prefix)] for sid, _ in select_under(prefix)}) for prefix in request["prefixes"]]
            assert response["codes"] == expected
        case "rank":
            assert {item["item_id"] for item in response["items"]} <= {item_id for _, item_id in eligible}
            assert response["items"] or not any(select_under(beam["sid"]) for beam in request["beams"])


def check_exchanges(index, initial_sids, exchanges):
    """Check each (endpoint name, request, response), which must be in `seq` order, against the SID topic."""
    backends = index.open_backends()
    topic = index.get_topic("sids")
    records = read_range(backends.broker, topic, {0: 0}, backends.broker.describe_topic(topic).end_offsets)
    sequencer = EventSequencer(backends.store.get_header().spec.uuid, Cursor())
    sids = dict(initial_sids)
    attributes = {}
    for name, request, response in exchanges:
        while sequencer.seq < response["seq"]:
            match event := sequencer.accept(next(records)):
                case events.Assigned():
                    sids[event.item_id] = list(event.sids[1])
                    attributes[event.item_id] = event.attributes
                case events.AttributesChanged():
                    attributes[event.item_id] = event.attributes
                case events.Deleted():
                    del sids[event.item_id]
        assert sequencer.seq == response["seq"], "seq decreased"
        check_response(name, request, response, sids, attributes)
    records.close()


def run_load(servers, index, seconds, requests_per_second):
    index.update_settings(index__attributes=ATTRIBUTES)
    index.load(ITEM_IDS[:INITIAL_COUNT], VECTORS[:INITIAL_COUNT])
    initial_sids = index.read_sids()
    index.run("export", "-o", index.directory / "export")
    leader = index.start_daemon()
    index.start_daemon()
    freeze_seconds = min(seconds / 6, 60)
    service, client = start_server_process(
        index,
        *("--version", 1, "--trained-on", index.directory / "export"),
        server__max_staleness_seconds=max(freeze_seconds / 2, 2),
    )
    print(f"Running for {seconds:g} s", flush=True)
    is_finished = threading.Event()

    def change_catalog():
        rng = random.Random(0)
        while not is_finished.wait(0.2):
            with suppress(Unavailable):
                send_changes(index.producer, rng)

    def inject_faults():
        """Return the statuses of /readyz: before the freeze, and at its end."""
        is_finished.wait(seconds / 4)
        leader.kill()
        is_finished.wait(seconds / 4)
        status_before = service.http_get("/readyz")[0]
        servers.kafka.suspend_process()
        try:
            is_finished.wait(freeze_seconds)
            return status_before, service.http_get("/readyz")[0]
        finally:
            servers.kafka.resume_process()

    rng = random.Random(1)
    known_sids = list(initial_sids.values())
    exchanges = []
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(2) as pool:
        changes = pool.submit(change_catalog)
        faults = pool.submit(inject_faults)
        try:
            while time.monotonic() < deadline:
                name, request = sample_request(rng, known_sids)
                exchanges.append((name, request, client.call_endpoint(name, **request)))
                time.sleep(1 / requests_per_second)
        finally:
            is_finished.set()
    changes.result()
    check_exchanges(index, initial_sids, exchanges)
    seqs = [response["seq"] for _, _, response in exchanges]
    print(f"{len(exchanges):,} responses, all with status 200 and correct: {dict(Counter(e[0] for e in exchanges))}")
    print(f"{len(set(seqs)):,} distinct seqs, up to {seqs[-1]:,}; a freeze of {freeze_seconds:g} s")
    assert seqs[-1] > seqs[-len(seqs) // 10], "the replica did not resume"
    assert (*faults.result(), service.http_get("/readyz")[0]) == (200, 503, 200)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, help="The duration of the load, at least 60.")
    parser.add_argument("--requests-per-second", type=float, default=20)
    arguments = parser.parse_args()
    with Servers() as servers, Deployment(servers.environment, servers.directory) as index:
        run_load(servers, index, arguments.seconds, arguments.requests_per_second)


if __name__ == "__main__":
    main()
