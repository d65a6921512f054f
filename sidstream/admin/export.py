"""`export --where` and `export --follow`: the exports that need a trie or a replica."""

import threading
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.client.replica import Replica
from sidstream.core.arrays import Mask
from sidstream.errors import InvalidInput, NoSuchIndex, Unavailable
from sidstream.files.export.directory import EmptyCatalog, write_export
from sidstream.files.export.options import ExportOptions
from sidstream.files.export.series import ExportSeries
from sidstream.files.sid_table import SidTable
from sidstream.observability.logging import log
from sidstream.serde.sid import Sid
from sidstream.storage.model import IndexSpec
lazy from sidstream.client.trie.trie import Trie

# One `where` expression for each --where.
Filters = Sequence[Mapping[str, Any]]


def filter_table(table: SidTable, filters: Filters) -> Mask | None:
    """Return a mask [filters, items] of the items that pass each expression, or None if `filters` is empty."""
    if not filters:
        return None
    assert table.codebook_sizes is not None
    trie = Trie.from_sids(table.item_ids, table.sids, table.codebook_sizes, table.attributes, table.attribute_schema)
    return _compute_filter_masks(trie, table.item_ids, filters)


def _compute_filter_masks(trie: Trie, item_ids: list[str], filters: Filters) -> Mask:
    filtered = trie.filtered(len(filters), where=list(filters))
    id_array = pa.array(item_ids, pa.large_string())
    id_sets = (pa.array(filtered.items_under((), index), id_array.type) for index in range(len(filters)))
    return np.stack([pc.is_in(id_array, id_set).to_numpy(zero_copy_only=False) for id_set in id_sets])


class ExportFollower:
    """Publishes the items of `replica`, which nothing else may poll, to `series` whenever they change.

    Raises:
        InvalidInput: if `series` has exports of another index or version, whose SIDs mean other items.
    """

    def __init__(
        self,
        replica: Replica,
        spec: IndexSpec,
        series: ExportSeries,
        formats: Sequence[str],
        options: ExportOptions,
        filters: Filters,
    ) -> None:
        previous = series.read_latest_manifest()
        if previous and (previous["uuid"], previous["version"]) != (spec.uuid, replica.version):
            raise InvalidInput(
                f"the output directory has exports of version {previous['version']} of index {previous['index']} "
                f"({previous['uuid']}), and an engine that reloads from it needs those SIDs; choose another directory"
            )
        self._replica = replica
        self._spec = spec
        self._series = series
        self._formats = formats
        self._options = options
        self._filters = filters
        self._checked_seq: int | None = None
        # For each filter, the items of the latest export.
        self._published_items: list[dict[str, Sid]] | None = None

    def run(self, interval_seconds: float, shutdown_event: threading.Event) -> None:
        """Publish at once, and then check every `interval_seconds` until `shutdown_event` is set.

        After the first export, an outage, a failed write or an empty catalog is logged and retried.

        Raises:
            RetiredVersion, NeedsOperator: if the replica has failed.
        """
        self.publish_changes()
        while not shutdown_event.wait(interval_seconds):
            try:
                self.publish_changes()
            except (Unavailable, NoSuchIndex, EmptyCatalog, OSError) as error:
                log.error("the export is stale, retrying", error=str(error), seq=self._checked_seq)

    def publish_changes(self) -> bool:
        """Catch up, and publish unless the exported items are unchanged. Return whether an export was published."""
        replica = self._replica
        replica.catch_up()
        if replica.seq == self._checked_seq:
            return False
        items = replica.items
        masks = _compute_filter_masks(replica.trie(), list(items), self._filters) if self._filters else None
        selections = [dict(items)] if masks is None else [dict(compress(items.items(), mask)) for mask in masks]
        has_changed = selections != self._published_items
        if has_changed:
            # A publication that fails may already be visible.
            self._published_items = None
            self._publish_items(items, masks)
            self._published_items = selections
        self._checked_seq = replica.seq
        return has_changed

    def _publish_items(self, items: Mapping[str, Sid], masks: Mask | None) -> None:
        spec = self._spec
        table = SidTable(
            list(items),
            np.array(list(items.values()), np.int32).reshape(-1, len(spec.codebook_sizes)),
            tuple(spec.codebook_sizes),
            model=spec.model,
            version=self._replica.version,
            seq=self._replica.seq,
            is_partial=True,
        )
        metadata = {"index": spec.name, "uuid": spec.uuid, "where": list(self._filters)}
        with self._series.publish_directory() as directory:
            manifest = write_export(
                table, directory, self._formats, metadata, options=self._options, filter_masks=masks
            )
        log.info("published an export", seq=table.seq, item_count=manifest["count"])
