"""`sidstream drop`: delete an index's topics, files and keys."""

import math
from dataclasses import dataclass

from sidstream.errors import InvalidInput, NeedsOperator
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import Backends
from sidstream.storage import segments
from sidstream.storage.lease import Lease
from sidstream.writer.loop import hold_lease
from sidstream.writer.takeover import find_index

# Manifests are deleted last, so that a rerun after an interruption can still read `created_topics`.
_DIRECTORIES = (segments.SEGMENTS, segments.REMAPS, segments.MANIFESTS)


@dataclass(frozen=True)
class IndexResources:
    """The names of an index's topics, files and keys. sidstream did not create `external_topics`, and keeps them."""

    uuid: str
    owned_topics: list[str]
    external_topics: list[str]
    files: list[str]
    keys: list[bytes]


def list_resources(backends: Backends) -> IndexResources:
    store = backends.store
    storage = backends.storage
    header = store.find_header()
    # After a loss of storage or an interrupted drop, the index may exist only in Redis.
    manifest = find_index(backends, header) if segments.list_manifests(storage) else None
    uuid = manifest.spec.uuid if manifest else store.require_header(header).spec.uuid
    created_topics = manifest.created_topics if manifest else {}
    topics = dict.fromkeys([*backends.settings.topics, *created_topics])
    topic_ids = {name: info.id for name in topics if (info := backends.broker.describe_topic(name))}
    # A different topic id means that the topic was recreated, or that this is another cluster.
    owned_topics = [name for name, topic_id in topic_ids.items() if topic_id and created_topics.get(name) == topic_id]
    return IndexResources(
        uuid,
        owned_topics,
        [name for name in topic_ids if name not in owned_topics],
        [name for directory in _DIRECTORIES for name in storage.list_names(directory)],
        store.list_keys(),
    )


def drop_index(backends: Backends, uuid: str) -> IndexResources:
    """Delete the index, and return its resources. Safe to rerun after an interruption.

    Raises:
        InvalidInput: if another process holds the lease.
        NeedsOperator: if the index's UUID is not `uuid`.
    """
    store = backends.store
    lease = Lease(store, backends.settings.writer.lease_seconds)
    if not lease.acquire():
        raise InvalidInput(f"a writer is running on index {store.index!r}; stop it and its standbys first")
    health = WriterMetrics(store.index).health
    with hold_lease(lease, backends.create_workers(health), health):
        resources = list_resources(backends)
        if resources.uuid != uuid:
            raise NeedsOperator(f"index {store.index!r} was recreated concurrently; nothing was removed")
        for topic in resources.owned_topics:
            backends.broker.delete_topic(topic)
        backends.storage.delete_partial_writes(math.inf)
        for name in resources.files:
            backends.storage.delete(name)
        store.delete_keys(resources.keys)
    return resources
