"""A subscriber written from the docs alone. It imports nothing of sidstream, so it is an independent oracle."""

import json
from collections import Counter, defaultdict

_ATTRIBUTE_TYPES = {"bool": bool, "keyword": str, "keywords": list, "number": float}


class InvariantViolation(AssertionError):
    """A documented guarantee is violated."""


def check_invariant(condition, message):
    if not condition:
        raise InvariantViolation(message)


def format_sid(codes):
    return "-".join(map(str, codes))


def assemble_remaps(records, chunks=None, remaps=None):
    """Version -> (its commit record, item -> (old SID, new SID)). Updates the dicts of an earlier call."""
    chunks = {} if chunks is None else chunks
    remaps = {} if remaps is None else remaps
    for record in records:
        message = json.loads(record.value)
        version_chunks = chunks.setdefault(message["to"], {})
        if message["type"] == "chunk":
            check_invariant(
                version_chunks.setdefault(message["number"], message) == message, "a repeated chunk differs"
            )
        elif message["type"] == "commit":
            check_invariant(sorted(version_chunks) == list(range(message["chunks"])), "a remap lacks a chunk")
            sid_pairs = {
                item_id: (old, new) for chunk in version_chunks.values() for item_id, old, new in chunk["items"]
            }
            check_invariant(len(sid_pairs) == message["count"], "a remap has another count than its commit")
            check_invariant(
                remaps.setdefault(message["to"], (message, sid_pairs)) == (message, sid_pairs), "two remaps differ"
            )
    return remaps


