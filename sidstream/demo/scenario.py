"""The steps of the demo and their output."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from sidstream.admin.load import load_index
from sidstream.admin.verify import verify_index
from sidstream.client.client import Client
from sidstream.client.producer import Producer
from sidstream.compactor.worker import Compactor
from sidstream.demo.catalog import DemoCatalog
from sidstream.demo.stack import DemoStack
from sidstream.errors import Unavailable
from sidstream.extras import MissingExtra, require_extra
from sidstream.observability.metrics import CompactorMetrics
from sidstream.runtime.backends import Backends
from sidstream.serde import events
from sidstream.serde.events import Cursor, EventSequencer
from sidstream.serde.sid import Sid, format_sid, parse_stored_sids
from sidstream.server.metrics import ServerMetrics
from sidstream.settings import ServerSettings
from sidstream.storage import segments
lazy from sidstream.server.service import start_server

# The mock broker retains only a few MB, so items are sent in smaller chunks.
_CHUNK_BYTES = 1 << 20
_CHUNK_TIMEOUT_SECONDS = 120
_EXAMPLE_COUNT = 3


class DemoScenario:
    """Runs a load, streaming, lookups, HTTP requests and a compaction on a catalog, and prints the results."""

    def __init__(self, stack: DemoStack, backends: Backends, catalog: DemoCatalog, echo: Callable[[str], None]) -> None:
        self._stack = stack
        self._backends = backends
        self._catalog = catalog
        self._echo = echo
        self._titles = dict(zip(catalog.item_ids, catalog.titles, strict=True))
        self._assigned_events: list[events.Assigned] = []
        self._split_events: list[events.Split] = []

    def run(self) -> None:
        catalog = self._catalog
        initial_count = catalog.initial_count
        echo = self._echo
        echo(f"\n1. Loading {initial_count:,} items as version 1. The first run takes longer, to compile.")
        load_index(self._backends, catalog.item_ids[:initial_count], catalog.vectors[:initial_count])
        echo(f"\n2. Streaming {len(catalog.item_ids) - initial_count:,} more through Kafka to the daemon.")
        self._stack.daemon.start()
        self._stream_items()
        echo(f"   Each gets a Semantic ID (SID), and an event on {self._backends.settings.get_topic('sids')}:")
        echo(f"   {events.encode_event(self._assigned_events[0]).decode()}")
        self._show_prefixes()
        self._show_split()
        self._show_lookup()
        self._show_ranker()
        self._show_server()
        self._show_compaction()
        problems = verify_index(self._backends, check_topic=False).problems
        if problems:
            raise Unavailable(f"verify failed: {problems[0]}")
        echo("\n9. Verified: every SID is unique and in range, and Redis agrees with storage.")

    def _stream_items(self) -> None:
        backends = self._backends
        catalog = self._catalog
        chunk_size = min(max(_CHUNK_BYTES // (4 * catalog.vectors.shape[1]), 1), 2000)
        sequencer = EventSequencer(backends.store.get_header().spec.uuid, Cursor())
        consumer = backends.broker.create_consumer(backends.settings.get_topic("sids"))
        with closing(consumer), Producer.from_settings(backends.settings) as producer:
            consumer.seek({0: 0})
            for start in range(catalog.initial_count, len(catalog.item_ids), chunk_size):
                item_ids = catalog.item_ids[start : start + chunk_size]
                producer.send(item_ids, catalog.vectors[start : start + chunk_size])
                expected_count = len(self._assigned_events) + len(item_ids)
                deadline = time.monotonic() + _CHUNK_TIMEOUT_SECONDS
                while (
                    len(self._assigned_events) < expected_count
                    or sequencer.seq < backends.store.get_header().commit_state.seq
                ):
                    self._stack.check_daemon()
                    if time.monotonic() > deadline:
                        raise Unavailable(f"the daemon is stalled: {backends.store.get_header().stall}")
                    for event in map(sequencer.accept, consumer.poll(5000, 0.1)):
                        if isinstance(event, events.Assigned):
                            self._assigned_events.append(event)
                        elif isinstance(event, events.Split):
                            self._split_events.append(event)

    def _show_prefixes(self) -> None:
        self._echo("\n3. The more alike two items are, the longer the prefix they share (* streamed):")
        store = self._backends.store
        streamed_ids = {event.item_id for event in self._assigned_events}
        members: dict[Sid, dict[Sid, str]] = defaultdict(dict)
        for page in store.scan_hash(store.keys.get_version_keys(1).items):
            for field, sid in zip(page, parse_stored_sids(list(page.values())), strict=True):
                members[sid[:-1]][sid] = field.decode()
        prefixes = list(dict.fromkeys(event.sids[1][:-1] for event in self._assigned_events))
        for prefix in _select_example_prefixes([p for p in prefixes if len(members[p]) >= _EXAMPLE_COUNT] or prefixes):
            entries = sorted(members[prefix].items(), key=lambda entry: (entry[1] in streamed_ids, entry))
            for sid, item_id in entries[:-1][: _EXAMPLE_COUNT - 1] + entries[-1:]:
                marker = "*" if item_id in streamed_ids else " "
                self._echo(f"   {format_sid(sid):<16}{marker} {self._titles[item_id]}")

    def _show_split(self) -> None:
        threshold = self._backends.settings.index.split_threshold
        if not self._split_events:
            self._echo(f"\n4. No cluster grew past {threshold} items, so none had to split.")
            return
        split = self._split_events[0]
        old_text = format_sid(split.old)
        new_text = format_sid(split.new)
        self._echo(f"\n4. Cluster {old_text} grew past {threshold} items and split. No SID changed.")
        self._echo(
            f"   {len(split.items)} items, such as {self._titles[split.items[-1]]!r}, "
            f"now form cluster {new_text}, whose new items get that prefix."
        )

    def _show_lookup(self) -> None:
        store = self._backends.store
        item_id = self._assigned_events[0].item_id
        keys = store.keys.get_version_keys(1)
        sid = store.execute_command("HGET", keys.items, item_id).decode()
        self._echo("\n5. Any Redis client can look SIDs up, both ways:")
        self._echo(f"   HGET {keys.items} {item_id}  ->  {sid}")
        self._echo(f"   HGET {keys.sids} {sid}  ->  {store.execute_command('HGET', keys.sids, sid).decode()}")

    def _show_ranker(self) -> None:
        initial_ids = self._catalog.item_ids[: self._catalog.initial_count]
        echo = self._echo
        echo("\n6. A model trained on the loaded items has never seen the streamed ones, so a ranker adds them.")
        if not initial_ids:
            echo("   No item was loaded, so there is no history to rank for.")
            return
        with Client.from_settings(self._backends.settings) as client, client.subscribe(1) as replica:
            ranked = replica.ranker(trained_on=initial_ids).rank(history=initial_ids[:1], beams=[], k=_EXAMPLE_COUNT)
        echo(f"   The demo has no model, so this is from a history alone. After {self._titles[initial_ids[0]]!r}:")
        for item_id, score in ranked:
            echo(f"   {score:<16.2f}* {self._titles[item_id]}")
        if not ranked:
            echo("   No streamed item is near it.")

    def _show_server(self) -> None:
        echo = self._echo
        echo("\n7. `sidstream serve` lets any language look up, decode and rank. Here a filter excludes one item:")
        settings = self._backends.settings.model_copy(update={"server": ServerSettings(port=0)})
        metrics = ServerMetrics(settings.index.name, settings.server.max_staleness_seconds)
        try:
            with require_extra("serve"):
                server_context = start_server(settings, {1: None}, metrics)
        except MissingExtra as error:
            echo(f"   Skipped, because {error}")
            return
        item_id = self._assigned_events[0].item_id
        prefix = self._assigned_events[0].sids[1][:-1]
        requests: list[tuple[str, object]] = [
            ("lookup", {"item_ids": [item_id]}),
            ("allowed", {"prefixes": [prefix]}),
            ("allowed", {"prefixes": [prefix], "exclude": [item_id]}),
        ]
        with server_context as server, closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
            for name, body in requests:
                connection.request("POST", f"/versions/1/{name}", body_text := json.dumps(body))
                echo(f"   POST /versions/1/{name} {body_text}\n     ->  {connection.getresponse().read().decode()}")

    def _show_compaction(self) -> None:
        backends = self._backends
        echo = self._echo
        echo("\n8. Compaction rebuilds the hierarchy as a new version, while the daemon runs.")
        outcome = Compactor(backends, CompactorMetrics(backends.settings.index.name)).compact()
        remap = outcome.version and backends.store.get_header().lifecycle.versions[outcome.version].remap
        build = outcome.build
        if not remap or build is None or build.churn is None:
            echo(f"   It published nothing: {outcome.detail}.")
            return
        echo(f"   Version {outcome.version} is active. Version 1 stays live, for models trained on it.")
        echo(f"   Cluster silhouette: {build.silhouette_before:.3f} before, {build.silhouette_after:.3f} after.")
        echo(
            f"   {1 - build.churn[-1]:.0%} of items keep their SID. "
            f"The remap, on {backends.settings.get_topic('remaps')}, has the changes:"
        )
        rows = segments.read_file(backends.storage, remap.file).slice(0, 10_000).to_pylist()
        for row in [row for row in rows if row["old_sid"] != row["new_sid"]][:_EXAMPLE_COUNT]:
            old_text = format_sid(row["old_sid"])
            new_text = format_sid(row["new_sid"])
            echo(f"   {old_text:<16}->  {new_text:<17}{self._titles[row['item_id']]}")


def _select_example_prefixes(prefixes: list[Sid]) -> list[Sid]:
    """Return one prefix, the one that shares the most codes with it, and the one that shares the fewest."""
    first_code_counts = Counter(prefix[0] for prefix in prefixes)
    first = next((prefix for prefix in prefixes if first_code_counts[prefix[0]] > 1), prefixes[0])
    others = sorted((p for p in prefixes if p != first), key=lambda p: (p[0] != first[0], p[:2] != first[:2]))
    return [first, *others[:1], *others[1:][-1:]]
