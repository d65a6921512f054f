"""`sidstream backup`: copy a consistent snapshot of an index's storage while the services run."""

import secrets
from contextlib import suppress
from dataclasses import dataclass

from sidstream.admin.submit import take_published_snapshot
from sidstream.errors import InvalidInput, NeedsOperator
from sidstream.runtime.backends import Backends
from sidstream.storage import segments
from sidstream.storage.model import Manifest, StoredFile
from sidstream.storage.object_store import MissingFile, ObjectStore, open_object_store

_MAX_RETRIES = 3


@dataclass(frozen=True)
class BackupResult:
    """The output of `backup --json`. `copied`, `kept` and `removed` are file counts."""

    location: str
    items: int
    seq: int
    copied: int
    copied_bytes: int
    kept: int
    removed: int


def create_backup(backends: Backends, url: str) -> BackupResult:
    """Back up incrementally to `url`. Safe to interrupt: the previous backup is intact until the new one is complete.

    Raises:
        InvalidInput: if `url` is the live storage, or holds another index or a later state of this one.
    """
    if not url:
        raise InvalidInput("the destination is empty; expected a directory or s3://BUCKET/PATH")
    uuid = backends.store.get_header().spec.uuid
    destination = open_object_store(url, backends.settings.index.name, "the destination")
    previous = _read_previous_manifest(destination, uuid)
    _check_not_live_storage(destination, backends.storage)
    for _ in range(_MAX_RETRIES):
        # A merge may delete a segment during a slow copy. The retry reuses the files copied so far.
        with suppress(MissingFile):
            return _copy_snapshot(backends, destination, previous)
    return _copy_snapshot(backends, destination, previous)


def _copy_snapshot(backends: Backends, destination: ObjectStore, previous: Manifest | None) -> BackupResult:
    # List before the snapshot, so that no file of a concurrent, newer backup is deleted.
    started_at = backends.now()
    existing_names = _list_index_files(destination)
    manifest = take_published_snapshot(backends).manifest
    # After `restore --accept-loss`, storage has the newer manifest but the earlier state.
    if previous and (
        segments.get_manifest_name(previous) > segments.get_manifest_name(manifest)
        or previous.commit_state.seq > manifest.commit_state.seq
    ):
        raise InvalidInput(
            f"{destination.location} holds a later state of the index than its storage does; choose another destination"
        )
    files = _get_referenced_files(manifest)
    missing_files = [file for file in files if file.name not in existing_names or not _is_intact(destination, file)]
    for file in missing_files:
        destination.put(file.name, segments.read_bytes(backends.storage, file))
    segments.write_manifest(destination, manifest)

    # Manifests sort first, so no remaining manifest ever references a deleted file.
    obsolete_names = sorted(existing_names - {segments.get_manifest_name(manifest), *(file.name for file in files)})
    for name in obsolete_names:
        destination.delete(name)
    destination.delete_partial_writes(started_at)
    return BackupResult(
        location=destination.location,
        items=manifest.commit_state.live_items,
        seq=manifest.commit_state.seq,
        copied=len(missing_files),
        copied_bytes=sum(file.size for file in missing_files),
        kept=len(files) - len(missing_files),
        removed=len(obsolete_names),
    )


def _read_previous_manifest(destination: ObjectStore, uuid: str) -> Manifest | None:
    try:
        previous = segments.read_manifest(destination)
    except NeedsOperator:
        raise InvalidInput(
            f"{destination.location} has a manifest that is damaged or of a newer format, so it may hold "
            "another index; empty it, or choose another destination"
        ) from None
    if previous and previous.spec.uuid != uuid:
        raise InvalidInput(f"{destination.location} holds another index of the same name; choose another destination")
    return previous


def _check_not_live_storage(destination: ObjectStore, live_storage: ObjectStore) -> None:
    """Compare by writing a probe file, since symlinks, mounts and host aliases give one location many URLs."""
    probe = f"{segments.MANIFESTS}/{secrets.token_hex(8)}.probe"
    destination.put(probe, b"")
    try:
        if probe in live_storage.list_names(segments.MANIFESTS):
            raise InvalidInput(f"{destination.location} is the index's own storage; choose another destination")
    finally:
        destination.delete(probe)


def _list_index_files(storage: ObjectStore) -> set[str]:
    """Return only names that match an index's naming scheme. A backup must not delete other files."""
    return {
        *segments.list_manifests(storage),
        *(name for name in storage.list_names(segments.SEGMENTS) if segments.parse_write_time(name) is not None),
        *(name for name in storage.list_names(segments.REMAPS) if name.endswith(".parquet") and "-to-v" in name),
    }


def _get_referenced_files(manifest: Manifest) -> list[StoredFile]:
    remaps = [version.remap.file for version in manifest.lifecycle.versions.values() if version.remap]
    return [*(file for files in manifest.files.values() for file in files), *remaps]


def _is_intact(storage: ObjectStore, file: StoredFile) -> bool:
    try:
        segments.read_bytes(storage, file)
    except MissingFile, NeedsOperator:
        return False
    return True