class SubscriberView:
    """The state of every version according to the topics, with the invariants checked at each event."""

    def __init__(self, sid_records, remap_records, codebook_sizes, reissue=False):
        self.events = []
        self.remaps = {}
        self.epoch = -1
        self.skipped_count = 0
        self.foreign_record_count = 0
        self.uuid = None
        self._codebook_sizes = codebook_sizes
        self._reissue = reissue
        self.states = {}
        self.live_versions = []
        self.live_items = set()
        self.schema = {}
        # The attributes of each live item that has had an event. Those of a loaded item are only in Redis.
        self.attributes = {}
        # By version: item -> its SID, deleted items too; and SID -> its one owner.
        self.sids = {}
        self.owners = {}
        # The `seq`s after which offsets of the input topic were used again: it was re-created or truncated.
        self.input_reset_seqs = set()
        self._sources = set()
        self._chunks = {}
        self._applied_count = 0
        self.read(sid_records, remap_records)
        # A loaded catalog is announced by its remap alone.
        if 1 in self.remaps:
            commit, sid_pairs = self.remaps[1]
            first_events = {}
            for event in self.events[: commit["seq"]]:
                if event["type"] in ("assigned", "deleted"):
                    first_events.setdefault(event["item_id"], event["type"])
            self.live_items = {
                item_id for item_id in {*sid_pairs, *first_events} if first_events.get(item_id) != "assigned"
            }
        self.apply_events()

    def read(self, sid_records, remap_records):
        """Accept each event once, in order. Duplicates, older epochs and foreign records are skipped."""
        assemble_remaps(remap_records, self._chunks, self.remaps)
        events = self.events
        for record in sid_records:
            uuid = dict(record.headers).get("uuid")
            self.uuid = self.uuid or uuid
            if uuid is None or uuid != self.uuid:
                self.foreign_record_count += 1
                continue
            event = json.loads(record.value)
            if event["type"] == "epoch":
                self.epoch = record.offset
            elif int(dict(record.headers)["epoch"]) < self.epoch:
                self.skipped_count += 1
            elif event["seq"] <= len(events):
                check_invariant(event == events[event["seq"] - 1], f"a repeat differs: {event}")
                self.skipped_count += 1
            else:
                check_invariant(event["seq"] == len(events) + 1, f"a gap before {event}")
                events.append(event)

    def apply_events(self):
        """Apply the events read since the last call. The remap of every live version must have been read."""
        remapped_at = defaultdict(list)
        for version, (commit, sid_pairs) in self.remaps.items():
            remapped_at[commit["seq"]].append((version, commit["from"], sid_pairs))
        for event in self.events[self._applied_count :]:
            if event["seq"] - 1 in self.input_reset_seqs:
                self._sources.clear()
            getattr(self, f"_apply_{event['type']}")(event)
            for remap in remapped_at.get(event["seq"], ()):
                self._apply_remap(*remap)
        self._applied_count = len(self.events)

    def get_live_sids(self, version):
        return {item_id: self.sids[version].get(item_id) for item_id in self.live_items}

    def check_redis(self, read_hash, threshold):
        """`read_hash(name)` returns a public hash, such as `v1:items`, as text."""
        check_invariant(
            read_hash("versions") == {str(version): state for version, state in self.states.items()}, "versions differ"
        )
        stored = {item_id: json.loads(text) for item_id, text in read_hash("attributes").items()}
        check_invariant(stored.keys() <= self.live_items, "an item that is not live has attributes in Redis")
        check_invariant(all(stored.values()), "Redis has an empty set of attributes")
        differing = [item_id for item_id, values in self.attributes.items() if stored.get(item_id, {}) != values]
        check_invariant(not differing, f"Redis and the SID topic differ on the attributes of {differing[:4]}")
        for version in self.states:
            items, sids, clusters = (read_hash(f"v{version}:{kind}") for kind in ("items", "sids", "clusters"))
            if version not in self.live_versions:
                check_invariant(not (items or sids or clusters), f"retired version {version} is still in Redis")
                continue
            expected = {item_id: sid and format_sid(sid) for item_id, sid in self.get_live_sids(version).items()}
            differing = list(set(items.items()) ^ set(expected.items()))
            check_invariant(not differing, f"version {version}: Redis and the topics differ on {differing[:4]}")
            check_invariant(
                all(sids.get(sid) == item_id for item_id, sid in items.items()), "an SID does not resolve back"
            )
            check_invariant(self._reissue or len(sids) == len(items), "an SID of no live item resolves")
            counts = [int(count) for count in clusters.values()]
            check_invariant(sum(counts) == len(items), f"version {version}: the counters do not add up")
            check_invariant(max(counts, default=0) <= threshold, f"version {version}: a cluster is past the threshold")

    def _record_owner(self, version, item_id, sid, is_move=False):
        check_invariant(len(sid) == len(self._codebook_sizes), f"{sid} has the wrong length")
        check_invariant(
            all(0 <= code < size for code, size in zip(sid, self._codebook_sizes, strict=True)),
            f"{sid} is out of range",
        )
        owner = self.owners[version].setdefault(tuple(sid), item_id)
        check_invariant(owner == item_id, f"version {version}: {sid} was issued to {owner!r} and to {item_id!r}")
        current_sid = self.sids[version].get(item_id, sid)
        check_invariant(
            is_move or current_sid == sid, f"version {version}: {item_id!r} changed from {current_sid} to {sid}"
        )
        self.sids[version][item_id] = sid

    def _apply_item_event(self, event):
        check_invariant(tuple(event["source"]) not in self._sources, f"one input took effect twice: {event}")
        self._sources.add(tuple(event["source"]))
        check_invariant(sorted(map(int, event["sids"])) == self.live_versions, f"not every live version is in {event}")
        for version, sid in event["sids"].items():
            self._record_owner(int(version), event["item_id"], sid)

    def _apply_assigned(self, event):
        check_invariant(event["item_id"] not in self.live_items, f"a live item was assigned again: {event}")
        self._apply_item_event(event)
        self.live_items.add(event["item_id"])
        self._set_attributes(event)

    def _apply_deleted(self, event):
        check_invariant(event["item_id"] in self.live_items, f"an item that was not live was deleted: {event}")
        self._apply_item_event(event)
        self.live_items.remove(event["item_id"])
        self.attributes.pop(event["item_id"], None)

    def _apply_attributes(self, event):
        check_invariant(event["item_id"] in self.live_items, f"an item that was not live got attributes: {event}")
        check_invariant(event["attributes"] != self.attributes.get(event["item_id"]), f"nothing changed: {event}")
        self._set_attributes(event)

    def _set_attributes(self, event):
        values = self.attributes[event["item_id"]] = event.get("attributes", {})
        check_invariant(
            all(type(value) is _ATTRIBUTE_TYPES.get(self.schema.get(name)) for name, value in values.items()),
            f"an attribute is undeclared or has the wrong type: {event}",
        )

    def _apply_schema(self, event):
        check_invariant(self.schema.items() < event["attributes"].items(), f"the schema did not grow: {event}")
        self.schema = event["attributes"]

    def _apply_split(self, event):
        check_invariant(set(event["items"]) <= self.live_items, f"a split moves items that are not live: {event}")
        check_invariant(max(Counter(event["items"]).values()) == 1, f"a split names an item twice: {event}")

    def _apply_moved(self, event):
        check_invariant(self._reissue, f"an SID was re-issued: {event}")
        self._record_owner(event["version"], event["item_id"], event["from"])
        self._record_owner(event["version"], event["item_id"], event["to"], is_move=True)

    def _apply_version(self, event):
        check_invariant(self.states.get(event["version"]) != "retired", f"a retired version came back: {event}")
        self.states[event["version"]] = event["state"]
        self.live_versions = sorted(version for version, state in self.states.items() if state != "retired")
        self.sids.setdefault(event["version"], {})
        self.owners.setdefault(event["version"], {})
        check_invariant(list(self.states.values()).count("active") <= 1, "two versions are active")

    def _apply_remap(self, version, base, sid_pairs):
        if version in self.live_versions:
            check_invariant(
                sid_pairs.keys() == self.live_items, f"the remap of version {version} is not of the live items"
            )
        for item_id, (old, new) in sid_pairs.items():
            self._record_owner(version, item_id, new)
            if base in self.live_versions:
                check_invariant(
                    old == self.sids[base].get(item_id, old), f"the remap has a wrong old SID for {item_id!r}"
                )


def check_index(index, threshold=32, reissue=False):
    """Check the invariants of an idle Deployment, and return the view."""
    view = SubscriberView(
        index.read_records("sids"), index.read_records("remaps"), index.settings.index.codebook_sizes, reissue
    )
    view.check_redis(index.read_hash, threshold)
    return view
