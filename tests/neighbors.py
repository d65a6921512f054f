"""Check the `neighbours` hash against the expected contents, derived from the events alone."""

import json

from tests.subscriber import check_invariant


def check_neighbors(view, actual):
    """`actual` is the `neighbours` hash, decoded as text."""
    expected = {}
    assigned_seqs = {}
    live_since_seqs = {}
    for event in view.events:
        item_id = event.get("item_id")
        if event["type"] == "assigned":
            expected[item_id] = event.get("neighbours", [])
            assigned_seqs[item_id] = event["seq"]
        elif event["type"] == "deleted":
            expected = {
                owner: [pair for pair in pairs if pair[0] != item_id]
                for owner, pairs in expected.items()
                if owner != item_id
            }
        elif event["type"] == "version":
            live_since_seqs.setdefault(event["version"], event["seq"])
    for item_id, encoded in actual.items():
        check_invariant(json.loads(encoded) == expected.get(item_id), f"{item_id!r} has the wrong neighbors: {encoded}")
    oldest_seq = min(live_since_seqs[version] for version in view.live_versions)
    for item_id, pairs in expected.items():
        check_invariant(
            not pairs or item_id in actual or assigned_seqs[item_id] < oldest_seq, f"{item_id!r} has lost its neighbors"
        )
