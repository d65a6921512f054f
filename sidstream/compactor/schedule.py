"""Decides when a rebuild is due."""

from sidstream.settings import CompactionSettings
from sidstream.storage.model import CommitState, Lifecycle
from sidstream.storage.redis_store import IndexHeader

INTERVAL_REASON = "the interval has passed"

# Below this item count a rebuild gains little, and each one counts against `max_live_versions`.
_MIN_ITEMS = 1000
_SPLIT_FRACTION = 0.1
_DISPLACED_FRACTION = 0.01

# The keys are stored in `CompactionAttempt.trigger_levels`.
_REASONS = {
    "growth": "the catalog has doubled",
    "splits": "many clusters have split",
    "displaced": "many clusters were displaced from full parents",
    "deleted": "deleted items hold more SIDs than are free",
}


def compute_trigger_levels(commit_state: CommitState, lifecycle: Lifecycle, capacity: int) -> dict[str, float]:
    """Return each trigger's value as a fraction of its threshold, for the newest live version.

    That version is the active one unless its promotion is deferred.
    """
    version_id = lifecycle.live[-1]
    build = lifecycle.versions[version_id].build
    usage = commit_state.usage[version_id]
    cluster_count = max(build.clusters, _MIN_ITEMS)
    return {
        "growth": commit_state.live_items / max(2 * build.items, _MIN_ITEMS),
        "splits": usage.splits / (_SPLIT_FRACTION * cluster_count),
        # A rebuild frees codes under full parents, and the SIDs of deleted items.
        "displaced": usage.displaced / (_DISPLACED_FRACTION * cluster_count),
        "deleted": (usage.issued - commit_state.live_items) / (capacity - usage.issued + 1),
    }


def get_rebuild_reason(
    header: IndexHeader, now: float, settings: CompactionSettings, has_interactions: bool = False
) -> str | None:
    """Return why a rebuild is due, or None. With `has_interactions`, one can be due for an unchanged catalog."""
    commit_state = header.commit_state
    lifecycle = header.lifecycle
    newest = lifecycle.versions[lifecycle.live[-1]]
    attempt = lifecycle.last_attempt
    last_change_count = attempt.change_count if attempt else newest.build.changes
    if commit_state.change_count == last_change_count and not has_interactions:
        return None
    if commit_state.replaced_fraction > settings.max_replaced_share:
        # A version built from the vectors of two models would be promoted, and would clear the warning.
        return None
    for trigger, level in compute_trigger_levels(commit_state, lifecycle, header.spec.capacity).items():
        # Exponential backoff: a trigger whose rebuild published nothing would otherwise fire again at once.
        attempted_level = attempt.trigger_levels.get(trigger, 0) if attempt else 0
        if commit_state.live_items and level >= (2 * attempted_level if attempted_level >= 1 else 1):
            return _REASONS[trigger]
    last_time = attempt.timestamp if attempt else newest.created_at
    return INTERVAL_REASON if now - last_time >= settings.interval_seconds else None
