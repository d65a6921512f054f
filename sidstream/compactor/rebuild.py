"""Rebuilds the hierarchy from a snapshot of the index, and applies the quality gate to the result."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.build import CollaborativeEmbeddings, PreviousVersion, Progress, rebuild
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.layout import Layout
from sidstream.errors import InvalidInput, NeedsOperator
from sidstream.executors.datasets import create_segment_dataset
from sidstream.executors.factory import get_build_options, open_executor, read_configured_interactions
from sidstream.files.read.interactions.reader import MatchedInteractions
from sidstream.observability.logging import log
from sidstream.quality.gate import compute_gate_silhouettes
from sidstream.quality.metrics import compute_churn
from sidstream.runtime.build_stage import build_stage
from sidstream.settings import CompactionSettings, Settings
from sidstream.storage.model import BuildInfo
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.snapshot import Snapshot


@dataclass(frozen=True)
class CompactionResult:
    kind: Literal["published", "unchanged", "dropped", "superseded"]
    detail: str
    version: int | None = None
    build: BuildInfo | None = None


@dataclass(frozen=True)
class Candidate:
    """New SIDs for the items at `rows`, which have passed the quality gate."""

    rows: Ints
    layout: Layout
    build: BuildInfo


@build_stage()
def build_candidate(
    settings: Settings,
    storage: ObjectStore,
    clock: Callable[[], float],
    snapshot: Snapshot,
    fresh: bool,
    force: bool,
    progress: Progress | None,
    require_gain: bool,
) -> Candidate | CompactionResult:
    """Rebuild with a warm start from the active version. See `Compactor.compact` for the options.

    Returns:
        The candidate, or a result that says why there is nothing to publish.

    Raises:
        NeedsOperator: if `build.interactions` cannot be read.
    """
    lifecycle = snapshot.lifecycle
    commit_state = snapshot.commit_state
    base_id = lifecycle.active
    if base_id is None or not commit_state.live_items:
        return CompactionResult("unchanged", "the index has no items")
    newest_id = lifecycle.live[-1]
    if commit_state.change_count == lifecycle.versions[newest_id].build.changes and not (fresh or force):
        if settings.build.interactions is None:
            return CompactionResult("unchanged", f"nothing has changed since version {newest_id} was built")
        # Only the interactions can have changed, and they may not have.
        require_gain = True

    start_time = clock()
    base_build = lifecycle.versions[base_id].build
    old = snapshot.read_live_assignments(base_id)
    matched = (
        _read_interactions(settings, snapshot.items.get_item_ids(old.rows)) if settings.build.interactions else None
    )
    is_streamed = snapshot.items.changed_at[old.rows] > base_build.changes
    options = replace(
        get_build_options(settings),
        codebook_sizes=snapshot.spec.codebook_sizes,
        split_threshold=commit_state.split_threshold,
    )
    codebooks = snapshot.read_codebooks(base_id)
    previous = PreviousVersion(old.sids, old.clusters, is_streamed, codebooks, base_build.behavioural)
    if matched and not (previous.uses_interactions or fresh):
        log.warning("the active version had no interactions; most of their gain needs `compact --once --fresh`")
    with open_executor(settings, len(old), snapshot.spec.dimension) as executor:
        dataset = create_segment_dataset(storage, snapshot, old.rows, executor, settings.build.shard_items)
        collaborative = CollaborativeEmbeddings.from_interactions(dataset, matched.interactions) if matched else None
        try:
            layout = rebuild(dataset, previous, options, fresh, progress, collaborative)
        except InvalidInput as error:
            return CompactionResult("dropped", str(error))
        labelings = [encode_labels(codes).astype(np.int32) for codes in (old.clusters, layout.sids[:, :-1])]
        # Both versions are scored on the vectors that this rebuild clustered.
        before, after = compute_gate_silhouettes(dataset, labelings, collaborative.vectors if collaborative else None)
    weights = collaborative.interaction_counts if collaborative else None
    build = BuildInfo(
        id=secrets.token_hex(8),
        base=base_id,
        changes=commit_state.change_count,
        items=len(old),
        clusters=int(labelings[1].max()) + 1,
        seconds=clock() - start_time,
        churn=compute_churn(old.sids, layout.sids),
        silhouette_before=before,
        silhouette_after=after,
        behavioural=layout.uses_interactions,
        interactions=matched.get_counts() if matched else None,
        traffic_churn=compute_churn(old.sids, layout.sids, weights) if collaborative else None,
    )
    rejection = None
    if not force:
        gated_churn = 0.0
        if not fresh and options.method == "ward":
            # The SIDs of streamed items are provisional, so the gate does not count their changes.
            gated_churn = compute_churn(old.sids, np.where(is_streamed[:, None], old.sids, layout.sids), weights)[-1]
        rejection = _apply_quality_gate(settings.compaction, snapshot, build, gated_churn, require_gain)
    return rejection or Candidate(old.rows, layout, build)


def _apply_quality_gate(
    settings: CompactionSettings, snapshot: Snapshot, build: BuildInfo, churn: float, require_gain: bool
) -> CompactionResult | None:
    """Return the reason not to publish `build`, if any. `churn` is compared with `max_churn_without_gain`."""
    base_id = build.base or 0
    before = build.silhouette_before or 0
    after = build.silhouette_after or 0
    # Even with identical SIDs, a new version reclaims the SIDs and the memory of deleted items.
    reclaimed_count = snapshot.commit_state.usage[base_id].issued - build.items
    reclaims_capacity = reclaimed_count > min(build.items, (snapshot.spec.capacity - build.items) // 2)
    scores = f"{after:.4f}, against {before:.4f} for version {base_id}"
    if not any(build.churn or ()) and not reclaims_capacity:
        return CompactionResult("unchanged", f"the rebuild gave every item the SID that it has in version {base_id}")
    is_gain_small = after < before + settings.min_silhouette_gain and not reclaims_capacity
    if require_gain and is_gain_small:
        return CompactionResult("unchanged", f"the rebuild gains too little: its silhouette is {scores}", build=build)
    if after < before - settings.max_silhouette_drop:
        return CompactionResult("dropped", f"its silhouette is {scores}; `--force` would publish it", build=build)
    if churn > settings.max_churn_without_gain and is_gain_small:
        changed = f"{churn:.1%} of the {'items' if build.traffic_churn is None else 'traffic'}"
        detail = f"it changes the SIDs of {changed} for a silhouette of {scores}; `--force` would publish it"
        return CompactionResult("dropped", detail, build=build)
    return None


def _read_interactions(settings: Settings, item_ids: list[str]) -> MatchedInteractions | None:
    try:
        return read_configured_interactions(settings, item_ids, lambda detail: log.info("interactions", detail=detail))
    except InvalidInput as error:
        # A service reports NeedsOperator as a stall, and retries.
        raise NeedsOperator(f"no rebuild without its interactions: {error}") from None
