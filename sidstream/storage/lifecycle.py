"""The state machine of versions (live, active, retired), as pure functions on `Lifecycle`."""

from typing import Any

from msgspec.structs import replace

from sidstream.errors import InvalidInput
from sidstream.serde.events import VersionState
from sidstream.storage import requests
from sidstream.storage.model import BuildInfo, Lifecycle, VersionRecord


def create_lifecycle(build: BuildInfo, now: float, pin: str | None = None) -> Lifecycle:
    """Return a lifecycle that has only version 1, which is active."""
    record = VersionRecord("active", now, now, build, {pin: now} if pin else {}, remap_due=build.items > 0)
    return Lifecycle({1: record}, active=1)


def has_build(lifecycle: Lifecycle, build: BuildInfo) -> bool:
    return build.id is not None and any(record.build.id == build.id for record in lifecycle.versions.values())


def add_version(lifecycle: Lifecycle, version_id: int, build: BuildInfo, now: float, entry_id: int = 0) -> Lifecycle:
    """Add a live version whose remap is due.

    Raises:
        InvalidInput: if `version_id` exists, or `build.base` is not the active version.
    """
    if version_id in lifecycle.versions:
        raise InvalidInput(f"another worker has already created version {version_id}")
    if build.base != lifecycle.active:
        raise InvalidInput(f"it was built from version {build.base}, but version {lifecycle.active} is now active")
    record = VersionRecord("live", now, now, build, remap_due=True, entry_id=entry_id)
    return replace(lifecycle, versions={**lifecycle.versions, version_id: record}, last_attempt=None, prepared=None)


def apply_state_event(lifecycle: Lifecycle, version_id: int, state: VersionState, now: float) -> Lifecycle:
    """Apply a `version` event of the SID topic to an existing version."""
    if state == "live":
        return replace(update_version(lifecycle, version_id, state=state, last_active_at=now), previous=version_id)
    if state == "active":
        return replace(
            update_version(lifecycle, version_id, state=state),
            active=version_id,
            is_promotion_paused=version_id < lifecycle.live[-1],
        )
    return _retire_version(update_version(lifecycle, version_id, pins={}), version_id, unless_previous=False)


def apply_request(lifecycle: Lifecycle, request: requests.Request, now: float) -> Lifecycle:
    """Return the lifecycle after `request`.

    Raises:
        InvalidInput, NoSuchVersion: if `request` is rejected.
    """
    match request:
        case requests.Promote(version_id, resume):
            _get_live_version(lifecycle, version_id)
            return replace(
                _promote_version(lifecycle, version_id, now),
                is_promotion_paused=not resume and version_id < lifecycle.live[-1],
            )
        case requests.Pin(version_id, name):
            return update_version(
                lifecycle, version_id, pins={name: now, **_get_live_version(lifecycle, version_id).pins}
            )
        case requests.Unpin(version_id, name):
            return _unpin_version(lifecycle, version_id, name)
        case requests.Retire(version_id, unless_previous):
            return _retire_version(lifecycle, version_id, unless_previous)
        case requests.RecordRemap(version_id, remap) if lifecycle.get_version(version_id).remap is None:
            return update_version(lifecycle, version_id, remap=remap)
        case requests.RemapPublished(version_id, offset, promote) if lifecycle.get_version(version_id).remap_due:
            record = lifecycle.versions[version_id]
            published_remap = record.remap and replace(record.remap, offset=offset)
            lifecycle = update_version(lifecycle, version_id, remap=published_remap, remap_due=False)
            if (
                promote
                and not lifecycle.is_promotion_paused
                and record.state == "live"
                and record.build.base == lifecycle.active
            ):
                return _promote_version(lifecycle, version_id, now)
        case requests.NoteAttempt(attempt):
            return replace(lifecycle, last_attempt=attempt)
    return lifecycle


def list_transitions(before: Lifecycle, after: Lifecycle) -> list[tuple[int, VersionState, str | None]]:
    """Return (version_id, state, build_id) for each `version` event. A new version is first announced as live."""
    transitions: list[tuple[int, VersionState, str | None]] = []
    for version_id, record in after.versions.items():
        old_record = before.versions.get(version_id)
        if old_record is None or old_record.build != record.build:
            transitions.append((version_id, "live", record.build.id))
            if record.state == "active":
                transitions.append((version_id, "active", None))
        elif old_record.state != record.state:
            transitions.append((version_id, record.state, None))
    # The demotion goes first, so that no reader sees two active versions.
    return sorted(transitions, key=lambda transition: transition[1] == "active")


def find_expired_versions(lifecycle: Lifecycle, now: float, retire_after_seconds: float) -> list[int]:
    """Return the live versions that are not in use and have been inactive for `retire_after_seconds`."""
    return [
        version_id
        for version_id in lifecycle.live
        if version_id not in (lifecycle.active, lifecycle.previous)
        and not (record := lifecycle.versions[version_id]).pins
        and not record.remap_due
        and now - record.last_active_at >= retire_after_seconds
    ]


def _get_live_version(lifecycle: Lifecycle, version_id: int) -> VersionRecord:
    record = lifecycle.get_version(version_id)
    if record.state == "retired":
        raise InvalidInput(f"version {version_id} is retired, and lacks the items added since")
    return record


def update_version(lifecycle: Lifecycle, version_id: int, **fields: Any) -> Lifecycle:
    return replace(
        lifecycle, versions={**lifecycle.versions, version_id: replace(lifecycle.versions[version_id], **fields)}
    )


def _promote_version(lifecycle: Lifecycle, version_id: int, now: float) -> Lifecycle:
    previous_id = lifecycle.active
    if previous_id is None or previous_id == version_id:
        return lifecycle
    lifecycle = update_version(
        update_version(lifecycle, previous_id, state="live", last_active_at=now), version_id, state="active"
    )
    return replace(lifecycle, active=version_id, previous=previous_id)


def _unpin_version(lifecycle: Lifecycle, version_id: int, name: str | None) -> Lifecycle:
    pins = lifecycle.get_version(version_id).pins
    return update_version(
        lifecycle, version_id, pins={pin: pinned_at for pin, pinned_at in pins.items() if name not in (None, pin)}
    )


def _retire_version(lifecycle: Lifecycle, version_id: int, unless_previous: bool) -> Lifecycle:
    record = lifecycle.get_version(version_id)
    if record.state == "active":
        raise InvalidInput(f"version {version_id} is active; promote another one first")
    if record.pins:
        raise InvalidInput(f"version {version_id} is pinned by {', '.join(map(repr, record.pins))}; unpin it first")
    if version_id == lifecycle.previous:
        if unless_previous:
            return lifecycle
        lifecycle = replace(lifecycle, previous=None)
    return update_version(lifecycle, version_id, state="retired", remap_due=False)
