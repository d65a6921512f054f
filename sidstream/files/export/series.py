"""The output directory of `export --follow`: immutable exports, and a symbolic link to the latest."""

import fcntl
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from sidstream.disk import fsync_path
from sidstream.errors import InvalidInput
from sidstream.files.export.formats import MANIFEST_FILE

CURRENT_LINK = "current"
# vllm-gr's sidecar loads the directory with the highest such name that has the marker.
_NAME_FORMAT = "trie_%Y%m%d_%H%M%S"
_NAME_PATTERN = re.compile(r"trie_\d{8}_\d{6}")
_SUCCESS_MARKER = "_SUCCESS"
_LOCK_FILE = ".lock"
# Holds whatever is being written or deleted, so that a crash leaves no partial export under a published name.
_STAGING_DIRECTORY = ".staging"


class ExportSeries:
    """Owns `directory` until its `with` block exits, and retains the latest `keep_count` exports in it.

    Raises:
        InvalidInput: if `directory` has other files and no earlier series, or another process owns it.
    """

    def __init__(self, directory: Path, keep_count: int) -> None:
        self._directory = directory
        self._keep_count = keep_count
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / _LOCK_FILE).exists() and any(path.name != "lost+found" for path in directory.iterdir()):
            raise InvalidInput(f"{directory} has files that are not from `export --follow`; choose another directory")
        self._lock_file = (directory / _LOCK_FILE).open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise InvalidInput(f"another `export --follow` is writing to {directory}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock_file.close()

    def read_latest_manifest(self) -> dict[str, Any] | None:
        exports = self._list_exports()
        return json.loads((exports[-1] / MANIFEST_FILE).read_bytes()) if exports else None

    @contextmanager
    def publish_directory(self) -> Iterator[Path]:
        """Yield an empty directory, which becomes the latest export if the block raises no exception."""
        staging_directory = self._directory / _STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)
        new_export = staging_directory / "export"
        new_export.mkdir(parents=True)
        try:
            yield new_export
            (new_export / _SUCCESS_MARKER).touch()
            fsync_path(new_export)
            name = self._choose_name()
            new_export.replace(self._directory / name)
            fsync_path(self._directory)
            (staging_directory / CURRENT_LINK).symlink_to(name)
            (staging_directory / CURRENT_LINK).replace(self._directory / CURRENT_LINK)
            fsync_path(self._directory)
            for path in self._list_exports()[: -self._keep_count]:
                path.replace(staging_directory / path.name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _list_exports(self) -> list[Path]:
        paths = sorted(self._directory.iterdir())
        return [path for path in paths if _NAME_PATTERN.fullmatch(path.name) and (path / MANIFEST_FILE).exists()]

    def _choose_name(self) -> str:
        """Return a name with the UTC time, which exceeds every earlier name even if the clock steps back."""
        timestamp = datetime.now(UTC).replace(tzinfo=None)
        for path in self._list_exports()[-1:]:
            timestamp = max(timestamp, datetime.strptime(path.name, _NAME_FORMAT) + timedelta(seconds=1))
        return timestamp.strftime(_NAME_FORMAT)
